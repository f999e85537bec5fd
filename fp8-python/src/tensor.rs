//! Turns the descriptions of PyTorch's tensors into views of their memory.

use std::ffi::c_void;
use std::ptr;

use fp8_ops::plumbing::{ensure, error};
use fp8_ops::{DType, Error, Result, TensorMut, TensorRef};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::call::device;

/// An argument as `raw` in `_raw.py` describes it.
pub struct RawTensor {
    /// The argument's name, for messages.
    pub name: PyBackedStr,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    dtype: PyBackedStr,
    ordinal: Option<usize>,
    address: usize,
}

impl<'py> FromPyObject<'_, 'py> for RawTensor {
    type Error = PyErr;

    fn extract(tuple: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (name, shape, strides, dtype, ordinal, address) = tuple.extract()?;
        Ok(Self {
            name,
            shape,
            strides,
            dtype,
            ordinal,
            address,
        })
    }
}

impl RawTensor {
    /// A view for `op` to read.
    pub fn view(&self, op: &str) -> Result<TensorRef<'_>> {
        let (device, dtype, stride) =
            (device(self.ordinal)?, self.dtype(op)?, self.row_stride(op)?);
        // SAFETY: this describes a tensor that the Python caller holds. PyTorch orders its free
        // and its writes behind the work on the current stream, as it does for its own ops.
        unsafe { TensorRef::from_raw_parts(device, self.data(), dtype, &self.shape, stride) }
            .map_err(|error| self.blame(op, error))
    }

    /// A view for `op` to write.
    pub fn view_mut(&mut self, op: &str) -> Result<TensorMut<'_>> {
        let (device, dtype, stride) =
            (device(self.ordinal)?, self.dtype(op)?, self.row_stride(op)?);
        // SAFETY: as in `view`. Ops refuse an output that overlaps another argument.
        unsafe { TensorMut::from_raw_parts(device, self.data(), dtype, &self.shape, stride) }
            .map_err(|error| self.blame(op, error))
    }

    /// A view of an argument that may be `None`.
    pub fn optional<'a>(tensor: &'a Option<Self>, op: &str) -> Result<Option<TensorRef<'a>>> {
        tensor.as_ref().map(|tensor| tensor.view(op)).transpose()
    }

    /// The same memory with its axes reversed.
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    pub fn dtype(&self, op: &str) -> Result<DType> {
        parse_dtype(op, &self.name, &self.dtype)
    }

    /// Names the op and the argument in an error from a step that knew neither.
    pub fn blame(&self, op: &str, error: Error) -> Error {
        Error::new(error.kind(), format!("{op}: `{}`: {error}", self.name))
    }

    /// Views have contiguous rows, one stride apart. An axis of one may have any stride.
    pub fn row_stride(&self, op: &str) -> Result<usize> {
        let Self {
            name,
            shape,
            strides,
            ..
        } = self;
        let mut axes = shape.iter().copied().zip(strides.iter().copied()).rev();
        let (cols, col_stride) = axes.next().unwrap_or((1, 1));
        if shape.contains(&0) {
            return Ok(cols);
        }
        let leading = axes.filter(|&(size, _)| size > 1);
        let row_stride = leading.clone().next().map_or(cols, |(_, stride)| stride);
        let mut nested = leading.clone().zip(leading.skip(1));
        ensure!(
            (cols == 1 || col_stride == 1)
                && row_stride >= cols
                && nested
                    .all(|((size, stride), (_, outer))| size.checked_mul(stride) == Some(outer)),
            "{op}: `{name}` must have contiguous, evenly spaced rows, but its shape is {shape:?} \
             and its strides are {strides:?}; call `.contiguous()` on it"
        );
        Ok(row_stride)
    }

    fn data(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

/// Reads `str(dtype)`, for the argument `name` of `op`.
pub fn parse_dtype(op: &str, name: &str, dtype: &str) -> Result<DType> {
    Ok(match dtype {
        "torch.float32" => DType::F32,
        "torch.float16" => DType::F16,
        "torch.bfloat16" => DType::BF16,
        "torch.float8_e4m3fn" => DType::E4M3,
        "torch.float8_e5m2" => DType::E5M2,
        "torch.float8_e4m3fnuz" => DType::E4M3Fnuz,
        "torch.float8_e5m2fnuz" => DType::E5M2Fnuz,
        "torch.uint8" => DType::U8,
        // PyTorch has few ops on unsigned integers, so flags and counts may be signed.
        "torch.int32" => DType::I32,
        "torch.uint32" => DType::U32,
        "torch.uint64" | "torch.int64" => DType::U64,
        _ => {
            return Err(error!(
                InvalidArgument,
                "{op}: `{name}` is {dtype}, which no op takes"
            ));
        }
    })
}
