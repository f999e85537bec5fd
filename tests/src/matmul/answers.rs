//! The expected results of GEMMs, from the oracle.

use fp8_ops::{DType, Device, Granularity, ScaledTensorRef, TensorRef};
use rayon::prelude::*;

use super::{Data, Mismatch};
use crate::{download, oracle, upload};

/// The largest error of an element under precise accumulation, as a share of Σ|a||b|.
const ACCUMULATION_ERROR: f64 = 1.5e-3;

/// One matrix and its scales, on the host.
pub struct Values {
    codes: Vec<f32>,
    scales: Vec<f32>,
    k: usize,
    /// The rows and the columns that share a scale.
    block: [usize; 2],
}

impl Values {
    pub(super) fn new(
        codes: Vec<f32>,
        scales: Vec<f32>,
        k: usize,
        granularity: Granularity,
    ) -> Self {
        let block = granularity
            .block_extent()
            .map(|extent| extent.unwrap_or(usize::MAX));
        Self {
            codes,
            scales,
            k,
            block,
        }
    }

    /// The flattened rows of a scaled tensor.
    pub fn scaled<'a>(tensor: impl Into<ScaledTensorRef<'a>>) -> Self {
        let tensor = tensor.into();
        let (codes, scales) = (tensor.codes(), tensor.scales());
        Self::new(
            download(codes),
            download(scales),
            codes.cols(),
            tensor.granularity(),
        )
    }

    /// The flattened rows of a tensor that is not quantized.
    pub fn plain<'a>(tensor: impl Into<TensorRef<'a>>) -> Self {
        let tensor = tensor.into();
        Self::new(
            download(tensor),
            vec![1.0],
            tensor.cols(),
            Granularity::PerTensor,
        )
    }

    pub(super) fn scales_shape(shape: [usize; 2], granularity: Granularity) -> [usize; 2] {
        let block = granularity.block_extent();
        [0, 1].map(|axis| block[axis].map_or(1, |extent| shape[axis].div_ceil(extent)))
    }

    /// Σ a·b and Σ |a·b| of one row of each matrix, with their scales.
    pub fn dot(&self, row: usize, other: &Self, other_row: usize) -> (f64, f64) {
        let depth = self.block[1].min(other.block[1]);
        let blocks = self.blocks(row, depth).zip(other.blocks(other_row, depth));
        blocks.fold((0.0, 0.0), |total, ((a, a_scale), (b, b_scale))| {
            let ((sum, magnitude), scale) = (oracle::dot(a, b), a_scale * b_scale);
            (total.0 + sum * scale, total.1 + magnitude * scale.abs())
        })
    }

    /// Each run of `depth` of a row's codes, with the scale that they share.
    fn blocks(&self, row: usize, depth: usize) -> impl Iterator<Item = (&[f32], f64)> {
        let [height, width] = self.block;
        let scales = &self.scales[row / height * self.k.div_ceil(width)..];
        let runs = self.codes[row * self.k..][..self.k]
            .chunks(depth)
            .enumerate();
        runs.map(move |(run, codes)| (codes, f64::from(scales[run * depth / width])))
    }
}

/// Each element of a result, and its scaled Σ|a||b|.
pub struct Answers {
    data: Data,
    cols: usize,
    elements: Vec<(f64, f64)>,
}

impl Answers {
    /// `element` is given a row and a column.
    pub fn new(
        data: Data,
        [rows, cols]: [usize; 2],
        element: impl Fn(usize, usize) -> (f64, f64) + Sync,
    ) -> Self {
        let indices = (0..rows * cols).into_par_iter().with_min_len(256);
        let elements = indices
            .map(|index| element(index / cols, index % cols))
            .collect();
        Self {
            data,
            cols,
            elements,
        }
    }

    /// The result.
    pub fn exact(&self) -> Vec<f64> {
        self.elements.iter().map(|&(value, _)| value).collect()
    }

    /// The result, rounded to `out`: what [`Data::Integers`] must give.
    pub fn rounded(&self, out: DType) -> Vec<f32> {
        let values = self.elements.iter().map(|&(value, _)| value as f32);
        round_to(out, &values.collect::<Vec<_>>())
    }

    /// `got` must be exact for [`Data::Integers`], and otherwise within the output's rounding plus
    /// the error that precise accumulation is allowed.
    pub fn mismatch(&self, got: &[f32], out: DType) -> Option<Mismatch> {
        if self.data == Data::Integers {
            return Mismatch::exact(got, &self.rounded(out), self.cols);
        }
        Mismatch::find(got, &self.exact(), self.cols, |index| {
            let (value, magnitude) = self.elements[index];
            rounding_error(out, value) + ACCUMULATION_ERROR * magnitude
        })
    }
}

/// `values` as `dtype` holds them.
pub fn round_to(dtype: DType, values: &[f32]) -> Vec<f32> {
    download(&upload(&Device::cpu(), values, dtype, [values.len()]))
}

/// The most that rounding to f32, and then to `dtype`, can move `value`.
pub fn rounding_error(dtype: DType, value: f64) -> f64 {
    let (precision, least_normal) = match dtype {
        DType::F32 => (24, -126),
        DType::F16 => (11, -14),
        DType::BF16 => (8, -126),
        _ => panic!("{dtype} output is tested on exact data"),
    };
    value.abs().max(2f64.powi(least_normal)) * (2f64.powi(-precision) + 2f64.powi(-24))
}
