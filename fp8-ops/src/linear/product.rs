//! The FP8 products of the backward pass, and how they keep its workspace small.
//!
//! One pass over G quantizes it for both products, so three FP8 operands exist while the first
//! product runs. But the output buffer of the second is still unused then, so it serves as spare
//! memory for the first's operands. A large transposed operand that does not fit there is quantized
//! and multiplied one half at a time.

use std::ops::Range;

use fp8_core::{Result, ScaledTensorRef, TensorRef};

use super::arena::Arena;
use super::runner::{Operand, Runner, Target};
use crate::{MatmulOptions, Scaling};

/// The fewest output elements in half a product. It must still fill a GPU for a few waves, or the
/// planner would split K, which changes the bits.
const LEAST_HALF_OUTPUT: usize = 1 << 22;
/// The halves are cut at a multiple of this, which splits no tile and no block of scales.
const TILE: usize = 256;

/// A product of G, or its transpose, with another tensor.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub gradient: Operand<'a>,
    /// Where to record the amax of G.
    pub amax_out: Option<TensorRef<'a>>,
    pub factor: Factor<'a>,
    pub options: MatmulOptions<'a>,
    pub out: TensorRef<'a>,
    /// The buffer of the other product, for use before that runs.
    pub spare: Arena<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Factor<'a> {
    Fresh(Operand<'a>),
    Saved(ScaledTensorRef<'a>),
}

/// Runs both products, in the order that needs the least memory.
pub(crate) fn run_both<'a>(
    runner: &mut Runner<'a>,
    for_input: Product<'a>,
    for_weight: Product<'a>,
) -> Result<()> {
    // If N is much larger than K, G takes most of the memory. Unless its scales need the amax of
    // the whole, reading it once for each product saves a whole copy of its codes.
    if for_weight.gradient_halves().is_some() {
        runner.scope(|runner| for_input.run(runner, None))?;
        return for_weight.without_spare().run(runner, None);
    }
    let input_first = for_input.footprint_before(&for_weight);
    let (first, second) = match input_first <= for_weight.footprint_before(&for_input) {
        true => (for_input, for_weight),
        false => (for_weight, for_input),
    };
    let waiting = runner.place(second.gradient, None)?;
    runner.scope(|runner| first.run(runner, Some(waiting)))?;
    second.without_spare().finish(runner, waiting.1)
}

impl<'a> Product<'a> {
    /// Quantizes G, also for `waiting` if that is given, and multiplies.
    pub fn run(mut self, runner: &mut Runner<'a>, waiting: Option<Target<'a>>) -> Result<()> {
        if let (None, Some(halves)) = (waiting, self.gradient_halves()) {
            return self.run_in_halves(runner, halves);
        }
        let ([gradient_bytes, factor_bytes], room) = (self.code_bytes(), self.spare.left());
        // If the spare memory holds either operand but not both, the larger takes it.
        let factor_takes_it = gradient_bytes < factor_bytes
            && (factor_bytes..gradient_bytes.saturating_add(factor_bytes)).contains(&room);
        let gradient =
            runner.place(self.gradient, (!factor_takes_it).then_some(&mut self.spare))?;
        runner.quantize(gradient, waiting, self.amax_out)?;
        self.finish(runner, gradient.1)
    }

    /// Multiplies, given G in FP8.
    pub fn finish(mut self, runner: &mut Runner<'a>, gradient: ScaledTensorRef<'a>) -> Result<()> {
        if let Factor::Fresh(factor) = self.factor
            && let Some(halves) = self.halves(&factor)
        {
            return halves.into_iter().try_for_each(|cols| {
                let out = self.out.slice_cols(cols.clone())?;
                runner.scope(|runner| {
                    let half = runner.prepare(factor.rows(cols)?, None)?;
                    runner.multiply(gradient, half, &self.options, out)
                })
            });
        }
        let factor = self.whole_factor(runner)?;
        runner.multiply(gradient, factor, &self.options, self.out)
    }

    fn run_in_halves(mut self, runner: &mut Runner<'a>, halves: [Range<usize>; 2]) -> Result<()> {
        let factor = self.whole_factor(runner)?;
        halves.into_iter().try_for_each(|rows| {
            let out = self.out.slice_rows(rows.clone())?;
            runner.scope(|runner| {
                let half = runner.prepare(self.gradient.rows(rows)?, None)?;
                runner.multiply(half, factor, &self.options, out)
            })
        })
    }

    fn whole_factor(&mut self, runner: &mut Runner<'a>) -> Result<ScaledTensorRef<'a>> {
        match self.factor {
            Factor::Saved(saved) => Ok(saved),
            Factor::Fresh(operand) => runner.prepare(operand, Some(&mut self.spare)),
        }
    }

    fn without_spare(self) -> Self {
        let spare = Arena::empty(self.out.device());
        Self { spare, ..self }
    }

    /// The rows of each half of `operand`, if it can and should be quantized in halves.
    fn halves(&self, operand: &Operand) -> Option<[Range<usize>; 2]> {
        let rows = operand.source.cols();
        let needs_all =
            operand.cast.needs_tensor_amax() && matches!(operand.scaling, Scaling::Dynamic(_));
        let is_large = rows >= 2 * TILE && self.out.len() >= 2 * LEAST_HALF_OUTPUT;
        let middle = (rows / 2).next_multiple_of(TILE);
        (operand.transposed && !needs_all && is_large && operand.code_bytes() > self.spare.left())
            .then_some([0..middle, middle..rows])
    }

    fn gradient_halves(&self) -> Option<[Range<usize>; 2]> {
        (self.halves(&self.gradient)).filter(|_| self.amax_out.is_none())
    }

    /// The bytes of codes that are made for each operand.
    fn code_bytes(&self) -> [usize; 2] {
        match self.factor {
            Factor::Fresh(factor) => [self.gradient.code_bytes(), factor.code_bytes()],
            Factor::Saved(_) => [self.gradient.code_bytes(), 0],
        }
    }

    /// A bound on the bytes of codes that the workspace holds, if `self` runs before `second`.
    fn footprint_before(&self, second: &Self) -> usize {
        let ([gradient, factor], room) = (self.code_bytes(), self.spare.left());
        let both = gradient.saturating_add(factor);
        let fitting = [both, gradient, factor].into_iter().filter(|&n| n <= room);
        let [waiting, last] = second.code_bytes();
        waiting.saturating_add(last.max(both - fitting.max().unwrap_or(0)))
    }
}
