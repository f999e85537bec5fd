//! The rules that several ops share.

use fp8_ops::plumbing::{check_tensor_core_format, ensure, error, in_op, new_output, sys};
use fp8_ops::{DType, Result, Shape, Stream, Tensor, TensorRef};

use crate::layout::{SPAN_COLS, packed_bytes};

/// N and K of a matrix that can be packed.
pub(crate) fn check_packable(op: &str, name: &str, shape: Shape) -> Result<[usize; 2]> {
    const MAX_SIZE: usize = i32::MAX as usize;
    let [n, k] = *shape else {
        return Err(error!(
            InvalidArgument, op, name => "must be a matrix of N×K, but it is {shape}"
        ));
    };
    ensure!(
        n <= MAX_SIZE && k <= MAX_SIZE,
        op, name => "is {shape}, but N and K must be at most {MAX_SIZE}"
    );
    ensure!(
        k.is_multiple_of(SPAN_COLS),
        op, name => "is {shape}, but K must be a multiple of {SPAN_COLS}"
    );
    Ok([n, k])
}

pub(crate) fn check_format(op: &str, name: &str, dtype: DType) -> Result<()> {
    match dtype.format() {
        Some(format) => check_tensor_core_format(op, name, format),
        None => Err(error!(InvalidArgument, op, name => "must be E4M3 or E5M2, but it is {dtype}")),
    }
}

/// Checks that `packed` is the storage of a matrix of `[n, k]`.
pub(crate) fn check_packed(op: &str, packed: &TensorRef, [n, k]: [usize; 2]) -> Result<()> {
    ensure!(
        packed.dtype() == DType::U8 && packed.shape().len() == 1,
        op, "packed" => "must be a vector of u8, but it is {} of {}",
        packed.shape(),
        packed.dtype()
    );
    let needed = packed_bytes([n, k]);
    ensure!(
        packed.len() == needed,
        op, "packed" => "has {} bytes, but a {n}×{k} matrix has {needed}",
        packed.len()
    );
    ensure!(
        packed.is_empty() || packed.as_ptr().addr().is_multiple_of(16),
        op, "packed" => "must be aligned to 16 bytes, but it is at {:p}",
        packed.as_ptr()
    );
    Ok(())
}

/// Memory for a GPU to report a broken pattern in. It waits for `stream`, as the check that follows
/// will, so that a capture is refused before anything is allocated.
pub(crate) fn report_buffer(op: &str, stream: &Stream) -> Result<Tensor> {
    stream.synchronize().map_err(in_op(op))?;
    let shape = [sys::FP8_SPARSE_WORKSPACE_BYTES as usize];
    new_output(op, stream.device(), DType::U8, shape)
}
