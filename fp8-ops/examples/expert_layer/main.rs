//! One mixture-of-experts layer in one graph, whose routing changes between replays.
//!
//! Each result is held against the layer in f32. Without a GPU, the same ops run on the CPU.

mod layer;
mod routing;

use std::error::Error;

use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow};
use fp8_ops::{DType, Device, Stream, Tensor};
use layer::ExpertLayer;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use routing::{Choice, DeviceRouting, route};

const TOKENS: usize = 200;
const EXPERTS: usize = 8;
/// The experts that each token goes to.
const CHOICES: usize = 2;
const HIDDEN: usize = 384;
const INNER: usize = 256;

/// One rounding to E4M3 leaves about 31.5 dB. Six reach each output, one for each operand of the
/// gate, the up and the down projection, and cost 7.8 dB together.
const LEAST_SQNR: f32 = 22.0;

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::cuda(0).unwrap_or_else(|reason| {
        println!("{reason}");
        Device::cpu()
    });
    println!(
        "{TOKENS} tokens, each to {CHOICES} of {EXPERTS} experts, on {}",
        device.name()
    );

    let mut random = SmallRng::seed_from_u64(0);
    let model = Model::new(&mut random);
    let routings = [
        ("even", route(&mut random, EXPERTS, 0.0)),
        ("all to two experts", route(&mut random, 2, 0.0)),
        ("a third dropped", route(&mut random, EXPERTS, 1.0 / 3.0)),
    ]
    .map(|(name, choices)| (name, model.forward(&choices), choices));

    let x = Tensor::from_slice(&device, &model.x, [TOKENS, HIDDEN])?;
    let gate_up = Tensor::from_slice(&device, &model.gate_up, [EXPERTS, 2 * INNER, HIDDEN])?;
    let down = Tensor::from_slice(&device, &model.down, [EXPERTS, HIDDEN, INNER])?;
    let mut routing = DeviceRouting::new(&device)?;
    let mut out = Tensor::zeros(&device, DType::F32, [TOKENS, HIDDEN])?;
    let stream = Stream::new(&device)?;

    for (scales, granularities) in [("row", [PerRow; 2]), ("block", [Group1x128, Block128x128])] {
        let mut layer = ExpertLayer::new(&device, [&gate_up, &down], granularities)?;
        // The weights were quantized on the default stream.
        stream.wait_for(&device.default_stream())?;
        let graph = (!device.is_cpu())
            .then(|| device.capture(|stream| layer.forward(stream, &x, &routing, &mut out)))
            .transpose()?;

        for (name, expected, choices) in &routings {
            routing.set(choices)?;
            match &graph {
                Some(graph) => graph.launch(&stream)?,
                None => layer.forward(&stream, &x, &routing, &mut out)?,
            }
            let quality = sqnr(expected, &out.to_vec()?);
            println!("{scales:>5} scales, {name:<18}  {quality:.1} dB");
            if quality.is_nan() || quality < LEAST_SQNR {
                return Err(format!("that is under {LEAST_SQNR} dB").into());
            }
        }
    }
    Ok(())
}

/// The tokens and the weights, unquantized, on the host.
struct Model {
    x: Vec<f32>,
    gate_up: Vec<f32>,
    down: Vec<f32>,
}

impl Model {
    fn new(random: &mut SmallRng) -> Self {
        // Sizes vary between runs of 128, so that a scale in the wrong place would show.
        let mut values = |len: usize, size: f32| {
            let value = |index| random.random_range(-size..size) * (1 + index / 128 % 5) as f32;
            (0..len).map(value).collect()
        };
        Self {
            x: values(TOKENS * HIDDEN, 0.5),
            gate_up: values(EXPERTS * 2 * INNER * HIDDEN, 0.03),
            down: values(EXPERTS * HIDDEN * INNER, 0.03),
        }
    }

    fn forward(&self, choices: &[Choice]) -> Vec<f32> {
        let mut out = vec![0.0; TOKENS * HIDDEN];
        for (index, choice) in choices.iter().enumerate() {
            let Some(expert) = choice.expert else {
                continue;
            };
            let start = index / CHOICES * HIDDEN;
            let gate_up = project(&self.gate_up, expert, &self.x[start..][..HIDDEN]);
            let (gate, up) = gate_up.split_at(INNER);
            let silu_mul = |(gate, up): (&f32, &f32)| gate / (1.0 + (-gate).exp()) * up;
            let activated = Vec::from_iter(gate.iter().zip(up).map(silu_mul));
            for (sum, value) in out[start..]
                .iter_mut()
                .zip(project(&self.down, expert, &activated))
            {
                *sum += choice.weight * value;
            }
        }
        out
    }
}

/// One expert's matrix, times `x`.
fn project(weights: &[f32], expert: usize, x: &[f32]) -> Vec<f32> {
    let size = weights.len() / EXPERTS;
    let dot = |row: &[f32]| row.iter().zip(x).map(|(weight, x)| weight * x).sum();
    weights[expert * size..][..size]
        .chunks(x.len())
        .map(dot)
        .collect()
}

fn sqnr(expected: &[f32], got: &[f32]) -> f32 {
    let signal: f32 = expected.iter().map(|value| value * value).sum();
    let noise: f32 = expected.iter().zip(got).map(|(a, b)| (a - b).powi(2)).sum();
    10.0 * (signal / noise).log10()
}
