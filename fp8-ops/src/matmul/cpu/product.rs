//! The accumulators of one tile.

use std::ops::Range;

use multiversion::multiversion;

use super::tile::Tile;
use crate::matmul::{Call, Operand};
use crate::quantize::{chunks, load};
use crate::sgemm;

/// The values of K in one panel. The `gemm` crate splits only deeper products, by their shape.
const PANEL_DEPTH: usize = 512;

/// The `gemm` crate adds in another order for a vector, or for at most 16×16 results.
const INVARIANT_SIDE: usize = 17;

/// Σ a·b for each element of the tile. Block scales are part of it, and other scales are not.
pub(super) fn of(call: &Call, tile: &Tile) -> Panel {
    let min_side = match call.problem.settings.batch_invariant {
        true => INVARIANT_SIDE,
        false => 0,
    };
    let [rows, cols] = [&tile.rows, &tile.cols].map(|side| side.len().max(min_side));
    let [a_values, b_values] = [call.a, call.b].map(|side| side.storage.matrix(tile.index));
    let (k, block_depth) = (tile.depth.len(), call.b.block_depth());
    let step = block_depth.unwrap_or(PANEL_DEPTH);
    let [mut a, mut b] = [rows, cols].map(|side| Panel::zeros(side, k.min(step)));
    let mut accumulators = Panel::zeros(rows, cols);
    let mut unscaled = block_depth.map(|_| Panel::zeros(rows, cols));
    for depth in chunks(tile.depth.clone(), step) {
        let block = depth.start / step;
        a.fill(&tile.rows, depth.len(), |row, values| {
            load(&a_values, row, depth.start, values)
        });
        b.fill(&tile.cols, depth.len(), |row, values| match call.packed {
            Some(weight) => weight.decode(row, depth.clone(), values),
            None => load(&b_values, row, depth.start, values),
        });
        let Some(unscaled) = &mut unscaled else {
            accumulators.add_product(&a, &b, depth.len());
            continue;
        };
        unscaled.add_product(&a, &b, depth.len());
        let a_scales = call.a.scales_of(tile.index, &tile.rows, block);
        let b_scales = call.b.scales_of(tile.index, &tile.cols, block);
        for ((accumulators, unscaled), a_scale) in accumulators
            .rows_mut()
            .zip(unscaled.rows_mut())
            .zip(a_scales)
        {
            promote(accumulators, unscaled, a_scale, &b_scales);
        }
    }
    accumulators
}

/// Scales the partial products of one block of K and adds them to `accumulators`, leaving zeros.
#[multiversion(targets = "simd")]
fn promote(accumulators: &mut [f32], unscaled: &mut [f32], a_scale: f32, b_scales: &[f32]) {
    for ((accumulator, unscaled), b_scale) in accumulators.iter_mut().zip(unscaled).zip(b_scales) {
        *accumulator = std::mem::take(unscaled).mul_add(a_scale * b_scale, *accumulator);
    }
}

/// A row-major f32 matrix.
pub(super) struct Panel {
    values: Vec<f32>,
    rows: usize,
    cols: usize,
}

impl Panel {
    fn zeros(rows: usize, cols: usize) -> Self {
        Self {
            values: vec![0.0; rows * cols],
            rows,
            cols,
        }
    }

    pub fn rows_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.chunks_exact_mut(self.cols)
    }

    /// Has `read(row, values)` write the first `depth` values of each of `rows`.
    fn fill(&mut self, rows: &Range<usize>, depth: usize, read: impl Fn(usize, &mut [f32])) {
        for (row, values) in rows.clone().zip(self.rows_mut()) {
            read(row, &mut values[..depth]);
        }
    }

    /// `self += a · bᵀ`, over the first `depth` columns of both.
    fn add_product(&mut self, a: &Self, b: &Self, depth: usize) {
        let (a, b) = ((&*a.values, [a.cols, 1]), (&*b.values, [1, b.cols]));
        sgemm::add_product(&mut self.values, [self.rows, self.cols, depth], a, b);
    }
}

impl Operand<'_> {
    /// The scale of each of `rows` in matrix `index`, for one of its blocks along K.
    pub(super) fn scales_of(&self, index: usize, rows: &Range<usize>, block: usize) -> Vec<f32> {
        let Some(scales) = self.scales.map(|scales| scales.matrix(index)) else {
            return vec![1.0; rows.len()];
        };
        let height = self.granularity.block_extent()[0].unwrap_or(usize::MAX);
        rows.clone()
            .map(|row| scales.host_row(row / height)[block])
            .collect()
    }

    /// How many values of K share a scale, unless all do.
    pub(super) fn block_depth(&self) -> Option<usize> {
        self.granularity.block_extent()[1]
    }
}
