//! candle's dtypes and strides, in this library's terms.

use candle_core::{DType, Layout, Result, bail};

pub fn dtype(op: &str, name: &str, dtype: DType) -> Result<fp8_ops::DType> {
    Ok(match dtype {
        DType::F32 => fp8_ops::DType::F32,
        DType::F16 => fp8_ops::DType::F16,
        DType::BF16 => fp8_ops::DType::BF16,
        DType::F8E4M3 => fp8_ops::DType::E4M3,
        DType::U8 => fp8_ops::DType::U8,
        DType::U32 => fp8_ops::DType::U32,
        DType::I32 => fp8_ops::DType::I32,
        DType::I64 => fp8_ops::DType::I64,
        other => bail!(
            "{op}: `{name}` is {}, which no FP8 op takes; convert it with `to_dtype`",
            other.as_str()
        ),
    })
}

/// The elements from one row to the next, where all axes but the last flatten into rows.
pub fn row_stride(op: &str, name: &str, layout: &Layout) -> Result<usize> {
    let (dims, strides) = (layout.dims(), layout.stride());
    let cols = dims.last().copied().unwrap_or(1);
    if dims.contains(&0) {
        return Ok(cols);
    }
    // The stride of an axis of one element does not matter. The axes go innermost first.
    let mut leading = (dims.iter().zip(strides).rev().skip(1))
        .filter(|&(&size, _)| size > 1)
        .peekable();
    let row_stride = leading.peek().map_or(cols, |&(_, &stride)| stride);
    let evenly_spaced = leading.try_fold(row_stride, |expected, (&size, &stride)| {
        (stride == expected).then(|| stride * size)
    });
    let rows_are_contiguous = cols == 1 || strides.last() == Some(&1);
    if !rows_are_contiguous || row_stride < cols || evenly_spaced.is_none() {
        bail!(
            "{op}: the rows of `{name}` must be contiguous, apart and evenly spaced, but it is \
             {dims:?} with strides {strides:?}; call `contiguous()` on it"
        );
    }
    Ok(row_stride)
}
