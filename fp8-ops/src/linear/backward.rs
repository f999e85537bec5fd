//! The backward pass, over the caller's memory.
//!
//! One pass over G quantizes it for both products, so three operands are alive during the first.
//! But the second's output is still free then, and holds what it can of the first's operands.

use fp8_core::plumbing::ensure;
use fp8_core::{Device, Result, ScaledTensorRef, Stream, TensorMut, TensorRef, Workspace};

use super::arena::Arena;
use super::checks::{check_matrix, check_unquantized, weight_sizes};
use super::delayed::Role;
use super::pass::Pass;
use super::runner::{Operand, Runner, Target};
use super::saved::{Kept, KeptInput, Layout};
use super::{Cast, DelayedScales, GradientsMut, Keep, Recipe};
use crate::vendor::{Transpose, WideMm};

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
    /// Borrowed mutably, since the pass records an amax in it.
    delayed: &'a DelayedScales,
}

/// The buffer of a gradient, and whether to add to it.
type Output<'a> = (TensorRef<'a>, bool);

/// An FP8 product of G, or its transpose, with another tensor.
#[derive(Clone, Copy)]
struct Product<'a> {
    gradient: Operand<'a>,
    factor: Factor<'a>,
    out: Output<'a>,
    /// The buffer of the other product, for use before that runs.
    loan: Arena<'a>,
}

#[derive(Clone, Copy)]
enum Factor<'a> {
    Fresh(Operand<'a>),
    Saved(ScaledTensorRef<'a>),
}

impl Product<'_> {
    /// The bytes of codes that are made for each operand.
    fn code_bytes(&self) -> [usize; 2] {
        match self.factor {
            Factor::Fresh(factor) => [self.gradient.code_bytes(), factor.code_bytes()],
            Factor::Saved(_) => [self.gradient.code_bytes(), 0],
        }
    }

    /// The most bytes of codes that the workspace holds, if `self` runs before `second`.
    fn footprint_before(&self, second: &Self) -> usize {
        let ([gradient, factor], room) = (self.code_bytes(), self.loan.left());
        let both = gradient.saturating_add(factor);
        let fitting = [both, gradient, factor].into_iter().filter(|&n| n <= room);
        let [waiting, last] = second.code_bytes();
        waiting.saturating_add(last.max(both - fitting.max().unwrap_or(0)))
    }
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

    /// The bytes of workspace that this pass needs.
    ///
    /// It is less if the gradients' buffers are packed, aligned to 16 bytes and not added to, since
    /// they then serve as scratch memory before they are written.
    ///
    /// # Errors
    ///
    /// If a shape or a dtype does not fit, the input is needed and missing, or `saved` or `delayed`
    /// does not fit the recipe.
    pub fn workspace_size(&self) -> Result<usize> {
        self.check()?;
        self.rehearse()
    }

    /// Queues the pass on `stream`.
    ///
    /// # Errors
    ///
    /// As for [`workspace_size`](Self::workspace_size). Also if a tensor is not on the stream's
    /// device, an output overlaps another argument, or the workspace is too small.
    pub fn run(self, stream: &Stream, workspace: &mut Workspace) -> Result<()> {
        self.check()?;
        let inputs = [
            ("grad_output", Some(&self.grad_output)),
            ("weight", Some(&self.weight)),
            ("x", self.x.as_ref()),
            ("saved", self.saved.as_ref().map(|(_, bytes)| bytes)),
        ];
        let [input, weight, bias] = self.buffers();
        let outputs = [
            ("grad_input", input.as_ref()),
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
        check_unquantized(op, "weight", &self.weight)?;
        check_matrix(op, "x", self.x.as_ref(), [m, k])?;
        check_matrix(op, "grad_output", Some(g), [m, n])?;
        check_matrix(op, "grad_input", grad_input.as_ref(), [m, k])?;
        check_matrix(op, "grad_weight", grad_weight.as_ref(), [n, k])?;
        check_matrix(op, "grad_bias", grad_bias.as_ref(), [1, n])?;
        ensure!(
            grad_weight.is_none()
                || self.x.is_some()
                || matches!(self.saved, Some((Keep::Input, _))),
            "{op}: `grad_weight` needs the input, but it is neither given nor saved"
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
        let loan = |other: Option<Output<'r>>| match other {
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
        let for_input = (self.recipe.grad_input.zip(grad_input)).map(|([g, w], out)| Product {
            gradient: self.gradient_operand(g, false),
            factor: fresh(Role::Weight, self.weight, w, kept.weight_amax),
            out,
            loan: loan(grad_weight),
        });
        let for_weight = (self.recipe.grad_weight.zip(grad_weight)).and_then(|([g, x], out)| {
            Some(Product {
                gradient: self.gradient_operand(g, true),
                factor: match kept.input {
                    Some(KeptInput::Transposed(saved)) => Factor::Saved(saved),
                    _ => fresh(Role::Input, self.x?, x, kept.input_amax),
                },
                out,
                loan: loan(grad_input),
            })
        });
        [for_input, for_weight]
    }

    /// Runs the first product. Its pass over G also fills `waiting`, for the second.
    fn run_first<'r>(
        &'r self,
        runner: &mut Runner<'r>,
        mut product: Product<'r>,
        waiting: Option<Target<'r>>,
    ) -> Result<()> {
        let ([gradient_bytes, factor_bytes], loan) = (product.code_bytes(), &mut product.loan);
        // If the loan holds either operand but not both, the larger takes it.
        let yields = gradient_bytes < factor_bytes
            && (factor_bytes..gradient_bytes.saturating_add(factor_bytes)).contains(&loan.left());
        let gradient = runner.place(product.gradient, (!yields).then_some(&mut *loan))?;
        runner.quantize(gradient, waiting, self.delayed.amax(Role::GradOutput))?;
        self.finish(runner, gradient.1, product)
    }

    fn finish<'r>(
        &'r self,
        runner: &mut Runner<'r>,
        gradient: ScaledTensorRef<'r>,
        mut product: Product<'r>,
    ) -> Result<()> {
        let factor = match product.factor {
            Factor::Saved(saved) => saved,
            Factor::Fresh(operand) => runner.prepare(operand, Some(&mut product.loan))?,
        };
        let (out, add) = product.out;
        let options = self.recipe.matmul_options(out.dtype()).add_to_output(add);
        runner.multiply(gradient, &factor, &options, out)
    }

    fn run_quantized<'r>(&'r self, runner: &mut Runner<'r>, kept: &Kept<'r>) -> Result<()> {
        let (first, second) = match self.products(kept) {
            [None, None] => return Ok(()),
            [Some(only), None] | [None, Some(only)] => return self.run_first(runner, only, None),
            [Some(a), Some(b)] if a.footprint_before(&b) <= b.footprint_before(&a) => (a, b),
            [Some(a), Some(b)] => (b, a),
        };
        let waiting = runner.place(second.gradient, None)?;
        runner.scope(|runner| self.run_first(runner, first, Some(waiting)))?;
        let loan = Arena::empty(self.device());
        self.finish(runner, waiting.1, Product { loan, ..second })
    }

    fn run_unquantized<'r>(&'r self, runner: &mut Runner<'r>, kept: &Kept<'r>) -> Result<()> {
        let [grad_input, grad_weight] = self.outputs();
        let x = match kept.input {
            Some(KeptInput::Unquantized(copy)) => Some(copy),
            _ => self.x,
        };
        let (recipe, weight) = (&self.recipe, Some(self.weight));
        for (casts, factor, transpose, out) in [
            (recipe.grad_input, weight, Transpose::Neither, grad_input),
            (recipe.grad_weight, x, Transpose::A, grad_weight),
        ] {
            if let (None, Some(b), Some((out, add_to_output))) = (casts, factor, out) {
                let product = WideMm {
                    op: Self::OP,
                    a: self.grad_output,
                    b,
                    transpose,
                    bias: None,
                    add_to_output,
                };
                runner.multiply_wide(product, self.grad_output.dtype(), out)?;
            }
        }
        Ok(())
    }
}

// SAFETY: it writes the gradients' buffers and an amax of `delayed`, all borrowed mutably.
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
        runner.scope(|runner| self.run_quantized(runner, &kept))?;
        self.run_unquantized(runner, &kept)
    }
}
