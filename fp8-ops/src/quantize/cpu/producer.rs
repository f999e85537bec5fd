//! Turns one row of a source into values.

use fp8_core::TensorRef;

use super::grid::Grid;
use super::runs::{RUN, combine, load, named_row, round_to, sum};
use crate::quantize::Source;
use crate::quantize::source::Producer;

/// Reads runs from one row of a source after another.
pub(super) struct RowReader<'a> {
    source: &'a Source<'a>,
    scales: Option<(Grid, &'a [f32])>,
    /// The row of the input, and the column at which this row of values starts in it.
    row: usize,
    start: usize,
    /// What a norm subtracts from this row, and then multiplies it by. They are f64 so that a mean
    /// far larger than the deviation loses nothing.
    mean: f64,
    inverse_deviation: f64,
    operand: [f32; RUN],
}

impl<'a> RowReader<'a> {
    pub fn new(source: &'a Source<'a>) -> Self {
        let scales = source.scaled.map(|x| {
            let grid = Grid::new(
                x.granularity(),
                &(0..source.x.rows()),
                &(0..source.x.cols()),
            );
            (grid, x.scales().host_slice())
        });
        Self {
            source,
            scales,
            row: 0,
            start: 0,
            mean: 0.0,
            inverse_deviation: 1.0,
            operand: [0.0; RUN],
        }
    }

    /// Moves to `row`. For a norm, that reads the whole of it.
    pub fn seek(&mut self, row: usize) {
        let heads = self.source.head_count();
        (self.row, self.start) = (row / heads, row % heads * self.source.cols());
        if self.source.producer == Producer::LayerNorm {
            self.mean = self.average(|value| value);
        }
        if self.source.producer.is_norm() {
            let mean = self.mean;
            let variance = self.average(|value| (value - mean) * (value - mean));
            self.inverse_deviation = (variance + f64::from(self.source.epsilon_or_default()))
                .sqrt()
                .recip();
        }
    }

    /// Fills `run` with the row's values from `col` on.
    pub fn read(&mut self, col: usize, run: &mut [f32]) {
        let source = self.source;
        self.read_input(col, run);
        if let Some((grid, scales)) = &self.scales {
            grid.apply(scales, self.row, col, run, |code, scale| code * scale);
        }
        if source.producer.is_norm() {
            let (mean, factor) = (self.mean, self.inverse_deviation);
            run.iter_mut()
                .for_each(|value| *value = ((f64::from(*value) - mean) * factor) as f32);
        }
        self.combine_with(&source.weight, 0, col, run, |value, weight| value * weight);
        self.combine_with(&source.bias, 0, col, run, |value, bias| value + bias);
        if let Producer::Gated(activation) = source.producer {
            self.combine_with(&source.up, self.row, self.start + col, run, |gate, up| {
                activation.apply(gate) * up
            });
        }
    }

    /// The input, with any residual added.
    fn read_input(&mut self, col: usize, run: &mut [f32]) {
        let source = self.source;
        match self.input_row() {
            Some(row) => load(&source.x, row, self.start + col, run),
            None => run.fill(0.0),
        }
        if source.residual.is_some() {
            self.combine_with(&source.residual, self.row, col, run, |value, residual| {
                value + residual
            });
            round_to(source.x.dtype(), run);
        }
    }

    /// The row of `x` behind this row of values, unless a gather's index is out of range.
    fn input_row(&self) -> Option<usize> {
        let Some(indices) = &self.source.indices else {
            return Some(self.row);
        };
        named_row(indices.host_slice()[self.row], self.source.x.rows())
    }

    fn average(&mut self, term: impl Fn(f64) -> f64 + Copy) -> f64 {
        let (cols, mut buffer) = (self.source.cols(), [0.0; RUN]);
        let sums = (0..cols).step_by(RUN).map(|col| {
            let run = &mut buffer[..RUN.min(cols - col)];
            self.read_input(col, run);
            sum(run, term)
        });
        sums.sum::<f64>() / cols as f64
    }

    fn combine_with(
        &mut self,
        operand: &Option<TensorRef>,
        row: usize,
        col: usize,
        run: &mut [f32],
        op: impl Fn(f32, f32) -> f32,
    ) {
        if let Some(operand) = operand {
            let others = &mut self.operand[..run.len()];
            load(operand, row, col, others);
            combine(run, others, op);
        }
    }
}
