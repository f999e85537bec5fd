//! A quantization that writes each row to several places, as a token goes to each of its experts.

use fp8_core::plumbing::{Launch, check_placement, emulating, ensure, ffi, sys};
use fp8_core::{Granularity, Result, ScaledTensor, ScaledTensorMut, Stream, TensorRef};

use super::checks::{check_high_precision, check_indices};
use super::{ScaleRule, cpu, named_row};

const OP: &str = "quantize_scatter";

/// Quantizes each row `x[t]` once, and writes its codes and scales to every row `out[rows[t, j]]`.
/// It neither allocates nor synchronizes.
///
/// The result is that of quantizing [`Source::gather`](crate::Source::gather), which would read and
/// quantize a token again for each of its experts. `out` is scaled per row or per 1×128 block.
///
/// `rows` is packed i32, as [`route`](crate::route) writes it. An index that is out of range, such
/// as −1, is skipped. A row of `out` that is not named is left as it was, and one that is named
/// twice receives a mix of the two.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// let x = Tensor::from_slice(&device, &[7.0f32, 14.0], [2, 1])?;
/// let rows = Tensor::from_slice(&device, &[2, 0, 1, -1], [2, 2])?;
/// let mut out =
///     ScaledTensor::zeros(&device, Format::E4M3, [4, 1], Granularity::PerRow, DType::F32)?;
/// quantize_scatter_into(&device.default_stream(), &x, &rows, ScaleRule::new(), &mut out)?;
/// assert_eq!(dequantize(&out)?.to_vec::<f32>()?, [7.0, 14.0, 7.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// If `x` is not f32, f16 or bf16, `rows` is not packed i32 with a row for each of `x`, `out` has
/// other columns or scales, the rule is out of range, or the arguments overlap or are on another
/// device.
pub fn quantize_scatter_into<'a, 'b>(
    stream: &Stream,
    x: impl Into<TensorRef<'a>>,
    rows: impl Into<TensorRef<'a>>,
    rule: ScaleRule,
    out: impl Into<ScaledTensorMut<'b>>,
) -> Result<()> {
    let (x, rows, out) = (x.into(), rows.into(), out.into());
    let (granularity, codes, scales) = (out.granularity(), out.view().codes(), out.view().scales());
    check_high_precision(OP, "x", x.dtype())?;
    check_indices(OP, "rows", &rows)?;
    ensure!(
        rows.rows() == x.rows(),
        OP, "rows" => "must have a row for each of `x`, which is {}, but it is {}",
        x.shape(),
        rows.shape()
    );
    ensure!(
        codes.cols() == x.cols(),
        OP, "out" => "must have the {} columns of `x`, but it is {}",
        x.cols(),
        codes.shape()
    );
    ensure!(
        matches!(granularity, Granularity::PerRow | Granularity::Group1x128),
        OP, "out" => "must be scaled per row or per 1×128 block, but it is scaled {granularity}"
    );
    rule.check(OP)?;
    let outputs = [("out", Some(&codes)), ("out.scales", Some(&scales))];
    check_placement(
        OP,
        stream,
        &[("x", Some(&x)), ("rows", Some(&rows))],
        &outputs,
    )?;

    let Some(launch) = Launch::on(stream) else {
        return scatter_on_cpu(x, rows, rule, out);
    };
    let args = sys::fp8_quantize_scatter_args {
        struct_size: size_of::<sys::fp8_quantize_scatter_args>(),
        in_: launch.matrix(&x),
        indices: launch.retained_ptr(&rows),
        indices_per_row: rows.cols() as i64,
        codes: launch.matrix(&codes),
        scales: launch.scales(&scales, granularity),
        rule: rule.to_raw(),
    };
    // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive. The kernel
    // follows no index that is out of range.
    unsafe { ffi!(fp8_quantize_scatter(launch.context(), &args, launch.stream()) as OP) }
}

fn scatter_on_cpu(
    x: TensorRef,
    rows: TensorRef,
    rule: ScaleRule,
    out: ScaledTensorMut,
) -> Result<()> {
    let _emulating = emulating();
    let mut once = ScaledTensor::zeros(
        x.device(),
        out.format(),
        x.shape(),
        out.granularity(),
        x.dtype(),
    )?;
    cpu::quantize(x.into(), rule.into(), once.view_mut())?;
    let (mut codes, mut scales) = out.into_parts();
    for (choice, &index) in rows.host_slice::<i32>().iter().enumerate() {
        let Some(row) = named_row(index, codes.rows()) else {
            continue;
        };
        let token = choice / rows.cols();
        (codes.host_row_mut::<u8>(row)).copy_from_slice(once.codes().host_row(token));
        (scales.host_row_mut::<f32>(row)).copy_from_slice(once.scales().host_row(token));
    }
    Ok(())
}
