//! Seeded data, and ways to compare results.

use std::fmt::Debug;

use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor};
use fp8_candle::{Activations, Granularity};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

pub const HIGH_PRECISION: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const PER_TOKEN: Activations = Activations::Dynamic(Granularity::PerRow);

/// Standard normal f32 values, the same on every device.
pub fn normal(seed: u64, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
    let (random, shape) = (SmallRng::seed_from_u64(seed), shape.into());
    let values = random.sample_iter(StandardNormal).take(shape.elem_count());
    Ok(Tensor::from_vec(
        values.collect::<Vec<f32>>(),
        shape,
        device,
    )?)
}

/// An f32 layer with a bias.
pub fn layer(inputs: usize, outputs: usize, device: &Device) -> Result<candle_nn::Linear> {
    let bias = (normal(2, outputs, device)? * (inputs as f64).sqrt())?;
    Ok(candle_nn::Linear::new(
        normal(1, (outputs, inputs), device)?,
        Some(bias),
    ))
}

/// The exact values, in row-major order.
pub fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    let tensor = tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
    Ok(tensor.flatten_all()?.to_vec1()?)
}

/// The ratio of signal to noise of `got`, in dB.
pub fn sqnr(reference: &Tensor, got: &Tensor) -> Result<f64> {
    assert_eq!(reference.dims(), got.dims());
    let (mut signal, mut noise) = (0.0, 0.0);
    for (reference, got) in values(reference)?.into_iter().zip(values(got)?) {
        signal += f64::from(reference).powi(2);
        noise += f64::from(reference - got).powi(2);
    }
    Ok(10.0 * (signal / noise).log10())
}

#[track_caller]
pub fn assert_error<T: Debug>(result: candle_core::Result<T>, words: &[&str]) {
    let message = result.expect_err("it is refused").to_string();
    assert!(
        words.iter().all(|word| message.contains(word)),
        "{words:?}: {message}"
    );
}
