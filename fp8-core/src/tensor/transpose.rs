//! The transpose of a matrix.

use half::f16;

use crate::error::error;
use crate::gpu::ffi;
use crate::launch::Launch;

use crate::tensor::new_output;
use crate::{DType, Element, Result, Shape, Stream, Tensor, TensorMut, TensorRef};

pub(crate) const TRANSPOSE: &str = "transpose";

impl TensorRef<'_> {
    /// A new matrix whose rows are the columns of this one.
    ///
    /// # Errors
    ///
    /// If this is not a matrix, its dtype has 64 bits, or the result cannot be allocated.
    pub fn transpose(&self) -> Result<Tensor> {
        let shape = self.transposed_shape()?;
        let mut out = new_output(TRANSPOSE, self.device, self.dtype(), shape)?;
        self.transpose_into(&self.device.default_stream(), &mut out)?;
        Ok(out)
    }

    /// [`transpose`](Self::transpose) with no allocation or synchronization.
    ///
    /// # Errors
    ///
    /// As for [`transpose`](Self::transpose), and if `out` has another dtype or shape, overlaps
    /// this tensor, or either is on another device.
    pub fn transpose_into<'b>(&self, stream: &Stream, out: impl Into<TensorMut<'b>>) -> Result<()> {
        let out = out.into();
        self.check_copy(&out.view(), self.transposed_shape()?, TRANSPOSE)?;
        self.check_apart(TRANSPOSE, stream, &out.view())?;

        let Some(launch) = Launch::on(stream) else {
            return match self.dtype().size() {
                1 => transpose_on_cpu::<u8>(*self, out),
                2 => transpose_on_cpu::<f16>(*self, out),
                _ => transpose_on_cpu::<u32>(*self, out),
            };
        };
        let args = self.copy_args(launch, &out);
        // SAFETY: both matrices are whole views on this GPU, which `launch` keeps alive.
        unsafe { ffi!(fp8_transpose(launch.context(), &args, launch.stream())) }
    }

    pub(crate) fn transposed_shape(&self) -> Result<Shape> {
        match (&*self.shape(), self.dtype()) {
            (_, dtype @ (DType::U64 | DType::I64)) => Err(error!(
                Unsupported,
                TRANSPOSE => "an element must have at most 4 bytes, but the tensor is {dtype}"
            )),
            (&[rows, cols], _) => Ok(Shape::of([cols, rows])),
            _ => Err(error!(
                InvalidArgument, TRANSPOSE => "the tensor must be a matrix, but it is {}",
                self.shape()
            )),
        }
    }
}

impl Tensor {
    /// A new matrix whose rows are the columns of this one.
    ///
    /// # Errors
    ///
    /// As for [`TensorRef::transpose`].
    pub fn transpose(&self) -> Result<Self> {
        self.view().transpose()
    }
}

/// Reads a band of rows at a time, so that the cache keeps the lines that the next columns need.
fn transpose_on_cpu<T: Element>(source: TensorRef, out: TensorMut) -> Result<()> {
    const BAND: usize = 64;
    let (source, mut out) = (source.reinterpret(T::DTYPE)?, out.reinterpret(T::DTYPE)?);
    if source.is_empty() {
        return Ok(());
    }
    for top in (0..source.rows()).step_by(BAND) {
        let height = BAND.min(source.rows() - top);
        let band: [&[T]; BAND] = std::array::from_fn(|row| source.host_row(top + row % height));
        for (col, out_row) in out.host_rows_mut().enumerate() {
            for (element, row) in out_row[top..].iter_mut().zip(&band) {
                *element = row[col];
            }
        }
    }
    Ok(())
}
