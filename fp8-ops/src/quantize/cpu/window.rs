//! Rectangles of a source's values, and how threads share them out.

use std::ops::Range;

use fp8_core::Granularity;

use super::grid::Grid;
use super::producer::RowReader;
use super::runs::{RUN, chunks};
use crate::quantize::Source;

/// The most values that one thread takes at a time. A second pass finds them in its cache.
const GRAIN: usize = 1 << 16;
/// The rows and columns that are transposed at a time, within the first-level cache.
const TILE: [usize; 2] = [32, 128];

/// Some rows and columns of a source's values, or of their transpose.
#[derive(Clone)]
pub(super) struct Window<'a> {
    source: &'a Source<'a>,
    transposed: bool,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

impl<'a> Window<'a> {
    pub fn whole(source: &'a Source<'a>, transposed: bool) -> Self {
        let (rows, cols) = (0..source.rows(), 0..source.cols());
        let (rows, cols) = if transposed {
            (cols, rows)
        } else {
            (rows, cols)
        };
        Self {
            source,
            transposed,
            rows,
            cols,
        }
    }

    pub fn grid(&self, granularity: Granularity) -> Grid {
        Grid::new(granularity, &self.rows, &self.cols)
    }

    /// The top and the bottom, cut at a multiple of `height`, if there is work for two threads.
    pub fn split_rows(&self, height: usize) -> Option<[Self; 2]> {
        let unit = if self.transposed {
            height.max(TILE[0])
        } else {
            height
        };
        Some(self.halves(&self.rows, unit)?.map(|rows| Self {
            rows,
            ..self.clone()
        }))
    }

    /// Likewise the left and the right. A norm is not split, since both halves would read whole
    /// rows.
    pub fn split_cols(&self) -> Option<[Self; 2]> {
        let halves = self
            .halves(&self.cols, RUN)
            .filter(|_| !self.source.producer.is_norm());
        Some(halves?.map(|cols| Self {
            cols,
            ..self.clone()
        }))
    }

    fn halves(&self, range: &Range<usize>, unit: usize) -> Option<[Range<usize>; 2]> {
        (self.len() > GRAIN && range.len() > unit).then(|| {
            let middle = range.start + (range.len() / 2).next_multiple_of(unit);
            [range.start..middle, middle..range.end]
        })
    }

    fn len(&self) -> usize {
        self.rows.len() * self.cols.len()
    }

    /// Calls `visit(row, col, run)` until it has seen every value once.
    pub fn for_each_run(&self, visit: &mut dyn FnMut(usize, usize, &mut [f32])) {
        if self.len() == 0 {
            return;
        }
        let mut reader = RowReader::new(self.source);
        if self.transposed {
            return self.for_each_transposed_run(&mut reader, visit);
        }
        let mut buffer = [0.0; RUN];
        for row in self.rows.clone() {
            reader.seek(row);
            for cols in chunks(self.cols.clone(), RUN) {
                let run = &mut buffer[..cols.len()];
                reader.read(cols.start, run);
                visit(row, cols.start, run);
            }
        }
    }

    fn for_each_transposed_run(
        &self,
        reader: &mut RowReader,
        visit: &mut dyn FnMut(usize, usize, &mut [f32]),
    ) {
        let (mut tile, mut buffer) = ([[0.0; TILE[1]]; TILE[0]], [0.0; TILE[0]]);
        for cols in chunks(self.cols.clone(), TILE[1]) {
            for rows in chunks(self.rows.clone(), TILE[0]) {
                for (index, source_row) in cols.clone().enumerate() {
                    let column = &mut buffer[..rows.len()];
                    reader.seek(source_row);
                    reader.read(rows.start, column);
                    tile.iter_mut()
                        .zip(column)
                        .for_each(|(run, value)| run[index] = *value);
                }
                rows.zip(&mut tile)
                    .for_each(|(row, run)| visit(row, cols.start, &mut run[..cols.len()]));
            }
        }
    }
}
