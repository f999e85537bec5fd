//! The pass of frozen layers that share an input, and of the gated MLP that they may begin.

use fp8_core::plumbing::{ensure, new_output, new_workspace};
use fp8_core::{DType, Device, Result, Shape, Stream, Tensor, TensorMut, TensorRef, Workspace};

use super::view::matrix_of;
use super::{FORWARD, FrozenRef, mlp};
use crate::linear::arena::Arena;
use crate::linear::checks::check_matrix;
use crate::linear::pass::Pass;
use crate::linear::runner::Runner;
use crate::{Activation, MatmulOptions, Source};

/// Layers that read one input, and write their results side by side. Neighbours that quantize it
/// alike do so once.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct FrozenPass<'a> {
    pub(super) x: Source<'a>,
    pub(super) layers: &'a [FrozenRef<'a>],
    pub(super) options: &'a MatmulOptions<'a>,
    down: Option<(Activation, &'a FrozenRef<'a>)>,
    is_residual_block: bool,
}

impl<'a> FrozenPass<'a> {
    /// There is at least one layer, and each has passed its [check](FrozenRef::check).
    pub fn new(x: Source<'a>, layers: &'a [FrozenRef<'a>], options: &'a MatmulOptions<'a>) -> Self {
        Self {
            x,
            layers,
            options,
            down: None,
            is_residual_block: false,
        }
    }

    /// Makes the two halves of the layers' results a gate and an up, and `down` their reader.
    pub fn gated(mut self, activation: Activation, down: &'a FrozenRef<'a>) -> Self {
        self.down = Some((activation, down));
        self
    }

    /// Starts the output as the sum that `x`, an RMSNorm with a residual, normalizes.
    pub fn residual_block(mut self) -> Self {
        self.is_residual_block = true;
        self
    }

    pub fn workspace_size(&self) -> Result<usize> {
        let sizes = matrix_of(self.output_shape()?);
        let out = placeholder(self.x.x.device(), self.options.out_dtype(), sizes)?;
        Writing { pass: self, out }.dry_run()
    }

    pub fn run(&self, stream: &Stream, out: TensorMut, workspace: &mut Workspace) -> Result<()> {
        let out = out.view();
        check_matrix(FORWARD, "out", Some(&out), matrix_of(self.output_shape()?))?;
        let (actual, expected) = (out.dtype(), self.options.out_dtype());
        ensure!(
            actual == expected,
            FORWARD, "out" => "must be {expected}, as `options` say, but it is {actual}"
        );
        let layer = self.layers[0].weight.storage();
        let [x, weight, bias, residual, up, indices] = self.x.inputs();
        let inputs = [
            x,
            ("weight", Some(&layer)),
            weight,
            bias,
            residual,
            up,
            indices,
        ];
        let outputs = [("out", Some(&out)), ("", None), ("", None)];
        Writing { pass: self, out }.execute(stream, &inputs, outputs, workspace)
    }

    /// [`run`](Self::run) without its dry run, for a call that repeats one which succeeded.
    ///
    /// # Safety
    ///
    /// `out` and `workspace` are foreign memory, which nothing has to retain. They overlap neither
    /// each other nor anything that the pass reads.
    pub unsafe fn repeat(
        &self,
        stream: &Stream,
        out: TensorMut,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (memory, out) = (workspace.view_mut(), out.view());
        let arena =
            (memory.as_ref()).map_or(Arena::empty(stream.device()), |it| Arena::over(it.view()));
        Writing { pass: self, out }.steps(&mut Runner::new(FORWARD, arena, Some(stream)))
    }

    /// Runs on the default stream, with a new output and a new workspace.
    pub(super) fn allocate_and_run(&self) -> Result<Tensor> {
        let (device, dtype) = (self.layers[0].device(), self.options.out_dtype());
        let mut workspace = new_workspace(FORWARD, device, self.workspace_size()?)?;
        let mut out = new_output(FORWARD, device, dtype, self.output_shape()?)?;
        self.run(&device.default_stream(), out.view_mut(), &mut workspace)?;
        Ok(out)
    }

    /// Also checks the input.
    fn output_shape(&self) -> Result<Shape> {
        self.x.check(FORWARD)?;
        let (shape, mut cols) = (self.x.shape(FORWARD)?, 0);
        for layer in self.layers {
            layer.check_input(&self.x, shape)?;
            cols += layer.sizes()[0];
        }
        if let Some((_, down)) = self.down {
            mlp::check(FORWARD, cols, down)?;
            cols = down.sizes()[0];
        }
        if self.is_residual_block {
            let (from, to) = (self.x.x.dtype(), self.options.out_dtype());
            ensure!(
                self.x.residual.is_some() && (shape.last(), from) == (Some(&cols), to),
                FORWARD => "a residual block takes RMSNorm with a residual to its own width and \
                 dtype, but this takes {shape} of {from} to {cols} columns of {to}"
            );
        }
        Ok(shape.with_cols(cols))
    }

    /// Runs `layers`. `sum` receives what a norm with a residual normalizes.
    pub(super) fn side_by_side<'r>(
        &self,
        runner: &mut Runner<'r>,
        options: &MatmulOptions<'a>,
        mut sum: Option<TensorRef<'r>>,
        out: TensorRef<'r>,
    ) -> Result<()>
    where
        'a: 'r,
    {
        let mut start = 0;
        for alike in self.layers.chunk_by(FrozenRef::prepares_like) {
            runner.scope(|runner| {
                let x = alike[0].prepare(runner, self.x, sum.take())?;
                alike.iter().try_for_each(|layer| {
                    let cols = start..start + layer.sizes()[0];
                    start = cols.end;
                    layer.multiply(runner, x, options, out.slice_cols(cols)?)
                })
            })?;
        }
        Ok(())
    }
}

struct Writing<'a> {
    pass: &'a FrozenPass<'a>,
    /// Borrowed mutably, except in a dry run.
    out: TensorRef<'a>,
}

// SAFETY: it writes only `out`.
unsafe impl Pass for Writing<'_> {
    const OP: &'static str = FORWARD;

    fn device(&self) -> &Device {
        self.pass.x.x.device()
    }

    fn steps<'r>(&'r self, runner: &mut Runner<'r>) -> Result<()> {
        let Self { pass, out } = *self;
        let (sum, options) = match pass.is_residual_block {
            true => (
                Some(out.reshape(pass.x.x.shape())?),
                pass.options.add_to_output(true),
            ),
            false => (None, *pass.options),
        };
        let Some((activation, down)) = pass.down else {
            return pass.side_by_side(runner, &options, sum, out);
        };
        let hidden = mlp::activate(runner, pass, sum, (activation, down))?;
        down.multiply(runner, hidden, &options, out)
    }
}

/// An input for a dry run, than which none of its size needs more workspace.
pub(super) fn costliest_input<'a>(layer: &FrozenRef<'a>, rows: usize) -> Result<Source<'a>> {
    placeholder(layer.device(), DType::F32, [rows, layer.sizes()[1]]).map(Source::rms_norm)
}

/// A matrix with no memory behind it, for a dry run. It lies far above the run's own matrices, so
/// that no check finds them to overlap.
fn placeholder(device: &Device, dtype: DType, sizes: [usize; 2]) -> Result<TensorRef<'_>> {
    let mut arena = Arena::unbacked(device);
    arena.take(FORWARD, DType::U8, [1, arena.left() / 2])?;
    arena.take(FORWARD, dtype, sizes)
}
