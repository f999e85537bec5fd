//! Padding around a matrix.

use fp8_ops::{DType, Device, Tensor};

use crate::upload;

/// A matrix's place in a larger buffer of NaN, which exposes reads and writes out of bounds.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    rows: usize,
    cols: usize,
    left: usize,
    /// The columns of the whole buffer.
    pub width: usize,
}

impl Frame {
    /// `left` and `right` columns beside the matrix, and one row below it.
    pub fn new([rows, cols]: [usize; 2], left: usize, right: usize) -> Self {
        Self {
            rows,
            cols,
            left,
            width: left + cols + right,
        }
    }

    /// The whole buffer's values, given the matrix's.
    pub fn around(&self, values: &[f32]) -> Vec<f32> {
        let mut whole = vec![f32::NAN; (self.rows + 1) * self.width];
        for row in 0..self.rows {
            whole[row * self.width + self.left..][..self.cols]
                .copy_from_slice(&values[row * self.cols..][..self.cols]);
        }
        whole
    }

    /// The whole buffer on a device, given the matrix's values.
    pub fn upload(&self, device: &Device, values: &[f32], dtype: DType) -> Tensor {
        upload(
            device,
            &self.around(values),
            dtype,
            [self.rows + 1, self.width],
        )
    }

    /// The whole buffer on a device, all NaN.
    pub fn blank(&self, device: &Device, dtype: DType) -> Tensor {
        self.upload(device, &vec![f32::NAN; self.rows * self.cols], dtype)
    }

    /// The matrix within the buffer.
    pub fn view<'a>(&self, whole: &'a Tensor) -> fp8_ops::TensorRef<'a> {
        let rows = whole.view().slice_rows(..self.rows);
        rows.and_then(|rows| rows.slice_cols(self.left..self.left + self.cols))
            .expect("it fits")
    }

    /// The matrix within the buffer, for writing.
    pub fn view_mut<'a>(&self, whole: &'a mut Tensor) -> fp8_ops::TensorMut<'a> {
        let rows = whole.view_mut().slice_rows(..self.rows);
        rows.and_then(|rows| rows.slice_cols(self.left..self.left + self.cols))
            .expect("it fits")
    }
}
