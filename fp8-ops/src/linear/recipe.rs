//! How the three products of a training step are computed.

use std::fmt;

use fp8_core::{DType, Format, Granularity};

use super::Cast;
use crate::{Accumulation, Backend, MatmulOptions, ScaleRule};

/// The casts of a product's two operands, or `None` if it is not quantized.
pub(crate) type Casts = Option<[Cast; 2]>;

/// How a layer computes its output `X·Wᵀ` and, from the output's gradient `G`, the input's
/// gradient `G·W` and the weight's gradient `Gᵀ·X`.
///
/// ```
/// use fp8_ops::linear::Recipe;
///
/// let recipe: Recipe = "tensorwise".parse()?;
/// assert_eq!(recipe.to_string(), "i:dyn_ten_e4m3,w:dyn_ten_e4m3,go:dyn_ten_e5m2");
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Recipe {
    /// X and W.
    pub(crate) output: Casts,
    /// G and Wᵀ.
    pub(crate) grad_input: Casts,
    /// Gᵀ and Xᵀ.
    pub(crate) grad_weight: Casts,
    pub(crate) forward_accumulation: Accumulation,
    pub(crate) backend: Backend,
}

impl Recipe {
    /// No FP8: every product is in the output's dtype. On a GPU that needs cuBLASLt.
    pub fn unquantized() -> Self {
        Self {
            output: None,
            grad_input: None,
            grad_weight: None,
            forward_accumulation: Accumulation::default(),
            backend: Backend::default(),
        }
    }

    /// How the output's product accumulates. The gradients are always precise.
    pub fn forward_accumulation(self, forward_accumulation: Accumulation) -> Self {
        Self {
            forward_accumulation,
            ..self
        }
    }

    /// What computes the FP8 products. [`Backend::Reference`] emulates them in f32.
    #[doc(alias = "emulate")]
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// The casts of each product, for Python, which runs collectives between a layer's steps.
    #[doc(hidden)]
    pub fn casts(&self) -> [Option<[(Format, Granularity, ScaleRule); 2]>; 3] {
        let parts = |cast: Cast| (cast.format, cast.granularity, cast.rule);
        [self.output, self.grad_input, self.grad_weight].map(|casts| Some(casts?.map(parts)))
    }

    /// The first cast that each of X, W and G meets.
    pub(crate) fn leading_casts(&self) -> Option<[Cast; 3]> {
        let ([input, weight], [grad_output, _]) = self.output.zip(self.grad_input)?;
        Some([input, weight, grad_output])
    }

    /// This recipe with dynamic scaling in place of delayed.
    pub(crate) fn without_delay(mut self) -> Self {
        let products = [
            &mut self.output,
            &mut self.grad_input,
            &mut self.grad_weight,
        ];
        for cast in products.into_iter().flatten().flatten() {
            cast.history_len = None;
        }
        self
    }

    /// The options that all the FP8 products share.
    pub(crate) fn matmul_options<'a>(&self, out_dtype: DType) -> MatmulOptions<'a> {
        MatmulOptions::new(out_dtype)
            .backend(self.backend)
            .pad_k(true)
    }

    /// A setting in which the two differ, with its values, in the words of an error.
    pub(crate) fn difference(&self, other: &Self) -> Option<String> {
        fn compare<T: PartialEq + fmt::Debug>(setting: &str, own: T, other: T) -> Option<String> {
            (own != other).then(|| format!("{setting} changed from {own:?} to {other:?}"))
        }
        let accumulations = (self.forward_accumulation, other.forward_accumulation);
        compare("`backend`", self.backend, other.backend)
            .or_else(|| compare("`forward_accumulation`", accumulations.0, accumulations.1))
            .or_else(|| compare("the casts", self.to_string(), other.to_string()))
            .or_else(|| compare("the casts' rules or histories", self, other))
    }
}

/// The casts of the input, the weight and the output's gradient, as `i`, `w` and `go`. Those that
/// differ in the weight's gradient (`_gw`) or the input's (`_gi`) follow. `dis` is no cast.
impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some([input, weight, grad_output]) = self.leading_casts() else {
            return f.write_str("i:dis,w:dis,go:dis");
        };
        write!(f, "i:{input},w:{weight},go:{grad_output}")?;
        for (name, leading, later) in [
            ("i_gw", input, self.grad_weight.map(|[_, x]| x)),
            ("w_gi", weight, self.grad_input.map(|[_, w]| w)),
            ("go_gw", grad_output, self.grad_weight.map(|[g, _]| g)),
        ] {
            match later {
                Some(cast) if cast == leading => {}
                Some(cast) => write!(f, ",{name}:{cast}")?,
                None => write!(f, ",{name}:dis")?,
            }
        }
        Ok(())
    }
}
