//! The decoder on a small model with random weights.

use std::fs;
use std::path::Path;

use anyhow::Result;
use fp8_checkpoint::{Activations, Layout, Writer};
use fp8_decoder::{Decoder, Model};
use fp8_ops::{Device, Format, Granularity, Stream, Tensor, bf16, quantize};
use serde_json::Value;
use tempfile::TempDir;

const CONFIG: &str = r#"{
    "model_type": "llama", "hidden_act": "silu", "vocab_size": 96, "hidden_size": 256,
    "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "tie_word_embeddings": true
}"#;
const LAYERS: [(&str, [usize; 2]); 7] = [
    ("self_attn.q_proj", [256, 256]),
    ("self_attn.k_proj", [128, 256]),
    ("self_attn.v_proj", [128, 256]),
    ("self_attn.o_proj", [256, 256]),
    ("mlp.gate_proj", [384, 256]),
    ("mlp.up_proj", [384, 256]),
    ("mlp.down_proj", [256, 384]),
];

type Scheme = (Granularity, Activations);
const PER_ROW: Scheme = (
    Granularity::PerRow,
    Activations::Dynamic(Granularity::PerRow),
);
const BLOCKS: Scheme = (
    Granularity::Block128x128,
    Activations::Dynamic(Granularity::Group1x128),
);
const WEIGHT_ONLY: Scheme = (Granularity::PerRow, Activations::Unquantized);

/// The same model for every scheme.
fn write_model((granularity, activations): Scheme) -> Result<TempDir> {
    let (cpu, mut rng) = (Device::cpu(), fastrand::Rng::with_seed(1));
    let mut random = |[rows, cols]: [usize; 2], width: f32| {
        let values = (0..rows * cols).map(|_| bf16::from_f32((rng.f32() - 0.5) * width));
        Tensor::from_slice(&cpu, &Vec::from_iter(values), [rows, cols])
    };
    let (embedding, ones) = (
        random([96, 256], 2.0)?,
        Tensor::from_slice(&cpu, &[1f32; 256], [256])?,
    );
    let mut weights = Vec::new();
    for block in 0..2 {
        for (part, shape) in LAYERS {
            let weight = quantize(&random(shape, 0.125)?, Format::E4M3, granularity)?;
            weights.push((format!("model.layers.{block}.{part}"), weight));
        }
    }

    let mut writer = Writer::new(Layout::CompressedTensors, CONFIG)?;
    writer.tensor("model.embed_tokens.weight", &embedding)?;
    writer.tensor("model.norm.weight", &ones)?;
    for block in 0..2 {
        for norm in ["input", "post_attention"] {
            writer.tensor(
                &format!("model.layers.{block}.{norm}_layernorm.weight"),
                &ones,
            )?;
        }
    }
    for (name, weight) in &weights {
        writer.layer(name, weight, activations)?;
    }
    let folder = tempfile::tempdir()?;
    writer.replace(true).write(folder.path())?;
    // These are more positions than the kernel's warps fetch at once.
    let tokens = Vec::from_iter((0..140).map(|_| rng.u32(..96)));
    fs::write(folder.path().join("ids.json"), format!("{tokens:?}"))?;
    Ok(folder)
}

fn edit_config(folder: &Path, key: &str, value: impl Into<Value>) -> Result<()> {
    let path = folder.join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
    config[key] = value.into();
    Ok(fs::write(path, config.to_string())?)
}

/// The logits after each token of the folder's `ids.json`.
fn logits(folder: &Path, stream: Stream) -> Result<Vec<f32>> {
    let tokens: Vec<u32> = serde_json::from_slice(&fs::read(folder.join("ids.json"))?)?;
    let model = Model::load(folder, stream.device())?;
    let (mut decoder, mut logits) = (Decoder::new(model, stream, tokens.len())?, Vec::new());
    for token in tokens {
        decoder.read(token)?;
        logits.extend(decoder.logits()?);
    }
    Ok(logits)
}

fn cpu() -> Stream {
    Device::cpu().default_stream()
}

fn decibels(expected: &[f32], actual: &[f32]) -> f32 {
    let signal: f32 = expected.iter().map(|value| value * value).sum();
    let errors = expected.iter().zip(actual).map(|(a, b)| (a - b) * (a - b));
    10.0 * (signal / errors.sum::<f32>()).log10()
}

#[test]
fn the_schemes_agree() -> Result<()> {
    let expected = logits(write_model(WEIGHT_ONLY)?.path(), cpu())?;
    for scheme in [PER_ROW, BLOCKS] {
        let ratio = decibels(&expected, &logits(write_model(scheme)?.path(), cpu())?);
        assert!(ratio > 25.0, "{scheme:?}: {ratio} dB");
    }
    Ok(())
}

#[test]
fn bad_tokens_and_models_are_refused() -> Result<()> {
    let (folder, device) = (write_model(PER_ROW)?, Device::cpu());
    let mut decoder = Decoder::new(Model::load(folder.path(), &device)?, cpu(), 1)?;
    let mut refusal = |token| decoder.read(token).err().map(|error| error.to_string());
    assert_eq!(
        refusal(96).as_deref(),
        Some("there is no token 96 among 96")
    );
    assert_eq!(refusal(95), None);
    assert_eq!(
        refusal(95).as_deref(),
        Some("the context of 1 tokens is full")
    );

    edit_config(folder.path(), "model_type", "gemma")?;
    let error = Model::load(folder.path(), &device).err();
    assert!(error.is_some_and(|error| error.to_string().contains("\"gemma\"")));
    Ok(())
}

/// `FP8_DECODER_MODELS` may list the folders of real models to compare as well, each with a text's
/// tokens in `ids.json`.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn the_gpu_gives_the_cpus_logits() -> Result<()> {
    use std::env::{split_paths, var_os};

    // The same weights also make heads of the kernel's largest and smallest sizes.
    let mut written = Vec::new();
    for (scheme, heads) in [
        (PER_ROW, 4),
        (BLOCKS, 4),
        (WEIGHT_ONLY, 2),
        (WEIGHT_ONLY, 32),
    ] {
        let folder = write_model(scheme)?;
        edit_config(folder.path(), "num_attention_heads", heads)?;
        edit_config(folder.path(), "num_key_value_heads", heads / 2)?;
        written.push(folder);
    }
    let mut folders = Vec::from_iter(written.iter().map(|folder| folder.path().to_owned()));
    folders.extend(var_os("FP8_DECODER_MODELS").iter().flat_map(split_paths));
    let mut ratios = Vec::new();
    for folder in folders {
        let actual = logits(&folder, fp8_decoder::open_stream(0)?)?;
        let ratio = decibels(&logits(&folder, cpu())?, &actual);
        println!("{}: {ratio:.1} dB", folder.display());
        ratios.push(ratio);
    }
    assert!(ratios.iter().all(|&ratio| ratio > 30.0), "{ratios:?}");
    Ok(())
}
