//! Which layers to quantize, and how to declare them so that other loaders read them rightly.

use std::collections::BTreeSet;

use clap::ValueEnum;
use fp8_ops::Granularity;
use regex_lite::Regex;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::output::Planned;
use super::warn;
use crate::config::{BLOCK, python_match};
use crate::error::{Context, bail, ensure};
use crate::layer::scale_grid;
use crate::stored::Stored;
use crate::{Checkpoint, Result};

/// Embeddings, norms, routers and output heads.
const NOT_QUANTIZED: &str = r"(?x)
    (^|\.) ( \w*embed\w* | \w*_emb | emb | wte | wpe | shared | relative_attention_bias
           | \w*[nN]orm\w* | gate | shared_expert_gate | classifier | score | predictions\.decoder ) $
  | (^|\.) ( lm_head | router ) (\.|$)
  | ^ ( output | head | proj_out ) $";

/// The models whose layers are `Conv1D`, with weights of `[K, N]`.
const TRANSPOSED_MODELS: [&str; 5] = [
    "gpt2",
    "openai-gpt",
    "imagegpt",
    "decision_transformer",
    "clvp",
];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Scheme {
    /// One scale for each weight
    Tensor,
    /// One scale for each output
    Row,
    /// One scale for each 128×128 block
    Block,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Target {
    CompressedTensors,
    Fp8,
}

pub struct Recipe<'a> {
    scheme: Scheme,
    target: Target,
    chosen: BTreeSet<&'a str>,
    ignored: BTreeSet<&'a str>,
    /// Whether some chosen layer ends in a partial block, down and across.
    ragged: [bool; 2],
}

/// The layer that `tensor` is the weight matrix of.
fn layer_of(tensor: Stored<'_>) -> Option<&str> {
    tensor
        .name
        .strip_suffix(".weight")
        .filter(|_| tensor.shape.len() == 2)
}

impl<'a> Recipe<'a> {
    pub fn new(
        model: &'a Checkpoint,
        scheme: Option<Scheme>,
        target: Target,
        ignore: &[String],
    ) -> Result<Self> {
        let scheme = match (scheme, target) {
            (Some(Scheme::Row), Target::Fp8) => {
                bail!("the fp8 layout has no scales for rows: use --scheme block or tensor")
            }
            (Some(scheme), _) => scheme,
            (None, Target::Fp8) => Scheme::Block,
            (None, Target::CompressedTensors) => Scheme::Row,
        };
        check_orientation(model)?;
        let mut patterns = vec![Regex::new(NOT_QUANTIZED).expect("the pattern is valid")];
        for text in ignore {
            let pattern = ignore_pattern(text)?;
            ensure!(
                model
                    .shards
                    .iter()
                    .filter_map(layer_of)
                    .any(|layer| pattern.is_match(layer)),
                "--ignore `{text}` matches no layer"
            );
            patterns.push(pattern);
        }
        let mut recipe = Self {
            scheme,
            target,
            chosen: BTreeSet::new(),
            // A tied head is not in the file, but loaders would still expect it to be FP8.
            ignored: BTreeSet::from(["lm_head"]),
            ragged: [false; 2],
        };
        for tensor in model.shards.iter() {
            let Some(layer) = layer_of(tensor) else {
                continue;
            };
            let has_values = tensor.high_precision().is_some() && !tensor.bytes.is_empty();
            if has_values && !patterns.iter().any(|pattern| pattern.is_match(layer)) {
                recipe.chosen.insert(layer);
                for (ragged, length) in recipe.ragged.iter_mut().zip(tensor.shape) {
                    *ragged |= !length.is_multiple_of(BLOCK);
                }
            } else {
                recipe.ignored.insert(layer);
            }
        }
        ensure!(
            !recipe.chosen.is_empty(),
            "there is no linear layer to quantize"
        );
        Ok(recipe)
    }

    pub fn granularity(&self) -> Granularity {
        match self.scheme {
            Scheme::Tensor => Granularity::PerTensor,
            Scheme::Row => Granularity::PerRow,
            Scheme::Block => Granularity::Block128x128,
        }
    }

    /// The tensor of scales for `tensor`, if it is to be quantized.
    pub fn scales_of(&self, tensor: Stored) -> Option<Planned> {
        let layer = layer_of(tensor).filter(|layer| self.chosen.contains(layer))?;
        let shape = match (self.scheme, self.target) {
            (Scheme::Tensor, Target::CompressedTensors) => vec![1],
            (Scheme::Tensor, Target::Fp8) => vec![],
            _ => scale_grid([tensor.shape[0], tensor.shape[1]], self.granularity()).to_vec(),
        };
        let name = match self.target {
            Target::CompressedTensors => format!("{layer}.weight_scale"),
            Target::Fp8 => format!("{layer}.weight_scale_inv"),
        };
        Some(Planned {
            name,
            dtype: Dtype::F32,
            shape,
        })
    }

    pub fn warn_of_loaders(&self) {
        match (self.target, self.scheme, self.ragged) {
            (Target::Fp8, Scheme::Block, [true, _] | [_, true]) => warn(
                "some sizes are not multiples of 128, which transformers refuses or misreads \
                 in the fp8 layout: prefer --layout compressed-tensors",
            ),
            (Target::Fp8, Scheme::Tensor, _) => warn(
                "the scales are named as transformers expects, and vLLM may expect another name: \
                 for vLLM, prefer --layout compressed-tensors",
            ),
            (Target::CompressedTensors, Scheme::Block, [_, true]) => warn(
                "some widths are not multiples of 128, so activations are declared per token: \
                 compressed-tensors fails on partial 1×128 blocks",
            ),
            _ => {}
        }
    }

    pub fn quantization_config(&self) -> Value {
        let block = (self.scheme == Scheme::Block).then_some([BLOCK, BLOCK]);
        if self.target == Target::Fp8 {
            return json!({
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": block,
                "modules_to_not_convert": self.ignored,
                "ignored_layers": self.ignored,
            });
        }
        let arguments = |strategy: &str, dynamic: bool| {
            json!({
                "type": "float",
                "num_bits": 8,
                "symmetric": true,
                "strategy": strategy,
                "dynamic": dynamic,
            })
        };
        let strategy = match self.scheme {
            Scheme::Tensor => "tensor",
            Scheme::Row => "channel",
            Scheme::Block => "block",
        };
        let (mut weights, mut inputs) = (arguments(strategy, false), arguments("token", true));
        weights["block_structure"] = json!(block);
        if block.is_some() && !self.ragged[1] {
            inputs = arguments("group", true);
            inputs["group_size"] = json!(BLOCK);
        }
        json!({
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "ignore": self.ignored,
            "config_groups": {
                "group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs},
            },
        })
    }
}

/// `re:` starts a regular expression. Anything else is whole parts of a name, with `*` for any text.
fn ignore_pattern(text: &str) -> Result<Regex> {
    if let Some(pattern) = text.strip_prefix("re:") {
        return python_match(pattern);
    }
    let parts: Vec<_> = text.split('*').map(regex_lite::escape).collect();
    Regex::new(&format!(r"(^|\.){}(\.|$)", parts.join(".*"))).about(text)
}

/// Some transposed weights are square, so the model type must decide, and not the shape.
fn check_orientation(model: &Checkpoint) -> Result<()> {
    let kind = model
        .config
        .as_ref()
        .and_then(|config| config["model_type"].as_str());
    let conv1d = model
        .tensor_names()
        .find(|name| name.ends_with(".c_attn.weight"));
    match conv1d {
        Some(name) if kind.is_none_or(|kind| TRANSPOSED_MODELS.contains(&kind)) => bail!(
            "`{name}` is a Conv1D weight, stored as [K, N], which neither layout can describe"
        ),
        _ => Ok(()),
    }
}
