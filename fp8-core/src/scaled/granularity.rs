//! Which values share a scale.

use std::fmt;

use crate::Shape;

/// The extent of a block of scales, along an axis that it neither spans nor takes one value of.
pub(super) const BLOCK: usize = 128;

/// The block of values that share one scale. In Rust it is always stated. (The GEMMs of the Python
/// package infer it from the shape of the scales, as PyTorch does.)
///
/// | granularity | scales of 3×5×200 |
/// |---|---|
/// | `PerTensor` | 1×1×1 |
/// | `PerRow` | 3×5×1 |
/// | `FirstAxis` | 1×5×200 |
/// | `Group1x128` | 3×5×2 |
/// | `Group128x1` | 1×200 |
/// | `Block128x128` | 1×2 |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Granularity {
    /// One scale for all values.
    PerTensor,
    /// A block spans the last axis.
    PerRow,
    /// A block spans the first axis: in a matrix, one scale for each column.
    FirstAxis,
    /// 128 adjacent values of a row. A row's last block may be shorter.
    Group1x128,
    /// 128 flattened rows of one column. A column's last block may be shorter.
    Group128x1,
    /// 128 columns of 128 flattened rows. Blocks at the edges may be smaller.
    Block128x128,
}

impl Granularity {
    /// The rows and columns of a matrix that one block covers. `None` spans the whole axis.
    #[inline]
    pub const fn block_extent(self) -> [Option<usize>; 2] {
        match self {
            Self::PerTensor => [None, None],
            Self::PerRow => [Some(1), None],
            Self::FirstAxis => [None, Some(1)],
            Self::Group1x128 => [Some(1), Some(BLOCK)],
            Self::Group128x1 => [Some(BLOCK), Some(1)],
            Self::Block128x128 => [Some(BLOCK), Some(BLOCK)],
        }
    }

    /// The same blocks in the transpose of a matrix.
    pub(super) const fn transposed(self) -> Self {
        match self {
            Self::PerRow => Self::FirstAxis,
            Self::FirstAxis => Self::PerRow,
            Self::Group1x128 => Self::Group128x1,
            Self::Group128x1 => Self::Group1x128,
            Self::PerTensor | Self::Block128x128 => self,
        }
    }

    /// The shape of the scales of a tensor of `shape`.
    #[inline]
    pub fn scales_shape(self, shape: Shape) -> Shape {
        let (rows, cols) = shape.flattened();
        match self {
            Self::PerTensor => (0..shape.len()).fold(shape, |ones, axis| ones.with_axis(axis, 1)),
            Self::PerRow => shape.with_cols(1),
            Self::FirstAxis => shape.with_axis(0, 1),
            Self::Group1x128 => shape.with_cols(cols.div_ceil(BLOCK)),
            Self::Group128x1 => Shape::of([rows.div_ceil(BLOCK), cols]),
            Self::Block128x128 => Shape::of([rows.div_ceil(BLOCK), cols.div_ceil(BLOCK)]),
        }
    }
}

impl fmt::Display for Granularity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::PerTensor => "per tensor",
            Self::PerRow => "per row",
            Self::FirstAxis => "along the first axis",
            Self::Group1x128 => "per 1×128 block",
            Self::Group128x1 => "per 128×1 block",
            Self::Block128x128 => "per 128×128 block",
        })
    }
}
