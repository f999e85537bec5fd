//! Casts between dtypes, with no scale.

use fp8_core::plumbing::{Launch, check_placement, ensure, error, ffi, new_output, sys};
use fp8_core::{DType, Overflow, Result, Stream, Tensor, TensorMut, TensorRef};

use super::checks::check_shape;
use super::{Source, cpu};

const OP: &str = "cast";

/// Converts f32, f16 or bf16 to FP8 or to each other, rounding once to nearest even, or FP8 back,
/// exactly.
///
/// The result has the shape of `x`. `overflow` is for a cast to FP8: a cast to f16 or bf16
/// overflows to infinity, so that a loss scaler can see it.
///
/// ```
/// use fp8_ops::{DType, Device, Overflow, Tensor, cast};
///
/// let x = Tensor::from_slice(&Device::cpu(), &[0.3f32, 1000.0], [2])?;
/// let codes = cast(&x, DType::E4M3, Overflow::Saturate)?;
/// let back = cast(&codes, DType::F32, Overflow::Saturate)?;
/// assert_eq!(back.to_vec::<f32>()?, [0.3125, 448.0]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// If a dtype is an integer, both are FP8, or the result cannot be allocated. Between two FP8
/// formats, use [`requantize`](crate::requantize).
pub fn cast<'a>(x: impl Into<TensorRef<'a>>, dtype: DType, overflow: Overflow) -> Result<Tensor> {
    let x = x.into();
    check_dtypes(x.dtype(), dtype)?;
    let mut out = new_output(OP, x.device(), dtype, x.shape())?;
    cast_into(&x.device().default_stream(), x, overflow, &mut out)?;
    Ok(out)
}

/// [`cast`] to the dtype of `out`, with no allocation, synchronization or workspace.
///
/// # Errors
///
/// As for [`cast`], and if `out` has another shape, overlaps `x`, or either is on another device.
pub fn cast_into<'a, 'b>(
    stream: &Stream,
    x: impl Into<TensorRef<'a>>,
    overflow: Overflow,
    out: impl Into<TensorMut<'b>>,
) -> Result<()> {
    let (x, out) = (x.into(), out.into());
    check_dtypes(x.dtype(), out.dtype())?;
    check_shape(OP, "out", out.shape(), x.shape())?;
    let inputs = [("x", Some(&x))];
    check_placement(OP, stream, &inputs, &[("out", Some(&out.view()))])?;

    let Some(launch) = Launch::on(stream) else {
        return cpu::convert(&Source::from(x), overflow, out);
    };
    let args = sys::fp8_cast_args {
        struct_size: size_of::<sys::fp8_cast_args>(),
        in_: launch.matrix(&x),
        out: launch.matrix(&out.view()),
        overflow: match overflow {
            Overflow::NonSaturating => sys::FP8_OVERFLOW_NON_FINITE,
            _ => sys::FP8_OVERFLOW_SATURATE,
        },
    };
    // SAFETY: both matrices are whole views on this GPU, which `launch` keeps alive.
    unsafe { ffi!(fp8_cast(launch.context(), &args, launch.stream()) as OP) }
}

fn check_dtypes(from: DType, to: DType) -> Result<()> {
    let is_fp8 = |dtype: DType| dtype.format().is_some();
    if is_fp8(from) && is_fp8(to) {
        let error = error!(
            InvalidArgument,
            OP => "there is no direct cast from {from} to {to}; quantize the values anew"
        );
        return Err(error.with(|message| message.rust_remedy = ", with `requantize`"));
    }
    ensure!(
        (is_fp8(from) || from.is_high_precision()) && (is_fp8(to) || to.is_high_precision()),
        OP => "each side must be FP8, f32, f16 or bf16, but this is from {from} to {to}"
    );
    Ok(())
}
