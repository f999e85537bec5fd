//! The GEMM with a 2:4 sparse weight.

use fp8_ops::plumbing::{Matmul, in_op};
use fp8_ops::{
    Format, MatmulOptions, MatmulProblem, Result, ScaledTensorRef, Shape, Stream, Tensor,
    TensorMut, Workspace, scaled_mm_shape,
};

use crate::SparseWeightRef;
use crate::checks::check_packable;

/// [`fp8_ops::scaled_mm`] with a sparse `b[N, K]`: the same formula, formats, scales and options.
///
/// The tensor cores never read the values of `a` that meet a pruned weight. The CPU multiplies
/// them by zero, so there a NaN or an infinity in `a` reaches its whole row of the output.
///
/// # Errors
///
/// As for [`sparse_mm_into`]. Also if the options add to the output, the device is out of memory,
/// or during a capture.
pub fn sparse_mm<'a>(
    a: impl Into<ScaledTensorRef<'a>>,
    b: impl Into<SparseWeightRef<'a>>,
    options: &MatmulOptions,
) -> Result<Tensor> {
    let b = b.into();
    let matmul = Matmul::sparse(a.into(), &b, options);
    matmul.check()?.allocate_and_run()
}

/// [`sparse_mm`] on `stream`, into the caller's `out`.
///
/// On a GPU it neither allocates nor synchronizes, so it can be captured in a graph.
///
/// ```
/// # use fp8_ops::*;
/// # use fp8_sparse::*;
/// # let device = Device::cpu();
/// # let x = ScaledTensor::zeros(&device, Format::E4M3, [8, 64], Granularity::PerRow, DType::BF16)?;
/// # let weight = sparsify(&Tensor::zeros(&device, DType::BF16, [32, 64])?, Format::E4M3)?;
/// let options = MatmulOptions::new(DType::BF16);
/// let problem = sparse_mm_problem([8, 32, 64], [Format::E4M3; 2], &options);
/// let mut workspace = Workspace::new(&device, problem.workspace_size(&device)?)?;
/// let mut y = Tensor::zeros(&device, DType::BF16, sparse_mm_shape(x.shape(), weight.shape())?)?;
///
/// sparse_mm_into(&Stream::new(&device)?, &x, &weight, &options, &mut y, &mut workspace)?;
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`fp8_ops::scaled_mm_into`], and if the options ask for a vendor's or the reference back end.
pub fn sparse_mm_into<'a>(
    stream: &Stream,
    a: impl Into<ScaledTensorRef<'a>>,
    b: impl Into<SparseWeightRef<'a>>,
    options: &MatmulOptions,
    out: impl Into<TensorMut<'a>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let b = b.into();
    let matmul = Matmul::sparse(a.into(), &b, options);
    matmul.check()?.run(stream, out.into(), workspace)
}

/// The shape of the product of operands of these shapes: `[…, K]` and `[N, K]` give `[…, N]`.
///
/// # Errors
///
/// If `a` is a scalar, `b` is not a matrix, they differ in K, or K is not a multiple of 32.
pub fn sparse_mm_shape(a: impl AsRef<[usize]>, b: impl AsRef<[usize]>) -> Result<Shape> {
    const OP: &str = "sparse_mm";
    check_packable(OP, "b", Shape::new(OP, b.as_ref())?)?;
    scaled_mm_shape(a, b).map_err(in_op(OP))
}

/// The sparse GEMM of sizes `[M, N, K]`, with the formats of `a` and `b`.
///
/// Ask it for the workspace size and the plans, which differ from those of the dense GEMM.
pub fn sparse_mm_problem(
    sizes: [usize; 3],
    formats: [Format; 2],
    options: &MatmulOptions,
) -> MatmulProblem {
    Matmul::sparse_problem(sizes, formats, options)
}
