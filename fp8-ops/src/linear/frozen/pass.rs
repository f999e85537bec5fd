//! The pass of frozen layers that share an input.

use fp8_core::{DType, Device, Result, Stream, TensorMut, TensorRef, Workspace};

use super::view::matrix_of;
use super::{FORWARD, FrozenRef};
use crate::linear::arena::Arena;
use crate::linear::checks::check_matrix;
use crate::linear::pass::Pass;
use crate::linear::runner::Runner;
use crate::{MatmulOptions, Source};

/// Layers that read one input, and write their results side by side. Neighbours that quantize it
/// alike do so once.
#[doc(hidden)]
pub struct FrozenPass<'a> {
    x: Source<'a>,
    layers: &'a [FrozenRef<'a>],
    options: &'a MatmulOptions<'a>,
}

impl<'a> FrozenPass<'a> {
    /// There is at least one layer, and each has passed its [check](FrozenRef::check).
    pub fn new(x: Source<'a>, layers: &'a [FrozenRef<'a>], options: &'a MatmulOptions<'a>) -> Self {
        Self { x, layers, options }
    }

    pub fn workspace_size(&self) -> Result<usize> {
        let out = placeholder(self.x.x.device(), self.options.out_dtype(), self.check()?)?;
        Writing { pass: self, out }.dry_run()
    }

    pub fn run(&self, stream: &Stream, out: TensorMut, workspace: &mut Workspace) -> Result<()> {
        let out = out.view();
        check_matrix(FORWARD, "out", Some(&out), self.check()?)?;
        let scales = self.layers[0].weight.parts().scales;
        let inputs = [("x", Some(&self.x.x)), ("weight", Some(&scales))];
        let outputs = [("out", Some(&out)), ("", None), ("", None)];
        Writing { pass: self, out }.execute(stream, &inputs, outputs, workspace)
    }

    /// Checks the input, and gives the rows and the columns of the output.
    fn check(&self) -> Result<[usize; 2]> {
        self.layers.iter().try_fold([0, 0], |[_, cols], layer| {
            let [rows, _] = matrix_of(layer.check_input(&self.x)?);
            Ok([rows, cols + layer.sizes()[0]])
        })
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
        let FrozenPass { x, layers, options } = *self.pass;
        let mut start = 0;
        for alike in layers.chunk_by(FrozenRef::prepares_like) {
            runner.scope(|runner| {
                let x = alike[0].prepare(runner, x, None)?;
                alike.iter().try_for_each(|layer| {
                    let cols = start..start + layer.sizes()[0];
                    start = cols.end;
                    layer.multiply(runner, x, options, self.out.slice_cols(cols)?)
                })
            })?;
        }
        Ok(())
    }
}

/// A matrix with no memory behind it, for a dry run. It lies far above the run's own matrices, so
/// that no check finds them to overlap.
pub(super) fn placeholder(
    device: &Device,
    dtype: DType,
    sizes: [usize; 2],
) -> Result<TensorRef<'_>> {
    let mut arena = Arena::unbacked(device);
    arena.take(FORWARD, DType::U8, [1, arena.left() / 2])?;
    arena.take(FORWARD, dtype, sizes)
}
