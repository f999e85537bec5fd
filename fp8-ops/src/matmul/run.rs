//! One GEMM of any kind, from an op's arguments to its result.

use fp8_core::plumbing::{Launch, ensure, error, in_op, new_output, new_workspace};
use fp8_core::{
    BatchMut, BatchRef, Format, Result, ScaledTensorRef, Shape, Stream, Tensor, TensorMut,
    TensorRef, Workspace,
};

use super::{
    Batch, Batching, Call, GatedOutput, Groups, Kind, MatmulOptions, MatmulProblem, Operand,
    Outputs, PackedWeight, ScaledBatch,
};
use crate::{Activation, Autotuner};

/// A GEMM as an op states it. Each constructor takes the arguments of a public op.
pub struct Matmul<'a> {
    kind: Kind,
    batching: Batching,
    a: Operand<'a>,
    b: Operand<'a>,
    packed: Option<&'a dyn PackedWeight>,
    groups: Option<&'a Groups<'a>>,
    activation: Option<Activation>,
    options: Options<'a>,
}

/// A GEMM whose problem has passed its check. A caller that allocates for itself can size the
/// workspace and then run, with no second check.
pub struct CheckedMatmul<'a> {
    pub(super) call: Call<'a>,
    autotuner: Option<&'a Autotuner>,
}

type Options<'a> = &'a MatmulOptions<'a>;
type Scaled<'a> = ScaledTensorRef<'a>;

impl<'a> Matmul<'a> {
    /// The GEMM of [`scaled_mm`](super::scaled_mm).
    #[inline]
    pub fn scaled(a: Scaled<'a>, b: Scaled<'a>, options: Options<'a>) -> Self {
        Self::single(Kind::Scaled, a.into(), b.into(), options)
    }

    /// The GEMM of [`weight_only_mm`](super::weight_only_mm).
    #[inline]
    pub fn weight_only(a: TensorRef<'a>, b: Scaled<'a>, options: Options<'a>) -> Self {
        Self::single(Kind::WeightOnly, a.into(), b.into(), options)
    }

    /// The GEMM of `fp8_sparse::sparse_mm`.
    #[inline]
    pub fn sparse(a: Scaled<'a>, b: &'a dyn PackedWeight, options: Options<'a>) -> Self {
        Self {
            packed: Some(b),
            ..Self::single(Kind::Sparse, a.into(), b.parts().into(), options)
        }
    }

    /// The batched GEMM, or with `groups` the grouped one.
    #[inline]
    pub fn batched(
        a: ScaledBatch<'a>,
        b: ScaledBatch<'a>,
        groups: Option<&'a Groups<'a>>,
        options: Options<'a>,
    ) -> Self {
        let batching = match (groups, &*a.0.shape, &*b.0.shape) {
            (Some(groups), ..) => groups.batching(),
            (None, &[count, _, _], _) | (None, _, &[count, _, _]) => Batching::Batched(count),
            // The check refuses these shapes.
            (None, ..) => Batching::Batched(0),
        };
        Self {
            batching,
            groups,
            ..Self::single(Kind::Scaled, a.0, b.0, options)
        }
    }

    #[inline]
    fn single(kind: Kind, a: Operand<'a>, b: Operand<'a>, options: Options<'a>) -> Self {
        Self {
            kind,
            batching: Batching::Single,
            a,
            b,
            packed: None,
            groups: None,
            activation: None,
            options,
        }
    }

    /// Makes a scaled or a grouped GEMM that of [`gated_mm`](super::gated_mm) or of
    /// [`grouped_gated_mm`](super::grouped_gated_mm).
    #[inline]
    pub fn gated(mut self, activation: Activation) -> Self {
        self.activation = Some(activation);
        self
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

    /// Checks the shapes, the dtypes, the granularities and the options.
    #[inline]
    pub fn check(&self) -> Result<CheckedMatmul<'_>> {
        let Self { a, b, options, .. } = self;
        let gated = self.activation.is_some();
        let (op, settings) = (self.kind.op(self.batching, gated), options.settings);
        if self.kind == Kind::Sparse && !settings.allows_our_kernels() {
            return Err(error!(
                Unsupported,
                op => "only the `cutlass` back end takes a sparse weight; for another, \
                 `decompress` it and call `scaled_mm`"
            ));
        }
        let (mut m, mut k) = (a.storage.first.rows(), a.storage.first.cols());
        if let Some(groups) = self.groups {
            groups.check(op, a, b)?;
            let divided = if self.batching.is_along_k() {
                &mut k
            } else {
                &mut m
            };
            *divided = groups.average_size(groups.limit(a));
        }
        let mut shape = self.batching.output_shape(op, &a.shape, &b.shape)?;
        if gated {
            let n = shape[shape.len() - 1];
            ensure!(
                n.is_multiple_of(2),
                op, "b" => "must have as many rows for the up projection as for the gate, but it \
                 is {}",
                b.shape
            );
            shape = shape.with_cols(n / 2);
        }
        let problem = MatmulProblem {
            kind: self.kind,
            batching: self.batching,
            sizes: [m, shape[shape.len() - 1], k],
            dtypes: [a.dtype, b.dtype],
            blocks: None,
            gated,
            settings,
        };
        let problem = problem.b_granularity(b.granularity);
        problem.check([a.granularity, b.granularity])?;
        for (name, operand) in [("a", a), ("b", b)] {
            ensure!(
                self.batching == Batching::Single || operand.scales_fit(),
                op, name => "is {} and scaled {}, but a block of scales must not span two \
                 matrices; quantize each by itself, and join them with `ScaledBatch::from_parts`",
                operand.shape,
                operand.granularity
            );
        }
        let call = Call {
            problem,
            shape,
            a,
            b,
            packed: self.packed,
            groups: self.groups,
            activation: self.activation,
            bias: options.bias.as_ref(),
            multiplier: options.result_multiplier.as_ref(),
        };
        let autotuner = options.autotuner;
        Ok(CheckedMatmul { call, autotuner })
    }
}

impl CheckedMatmul<'_> {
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
        let stream = device.default_stream();
        let workspace = &mut new_workspace(op, device, self.workspace_size()?)?;
        let mut out = match problem.batching {
            // Rows may belong to no group.
            Batching::Grouped(_) => Tensor::zeros(device, dtype, shape).map_err(in_op(op)),
            _ => new_output(op, device, dtype, shape),
        }?;
        match problem.batching {
            _ if problem.gated => self.run_gated(&stream, (&mut out).into(), workspace),
            Batching::Single => self.run(&stream, out.view_mut(), workspace),
            _ => self.run_batch(&stream, out.view_mut().into(), None, workspace),
        }?;
        Ok(out)
    }

    /// [`run_batch`](Self::run_batch) for a single product, whose output's leading axes flatten.
    #[inline]
    pub fn run(&self, stream: &Stream, out: TensorMut, workspace: &mut Workspace) -> Result<()> {
        // Three axes would convert to a batch.
        let out = match out.shape().len() {
            3 => out.slice_rows(..)?,
            _ => out,
        };
        self.run_batch(stream, out.into(), None, workspace)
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
            scales: None,
            amax: amax.as_ref().map(TensorMut::view),
            workspace: workspace.as_ref().map(TensorMut::view),
        };
        assert!(!call.problem.gated, "a gated GEMM runs with `run_gated`");
        if self.check_and_queue(stream, out.view().shape(), &outputs)? {
            return Ok(());
        }
        call.emulate(out, amax)
    }

    /// [`run_batch`](Self::run_batch) for a gated GEMM.
    pub fn run_gated(
        &self,
        stream: &Stream,
        out: GatedOutput,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (call, workspace) = (&self.call, workspace.view_mut());
        let activation = call.activation.expect("the GEMM is gated");
        out.check(call.problem.op())?;
        let as_batch = |tensor| match call.problem.batching {
            Batching::Single => Batch::shared(tensor),
            _ => BatchRef::from(tensor).into(),
        };
        let outputs = Outputs {
            out: as_batch(out.values.view()),
            scales: (out.scales.as_ref()).map(|(scales, _, rule)| (as_batch(scales.view()), *rule)),
            amax: None,
            workspace: workspace.as_ref().map(TensorMut::view),
        };
        if self.check_and_queue(stream, out.values.shape(), &outputs)? {
            return Ok(());
        }
        call.emulate_gated(activation, out)
    }

    /// Checks the memory, and queues the GEMM on a GPU. Returns false if it is left to the CPU.
    #[inline]
    fn check_and_queue(
        &self,
        stream: &Stream,
        out_shape: Shape,
        outputs: &Outputs,
    ) -> Result<bool> {
        let call = &self.call;
        call.check_memory(stream, out_shape, outputs)?;
        if call.problem.batching.count() == Some(0) {
            return Ok(true);
        }
        if call.groups.is_some_and(|groups| groups.checked) && !stream.may_synchronize()? {
            return Err(error!(
                Unsupported,
                call.problem.op() => "checked groups synchronize, which is not allowed during a capture"
            ));
        }
        let Some(gpu) = Launch::on(stream) else {
            return Ok(false);
        };
        // SAFETY: the call has been checked with these outputs, on this stream.
        unsafe { call.dispatch(gpu, outputs, self.autotuner) }.map_err(in_op(call.problem.op()))?;
        Ok(true)
    }
}
