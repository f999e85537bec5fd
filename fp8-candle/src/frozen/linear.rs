//! The linear layer for inference.

use std::sync::Arc;

use candle_core::{Error, Module, Result, Tensor};
use candle_nn::VarBuilder;
use fp8_checkpoint::{Checkpoint, Layer};
use fp8_ops::linear::{self, Activations, FrozenPass, FrozenRef, Recipe};
use fp8_sparse::SparseLinear;

use super::Source;
use crate::autograd::{self, Gradients};
use crate::parameters::{self, output_dims};
use crate::{Bridge, Call, Input, Linear, Output};

const FORWARD: &str = "FrozenLinear::forward";

/// A linear layer whose weight is FP8, dense or 2:4 sparse. Clones share it.
///
/// On a GPU, the weight and the bias are in this library's memory pool, not in candle's allocator.
///
/// The output has the input's dtype. A gradient passes back to the input as if that were not
/// quantized, so adapters such as LoRA can train around the layer.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// use fp8_candle::{Activations, Bridge, FrozenLinear, Granularity};
///
/// let device = Device::Cpu;
/// let original = candle_nn::Linear::new(Tensor::randn(0f32, 1.0, (32, 64), &device)?, None);
/// let per_token = Activations::Dynamic(Granularity::PerRow);
/// let layer = FrozenLinear::quantize(&Bridge::new(&device)?, &original, per_token)?;
///
/// let y = layer.forward(&Tensor::randn(0f32, 1.0, (2, 8, 64), &device)?)?;
/// assert_eq!(y.dims(), [2, 8, 32]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FrozenLinear {
    // Dropped before the bridge, since freeing it waits for work on the bridge's stream.
    pub(super) inner: Arc<Inner>,
    pub(super) bridge: Bridge,
}

#[derive(Debug)]
pub(super) enum Inner {
    Dense(linear::FrozenLinear),
    Sparse(SparseLinear),
}

/// Evaluates one expression on a layer of either kind.
macro_rules! either {
    ($frozen:expr, |$layer:ident| $value:expr) => {
        match &*$frozen.inner {
            Inner::Dense($layer) => $value,
            Inner::Sparse($layer) => $value,
        }
    };
}
pub(super) use either;

impl FrozenLinear {
    /// Loads an FP8 layer, such as `model.layers.0.mlp.up_proj`, with its bias if it has one.
    ///
    /// It keeps the file's codes, and takes its input as the checkpoint's config says.
    ///
    /// # Errors
    ///
    /// If there is no such FP8 layer, and as for [`fp8_checkpoint::fuse_linear`].
    pub fn from_checkpoint(bridge: &Bridge, checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        Self::from_layers(bridge, &[checkpoint.layer(name).map_err(Error::wrap)?])
    }

    /// Loads layers that share an input, or shards of them, as one.
    ///
    /// # Errors
    ///
    /// As for [`fp8_checkpoint::fuse_linear`].
    pub fn from_layers(bridge: &Bridge, layers: &[Layer]) -> Result<Self> {
        let layer = bridge.load(|device| fp8_checkpoint::fuse_linear(layers, device))?;
        Ok(Self::new(bridge, Inner::Dense(layer)))
    }

    /// [`from_layers`](Self::from_layers) for layers that are 2:4 sparse, which it compresses.
    ///
    /// # Errors
    ///
    /// As for [`fp8_checkpoint::fuse_sparse`].
    pub fn from_sparse_layers(bridge: &Bridge, layers: &[Layer]) -> Result<Self> {
        let layer = bridge.load(|device| fp8_checkpoint::fuse_sparse(layers, device))?;
        Ok(Self::new(bridge, Inner::Sparse(layer)))
    }

    /// Quantizes the layer that [`candle_nn::linear_b`] would load.
    ///
    /// # Errors
    ///
    /// As for [`Linear::load`] and [`FrozenLinear::quantize`].
    pub fn load(
        bridge: &Bridge,
        in_features: usize,
        out_features: usize,
        bias: bool,
        vb: VarBuilder,
        activations: Activations,
    ) -> Result<Self> {
        let layer = parameters::load("FrozenLinear::load", in_features, out_features, bias, vb)?;
        Self::quantize(bridge, &layer, activations)
    }

    /// Quantizes a copy of `layer` to E4M3, and waits for that.
    ///
    /// The weight gets a scale for each row, or for each 128×128 block if the activations have one
    /// for each 1×128 block.
    ///
    /// # Errors
    ///
    /// If the weight is not a matrix, the bias does not fit it, either is not f32, f16 or bf16, or
    /// no GEMM takes such activations. Also as for [`Call::input`](crate::Call::input).
    pub fn quantize(
        bridge: &Bridge,
        layer: &candle_nn::Linear,
        activations: Activations,
    ) -> Result<Self> {
        // SAFETY: nothing goes on the call's stream, and `load` waits for the work on ours.
        let call = unsafe { bridge.call("FrozenLinear::quantize") };
        let weight = call.input("weight", layer.weight())?;
        let bias = layer
            .bias()
            .map(|bias| call.input("bias", bias))
            .transpose()?;
        let bias = bias.as_ref().map(Input::view);
        let layer =
            bridge.load(|_| linear::FrozenLinear::quantize(weight.view(), bias, activations))?;
        Ok(Self::new(bridge, Inner::Dense(layer)))
    }

    /// The same layer with its weight compressed for the sparse GEMM. It prunes nothing.
    ///
    /// # Errors
    ///
    /// If the weight is not 2:4 sparse or has block scales, or the layer is weight-only.
    pub fn to_sparse(&self) -> Result<Self> {
        let Inner::Dense(layer) = &*self.inner else {
            return Ok(self.clone());
        };
        let layer = self.bridge.load(|device| {
            let bias = layer.bias().map(|bias| bias.to_device(device));
            let weight = fp8_sparse::compress(layer.weight())?;
            SparseLinear::new(weight, bias.transpose()?, layer.activations())
        })?;
        Ok(Self::new(&self.bridge, Inner::Sparse(layer)))
    }

    /// [`forward`](Module::forward) of a norm or an activation, which is fused with the quantization.
    ///
    /// A backward pass that reaches the result fails, since the fused ops have no gradient.
    ///
    /// # Errors
    ///
    /// If a shape or a dtype does not fit, and as for [`Call::input`].
    pub fn forward_fused(&self, x: Source) -> Result<Tensor> {
        const OP: &str = "FrozenLinear::forward_fused";
        // SAFETY: the pass is on the call's stream and fills `out`. `self` drops its weight first.
        let call = unsafe { self.bridge.call(OP) };
        autograd::refuse(OP, self.multiply(&call, x)?, x.tensors())
    }

    pub(super) fn new(bridge: &Bridge, inner: Inner) -> Self {
        Self {
            inner: Arc::new(inner),
            bridge: bridge.clone(),
        }
    }

    /// N and K.
    pub(super) fn shape(&self) -> [usize; 2] {
        self.view().sizes()
    }

    pub(super) fn view(&self) -> FrozenRef<'_> {
        either!(self, |layer| layer.view())
    }

    /// Runs a pass that begins with `x` and ends with this layer, in candle's memory.
    pub(super) fn run<'c>(
        &self,
        call: &'c Call,
        pass: FrozenPass,
        x: &Tensor,
    ) -> Result<Output<'c>> {
        let bytes = pass.workspace_size().map_err(Error::wrap)?;
        let mut out = call.output(output_dims(x, self.shape()[0]), x.dtype())?;
        call.with_workspace(bytes, |workspace| {
            pass.run(call.stream(), out.view_mut(), workspace)
        })?;
        Ok(out)
    }

    fn multiply<'c>(&self, call: &'c Call, x: Source) -> Result<Output<'c>> {
        x.with_view(call, |source, options| {
            self.run(call, FrozenPass::new(source, &[self.view()], options), x.x)
        })
    }

    fn backward(&self, x: &Tensor, grad_output: &Tensor) -> Result<Gradients> {
        // SAFETY: the ops are on the call's stream and fill `values`. `self` drops its weight first.
        let call = unsafe { self.bridge.call("FrozenLinear::backward") };
        let mut values = call.output(&self.shape()[..], x.dtype())?;
        self.with_dense_weight(&call, |weight| {
            fp8_ops::dequantize_into(call.stream(), weight, values.view_mut())
        })?;
        let parameters = candle_nn::Linear::new(values.into_tensor(), None);
        Linear::new(&self.bridge, parameters, Recipe::unquantized()).backward(x, grad_output)
    }
}

impl Module for FrozenLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // SAFETY: the pass is on the call's stream and fills `out`. `self` drops its weight first.
        let call = unsafe { self.bridge.call(FORWARD) };
        let out = self.multiply(&call, Source::plain(x))?;
        let layer = self.clone();
        autograd::record(FORWARD, out, [x; 3], move |x, gradient| {
            layer.backward(x, gradient)
        })
    }
}
