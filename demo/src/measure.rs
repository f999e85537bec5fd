//! Runs one layer in FP8, times it, and holds it against the unquantized product.

use std::time::Instant;

use fp8_ops::{
    DType, Device, Format, Granularity, MatmulOptions, MatmulProblem, Result, Stream, Tensor,
    Workspace, bf16, quantize, scaled_mm_into,
};
use rayon::prelude::*;

use crate::layer::{Layer, normal};

/// The unquantized product is made on the host. The rows are alike, so these few speak for all.
pub const CHECKED_TOKENS: usize = 128;
const CALLS_IN_GRAPH: u32 = 50;

pub struct Measurement {
    pub kernel: String,
    pub seconds: f64,
    pub sqnr_db: f64,
}

pub fn measure(device: &Device, layer: &Layer, tokens: usize) -> Result<Measurement> {
    let [n, k] = layer.shape;
    let input = normal(tokens * k, 2);
    let x = Tensor::from_slice(device, &input, [tokens, k])?;
    let w = Tensor::from_slice(device, &layer.weight, [n, k])?;
    let xq = quantize(&x, Format::E4M3, Granularity::PerRow)?;
    let wq = quantize(&w, Format::E4M3, Granularity::PerRow)?;

    let options = MatmulOptions::new(DType::BF16).pad_k(true);
    let problem = MatmulProblem::of(&xq, &wq, &options)?;
    let mut workspace = Workspace::new(device, problem.workspace_size(device)?)?;
    let mut y = Tensor::zeros(device, DType::BF16, [tokens, n])?;
    let seconds = time(device, |stream| {
        scaled_mm_into(stream, &xq, &wq, &options, &mut y, &mut workspace)
    })?;

    let checked = tokens.min(CHECKED_TOKENS);
    Ok(Measurement {
        kernel: problem
            .plans(device)?
            .first()
            .map_or("emulation", |plan| plan.name())
            .to_owned(),
        seconds,
        sqnr_db: sqnr_db(&input[..checked * k], layer, &y.to_vec()?),
    })
}

/// Seconds a call. A GPU replays a graph, so that the host's cost of launching is left out.
fn time(device: &Device, mut call: impl FnMut(&Stream) -> Result<()>) -> Result<f64> {
    let stream = device.default_stream();
    let start = Instant::now();
    call(&stream)?;
    if device.is_cpu() {
        return Ok(start.elapsed().as_secs_f64());
    }
    let graph = device.capture(|stream| (0..CALLS_IN_GRAPH).try_for_each(|_| call(stream)))?;
    let replay = || -> Result<f64> {
        let start = Instant::now();
        graph.launch(&stream)?;
        stream.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / f64::from(CALLS_IN_GRAPH))
    };
    // The first replay also uploads the graph.
    replay()?;
    replay()
}

/// How far `input · weightᵀ` stands above the error in the same rows of `output`.
fn sqnr_db(input: &[f32], layer: &Layer, output: &[bf16]) -> f64 {
    let [n, k] = layer.shape;
    let tokens = input.len() / k;
    // With the tokens innermost, the sums are independent and the compiler vectorizes them.
    let by_feature: Vec<f32> = (0..k)
        .flat_map(|i| input[i..].iter().step_by(k).copied())
        .collect();
    let powers = layer
        .weight
        .par_chunks(k)
        .enumerate()
        .flat_map_iter(|(column, weights)| {
            let mut exact = vec![0.0; tokens];
            for (weight, values) in weights.iter().zip(by_feature.chunks(tokens)) {
                exact
                    .iter_mut()
                    .zip(values)
                    .for_each(|(sum, value)| *sum += weight * value);
            }
            let pairs = exact
                .into_iter()
                .map(f64::from)
                .zip(output[column..].iter().step_by(n));
            pairs.map(|(exact, got)| (exact.powi(2), (exact - got.to_f64()).powi(2)))
        });
    let (signal, noise) = powers.reduce(|| (0.0, 0.0), |a, b| (a.0 + b.0, a.1 + b.1));
    if noise == 0.0 {
        f64::INFINITY
    } else {
        10.0 * (signal / noise).log10()
    }
}
