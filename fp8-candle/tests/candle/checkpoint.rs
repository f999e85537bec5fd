//! Writes model folders, laid out as `fp8 quantize` lays them out.

use std::collections::HashMap;
use std::fs;

use anyhow::Result;
use candle_core::{DType, Tensor, safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

pub type Tensors = HashMap<String, Tensor>;

pub fn write(tensors: &Tensors, config: &Value) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    safetensors::save(tensors, folder.path().join("model.safetensors"))?;
    fs::write(folder.path().join("config.json"), config.to_string())?;
    Ok(folder)
}

/// Gives each `*_proj.weight` E4M3 codes and a scale for each row, by candle's own arithmetic.
pub fn write_quantized(tensors: &Tensors, config: &Value) -> Result<TempDir> {
    let mut quantized = tensors.clone();
    for (name, weight) in tensors
        .iter()
        .filter(|(name, _)| name.ends_with("_proj.weight"))
    {
        let scales = (weight.abs()?.max_keepdim(1)? / 448.0)?;
        quantized.insert(
            name.clone(),
            weight.broadcast_div(&scales)?.to_dtype(DType::F8E4M3)?,
        );
        quantized.insert(format!("{name}_scale"), scales);
    }
    let scheme = |strategy, dynamic| json!({"type": "float", "num_bits": 8, "symmetric": true, "strategy": strategy, "dynamic": dynamic});
    let mut config = config.clone();
    config["quantization_config"] = json!({
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {
            "targets": ["Linear"],
            "weights": scheme("channel", false),
            "input_activations": scheme("token", true),
        }},
    });
    write(&quantized, &config)
}
