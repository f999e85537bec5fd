//! The GEMM whose activations are not quantized.

use fp8_core::{Result, ScaledTensorRef, Shape, Stream, Tensor, TensorMut, TensorRef, Workspace};

use super::{Batching, Kind, Matmul, MatmulOptions};

/// Multiplies f16 or bf16 `a[…, K]` by the transpose of FP8 `b[N, K]`, into a new tensor of
/// `[…, N]`.
///
/// Each element is `(Σ a·b) × scale_b + bias`, summed in f32. `b` is scaled per tensor, per row or
/// per 128×128 block. With blocks, each 128 values of K are summed, scaled and added in f32.
///
/// The kernel reads the codes directly, so small M runs at the speed of FP8 weights. The CPU and
/// the reference back end take an `a` of f32 too.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// # let weight = ScaledTensor::zeros(&device, Format::E4M3, [32, 64], Granularity::PerRow, DType::BF16)?;
/// let x = Tensor::zeros(&device, DType::BF16, [1, 64])?;
/// let y = weight_only_mm(&x, &weight, &MatmulOptions::new(DType::BF16))?;
/// assert_eq!(y.shape(), [1, 32]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`weight_only_mm_into`]. Also if the options add to the output, the device is out of
/// memory, or during a capture.
pub fn weight_only_mm<'a>(
    a: impl Into<TensorRef<'a>>,
    b: impl Into<ScaledTensorRef<'a>>,
    options: &MatmulOptions,
) -> Result<Tensor> {
    let matmul = Matmul::weight_only(a.into(), b.into(), options);
    matmul.check()?.allocate_and_run()
}

/// [`weight_only_mm`] on `stream`, into the caller's `out`. It can be captured in a graph.
///
/// # Errors
///
/// As for [`scaled_mm_into`](super::scaled_mm_into), and if `a` or the scales of `b` are not as
/// above. Each row of `a` must start at a multiple of 16 bytes, even with `pad_k`.
pub fn weight_only_mm_into<'a>(
    stream: &Stream,
    a: impl Into<TensorRef<'a>>,
    b: impl Into<ScaledTensorRef<'a>>,
    options: &MatmulOptions,
    out: impl Into<TensorMut<'a>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let matmul = Matmul::weight_only(a.into(), b.into(), options);
    matmul.check()?.run(stream, out.into(), workspace)
}

/// `[…, K]` and `[N, K]` give `[…, N]`.
///
/// # Errors
///
/// If `a` is a scalar, `b` is not a matrix, or they differ in K.
pub fn weight_only_mm_shape(a: impl AsRef<[usize]>, b: impl AsRef<[usize]>) -> Result<Shape> {
    Kind::WeightOnly.output_shape_of(Batching::Single, a.as_ref(), b.as_ref())
}
