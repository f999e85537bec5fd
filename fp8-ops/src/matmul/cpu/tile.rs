//! Divides the output of a GEMM among the CPU's threads.

use std::ops::Range;

use fp8_core::{BatchMut, Result, TensorMut};

use crate::matmul::Call;
use crate::offsets::padded_range;
use crate::quantize::chunks;

// A tile is large enough that decoding is a small part of its work. Its size does not depend on
// the number of threads, so neither do the bits of the result.
const TILE_ROWS: usize = 512;
const TILE_COLS: usize = 256;

const IN_BOUNDS: &str = "a tile lies within the output";

/// One task's part of the output, and where it lies in the whole.
pub(super) struct Tile<'a> {
    pub out: TensorMut<'a>,
    /// Which product of a batch.
    pub index: usize,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    /// The values of K that it sums over.
    pub depth: Range<usize>,
}

pub(super) fn split<'a>(call: &Call, out: BatchMut<'a>) -> Result<Vec<Tile<'a>>> {
    let ([m, n, k], mut tiles) = (call.sizes(), Vec::new());
    let ranges = call.groups.map(|groups| groups.ranges(call)).transpose()?;
    if m == 0 || n == 0 {
        return Ok(tiles);
    }
    let mut matrices = out.into_matrices();
    let ranges = match ranges {
        Some(ranges) if !call.problem.batching.is_along_k() => ranges,
        along_k => {
            for (index, out) in matrices.enumerate() {
                let depth = along_k
                    .as_ref()
                    .map_or(0..k, |ranges| padded_range(index, &ranges[index]));
                split_into_tiles(out, index, [0..m, depth], &mut tiles);
            }
            return Ok(tiles);
        }
    };
    // In the contiguous layout the groups follow one another in one matrix. In the masked layout
    // each has its own.
    let mut rest = None;
    for (index, rows) in ranges.into_iter().enumerate() {
        let out = matrices.next().or(rest).expect(IN_BOUNDS);
        rest = Some(split_into_tiles(out, index, [rows, 0..k], &mut tiles));
    }
    Ok(tiles)
}

/// Makes tiles of the first rows of `out`, which are `rows` of their product. Returns the others.
fn split_into_tiles<'a>(
    mut out: TensorMut<'a>,
    index: usize,
    [rows, depth]: [Range<usize>; 2],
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
                depth: depth.clone(),
            });
        }
    }
    out
}
