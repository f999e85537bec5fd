//! The weighted sum of chosen rows, which ends a mixture-of-experts layer.

use std::ops::Range;

use fp8_core::plumbing::{Launch, check_placement, ensure, ffi, new_output, sys};
use fp8_core::{DType, Overflow, Result, Shape, Stream, Tensor, TensorMut, TensorRef};
use multiversion::multiversion;

use super::WriteMode;
use crate::quantize::{RUN, check_high_precision, check_shape, load, named_row, store};

const OP: &str = "combine_rows";

/// `out[t] = Σⱼ weights[t, j] × rows[indices[t, j]]`, in the dtype of `rows`.
///
/// `indices` are i32, and count the flattened rows. One that is out of range, such as −1 for a
/// dropped token, adds nothing, whatever its weight. The result has the shape of `indices`, with
/// the columns of `rows` as its last axis. Each term is one fused multiply-add in f32, in the order
/// of `j`, so the CPU and the GPU give the same bits.
///
/// ```
/// use fp8_ops::{Device, Tensor, combine_rows};
///
/// let cpu = Device::cpu();
/// let rows = Tensor::from_slice(&cpu, &[1.0f32, 2.0, 10.0, 20.0], [2, 2])?;
/// let indices = Tensor::from_slice(&cpu, &[0, 1, 1, -1], [2, 2])?;
/// let weights = Tensor::from_slice(&cpu, &[0.5f32, 0.5, 1.0, 1.0], [2, 2])?;
/// let out = combine_rows(&rows, &indices, &weights)?;
/// assert_eq!(out.to_vec::<f32>()?, [5.5, 11.0, 10.0, 20.0]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// If `rows` or `weights` is not f32, f16 or bf16, `indices` is not i32 in the shape of `weights`,
/// the three are not on one device, or the result cannot be allocated.
pub fn combine_rows<'a>(
    rows: impl Into<TensorRef<'a>>,
    indices: impl Into<TensorRef<'a>>,
    weights: impl Into<TensorRef<'a>>,
) -> Result<Tensor> {
    let (rows, indices) = (rows.into(), indices.into());
    let shape = indices.shape().with_cols(rows.cols());
    let mut out = new_output(OP, rows.device(), rows.dtype(), shape)?;
    let (stream, mode) = (rows.device().default_stream(), WriteMode::Overwrite);
    combine_rows_into(&stream, rows, indices, weights, mode, &mut out)?;
    Ok(out)
}

/// [`combine_rows`] to the dtype of `out`, with no allocation, synchronization or workspace.
///
/// Under [`WriteMode::Add`] each sum starts from what `out` holds, such as a residual.
///
/// # Errors
///
/// As for [`combine_rows`], and if `out` is not f32, f16 or bf16, has another shape, overlaps an
/// input or is on another device.
pub fn combine_rows_into<'a, 'b>(
    stream: &Stream,
    rows: impl Into<TensorRef<'a>>,
    indices: impl Into<TensorRef<'a>>,
    weights: impl Into<TensorRef<'a>>,
    mode: WriteMode,
    out: impl Into<TensorMut<'b>>,
) -> Result<()> {
    let (rows, indices, weights, out) = (rows.into(), indices.into(), weights.into(), out.into());
    let shape = check_terms(OP, &rows, &indices, &weights)?;
    check_high_precision(OP, "out", out.dtype())?;
    check_shape(OP, "out", out.shape(), shape)?;
    let inputs = [
        ("rows", Some(&rows)),
        ("indices", Some(&indices)),
        ("weights", Some(&weights)),
    ];
    check_placement(OP, stream, &inputs, &[("out", Some(&out.view()))])?;

    let Some(launch) = Launch::on(stream) else {
        let terms = Terms {
            rows,
            indices,
            weights,
            mode,
        };
        return terms.write(0..out.rows(), out);
    };
    let args = sys::fp8_combine_rows_args {
        struct_size: size_of::<sys::fp8_combine_rows_args>(),
        rows: launch.matrix(&rows),
        weights: launch.matrix(&weights),
        indices: launch.retained_ptr(&indices),
        indices_stride: indices.row_stride() as i64,
        out: launch.matrix(&out.view()),
        add_to_output: (mode == WriteMode::Add).into(),
    };
    // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive. The kernel
    // follows no index that is out of range.
    unsafe { ffi!(fp8_combine_rows(launch.context(), &args, launch.stream()) as OP) }
}

/// Checks the inputs of the sums, and returns the shape of the sums.
pub(super) fn check_terms(
    op: &str,
    rows: &TensorRef,
    indices: &TensorRef,
    weights: &TensorRef,
) -> Result<Shape> {
    check_high_precision(op, "rows", rows.dtype())?;
    check_high_precision(op, "weights", weights.dtype())?;
    ensure!(
        indices.dtype() == DType::I32,
        op, "indices" => "must be i32, but they are {}",
        indices.dtype()
    );
    check_shape(op, "weights", weights.shape(), indices.shape())?;
    Ok(indices.shape().with_cols(rows.cols()))
}

/// The checked inputs, on the CPU.
struct Terms<'a> {
    rows: TensorRef<'a>,
    indices: TensorRef<'a>,
    weights: TensorRef<'a>,
    mode: WriteMode,
}

impl Terms<'_> {
    /// `out` has the rows of `tokens`, which are halved among threads.
    fn write(&self, tokens: Range<usize>, mut out: TensorMut) -> Result<()> {
        const VALUES_FOR_ONE_THREAD: usize = 1 << 14;
        if tokens.len() > 1 && out.len() > VALUES_FOR_ONE_THREAD {
            let middle = tokens.start.midpoint(tokens.end);
            let (top, bottom) = out.split_at_row(middle - tokens.start)?;
            let (top, bottom) = rayon::join(
                || self.write(tokens.start..middle, top),
                || self.write(middle..tokens.end, bottom),
            );
            return top.and(bottom);
        }
        for col in (0..out.cols()).step_by(RUN) {
            for (row, token) in tokens.clone().enumerate() {
                let sums = &mut [0.0; RUN][..RUN.min(out.cols() - col)];
                if self.mode == WriteMode::Add {
                    load(&out.view(), row, col, sums);
                }
                self.add(token, col, sums);
                store(sums, Overflow::default(), &mut out, row, col);
            }
        }
        Ok(())
    }

    fn add(&self, token: usize, col: usize, sums: &mut [f32]) {
        let (values, mut weight) = (&mut [0.0; RUN][..sums.len()], [0.0]);
        for (term, &index) in self.indices.host_row::<i32>(token).iter().enumerate() {
            if let Some(row) = named_row(index, self.rows.rows()) {
                load(&self.weights, token, term, &mut weight);
                load(&self.rows, row, col, values);
                add_multiple(sums, weight[0], values);
            }
        }
    }
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn add_multiple(sums: &mut [f32], weight: f32, values: &[f32]) {
    for (sum, &value) in sums.iter_mut().zip(values) {
        *sum = weight.mul_add(value, *sum);
    }
}
