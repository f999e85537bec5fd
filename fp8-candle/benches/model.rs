//! Benchmarks the example's model against its own bf16 form, at Llama-8B's shape with random weights.
//!
//! Both run eagerly, and the host reads each token, so this is the time that a user waits. Both have
//! q, k and v in one layer, and a head of bf16. `--defaults` leaves candle's device as it opens.

#[path = "../examples/generate/gpu.rs"]
mod gpu;
#[path = "../examples/generate/model/mod.rs"]
#[expect(dead_code, reason = "no files are loaded")]
mod model;
mod timing;

use std::env;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use model::{Config, Fp8Layers, Model};
use timing::{medians, sqnr_db};

const LLAMA_8B: &str = r#"{
    "model_type": "llama", "hidden_act": "silu", "vocab_size": 128256, "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": false
}"#;
const PREFILL: usize = 2048;
/// Decoding begins after this many tokens, and takes `STEPS` steps.
const CONTEXT: usize = 256;
const STEPS: usize = 32;
/// The errors of 128 FP8 layers add up, but unrelated logits would give −3 dB.
const MIN_SQNR_DB: f32 = 10.0;

/// Norms of ones, an embedding of unit variance, and layers that add a smaller signal to it.
struct Random;

impl SimpleBackend for Random {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let deviation = match shape.rank() {
            1 => return Tensor::ones(shape, dtype, device),
            _ if name.contains("embed_tokens") => 1f32,
            _ => 0.01,
        };
        Tensor::randn(0.0, deviation, shape, device)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        bail!("the shape of `{name}` is not known")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        name.ends_with(".weight")
    }
}

/// The milliseconds of a prefill.
fn prefill(model: &mut Model, text: &[u32]) -> Result<f32> {
    model.forget();
    let start = Instant::now();
    model.predict(text)?;
    Ok(start.elapsed().as_secs_f32() * 1e3)
}

/// The milliseconds of one step of decoding.
fn decode(model: &mut Model, text: &[u32]) -> Result<f32> {
    model.forget();
    let mut token = model.predict(&text[..CONTEXT])?;
    let start = Instant::now();
    for _ in 0..STEPS {
        token = model.predict(&[token])?;
    }
    Ok(start.elapsed().as_secs_f32() * 1e3 / STEPS as f32)
}

/// The milliseconds that the host takes to queue such a step. Near the step's own, they bound it.
fn queue(model: &mut Model, text: &[u32]) -> Result<f32> {
    model.forget();
    model.predict(&text[..CONTEXT])?;
    let mut total = Duration::ZERO;
    for &token in &text[..STEPS] {
        let start = Instant::now();
        let logits = model.read(&[token], 1)?;
        total += start.elapsed();
        logits.device().synchronize()?;
    }
    Ok(total.as_secs_f32() * 1e3 / STEPS as f32)
}

fn main() -> Result<()> {
    let device = match env::args().any(|arg| arg == "--defaults") {
        true => Device::new_cuda(0)?,
        false => gpu::open()?,
    };
    let config = Config::parse(LLAMA_8B)?;
    let load = |fp8| {
        device.set_seed(0)?;
        let tensors = VarBuilder::from_backend(Box::new(Random), DType::BF16, device.clone());
        Model::load(&config, tensors, fp8, PREFILL)
    };
    let mut models = [load(Fp8Layers::None)?, load(Fp8Layers::All)?];
    let text = Vec::from_iter((0..PREFILL as u32).map(|i| i * 61));

    let [expected, logits] = models.each_mut().map(|model| model.read(&text, 16));
    let sqnr = sqnr_db(&expected?, &logits?)?;
    println!("the logits agree to {sqnr:.1} dB");
    println!("case,bf16_ms,fp8_ms,speedup");
    for (case, time) in [
        ("decode", decode as fn(&mut _, &_) -> _),
        ("prefill", prefill),
        ("queuing a step", queue),
    ] {
        let [bf16, fp8] = medians(|side| time(&mut models[side], &text))?;
        println!("{case},{bf16:.2},{fp8:.2},{:.2}", bf16 / fp8);
    }
    ensure!(sqnr >= MIN_SQNR_DB, "the FP8 model is wrong");
    Ok(())
}
