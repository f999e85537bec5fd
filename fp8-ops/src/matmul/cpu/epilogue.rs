//! From a tile's sums to its output.

use std::ops::Range;

use fp8_core::Overflow;
use multiversion::multiversion;

use super::Tile;
use super::product::Panel;
use crate::quantize::{load, store};
use crate::{MatmulCall, MatmulOperand};

/// Writes the tile. Returns the bits of its largest magnitude, in whose order NaN is greatest.
pub(super) fn finish(call: &MatmulCall, sums: &mut Panel, tile: &mut Tile) -> u32 {
    let (options, width) = (call.options, tile.cols.len());
    let remaining_scales =
        |operand: &MatmulOperand, rows: &Range<usize>| match operand.block_depth() {
            Some(_) => vec![1.0; rows.len()],
            None => operand.scales_of(tile.index, rows, 0),
        };
    let a_scales = remaining_scales(&call.a, &tile.rows);
    let b_scales = remaining_scales(&call.b, &tile.cols);
    let multiplier = (options.result_multiplier).map(|one| one.host_slice::<f32>()[0]);
    let (mut bias, mut earlier) = (vec![0.0; width], vec![0.0; width]);
    if let Some(vectors) = &options.bias {
        let row = if vectors.rows() == 1 { 0 } else { tile.index };
        load(vectors, row, tile.cols.start, &mut bias);
    }

    let mut largest = 0;
    for (row, (sums, a_scale)) in sums.rows_mut().zip(a_scales).enumerate() {
        let results = &mut sums[..width];
        scale_and_shift(results, a_scale, &b_scales, &bias);
        if options.settings.add_to_output {
            load(&tile.out.view(), row, 0, &mut earlier);
            for (result, earlier) in results.iter_mut().zip(&earlier) {
                *result += earlier;
            }
        }
        largest = (results.iter())
            .map(|result| result.abs().to_bits())
            .fold(largest, u32::max);
        if let Some(multiplier) = multiplier {
            results.iter_mut().for_each(|result| *result *= multiplier);
        }
        store(results, Overflow::default(), &mut tile.out, row, 0);
    }
    largest
}

/// Built for each kind of CPU, since a fused multiply-add is otherwise a call into libm.
#[multiversion(targets = "simd")]
fn scale_and_shift(sums: &mut [f32], a_scale: f32, b_scales: &[f32], bias: &[f32]) {
    for ((sum, b_scale), bias) in sums.iter_mut().zip(b_scales).zip(bias) {
        *sum = sum.mul_add(a_scale * b_scale, *bias);
    }
}
