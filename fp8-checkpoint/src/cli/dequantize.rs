//! `fp8 dequantize`.

use clap::{Args, ValueEnum};
use fp8_ops::{DType, Device, bf16, dequantize_as, f16};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::output::{Conversion, Planned, ShardWriter, convert};
use super::{Paths, hub};
use crate::checkpoint::QUANTIZATION_KEYS;
use crate::config::BLOCK;
use crate::error::ensure;
use crate::layer::{INPUT_SCALES, WEIGHT_SCALES};
use crate::stored::Stored;
use crate::{Checkpoint, Layer, Result};

/// What else an FP8 layer may hold that a plain one does not.
const LAYER_EXTRAS: [&str; 6] = [
    "bitmask",
    "shape",
    "input_scale_ub",
    "output_scale",
    "weight_zero_point",
    "input_zero_point",
];
/// The scales of a quantized attention cache.
const CACHE_SCALES: [&str; 5] = ["q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"];
/// How many values of a plain tensor are converted at a time.
const CHUNK: usize = 1 << 16;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    /// Write all floating-point tensors in this type [default: FP8 layers take the config's]
    #[arg(long)]
    dtype: Option<Precision>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    Bf16,
    F16,
    F32,
}

impl Precision {
    /// Its names in safetensors and in a config.
    fn names(self) -> (Dtype, &'static str) {
        match self {
            Self::Bf16 => (Dtype::BF16, "bfloat16"),
            Self::F16 => (Dtype::F16, "float16"),
            Self::F32 => (Dtype::F32, "float32"),
        }
    }

    fn round(self, value: f32) -> f32 {
        match self {
            Self::Bf16 => bf16::from_f32(value).to_f32(),
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::F32 => value,
        }
    }

    fn encode(self, values: &[f32]) -> Vec<u8> {
        let values = values.iter().copied();
        match self {
            Self::Bf16 => values
                .flat_map(|x| bf16::from_f32(x).to_le_bytes())
                .collect(),
            Self::F16 => values
                .flat_map(|x| f16::from_f32(x).to_le_bytes())
                .collect(),
            Self::F32 => values.flat_map(f32::to_le_bytes).collect(),
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<Vec<String>> {
    let model = hub::open(&arguments.paths.src)?;
    let count = model.layer_names().count();
    ensure!(
        count > 0,
        "{}: it has no FP8 layer",
        arguments.paths.src.display()
    );
    let precision = arguments.dtype.unwrap_or(match model.dtype() {
        DType::F32 => Precision::F32,
        DType::F16 => Precision::F16,
        _ => Precision::Bf16,
    });
    let name = precision.names().1;
    let config = model
        .config
        .clone()
        .map(|config| plain_config(config, name));
    let mut job = Dequantizing {
        model: &model,
        precision,
        converts_all: arguments.dtype.is_some(),
    };
    let sizes = convert(&model, &arguments.paths, config.as_ref(), &mut job)?;
    Ok(vec![format!(
        "Dequantized {count} layers to {name}: {sizes}."
    )])
}

fn plain_config(mut config: Value, dtype: &str) -> Value {
    for (parent, key) in QUANTIZATION_KEYS
        .iter()
        .filter_map(|path| path.rsplit_once('/'))
    {
        if let Some(Value::Object(entries)) = config.pointer_mut(parent) {
            entries.remove(key);
        }
    }
    // transformers renamed the key, and each version reads its own.
    for key in ["dtype", "torch_dtype"] {
        config[key] = json!(dtype);
    }
    config
}

struct Dequantizing<'a> {
    model: &'a Checkpoint,
    precision: Precision,
    converts_all: bool,
}

enum Action<'a> {
    Dropped,
    Copied,
    Converted,
    Decoded(Box<Layer<'a>>),
}

impl<'a> Dequantizing<'a> {
    fn action(&self, tensor: Stored) -> Action<'a> {
        let (layer, part) = tensor.name.rsplit_once('.').unwrap_or_default();
        let extras = [&WEIGHT_SCALES[..], &INPUT_SCALES, &LAYER_EXTRAS];
        match self.model.layer(layer) {
            Ok(layer) if layer.codes.name == tensor.name => Action::Decoded(Box::new(layer)),
            Ok(_) if extras.iter().any(|names| names.contains(&part)) => Action::Dropped,
            _ if CACHE_SCALES.contains(&part) => Action::Dropped,
            _ if self.converts_all && tensor.high_precision().is_some() => Action::Converted,
            _ => Action::Copied,
        }
    }

    fn write_values(&self, name: &str, values: &[f32], shard: &mut ShardWriter) -> Result<()> {
        let finite = values.iter().filter(|value| value.is_finite());
        let largest = finite.fold(0.0, |largest, value| value.abs().max(largest));
        ensure!(
            self.precision.round(largest).is_finite(),
            "`{name}` reaches {largest}, which overflows {}",
            self.precision.names().1
        );
        shard.write(&self.precision.encode(values))
    }
}

fn weight_name(layer: &Layer) -> String {
    format!("{}.weight", layer.name())
}

impl Conversion for Dequantizing<'_> {
    fn plan(&self, tensor: Stored) -> Vec<Planned> {
        let dtype = self.precision.names().0;
        match self.action(tensor) {
            Action::Dropped => vec![],
            Action::Copied => vec![Planned::like(tensor, tensor.dtype)],
            Action::Converted => vec![Planned::like(tensor, dtype)],
            Action::Decoded(layer) => {
                vec![Planned {
                    name: weight_name(&layer),
                    dtype,
                    shape: layer.shape().to_vec(),
                }]
            }
        }
    }

    fn write(&mut self, tensor: Stored, shard: &mut ShardWriter) -> Result<()> {
        match self.action(tensor) {
            Action::Dropped => Ok(()),
            Action::Copied => shard
                .start(tensor.name)
                .and_then(|()| shard.write(tensor.bytes)),
            Action::Converted => {
                shard.start(tensor.name)?;
                (0..tensor.len()).step_by(CHUNK).try_for_each(|start| {
                    let mut values = Vec::new();
                    tensor.read_f32(start..tensor.len().min(start + CHUNK), &mut values)?;
                    self.write_values(tensor.name, &values, shard)
                })
            }
            Action::Decoded(layer) => {
                shard.start(&weight_name(&layer))?;
                let [rows, _] = layer.shape();
                (0..rows).step_by(BLOCK).try_for_each(|start| {
                    let band = layer.slice_rows(start..rows.min(start + BLOCK))?;
                    let values = dequantize_as(&band.load(&Device::cpu())?.tensor, DType::F32)?;
                    self.write_values(tensor.name, values.view().host_slice(), shard)
                })
            }
        }
    }
}
