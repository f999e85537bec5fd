//! GEMMs that differ in M or in K, by sizes that are on the device, in one launch.

use fp8_core::{BatchMut, Result, Shape, Stream, Tensor, Workspace};

use super::{Batching, Groups, Kind, Matmul, MatmulOptions, ScaledBatch};

/// Multiplies each group of the rows of `a` by the transpose of its expert in `b[E, N, K]`, into a
/// new tensor of `a`'s rows and N columns. Rows that belong to no group are zero.
///
/// The formula, formats, scales and options are those of [`scaled_mm`](super::scaled_mm). Groups
/// may have any size, zero included. The bias is `[N]`, or `[E, N]`. With [`Groups::along_k`], the
/// groups divide K instead.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// # let (e4m3, per_row) = (Format::E4M3, Granularity::PerRow);
/// let tokens = ScaledTensor::zeros(&device, e4m3, [10, 64], per_row, DType::BF16)?;
/// let experts = ScaledTensor::zeros(&device, e4m3, [3, 32, 64], per_row, DType::BF16)?;
/// let offsets = Tensor::from_slice(&device, &[7, 7, 10], [3])?;
///
/// let options = MatmulOptions::new(DType::BF16);
/// let y = grouped_mm(&tokens, &experts, Groups::packed(&offsets), &options)?;
/// assert_eq!(y.shape(), [10, 32]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`grouped_mm_into`]. Also if the options add to the output, the device is out of memory,
/// or during a capture.
pub fn grouped_mm<'a>(
    a: impl Into<ScaledBatch<'a>>,
    b: impl Into<ScaledBatch<'a>>,
    groups: Groups,
    options: &MatmulOptions,
) -> Result<Tensor> {
    let matmul = Matmul::batched(a.into(), b.into(), Some(&groups), options);
    matmul.check()?.allocate_and_run()
}

/// [`grouped_mm`] on `stream`, into the caller's `out`. It can be captured in a graph.
///
/// Rows of `out` that belong to no group are left as they were.
///
/// # Errors
///
/// As for [`batched_mm_into`](super::batched_mm_into), if `groups` does not have one i32 for each
/// expert, and as [`Groups::checked`] says.
pub fn grouped_mm_into<'a>(
    stream: &Stream,
    a: impl Into<ScaledBatch<'a>>,
    b: impl Into<ScaledBatch<'a>>,
    groups: Groups,
    options: &MatmulOptions,
    out: impl Into<BatchMut<'a>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let matmul = Matmul::batched(a.into(), b.into(), Some(&groups), options);
    matmul
        .check()?
        .run_batch(stream, out.into(), None, workspace)
}

/// Against `[E, N, K]`, `[M, K]` gives `[M, N]`, and `[E, M, K]` gives `[E, M, N]`.
///
/// # Errors
///
/// If the shapes are not of that form, or differ in E or in K.
pub fn grouped_mm_shape(a: impl AsRef<[usize]>, b: impl AsRef<[usize]>) -> Result<Shape> {
    Kind::Scaled.output_shape_of(Batching::Grouped(0), a.as_ref(), b.as_ref())
}
