//! From codes and scales back to values.

use fp8_core::plumbing::{Launch, check_placement, ffi, new_output, sys};
use fp8_core::{DType, Overflow, Result, ScaledTensorRef, Stream, Tensor, TensorMut};

use super::checks::{check_high_precision, check_shape};
use super::matrices::Matrices;
use super::{Source, cpu};

const OP: &str = "dequantize";

/// `code × scale` in f32, rounded to the dtype that the values had before they were quantized.
///
/// The result has the shape of `x`. See [`quantize`](crate::quantize) for an example.
///
/// # Errors
///
/// If the result cannot be allocated.
pub fn dequantize<'a>(x: impl Into<ScaledTensorRef<'a>>) -> Result<Tensor> {
    let x = x.into();
    dequantize_as(x, x.original_dtype())
}

/// [`dequantize`] to another dtype.
///
/// # Errors
///
/// If `dtype` is not f32, f16 or bf16, or the result cannot be allocated.
pub fn dequantize_as<'a>(x: impl Into<ScaledTensorRef<'a>>, dtype: DType) -> Result<Tensor> {
    let x = x.into();
    check_high_precision(OP, "dtype", dtype)?;
    let mut out = new_output(OP, x.device(), dtype, x.shape())?;
    dequantize_into(&x.device().default_stream(), x, &mut out)?;
    Ok(out)
}

/// [`dequantize`] to the dtype of `out`, with no allocation, synchronization or workspace.
///
/// # Errors
///
/// If `out` is not f32, f16 or bf16, has another shape or overlaps `x`, or if either is on another
/// device.
pub fn dequantize_into<'a, 'b>(
    stream: &Stream,
    x: impl Into<ScaledTensorRef<'a>>,
    out: impl Into<TensorMut<'b>>,
) -> Result<()> {
    let (x, out) = (x.into(), out.into());
    check_high_precision(OP, "out", out.dtype())?;
    check_shape(OP, "out", out.shape(), x.shape())?;
    let inputs = [("x", Some(&x.codes())), ("x.scales", Some(&x.scales()))];
    check_placement(OP, stream, &inputs, &[("out", Some(&out.view()))])?;

    let matrices = Matrices::of(x.granularity(), &[x.codes(), out.view()]);
    (0..)
        .zip(matrices.split(out)?)
        .try_for_each(|(index, out)| {
            let x = matrices.get_scaled(x, index)?;
            let Some(launch) = Launch::on(stream) else {
                return cpu::convert(&Source::from(x), Overflow::default(), out);
            };
            let args = sys::fp8_dequantize_args {
                struct_size: size_of::<sys::fp8_dequantize_args>(),
                codes: launch.matrix(&x.codes()),
                scales: launch.scales(&x.scales(), x.granularity()),
                out: launch.matrix(&out.view()),
            };
            // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive.
            unsafe { ffi!(fp8_dequantize(launch.context(), &args, launch.stream()) as OP) }
        })
}
