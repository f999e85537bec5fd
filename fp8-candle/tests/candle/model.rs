//! The example's model, at a small size.

#[path = "../../examples/generate/llama.rs"]
mod llama;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use fp8_candle::Bridge;
use serde_json::{Value, json};

use crate::checkpoint::{self, Tensors};
use crate::data::{normal, sqnr};
use llama::Llama;

on_each_device!(gives_the_logits_of_the_cpu_at_once_and_token_by_token);

const VOCABULARY: usize = 320;
const WIDTH: usize = 192;
const INNER: usize = 512;
const KEY_WIDTH: usize = 64;
const BLOCKS: usize = 3;
const MIN_SQNR_DB: f64 = 20.0;

fn config() -> Value {
    json!({
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": BLOCKS,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e5,
        "tie_word_embeddings": false,
    })
}

/// Each matrix but the embedding keeps the variance of its input, so every block counts.
fn tensors() -> Result<Tensors> {
    let mut matrices = vec![("lm_head".to_owned(), VOCABULARY, WIDTH)];
    let mut norms = vec!["model.norm".to_owned()];
    for block in 0..BLOCKS {
        let name = |part| format!("model.layers.{block}.{part}");
        norms.extend(["input_layernorm", "post_attention_layernorm"].map(name));
        matrices.extend([
            (name("self_attn.q_proj"), WIDTH, WIDTH),
            (name("self_attn.k_proj"), KEY_WIDTH, WIDTH),
            (name("self_attn.v_proj"), KEY_WIDTH, WIDTH),
            (name("self_attn.o_proj"), WIDTH, WIDTH),
            (name("mlp.gate_proj"), INNER, WIDTH),
            (name("mlp.up_proj"), INNER, WIDTH),
            (name("mlp.down_proj"), WIDTH, INNER),
        ]);
    }
    let embedding = normal(0, (VOCABULARY, WIDTH), &Device::Cpu)?;
    let mut tensors = Tensors::from([("model.embed_tokens.weight".to_owned(), embedding)]);
    for (seed, (name, rows, cols)) in (1..).zip(matrices) {
        let weight = (normal(seed, (rows, cols), &Device::Cpu)? / (cols as f64).sqrt())?;
        tensors.insert(format!("{name}.weight"), weight);
    }
    for name in norms {
        let ones = Tensor::ones(WIDTH, DType::F32, &Device::Cpu)?;
        tensors.insert(format!("{name}.weight"), ones);
    }
    Ok(tensors)
}

fn text() -> Vec<u32> {
    (0..40).map(|i| i * i * 7 % VOCABULARY as u32).collect()
}

fn gives_the_logits_of_the_cpu_at_once_and_token_by_token(bridge: &Bridge) -> Result<()> {
    let (folder, text) = (checkpoint::write_quantized(&tensors()?, &config())?, text());
    let expected = Llama::load(folder.path(), &Device::Cpu, DType::F32)?.read(&text)?;

    // candle multiplies bf16 on a GPU alone.
    let device = bridge.device();
    let half = if device.is_cpu() {
        DType::F16
    } else {
        DType::BF16
    };
    for (dtype, step) in [(DType::F32, 1), (half, text.len()), (half, 7)] {
        let mut model = Llama::load(folder.path(), device, dtype)?;
        let parts = text.chunks(step).map(|tokens| model.read(tokens));
        let sqnr = sqnr(
            &expected,
            &Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?,
        )?;
        println!("{dtype:?} on {device:?}, {step} tokens at a time: {sqnr:.1} dB");
        assert!(sqnr >= MIN_SQNR_DB);
    }
    Ok(())
}

#[test]
fn is_near_the_unquantized_model_and_not_the_same() -> Result<()> {
    let (tensors, config) = (tensors()?, config());
    let logits = |folder: tempfile::TempDir| {
        Llama::load(folder.path(), &Device::Cpu, DType::F32)?.read(&text())
    };
    let original = logits(checkpoint::write(&tensors, &config)?)?;
    let sqnr = sqnr(
        &original,
        &logits(checkpoint::write_quantized(&tensors, &config)?)?,
    )?;
    // One FP8 layer leaves 28 dB, and the errors of the model's 21 add up.
    assert!((15.0..28.0).contains(&sqnr), "{sqnr} dB");
    Ok(())
}
