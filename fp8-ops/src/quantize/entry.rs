//! The ways to call a quantization.

use fp8_core::plumbing::{Launch, ffi, new_output, new_workspace};
use fp8_core::{
    DType, Format, Granularity, Result, ScaledTensor, ScaledTensorMut, ScaledTensorRef, Shape,
    Stream, TensorMut, TensorRef, Workspace,
};

use super::job::{Job, OP, transposed_shape};
use super::matrices::Matrices;
use super::{QuantizeOptions, ScaleRule, Scaling, Source, cpu};

/// Quantizes `x`, with a scale for each block that fits the block's amax to the format's range.
///
/// `multiplier = largest / max(amax, 1e-12)`, `code = saturate(value × multiplier)` and
/// `scale = 1 / multiplier`, each in f32. `x` is a tensor, or any other [`Source`].
///
/// ```
/// use fp8_ops::{Device, Format, Granularity, Tensor, dequantize, quantize};
///
/// let x = Tensor::from_slice(&Device::cpu(), &[7.0f32, -1.0, 0.5, 56.0], [2, 2])?;
/// let xq = quantize(&x, Format::E4M3, Granularity::PerRow)?;
/// assert_eq!(xq.scales().to_vec::<f32>()?, [7.0 / 448.0, 56.0 / 448.0]);
/// assert_eq!(dequantize(&xq)?.to_vec::<f32>()?, [7.0, -1.0, 0.5, 56.0]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// If `x` is not f32, f16 or bf16 or breaks a rule of [`Source`], or the result cannot be
/// allocated.
pub fn quantize<'a>(
    x: impl Into<Source<'a>>,
    format: Format,
    granularity: Granularity,
) -> Result<ScaledTensor> {
    quantize_with(x, format, granularity, QuantizeOptions::new())
}

/// [`quantize`] under a [`ScaleRule`], a [`Scaling`] or any [`QuantizeOptions`].
///
/// ```
/// use fp8_ops::{DType, Device, Format, Granularity, QuantizeOptions, Scaling, Tensor, quantize_with};
///
/// let cpu = Device::cpu();
/// let x = Tensor::from_slice(&cpu, &[1.0f32, -3.0], [2])?;
/// let multiplier = Tensor::from_slice(&cpu, &[8.0f32], [1])?;
/// let mut amax = Tensor::zeros(&cpu, DType::F32, [1])?;
///
/// let options = QuantizeOptions::from(Scaling::Multiplier(multiplier.view())).amax_out(&mut amax);
/// let xq = quantize_with(&x, Format::E4M3, Granularity::PerTensor, options)?;
/// assert_eq!(xq.scales().to_vec::<f32>()?, [0.125]);
/// assert_eq!(amax.to_vec::<f32>()?, [3.0]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// As for [`quantize_into`], and if the result cannot be allocated.
pub fn quantize_with<'a, 'b>(
    x: impl Into<Source<'a>>,
    format: Format,
    granularity: Granularity,
    options: impl Into<QuantizeOptions<'b>>,
) -> Result<ScaledTensor> {
    let (source, options) = (x.into(), options.into());
    let device = source.x.device();
    let (stream, shape) = (device.default_stream(), quantize_shape(source, &options)?);
    let mut out = new_result(&source, shape, format, granularity)?;
    let mut workspace =
        new_workspace(OP, device, quantize_workspace_size(source, &options, &out)?)?;
    quantize_into(&stream, source, options, &mut out, &mut workspace)?;
    Ok(out)
}

/// Quantizes `x` and its transpose together. `granularity` describes each result in its own shape.
///
/// [`QuantizeOptions::transposed_out`] can give the two different formats, blocks and scalings.
///
/// # Errors
///
/// As for [`quantize_with`].
pub fn quantize_both<'a>(
    x: impl Into<Source<'a>>,
    format: Format,
    granularity: Granularity,
    rule: ScaleRule,
) -> Result<(ScaledTensor, ScaledTensor)> {
    let source = x.into();
    source.check(OP)?;
    let mut transposed = new_result(&source, transposed_shape(&source.x)?, format, granularity)?;
    let options =
        QuantizeOptions::from(rule).transposed_out(&mut transposed, Scaling::Dynamic(rule));
    Ok((
        quantize_with(source, format, granularity, options)?,
        transposed,
    ))
}

/// Quantizes the values of `x` afresh, in one step, to another format or granularity.
///
/// This is how FNUZ data becomes a GEMM operand. The other forms of [`quantize`] take a scaled
/// tensor too.
///
/// # Errors
///
/// If the result cannot be allocated, or only one side is scaled along the first axis of a tensor
/// that is not a matrix.
pub fn requantize<'a>(
    x: impl Into<ScaledTensorRef<'a>>,
    format: Format,
    granularity: Granularity,
) -> Result<ScaledTensor> {
    quantize(x.into(), format, granularity)
}

/// The shape of the codes that `x` gives. [`Granularity::scales_shape`] has that of their scales.
///
/// # Errors
///
/// If `x` is not f32, f16 or bf16, or breaks a rule of [`Source`].
pub fn quantize_shape<'a>(x: impl Into<Source<'a>>, options: &QuantizeOptions) -> Result<Shape> {
    let source = x.into();
    source.check(OP)?;
    if options.transpose {
        transposed_shape(&source.x)
    } else {
        source.shape(OP)
    }
}

/// The bytes of workspace that [`quantize_into`] needs for these arguments, or for fewer rows.
///
/// It is 0 on the CPU. On a GPU it is 0 for scales per row or block, if there is no transpose
/// and no `amax_out`.
///
/// # Errors
///
/// If a shape, a dtype or an option breaks a rule of [`quantize_into`].
pub fn quantize_workspace_size<'a, 'b>(
    x: impl Into<Source<'a>>,
    options: &QuantizeOptions,
    out: impl Into<ScaledTensorRef<'b>>,
) -> Result<usize> {
    let (source, out) = (x.into(), out.into());
    let job = Job::new(source, options, out);
    let matrices = job.check()?;
    let stream = source.x.device().default_stream();
    job.check_placement(&stream, None)?;
    let Some(launch) = Launch::on(&stream) else {
        return Ok(0);
    };
    let mut args = match matrices {
        Matrices::Flattened => job.to_raw(launch),
        Matrices::FirstAxis(_) => {
            let (source, options) =
                inputs_of(matrices, 0, &source, options.scaling, out.scales().shape())?;
            Job::new(source, &options, matrices.get_scaled(out, 0)?).to_raw(launch)
        }
    };
    if source.heads.is_some() {
        // The query takes the shape of the values.
        let values = args.out.codes;
        for input in [&mut args.in_, &mut args.up] {
            (input.rows, input.cols, input.stride) = (values.rows, values.cols, values.cols);
        }
    }
    let mut bytes = 0;
    // SAFETY: the query reads `args`, follows none of its pointers, and writes `bytes`.
    unsafe { ffi!(fp8_quantize_workspace_size(&args, &mut bytes) as OP) }?;
    Ok(bytes)
}

/// [`quantize_with`] to the format and granularity of `out`, with no allocation or synchronization.
///
/// Any width, stride and element alignment works. Without a norm or an activation, the CPU and the
/// GPU give the same bits.
///
/// # Errors
///
/// - `x`, a given tensor or an output has the wrong shape or dtype, or is on another device.
/// - An output overlaps another argument, or the workspace is too small.
/// - A [`ScaleRule`] or an epsilon is out of range.
/// - A norm, an activation, a gather or a split into heads is transposed, or scaled along the first
///   axis or per block.
/// - Scales along the first axis of a tensor that is not a matrix meet a transpose, `amax_out` or
///   another granularity.
pub fn quantize_into<'a, 'b, 'c>(
    stream: &Stream,
    x: impl Into<Source<'a>>,
    options: impl Into<QuantizeOptions<'b>>,
    out: impl Into<ScaledTensorMut<'c>>,
    workspace: &mut Workspace,
) -> Result<()> {
    check_and_run(stream, x.into(), options.into(), out.into(), workspace)
}

fn check_and_run(
    stream: &Stream,
    source: Source,
    options: QuantizeOptions,
    out: ScaledTensorMut,
    workspace: &mut Workspace,
) -> Result<()> {
    let scratch = workspace.view_mut();
    let scratch = scratch.as_ref().map(TensorMut::view);
    let job = Job::new(source, &options, out.view());
    let matrices = job.check()?;
    job.check_placement(stream, scratch.as_ref())?;
    if let Matrices::Flattened = matrices {
        return run(stream, source, options, out, scratch);
    }

    let (granularity, original) = (out.granularity(), out.original_dtype());
    let (codes, scales) = out.into_parts();
    let scales_shape = scales.shape();
    let outputs = matrices.split(codes)?.zip(matrices.split(scales)?);
    outputs
        .enumerate()
        .try_for_each(|(index, (codes, scales))| {
            let (source, options) =
                inputs_of(matrices, index, &source, options.scaling, scales_shape)?;
            let out = ScaledTensorMut::from_parts(codes, scales, granularity, original)?;
            run(stream, source, options, out, scratch)
        })
}

fn run(
    stream: &Stream,
    source: Source,
    options: QuantizeOptions,
    out: ScaledTensorMut,
    scratch: Option<TensorRef>,
) -> Result<()> {
    let Some(launch) = Launch::on(stream) else {
        return cpu::quantize(source, options, out);
    };
    let mut args = Job::new(source, &options, out.view()).to_raw(launch);
    (args.workspace, args.workspace_bytes) = launch.workspace(scratch.as_ref());
    // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive, and there
    // is a given value for each block and an index for each row.
    unsafe { source.launch(OP, launch, &args) }
}

/// The inputs of one matrix of a quantization along the first axis.
fn inputs_of<'a>(
    matrices: Matrices,
    index: usize,
    source: &Source<'a>,
    scaling: Scaling<'a>,
    scales_shape: Shape,
) -> Result<(Source<'a>, QuantizeOptions<'a>)> {
    let source = match source.scaled {
        Some(scaled) => matrices.get_scaled(scaled, index)?.into(),
        None => matrices.get(source.x, index)?.into(),
    };
    let scaling = scaling.map_given(|given| matrices.get(given.reshape(scales_shape)?, index))?;
    Ok((source, scaling.into()))
}

fn new_result(
    source: &Source,
    shape: Shape,
    format: Format,
    granularity: Granularity,
) -> Result<ScaledTensor> {
    let device = source.x.device();
    let codes = new_output(OP, device, format.into(), shape)?;
    let scales = new_output(OP, device, DType::F32, granularity.scales_shape(shape))?;
    ScaledTensor::from_parts(codes, scales, granularity, source.original_dtype())
}
