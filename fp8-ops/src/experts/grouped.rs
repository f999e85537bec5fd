//! What both passes of the grouped linear layer know: its weight, its groups and its casts.

use fp8_core::plumbing::ensure;
use fp8_core::{DType, Granularity, Result, ScaledTensorRef, TensorRef};

use super::steps::{Stack, take_rows};
use crate::Scaling;
use crate::linear::arena::{Arena, check_aligned};
use crate::linear::checks::check_matrix;
use crate::linear::runner::{Operand, Runner};
use crate::linear::{Cast, Recipe};
use crate::quantize::check_high_precision;

/// A weight of `[E, N, K]` under a recipe that has been checked.
#[derive(Clone, Copy)]
pub(super) struct Layer<'a> {
    op: &'static str,
    weight: TensorRef<'a>,
    pub sizes: [usize; 3],
    /// That of the input and of the output's gradient, in both orientations.
    row_cast: Cast,
    weight_cast: Cast,
}

/// Which product takes the weight.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Orientation {
    /// `[E, N, K]`, for the output.
    Plain,
    /// `[E, K, N]`, for the input's gradient.
    Transposed,
}

impl<'a> Layer<'a> {
    pub fn new(op: &'static str, recipe: &Recipe, weight: TensorRef<'a>) -> Result<Self> {
        use Granularity::{Block128x128, Group1x128, PerRow};
        let casts = recipe.output.filter(|&[rows, weight]| {
            let granularities = (rows.granularity, weight.granularity);
            matches!(granularities, (PerRow, PerRow) | (Group1x128, Block128x128))
                && recipe.grad_input == recipe.output
                && recipe.grad_weight == Some([rows; 2])
        });
        ensure!(
            casts.is_some(),
            op, "recipe" => "must be `rowwise` or `blockwise`, but it is {recipe}"
        );
        let ([row_cast, weight_cast], shape) = (casts.expect("it is checked"), weight.shape());
        check_high_precision(op, "weight", weight.dtype())?;
        ensure!(
            shape.len() == 3 && !weight.is_empty(),
            op, "weight" => "must be E×N×K, with no size of 0, but it is {shape}"
        );
        Ok(Self {
            op,
            weight,
            sizes: [shape[0], shape[1], shape[2]],
            row_cast,
            weight_cast,
        })
    }

    pub fn check_offsets(&self, offsets: &TensorRef) -> Result<()> {
        let experts = self.sizes[0];
        ensure!(
            offsets.dtype() == DType::I32 && offsets.shape() == [experts],
            self.op, "offsets" => "must be a vector of {experts} i32, as `weight` is {}, but it is \
             {} of {}",
            self.weight.shape(),
            offsets.shape(),
            offsets.dtype()
        );
        Ok(())
    }

    /// Checks a matrix whose rows are sorted by expert.
    pub fn check_rows(&self, name: &str, x: Option<&TensorRef>, sizes: [usize; 2]) -> Result<()> {
        let shape = x.map(TensorRef::shape).filter(|shape| shape.len() != 2);
        ensure!(
            shape.is_none(),
            self.op, name => "must be a matrix, but it is {}",
            shape.expect("it is given")
        );
        check_matrix(self.op, name, x, sizes)
    }

    pub fn take_rows<'r>(
        &self,
        arena: &mut Arena<'r>,
        sizes: [usize; 2],
    ) -> Result<ScaledTensorRef<'r>> {
        take_rows(self.op, arena, self.row_cast, sizes)
    }

    pub fn take_transpose<'r>(&self, arena: &mut Arena<'r>, of: [usize; 2]) -> Result<Stack<'r>> {
        Stack::of_transpose(self.op, arena, self.row_cast, of, self.sizes[0])
    }

    /// The weight in both orientations, as kept codes hold it.
    pub fn take_weights<'r>(&self, arena: &mut Arena<'r>) -> Result<[Stack<'r>; 2]> {
        let plain = self.take_weight(arena, Orientation::Plain)?;
        Ok([plain, self.take_weight(arena, Orientation::Transposed)?])
    }

    /// The bytes that `carve` takes.
    pub fn size<T>(&self, carve: impl FnOnce(&mut Arena<'a>) -> Result<T>) -> Result<usize> {
        let mut arena = Arena::unbacked(self.weight.device());
        carve(&mut arena)?;
        Ok(arena.used())
    }

    /// Checks that the argument `name` has the size of what `carve` takes, and finds that in it.
    pub fn open<T>(
        &self,
        (name, bytes): (&str, TensorRef<'a>),
        carve: impl Fn(&mut Arena<'a>) -> Result<T>,
    ) -> Result<T> {
        let (size, shape) = (self.size(&carve)?, bytes.shape());
        ensure!(
            bytes.dtype() == DType::U8 && shape == [size],
            self.op, name => "must be a vector of {size} u8, for these shapes under this recipe, but \
             it is {shape} of {}",
            bytes.dtype()
        );
        check_aligned(self.op, name, &bytes)?;
        carve(&mut Arena::over(bytes))
    }

    /// Quantizes `x` into each of the targets that are given, in one read.
    pub fn quantize_rows(
        &self,
        runner: &mut Runner<'a>,
        (x, offsets): (TensorRef<'a>, TensorRef<'a>),
        rows: Option<ScaledTensorRef<'a>>,
        transpose: Option<Stack<'a>>,
    ) -> Result<()> {
        let cast = self.row_cast;
        if let Some(transpose) = transpose {
            return runner.quantize_groups((x, offsets), cast, rows, transpose);
        }
        let operand = Operand {
            source: x,
            transposed: false,
            cast,
            scaling: Scaling::Dynamic(cast.rule),
        };
        rows.map_or(Ok(()), |rows| runner.quantize((operand, rows), None, None))
    }

    pub fn quantize_weight(
        &self,
        runner: &mut Runner<'a>,
        targets: [Option<Stack<'a>>; 2],
    ) -> Result<()> {
        runner.quantize_weights(self.weight, self.weight_cast, targets)
    }

    /// The weight in FP8: from `codes` if they are given, and otherwise quantized now.
    pub fn prepare_weight(
        &self,
        runner: &mut Runner<'a>,
        orientation: Orientation,
        codes: Option<TensorRef<'a>>,
    ) -> Result<Stack<'a>> {
        if let Some(codes) = codes {
            let both = self.open(("codes", codes), |arena| self.take_weights(arena))?;
            return Ok(both[orientation as usize]);
        }
        let stack = self.take_weight(&mut runner.arena, orientation)?;
        let mut targets = [None; 2];
        targets[orientation as usize] = Some(stack);
        self.quantize_weight(runner, targets)?;
        Ok(stack)
    }

    fn take_weight<'r>(&self, arena: &mut Arena<'r>, how: Orientation) -> Result<Stack<'r>> {
        let [experts, n, k] = self.sizes;
        let sizes = match how {
            Orientation::Plain => [experts, n, k],
            Orientation::Transposed => [experts, k, n],
        };
        Stack::of_weights(self.op, arena, self.weight_cast, sizes)
    }
}
