//! One GEMM of any kind, from its arguments to the back end that computes it.

use fp8_core::plumbing::{Launch, ensure, new_output};
use fp8_core::{BatchMut, BatchRef, Result, Stream, Tensor, TensorMut, TensorRef, Workspace};

use super::{Backend, Groups, MatmulOperand, MatmulOptions};

/// All that a GEMM reads.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct MatmulCall<'a> {
    pub(crate) op: &'static str,
    pub(crate) a: MatmulOperand<'a>,
    pub(crate) b: MatmulOperand<'a>,
    pub(crate) kind: Kind<'a>,
    pub(crate) options: &'a MatmulOptions<'a>,
}

/// How many products a call has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind<'a> {
    Single,
    Batched,
    Grouped(&'a Groups<'a>),
}

/// Where a GEMM writes. These views are of memory that is borrowed exclusively.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outputs<'a> {
    pub out: BatchRef<'a>,
    pub amax: Option<TensorRef<'a>>,
    pub workspace: Option<TensorRef<'a>>,
}

impl<'a> MatmulCall<'a> {
    #[inline]
    pub fn single(
        op: &'static str,
        a: MatmulOperand<'a>,
        b: MatmulOperand<'a>,
        options: &'a MatmulOptions<'a>,
    ) -> Self {
        Self {
            op,
            a,
            b,
            kind: Kind::Single,
            options,
        }
    }

    /// The number of products, unless there is just the one of a plain GEMM.
    #[inline]
    pub(crate) fn count(&self) -> Option<usize> {
        match self.kind {
            Kind::Single => None,
            Kind::Batched => [self.a.shape(), self.b.shape()]
                .into_iter()
                .find_map(|shape| (shape.len() == 3).then(|| shape[0])),
            Kind::Grouped(groups) => Some(groups.values.len()),
        }
    }

    #[inline]
    pub(crate) fn groups(&self) -> Option<&'a Groups<'a>> {
        match self.kind {
            Kind::Grouped(groups) => Some(groups),
            Kind::Single | Kind::Batched => None,
        }
    }

    /// Runs the call on the default stream, with a new output and a new workspace.
    pub fn allocate_and_run(&self) -> Result<Tensor> {
        let (op, dtype) = (self.op, self.options.out_dtype());
        ensure!(
            !self.options.settings.add_to_output,
            "{op}: `add_to_output` needs an output to add to; call `{op}_into`"
        );
        let device = self.a.storage.first().device();
        let shape = self.shape()?;
        self.check_scales()?;
        let mut workspace = Workspace::new(device, self.problem().workspace_size(device)?)?;
        let mut out = match self.kind {
            // Rows may belong to no group.
            Kind::Grouped(_) => Tensor::zeros(device, dtype, shape),
            Kind::Single | Kind::Batched => new_output(op, device, dtype, shape),
        }?;
        let view = match self.kind {
            Kind::Single => BatchMut::single(out.view_mut()),
            Kind::Batched | Kind::Grouped(_) => out.view_mut().into(),
        };
        self.run(&device.default_stream(), view, None, &mut workspace)?;
        Ok(out)
    }

    /// Checks the call, then queues it on a GPU or computes it on the CPU.
    pub fn run(
        &self,
        stream: &Stream,
        out: BatchMut,
        amax: Option<TensorMut>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let workspace = workspace.view_mut();
        let outputs = Outputs {
            out: out.view(),
            amax: amax.as_ref().map(TensorMut::view),
            workspace: workspace.as_ref().map(TensorMut::view),
        };
        self.check(stream, &outputs)?;
        if self.count() == Some(0) {
            return Ok(());
        }
        let Some(gpu) = Launch::on(stream) else {
            self.emulate(out, amax);
            Backend::Reference.note_use();
            return Ok(());
        };
        // SAFETY: the call has been checked with these outputs, on this stream.
        unsafe { self.dispatch(gpu, &outputs) }
    }
}
