//! The gradients of the weighted sum of chosen rows.

use fp8_core::plumbing::{Launch, check_placement, ensure, ffi, sys};
use fp8_core::{Overflow, Result, Stream, TensorMut, TensorRef};

use super::combine::check_terms;
use crate::quantize::{RUN, check_high_precision, check_shape, chunks, load, named_row, store};

const OP: &str = "combine_rows_backward";

/// The gradients of [`combine_rows`](crate::combine_rows), from one pass over `rows`. It neither
/// allocates nor synchronizes.
///
/// - `grad_rows[indices[t, j]] = weights[t, j] × grad_out[t]`. The indices must be distinct, as
///   those of [`route`](crate::route) are: a row that is named twice receives a mix of its two
///   terms. One that is not named is left as it was.
/// - `grad_weights[t, j] = Σ grad_out[t] × rows[indices[t, j]]`, or 0 if that is out of range.
///
/// `grad_out` and `grad_rows` have the dtype of `rows`. `grad_weights` is f32, f16 or bf16.
///
/// # Errors
///
/// As for [`combine_rows`](crate::combine_rows), and if a gradient has another shape or dtype, or
/// an output overlaps another argument.
pub fn combine_rows_backward_into<'a>(
    stream: &Stream,
    grad_out: impl Into<TensorRef<'a>>,
    rows: impl Into<TensorRef<'a>>,
    indices: impl Into<TensorRef<'a>>,
    weights: impl Into<TensorRef<'a>>,
    grad_rows: Option<TensorMut>,
    grad_weights: Option<TensorMut>,
) -> Result<()> {
    let (grad_out, rows) = (grad_out.into(), rows.into());
    let (indices, weights) = (indices.into(), weights.into());
    let rows_out = grad_rows.as_ref().map(TensorMut::view);
    let weights_out = grad_weights.as_ref().map(TensorMut::view);
    let out_shape = check_terms(OP, &rows, &indices, &weights)?;
    for (name, gradient, shape) in [
        ("grad_out", Some(grad_out), out_shape),
        ("grad_rows", rows_out, rows.shape()),
    ] {
        let Some(gradient) = gradient else { continue };
        let (actual, expected) = (gradient.dtype(), rows.dtype());
        ensure!(actual == expected, OP, name => "must be {expected} like `rows`, but it is {actual}");
        check_shape(OP, name, gradient.shape(), shape)?;
    }
    if let Some(gradient) = &weights_out {
        check_high_precision(OP, "grad_weights", gradient.dtype())?;
        check_shape(OP, "grad_weights", gradient.shape(), weights.shape())?;
    }
    let inputs = [
        ("grad_out", Some(&grad_out)),
        ("rows", Some(&rows)),
        ("indices", Some(&indices)),
        ("weights", Some(&weights)),
    ];
    let outputs = [
        ("grad_rows", rows_out.as_ref()),
        ("grad_weights", weights_out.as_ref()),
    ];
    check_placement(OP, stream, &inputs, &outputs)?;

    let Some(launch) = Launch::on(stream) else {
        differentiate_on_cpu([grad_out, rows, indices, weights], grad_rows, grad_weights);
        return Ok(());
    };
    let optional = |view: Option<TensorRef>| view.map(|view| launch.matrix(&view));
    let args = sys::fp8_combine_rows_backward_args {
        struct_size: size_of::<sys::fp8_combine_rows_backward_args>(),
        rows: launch.matrix(&rows),
        weights: launch.matrix(&weights),
        indices: launch.retained_ptr(&indices),
        indices_stride: indices.row_stride() as i64,
        grad_out: launch.matrix(&grad_out),
        grad_rows: optional(rows_out).unwrap_or_default(),
        grad_weights: optional(weights_out).unwrap_or_default(),
    };
    // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive. The kernel
    // follows no index that is out of range.
    unsafe { ffi!(fp8_combine_rows_backward(launch.context(), &args, launch.stream()) as OP) }
}

fn differentiate_on_cpu(
    [grad_out, rows, indices, weights]: [TensorRef; 4],
    mut grad_rows: Option<TensorMut>,
    mut grad_weights: Option<TensorMut>,
) {
    let (mut gradients, mut values, mut weight) = ([0.0; RUN], [0.0; RUN], [0.0]);
    for choice in 0..indices.len() {
        let (token, term) = (choice / indices.cols(), choice % indices.cols());
        let mut dot = 0.0;
        if let Some(row) = named_row(indices.host_row(token)[term], rows.rows()) {
            load(&weights, token, term, &mut weight);
            for cols in chunks(0..rows.cols(), RUN) {
                let (gradients, values) = (&mut gradients[..cols.len()], &mut values[..cols.len()]);
                load(&grad_out, token, cols.start, gradients);
                load(&rows, row, cols.start, values);
                for (gradient, value) in gradients.iter_mut().zip(values) {
                    dot += f64::from(*gradient) * f64::from(*value);
                    *gradient *= weight[0];
                }
                if let Some(out) = &mut grad_rows {
                    store(gradients, Overflow::default(), out, row, cols.start);
                }
            }
        }
        if let Some(out) = &mut grad_weights {
            store(&[dot as f32], Overflow::default(), out, token, term);
        }
    }
}
