//! From a tile's accumulators to its output.

use std::ops::Range;

use fp8_core::Overflow;
use multiversion::multiversion;

use super::product::Panel;
use super::tile::Tile;
use crate::matmul::{Call, Operand};
use crate::quantize::{load, store};

/// Writes the tile. Returns the bits of its amax, which as integers order NaN above every number.
pub(super) fn finish(call: &Call, accumulators: &mut Panel, tile: &mut Tile) -> u32 {
    let width = tile.cols.len();
    let remaining_scales = |operand: &Operand, rows: &Range<usize>| match operand.block_depth() {
        Some(_) => vec![1.0; rows.len()],
        None => operand.scales_of(tile.index, rows, 0),
    };
    let a_scales = remaining_scales(call.a, &tile.rows);
    let b_scales = remaining_scales(call.b, &tile.cols);
    let multiplier = call.multiplier.map(|one| one.host_slice::<f32>()[0]);
    let (mut bias, mut earlier) = (vec![0.0; width], vec![0.0; width]);
    if let Some(vectors) = call.bias {
        let row = if vectors.rows() == 1 { 0 } else { tile.index };
        load(vectors, row, tile.cols.start, &mut bias);
    }

    let mut largest = 0;
    for (row, (accumulators, a_scale)) in accumulators.rows_mut().zip(a_scales).enumerate() {
        let results = &mut accumulators[..width];
        scale_and_add_bias(results, a_scale, &b_scales, &bias);
        if call.problem.settings.add_to_output {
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
fn scale_and_add_bias(accumulators: &mut [f32], a_scale: f32, b_scales: &[f32], bias: &[f32]) {
    for ((accumulator, b_scale), bias) in accumulators.iter_mut().zip(b_scales).zip(bias) {
        *accumulator = accumulator.mul_add(a_scale * b_scale, *bias);
    }
}
