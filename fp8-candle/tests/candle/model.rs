//! The example's models, against transformers. `tests/models/make.py` wrote them and their logits.

#[path = "../../examples/generate/model/mod.rs"]
mod example;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::{DType, Device, Tensor, safetensors};
use fp8_candle::Bridge;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoint::{self, Tensors};
use crate::data::sqnr;
use example::{Config, Model, Options};

on_each_device!(
    unquantized_models_give_the_logits_of_transformers,
    fp8_models_are_near_transformers_and_not_the_same,
    fp8_models_give_the_logits_of_the_cpu_at_once_and_token_by_token,
    a_forgotten_text_leaves_no_trace,
);

const FAMILIES: [&str; 3] = ["llama", "qwen3", "qwen3_moe"];

struct Case {
    folder: PathBuf,
    tokens: Vec<u32>,
    logits: Tensor,
}

impl Case {
    fn new(family: &str) -> Result<Self> {
        let folder = Path::new("tests/models").join(family);
        let file = safetensors::load(folder.with_extension("safetensors"), &Device::Cpu)?;
        Ok(Self {
            folder,
            tokens: file["tokens"].to_dtype(DType::U32)?.to_vec1()?,
            logits: file["logits"].clone(),
        })
    }

    fn config(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(
            self.folder.join("config.json"),
        )?)?)
    }

    fn quantized(&self) -> Result<TempDir> {
        let mut tensors = Tensors::new();
        for (name, tensor) in
            safetensors::load(self.folder.join("model.safetensors"), &Device::Cpu)?
        {
            tensors.insert(name, tensor.to_dtype(DType::F32)?);
        }
        checkpoint::write_quantized(&tensors, &self.config()?)
    }

    fn options(&self, device: &Device) -> Options {
        Options {
            device: device.clone(),
            dtype: DType::F32,
            capacity: self.tokens.len(),
            quantize: false,
        }
    }

    /// Reads `first` tokens at once, and then `step` at a time.
    fn read(&self, folder: &Path, options: &Options, first: usize, step: usize) -> Result<Tensor> {
        let (mut model, (first, rest)) =
            (Model::open(folder, options)?, self.tokens.split_at(first));
        let parts = [first].into_iter().chain(rest.chunks(step));
        let logits = parts.map(|tokens| model.read(tokens, tokens.len()));
        Ok(Tensor::cat(&logits.collect::<Result<Vec<_>>>()?, 0)?)
    }

    fn read_at_once(&self, folder: &Path, options: &Options) -> Result<Tensor> {
        self.read(folder, options, self.tokens.len(), 1)
    }
}

fn unquantized_models_give_the_logits_of_transformers(bridge: &Bridge) -> Result<()> {
    for family in FAMILIES {
        let case = Case::new(family)?;
        for (first, step) in [(case.tokens.len(), 1), (5, 270), (265, 1)] {
            let logits = case.read(&case.folder, &case.options(bridge.device()), first, step)?;
            let sqnr = sqnr(&case.logits, &logits)?;
            println!("{family}, {first} tokens and then {step} at a time: {sqnr:.1} dB");
            assert!(sqnr >= 90.0);
        }
    }
    Ok(())
}

fn fp8_models_are_near_transformers_and_not_the_same(bridge: &Bridge) -> Result<()> {
    for family in FAMILIES {
        let case = Case::new(family)?;
        let (quantized, mut options) = (case.quantized()?, case.options(bridge.device()));
        for (folder, quantize) in [(quantized.path(), false), (&case.folder, true)] {
            options.quantize = quantize;
            let sqnr = sqnr(&case.logits, &case.read_at_once(folder, &options)?)?;
            println!("{family}, quantized as it loads: {quantize}: {sqnr:.1} dB");
            // One FP8 layer leaves 28 dB, and the errors of a model's layers add up.
            assert!((20.0..28.0).contains(&sqnr));
        }
    }
    Ok(())
}

fn fp8_models_give_the_logits_of_the_cpu_at_once_and_token_by_token(bridge: &Bridge) -> Result<()> {
    // candle multiplies bf16 on a GPU alone.
    let half = if bridge.device().is_cpu() {
        DType::F16
    } else {
        DType::BF16
    };
    for family in FAMILIES {
        let case = Case::new(family)?;
        let (folder, mut options) = (case.quantized()?, case.options(bridge.device()));
        let expected = case.read_at_once(folder.path(), &case.options(&Device::Cpu))?;
        // Rounding an activation to 16 bits changes some of its codes, each by a whole step.
        for (dtype, first, step, least) in [
            (DType::F32, 250, 1, 30.0),
            (half, case.tokens.len(), 1, 20.0),
            (half, 210, 7, 20.0),
        ] {
            options.dtype = dtype;
            let sqnr = sqnr(&expected, &case.read(folder.path(), &options, first, step)?)?;
            println!(
                "{family} in {dtype:?}, {first} tokens and then {step} at a time: {sqnr:.1} dB"
            );
            assert!(sqnr >= least);
        }
    }
    Ok(())
}

fn a_forgotten_text_leaves_no_trace(bridge: &Bridge) -> Result<()> {
    let case = Case::new("llama")?;
    let mut model = Model::open(&case.folder, &case.options(bridge.device()))?;
    model.predict(&case.tokens[100..])?;
    for count in 1..8 {
        model.forget();
        let expected: u32 = case.logits.get(count - 1)?.argmax(0)?.to_scalar()?;
        assert_eq!(model.predict(&case.tokens[..count])?, expected);
    }
    Ok(())
}

#[test]
fn a_config_of_transformers_4_means_the_same() -> Result<()> {
    let frequencies = |config: &Value| Config::parse(&config.to_string())?.frequencies();
    for family in FAMILIES {
        let config = Case::new(family)?.config()?;
        let mut old = config.clone();
        let mut rope = old
            .as_object_mut()
            .and_then(|it| it.remove("rope_parameters"))
            .expect("it has them");
        old["rope_theta"] = rope["rope_theta"].take();
        old["rope_scaling"] = if family == "llama" { rope } else { Value::Null };
        assert_eq!(frequencies(&old)?, frequencies(&config)?);
    }
    Ok(())
}

#[test]
fn a_config_that_would_give_wrong_logits_is_refused() -> Result<()> {
    for (key, value, word) in [
        ("model_type", json!("gemma"), "gemma"),
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("use_sliding_window", json!(true), "sliding"),
        (
            "rope_parameters",
            json!({"rope_type": "yarn", "rope_theta": 1e4}),
            "yarn",
        ),
    ] {
        let mut config = Case::new("qwen3")?.config()?;
        config[key] = value;
        let result = Config::parse(&config.to_string()).and_then(|config| config.frequencies());
        assert!(
            result.is_err_and(|error| error.to_string().contains(word)),
            "{key}"
        );
    }
    Ok(())
}

#[cfg(not(feature = "cuda"))]
#[path = "../../examples/generate/gpu.rs"]
mod gpu;

/// The release's manual runs the example with neither `cuda` nor `--cpu`.
#[cfg(not(feature = "cuda"))]
#[test]
fn without_cuda_the_example_runs_on_the_cpu() -> anyhow::Result<()> {
    assert!(gpu::open()?.is_cpu());
    Ok(())
}
