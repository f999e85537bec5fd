//! Conversions between views and the C API's structs.

use fp8_core::plumbing::raw_dtype;
use fp8_ops::{DType, Device, Granularity, Result, TensorMut, TensorRef};
use fp8_sys::*;

pub fn matrix(view: TensorRef) -> fp8_matrix {
    fp8_matrix {
        data: view.as_ptr().cast_mut(),
        rows: view.rows() as i64,
        cols: view.cols() as i64,
        stride: view.row_stride() as i64,
        dtype: raw_dtype(view.dtype()),
    }
}

pub fn per_row(view: TensorRef) -> fp8_scales {
    fp8_scales {
        data: view.as_ptr().cast_mut().cast(),
        rows: view.rows() as i64,
        cols: 1,
        block_rows: 1,
        block_cols: FP8_WHOLE_AXIS,
    }
}

pub fn view(device: &Device, matrix: fp8_matrix) -> Result<TensorMut<'_>> {
    let dtypes = [
        DType::F32,
        DType::F16,
        DType::E4M3,
        DType::E5M2,
        DType::E4M3Fnuz,
    ];
    let dtype = (dtypes
        .into_iter()
        .find(|&dtype| raw_dtype(dtype) == matrix.dtype))
    .expect("listed");
    let shape = [matrix.rows as usize, matrix.cols as usize];
    // SAFETY: the fixture outlives the call. A view that breaks a rule is refused before use.
    unsafe { TensorMut::from_raw_parts(device, matrix.data, dtype, shape, matrix.stride as usize) }
}

pub fn floats(device: &Device, data: *const f32, rows: i64, cols: i64) -> Result<TensorMut<'_>> {
    let matrix = fp8_matrix {
        data: data.cast_mut().cast(),
        rows,
        cols,
        stride: cols,
        dtype: FP8_DTYPE_F32,
    };
    view(device, matrix)
}

pub fn scales(device: &Device, scales: fp8_scales) -> Result<TensorMut<'_>> {
    floats(device, scales.data, scales.rows, scales.cols)
}

pub fn granularity(scales: fp8_scales) -> Granularity {
    match (scales.block_rows, scales.block_cols) {
        (FP8_WHOLE_AXIS, _) => Granularity::PerTensor,
        (_, FP8_WHOLE_AXIS) => Granularity::PerRow,
        (1, _) => Granularity::Group1x128,
        _ => Granularity::Block128x128,
    }
}
