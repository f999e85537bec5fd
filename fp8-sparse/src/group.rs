//! Which two values of a group of four are kept.

use std::fmt;

use fp8_ops::{DType, Element, bf16, f16};

pub(crate) const GROUP_COLS: usize = 4;

/// Two positions in a group, the lower first.
#[derive(Clone, Copy)]
pub(crate) struct Pair(pub [usize; 2]);

impl Pair {
    /// The positions of the two highest ranks. A tie goes to the lower position.
    pub fn highest(rank: impl Fn(usize) -> u32) -> Self {
        let [a, b, c, d] = [0, 1, 2, 3].map(|at| u64::from(rank(at)) << 2 | (3 - at as u64));
        let (left, right) = (a.max(b), c.max(d));
        let keys = [left.max(right), left.min(right).max(a.min(b)).max(c.min(d))];
        let [first, second] = keys.map(|key| (!key & 3) as usize);
        Self([first.min(second), first.max(second)])
    }

    /// The pair as the metadata of `wgmma.sp` holds it: two bits for each position.
    pub fn nibble(self) -> u32 {
        (self.0[0] | self.0[1] << 2) as u32
    }

    pub fn from_nibble(nibble: u32) -> Self {
        Self([nibble & 3, nibble >> 2 & 3].map(|at| at as usize))
    }

    /// The pair as a bitmask, with a bit for each position.
    pub fn mask(self) -> u32 {
        1 << self.0[0] | 1 << self.0[1]
    }

    /// Two of the low four bits of `mask` are set, and the higher ones are ignored.
    pub fn from_mask(mask: u32) -> Self {
        Self([mask.trailing_zeros(), (mask & 0xF).ilog2()].map(|at| at as usize))
    }
}

/// An element of a matrix that can be pruned. `u8` holds the codes of any FP8 format.
pub(crate) trait Value: Element + Default {
    /// Orders as the magnitudes do, with NaN on top, and is 0 only for a zero.
    fn magnitude(self, dtype: DType) -> u32;
}

impl Value for u8 {
    fn magnitude(self, dtype: DType) -> u32 {
        let is_fnuz_nan = self == 0x80 && matches!(dtype, DType::E4M3Fnuz | DType::E5M2Fnuz);
        u32::from(if is_fnuz_nan { self } else { self & 0x7F })
    }
}

macro_rules! high_precision_values {
    ($($type:ty),+) => {$(
        impl Value for $type {
            fn magnitude(self, _: DType) -> u32 {
                (self.to_bits() << 1 >> 1).into()
            }
        }
    )+};
}

high_precision_values!(f32, f16, bf16);

/// Orders as the scores do, with NaN on top.
pub(crate) fn score_rank(score: f32) -> u32 {
    const ZERO_RANK: u32 = 1 << 31;
    match score {
        _ if score.is_nan() => u32::MAX,
        ..0.0 => ZERO_RANK - score.abs().to_bits(),
        _ => ZERO_RANK + score.abs().to_bits(),
    }
}

/// Names the group that starts at a row and a column, for messages.
pub(crate) struct GroupAt(pub [usize; 2]);

impl fmt::Display for GroupAt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [row, col] = self.0;
        write!(f, "row {row}, columns {col} to {}", col + GROUP_COLS - 1)
    }
}
