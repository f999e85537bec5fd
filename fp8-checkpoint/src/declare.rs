//! Writes the `quantization_config` that tells other loaders which modules are FP8.
//!
//! vLLM and SGLang rely on the class `Linear` as the target, and the `fp8` layout can only list what
//! to skip. So what was quantized is declared by skipping all else: inside the numbered blocks, the
//! modules that are plain, and outside them, every module that is not FP8 in the files. That covers a
//! tied head under any name, and the new head of a class other than the one that was saved.

use std::collections::{BTreeMap, BTreeSet};

use fp8_ops::Granularity;
use serde_json::{Value, json};

use crate::architecture::{Architecture, Destination, Operation};
use crate::config::BLOCK;
use crate::error::bail;
use crate::names::{Names, has_ending, is_in_block, pattern, wildcard};
use crate::{Activations, Layout, Result};

/// Layers that vLLM and SGLang fuse into one, and which must therefore be quantized alike.
const FUSED: [&[&str]; 5] = [
    &["q_proj", "k_proj", "v_proj"],
    &["query", "key", "value"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
];

/// How the weights and the inputs of a layer are scaled. The value of a static scale is not a part of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scheme {
    pub weights: Granularity,
    pub activations: Activations,
}

/// An FP8 layer that is being written.
pub struct Written {
    pub destination: Destination,
    pub scheme: Scheme,
    pub shape: [usize; 2],
    pub is_stack: bool,
}

pub struct Declaration<'a> {
    pub layout: Layout,
    pub architecture: &'a Architecture,
    pub layers: &'a BTreeMap<String, Written>,
    /// The layers that are not quantized, by their names in the files.
    pub plain: BTreeMap<&'a str, Destination>,
}

impl Declaration<'_> {
    pub fn config(&self) -> Result<Value> {
        let quantized = Names::new(
            self.layers
                .values()
                .flat_map(|layer| &layer.destination.modules),
        );
        for (name, plain) in &self.plain {
            if let Some(module) = plain
                .modules
                .iter()
                .find(|module| quantized.contains(module))
            {
                bail!(
                    InvalidArgument,
                    "`{name}` is plain, but loads into `{module}` with FP8 layers: quantize all or none of them"
                );
            }
        }
        let names: BTreeSet<_> = self.plain.keys().copied().chain(["lm_head"]).collect();
        let patterns = self.skip_patterns(&quantized);
        match self.layout {
            Layout::Fp8 => {
                // transformers skips every module that starts or ends with one of these.
                let is_exact = |name: &&&str| {
                    let renamed = self
                        .plain
                        .get(**name)
                        .into_iter()
                        .flat_map(|plain| &plain.modules);
                    name.chars()
                        .all(|c| c.is_alphanumeric() || "._".contains(c))
                        && !renamed
                            .map(String::as_str)
                            .chain([**name])
                            .any(|name| quantized.overlaps(name))
                };
                let exact = names.iter().filter(is_exact).map(|&name| name.to_owned());
                let has_blocks = self.schemes()[0].weights == Granularity::Block128x128;
                Ok(json!({
                    "quant_method": "fp8",
                    "fmt": "e4m3",
                    "activation_scheme": "dynamic",
                    "weight_block_size": has_blocks.then_some([BLOCK, BLOCK]),
                    "modules_to_not_convert": exact.chain(patterns).collect::<Vec<_>>(),
                    "ignored_layers": names,
                }))
            }
            _ => {
                let exact = names
                    .iter()
                    .filter(|name| !quantized.contains(name))
                    .map(|&name| name.to_owned());
                let patterns = patterns.iter().map(|pattern| format!("re:{pattern}"));
                let mut config = json!({
                    "quant_method": "compressed-tensors",
                    "format": "float-quantized",
                    "quantization_status": "compressed",
                    "ignore": exact.chain(patterns).collect::<Vec<_>>(),
                    "config_groups": self.groups()?,
                });
                if self.has_conv1d() {
                    config["dequantize"] = json!(true);
                }
                Ok(config)
            }
        }
    }

    /// compressed-tensors has no module for a `Conv1D`, so transformers must decode it while loading.
    fn has_conv1d(&self) -> bool {
        self.layers
            .keys()
            .any(|name| self.architecture.is_conv1d(name))
    }

    fn skip_patterns(&self, quantized: &Names) -> Vec<String> {
        let modules = self
            .layers
            .values()
            .flat_map(|layer| &layer.destination.modules);
        let last_two = |name: &String| match name.rmatch_indices('.').nth(1) {
            Some((dot, _)) => wildcard(&name[dot + 1..]),
            None if name.contains('.') => wildcard(name),
            None => format!("^{name}"),
        };
        let outside: BTreeSet<_> = modules
            .filter(|name| !is_in_block(name))
            .map(last_two)
            .collect();
        let plain = self.plain.values().flat_map(|plain| &plain.modules);
        let mut endings: BTreeSet<_> = plain
            .filter(|name| {
                is_in_block(name) || outside.iter().any(|ending| has_ending(name, ending))
            })
            .map(|name| quantized.distinguish(name))
            .collect();
        endings.extend(
            self.architecture
                .plain_endings(self.layout)
                .map(str::to_owned),
        );
        let kept: String = outside
            .iter()
            .map(|ending| format!("|{}", pattern(ending)))
            .collect();
        let all_else = format!(r"(?!.*\.\d+\.{kept}).*");
        endings
            .iter()
            .map(|ending| pattern(ending))
            .chain([all_else])
            .collect()
    }

    /// The schemes in use. The first is that of the most layers, experts aside.
    fn schemes(&self) -> Vec<Scheme> {
        let mut counts: Vec<(Scheme, usize)> = Vec::new();
        for layer in self.layers.values() {
            let weight = usize::from(layer.destination.operation != Operation::Stack);
            match counts
                .iter_mut()
                .find(|(scheme, _)| *scheme == layer.scheme)
            {
                Some((_, count)) => *count += weight,
                None => counts.push((layer.scheme, weight)),
            }
        }
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        counts.into_iter().map(|(scheme, _)| scheme).collect()
    }

    fn groups(&self) -> Result<Value> {
        let mut groups = json!({});
        for (number, scheme) in self.schemes().into_iter().enumerate() {
            let mut targets = BTreeSet::from(["Linear".to_owned()]);
            if number > 0 {
                let modules = |own: bool| {
                    let layers = self
                        .layers
                        .values()
                        .filter(move |layer| (layer.scheme == scheme) == own);
                    layers.flat_map(|layer| &layer.destination.modules)
                };
                let others = Names::new(modules(false));
                if let Some(module) = modules(true).find(|module| others.contains(module)) {
                    bail!(
                        InvalidArgument,
                        "the layers that load into `{module}` differ in their schemes"
                    );
                }
                targets = modules(true)
                    .map(|name| format!("re:{}", pattern(&others.distinguish(name))))
                    .collect();
            }
            let inputs = match scheme.activations {
                Activations::Static(_) => arguments(Granularity::PerTensor, "token", false),
                Activations::Dynamic(Granularity::Group1x128) if self.has_ragged_inputs() => {
                    arguments(Granularity::PerRow, "token", true)
                }
                Activations::Dynamic(granularity) => arguments(granularity, "token", true),
                _ => Value::Null,
            };
            let weights = arguments(scheme.weights, "channel", false);
            groups[format!("group_{number}")] =
                json!({"targets": targets, "weights": weights, "input_activations": inputs});
        }
        Ok(groups)
    }

    fn has_ragged_inputs(&self) -> bool {
        let in_blocks = |layer: &&Written| {
            layer.scheme.activations == Activations::Dynamic(Granularity::Group1x128)
        };
        self.layers
            .values()
            .filter(in_blocks)
            .any(|layer| !layer.shape[1].is_multiple_of(BLOCK))
    }

    /// What was assumed, and what some loader refuses or misreads.
    pub fn warnings(&self, config: &Value) -> Vec<String> {
        let (is_fp8, layers) = (self.layout == Layout::Fp8, || self.layers.values());
        let has_blocks = self.schemes()[0].weights == Granularity::Block128x128;
        let is_ragged =
            |layer: &Written| layer.shape.iter().any(|side| !side.is_multiple_of(BLOCK));
        let known = [
            (
                self.has_conv1d(),
                "transformers has no FP8 form of Conv1D, so the config tells it to dequantize the model \
                 as it loads. There it takes as much memory as the original",
            ),
            (
                !is_fp8 && config["is_encoder_decoder"] == true,
                "transformers' `generate` runs the encoder before compressed-tensors has decoded it, and \
                 fails: load with `quantization_config=CompressedTensorsConfig(dequantize=True)`",
            ),
            (
                is_fp8 && has_blocks && layers().any(is_ragged),
                "some sizes are not multiples of 128, and transformers refuses or misreads partial blocks \
                 in the fp8 layout: prefer compressed-tensors",
            ),
            (
                layers().any(|layer| layer.is_stack),
                "transformers loads stacks of FP8 experts only onto a GPU that has FP8. Anywhere else it \
                 drops their scales, and the model gives garbage",
            ),
            (
                is_fp8 && !has_blocks,
                "the scales are named as transformers expects, and vLLM expects another name: for vLLM, \
                 prefer compressed-tensors",
            ),
            (
                is_fp8 && has_blocks && config["model_type"] == "llama",
                "SGLang's Llama loses block scales in the fp8 layout: for SGLang, prefer compressed-tensors",
            ),
            (
                !is_fp8 && self.has_ragged_inputs(),
                "some widths are not multiples of 128, so activations are declared per token: \
                 compressed-tensors fails on partial 1×128 blocks",
            ),
            (
                !is_fp8
                    && self.layers.iter().any(|(name, layer)| {
                        name.contains(".experts.") && !self.engines_take_experts(layer.scheme)
                    }),
                "vLLM and SGLang take FP8 experts only with row scales and activations per token, with \
                 tensor scales and activations per tensor or static, or with whole blocks on both sides",
            ),
        ];
        let known = known
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, text)| text.to_owned());
        let unverified = self.architecture.unverified.iter().map(|what| {
            format!(
                "{what} is unverified. It is assumed that each quantized weight belongs to a plain \
                 linear layer, is [outputs, inputs], is not tied, and keeps the end of its name when loaded"
            )
        });
        unverified
            .chain(known)
            .chain(self.unlike_fused_layers())
            .collect()
    }

    fn engines_take_experts(&self, scheme: Scheme) -> bool {
        match (scheme.weights, scheme.activations) {
            (Granularity::PerTensor, Activations::Static(_)) => true,
            (Granularity::Block128x128, inputs) => {
                inputs == Activations::Dynamic(Granularity::Group1x128) && !self.has_ragged_inputs()
            }
            (weights, inputs) => inputs == Activations::Dynamic(weights),
        }
    }

    fn unlike_fused_layers(&self) -> Option<String> {
        self.layers.iter().find_map(|(name, layer)| {
            let (parent, last) = name.rsplit_once('.')?;
            let set = FUSED.iter().find(|set| set.contains(&last))?;
            let other = set.iter().map(|last| format!("{parent}.{last}")).find(|other| {
                self.plain.contains_key(other.as_str())
                    || self.layers.get(other).is_some_and(|other| other.scheme != layer.scheme)
            })?;
            Some(format!("vLLM and SGLang fuse `{name}` with `{other}`, and refuse them unless they are quantized alike"))
        })
    }
}

/// compressed-tensors' description of one operand. It has two names for a scale for each row.
fn arguments(granularity: Granularity, per_row: &str, dynamic: bool) -> Value {
    let mut arguments =
        json!({"type": "float", "num_bits": 8, "symmetric": true, "dynamic": dynamic});
    arguments["strategy"] = json!(match granularity {
        Granularity::PerTensor => "tensor",
        Granularity::PerRow => per_row,
        Granularity::Block128x128 => {
            arguments["block_structure"] = json!([BLOCK, BLOCK]);
            "block"
        }
        _ => {
            arguments["group_size"] = json!(BLOCK);
            "group"
        }
    });
    arguments
}
