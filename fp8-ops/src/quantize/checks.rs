//! The rules that several of these ops share.

use fp8_core::plumbing::ensure;
use fp8_core::{DType, Granularity, Result, Shape, TensorRef};

pub(crate) fn check_high_precision(op: &str, name: &str, dtype: DType) -> Result<()> {
    ensure!(dtype.is_high_precision(), op, name => "must be f32, f16 or bf16, but it is {dtype}");
    Ok(())
}

pub(crate) fn check_shape(op: &str, name: &str, actual: Shape, expected: Shape) -> Result<()> {
    ensure!(actual == expected, op, name => "must be {expected}, but it is {actual}");
    Ok(())
}

/// Checks that `values` has one for each block of a tensor of `shape`. It may be shaped like the
/// scales, or like them flattened to a matrix or a vector.
pub(super) fn check_one_per_block(
    op: &str,
    name: &str,
    values: &TensorRef,
    shape: Shape,
    granularity: Granularity,
) -> Result<()> {
    let (actual, expected) = (values.shape(), granularity.scales_shape(shape));
    let is_flat = values.len() == 1
        || actual.len() == 1
        || (actual.len() == 2 && actual.last() == expected.last());
    ensure!(
        actual == expected || (is_flat && values.len() == expected.iter().product::<usize>()),
        op, name => "must be {expected} for {shape} scaled {granularity}, but it is {actual}"
    );
    check_packed(op, name, values)
}

/// Checks that the argument `name` is packed i32.
pub(crate) fn check_indices(op: &str, name: &str, indices: &TensorRef) -> Result<()> {
    let dtype = indices.dtype();
    ensure!(dtype == DType::I32, op, name => "must be i32, but it is {dtype}");
    check_packed(op, name, indices)
}

pub(super) fn check_packed(op: &str, name: &str, tensor: &TensorRef) -> Result<()> {
    ensure!(
        tensor.is_packed(),
        op, name => "must be packed, but it is {} with a row stride of {}",
        tensor.shape(),
        tensor.row_stride()
    );
    Ok(())
}
