//! Pruning to the 2:4 pattern, and the check of it.

use fp8_ops::plumbing::{Launch, check_placement, ensure, ffi, in_op, new_output, sys};
use fp8_ops::{DType, Element, Result, Stream, Tensor, TensorMut, TensorRef, bf16, f16};
use rayon::prelude::*;

use crate::checks::report_buffer;
use crate::group::{GROUP_COLS, Pair, Value, score_rank};

/// Calls a function that is generic over [`Value`], for a floating-point dtype.
macro_rules! for_dtype {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::F32 => $function::<f32>($($argument),*),
            DType::F16 => $function::<f16>($($argument),*),
            DType::BF16 => $function::<bf16>($($argument),*),
            _ => $function::<u8>($($argument),*),
        }
    };
}

const PRUNE: &str = "prune";

/// Keeps the two values of largest magnitude in each group of four, and zeroes the others.
///
/// `x` is f32, f16, bf16 or FP8. NaN is the largest of all, and a tie goes to the lower column.
///
/// ```
/// use fp8_ops::{Device, Tensor};
///
/// let x = Tensor::from_slice(&Device::cpu(), &[1.0f32, -3.0, 1.0, 0.5], [1, 4])?;
/// assert_eq!(fp8_sparse::prune(&x)?.to_vec::<f32>()?, [1.0, -3.0, 0.0, 0.0]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// If `x` holds integers, its last axis is no multiple of 4, or the result cannot be allocated.
pub fn prune<'a>(x: impl Into<TensorRef<'a>>) -> Result<Tensor> {
    prune_to_new(x.into(), None)
}

/// [`prune`], keeping the two values with the highest `scores`, such as |weight| × ‖activation‖.
///
/// Scores are compared with their signs, and NaN is the highest.
///
/// # Errors
///
/// As for [`prune`], and unless `scores` is f32, f16 or bf16, with the shape and device of `x`.
pub fn prune_by_scores<'a>(
    x: impl Into<TensorRef<'a>>,
    scores: impl Into<TensorRef<'a>>,
) -> Result<Tensor> {
    prune_to_new(x.into(), Some(scores.into()))
}

fn prune_to_new(x: TensorRef, scores: Option<TensorRef>) -> Result<Tensor> {
    let mut out = new_output(PRUNE, x.device(), x.dtype(), x.shape())?;
    prune_into(&x.device().default_stream(), x, scores, &mut out)?;
    Ok(out)
}

/// [`prune`] or [`prune_by_scores`] into `out`. On a GPU it neither allocates nor synchronizes.
///
/// # Errors
///
/// As for those, and if `out` differs from `x` in shape, dtype or device, or overlaps an input.
pub fn prune_into<'a>(
    stream: &Stream,
    x: impl Into<TensorRef<'a>>,
    scores: Option<TensorRef>,
    out: impl Into<TensorMut<'a>>,
) -> Result<()> {
    let (x, out) = (x.into(), out.into());
    check_groups(PRUNE, &x)?;
    let (shape, dtype) = (x.shape(), x.dtype());
    ensure!(
        (out.shape(), out.dtype()) == (shape, dtype),
        PRUNE, "out" => "must be {shape} of {dtype}, as `x` is, but it is {} of {}",
        out.shape(),
        out.dtype()
    );
    if let Some(scores) = &scores {
        ensure!(
            scores.shape() == shape && scores.dtype().is_high_precision(),
            PRUNE, "scores" => "must be {shape} of f32, f16 or bf16, but it is {} of {}",
            scores.shape(),
            scores.dtype()
        );
    }
    let inputs = [("x", Some(&x)), ("scores", scores.as_ref())];
    check_placement(PRUNE, stream, &inputs, &[("out", Some(&out.view()))])?;
    if x.is_empty() {
        return Ok(());
    }

    let Some(gpu) = Launch::on(stream) else {
        for_dtype!(dtype, prune_on_cpu(x, scores, out));
        return Ok(());
    };
    let args = sys::fp8_sparse_prune_args {
        struct_size: size_of::<sys::fp8_sparse_prune_args>(),
        in_: gpu.matrix(&x),
        scores: scores.map(|scores| gpu.matrix(&scores)).unwrap_or_default(),
        out: gpu.matrix(&out.view()),
    };
    // SAFETY: every matrix is a checked view on this GPU, which `gpu` keeps alive.
    unsafe { ffi!(fp8_sparse_prune(gpu.context(), &args, gpu.stream())) }
}

/// The row and column at which the first group with more than two non-zeros starts, if any does.
///
/// `x` is f32, f16, bf16 or FP8, and its leading axes flatten into rows. This waits for `stream`.
///
/// ```
/// use fp8_ops::{Device, Tensor};
///
/// let cpu = Device::cpu();
/// let x = Tensor::from_slice(&cpu, &[-0.0f32, 1.0, -0.0, 2.0, f32::NAN, 1.0, 0.0, 2.0], [1, 8])?;
/// assert_eq!(fp8_sparse::find_violation(&cpu.default_stream(), &x)?, Some([0, 4]));
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// If `x` holds integers, its last axis is no multiple of 4, it is not on the stream's device, or
/// during a capture.
pub fn find_violation<'a>(
    stream: &Stream,
    x: impl Into<TensorRef<'a>>,
) -> Result<Option<[usize; 2]>> {
    first_violation("find_violation", stream, x.into())
}

pub(crate) fn first_violation(
    op: &str,
    stream: &Stream,
    x: TensorRef,
) -> Result<Option<[usize; 2]>> {
    check_groups(op, &x)?;
    check_placement(op, stream, &[("x", Some(&x))], &[])?;
    let Some(gpu) = Launch::on(stream) else {
        // It refuses a capture, as on a GPU.
        stream.synchronize().map_err(in_op(op))?;
        return Ok(for_dtype!(x.dtype(), find_on_cpu(x)));
    };
    let report = report_buffer(op, stream)?;
    let args = sys::fp8_sparse_check_args {
        struct_size: size_of::<sys::fp8_sparse_check_args>(),
        in_: gpu.matrix(&x),
        workspace: gpu.retained_ptr(&report.view()),
        workspace_bytes: report.len(),
    };
    let (mut row, mut col) = (-1i64, -1i64);
    // SAFETY: `x` and `report` are on this GPU, and the position is writable.
    unsafe {
        ffi!(fp8_sparse_check(
            gpu.context(),
            &args,
            &mut row,
            &mut col,
            gpu.stream()
        ))
    }?;
    Ok((row >= 0).then_some([row as usize, col as usize]))
}

fn check_groups(op: &str, x: &TensorRef) -> Result<()> {
    let dtype = x.dtype();
    ensure!(
        dtype.is_high_precision() || dtype.format().is_some(),
        op, "x" => "must be f32, f16, bf16 or FP8, but it is {dtype}"
    );
    ensure!(
        x.cols().is_multiple_of(GROUP_COLS),
        op => "the last axis of `x` must be a multiple of {GROUP_COLS}, but it is {}",
        x.shape()
    );
    Ok(())
}

fn prune_on_cpu<T: Value>(x: TensorRef, scores: Option<TensorRef>, mut out: TensorMut) {
    let dtype = x.dtype();
    let rows: Vec<&mut [T]> = out.host_rows_mut().collect();
    rows.into_par_iter().enumerate().for_each(|(row, pruned)| {
        let values = x.host_row::<T>(row);
        let ranks = match scores {
            None => values.iter().map(|value| value.magnitude(dtype)).collect(),
            Some(scores) => match scores.dtype() {
                DType::F16 => score_ranks::<f16>(scores, row),
                DType::BF16 => score_ranks::<bf16>(scores, row),
                _ => score_ranks::<f32>(scores, row),
            },
        };
        pruned.fill(T::default());
        for first in (0..values.len()).step_by(GROUP_COLS) {
            for at in Pair::highest(|at| ranks[first + at]).0 {
                pruned[first + at] = values[first + at];
            }
        }
    });
}

fn score_ranks<T: Element + Into<f32>>(scores: TensorRef, row: usize) -> Vec<u32> {
    let scores = scores.host_row::<T>(row).iter();
    scores.map(|&score| score_rank(score.into())).collect()
}

fn find_on_cpu<T: Value>(x: TensorRef) -> Option<[usize; 2]> {
    let dtype = x.dtype();
    let is_non_zero = |value: &&T| value.magnitude(dtype) != 0;
    let rows = if x.is_empty() { 0 } else { x.rows() };
    (0..rows).into_par_iter().find_map_first(|row| {
        let mut groups = x.host_row::<T>(row).chunks_exact(GROUP_COLS);
        let index = groups.position(|group| group.iter().filter(is_non_zero).count() > 2)?;
        Some([row, index * GROUP_COLS])
    })
}
