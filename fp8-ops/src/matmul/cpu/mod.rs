//! The GEMMs on the CPU: each thread decodes panels to f32, multiplies them, and finishes a tile.

mod epilogue;
mod product;

use std::ops::Range;

use fp8_core::{BatchMut, TensorMut};
use rayon::prelude::*;

use super::{MatmulCall, MatmulOperand};

// A tile is large enough that decoding is a small part of its work. Its size does not depend on
// the number of threads, so neither do the bits of the result.
const TILE_ROWS: usize = 512;
const TILE_COLS: usize = 256;

const IN_BOUNDS: &str = "a tile lies within the output";

/// One task's part of the output, and where it lies in the whole.
struct Tile<'a> {
    out: TensorMut<'a>,
    /// Which product of a batch.
    index: usize,
    rows: Range<usize>,
    cols: Range<usize>,
}

impl MatmulCall<'_> {
    /// Runs a checked call on the CPU.
    pub(super) fn emulate(&self, out: BatchMut, amax: Option<TensorMut>) {
        let largest = (self.tiles(out).into_par_iter())
            .map(|mut tile| epilogue::finish(self, &mut product::of(self, &tile), &mut tile))
            .max();
        if let Some(mut amax) = amax {
            amax.host_slice_mut()[0] = f32::from_bits(largest.unwrap_or(0));
        }
    }

    fn tiles<'a>(&self, out: BatchMut<'a>) -> Vec<Tile<'a>> {
        let mut tiles = Vec::new();
        if out.view().first().is_empty() {
            return tiles;
        }
        let m = self.a.rows();
        let mut matrices = out.into_matrices();
        let Some(groups) = self.groups() else {
            for (index, out) in matrices.enumerate() {
                split_into_tiles(out, index, 0..m, &mut tiles);
            }
            return tiles;
        };
        // Packed groups follow one another in the only matrix, and slots have one each.
        let mut rest = None;
        for (index, rows) in groups.ranges(groups.values.host_slice(), m).enumerate() {
            let out = matrices.next().or(rest).expect(IN_BOUNDS);
            rest = Some(split_into_tiles(out, index, rows, &mut tiles));
        }
        tiles
    }
}

/// Makes tiles of the first rows of `out`, which are `rows` of their product. Returns the others.
fn split_into_tiles<'a>(
    mut out: TensorMut<'a>,
    index: usize,
    rows: Range<usize>,
    tiles: &mut Vec<Tile<'a>>,
) -> TensorMut<'a> {
    for rows in chunks(rows, TILE_ROWS) {
        let mut right;
        (right, out) = out.split_at_row(rows.len()).expect(IN_BOUNDS);
        for cols in chunks(0..out.cols(), TILE_COLS) {
            let part;
            (part, right) = right.split_at_col(cols.len()).expect(IN_BOUNDS);
            tiles.push(Tile {
                out: part,
                index,
                rows: rows.clone(),
                cols,
            });
        }
    }
    out
}

fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range
        .step_by(size)
        .map(move |start| start..end.min(start + size))
}

impl MatmulOperand<'_> {
    /// The scale of each of `rows` in matrix `index`, for one of its blocks along K.
    fn scales_of(&self, index: usize, rows: &Range<usize>, block: usize) -> Vec<f32> {
        let Some(scales) = self.scales.map(|scales| scales.matrix(index)) else {
            return vec![1.0; rows.len()];
        };
        let height = self.granularity.block_extent()[0].unwrap_or(usize::MAX);
        rows.clone()
            .map(|row| scales.host_row(row / height)[block])
            .collect()
    }

    /// How many values of K share a scale, unless all do.
    fn block_depth(&self) -> Option<usize> {
        self.granularity.block_extent()[1]
    }
}
