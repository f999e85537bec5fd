//! One FP8 layer in a file, or a part of it.

use std::fmt;
use std::ops::Range;

use fp8_ops::{DType, Format, Granularity};

use crate::error::ensure;
use crate::quantized::{Quantized, Window};
use crate::{Activations, Result};

const AXES: [&str; 2] = ["rows", "columns"];

/// A view of a layer's `[N, K]` weight. Slice it, then [`load`](Self::load) or
/// [`fuse`](crate::fuse) it: only the part that is left is read.
#[derive(Clone)]
pub struct Layer<'a> {
    pub(crate) stored: Quantized<'a>,
    /// Which matrix of a stack this is.
    pub(crate) index: usize,
    pub(crate) window: Window,
    pub(crate) original: DType,
    format: Format,
    activations: Activations,
}

impl<'a> Layer<'a> {
    pub(crate) fn new(stored: Quantized<'a>, index: usize, original: DType) -> Result<Self> {
        Ok(Self {
            stored,
            index,
            window: stored.shape.map(|length| 0..length),
            original,
            format: stored.format,
            activations: stored.activations(index)?,
        })
    }

    /// The layer's name, without `.weight`.
    pub fn name(&self) -> &'a str {
        self.stored.name
    }

    /// The rows and columns of this view: its outputs and its inputs.
    pub fn shape(&self) -> [usize; 2] {
        self.window.each_ref().map(Range::len)
    }

    /// The format of the codes.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Which codes share a scale, once they are loaded. MXFP8 loads in 1×128 blocks.
    pub fn granularity(&self) -> Granularity {
        self.stored.blocks.granularity()
    }

    /// How the layer's input is meant to be quantized.
    pub fn activations(&self) -> Activations {
        self.activations
    }

    /// Makes a layer in one of AMD's FNUZ formats load in NVIDIA's format of the same width. Any
    /// other layer stays as it is.
    ///
    /// The scales are kept, and so is each code's value unless it is subnormal in the new format.
    /// Then it loses its last bit: it moves by at most 2⁻¹⁰ in E4M3, where the largest is 240.
    #[must_use]
    pub fn recode_fnuz(&self) -> Self {
        let format = match self.format {
            Format::E4M3Fnuz => Format::E4M3,
            Format::E5M2Fnuz => Format::E5M2,
            other => other,
        };
        Self {
            format,
            ..self.clone()
        }
    }

    /// Keeps some rows of this view.
    ///
    /// # Errors
    ///
    /// If the range is empty, out of bounds, or starts inside a block of scales.
    pub fn slice_rows(&self, rows: Range<usize>) -> Result<Self> {
        self.slice(0, rows)
    }

    /// Keeps some columns of this view.
    ///
    /// # Errors
    ///
    /// As for [`slice_rows`](Self::slice_rows).
    pub fn slice_cols(&self, cols: Range<usize>) -> Result<Self> {
        self.slice(1, cols)
    }

    /// Keeps one rank's equal share of the rows, as for q, k, v, gate and up.
    ///
    /// # Errors
    ///
    /// If `rank` is not below `ranks`, or the shares would be unequal or split a block of scales.
    pub fn shard_rows(&self, rank: usize, ranks: usize) -> Result<Self> {
        self.shard(0, rank, ranks)
    }

    /// Keeps one rank's equal share of the columns, as for the output and down projections.
    ///
    /// # Errors
    ///
    /// As for [`shard_rows`](Self::shard_rows).
    pub fn shard_cols(&self, rank: usize, ranks: usize) -> Result<Self> {
        self.shard(1, rank, ranks)
    }

    fn shard(&self, axis: usize, rank: usize, ranks: usize) -> Result<Self> {
        let length = self.shape()[axis];
        let share = equal_share(self.name(), length, AXES[axis], rank, ranks)?;
        if ranks > 1 {
            // Rank 0's shard always starts on a block. It must still fail when the other ranks do,
            // or it would hang in its first collective.
            self.slice(axis, share..length)?;
        }
        self.slice(axis, rank * share..(rank + 1) * share)
    }

    fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let (name, lines, length) = (self.name(), AXES[axis], self.shape()[axis]);
        ensure!(
            !range.is_empty() && range.end <= length,
            InvalidArgument,
            "`{name}`: {range:?} is not a part of its {length} {lines}"
        );
        let block = self.granularity().block_extent()[axis].unwrap_or(1);
        ensure!(
            range.start.is_multiple_of(block),
            InvalidArgument,
            "`{name}`: {lines} {range:?} start inside a block of {block} that share a scale"
        );
        let (mut part, start) = (self.clone(), self.window[axis].start);
        part.window[axis] = start + range.start..start + range.end;
        Ok(part)
    }
}

impl fmt::Debug for Layer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layer({:?}, {:?})", self.name(), self.window)
    }
}

/// How many of the `length` lines of a tensor each rank gets.
pub(crate) fn equal_share(
    name: &str,
    length: usize,
    lines: &str,
    rank: usize,
    ranks: usize,
) -> Result<usize> {
    ensure!(
        rank < ranks,
        InvalidArgument,
        "`{name}`: rank {rank} is not one of {ranks}"
    );
    ensure!(
        length.is_multiple_of(ranks),
        InvalidArgument,
        "`{name}`: {length} {lines} do not divide among {ranks} ranks"
    );
    Ok(length / ranks)
}
