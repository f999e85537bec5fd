//! The FP8 operands of grouped GEMMs, and the steps that passes over experts share.

use fp8_core::{DType, Granularity, Result, ScaledTensorRef, TensorRef};

use crate::linear::Cast;
use crate::linear::arena::Arena;
use crate::linear::runner::Runner;
use crate::matmul::Matmul;
use crate::{
    Groups, MatmulOptions, ScaledBatch, ScaledBatchMut, Source, padded_group_cols,
    quantize_batched_into, quantize_grouped_into, quantize_grouped_workspace_size,
};

/// Codes and scales in an arena, with blocks that start afresh for each expert.
#[derive(Clone, Copy)]
pub(super) struct Stack<'a> {
    codes: TensorRef<'a>,
    scales: TensorRef<'a>,
    granularity: Granularity,
}

impl<'a> Stack<'a> {
    /// A matrix for each expert.
    pub fn of_weights(
        op: &str,
        arena: &mut Arena<'a>,
        cast: Cast,
        [experts, rows, cols]: [usize; 3],
    ) -> Result<Self> {
        let codes = arena.take(op, cast.format.into(), [experts * rows, cols])?;
        let grid = (cast.granularity).scales_shape(codes.slice_rows(..rows)?.shape());
        let scales = arena.take(op, DType::F32, [experts * grid[0], grid[1]])?;
        Ok(Self {
            codes: codes.reshape([experts, rows, cols])?,
            scales: scales.reshape([experts, grid[0], grid[1]])?,
            granularity: cast.granularity,
        })
    }

    /// The transpose of `[rows, cols]`, with its groups along K.
    pub fn of_transpose(
        op: &str,
        arena: &mut Arena<'a>,
        cast: Cast,
        [rows, cols]: [usize; 2],
        experts: usize,
    ) -> Result<Self> {
        let padded = padded_group_cols(rows, experts);
        let codes = arena.take(op, cast.format.into(), [cols, padded])?;
        let scales = match cast.granularity {
            Granularity::PerRow => {
                (arena.take(op, DType::F32, [experts, cols])?).reshape([experts, cols, 1])?
            }
            _ => arena.take(op, DType::F32, [cols, padded / 128])?,
        };
        Ok(Self {
            codes,
            scales,
            granularity: cast.granularity,
        })
    }

    pub fn batch(self) -> Result<ScaledBatch<'a>> {
        ScaledBatch::from_parts(self.codes, self.scales, self.granularity)
    }

    fn writable(self, runner: &Runner<'a>) -> Result<ScaledBatchMut<'a>> {
        let (codes, scales) = (runner.writable(self.codes)?, runner.writable(self.scales)?);
        ScaledBatchMut::from_parts(codes, scales, self.granularity)
    }
}

/// Takes the codes and the scales of rows that are sorted by expert.
pub(super) fn take_rows<'a>(
    op: &str,
    arena: &mut Arena<'a>,
    cast: Cast,
    sizes: [usize; 2],
) -> Result<ScaledTensorRef<'a>> {
    let codes = arena.take(op, cast.format.into(), sizes)?;
    let grid = cast.granularity.scales_shape(codes.shape());
    let scales = arena.take(op, DType::F32, [grid[0], grid[1]])?;
    ScaledTensorRef::from_parts(codes, scales, cast.granularity, DType::F32)
}

impl<'a> Runner<'a> {
    /// Quantizes a stack of weights, its transposes, or both.
    pub(super) fn quantize_weights(
        &mut self,
        weight: TensorRef,
        cast: Cast,
        targets: [Option<Stack<'a>>; 2],
    ) -> Result<()> {
        let [out, transposed] = targets.map(|stack| stack.map(|stack| stack.writable(self)));
        let (out, transposed) = (out.transpose()?, transposed.transpose()?);
        let Some((stream, ref mut scratch)) = self.live()? else {
            return self.needs_to_quantize(weight, weight.shape()[0]);
        };
        quantize_batched_into(stream, weight, cast.rule, out, transposed, scratch)
    }

    /// Quantizes the transpose of each group of the rows of `x`, and from the same read the rows.
    pub(super) fn quantize_groups(
        &mut self,
        (x, offsets): (TensorRef, TensorRef),
        cast: Cast,
        rows: Option<ScaledTensorRef<'a>>,
        transpose: Stack<'a>,
    ) -> Result<()> {
        let rows = rows.map(|rows| self.writable_scaled(rows)).transpose()?;
        let transpose = transpose.writable(self)?;
        let Some((stream, ref mut scratch)) = self.live()? else {
            return self.needs_to_quantize(x, offsets.len());
        };
        let x = Source::from(x);
        quantize_grouped_into(stream, x, offsets, cast.rule, rows, transpose, scratch)
    }

    pub(super) fn multiply_groups(
        &mut self,
        [a, b]: [ScaledBatch; 2],
        groups: Groups,
        options: &MatmulOptions,
        out: TensorRef<'a>,
    ) -> Result<()> {
        let matmul = Matmul::batched(a, b, Some(&groups), options);
        let (matmul, out) = (matmul.check()?, self.writable(out)?);
        match self.live()? {
            Some((stream, ref mut scratch)) => matmul.run_batch(stream, out.into(), None, scratch),
            None => self.needs(matmul.workspace_size()?),
        }
    }

    fn needs_to_quantize(&mut self, x: TensorRef, experts: usize) -> Result<()> {
        let sizes = [x.rows(), x.cols()];
        self.needs(quantize_grouped_workspace_size(x.device(), sizes, experts)?)
    }
}
