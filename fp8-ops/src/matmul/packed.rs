//! Weights whose codes are not stored as a dense matrix.

use std::fmt::Debug;
use std::ops::Range;

use fp8_core::{Format, Granularity, Shape, TensorRef};

/// A weight in the 2:4 layout of `fp8_sparse_gemm`. It is all that the GEMM and the frozen layer
/// know about sparsity, and `fp8-sparse` implements it.
///
/// # Safety
///
/// The storage is a vector of u8 that holds a matrix of the stated shape in that layout, and the
/// scales are packed f32 that fit the granularity.
pub unsafe trait PackedWeight: Debug + Send + Sync {
    /// The weight's memory, and what it stands for.
    fn parts(&self) -> WeightParts<'_>;

    /// For the CPU: writes the unscaled values of one row over a range of K, with their zeros.
    fn decode(&self, row: usize, cols: Range<usize>, values: &mut [f32]);
}

/// An FP8 weight of N×K, however its codes are stored.
pub struct WeightParts<'a> {
    /// The codes, or the bytes that they are packed in.
    pub storage: TensorRef<'a>,
    /// N×1 or 1×1, or those of blocks if the weight is dense.
    pub scales: TensorRef<'a>,
    /// N×K.
    pub shape: Shape,
    /// The format of the codes.
    pub format: Format,
    /// Which codes share a scale.
    pub granularity: Granularity,
}
