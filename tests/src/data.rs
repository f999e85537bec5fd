//! Seeded random data, and copies to and from a device.

use std::ops::RangeInclusive;

use fp8_core::{DType, Device, Tensor, TensorRef, bf16, f16};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use crate::oracle;

/// A seeded source of test data.
pub struct Random(SmallRng);

impl Random {
    /// The same seed gives the same data.
    pub fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed))
    }

    /// Standard normal values.
    pub fn normal(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.0.sample(StandardNormal)).collect()
    }

    /// Uniform values in `low..high`.
    pub fn uniform(&mut self, len: usize, low: f32, high: f32) -> Vec<f32> {
        (0..len).map(|_| self.0.random_range(low..high)).collect()
    }

    /// Uniform whole numbers.
    pub fn integers(&mut self, len: usize, range: RangeInclusive<i32>) -> Vec<f32> {
        (0..len)
            .map(|_| self.0.random_range(range.clone()) as f32)
            .collect()
    }

    /// One size.
    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.0.random_range(range)
    }

    /// One of `choices`.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.random_range(0..choices.len())]
    }

    /// Zeroes any two of each four values.
    pub fn zero_two_of_four(&mut self, values: &mut [f32]) {
        const PAIRS: [[usize; 2]; 6] = [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]];
        for group in values.chunks_exact_mut(4) {
            self.pick(&PAIRS).into_iter().for_each(|at| group[at] = 0.0);
        }
    }

    /// True half of the time.
    pub fn coin(&mut self) -> bool {
        self.0.random()
    }
}

/// A tensor of `values`, rounded to a floating-point `dtype`. FP8 saturates.
pub fn upload(device: &Device, values: &[f32], dtype: DType, shape: impl AsRef<[usize]>) -> Tensor {
    fn convert<T>(values: &[f32], round: impl Fn(f32) -> T) -> Vec<T> {
        values.iter().copied().map(round).collect()
    }
    match (dtype, dtype.format()) {
        (_, Some(format)) => {
            Tensor::from_codes(device, &oracle::encode(format, values), format, shape)
        }
        (DType::F32, _) => Tensor::from_slice(device, values, shape),
        (DType::F16, _) => Tensor::from_slice(device, &convert(values, f16::from_f32), shape),
        (DType::BF16, _) => Tensor::from_slice(device, &convert(values, bf16::from_f32), shape),
        _ => panic!("{dtype} is not a floating-point type"),
    }
    .expect("the upload works")
}

/// The exact values of a floating-point tensor. The oracle decodes FP8.
pub fn download<'a>(tensor: impl Into<TensorRef<'a>>) -> Vec<f32> {
    fn widen<T: fp8_core::Element>(tensor: TensorRef, widen: impl Fn(T) -> f32) -> Vec<f32> {
        let elements = tensor.to_vec().expect("the download works");
        elements.into_iter().map(widen).collect()
    }
    let tensor = tensor.into();
    match (tensor.dtype(), tensor.dtype().format()) {
        (_, Some(format)) => {
            let values = oracle::values(format);
            widen(tensor, |code: u8| values[usize::from(code)])
        }
        (DType::F16, _) => widen(tensor, f16::to_f32),
        (DType::BF16, _) => widen(tensor, bf16::to_f32),
        _ => widen(tensor, |value: f32| value),
    }
}
