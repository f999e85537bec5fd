//! Divides the output of a GEMM among the CPU's threads.

use std::ops::Range;

use fp8_core::{BatchMut, Result, TensorMut};

use crate::matmul::Call;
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
}

pub(super) fn split<'a>(call: &Call, out: BatchMut<'a>) -> Result<Vec<Tile<'a>>> {
    let ([m, n, _], mut tiles) = (call.sizes(), Vec::new());
    let ranges = call.groups.map(|groups| groups.ranges(m)).transpose()?;
    if m == 0 || n == 0 {
        return Ok(tiles);
    }
    let mut matrices = out.into_matrices();
    let Some(ranges) = ranges else {
        for (index, out) in matrices.enumerate() {
            split_into_tiles(out, index, 0..m, &mut tiles);
        }
        return Ok(tiles);
    };
    // In the contiguous layout the groups follow one another in one matrix. In the masked layout
    // each has its own.
    let mut rest = None;
    for (index, rows) in ranges.into_iter().enumerate() {
        let out = matrices.next().or(rest).expect(IN_BOUNDS);
        rest = Some(split_into_tiles(out, index, rows, &mut tiles));
    }
    Ok(tiles)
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
