//! The sums of one tile.

use std::ops::Range;

use gemm_common::Parallelism;
use multiversion::multiversion;

use super::{Tile, chunks};
use crate::quantize::load;
use crate::{MatmulCall, MatmulOperand};

/// The values of K in one panel. The `gemm` crate splits only deeper products, by their shape.
const PANEL_DEPTH: usize = 512;

/// The `gemm` crate adds in another order for a vector, or for at most 16×16 results.
const INVARIANT_SIDE: usize = 17;

/// Σ a·b for each element of the tile. Block scales are part of it, and other scales are not.
pub(super) fn of(call: &MatmulCall, tile: &Tile) -> Panel {
    let min_side = match call.options.settings.batch_invariant {
        true => INVARIANT_SIDE,
        false => 0,
    };
    let [rows, cols] = [&tile.rows, &tile.cols].map(|side| side.len().max(min_side));
    let (k, block_depth) = (call.a.cols(), call.a.block_depth());
    let step = block_depth.unwrap_or(PANEL_DEPTH);
    let [mut a, mut b] = [rows, cols].map(|side| Panel::zeros(side, k.min(step)));
    let mut sums = Panel::zeros(rows, cols);
    let mut unscaled = block_depth.map(|_| Panel::zeros(rows, cols));
    for (block, depth) in chunks(0..k, step).enumerate() {
        a.fill(&call.a, tile.index, &tile.rows, &depth);
        b.fill(&call.b, tile.index, &tile.cols, &depth);
        let Some(unscaled) = &mut unscaled else {
            sums.add_product(&a, &b, depth.len());
            continue;
        };
        unscaled.add_product(&a, &b, depth.len());
        let a_scales = call.a.scales_of(tile.index, &tile.rows, block);
        let b_scales = call.b.scales_of(tile.index, &tile.cols, block);
        for ((sums, unscaled), a_scale) in sums.rows_mut().zip(unscaled.rows_mut()).zip(a_scales) {
            promote(sums, unscaled, a_scale, &b_scales);
        }
    }
    sums
}

/// Scales one block's sums and moves them into `sums`, leaving zeros.
#[multiversion(targets = "simd")]
fn promote(sums: &mut [f32], unscaled: &mut [f32], a_scale: f32, b_scales: &[f32]) {
    for ((sum, unscaled), b_scale) in sums.iter_mut().zip(unscaled).zip(b_scales) {
        *sum = std::mem::take(unscaled).mul_add(a_scale * b_scale, *sum);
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

    fn fill(
        &mut self,
        operand: &MatmulOperand,
        index: usize,
        rows: &Range<usize>,
        depth: &Range<usize>,
    ) {
        let storage = operand.storage.matrix(index);
        for (row, values) in rows.clone().zip(self.rows_mut()) {
            let (values, depth) = (&mut values[..depth.len()], depth.clone());
            match operand.sparse {
                Some(layout) => (layout.decode)(layout, storage.host_slice(), row, depth, values),
                None => load(&storage, row, depth.start, values),
            }
        }
    }

    /// `self += a · bᵀ`, over the first `depth` columns of both.
    fn add_product(&mut self, a: &Self, b: &Self, depth: usize) {
        assert!((a.rows, b.rows) == (self.rows, self.cols) && depth <= a.cols.min(b.cols));
        let gemm = gemm_f32::gemm::f32::get_gemm_fn();
        // Its kernels want a column-major result, so it computes the transpose, b · aᵀ. Each matrix
        // is a pointer, a column stride and a row stride.
        #[rustfmt::skip]
        // SAFETY: by the assertion, the sizes and strides stay within the three vectors.
        unsafe {
            gemm(
                self.cols, self.rows, depth,
                self.values.as_mut_ptr(), self.cols as isize, 1, true,
                b.values.as_ptr(), 1, b.cols as isize,
                a.values.as_ptr(), a.cols as isize, 1,
                1.0, 1.0, false, false, false, Parallelism::None,
            )
        };
    }
}
