//! `fp8 dequantize`.

use std::collections::BTreeSet;

use clap::{Args, ValueEnum};
use fp8_ops::{DType, bf16, f16};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::conversion::Paths;
use super::warn;
use crate::error::{Context, ensure};
use crate::locate::{MISTRAL_CONFIG, STEMS};
use crate::output::{Planned, ShardWriter};
use crate::quantized::{DROPPED, Quantized};
use crate::raw::append_transposed;
use crate::{Checkpoint, Layout, RawTensor, Result, Writer};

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

    fn write(self, name: &str, values: &[f32], shard: &mut ShardWriter) -> Result<()> {
        let finite = values.iter().filter(|value| value.is_finite());
        let largest = finite.fold(0.0, |largest, value| value.abs().max(largest));
        ensure!(
            self.round(largest).is_finite(),
            "`{name}` reaches {largest}, which overflows {}",
            self.names().1
        );
        shard.write(&self.encode(values))
    }
}

pub fn run(arguments: &Arguments) -> Result<Vec<String>> {
    let (paths, source) = (&arguments.paths, &arguments.paths.source.src);
    let (model, left_out) = paths.source.open()?;
    let layers = model.layers.iter().map(|name| model.quantized(name));
    let layers = layers.collect::<Result<Vec<_>>>().in_file(source)?;
    ensure!(
        !layers.is_empty(),
        "{}: it has no FP8 layer",
        source.display()
    );
    let precision = arguments.dtype.unwrap_or(match model.dtype() {
        DType::F32 => Precision::F32,
        DType::F16 => Precision::F16,
        _ => Precision::Bf16,
    });
    let (dtype, name) = precision.names();
    let config = model
        .config
        .clone()
        .map(|config| plain_config(config, &model, name, arguments.dtype.is_some()));
    let writer = paths.writer(&model, Layout::Undeclared, config)?;
    let restacks = writer.architecture.unstacks(model.layout());
    let parts: BTreeSet<_> = layers
        .iter()
        .flat_map(Quantized::parts)
        .map(|part| part.name)
        .collect();
    let (sizes, left_out) = paths.convert(&model, left_out, writer, |tensor, writer| {
        let last = tensor.name.rsplit('.').next().unwrap_or_default();
        if let Some((module, rest)) = tensor.name.split_once(".experts.").filter(|(_, rest)| {
            restacks && rest.ends_with(".weight") && rest.starts_with(|c: char| c.is_ascii_digit())
        }) {
            restack(&model, module, rest, precision, writer)
        } else if let Some(layer) = layer_of(&model, tensor) {
            decode(layer, precision, writer)
        } else if parts.contains(tensor.name) || DROPPED.contains(&last) {
            Ok(())
        } else if tensor.format().is_some() || (arguments.dtype.is_some() && tensor.is_float()) {
            writer.plain(
                Planned::new(tensor.name, dtype, tensor.shape),
                move |shard| {
                    (0..tensor.len()).step_by(CHUNK).try_for_each(|start| {
                        let mut values = Vec::new();
                        tensor.read_f32(start..tensor.len().min(start + CHUNK), &mut values)?;
                        precision.write(tensor.name, &values, shard)
                    })
                },
            )
        } else {
            writer.raw(tensor)
        }
    })?;
    if let Some(layer) = layers.iter().find(|layer| layer.scales.is_none()) {
        warn(&format!(
            "`{}` and its like have no scales, so their codes are taken as their values",
            layer.name
        ));
    }
    let summary = format!("Dequantized {} layers to {name}: {sizes}.", layers.len());
    Ok([summary].into_iter().chain(left_out).collect())
}

fn plain_config(mut config: Value, model: &Checkpoint, dtype: &str, converts_all: bool) -> Value {
    if let Some(entries) = config
        .as_object_mut()
        .filter(|_| model.location.config == MISTRAL_CONFIG)
    {
        entries.remove("quantization");
    }
    if model.location.stem != STEMS[0] {
        return config;
    }
    // transformers renamed the key, and each version reads its own.
    for key in ["dtype", "torch_dtype"] {
        config[key] = json!(dtype);
        let nested = config.as_object_mut().into_iter().flatten();
        let parts = nested.filter(|(name, _)| converts_all && name.ends_with("_config"));
        parts
            .filter_map(|(_, part)| part.get_mut(key))
            .for_each(|value| *value = json!(dtype));
    }
    config
}

/// The layer whose codes `tensor` holds.
fn layer_of<'a>(model: &'a Checkpoint, tensor: RawTensor) -> Option<Quantized<'a>> {
    let names = [
        Some(tensor.name),
        tensor.name.rsplit_once('.').map(|(layer, _)| layer),
    ];
    let mut layers = names
        .into_iter()
        .flatten()
        .filter_map(|name| model.quantized(name).ok());
    layers.find(|layer| layer.codes.name == tensor.name)
}

/// Adds a layer's values in the shape and the order that its codes have.
fn decode<'a>(layer: Quantized<'a>, precision: Precision, writer: &mut Writer<'a>) -> Result<()> {
    let (name, shape) = layer.plain_form();
    let planned = Planned::new(&name, precision.names().0, &shape);
    writer.plain(planned, move |shard| {
        layer.decode_as_stored(|values| precision.write(layer.codes.name, values, shard))
    })
}

/// Puts Llama 4's experts back into the `[E, K, N]` stacks that its plain model needs. `rest` follows
/// `MODULE.experts.` in the name of one of their weights, and only the first expert's add anything.
fn restack<'a>(
    model: &'a Checkpoint,
    module: &str,
    rest: &str,
    precision: Precision,
    writer: &mut Writer<'a>,
) -> Result<()> {
    let (stack, projections) = match rest {
        "0.gate_proj.weight" => ("gate_up_proj", &["gate_proj", "up_proj"][..]),
        "0.down_proj.weight" => ("down_proj", &["down_proj"][..]),
        _ => return Ok(()),
    };
    let module = format!("{module}.experts");
    let numbers = model
        .shards
        .under(format!("{module}."))
        .filter_map(|rest| rest.split('.').next()?.parse::<usize>().ok());
    let (count, shape) = (
        numbers.max().unwrap_or(0).saturating_add(1),
        model.raw(&format!("{module}.{rest}"))?.shape,
    );
    let names = (0..count).flat_map(|index| projections.iter().map(move |last| (index, last)));
    let weights = names.map(|(index, last)| model.raw(&format!("{module}.{index}.{last}.weight")));
    let weights = weights.collect::<Result<Vec<_>>>()?;
    ensure!(
        shape.len() == 2
            && !shape.contains(&0)
            && weights.iter().all(|weight| weight.shape == shape),
        "the experts of `{module}` must be matrices of one shape"
    );
    let (name, rows, cols) = (
        format!("{module}.{stack}"),
        projections.len() * shape[0],
        shape[1],
    );
    writer.plain(
        Planned::new(&name, precision.names().0, &[count, cols, rows]),
        move |shard| {
            for expert in weights.chunks(projections.len()) {
                let (mut values, mut transposed) = (Vec::new(), Vec::new());
                for &weight in expert {
                    match layer_of(model, weight) {
                        Some(layer) => {
                            values.extend(layer.decode(0, &layer.shape.map(|side| 0..side))?)
                        }
                        None => weight.read_f32(0..weight.len(), &mut values)?,
                    }
                }
                append_transposed(&values, cols, [0..cols, 0..rows], &mut transposed);
                precision.write(&name, &transposed, shard)?;
            }
            Ok(())
        },
    )
}
