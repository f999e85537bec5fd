//! The backward pass, over the caller's memory.

use fp8_core::plumbing::ensure;
use fp8_core::{Device, Result, Stream, TensorMut, TensorRef, Workspace};

use super::arena::Arena;
use super::checks::{check_matrix, weight_sizes};
use super::delayed::Role;
use super::pass::Pass;
use super::product::{Factor, Product, run_both};
use super::runner::{Operand, Runner};
use super::saved::{Kept, KeptInput, Layout, Rest};
use super::{Cast, DelayedScales, GradientsMut, Keep, Recipe};
use crate::quantize::check_high_precision;
use crate::vendor::UnquantizedMm;

/// One backward pass, over tensors that the caller owns. See [`Forward`](super::Forward).
///
/// It neither allocates nor synchronizes, so it can be captured in a graph. Every operand is
/// quantized from its unquantized values. With no rows, the parameters' gradients are zero. A NaN
/// in `grad_output` reaches every gradient.
#[derive(Debug)]
#[must_use]
pub struct Backward<'a> {
    recipe: Recipe,
    grad_output: TensorRef<'a>,
    weight: TensorRef<'a>,
    gradients: GradientsMut<'a>,
    x: Option<TensorRef<'a>>,
    saved: Option<(Keep, TensorRef<'a>)>,
    stage: Stage<'a>,
    /// Borrowed mutably, since the pass records an amax in it.
    delayed: &'a DelayedScales,
}

/// The buffer of a gradient, and whether to add to it.
type Output<'a> = (TensorRef<'a>, bool);

/// Which part of the work a pass does.
#[derive(Debug)]
enum Stage<'a> {
    Whole,
    Suspend(TensorMut<'a>),
    Resume(TensorRef<'a>),
}

impl<'a> Backward<'a> {
    /// The pass that takes the gradient of the output, in the output's dtype, to `gradients`.
    ///
    /// `recipe` and `weight` are those of the forward pass.
    pub fn new(
        recipe: Recipe,
        grad_output: impl Into<TensorRef<'a>>,
        weight: impl Into<TensorRef<'a>>,
        gradients: GradientsMut<'a>,
    ) -> Self {
        Self {
            recipe,
            grad_output: grad_output.into(),
            weight: weight.into(),
            gradients,
            x: None,
            saved: None,
            stage: Stage::Whole,
            delayed: DelayedScales::none(),
        }
    }

    /// The forward pass's input, which the weight's gradient needs unless it was saved.
    pub fn input(mut self, x: impl Into<TensorRef<'a>>) -> Self {
        self.x = Some(x.into());
        self
    }

    /// What [`Forward::save`](super::Forward::save) wrote under `keep`. Only its size is checked.
    pub fn saved(mut self, keep: Keep, saved: impl Into<TensorRef<'a>>) -> Self {
        self.saved = Some((keep, saved.into()));
        self
    }

    /// The layer's state, which a recipe with delayed casts needs.
    pub fn delayed(mut self, scales: &'a mut DelayedScales) -> Self {
        self.delayed = scales;
        self
    }

    /// Leaves the input's gradient to a later pass, and fills `rest` for [`resume`](Self::resume).
    /// It is a vector of [`rest_size`](Self::rest_size) u8, aligned to 16.
    ///
    /// G is still quantized in one pass, and the bits are the same. But the caller can free the
    /// input, or what was saved of it, before it allocates the input's gradient.
    pub fn suspend(mut self, rest: impl Into<TensorMut<'a>>) -> Self {
        self.stage = Stage::Suspend(rest.into());
        self
    }

    /// Computes the input's gradient alone, from what [`suspend`](Self::suspend) left.
    pub fn resume(mut self, rest: impl Into<TensorRef<'a>>) -> Self {
        self.stage = Stage::Resume(rest.into());
        self
    }

    /// The bytes that [`suspend`](Self::suspend) needs: mostly the codes of G.
    ///
    /// # Errors
    ///
    /// If that size overflows.
    pub fn rest_size(&self) -> Result<usize> {
        Rest::size(Self::OP, &self.recipe, self.grad_output)
    }

    /// The bytes of workspace that this pass needs.
    ///
    /// It is less if the gradients' buffers are packed, aligned to 16 bytes and not added to, since
    /// they then serve as scratch memory before they are written.
    ///
    /// # Errors
    ///
    /// If a shape or a dtype does not fit, the input is needed and missing, a gradient is not for
    /// this stage, or `saved`, `rest` or `delayed` does not fit the recipe.
    pub fn workspace_size(&self) -> Result<usize> {
        self.check()?;
        self.dry_run()
    }

    /// Queues the pass on `stream`.
    ///
    /// # Errors
    ///
    /// As for [`workspace_size`](Self::workspace_size). Also if a tensor is not on the stream's
    /// device, an output overlaps another argument, or the workspace is too small.
    pub fn run(self, stream: &Stream, workspace: &mut Workspace) -> Result<()> {
        self.check()?;
        let (written, read) = match &self.stage {
            Stage::Whole => (None, None),
            Stage::Suspend(rest) => (Some(rest.view()), None),
            Stage::Resume(rest) => (None, Some(rest)),
        };
        let delayed = self.delayed.any_tensor();
        let inputs = [
            ("rest", read),
            ("grad_output", Some(&self.grad_output)),
            ("weight", Some(&self.weight)),
            ("x", self.x.as_ref()),
            ("saved", self.saved.as_ref().map(|(_, bytes)| bytes)),
            ("delayed", delayed.as_ref()),
        ];
        let [input, weight, bias] = self.buffers();
        let outputs = [
            match &written {
                Some(rest) => ("rest", Some(rest)),
                None => ("grad_input", input.as_ref()),
            },
            ("grad_weight", weight.as_ref()),
            ("grad_bias", bias.as_ref()),
        ];
        self.execute(stream, &inputs, outputs, workspace)
    }

    fn check(&self) -> Result<()> {
        let (op, g) = (Self::OP, &self.grad_output);
        let [n, k] = weight_sizes(op, self.weight.shape())?;
        let m = self.x.map_or(g.rows(), |x| x.rows());
        let [grad_input, grad_weight, grad_bias] = self.buffers();
        check_high_precision(op, "weight", self.weight.dtype())?;
        check_matrix(op, "x", self.x.as_ref(), [m, k])?;
        check_matrix(op, "grad_output", Some(g), [m, n])?;
        check_matrix(op, "grad_input", grad_input.as_ref(), [m, k])?;
        check_matrix(op, "grad_weight", grad_weight.as_ref(), [n, k])?;
        check_matrix(op, "grad_bias", grad_bias.as_ref(), [1, n])?;
        ensure!(
            grad_weight.is_none()
            || self.x.is_some()
            || matches!(self.saved, Some((Keep::Input, _))),
            op, "grad_weight" => "needs the input, but it is neither given nor saved"
        );
        ensure!(
            match self.stage {
                Stage::Whole => true,
                Stage::Suspend(_) => grad_input.is_none(),
                Stage::Resume(_) => grad_weight.is_none() && grad_bias.is_none(),
            },
            op, "grad_input" => "must be given to the pass that resumes, and the parameters' \
             gradients to the one that suspends"
        );
        self.delayed.check(op, &self.recipe)
    }

    fn buffers(&self) -> [Option<TensorRef<'_>>; 3] {
        let all = &self.gradients;
        [&all.input, &all.weight, &all.bias].map(|out| out.as_ref().map(TensorMut::view))
    }

    /// The outputs of the two products.
    fn outputs(&self) -> [Option<Output<'_>>; 2] {
        let [input, weight, _] = self.buffers();
        [
            input.map(|out| (out, self.gradients.accumulate_input)),
            weight.map(|out| (out, self.gradients.accumulate)),
        ]
    }

    fn gradient_operand(&self, cast: Cast, transposed: bool) -> Operand<'_> {
        Operand {
            source: self.grad_output,
            transposed,
            cast,
            scaling: self.delayed.scaling(Role::GradOutput, cast, None),
        }
    }

    /// Those of `G·W` and `Gᵀ·X` that are wanted, and are FP8 products.
    fn products<'r>(&'r self, kept: &Kept<'r>) -> [Option<Product<'r>>; 2] {
        let [grad_input, grad_weight] = self.outputs();
        let spare = |other: Option<Output<'r>>| match other {
            Some((buffer, false)) => Arena::over(buffer),
            _ => Arena::empty(self.device()),
        };
        let fresh = |role, source, cast, amax| {
            Factor::Fresh(Operand {
                source,
                transposed: true,
                cast,
                scaling: self.delayed.scaling(role, cast, amax),
            })
        };
        let product = |gradient, factor, (out, add): Output<'r>, other| Product {
            gradient,
            amax_out: self.delayed.amax(Role::GradOutput),
            factor,
            options: self.recipe.matmul_options(out.dtype()).add_to_output(add),
            out,
            spare: spare(other),
        };
        let for_input = (self.recipe.grad_input.zip(grad_input)).map(|([g, w], out)| {
            let factor = fresh(Role::Weight, self.weight, w, kept.weight_amax);
            product(self.gradient_operand(g, false), factor, out, grad_weight)
        });
        let for_weight = (self.recipe.grad_weight.zip(grad_weight)).and_then(|([g, x], out)| {
            let factor = match kept.input {
                Some(KeptInput::Transposed(saved)) => Factor::Saved(saved),
                _ => fresh(Role::Input, self.x?, x, kept.input_amax),
            };
            Some(product(
                self.gradient_operand(g, true),
                factor,
                out,
                grad_input,
            ))
        });
        [for_input, for_weight]
    }

    fn run_quantized<'r>(&'r self, runner: &mut Runner<'r>, mut kept: Kept<'r>) -> Result<()> {
        let open = |bytes| Rest::open(Self::OP, &self.recipe, self.grad_output, bytes);
        match &self.stage {
            Stage::Whole => match self.products(&kept) {
                [Some(for_input), Some(for_weight)] => run_both(runner, for_input, for_weight),
                [Some(only), None] | [None, Some(only)] => only.run(runner, None),
                [None, None] => Ok(()),
            },
            Stage::Suspend(bytes) => {
                let rest = open(bytes.view())?;
                rest.map_or(Ok(()), |rest| self.run_until(runner, &kept, rest))
            }
            Stage::Resume(bytes) => {
                let Some(rest) = open(*bytes)? else {
                    return Ok(());
                };
                kept.weight_amax = rest.weight_amax;
                let [for_input, _] = self.products(&kept);
                for_input.map_or(Ok(()), |product| product.finish(runner, rest.gradient))
            }
        }
    }

    /// Runs the weight's product, and fills `rest`.
    fn run_until<'r>(
        &'r self,
        runner: &mut Runner<'r>,
        kept: &Kept<'r>,
        rest: Rest<'r>,
    ) -> Result<()> {
        match (kept.weight_amax, rest.weight_amax) {
            (Some(known), Some(out)) => runner.convert(known, out)?,
            (None, Some(out)) => runner.tensor_amax(self.weight, out)?,
            (_, None) => {}
        }
        let [cast, _] = self.recipe.grad_input.expect("there is a `rest` for it");
        let waiting = (self.gradient_operand(cast, false), rest.gradient);
        match self.products(kept) {
            [_, Some(for_weight)] => for_weight.run(runner, Some(waiting)),
            [_, None] => runner.quantize(waiting, None, self.delayed.amax(Role::GradOutput)),
        }
    }

    fn run_unquantized<'r>(&'r self, runner: &mut Runner<'r>, kept: &Kept<'r>) -> Result<()> {
        let [grad_input, grad_weight] = self.outputs();
        let x = match kept.input {
            Some(KeptInput::Unquantized(copy)) => Some(copy),
            _ => self.x,
        };
        let (recipe, weight) = (&self.recipe, Some(self.weight));
        for (casts, factor, transposes_g, out) in [
            (recipe.grad_input, weight, false, grad_input),
            (recipe.grad_weight, x, true, grad_weight),
        ] {
            if let (None, Some(b), Some((out, add_to_output))) = (casts, factor, out) {
                let product = UnquantizedMm {
                    op: Self::OP,
                    a: self.grad_output,
                    b,
                    transposed: [transposes_g, false],
                    bias: None,
                    add_to_output,
                };
                runner.multiply_unquantized(product, self.grad_output.dtype(), out)?;
            }
        }
        Ok(())
    }
}

// SAFETY: it writes the gradients' buffers, `rest` and an amax of `delayed`, all borrowed mutably.
unsafe impl Pass for Backward<'_> {
    const OP: &'static str = "linear backward";

    fn device(&self) -> &Device {
        self.grad_output.device()
    }

    fn steps<'r>(&'r self, runner: &mut Runner<'r>) -> Result<()> {
        let layout = Layout {
            op: Self::OP,
            recipe: &self.recipe,
            input: [self.grad_output.rows(), self.weight.cols()],
            output_dtype: self.grad_output.dtype(),
        };
        let kept = layout.open(self.saved)?;
        if let [_, _, Some(grad_bias)] = self.buffers() {
            runner.column_sums(self.grad_output, self.gradients.accumulate, grad_bias)?;
        }
        runner.scope(|runner| self.run_quantized(runner, kept))?;
        self.run_unquantized(runner, &kept)
    }
}
