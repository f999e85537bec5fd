//! Runs one layer in FP8, times it, and compares it with the unquantized product.

use std::time::Instant;

use fp8_ops::{
    DType, Device, Format, Granularity, MatmulOptions, MatmulProblem, Result, Stream, Tensor,
    Workspace, bf16, quantize, scaled_mm_into,
};
use fp8_sparse::{prune, sparse_mm_into, sparse_mm_problem, sparsify};
use rayon::prelude::*;

use crate::layer::{Layer, normal};

/// The unquantized product is made on the host. All rows are drawn alike, so a few suffice.
pub const CHECKED_TOKENS: usize = 128;
const CALLS_IN_GRAPH: u32 = 50;
const SPARSE_K_MULTIPLE: usize = 32;

pub struct Measurement {
    pub kernel: String,
    pub seconds: f64,
    /// Against the unquantized product with the weight that ran, pruned or not.
    pub sqnr_db: f64,
    /// The unquantized product with the pruned weight, against that with the whole one.
    pub pruning_sqnr_db: Option<f64>,
}

pub fn measure(device: &Device, layer: &Layer, tokens: usize, sparse: bool) -> Result<Measurement> {
    let [n, width] = layer.shape;
    let k = width.next_multiple_of(if sparse { SPARSE_K_MULTIPLE } else { 1 });
    let input = pad_rows(&normal(tokens * width, 2), width, k);
    let weight = pad_rows(&layer.weight, width, k);
    let x = Tensor::from_slice(device, &input, [tokens, k])?;
    let w = Tensor::from_slice(device, &weight, [n, k])?;
    let xq = quantize(&x, Format::E4M3, Granularity::PerRow)?;

    let options = MatmulOptions::new(DType::BF16).pad_k(true);
    let describe = if sparse {
        sparse_mm_problem
    } else {
        MatmulProblem::new
    };
    let problem = describe([tokens, n, k], [Format::E4M3; 2], &options);
    let mut workspace = Workspace::new(device, problem.workspace_size(device)?)?;
    let mut y = Tensor::zeros(device, DType::BF16, [tokens, n])?;
    let seconds = if sparse {
        let wq = sparsify(&w, Format::E4M3)?;
        time(device, |stream| {
            sparse_mm_into(stream, &xq, &wq, &options, &mut y, &mut workspace)
        })
    } else {
        let wq = quantize(&w, Format::E4M3, Granularity::PerRow)?;
        time(device, |stream| {
            scaled_mm_into(stream, &xq, &wq, &options, &mut y, &mut workspace)
        })
    }?;

    let checked = &input[..tokens.min(CHECKED_TOKENS) * k];
    let whole = product(checked, &weight, k);
    let pruned = match sparse {
        true => Some(product(checked, &prune(&w)?.to_vec()?, k)),
        false => None,
    };
    let output = y.to_vec()?.into_iter().map(bf16::to_f32);
    Ok(Measurement {
        kernel: problem
            .plan(device)?
            .map_or("emulation", |plan| plan.name())
            .to_owned(),
        seconds,
        sqnr_db: sqnr_db(pruned.as_ref().unwrap_or(&whole), output),
        pruning_sqnr_db: pruned.map(|pruned| sqnr_db(&whole, pruned)),
    })
}

/// Rows of `width` values, each filled with zeros to `padded`.
fn pad_rows(values: &[f32], width: usize, padded: usize) -> Vec<f32> {
    let mut rows = vec![0.0; values.len() / width * padded];
    for (row, values) in rows.chunks_mut(padded).zip(values.chunks(width)) {
        row[..width].copy_from_slice(values);
    }
    rows
}

/// The seconds that one call takes. A GPU replays a graph, so that the host's cost of launching is
/// left out.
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

/// `input · weightᵀ`, for rows of `k` values.
fn product(input: &[f32], weight: &[f32], k: usize) -> Vec<f32> {
    let tokens = input.len() / k;
    // With the tokens innermost, the sums are independent and the compiler vectorizes them.
    let by_feature = transpose(input, k);
    let by_output: Vec<f32> = (weight.par_chunks(k))
        .flat_map_iter(|weights| {
            let mut sums = vec![0.0; tokens];
            for (weight, values) in weights.iter().zip(by_feature.chunks(tokens)) {
                sums.iter_mut()
                    .zip(values)
                    .for_each(|(sum, value)| *sum += weight * value);
            }
            sums
        })
        .collect();
    transpose(&by_output, tokens)
}

fn transpose(values: &[f32], cols: usize) -> Vec<f32> {
    (0..cols)
        .flat_map(|col| values[col..].iter().step_by(cols).copied())
        .collect()
}

/// The ratio of signal to noise of `got`, in dB, over its first `exact.len()` values.
fn sqnr_db(exact: &[f32], got: impl IntoIterator<Item = f32>) -> f64 {
    let (mut signal, mut noise) = (0.0, 0.0);
    for (&exact, got) in exact.iter().zip(got) {
        signal += f64::from(exact).powi(2);
        noise += (f64::from(exact) - f64::from(got)).powi(2);
    }
    if noise == 0.0 {
        f64::INFINITY
    } else {
        10.0 * (signal / noise).log10()
    }
}
