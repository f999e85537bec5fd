//! Casts between dtypes, with no scale.

use fp8_core::plumbing::{Launch, check_placement, ensure, error, ffi, new_output, sys};
use fp8_core::{DType, Overflow, Result, Stream, Tensor, TensorMut};

use super::checks::check_shape;
use super::{IntoSource, Source, cpu, dequantize_into};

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
/// `x` may also be a [`Source`], whose values it rounds to f32, f16 or bf16. This is an embedding:
///
/// ```
/// use fp8_ops::{DType, Device, Overflow, Source, Tensor, cast};
///
/// let table = Tensor::from_slice(&Device::cpu(), &[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
/// let tokens = Tensor::from_slice(&Device::cpu(), &[1i32, 0, 1], [3])?;
/// let rows = cast(Source::gather(&table, &tokens), DType::F32, Overflow::default())?;
/// assert_eq!(rows.to_vec::<f32>()?, [3.0, 4.0, 1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// - A dtype is an integer, or both are FP8. Between those, use [`requantize`](crate::requantize).
/// - `x` breaks a rule of [`Source`], or is more than a tensor and `dtype` is FP8.
/// - The result cannot be allocated.
pub fn cast<'a>(x: impl IntoSource<'a>, dtype: DType, overflow: Overflow) -> Result<Tensor> {
    let source = x.into_source();
    let device = source.x.device();
    check(&source, dtype)?;
    let mut out = new_output(OP, device, dtype, source.shape(OP)?)?;
    cast_into(&device.default_stream(), source, overflow, &mut out)?;
    Ok(out)
}

/// [`cast`] to the dtype of `out`, with no allocation, synchronization or workspace.
///
/// # Errors
///
/// As for [`cast`], and if `out` has another shape, overlaps `x`, or either is on another device.
pub fn cast_into<'a, 'b>(
    stream: &Stream,
    x: impl IntoSource<'a>,
    overflow: Overflow,
    out: impl Into<TensorMut<'b>>,
) -> Result<()> {
    let (source, out) = (x.into_source(), out.into());
    check(&source, out.dtype())?;
    check_shape(OP, "out", out.shape(), source.shape(OP)?)?;
    if let Some(scaled) = source.scaled {
        return dequantize_into(stream, scaled, out);
    }
    if !source.is_plain() {
        return round_into(OP, stream, source, None, out);
    }
    let x = source.x;
    let inputs = [("x", Some(&x))];
    check_placement(OP, stream, &inputs, &[("out", Some(&out.view()))])?;

    let Some(launch) = Launch::on(stream) else {
        return cpu::convert(&source, overflow, out);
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

/// Writes the values of a checked source that is not scaled to `out`, which has their shape and is
/// not FP8. `sum` receives a norm's input plus its residual.
pub(crate) fn round_into(
    op: &str,
    stream: &Stream,
    source: Source,
    mut sum: Option<TensorMut>,
    out: TensorMut,
) -> Result<()> {
    let (view, sum_view) = (out.view(), sum.as_ref().map(TensorMut::view));
    let outputs = [("out", Some(&view)), ("residual_out", sum_view.as_ref())];
    check_placement(op, stream, &source.inputs(), &outputs)?;
    let Some(launch) = Launch::on(stream) else {
        let source = cpu::add_residual(source, sum.as_mut())?;
        return cpu::convert(&source, Overflow::default(), out);
    };
    let mut args = source.to_raw(launch);
    args.out.codes = launch.matrix(&view);
    args.residual_out = sum_view.map(|sum| launch.matrix(&sum)).unwrap_or_default();
    // SAFETY: every view has been checked on this stream, and `out` has a row for each index.
    unsafe { source.launch(op, launch, &args) }
}

fn check(source: &Source, to: DType) -> Result<()> {
    let is_fp8 = |dtype: DType| dtype.format().is_some();
    let from = source.x.dtype();
    if !source.is_plain() {
        ensure!(
            to.is_high_precision(),
            OP => "the result of {} must be f32, f16 or bf16, but it is {to}; for FP8, use `quantize`",
            source.description()
        );
        return source.check(OP);
    }
    source.check_options(OP)?;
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
