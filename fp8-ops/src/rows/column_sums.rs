//! The sum down each column, which is the gradient of a bias.

use std::ops::Range;

use fp8_core::plumbing::{Launch, check_placement, ensure, ffi, new_output, new_workspace, sys};
use fp8_core::{DType, Overflow, Result, Stream, Tensor, TensorMut, TensorRef, Workspace};

use super::WriteMode;
use crate::quantize::{RUN, check_high_precision, combine, load, store};

const OP: &str = "column_sums";

/// The sum of the flattened rows of `x`, as a vector of f32. No rows give zeros.
///
/// The additions are in f32. On each kind of device their order depends on the shape alone.
///
/// ```
/// use fp8_ops::{Device, Tensor, column_sums};
///
/// let gradient = Tensor::from_slice(&Device::cpu(), &[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
/// assert_eq!(column_sums(&gradient)?.to_vec::<f32>()?, [4.0, 6.0]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// If `x` is not f32, f16 or bf16, or the result cannot be allocated.
pub fn column_sums<'a>(x: impl Into<TensorRef<'a>>) -> Result<Tensor> {
    let x = x.into();
    let device = x.device();
    let mut workspace = new_workspace(OP, device, column_sums_workspace_size(x)?)?;
    let mut out = new_output(OP, device, DType::F32, [x.cols()])?;
    let stream = device.default_stream();
    column_sums_into(&stream, x, WriteMode::Overwrite, &mut out, &mut workspace)?;
    Ok(out)
}

/// The bytes of workspace that [`column_sums_into`] needs for `x`, or for fewer of its rows. It is
/// at most 512 KiB.
///
/// # Errors
///
/// If `x` is not f32, f16 or bf16.
pub fn column_sums_workspace_size<'a>(x: impl Into<TensorRef<'a>>) -> Result<usize> {
    let x = x.into();
    check_high_precision(OP, "x", x.dtype())?;
    if x.device().is_cpu() {
        return Ok(0);
    }
    let mut args = sys::fp8_column_sums_args {
        struct_size: size_of::<sys::fp8_column_sums_args>(),
        ..Default::default()
    };
    (args.in_.rows, args.in_.cols) = (x.rows() as i64, x.cols() as i64);
    let mut bytes = 0;
    // SAFETY: the query reads `args`, follows none of its pointers, and writes `bytes`.
    unsafe { ffi!(fp8_column_sums_workspace_size(&args, &mut bytes) as OP) }?;
    Ok(bytes)
}

/// [`column_sums`] with no allocation or synchronization. `out` is one row of f32, f16 or bf16.
///
/// # Errors
///
/// If a dtype is not one of those, `out` has not one value for each column, the workspace is too
/// small, or the arguments overlap or are on another device.
pub fn column_sums_into<'a, 'b>(
    stream: &Stream,
    x: impl Into<TensorRef<'a>>,
    mode: WriteMode,
    out: impl Into<TensorMut<'b>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let (x, out, scratch) = (x.into(), out.into(), workspace.view_mut());
    let scratch = scratch.as_ref().map(TensorMut::view);
    check_high_precision(OP, "x", x.dtype())?;
    check_high_precision(OP, "out", out.dtype())?;
    ensure!(
        (out.rows(), out.cols()) == (1, x.cols()),
        OP, "out" => "must be one row of {} for `x` of {}, but it is {}",
        x.cols(),
        x.shape(),
        out.shape()
    );
    let outputs = [("out", Some(&out.view())), ("workspace", scratch.as_ref())];
    check_placement(OP, stream, &[("x", Some(&x))], &outputs)?;

    let Some(launch) = Launch::on(stream) else {
        sum_on_cpu(&x, mode, out);
        return Ok(());
    };
    let mut args = sys::fp8_column_sums_args {
        struct_size: size_of::<sys::fp8_column_sums_args>(),
        in_: launch.matrix(&x),
        out: launch.matrix(&out.view()),
        add_to_output: (mode == WriteMode::Add).into(),
        ..Default::default()
    };
    (args.workspace, args.workspace_bytes) = launch.workspace(scratch.as_ref());
    // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive.
    unsafe { ffi!(fp8_column_sums(launch.context(), &args, launch.stream()) as OP) }
}

fn sum_on_cpu(x: &TensorRef, mode: WriteMode, mut out: TensorMut) {
    for col in (0..x.cols()).step_by(RUN) {
        let sums = &mut [0.0; RUN][..RUN.min(x.cols() - col)];
        sum_rows(x, 0..x.rows(), col, sums);
        if mode == WriteMode::Add {
            add_row(&out.view(), 0, col, sums);
        }
        store(sums, Overflow::default(), &mut out, 0, col);
    }
}

/// Adds `rows` to `sums`. Halving them spreads the work, and keeps the rounding error small.
fn sum_rows(x: &TensorRef, rows: Range<usize>, col: usize, sums: &mut [f32]) {
    const ROWS_IN_ORDER: usize = 64;
    if rows.len() <= ROWS_IN_ORDER {
        return rows.for_each(|row| add_row(x, row, col, sums));
    }
    let middle = rows.start.midpoint(rows.end);
    let lower = &mut [0.0; RUN][..sums.len()];
    rayon::join(
        || sum_rows(x, rows.start..middle, col, sums),
        || sum_rows(x, middle..rows.end, col, lower),
    );
    combine(sums, lower, |upper, lower| upper + lower);
}

fn add_row(x: &TensorRef, row: usize, col: usize, sums: &mut [f32]) {
    let values = &mut [0.0; RUN][..sums.len()];
    load(x, row, col, values);
    combine(sums, values, |sum, value| sum + value);
}
