//! A model on disk.

use std::path::{Path, PathBuf};

use fp8_ops::{DType, Device, Tensor};
use serde_json::Value;

use crate::config::Declared;
use crate::error::{Context, bail, ensure};
use crate::files::{CONFIG, CONFIG_LIMIT, MODELOPT_CONFIG, Shards, read_json};
use crate::layer::WEIGHT_SCALES;
use crate::{Layer, Layout, Result};

/// Where a config may hold its quantization, as JSON pointers.
pub(crate) const QUANTIZATION_KEYS: [&str; 3] = [
    "/quantization_config",
    "/text_config/quantization_config",
    "/compression_config",
];

/// An open model. See the [crate's example](crate).
#[derive(Debug)]
pub struct Checkpoint {
    /// Where the config and the tokenizer are. A file on its own has neither.
    pub(crate) folder: Option<PathBuf>,
    pub(crate) config: Option<Value>,
    pub(crate) declared: Declared,
    pub(crate) shards: Shards,
    layers: Vec<String>,
}

impl Checkpoint {
    /// Opens a model folder or a `.safetensors` file, and checks the shapes of all its layers.
    ///
    /// A file whose name starts with `model` is read under the config beside it. The files are
    /// mapped into memory, so nothing may change or shorten them while the checkpoint is open.
    ///
    /// # Errors
    ///
    /// If a file is missing, truncated, malformed or past its size limit, the layout is not one of
    /// FP8, or a scale is missing or has the wrong shape.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let is_folder = path.metadata().in_file(path)?.is_dir();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let folder = match is_folder {
            true => Some(path.to_owned()),
            false => name.starts_with("model").then(|| path.with_file_name(".")),
        };
        let (config, declared) = match &folder {
            Some(folder) => read_configs(folder)?,
            None => (None, Declared::nothing()),
        };
        let shards = match is_folder {
            true => Shards::of_folder(path)?,
            false => Shards::of_file(path)?,
        };
        let layers = find_layers(&shards).in_file(path)?;
        let model = Self {
            folder,
            config,
            declared,
            shards,
            layers,
        };
        for name in model.layer_names() {
            model.layer(name).in_file(path)?;
        }
        Ok(model)
    }

    /// The convention that the config declares.
    pub fn layout(&self) -> Layout {
        self.declared.layout
    }

    /// The folder that holds the config and the tokenizer, unless this is a file on its own.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The names of the FP8 layers, without `.weight`.
    pub fn layer_names(&self) -> impl Iterator<Item = &str> {
        self.layers.iter().map(String::as_str)
    }

    /// Finds an FP8 layer, such as `model.layers.0.mlp.up_proj`. It copies no codes yet.
    ///
    /// # Errors
    ///
    /// If there is no such layer, or it is not quantized.
    pub fn layer(&self, name: &str) -> Result<Layer<'_>> {
        Layer::find(self, name)
    }

    /// The full names of all tensors.
    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.shards.iter().map(|tensor| tensor.name)
    }

    /// Copies a tensor that is not quantized, such as a bias or an embedding, to `device`.
    ///
    /// # Errors
    ///
    /// If there is no such tensor, it is not f32, f16 or bf16, or the device has no room.
    pub fn tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        let Some(tensor) = self.shards.get(name) else {
            bail!("there is no tensor `{name}`");
        };
        tensor.upload(device)
    }

    /// The dtype that the model computes in.
    pub(crate) fn dtype(&self) -> DType {
        let config = self.config.as_ref().unwrap_or(&Value::Null);
        match config["dtype"].as_str().or(config["torch_dtype"].as_str()) {
            Some("float32") => DType::F32,
            Some("float16") => DType::F16,
            _ => DType::BF16,
        }
    }
}

fn read_configs(folder: &Path) -> Result<(Option<Value>, Declared)> {
    let path = folder.join(CONFIG);
    let config = read_json(&path, CONFIG_LIMIT)?;
    let quantization = (QUANTIZATION_KEYS.iter())
        .filter_map(|key| config.as_ref()?.pointer(key))
        .find(|value| !value.is_null());
    let separate = folder.join(MODELOPT_CONFIG);
    let declared = if let Some(quantization) = quantization {
        Declared::parse(quantization).in_file(&path)?
    } else if let Some(quantization) = read_json(&separate, CONFIG_LIMIT)? {
        Declared::modelopt(&quantization).in_file(&separate)?
    } else {
        Declared::nothing()
    };
    Ok((config, declared))
}

/// Every layer that has codes or a scale, so that the lack of the other is noticed.
fn find_layers(shards: &Shards) -> Result<Vec<String>> {
    let mut layers = Vec::new();
    for tensor in shards.iter() {
        let (layer, part) = tensor.name.rsplit_once('.').unwrap_or_default();
        let is_fp8 = tensor.format().is_some();
        if WEIGHT_SCALES.contains(&part) || part == "bitmask" || (is_fp8 && part == "weight") {
            layers.push(layer.to_owned());
        } else {
            ensure!(
                !is_fp8
                    || matches!(
                        part,
                        "compressed" | "weight_zero_point" | "input_zero_point"
                    ),
                "unknown layout: `{}` is FP8, but it is not a layer's `weight`",
                tensor.name
            );
        }
    }
    layers.sort_unstable();
    layers.dedup();
    Ok(layers)
}
