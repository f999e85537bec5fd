//! Times a decode step at Llama-8B's shape, with random weights, against a copy's bandwidth.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cudarc::driver::CudaStream;
use fp8_decoder::{Block, Config, Decoder, Model, open_stream};
use fp8_ops::linear::{Activations, FrozenLinear};
use fp8_ops::{Device, Granularity, Tensor, bf16};

const LLAMA_8B: &str = r#"{
    "model_type": "llama", "hidden_act": "silu", "vocab_size": 128256, "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 500000
}"#;
/// The timed steps follow this many tokens.
const PROMPT: usize = 64;
const STEPS: usize = 32;

fn main() -> Result<()> {
    let stream = open_stream(0)?;
    let cudarc = Arc::clone(stream.as_cudarc().context("the stream must be cudarc's")?);
    let copy = copy_bandwidth(&cudarc)?;
    println!(
        "{}: a copy moves {:.0} GB/s",
        stream.device().name(),
        copy / 1e9
    );

    let model = random_model(stream.device())?;
    let layers = model.blocks.iter().flat_map(Block::layers);
    let codes: usize = layers.map(|layer| layer.weight().codes().len()).sum();
    let bytes = (codes + model.head.weight().len() * size_of::<bf16>()) as f64;

    let mut decoder = Decoder::new(model, stream, PROMPT + 2 * STEPS)?;
    (0..PROMPT).try_for_each(|token| decoder.read(token as u32))?;
    ensure!(decoder.logits()?.iter().all(|logit| logit.is_finite()));
    for (name, reads_logits) in [("a step", false), ("with its logits on the host", true)] {
        let seconds = median_seconds(STEPS, || {
            decoder.read(1)?;
            match reads_logits {
                true => decoder.logits().map(drop),
                false => Ok(cudarc.synchronize()?),
            }
        })?;
        let (micros, share) = (seconds * 1e6, 100.0 * bytes / seconds / copy);
        println!(
            "{name}: {micros:.0} µs for {:.2} GB, {share:.1}% of a copy",
            bytes / 1e9
        );
    }
    Ok(())
}

/// The bytes a second that a large copy reads and writes together.
fn copy_bandwidth(cudarc: &Arc<CudaStream>) -> Result<f64> {
    const BYTES: usize = 4 << 30;
    let (from, mut to) = (cudarc.alloc_zeros::<u8>(BYTES)?, cudarc.alloc_zeros(BYTES)?);
    let seconds = median_seconds(21, || {
        cudarc.memcpy_dtod(&from, &mut to)?;
        Ok(cudarc.synchronize()?)
    })?;
    Ok(2.0 * BYTES as f64 / seconds)
}

fn median_seconds(runs: usize, mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let time = |_| {
        let start = Instant::now();
        run().map(|()| start.elapsed())
    };
    let mut times = (0..runs).map(time).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[runs / 2].as_secs_f64())
}

/// Every block has the same values, in memory of its own.
fn random_model(device: &Device) -> Result<Model> {
    let config = Config::parse(LLAMA_8B)?;
    let (width, inner) = (config.hidden_size, config.intermediate_size);
    let [heads, kv_heads, size] = config.heads();

    let value = |_| bf16::from_f32((fastrand::f32() - 0.5) / 16.0);
    let values =
        Vec::from_iter((0..1_000_003).map(value)).repeat(config.vocab_size * width / 1_000_000 + 1);
    let random = |rows, cols| Tensor::from_slice(device, &values[..rows * cols], [rows, cols]);
    let ones = || Tensor::from_slice(device, &vec![bf16::ONE; width], [width]);
    let per_token = Activations::Dynamic(Granularity::PerRow);
    let linear = |weight| FrozenLinear::quantize(weight, None, per_token);

    let (qkv, out) = (
        random((heads + 2 * kv_heads) * size, width)?,
        random(width, width)?,
    );
    let (gate_up, down) = (random(2 * inner, width)?, random(width, inner)?);
    let block = |_| {
        Ok(Block {
            attention_norm: ones()?,
            qkv: linear(&qkv)?,
            out: linear(&out)?,
            mlp_norm: ones()?,
            gate_up: linear(&gate_up)?,
            down: linear(&down)?,
        })
    };
    let head = random(config.vocab_size, width)?;
    Ok(Model {
        embedding: None,
        blocks: (0..config.num_hidden_layers)
            .map(block)
            .collect::<Result<_>>()?,
        norm: ones()?,
        head: FrozenLinear::new(head, None, Activations::Unquantized)?,
        config,
    })
}
