//! Which scale each value of a matrix falls under.

use std::ops::Range;

use fp8_core::Granularity;

use super::runs::{HighPrecision, combine, larger_magnitude, largest_magnitude};

/// How many blocks lie along each axis of a matrix.
pub(in crate::quantize) fn count_blocks(granularity: Granularity, sizes: [usize; 2]) -> [usize; 2] {
    let extents = granularity.block_extent();
    [0, 1].map(|axis| extents[axis].map_or(1, |extent| sizes[axis].div_ceil(extent)))
}

/// The blocks of some rows and columns of a matrix, which begin at a block's corner.
pub(super) struct Grid {
    origin: [usize; 2],
    height: usize,
    width: usize,
    blocks_per_row: usize,
}

impl Grid {
    pub fn new(granularity: Granularity, rows: &Range<usize>, cols: &Range<usize>) -> Self {
        let [height, width] = granularity
            .block_extent()
            .map(|extent| extent.unwrap_or(usize::MAX));
        let [_, blocks_per_row] = count_blocks(granularity, [rows.len(), cols.len()]);
        Self {
            origin: [rows.start, cols.start],
            height,
            width,
            blocks_per_row,
        }
    }

    /// The row-major index of the block that holds a value.
    pub fn index(&self, row: usize, col: usize) -> usize {
        (row - self.origin[0]) / self.height * self.blocks_per_row
            + (col - self.origin[1]) / self.width
    }

    /// Replaces each value of the run at `row` and `col` with `op(value, its block's factor)`.
    #[inline]
    pub fn apply(
        &self,
        factors: &[f32],
        row: usize,
        col: usize,
        run: &mut [f32],
        op: impl Fn(f32, f32) -> f32,
    ) {
        let factors = &factors[self.index(row, col)..];
        if self.width == 1 {
            return combine(run, factors, op);
        }
        for (values, &factor) in run.chunks_mut(self.width).zip(factors) {
            values
                .iter_mut()
                .for_each(|value| *value = op(*value, factor));
        }
    }

    /// Raises the amax of each block that the run at `row` and `col` touches.
    ///
    /// Rounding is monotonic, so an amax that is kept in 16 bits equals the rounded exact one.
    pub fn raise<T: HighPrecision>(&self, amax: &mut [T], row: usize, col: usize, run: &[f32]) {
        let amax = amax[self.index(row, col)..].iter_mut();
        let raise =
            |amax: &mut T, value| *amax = T::narrow(larger_magnitude((*amax).into(), value));
        if self.width == 1 {
            amax.zip(run).for_each(|(amax, &value)| raise(amax, value));
        } else {
            amax.zip(run.chunks(self.width))
                .for_each(|(amax, values)| raise(amax, largest_magnitude(values)));
        }
    }
}
