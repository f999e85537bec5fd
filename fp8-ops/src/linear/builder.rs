//! Custom recipes, and the rules that they obey.

use fp8_core::plumbing::ensure;
use fp8_core::{Format, Granularity, Result};

use super::cast::check_pair;
use super::{Cast, Recipe};

const OP: &str = "RecipeBuilder::build";

/// A cast, and the name of the method that set it.
type Named = (&'static str, Cast);

/// Chooses a [`Cast`] for each operand of each product. [`Recipe::builder`] makes one.
///
/// Each tensor meets two products, and has one cast for both unless the second is set apart.
///
/// ```
/// use fp8_ops::linear::{Cast, Recipe};
/// use fp8_ops::{Format, Granularity};
///
/// let recipe = Recipe::builder()
///     .input(Cast::delayed(Format::E4M3, 16))
///     .weight(Cast::dynamic(Format::E4M3, Granularity::PerRow))
///     .build()?;
/// assert_eq!(recipe.to_string(), "i:del_ten_e4m3,w:dyn_axs_e4m3,go:dyn_ten_e5m2");
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RecipeBuilder {
    input: Uses,
    weight: Uses,
    grad_output: Uses,
    quantize_grad_weight: bool,
}

/// The casts of one tensor, in its two products.
#[derive(Clone, Copy, Debug)]
struct Uses {
    first: Named,
    second: Option<Named>,
}

impl Uses {
    fn per_tensor(name: &'static str, format: Format) -> Self {
        Self {
            first: (name, Cast::dynamic(format, Granularity::PerTensor)),
            second: None,
        }
    }

    fn second(&self) -> Named {
        self.second.unwrap_or(self.first)
    }

    fn check(&self) -> Result<()> {
        let ((first_name, first), (second_name, second)) = (self.first, self.second());
        first.check(OP, first_name)?;
        second.check(OP, second_name)?;
        ensure!(
            !second.is_delayed() || second == first,
            OP => "a tensor has one history, so `{second_name}` can be delayed only exactly as \
             `{first_name}` is, but they are {second:?} and {first:?}"
        );
        Ok(())
    }
}

impl RecipeBuilder {
    pub(super) fn new() -> Self {
        Self {
            input: Uses::per_tensor("input", Format::E4M3),
            weight: Uses::per_tensor("weight", Format::E4M3),
            grad_output: Uses::per_tensor("grad_output", Format::E5M2),
            quantize_grad_weight: true,
        }
    }

    /// The cast of X.
    pub fn input(mut self, cast: Cast) -> Self {
        self.input.first.1 = cast;
        self
    }

    /// The cast of W.
    pub fn weight(mut self, cast: Cast) -> Self {
        self.weight.first.1 = cast;
        self
    }

    /// The cast of G, the output's gradient.
    pub fn grad_output(mut self, cast: Cast) -> Self {
        self.grad_output.first.1 = cast;
        self
    }

    /// Another cast for X in the weight's gradient.
    pub fn input_for_grad_weight(mut self, cast: Cast) -> Self {
        self.input.second = Some(("input_for_grad_weight", cast));
        self
    }

    /// Another cast for W in the input's gradient.
    pub fn weight_for_grad_input(mut self, cast: Cast) -> Self {
        self.weight.second = Some(("weight_for_grad_input", cast));
        self
    }

    /// Another cast for G in the weight's gradient.
    pub fn grad_output_for_grad_weight(mut self, cast: Cast) -> Self {
        self.grad_output.second = Some(("grad_output_for_grad_weight", cast));
        self
    }

    /// Whether the weight's gradient is an FP8 product, as it is by default.
    pub fn quantize_grad_weight(mut self, quantize: bool) -> Self {
        self.quantize_grad_weight = quantize;
        self
    }

    /// Checks the choices.
    ///
    /// # Errors
    ///
    /// - A format is FNUZ, a rule is out of range, or a history is empty.
    /// - Scales lie across the contracted axis, or no GEMM takes those of a product together.
    /// - A tensor's second cast is delayed, and differs from its first.
    pub fn build(self) -> Result<Recipe> {
        for uses in [self.input, self.weight, self.grad_output] {
            uses.check()?;
        }
        for operands in self.products().into_iter().flatten() {
            let [a, b] = operands.map(|(name, cast)| (name, cast.granularity));
            check_pair(OP, a, b)?;
        }
        Ok(self.assemble())
    }

    /// The recipe, unchecked.
    pub(super) fn assemble(self) -> Recipe {
        let [output, grad_input, grad_weight] =
            (self.products()).map(|operands| Some(operands?.map(|(_, cast)| cast)));
        Recipe {
            output,
            grad_input,
            grad_weight,
            ..Recipe::unquantized()
        }
    }

    fn products(&self) -> [Option<[Named; 2]>; 3] {
        let (x, w, g) = (self.input, self.weight, self.grad_output);
        [
            Some([x.first, w.first]),
            Some([g.first, w.second()]),
            self.quantize_grad_weight.then(|| [g.second(), x.second()]),
        ]
    }
}
