//! The GEMM with a 2:4 sparse weight.

use std::ops::Range;

use fp8_ops::plumbing::{Launch, ensure, error, new_output};
use fp8_ops::{
    Format, MatmulCall, MatmulOptions, MatmulProblem, MatmulWeight, Result, ScaledTensorRef, Shape,
    Stream, Tensor, TensorMut, Workspace,
};

use crate::SparseWeightRef;
use crate::checks::check_packable;
use crate::layout::{self, SPAN_COLS};

const OP: &str = "sparse_mm";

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
    let (a, b) = (a.into(), b.into());
    ensure!(
        !options.adds_to_output(),
        "{OP}: `add_to_output` needs an output to add to; call `sparse_mm_into`"
    );
    let device = a.device();
    let shape = sparse_mm_shape(a.shape(), b.shape())?;
    let [n, k] = b.description.sizes();
    let problem = sparse_mm_problem([a.codes().rows(), n, k], [a.format(), b.format()], options);
    let mut workspace = Workspace::new(device, problem.workspace_size(device)?)?;
    let mut out = new_output(OP, device, options.out_dtype(), shape)?;
    sparse_mm_into(
        &device.default_stream(),
        a,
        b,
        options,
        &mut out,
        &mut workspace,
    )?;
    Ok(out)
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
/// As for [`fp8_ops::scaled_mm_into`], and if the options ask for the reference back end.
pub fn sparse_mm_into<'a>(
    stream: &Stream,
    a: impl Into<ScaledTensorRef<'a>>,
    b: impl Into<SparseWeightRef<'a>>,
    options: &MatmulOptions,
    out: impl Into<TensorMut<'a>>,
    workspace: &mut Workspace,
) -> Result<()> {
    run(stream, a.into(), b.into(), options, out.into(), workspace)
}

/// The shape of the product of operands of these shapes: `[…, K]` and `[N, K]` give `[…, N]`.
///
/// # Errors
///
/// If `a` is a scalar, `b` is not a matrix, they differ in K, or K is not a multiple of 32.
pub fn sparse_mm_shape(a: impl AsRef<[usize]>, b: impl AsRef<[usize]>) -> Result<Shape> {
    let (a, b) = (Shape::new(OP, a.as_ref())?, Shape::new(OP, b.as_ref())?);
    check_packable(OP, "b", b)?;
    fp8_ops::product_shape(OP, a, b)
}

/// The sparse GEMM of sizes `[M, N, K]`, with the formats of `a` and `b`.
///
/// Ask it for the workspace size and the plans, which differ from those of the dense GEMM.
pub fn sparse_mm_problem(
    sizes: [usize; 3],
    formats: [Format; 2],
    options: &MatmulOptions,
) -> MatmulProblem {
    MatmulProblem::new(sizes, formats, options).sparse()
}

fn run(
    stream: &Stream,
    a: ScaledTensorRef,
    b: SparseWeightRef,
    options: &MatmulOptions,
    out: TensorMut,
    workspace: &mut Workspace,
) -> Result<()> {
    if !options.uses_tensor_cores() {
        return Err(error!(
            Unsupported,
            "{OP}: only the `Cutlass` back end takes a sparse weight; \
             for another, `decompress` it and call `scaled_mm`"
        ));
    }
    let call = MatmulCall {
        op: OP,
        a,
        b: MatmulWeight {
            storage: b.packed(),
            shape: b.shape(),
            format: b.format(),
            scales: b.scales(),
            granularity: b.granularity(),
            sparse: true,
        },
        options,
        out,
        amax: None,
        workspace: workspace.view_mut(),
    };
    call.check(stream)?;
    if let Some(gpu) = Launch::on(stream) {
        // SAFETY: the call has been checked on this stream, and `b` was when it was made.
        return unsafe { call.launch(gpu) };
    }
    let (packed, k) = (b.packed().host_slice(), b.shape()[1]);
    call.emulate(|row, depth: Range<usize>, values: &mut [f32]| {
        let spans = layout::spans(packed, k, row, depth.start);
        for (values, span) in values.chunks_exact_mut(SPAN_COLS).zip(spans) {
            b.format().decode_slice(&span.to_dense(), values);
        }
    });
    Ok(())
}
