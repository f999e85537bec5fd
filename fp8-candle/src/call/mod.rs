//! Runs this library's ops on candle's memory and stream.

mod layout;
mod memory;

use candle_core::op::BackpropOp;
use candle_core::{DType, Error, Result, Shape, Storage, StorageRef, Tensor, bail};
use fp8_ops::{Stream, TensorMut, TensorRef, Workspace};

use crate::Bridge;

/// One use of candle's tensors by the `_into` ops of `fp8-ops` or `fp8-sparse`, with no copy.
///
/// ```
/// use candle_core::{DType, Device, Error, Tensor};
/// use fp8_candle::{Bridge, fp8_ops};
///
/// let bridge = Bridge::new(&Device::Cpu)?;
/// let x = Tensor::new(&[1.1f32, 500.0], bridge.device())?;
///
/// // SAFETY: the views are used on no other stream, and the cast fills `codes`.
/// let call = unsafe { bridge.call("to_e4m3") };
/// let input = call.input("x", &x)?;
/// let mut codes = call.output(x.shape(), DType::F8E4M3)?;
/// fp8_ops::cast_into(call.stream(), input.view(), Default::default(), codes.view_mut())
///     .map_err(Error::wrap)?;
///
/// assert_eq!(codes.into_tensor().to_dtype(DType::F32)?.to_vec1::<f32>()?, [1.125, 448.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Call<'a> {
    bridge: &'a Bridge,
    op: &'a str,
    stream: Stream,
}

impl Bridge {
    /// Begins a [`Call`]. Its errors start with `op`.
    ///
    /// # Safety
    ///
    /// candle frees memory in the order of its own stream, and waits for no other. So on a GPU:
    ///
    /// - All work on the call's views and workspaces goes on [`Call::stream`], or has finished
    ///   before they are dropped. That rules out the allocating forms of the ops.
    /// - An [`fp8_ops::Tensor`] that is used on that stream is dropped before the last clone of this
    ///   bridge, along with every graph that holds it.
    /// - An [`Output`] is written in full before it becomes a tensor.
    pub unsafe fn call<'a>(&'a self, op: &'a str) -> Call<'a> {
        // SAFETY: candle works in the primary context, and `self` keeps its stream alive.
        let stream = unsafe { Stream::from_raw(&self.fp8, memory::stream(self.device())) };
        Call {
            bridge: self,
            op,
            stream,
        }
    }
}

impl Call<'_> {
    /// candle's stream.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Borrows `tensor`, which errors call `name`.
    ///
    /// # Errors
    ///
    /// If it is on another device, has a dtype that no op takes, or its rows are not contiguous and
    /// evenly spaced.
    pub fn input<'t>(&'t self, name: &str, tensor: &'t Tensor) -> Result<Input<'t>> {
        let (op, device) = (self.op, self.bridge.device());
        if !tensor.device().same_device(device) {
            bail!(
                "{op}: `{name}` must be on {device:?}, but it is on {:?}",
                tensor.device()
            );
        }
        let dtype = layout::dtype(op, name, tensor.dtype())?;
        let (storage, layout) = tensor.storage_and_layout();
        let row_stride = layout::row_stride(op, name, layout)?;
        let data = memory::read(&storage).wrapping_byte_add(layout.start_offset() * dtype.size());
        // SAFETY: the layout lies in the storage, which `Input` locks. Work that is queued later on
        // candle's stream, its free included, runs after ours.
        let view = unsafe {
            TensorRef::from_raw_parts(&self.bridge.fp8, data, dtype, layout.dims(), row_stride)
        };
        let view = view.map_err(|error| Error::msg(format!("{op}: `{name}`: {error}")))?;
        Ok(Input { view, storage })
    }

    /// Has candle allocate a contiguous result.
    ///
    /// # Errors
    ///
    /// If no op writes `dtype`, there are too many axes, or the device is out of memory.
    pub fn output(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Output<'_>> {
        let (op, shape) = (self.op, shape.into());
        let fp8_dtype = layout::dtype(op, "out", dtype)?;
        // SAFETY: the caller of `Bridge::call` promised to fill it.
        let mut storage = unsafe { memory::allocate(self.bridge.device(), &shape, dtype) }?;
        let (data, dims) = (memory::write(&mut storage), shape.dims());
        let cols = dims.last().copied().unwrap_or(1);
        // SAFETY: the storage has that shape, and nothing but `Output` can reach it.
        let view =
            unsafe { TensorMut::from_raw_parts(&self.bridge.fp8, data, fp8_dtype, dims, cols) };
        let view = view.map_err(|error| Error::msg(format!("{op}: `out`: {error}")))?;
        Ok(Output {
            view,
            storage,
            shape,
        })
    }

    /// Runs `op` with a workspace of `bytes` bytes from candle's allocator.
    ///
    /// # Errors
    ///
    /// If the device is out of memory, or `op` fails.
    pub fn with_workspace(
        &self,
        bytes: usize,
        op: impl FnOnce(&mut Workspace) -> fp8_ops::Result<()>,
    ) -> Result<()> {
        let device = &self.bridge.fp8;
        // candle's host memory may not have the alignment that a workspace needs.
        if bytes == 0 || device.is_cpu() {
            let workspace = Workspace::new(device, bytes);
            return workspace
                .and_then(|mut workspace| op(&mut workspace))
                .map_err(Error::wrap);
        }
        let mut scratch = self.output(bytes, DType::U8)?;
        // SAFETY: `scratch` is freed in stream order, after the work that `op` queues.
        let workspace =
            unsafe { Workspace::from_raw_parts(device, scratch.view.as_mut_ptr(), bytes) };
        workspace
            .and_then(|mut workspace| op(&mut workspace))
            .map_err(Error::wrap)
    }
}

/// A candle tensor that a [`Call`] reads. Nothing can write it in place until this is dropped.
#[derive(Debug)]
pub struct Input<'a> {
    view: TensorRef<'a>,
    storage: StorageRef<'a>,
}

impl Input<'_> {
    /// The tensor's own memory.
    pub fn view(&self) -> TensorRef<'_> {
        self.view
    }
}

impl Drop for Input<'_> {
    fn drop(&mut self) {
        memory::read(&self.storage);
    }
}

/// A result that a [`Call`] writes, in candle's memory.
#[derive(Debug)]
pub struct Output<'a> {
    view: TensorMut<'a>,
    storage: Storage,
    shape: Shape,
}

impl Output<'_> {
    /// The memory to write.
    pub fn view_mut(&mut self) -> TensorMut<'_> {
        self.view.view_mut()
    }

    /// Hands the memory to candle, as a tensor that no gradient flows through.
    pub fn into_tensor(self) -> Tensor {
        let (storage, shape) = self.into_storage();
        Tensor::from_storage(storage, shape, BackpropOp::none(), false)
    }

    pub(crate) fn into_storage(mut self) -> (Storage, Shape) {
        memory::write(&mut self.storage);
        (self.storage, self.shape)
    }
}
