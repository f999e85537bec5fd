//! A linear layer's weight, on the host and not quantized.

use std::f32::consts::TAU;

pub struct Layer {
    pub name: String,
    /// Outputs and inputs: N and K.
    pub shape: [usize; 2],
    pub weight: Vec<f32>,
}

impl Layer {
    pub fn random(shape: [usize; 2]) -> Self {
        Self {
            name: "random".to_owned(),
            shape,
            weight: normal(shape[0] * shape[1], 1),
        }
    }
}

/// Standard normal values, by the Box-Muller transform.
pub fn normal(count: usize, seed: u64) -> Vec<f32> {
    // Adjacent seeds give correlated streams, which would flatter a product of the two.
    let mut random = fastrand::Rng::with_seed(seed).fork();
    let mut draw = || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos();
    (0..count).map(|_| draw()).collect()
}
