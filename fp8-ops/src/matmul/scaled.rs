//! One GEMM of two FP8 operands.

use fp8_core::{Result, ScaledTensorRef, Shape, Stream, Tensor, TensorMut, Workspace};

use super::{Batching, Kind, Matmul, MatmulOptions, MatmulProblem};

/// Multiplies `a[…, K]` by the transpose of `b[N, K]`, into a new tensor of `[…, N]`.
///
/// Each element is `(Σ a·b) × (scale_a × scale_b) + bias`, as one fused multiply-add in f32,
/// rounded to the output's dtype. Each operand is E4M3 or E5M2, and scaled per tensor or per row.
/// The work goes on the device's default stream.
///
/// With block scales, `a` is scaled per 1×128 block, and `b` per 1×128 or 128×128 block.
/// Each 128 values of K are then summed, scaled and added in f32, whatever the accumulation.
///
/// ```
/// use fp8_ops::{DType, Device, Format, Granularity, MatmulOptions, ScaledTensor, Tensor};
///
/// let device = Device::cpu();
/// let ones = |rows: usize, scale: f32| {
///     let codes = Tensor::from_codes(&device, &vec![0x38; rows * 16], Format::E4M3, [rows, 16])?;
///     let scale = Tensor::from_slice(&device, &[scale], [1])?;
///     ScaledTensor::from_parts(codes, scale, Granularity::PerTensor, DType::F32)
/// };
/// let bias = Tensor::from_slice(&device, &[1.0f32, 2.0], [2])?;
///
/// let options = MatmulOptions::new(DType::F32).bias(&bias);
/// let y = fp8_ops::scaled_mm(&ones(1, 0.5)?, &ones(2, 3.0)?, &options)?;
/// assert_eq!(y.to_vec::<f32>()?, [25.0, 26.0]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// As for [`scaled_mm_into`]. Also if the options add to the output, the device is out of memory,
/// or during a capture.
pub fn scaled_mm<'a>(
    a: impl Into<ScaledTensorRef<'a>>,
    b: impl Into<ScaledTensorRef<'a>>,
    options: &MatmulOptions,
) -> Result<Tensor> {
    let matmul = Matmul::scaled(a.into(), b.into(), options);
    matmul.check()?.allocate_and_run()
}

/// [`scaled_mm`] on `stream`, into the caller's `out`.
///
/// On a GPU it neither allocates nor synchronizes, and the kernel reads the scales, so it can be
/// captured in a graph. An [`Autotuner`](crate::Autotuner) does both, when it tunes.
///
/// `out` has `a`'s rows and N columns, at any stride. `workspace` has at least
/// [`MatmulProblem::workspace_size`](super::MatmulProblem::workspace_size) bytes.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// # let (e4m3, per_row) = (Format::E4M3, Granularity::PerRow);
/// # let zeros = |rows| ScaledTensor::zeros(&device, e4m3, [rows, 64], per_row, DType::BF16);
/// # let (x, weight) = (zeros(8)?, zeros(32)?);
/// let options = MatmulOptions::new(DType::BF16);
/// let problem = MatmulProblem::of(&x, &weight, &options)?;
/// let mut workspace = Workspace::new(&device, problem.workspace_size(&device)?)?;
/// let mut y = Tensor::zeros(&device, DType::BF16, scaled_mm_shape(x.shape(), weight.shape())?)?;
///
/// let stream = Stream::new(&device)?;
/// scaled_mm_into(&stream, &x, &weight, &options, &mut y, &mut workspace)?;
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// Nothing is written if:
///
/// - a shape or a dtype does not fit, or the two granularities do not go together;
/// - a tensor is not on the stream's device, or `out` overlaps an input;
/// - K is not a multiple of 16 and [`pad_k`](MatmulOptions::pad_k) is off, or an operand's address
///   or row stride is not ([the reference back end](super::Backend::Reference) takes any);
/// - an operand has an FNUZ format, on a GPU's tensor cores;
/// - the workspace is too small, or a forced plan does not serve the problem.
pub fn scaled_mm_into<'a>(
    stream: &Stream,
    a: impl Into<ScaledTensorRef<'a>>,
    b: impl Into<ScaledTensorRef<'a>>,
    options: &MatmulOptions,
    out: impl Into<TensorMut<'a>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let matmul = Matmul::scaled(a.into(), b.into(), options);
    matmul.check()?.run(stream, out.into(), workspace)
}

/// [`scaled_mm_into`], which also overwrites `amax` with the largest magnitude of the result.
///
/// That is taken in f32, before the [multiplier](MatmulOptions::result_multiplier) and the
/// rounding. It is NaN if any element is, and 0 if there are none.
///
/// # Errors
///
/// As for [`scaled_mm_into`], and if `amax` is not one f32 of its own.
pub fn scaled_mm_amax_into<'a>(
    stream: &Stream,
    a: impl Into<ScaledTensorRef<'a>>,
    b: impl Into<ScaledTensorRef<'a>>,
    options: &MatmulOptions,
    out: impl Into<TensorMut<'a>>,
    amax: impl Into<TensorMut<'a>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let (out, amax) = (out.into().slice_rows(..)?.into(), Some(amax.into()));
    let matmul = Matmul::scaled(a.into(), b.into(), options);
    matmul.check()?.run_batch(stream, out, amax, workspace)
}

/// The shape of the product of operands of these shapes: `[…, K]` and `[N, K]` give `[…, N]`.
///
/// # Errors
///
/// If `a` is a scalar, `b` is not a matrix, or they differ in K.
pub fn scaled_mm_shape(a: impl AsRef<[usize]>, b: impl AsRef<[usize]>) -> Result<Shape> {
    Kind::Scaled.output_shape_of(Batching::Single, a.as_ref(), b.as_ref())
}

impl MatmulProblem {
    /// The problem of [`scaled_mm`] with these arguments.
    ///
    /// # Errors
    ///
    /// If the shapes or the granularities do not go together, or no GEMM writes the output's dtype.
    pub fn of<'a>(
        a: impl Into<ScaledTensorRef<'a>>,
        b: impl Into<ScaledTensorRef<'a>>,
        options: &MatmulOptions,
    ) -> Result<Self> {
        let matmul = Matmul::scaled(a.into(), b.into(), options);
        Ok(matmul.check()?.call.problem)
    }
}
