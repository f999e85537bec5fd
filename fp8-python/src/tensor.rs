//! Reads PyTorch's tensors through their Python attributes, and views their memory.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use fp8_ops::{
    BatchMut, BatchRef, DType, Device, Error, Format, Granularity, ScaledTensorMut,
    ScaledTensorRef, TensorMut, TensorRef,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::{Exception, Result, ensure, invalid};
use crate::torch;

/// An argument as Python passed it.
pub type Object<'py> = Bound<'py, PyAny>;

/// The name of an op, which starts each message about its arguments.
#[derive(Clone, Copy)]
pub struct Op(pub &'static str);

impl Op {
    /// Reads the argument `name`, which Python has checked to be a `torch.Tensor`.
    pub fn tensor<'py>(self, name: &'static str, object: Object<'py>) -> Result<Tensor<'py>> {
        let (Self(op), py) = (self, object.py());
        let Ok(Some((ordinal, address))) = location(&object) else {
            return Err(invalid!(
                op, name => "must be a strided tensor with memory on the CPU or a CUDA device, \
                 but it is {} on {}",
                object.getattr("layout")?,
                object.getattr("device")?
            ));
        };
        let dtype = self.dtype(name, &object.getattr(intern!(py, "dtype"))?)?;
        ensure!(
            !object.call_method0(intern!(py, "is_neg"))?.is_truthy()?,
            op, name => "must hold its values, but it is a negated view; call `.resolve_neg()` on \
             it"
        );
        // FSDP frees the storage of tensors that stay alive. Their address is then null plus their
        // offset. It is recorded as null, which a view refuses.
        let offset: usize = object
            .call_method0(intern!(py, "storage_offset"))?
            .extract()?;
        let is_freed = offset.checked_mul(dtype.size()) == Some(address);
        Ok(Tensor {
            op,
            name,
            shape: sizes(object.getattr(intern!(py, "shape"))?)?,
            strides: sizes(object.call_method0(intern!(py, "stride"))?)?,
            dtype,
            device: device(ordinal)?,
            batch: None,
            ordinal,
            address: if is_freed { 0 } else { address },
            object,
        })
    }

    /// Reads an argument that may be `None`.
    pub fn optional<'py>(
        self,
        name: &'static str,
        object: Option<Object<'py>>,
    ) -> Result<Option<Tensor<'py>>> {
        object.map(|object| self.tensor(name, object)).transpose()
    }

    /// Reads a `torch.dtype`.
    pub fn dtype(self, name: &str, object: &Object) -> Result<DType> {
        let dtype = torch::dtype(object)?;
        dtype.ok_or_else(|| invalid!(self.0, name => "is {object}, which no op takes"))
    }

    pub fn format(self, name: &str, dtype: DType) -> Result<Format> {
        let format = dtype.format();
        format.ok_or_else(|| invalid!(self.0, name => "must be FP8, but it is {dtype}"))
    }
}

/// Opens each GPU on first use. Like PyTorch's own contexts, it is then shared by the whole
/// process.
fn device(ordinal: Option<usize>) -> Result<&'static Device> {
    static CPU: Device = Device::cpu();
    static GPUS: Mutex<BTreeMap<usize, &'static Device>> = Mutex::new(BTreeMap::new());

    let Some(ordinal) = ordinal else {
        return Ok(&CPU);
    };
    let mut gpus = GPUS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(gpu) = gpus.get(&ordinal) {
        return Ok(gpu);
    }
    let gpu = Box::leak(Box::new(Device::cuda(ordinal)?));
    Ok(gpus.entry(ordinal).or_insert(gpu))
}

/// A tensor's CUDA ordinal, or none on the CPU, and its address. Sparse layouts raise here.
fn location(tensor: &Object) -> PyResult<Option<(Option<usize>, usize)>> {
    let py = tensor.py();
    let ordinal = if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
        Some(tensor.call_method0(intern!(py, "get_device"))?.extract()?)
    } else if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        None
    } else {
        return Ok(None);
    };
    let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    Ok(Some((ordinal, address)))
}

fn sizes(tuple: Object) -> PyResult<Vec<usize>> {
    let tuple = tuple.cast::<PyTuple>()?;
    tuple.iter_borrowed().map(|size| size.extract()).collect()
}

/// A tensor that is an argument of an op.
pub struct Tensor<'py> {
    pub op: &'static str,
    pub name: &'static str,
    /// Keeps the memory alive. Its axes may no longer be those of `shape`.
    pub object: Object<'py>,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    /// The size and the stride of a first axis that [`Self::into_batch`] took off.
    pub batch: Option<(usize, usize)>,
    pub dtype: DType,
    pub device: &'static Device,
    pub ordinal: Option<usize>,
    pub address: usize,
}

impl Tensor<'_> {
    /// A view to read.
    pub fn view(&self) -> Result<TensorRef<'_>> {
        let stride = self.row_stride()?;
        // SAFETY: `object` holds this memory. PyTorch orders its free and its writes behind the
        // work on the current stream, as it does for its own ops.
        unsafe {
            TensorRef::from_raw_parts(self.device, self.data(), self.dtype, &self.shape, stride)
        }
        .map_err(|error| self.blame(error))
    }

    /// A view to write.
    pub fn view_mut(&mut self) -> Result<TensorMut<'_>> {
        self.alias_mut()
    }

    /// As `view_mut`, for a method that holds `&mut self` and still has to name the tensor.
    fn alias_mut(&self) -> Result<TensorMut<'_>> {
        let stride = self.row_stride()?;
        // SAFETY: as in `view`. Ops refuse an output that overlaps another argument.
        unsafe {
            TensorMut::from_raw_parts(self.device, self.data(), self.dtype, &self.shape, stride)
        }
        .map_err(|error| self.blame(error))
    }

    /// Makes three axes a batch of matrices. `shape` and `strides` then describe each matrix.
    pub fn into_batch(mut self) -> Self {
        // A batch of none has no first matrix to view, so it stays an empty tensor of three axes.
        if self.shape.len() == 3 && self.shape[0] > 0 {
            self.batch = Some((self.shape.remove(0), self.strides.remove(0)));
        }
        self
    }

    /// Lets a batch of one, or a lone element, serve any batch.
    pub fn broadcast(&mut self) {
        self.batch = self.batch.filter(|&(count, _)| count != 1);
        if self.shape.iter().all(|&size| size == 1) {
            (self.shape, self.strides) = (vec![1, 1], vec![1, 1]);
        }
    }

    /// A view of the result of [`Self::into_batch`], to read.
    pub fn batch(&self) -> Result<BatchRef<'_>> {
        let Some((count, stride)) = self.batch else {
            return Ok(self.view()?.into());
        };
        // SAFETY: as in `view`, for each matrix.
        unsafe { BatchRef::from_raw_parts(self.view()?, count, stride) }
            .map_err(|error| self.blame(error))
    }

    /// As [`Self::batch`], to write.
    pub fn batch_mut(&mut self) -> Result<BatchMut<'_>> {
        let Some((count, stride)) = self.batch else {
            return Ok(self.view_mut()?.into());
        };
        // SAFETY: as in `view_mut`, for each matrix.
        unsafe { BatchMut::from_raw_parts(self.alias_mut()?, count, stride) }
            .map_err(|error| self.blame(error))
    }

    /// Adds an axis of one.
    pub fn unsqueeze(&mut self, axis: usize) {
        self.shape.insert(axis, 1);
        self.strides.insert(axis, 1);
    }

    /// These codes with their scales. No op here looks at the dtype that they were quantized from.
    pub fn scaled<'a>(
        &'a self,
        scales: &'a Self,
        granularity: Granularity,
    ) -> Result<ScaledTensorRef<'a>> {
        self.format()?;
        ScaledTensorRef::from_parts(self.view()?, scales.view()?, granularity, DType::F32)
            .map_err(|error| scales.blame(error))
    }

    /// As [`Self::scaled`], to write.
    pub fn scaled_mut<'a>(
        &'a mut self,
        scales: &'a mut Self,
        granularity: Granularity,
    ) -> Result<ScaledTensorMut<'a>> {
        self.format()?;
        let (codes, scales) = (self.view_mut()?, scales.view_mut()?);
        Ok(ScaledTensorMut::from_parts(
            codes,
            scales,
            granularity,
            DType::F32,
        )?)
    }

    pub fn format(&self) -> Result<Format> {
        Op(self.op).format(self.name, self.dtype)
    }

    /// Swaps the last two axes, if there are two.
    pub fn transpose(&mut self) {
        if let Some(axis) = self.shape.len().checked_sub(2) {
            self.shape.swap(axis, axis + 1);
            self.strides.swap(axis, axis + 1);
        }
    }

    /// Whether both describe the same elements.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.address, self.ordinal, self.dtype) == (other.address, other.ordinal, other.dtype)
            && (&self.shape, &self.strides) == (&other.shape, &other.strides)
    }

    /// Names the op and this argument, in an error from a constructor that was given its memory.
    pub fn blame(&self, error: Error) -> Exception {
        let error = error.with(|message| {
            if message.argument.is_empty() {
                message.rule.insert_str(0, "is invalid: ");
            }
            (message.op, message.argument) = (self.op.into(), self.name.into());
        });
        error.into()
    }

    /// The distance between rows, if they are contiguous and evenly spaced, as a view's must be.
    /// An axis of one may have any stride.
    pub fn even_rows(&self) -> Option<usize> {
        let mut axes = self
            .shape
            .iter()
            .copied()
            .zip(self.strides.iter().copied())
            .rev();
        let (cols, col_stride) = axes.next().unwrap_or((1, 1));
        if self.shape.contains(&0) {
            return Some(cols);
        }
        let leading = axes.filter(|&(size, _)| size > 1);
        let row_stride = leading.clone().next().map_or(cols, |(_, stride)| stride);
        let mut nested = leading.clone().zip(leading.skip(1));
        let even =
            nested.all(|((size, stride), (_, outer))| size.checked_mul(stride) == Some(outer));
        ((cols == 1 || col_stride == 1) && row_stride >= cols && even).then_some(row_stride)
    }

    pub fn is_packed(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        let next =
            |packed, (&size, &stride)| (size == 1 || stride == packed).then(|| packed * size);
        self.shape.contains(&0) || axes.try_fold(1, next).is_some()
    }

    fn row_stride(&self) -> Result<usize> {
        let Self {
            op,
            name,
            shape,
            strides,
            ..
        } = self;
        self.even_rows().ok_or_else(|| {
            invalid!(
                op, name => "must have contiguous, evenly spaced rows, but its shape is \
                 {shape:?} and its strides are {strides:?}; call `.contiguous()` on it"
            )
        })
    }

    fn data(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

/// A view of an argument that may be `None`.
pub fn view_optional<'a>(tensor: &'a Option<Tensor>) -> Result<Option<TensorRef<'a>>> {
    tensor.as_ref().map(Tensor::view).transpose()
}
