//! Shapes, and how they lie in memory.

use std::fmt;
use std::ops::Deref;

use crate::error::{ensure, error};
use crate::{DType, Result};

/// TMA needs the base and the row pitch of a GEMM operand to be multiples of this many bytes.
pub const OPERAND_ALIGNMENT: usize = 16;

const MAX_RANK: usize = 8;

/// The sizes of up to eight axes. It reads as a slice, and prints like `3×5×7`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    /// Zero beyond `rank`.
    sizes: [usize; MAX_RANK],
    rank: usize,
}

impl Shape {
    #[doc(hidden)]
    #[inline]
    pub fn new(op: &str, sizes: &[usize]) -> Result<Self> {
        let rank = sizes.len();
        ensure!(
            rank <= MAX_RANK,
            op => "a shape has at most {MAX_RANK} axes, but {sizes:?} has {rank}"
        );
        let sizes = std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(0));
        Ok(Self { sizes, rank })
    }

    #[inline]
    pub(crate) fn of<const RANK: usize>(given: [usize; RANK]) -> Self {
        let mut sizes = [0; MAX_RANK];
        sizes[..RANK].copy_from_slice(&given);
        Self { sizes, rank: RANK }
    }

    /// This shape with another size for one axis. A scalar counts as a vector of one.
    #[inline]
    pub(crate) fn with_axis(mut self, axis: usize, size: usize) -> Self {
        self.rank = self.rank.max(1);
        self.sizes[axis] = size;
        self
    }

    /// This shape with another size for the last axis.
    #[doc(hidden)]
    #[inline]
    pub fn with_cols(self, cols: usize) -> Self {
        self.with_axis(self.rank.saturating_sub(1), cols)
    }

    /// The product of the leading axes, and the last axis.
    #[inline]
    pub(crate) fn flattened(&self) -> (usize, usize) {
        let (&cols, leading) = self.split_last().unwrap_or((&1, &[]));
        (
            leading
                .iter()
                .fold(1, |rows, &size| size.saturating_mul(rows)),
            cols,
        )
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.sizes[..self.rank]
    }
}

impl AsRef<[usize]> for Shape {
    #[inline]
    fn as_ref(&self) -> &[usize] {
        self
    }
}

impl<const RANK: usize> PartialEq<[usize; RANK]> for Shape {
    fn eq(&self, other: &[usize; RANK]) -> bool {
        **self == *other
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, rest)) = self.split_first() else {
            return f.write_str("a scalar");
        };
        write!(f, "{first}")?;
        rest.iter().try_for_each(|size| write!(f, "×{size}"))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// A shape as rows in memory. Every size and offset in it, in bytes, fits an `isize`.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub dtype: DType,
    pub shape: Shape,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
}

impl Layout {
    /// Rows that are `stride` elements apart.
    #[inline]
    pub fn strided(op: &str, dtype: DType, shape: Shape, stride: usize) -> Result<Self> {
        let (rows, cols) = shape.flattened();
        ensure!(
            stride >= cols,
            op => "the row stride must be at least the {cols} columns of {shape}, but it is \
             {stride}"
        );
        // Empty axes count as 1, so that no product of the others can overflow either.
        let bytes = (shape.with_cols(stride).iter())
            .try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
        ensure!(
            bytes.is_some_and(|bytes| isize::try_from(bytes).is_ok()),
            op => "the size of {shape} in {dtype}, at a row stride of {stride}, overflows 63 bits"
        );
        Ok(Self {
            dtype,
            shape,
            rows,
            cols,
            stride,
        })
    }

    /// Rows with no gaps.
    #[inline]
    pub fn packed(op: &str, dtype: DType, sizes: &[usize]) -> Result<Self> {
        let shape = Shape::new(op, sizes)?;
        Self::strided(op, dtype, shape, shape.flattened().1)
    }

    /// The layout of our allocations, in which FP8 rows are aligned as GEMM operands must be.
    pub fn padded(op: &str, dtype: DType, sizes: &[usize]) -> Result<Self> {
        let packed = Self::packed(op, dtype, sizes)?;
        let alignment = if dtype.format().is_some() {
            OPERAND_ALIGNMENT
        } else {
            1
        };
        Self::strided(
            op,
            dtype,
            packed.shape,
            packed.cols.next_multiple_of(alignment),
        )
    }

    /// The same elements under another shape.
    pub fn reshaped(&self, op: &str, sizes: &[usize]) -> Result<Self> {
        // Each scaled view reshapes its scales, and nearly always to the shape that they have.
        if self.shape.iter().eq(sizes) {
            return Ok(*self);
        }
        let new = Self::packed(op, self.dtype, sizes)?;
        let (from, to) = (self.shape, new.shape);
        ensure!(new.len() == self.len(), op => "{from} and {to} must have as many elements");
        if new.cols == self.cols {
            Self::strided(op, self.dtype, to, self.stride)
        } else if self.is_packed() {
            Ok(new)
        } else {
            Err(error!(
                InvalidArgument,
                op => "{from} has gaps between its rows (stride {}), so it cannot be viewed as \
                 {to}",
                self.stride
            ))
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.rows * self.cols
    }

    #[inline]
    pub fn is_packed(&self) -> bool {
        self.stride == self.cols || self.rows <= 1 || self.cols == 0
    }

    /// The bytes from one row to the next.
    #[inline]
    pub fn pitch(&self) -> usize {
        self.stride * self.dtype.size()
    }

    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.cols * self.dtype.size()
    }

    /// The bytes from the first element to the end of the last.
    #[inline]
    pub fn span(&self) -> usize {
        if self.len() == 0 {
            0
        } else {
            (self.rows - 1) * self.pitch() + self.row_bytes()
        }
    }

    pub fn check_len(&self, op: &str, len: usize) -> Result<()> {
        let (shape, needed) = (self.shape, self.len());
        ensure!(len == needed, op => "{shape} takes {needed} elements, but the slice has {len}");
        Ok(())
    }
}
