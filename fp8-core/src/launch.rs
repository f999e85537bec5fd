//! Turns views into arguments of the C API.

use std::any::Any;
use std::ffi::c_void;
use std::ptr;

use fp8_sys::{self as sys, fp8_context, fp8_dtype, fp8_matrix, fp8_scales};

use crate::gpu::{DeviceInfo, Gpu};
use crate::{DType, Granularity, Result, Stream, TensorRef};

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
        DType::U8 | DType::U32 | DType::U64 | DType::I32 | DType::I64 => 0,
    }
}

/// A stream of a GPU, on which work is about to be queued.
///
/// Each method that takes a view retains it. The views must have passed `check_placement`.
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

    /// The C API's context for this GPU.
    #[inline]
    pub fn context(self) -> *mut fp8_context {
        self.gpu.context()
    }

    /// The properties of this GPU.
    #[inline]
    pub fn info(self) -> &'a DeviceInfo {
        self.gpu.info()
    }

    /// Makes the GPU's context current until the result is dropped, for other libraries' calls.
    pub fn enter(self) -> Result<impl Sized> {
        self.gpu.primary().enter()
    }

    /// The device's one value of type `T`, which is made on first use and lives as long as the
    /// device.
    pub fn attachment<T: Any + Default + Send + Sync>(self) -> &'a T {
        let cells = self.gpu.attachments().iter();
        let mut values = cells.map(|cell| cell.get_or_init(|| Box::new(T::default())));
        values
            .find_map(|value| value.downcast_ref())
            .expect("a GPU has room for each type that is attached")
    }

    /// The `CUstream`.
    #[inline]
    pub fn stream(self) -> *mut c_void {
        self.stream.as_raw()
    }

    /// The stream that this launches on.
    #[inline]
    pub fn queue(self) -> &'a Stream {
        self.stream
    }

    /// Makes the free of the view's memory wait for the work that is about to be queued.
    #[inline]
    pub fn retain(self, view: &TensorRef) {
        if let Some(owner) = view.owner {
            self.stream.retain(owner);
        }
    }

    /// Retains the view, and gives the address of its first element, or null if it has none.
    #[inline]
    pub fn retained_ptr<T>(self, view: &TensorRef) -> *mut T {
        self.retain(view);
        match view.is_empty() {
            true => ptr::null_mut(),
            false => view.data.cast(),
        }
    }

    /// [`retained_ptr`](Self::retained_ptr), or null for an argument that was not given.
    #[inline]
    pub fn optional_ptr<T>(self, view: Option<&TensorRef>) -> *mut T {
        view.map_or(ptr::null_mut(), |view| self.retained_ptr(view))
    }

    /// The address and the bytes of a workspace.
    #[inline]
    pub fn workspace(self, memory: Option<&TensorRef>) -> (*mut c_void, usize) {
        (self.optional_ptr(memory), memory.map_or(0, TensorRef::len))
    }

    /// The view as a matrix, into whose rows its leading axes flatten.
    #[inline]
    pub fn matrix(self, view: &TensorRef) -> fp8_matrix {
        fp8_matrix {
            data: self.retained_ptr(view),
            rows: view.rows() as i64,
            cols: view.cols() as i64,
            stride: view.row_stride() as i64,
            dtype: raw_dtype(view.dtype()),
        }
    }

    /// The scales of a matrix. A tensor of another rank that is scaled along its first axis must
    /// first be viewed as matrices whose rows are that axis.
    #[inline]
    pub fn scales(self, scales: &TensorRef, granularity: Granularity) -> fp8_scales {
        let extent = |extent: Option<usize>| extent.map_or(sys::FP8_WHOLE_AXIS, |n| n as i64);
        let [block_rows, block_cols] = granularity.block_extent().map(extent);
        fp8_scales {
            data: self.retained_ptr(scales),
            rows: scales.rows() as i64,
            cols: scales.cols() as i64,
            block_rows,
            block_cols,
        }
    }
}
