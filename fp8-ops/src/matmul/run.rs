//! One GEMM of any kind, from an op's arguments to its result.

use fp8_core::plumbing::{Launch, ensure, error, in_op, new_output};
use fp8_core::{
    BatchMut, Format, Result, ScaledTensorRef, Stream, Tensor, TensorMut, TensorRef, Workspace,
};

use super::{
    Backend, Batching, Call, Groups, Kind, MatmulOptions, MatmulProblem, Operand, Outputs,
    PackedWeight, ScaledBatch,
};
use crate::Autotuner;

/// A GEMM whose problem has been checked. Each constructor takes the arguments of a public op.
///
/// A caller that allocates for itself can size the workspace and then run, with no second check.
pub struct Matmul<'a> {
    pub(super) call: Call<'a>,
    autotuner: Option<&'a Autotuner>,
}

type Options<'a> = &'a MatmulOptions<'a>;

impl<'a> Matmul<'a> {
    /// The GEMM of [`scaled_mm`](super::scaled_mm).
    #[inline]
    pub fn scaled(
        a: ScaledTensorRef<'a>,
        b: ScaledTensorRef<'a>,
        options: Options<'a>,
    ) -> Result<Self> {
        let operands = [a.into(), b.into()];
        Self::new(Kind::Scaled, Batching::Single, operands, None, options)
    }

    /// The GEMM of [`weight_only_mm`](super::weight_only_mm).
    #[inline]
    pub fn weight_only(
        a: TensorRef<'a>,
        b: ScaledTensorRef<'a>,
        options: Options<'a>,
    ) -> Result<Self> {
        let operands = [a.into(), b.into()];
        Self::new(Kind::WeightOnly, Batching::Single, operands, None, options)
    }

    /// The GEMM of `fp8_sparse::sparse_mm`.
    #[inline]
    pub fn sparse(
        a: ScaledTensorRef<'a>,
        b: &'a dyn PackedWeight,
        options: Options<'a>,
    ) -> Result<Self> {
        if !options.settings.allows_our_kernels() {
            return Err(error!(
                Unsupported,
                "sparse_mm" => "only the `cutlass` back end takes a sparse weight; for another, \
                 `decompress` it and call `scaled_mm`"
            ));
        }
        let operands = [a.into(), b.parts().into()];
        let mut matmul = Self::new(Kind::Sparse, Batching::Single, operands, None, options)?;
        matmul.call.packed = Some(b);
        Ok(matmul)
    }

    /// The batched GEMM, or with `groups` the grouped one.
    #[inline]
    pub fn batched(
        a: ScaledBatch<'a>,
        b: ScaledBatch<'a>,
        groups: Option<&'a Groups<'a>>,
        options: Options<'a>,
    ) -> Result<Self> {
        let (a, b) = (a.0, b.0);
        let batching = match groups {
            Some(groups) => Batching::Grouped(groups.check(a.shape, b.shape)?),
            None if a.shape.len() == 3 => Batching::Batched(a.shape[0]),
            None => Batching::Batched(b.shape.first().copied().unwrap_or(0)),
        };
        let matmul = Self::new(Kind::Scaled, batching, [a, b], groups, options)?;
        for (name, operand) in [("a", &a), ("b", &b)] {
            ensure!(
                operand.scales_fit(),
                matmul.call.problem.op(), name => "is {} and scaled {}, but a block of scales must \
                 not span two matrices; quantize each by itself, and join them with \
                 `ScaledBatch::from_parts`",
                operand.shape,
                operand.granularity
            );
        }
        Ok(matmul)
    }

    /// The problem of a sparse GEMM of sizes `[M, N, K]`.
    pub fn sparse_problem(
        sizes: [usize; 3],
        formats: [Format; 2],
        options: Options,
    ) -> MatmulProblem {
        let dense = MatmulProblem::new(sizes, formats, options);
        MatmulProblem {
            kind: Kind::Sparse,
            ..dense
        }
    }

    #[inline(always)]
    fn new(
        kind: Kind,
        batching: Batching,
        [a, b]: [Operand<'a>; 2],
        groups: Option<&'a Groups<'a>>,
        options: Options<'a>,
    ) -> Result<Self> {
        let shape = kind.output_shape(batching, &a.shape, &b.shape)?;
        let (rows, k) = (a.storage.first.rows(), a.storage.first.cols());
        let m = groups.map_or(rows, |groups| groups.average_rows(rows));
        let problem = MatmulProblem {
            kind,
            batching,
            sizes: [m, shape[shape.len() - 1], k],
            dtypes: [a.dtype, b.dtype],
            blocks: None,
            settings: options.settings,
        };
        let problem = problem.b_granularity(b.granularity);
        problem.check([a.granularity, b.granularity])?;
        let call = Call {
            problem,
            shape,
            a,
            b,
            packed: None,
            groups,
            bias: options.bias.as_ref(),
            multiplier: options.result_multiplier.as_ref(),
        };
        let autotuner = options.autotuner;
        Ok(Self { call, autotuner })
    }

    /// [`MatmulProblem::workspace_size`], on the device of `a`.
    pub fn workspace_size(&self) -> Result<usize> {
        let device = self.call.a.storage.first.device();
        self.call.problem.checked_workspace_size(device)
    }

    /// Runs on the default stream, with a new output and a new workspace.
    pub fn allocate_and_run(&self) -> Result<Tensor> {
        let (problem, shape) = (&self.call.problem, self.call.shape);
        let (op, dtype) = (problem.op(), problem.settings.out_dtype);
        ensure!(
            !problem.settings.add_to_output,
            op, "add_to_output" => "needs an output to add to; call `{op}_into`"
        );
        let device = self.call.a.storage.first.device();
        let (stream, workspace) = (
            device.default_stream(),
            &mut Workspace::new(device, self.workspace_size()?)?,
        );
        let mut out = match problem.batching {
            // Rows may belong to no group.
            Batching::Grouped(_) => Tensor::zeros(device, dtype, shape),
            Batching::Single | Batching::Batched(_) => new_output(op, device, dtype, shape),
        }?;
        match problem.batching {
            Batching::Single => self.run(&stream, out.view_mut(), workspace),
            _ => self.run_batch(&stream, out.view_mut().into(), None, workspace),
        }?;
        Ok(out)
    }

    /// [`run_batch`](Self::run_batch) for a single product, whose output's leading axes flatten.
    #[inline]
    pub fn run(&self, stream: &Stream, out: TensorMut, workspace: &mut Workspace) -> Result<()> {
        self.run_batch(stream, out.slice_rows(..)?.into(), None, workspace)
    }

    /// Checks the memory, then queues the GEMM on a GPU or computes it on the CPU.
    pub fn run_batch(
        &self,
        stream: &Stream,
        out: BatchMut,
        amax: Option<TensorMut>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (call, workspace) = (&self.call, workspace.view_mut());
        let outputs = Outputs {
            out: out.view().into(),
            amax: amax.as_ref().map(TensorMut::view),
            workspace: workspace.as_ref().map(TensorMut::view),
        };
        call.check_memory(stream, out.view().shape(), &outputs)?;
        if call.problem.batching.count() == Some(0) {
            return Ok(());
        }
        let Some(gpu) = Launch::on(stream) else {
            call.emulate(out, amax)?;
            Backend::Reference.note_use();
            return Ok(());
        };
        // SAFETY: the call has been checked with these outputs, on this stream.
        unsafe { call.dispatch(gpu, &outputs, self.autotuner) }.map_err(in_op(call.problem.op()))
    }
}
