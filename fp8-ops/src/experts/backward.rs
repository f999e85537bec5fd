//! The backward pass of the grouped linear layer.

use fp8_core::plumbing::ensure;
use fp8_core::{Device, Result, ScaledTensorRef, Stream, TensorMut, TensorRef, Workspace};

use super::grouped::{Layer, Orientation};
use crate::Groups;
use crate::linear::pass::Pass;
use crate::linear::runner::Runner;
use crate::linear::{GradientsMut, Recipe};
use crate::quantize::{check_high_precision, check_shape};

/// The gradients of a [`GroupedForward`](super::GroupedForward), whose example shows both passes.
///
/// An expert with no rows has a gradient of zeros. Rows of the input's gradient that belong to no
/// group are left as they were, and such rows of the other tensors affect nothing. The pass neither
/// allocates nor synchronizes.
#[derive(Debug)]
#[must_use]
pub struct GroupedBackward<'a> {
    recipe: Recipe,
    grad_output: TensorRef<'a>,
    weight: TensorRef<'a>,
    offsets: TensorRef<'a>,
    gradients: GradientsMut<'a>,
    x: Option<TensorRef<'a>>,
    saved: Option<TensorRef<'a>>,
    codes: Option<TensorRef<'a>>,
    /// Receives the codes of `grad_output`.
    suspend: Option<TensorMut<'a>>,
    /// Holds them already.
    resume: Option<TensorRef<'a>>,
}

impl<'a> GroupedBackward<'a> {
    /// A pass that fills `gradients`, of which the weight's is `[E, N, K]`. There is no bias.
    pub fn new(
        recipe: Recipe,
        grad_output: impl Into<TensorRef<'a>>,
        weight: impl Into<TensorRef<'a>>,
        offsets: impl Into<TensorRef<'a>>,
        gradients: GradientsMut<'a>,
    ) -> Self {
        Self {
            recipe,
            grad_output: grad_output.into(),
            weight: weight.into(),
            offsets: offsets.into(),
            gradients,
            x: None,
            saved: None,
            codes: None,
            suspend: None,
            resume: None,
        }
    }

    /// The input of the forward pass. The weight's gradient needs this or [`saved`](Self::saved),
    /// and has the same bits from either.
    pub fn input(mut self, x: impl Into<TensorRef<'a>>) -> Self {
        self.x = Some(x.into());
        self
    }

    /// What [`GroupedForward::save`](super::GroupedForward::save) filled, with the same recipe and
    /// offsets.
    pub fn saved(mut self, saved: impl Into<TensorRef<'a>>) -> Self {
        self.saved = Some(saved.into());
        self
    }

    /// As [`GroupedForward::codes`](super::GroupedForward::codes).
    pub fn codes(mut self, codes: impl Into<TensorRef<'a>>) -> Self {
        self.codes = Some(codes.into());
        self
    }

    /// Leaves the codes of `grad_output` in `rest`, for a second pass that computes the input's
    /// gradient. The saved input can then be freed before that gradient is allocated.
    ///
    /// `rest` is a vector of [`rest_size`](Self::rest_size) u8, aligned to 16.
    pub fn suspend(mut self, rest: impl Into<TensorMut<'a>>) -> Self {
        (self.suspend, self.resume) = (Some(rest.into()), None);
        self
    }

    /// Takes the codes of `grad_output` from a pass that was [suspended](Self::suspend).
    pub fn resume(mut self, rest: impl Into<TensorRef<'a>>) -> Self {
        (self.suspend, self.resume) = (None, Some(rest.into()));
        self
    }

    /// The bytes that [`suspend`](Self::suspend) needs.
    ///
    /// # Errors
    ///
    /// If the recipe or the weight does not fit.
    pub fn rest_size(&self) -> Result<usize> {
        let layer = Layer::new(Self::OP, &self.recipe, self.weight)?;
        layer.size(|arena| layer.take_rows(arena, self.gradient_sizes()))
    }

    /// The bytes that [`saved`](Self::saved) takes, for a caller whose buffer may have more.
    #[doc(hidden)]
    pub fn saved_size(&self) -> Result<usize> {
        let layer = Layer::new(Self::OP, &self.recipe, self.weight)?;
        layer.size(|arena| layer.take_transpose(arena, self.input_sizes()))
    }

    /// The bytes of workspace that this pass needs.
    ///
    /// # Errors
    ///
    /// If the recipe, a shape or a dtype does not fit, or the weight's gradient lacks the input.
    pub fn workspace_size(&self) -> Result<usize> {
        self.dry_run()
    }

    /// Queues the pass on `stream`.
    ///
    /// # Errors
    ///
    /// As for [`workspace_size`](Self::workspace_size). Also if a tensor is not on the stream's
    /// device, an output overlaps another argument, or the workspace is too small.
    pub fn run(self, stream: &Stream, workspace: &mut Workspace) -> Result<()> {
        let inputs = [
            ("grad_output", Some(&self.grad_output)),
            ("weight", Some(&self.weight)),
            ("offsets", Some(&self.offsets)),
            ("x", self.x.as_ref()),
            ("saved", self.saved.as_ref()),
            ("codes", self.codes.as_ref()),
            ("rest", self.resume.as_ref()),
        ];
        let [grad_input, grad_weight, rest] = self.buffers();
        let outputs = [
            ("grad_input", grad_input.as_ref()),
            ("grad_weight", grad_weight.as_ref()),
            ("rest", rest.as_ref()),
        ];
        self.execute(stream, &inputs, outputs, workspace)
    }

    fn buffers(&self) -> [Option<TensorRef<'_>>; 3] {
        [&self.gradients.input, &self.gradients.weight, &self.suspend]
            .map(|out| out.as_ref().map(TensorMut::view))
    }

    fn gradient_sizes(&self) -> [usize; 2] {
        [self.grad_output.rows(), self.grad_output.cols()]
    }

    fn input_sizes(&self) -> [usize; 2] {
        [self.grad_output.rows(), self.weight.cols()]
    }

    fn check(&self) -> Result<Layer<'_>> {
        let (op, [grad_input, grad_weight, _]) = (Self::OP, self.buffers());
        let layer = Layer::new(op, &self.recipe, self.weight)?;
        let ([_, n, k], m) = (layer.sizes, self.grad_output.rows());
        layer.check_offsets(&self.offsets)?;
        layer.check_rows("grad_output", Some(&self.grad_output), [m, n])?;
        layer.check_rows("x", self.x.as_ref(), [m, k])?;
        layer.check_rows("grad_input", grad_input.as_ref(), [m, k])?;
        ensure!(
            self.gradients.bias.is_none(),
            op, "grad_bias" => "is given, but a grouped layer has no bias"
        );
        if let Some(out) = grad_weight {
            check_shape(op, "grad_weight", out.shape(), self.weight.shape())?;
            check_high_precision(op, "grad_weight", out.dtype())?;
            ensure!(
                self.x.is_some() || self.saved.is_some(),
                op, "grad_weight" => "needs the input, but it is neither given nor saved"
            );
        }
        Ok(layer)
    }

    /// `Gᵀ·X` for each expert. The read of G also fills `rows`.
    fn weight_gradient<'r>(
        &'r self,
        (layer, runner): (&Layer<'r>, &mut Runner<'r>),
        rows: Option<ScaledTensorRef<'r>>,
        out: TensorRef<'r>,
    ) -> Result<()> {
        let gradient = layer.take_transpose(&mut runner.arena, self.gradient_sizes())?;
        let sorted = (self.grad_output, self.offsets);
        layer.quantize_rows(runner, sorted, rows, Some(gradient))?;
        let sizes = self.input_sizes();
        let x = match (self.saved, self.x) {
            (Some(saved), _) => {
                layer.open(("saved", saved), |arena| layer.take_transpose(arena, sizes))?
            }
            (None, x) => {
                let sorted = (x.expect("it is checked"), self.offsets);
                let transpose = layer.take_transpose(&mut runner.arena, sizes)?;
                layer.quantize_rows(runner, sorted, None, Some(transpose))?;
                transpose
            }
        };
        let options =
            (self.recipe.matmul_options(out.dtype())).add_to_output(self.gradients.accumulate);
        let groups = Groups::along_k(self.offsets);
        runner.multiply_groups([gradient.batch()?, x.batch()?], groups, &options, out)
    }
}

// SAFETY: it writes the gradients and parts of `suspend`, all borrowed mutably.
unsafe impl Pass for GroupedBackward<'_> {
    const OP: &'static str = "grouped linear backward";

    fn device(&self) -> &Device {
        self.grad_output.device()
    }

    fn steps<'r>(&'r self, runner: &mut Runner<'r>) -> Result<()> {
        let (layer, [grad_input, grad_weight, suspend]) = (self.check()?, self.buffers());
        let take_rows = |arena: &mut _| layer.take_rows(arena, self.gradient_sizes());
        let rows = match suspend.or(self.resume) {
            Some(rest) => Some(layer.open(("rest", rest), take_rows)?),
            None => (grad_input.map(|_| take_rows(&mut runner.arena))).transpose()?,
        };
        let unfilled = rows.filter(|_| self.resume.is_none());
        match grad_weight {
            Some(out) => {
                runner.scope(|runner| self.weight_gradient((&layer, runner), unfilled, out))
            }
            None => layer.quantize_rows(runner, (self.grad_output, self.offsets), unfilled, None),
        }?;
        let Some((out, rows)) = grad_input.zip(rows) else {
            return Ok(());
        };
        let weight = layer.prepare_weight(runner, Orientation::Transposed, self.codes)?;
        let options = (self.recipe.matmul_options(out.dtype()))
            .add_to_output(self.gradients.accumulate_input);
        let groups = Groups::packed(self.offsets);
        runner.multiply_groups([rows.into(), weight.batch()?], groups, &options, out)
    }
}
