//! What a model's config declares about its quantization.

use std::fmt;

use fp8_ops::Granularity;
use regex_lite::Regex;
use serde_json::{Value, json};

use crate::error::{Context, bail, ensure};
use crate::{Activations, Result};

/// The side of a block of weights, and the length of a 1×128 block of activations.
pub const BLOCK: usize = 128;

/// The convention that a checkpoint follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// No config declares one. The model is not quantized, or is a bare file of tensors.
    Undeclared,
    /// `compressed-tensors`, as llm-compressor writes it.
    CompressedTensors,
    /// `fp8`, as in DeepSeek's and Qwen's models.
    Fp8,
    /// NVIDIA's `modelopt`.
    ModelOpt,
    /// `fbgemm_fp8`, as in Meta's models.
    Fbgemm,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Undeclared => "undeclared",
            Self::CompressedTensors => "compressed-tensors",
            Self::Fp8 => "fp8",
            Self::ModelOpt => "modelopt",
            Self::Fbgemm => "fbgemm_fp8",
        })
    }
}

/// What a config says of some layers.
#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    /// `None` if there is no config to declare it.
    pub weights: Option<Granularity>,
    /// `None` if they are static, so that each layer holds its own scale.
    pub activations: Option<Activations>,
}

#[derive(Debug)]
enum Target {
    Name(String),
    Pattern(Regex),
    Linear,
}

/// A parsed quantization config. Its lists of ignored layers are not needed, since a
/// tensor's dtype shows whether it is quantized.
#[derive(Debug)]
pub struct Declared {
    pub layout: Layout,
    schemes: Vec<(Target, Scheme)>,
}

const PER_TOKEN: Option<Activations> = Some(Activations::Dynamic(Granularity::PerRow));
const PER_1X128_BLOCK: Option<Activations> = Some(Activations::Dynamic(Granularity::Group1x128));
const WEIGHT_ONLY: Option<Activations> = Some(Activations::Unquantized);

impl Declared {
    pub fn nothing() -> Self {
        Self::uniform(Layout::Undeclared, None, WEIGHT_ONLY)
    }

    fn uniform(
        layout: Layout,
        weights: Option<Granularity>,
        activations: Option<Activations>,
    ) -> Self {
        let schemes = vec![(
            Target::Linear,
            Scheme {
                weights,
                activations,
            },
        )];
        Self { layout, schemes }
    }

    /// Reads a `quantization_config`. Indexing makes a missing key and a null the same.
    pub fn parse(config: &Value) -> Result<Self> {
        let method = &config["quant_method"];
        match method.as_str() {
            Some("compressed-tensors") => Self::compressed_tensors(config),
            Some("fp8") => Self::fp8(config),
            Some("fbgemm_fp8") => Self::fbgemm(config),
            Some("modelopt") => Self::modelopt(config),
            None if !config["quant_algo"].is_null() => Self::modelopt(config),
            _ => bail!(
                "unknown layout: `quant_method` is {method}, \
                 not compressed-tensors, fp8, modelopt or fbgemm_fp8"
            ),
        }
    }

    pub fn modelopt(config: &Value) -> Result<Self> {
        let nested = &config["quantization"];
        let algorithm = &(if nested.is_object() { nested } else { config })["quant_algo"];
        let (weights, activations) = match algorithm.as_str().map(str::to_uppercase).as_deref() {
            Some("FP8") => (Granularity::PerTensor, None),
            Some("FP8_PER_CHANNEL_PER_TOKEN") => (Granularity::PerRow, PER_TOKEN),
            Some("FP8_PB_WO") => (Granularity::Block128x128, WEIGHT_ONLY),
            _ => bail!(
                "unknown layout: `quant_algo` is {algorithm}, \
                 not FP8, FP8_PER_CHANNEL_PER_TOKEN or FP8_PB_WO"
            ),
        };
        Ok(Self::uniform(Layout::ModelOpt, Some(weights), activations))
    }

    fn fp8(config: &Value) -> Result<Self> {
        let (weights, dynamic) = match config["weight_block_size"] {
            Value::Null => (Granularity::PerTensor, PER_TOKEN),
            _ => (block(config, "weight_block_size")?, PER_1X128_BLOCK),
        };
        let activations = match &config["activation_scheme"] {
            scheme if scheme.is_null() || scheme == "dynamic" => dynamic,
            scheme if scheme == "static" => None,
            scheme => bail!("`activation_scheme` is {scheme}, not static or dynamic"),
        };
        Ok(Self::uniform(Layout::Fp8, Some(weights), activations))
    }

    fn fbgemm(config: &Value) -> Result<Self> {
        let cap = &config["activation_scale_ub"];
        let activations = match cap.as_f64() {
            Some(cap) if cap > 0.0 => Some(Activations::Capped(cap as f32)),
            None if cap.is_null() => PER_TOKEN,
            _ => bail!("`activation_scale_ub` is {cap}, but it must be a positive number"),
        };
        Ok(Self::uniform(
            Layout::Fbgemm,
            Some(Granularity::PerRow),
            activations,
        ))
    }

    fn compressed_tensors(config: &Value) -> Result<Self> {
        let sparsity = &config["sparsity_config"]["format"];
        ensure!(
            sparsity.is_null() || sparsity == "dense" || sparsity == "sparse-24-bitmask",
            "unknown layout: the sparsity format is {sparsity}, not dense or sparse-24-bitmask"
        );
        let Some(groups) = config["config_groups"].as_object() else {
            bail!("unknown layout: there are no `config_groups`");
        };
        let mut schemes = Vec::new();
        for (name, group) in groups
            .iter()
            .filter(|(_, group)| !group["weights"].is_null())
        {
            let scheme = group_scheme(group).about(format_args!("group `{name}`"))?;
            let Some(targets) = group["targets"].as_array() else {
                schemes.push((Target::Linear, scheme));
                continue;
            };
            for target in targets.iter().filter_map(Value::as_str) {
                let target = match target.strip_prefix("re:") {
                    Some(pattern) => Target::Pattern(python_match(pattern)?),
                    None if target == "Linear" => Target::Linear,
                    None => Target::Name(target.to_owned()),
                };
                schemes.push((target, scheme));
            }
        }
        // The most specific target wins.
        schemes.sort_by_key(|(target, _)| match target {
            Target::Name(_) => 0,
            Target::Pattern(_) => 1,
            Target::Linear => 2,
        });
        let layout = Layout::CompressedTensors;
        Ok(Self { layout, schemes })
    }

    pub fn scheme(&self, layer: &str) -> Option<Scheme> {
        let found = self.schemes.iter().find(|(target, _)| match target {
            Target::Name(name) => name == layer,
            Target::Pattern(pattern) => pattern.is_match(layer),
            Target::Linear => true,
        });
        found.map(|(_, scheme)| *scheme)
    }
}

/// A pattern that matches at the start of a name, as Python's `re.match` does.
pub fn python_match(pattern: &str) -> Result<Regex> {
    Regex::new(&format!("^(?:{pattern})")).about(format_args!("the pattern `{pattern}`"))
}

fn block(config: &Value, key: &str) -> Result<Granularity> {
    let size = &config[key];
    ensure!(
        *size == json!([BLOCK, BLOCK]) || size == "128x128",
        "unknown layout: `{key}` is {size}, not [128, 128]"
    );
    Ok(Granularity::Block128x128)
}

fn group_scheme(group: &Value) -> Result<Scheme> {
    let (weights, inputs) = (&group["weights"], &group["input_activations"]);
    let weights = Some(strategy(weights).about("`weights`")?);
    if inputs.is_null() {
        return Ok(Scheme {
            weights,
            activations: WEIGHT_ONLY,
        });
    }
    let granularity = strategy(inputs).about("`input_activations`")?;
    let is_dynamic = inputs["dynamic"] == true;
    ensure!(
        is_dynamic || granularity == Granularity::PerTensor,
        "unknown layout: static activations must be scaled per tensor, not {granularity}"
    );
    let activations = is_dynamic.then_some(Activations::Dynamic(granularity));
    Ok(Scheme {
        weights,
        activations,
    })
}

fn strategy(arguments: &Value) -> Result<Granularity> {
    let (kind, bits) = (&arguments["type"], &arguments["num_bits"]);
    ensure!(
        kind == "float" && (bits.is_null() || bits == 8),
        "unknown layout: the type is {kind} with {bits} bits, not float with 8"
    );
    ensure!(
        arguments["symmetric"] != false,
        "unknown layout: it has zero points"
    );
    let strategy = &arguments["strategy"];
    match strategy.as_str() {
        Some("tensor") => Ok(Granularity::PerTensor),
        Some("channel" | "token") => Ok(Granularity::PerRow),
        Some("group") if arguments["group_size"] == BLOCK => Ok(Granularity::Group1x128),
        Some("block") => block(arguments, "block_structure"),
        _ => bail!(
            "unknown layout: the strategy is {strategy}, \
             not tensor, channel, token, block, or group with a size of 128"
        ),
    }
}
