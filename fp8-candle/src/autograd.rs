//! Joins a finished result to candle's autograd.
//!
//! Only a custom op can add a node to that graph. Such an op receives raw storage, not tensors, and
//! needs a method for each device. So the op here computes nothing: it hands over a finished
//! result.

use std::sync::Mutex;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Storage, Tensor, bail,
};

use crate::Output;

/// The gradients of the inputs of [`record`].
pub type Gradients = (Option<Tensor>, Option<Tensor>, Option<Tensor>);

/// Makes `result` a function of `inputs`. An op with fewer than three repeats one.
///
/// `backward` gets the first input and the result's gradient. It must give a gradient for each distinct
/// input that has `track_op()`, or candle panics.
pub fn record(
    name: &'static str,
    result: Output,
    inputs: [&Tensor; 3],
    backward: impl Fn(&Tensor, &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !inputs.iter().any(|input| input.track_op()) {
        return Ok(result.into_tensor());
    }
    let node = Node {
        name,
        result: Mutex::new(Some(result.into_storage())),
        backward,
    };
    inputs[0].apply_op3(inputs[1], inputs[2], node)
}

/// [`record`] for an op that has no gradient. A backward pass fails there, where it would otherwise
/// stop without a word.
pub fn refuse(name: &'static str, result: Output, inputs: [&Tensor; 3]) -> Result<Tensor> {
    record(name, result, inputs, move |_, _| {
        bail!("{name}: the op has no gradient; `detach` its inputs or its result")
    })
}

struct Node<F> {
    name: &'static str,
    result: Mutex<Option<(Storage, Shape)>>,
    backward: F,
}

impl<F> Node<F> {
    fn take_result(&self) -> Option<(Storage, Shape)> {
        self.result.lock().ok()?.take()
    }
}

impl<F: Fn(&Tensor, &Tensor) -> Result<Gradients>> CustomOp3 for Node<F> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        match self.take_result() {
            Some((Storage::Cpu(storage), shape)) => Ok((storage, shape)),
            _ => bail!("{}: there is no result on the CPU", self.name),
        }
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        match self.take_result() {
            Some((Storage::Cuda(storage), shape)) => Ok((storage, shape)),
            _ => bail!("{}: there is no result on the GPU", self.name),
        }
    }

    fn bwd(
        &self,
        first: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<Gradients> {
        (self.backward)(first, gradient)
    }
}
