//! Quantizes the weight of a grouped linear layer once, for several passes.

use fp8_core::{Device, Result, Stream, TensorMut, TensorRef, Workspace};

use super::grouped::Layer;
use crate::linear::Recipe;
use crate::linear::pass::Pass;
use crate::linear::runner::Runner;

const OP: &str = "grouped weight codes";

/// Quantizes a weight of `[E, N, K]` for both passes, which then need not, as across micro-batches.
///
/// The codes take about two bytes for each weight, and give the same bits as quantizing in each
/// pass. They are stale once the weight changes.
#[derive(Debug)]
#[must_use]
pub struct GroupedWeightCodes<'a> {
    recipe: Recipe,
    weight: TensorRef<'a>,
    codes: TensorMut<'a>,
}

impl<'a> GroupedWeightCodes<'a> {
    /// The bytes of the codes.
    ///
    /// # Errors
    ///
    /// If the recipe is not `rowwise` or `blockwise`, or the weight is not a stack of matrices of
    /// f32, f16 or bf16.
    pub fn size(recipe: Recipe, weight: impl Into<TensorRef<'a>>) -> Result<usize> {
        let layer = Layer::new(OP, &recipe, weight.into())?;
        layer.size(|arena| layer.take_weights(arena))
    }

    /// A pass that fills `codes`: a vector of [`size`](Self::size) u8, aligned to 16.
    pub fn new(
        recipe: Recipe,
        weight: impl Into<TensorRef<'a>>,
        codes: impl Into<TensorMut<'a>>,
    ) -> Self {
        Self {
            recipe,
            weight: weight.into(),
            codes: codes.into(),
        }
    }

    /// The bytes of workspace that this pass needs.
    ///
    /// # Errors
    ///
    /// As for [`size`](Self::size), and if `codes` has another size.
    pub fn workspace_size(&self) -> Result<usize> {
        self.dry_run()
    }

    /// Queues the pass on `stream`.
    ///
    /// # Errors
    ///
    /// As for [`GroupedForward::run`](super::GroupedForward::run).
    pub fn run(self, stream: &Stream, workspace: &mut Workspace) -> Result<()> {
        let codes = self.codes.view();
        let outputs = [("codes", Some(&codes)), ("", None), ("", None)];
        self.execute(
            stream,
            &[("weight", Some(&self.weight))],
            outputs,
            workspace,
        )
    }
}

// SAFETY: it writes only `codes`, which is borrowed mutably.
unsafe impl Pass for GroupedWeightCodes<'_> {
    const OP: &'static str = OP;

    fn device(&self) -> &Device {
        self.weight.device()
    }

    fn steps<'r>(&'r self, runner: &mut Runner<'r>) -> Result<()> {
        let layer = Layer::new(OP, &self.recipe, self.weight)?;
        let codes = ("codes", self.codes.view());
        let both = layer.open(codes, |arena| layer.take_weights(arena))?;
        layer.quantize_weight(runner, both.map(Some))
    }
}
