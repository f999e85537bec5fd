//! What the ops in our other crates are built from. It is not part of the public API.

use std::any::Any;
use std::ffi::c_void;
use std::ptr;

pub use fp8_sys as sys;
use fp8_sys::{fp8_context, fp8_device_info, fp8_dtype, fp8_matrix, fp8_scales};

use crate::buffer::Fill;
use crate::gpu::Gpu;
pub use crate::gpu::{check_status, plan_name};
use crate::tensor::Layout;
pub use crate::{__ensure as ensure, __error as error, __ffi as ffi};
use crate::{
    DType, Device, Error, Granularity, Result, Shape, Stream, Tensor, TensorMut, TensorRef,
};

/// TMA needs the base and the row pitch of a GEMM operand to be multiples of this many bytes.
pub const OPERAND_ALIGNMENT: usize = 16;

/// An argument's name and its tensor, if it was given.
pub type Argument<'a> = (&'static str, Option<&'a TensorRef<'a>>);

/// Checks that all tensors are on the stream's device, and that no output overlaps any other.
#[inline]
pub fn check_placement(
    op: &str,
    stream: &Stream,
    inputs: &[Argument],
    outputs: &[Argument],
) -> Result<()> {
    // Every launch pays for this. Chained iterators here take 40% more instructions.
    let device = stream.device().ordinal();
    for (name, input) in given(inputs) {
        if input.device().ordinal() != device {
            return Err(misplaced(op, stream, name, input));
        }
    }
    for (index, &(name, output)) in outputs.iter().enumerate() {
        let Some(output) = output else { continue };
        if output.device().ordinal() != device {
            return Err(misplaced(op, stream, name, output));
        }
        for others in [inputs, &outputs[..index]] {
            if let Some(other) = given(others).find(|(_, other)| overlap(output, other)) {
                return Err(overlapping(op, (name, output), other));
            }
        }
    }
    Ok(())
}

#[cold]
fn misplaced(op: &str, stream: &Stream, name: &str, tensor: &TensorRef) -> Error {
    error!(
        InvalidArgument,
        "{op}: `{name}` must be on the op's device, {}, but it is on {}",
        stream.device(),
        tensor.device()
    )
}

#[cold]
fn overlapping(
    op: &str,
    (name, output): (&str, &TensorRef),
    (other_name, other): (&str, &TensorRef),
) -> Error {
    error!(
        InvalidArgument,
        "{op}: `{name}` must not overlap `{other_name}`, but they are {} at {:p} and {} at {:p}",
        output.shape(),
        output.as_ptr(),
        other.shape(),
        other.as_ptr()
    )
}

#[inline]
fn given<'a>(
    arguments: &[Argument<'a>],
) -> impl Iterator<Item = (&'static str, &'a TensorRef<'a>)> {
    arguments
        .iter()
        .filter_map(|&(name, tensor)| Some((name, tensor?)))
}

/// Whether two views may share a byte. Disjoint column slices of one buffer do not.
#[inline]
pub(crate) fn overlap(a: &TensorRef, b: &TensorRef) -> bool {
    let (low, high) = if a.data <= b.data { (a, b) } else { (b, a) };
    let distance = high.data.addr() - low.data.addr();
    if distance >= low.layout.span() || high.is_empty() {
        return false;
    }
    let pitch = low.layout.pitch();
    let offset = distance % pitch;
    let in_step = high.rows() == 1 || high.layout.pitch() == pitch;
    let in_the_gaps = offset >= low.layout.row_bytes() && offset + high.layout.row_bytes() <= pitch;
    !(in_step && in_the_gaps)
}

/// A tensor for an op to fill. On a GPU it is not zeroed.
pub fn new_output(op: &str, device: &Device, dtype: DType, shape: Shape) -> Result<Tensor> {
    Tensor::allocate(op, device, dtype, &shape, Fill::Anything)
}

/// What the planner knows about the device, if it is a GPU.
pub fn device_info(device: &Device) -> Option<&fp8_device_info> {
    device.gpu().map(|gpu| gpu.info())
}

/// Whether the device is a GPU that runs our tensor-core kernels.
pub fn is_hopper(device: &Device) -> bool {
    device.gpu().is_some_and(|gpu| gpu.is_hopper())
}

/// The C API's name for a dtype. Integers have none, and become a value that it refuses.
#[inline]
pub fn raw_dtype(dtype: DType) -> fp8_dtype {
    match dtype {
        DType::F32 => sys::FP8_DTYPE_F32,
        DType::F16 => sys::FP8_DTYPE_F16,
        DType::BF16 => sys::FP8_DTYPE_BF16,
        DType::E4M3 => sys::FP8_DTYPE_E4M3,
        DType::E5M2 => sys::FP8_DTYPE_E5M2,
        DType::E4M3Fnuz => sys::FP8_DTYPE_E4M3FNUZ,
        DType::E5M2Fnuz => sys::FP8_DTYPE_E5M2FNUZ,
        DType::U8 | DType::U32 | DType::U64 | DType::I32 => 0,
    }
}

/// Turns views into arguments of the C API, and keeps their memory alive until the work has run.
///
/// The views must have passed [`check_placement`].
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    stream: &'a Stream,
    gpu: &'a Gpu,
}

impl<'a> Launch<'a> {
    /// `None` on the CPU.
    #[inline]
    pub fn on(stream: &'a Stream) -> Option<Self> {
        let gpu = stream.device().gpu()?;
        gpu.prepare_thread();
        Some(Self { stream, gpu })
    }

    #[inline]
    pub fn context(self) -> *mut fp8_context {
        self.gpu.context()
    }

    /// Whether the GPU runs our tensor-core kernels.
    #[inline]
    pub fn is_hopper(self) -> bool {
        self.gpu.is_hopper()
    }

    /// Makes the GPU's context current until the result is dropped, for other libraries' calls.
    pub fn enter(self) -> Result<impl Sized> {
        self.gpu.enter()
    }

    /// State that lives as long as the device. One type in the program can be attached.
    pub fn attachment<T: Any + Default + Send + Sync>(self) -> &'a T {
        let attached = self.gpu.attachment().get_or_init(|| Box::new(T::default()));
        attached.downcast_ref().expect("a GPU has one attachment")
    }

    #[inline]
    pub fn stream(self) -> *mut c_void {
        self.stream.as_raw()
    }

    /// The stream that this launches on.
    #[inline]
    pub fn queue(self) -> &'a Stream {
        self.stream
    }

    /// The address of the first element, or null if there is none.
    #[inline]
    pub fn pointer<T>(self, view: &TensorRef) -> *mut T {
        if let Some(owner) = view.owner {
            self.stream.retain(owner);
        }
        if view.is_empty() {
            ptr::null_mut()
        } else {
            view.data.cast()
        }
    }

    #[inline]
    pub fn matrix(self, view: &TensorRef) -> fp8_matrix {
        fp8_matrix {
            data: self.pointer(view),
            rows: view.rows() as i64,
            cols: view.cols() as i64,
            stride: view.row_stride() as i64,
            dtype: raw_dtype(view.dtype()),
        }
    }

    /// The scales of a matrix. Along the first axis, both must be lanes.
    #[inline]
    pub fn scales(self, scales: &TensorRef, granularity: Granularity) -> fp8_scales {
        let extent = |extent: Option<usize>| extent.map_or(sys::FP8_WHOLE_AXIS, |n| n as i64);
        let [block_rows, block_cols] = granularity.block_extent().map(extent);
        fp8_scales {
            data: self.pointer(scales),
            rows: scales.rows() as i64,
            cols: scales.cols() as i64,
            block_rows,
            block_cols,
        }
    }
}

/// How many matrices, or lanes, tensors of one shape make when their first axis is the rows.
///
/// Packed, 3×5×7 is one lane of 3×35. If any of `views` has gaps between rows, it is five of 3×7.
pub fn first_axis_lanes(views: &[TensorRef]) -> usize {
    let with_gaps = views.iter().find(|view| !view.is_packed());
    with_gaps.map_or(1, |view| view.rows() / view.shape()[0])
}

impl TensorRef<'_> {
    /// One of the [`first_axis_lanes`]. It serves for scales too: 1×5×7 becomes 1×35, or 1×7.
    #[doc(hidden)]
    pub fn first_axis_lane(self, lane: usize, lanes: usize) -> Self {
        let shape = self.shape();
        let (&rows, rest) = shape.split_first().unwrap_or((&1, &[]));
        let (cols, stride) = if lanes == 1 && self.is_packed() {
            (rest.iter().product(), rest.iter().product())
        } else {
            assert_eq!(rows * lanes, self.rows());
            (self.cols(), self.row_stride() * lanes)
        };
        assert!(lane < lanes);
        let shape = Shape::matrix(rows, cols);
        Self {
            data: self.data.wrapping_add(lane * self.layout.pitch()),
            layout: Layout {
                shape,
                rows,
                cols,
                stride,
                ..self.layout
            },
            ..self
        }
    }
}

impl TensorMut<'_> {
    /// As [`TensorRef::first_axis_lane`], for writing.
    #[doc(hidden)]
    pub fn first_axis_lane(&mut self, lane: usize, lanes: usize) -> TensorMut<'_> {
        TensorMut(self.0.first_axis_lane(lane, lanes))
    }
}
