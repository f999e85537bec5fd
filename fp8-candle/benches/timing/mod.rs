//! How the benchmarks compare two sides.

use anyhow::Result;
use candle_core::{DType, Tensor};

const ROUNDS: usize = 7;

/// The ratio of signal to noise of a matrix, in dB.
pub fn sqnr_db(reference: &Tensor, got: &Tensor) -> Result<f32> {
    let (reference, got) = (reference.to_dtype(DType::F32)?, got.to_dtype(DType::F32)?);
    let power = |x: &Tensor| x.sqr()?.sum(1)?.sum_all()?.to_scalar::<f32>();
    Ok(10.0 * (power(&reference)? / power(&(&reference - got)?)?).log10())
}

/// The median times of sides 0 and 1. They take turns to go first, since the card throttles as it warms.
pub fn medians(mut time: impl FnMut(usize) -> Result<f32>) -> Result<[f32; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..ROUNDS {
        for side in [round % 2, 1 - round % 2] {
            times[side].push(time(side)?);
        }
    }
    Ok(times.map(|mut times| {
        times.sort_by(f32::total_cmp);
        times[ROUNDS / 2]
    }))
}
