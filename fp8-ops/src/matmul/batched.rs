//! Many GEMMs of one shape, in one launch.

use fp8_core::{BatchMut, Result, Shape, Stream, Tensor, Workspace};

use super::{Batching, Kind, Matmul, MatmulOptions, ScaledBatch};

/// Multiplies each matrix of `a[b, M, K]` by the transpose of its own in `b[b, N, K]`, into a new
/// tensor of `[b, M, N]`.
///
/// The formula, formats and options are those of [`scaled_mm`](super::scaled_mm). An operand that
/// is one matrix is shared by all the products. The bias is `[N]`, or `[b, N]`. See [`ScaledBatch`]
/// for a scale for each matrix, and for other strides.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// let x = Tensor::from_slice(&device, &[1.0f32; 3 * 2 * 16], [3, 2, 16])?;
/// let x = quantize(&x, Format::E4M3, Granularity::PerRow)?;
/// let y = batched_mm(&x, &x, &MatmulOptions::new(DType::BF16))?;
/// assert_eq!(y.shape(), [3, 2, 2]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`batched_mm_into`]. Also if the options add to the output, the device is out of memory,
/// or during a capture.
pub fn batched_mm<'a>(
    a: impl Into<ScaledBatch<'a>>,
    b: impl Into<ScaledBatch<'a>>,
    options: &MatmulOptions,
) -> Result<Tensor> {
    let matmul = Matmul::batched(a.into(), b.into(), None, options);
    matmul.check()?.allocate_and_run()
}

/// [`batched_mm`] on `stream`, into the caller's `out`. It can be captured in a graph.
///
/// # Errors
///
/// As for [`scaled_mm_into`](super::scaled_mm_into) and [`batched_mm_shape`], and if an operand's
/// batch stride is not a multiple of 16.
pub fn batched_mm_into<'a>(
    stream: &Stream,
    a: impl Into<ScaledBatch<'a>>,
    b: impl Into<ScaledBatch<'a>>,
    options: &MatmulOptions,
    out: impl Into<BatchMut<'a>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let matmul = Matmul::batched(a.into(), b.into(), None, options);
    matmul
        .check()?
        .run_batch(stream, out.into(), None, workspace)
}

/// `[b, M, K]` and `[b, N, K]` give `[b, M, N]`. One of the two may lack its first axis.
///
/// # Errors
///
/// If the shapes are not of that form, or differ in `b` or in K.
pub fn batched_mm_shape(a: impl AsRef<[usize]>, b: impl AsRef<[usize]>) -> Result<Shape> {
    Kind::Scaled.output_shape_of(Batching::Batched(0), a.as_ref(), b.as_ref())
}
