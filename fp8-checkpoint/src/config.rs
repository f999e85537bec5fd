//! What a model's config declares about its quantization.

use std::collections::BTreeMap;
use std::fmt;

use fancy_regex::Regex;
use fp8_ops::Granularity;
use serde_json::{Value, json};

use crate::error::{Context, bail, ensure};
use crate::{Activations, Error, Result};

/// The side of a block of weights, and the length of a 1×128 block of activations.
pub const BLOCK: usize = 128;
/// How many values of a row share a scale in MXFP8.
pub const MX_BLOCK: usize = 32;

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

/// Which of a layer's weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blocks {
    Native(Granularity),
    /// 1×32, which Hopper's GEMMs do not take.
    Mx,
}

/// What a config says of some layers.
#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    /// `None` if there is no config to declare it.
    pub weights: Option<Blocks>,
    /// `None` if they are static, so that each layer holds its own scale.
    pub activations: Option<Activations>,
}

/// A parsed quantization config. Its lists of ignored layers are not needed, since a tensor's dtype
/// shows whether it is quantized.
///
/// A scheme that cannot be read is kept as its error, so that it fails only its own layers.
#[derive(Debug)]
pub struct Declared {
    pub layout: Layout,
    /// Schemes for a module and all that is inside it. These win over the patterns.
    names: BTreeMap<String, Result<Scheme>>,
    patterns: Vec<(Result<Regex>, Result<Scheme>)>,
    /// Schemes for all the other modules of a class. `Linear` is first.
    classes: Vec<Result<Scheme>>,
}

const PER_TOKEN: Option<Activations> = Some(Activations::Dynamic(Granularity::PerRow));
const PER_1X128_BLOCK: Option<Activations> = Some(Activations::Dynamic(Granularity::Group1x128));
const WEIGHT_ONLY: Option<Activations> = Some(Activations::Unquantized);
const PER_TENSOR: Blocks = Blocks::Native(Granularity::PerTensor);
const PER_ROW: Blocks = Blocks::Native(Granularity::PerRow);
const PER_BLOCK: Blocks = Blocks::Native(Granularity::Block128x128);

impl Scheme {
    fn new(weights: Blocks, activations: Option<Activations>) -> Self {
        let weights = Some(weights);
        Self {
            weights,
            activations,
        }
    }
}

impl Declared {
    pub fn nothing() -> Self {
        let scheme = Scheme {
            weights: None,
            activations: WEIGHT_ONLY,
        };
        Self::uniform(Layout::Undeclared, scheme)
    }

    fn empty(layout: Layout) -> Self {
        Self {
            layout,
            names: BTreeMap::new(),
            patterns: Vec::new(),
            classes: Vec::new(),
        }
    }

    fn uniform(layout: Layout, scheme: Scheme) -> Self {
        Self {
            classes: vec![Ok(scheme)],
            ..Self::empty(layout)
        }
    }

    /// Reads a `quantization_config`. Indexing makes a missing key and a null the same.
    pub fn parse(config: &Value) -> Result<Self> {
        let method = &config["quant_method"];
        match method.as_str() {
            Some("compressed-tensors") => Self::groups(Layout::CompressedTensors, config),
            Some("fp8") => Self::fp8(config),
            Some("mxfp8") => Ok(Self::uniform(
                Layout::Fp8,
                Scheme::new(Blocks::Mx, PER_1X128_BLOCK),
            )),
            Some("fbgemm_fp8") => Self::fbgemm(config),
            Some("modelopt") => Self::modelopt(config),
            None if !config["quant_algo"].is_null() => Self::modelopt(config),
            _ => bail!(
                Unsupported,
                "unknown layout: `quant_method` is {method}, \
                 not compressed-tensors, fp8, mxfp8, modelopt or fbgemm_fp8"
            ),
        }
    }

    pub fn modelopt(config: &Value) -> Result<Self> {
        let nested = &config["quantization"];
        let config = if nested.is_object() { nested } else { config };
        if config["quant_algo"] != "MIXED_PRECISION" {
            return Ok(Self::uniform(Layout::ModelOpt, modelopt_scheme(config)?));
        }
        let Some(layers) = config["quantized_layers"].as_object() else {
            return Self::groups(Layout::ModelOpt, config);
        };
        let names = layers
            .iter()
            .map(|(name, layer)| (name.clone(), modelopt_scheme(layer)));
        Ok(Self {
            names: names.collect(),
            ..Self::empty(Layout::ModelOpt)
        })
    }

    fn fp8(config: &Value) -> Result<Self> {
        let (weights, dynamic) = match config["weight_block_size"] {
            Value::Null => (PER_TENSOR, PER_TOKEN),
            _ => (block(config, "weight_block_size")?, PER_1X128_BLOCK),
        };
        let activations = match &config["activation_scheme"] {
            scheme if scheme.is_null() || scheme == "dynamic" => dynamic,
            scheme if scheme == "static" => None,
            scheme => bail!("`activation_scheme` is {scheme}, not static or dynamic"),
        };
        Ok(Self::uniform(
            Layout::Fp8,
            Scheme::new(weights, activations),
        ))
    }

    fn fbgemm(config: &Value) -> Result<Self> {
        let cap = &config["activation_scale_ub"];
        let activations = match crate::json::number(cap) {
            Some(f64::INFINITY) => PER_TOKEN,
            Some(cap) if cap > 0.0 => Some(Activations::Capped(cap as f32)),
            None if cap.is_null() => PER_TOKEN,
            _ => bail!("`activation_scale_ub` is {cap}, but it must be a positive number"),
        };
        Ok(Self::uniform(
            Layout::Fbgemm,
            Scheme::new(PER_ROW, activations),
        ))
    }

    /// Reads `config_groups`, as compressed-tensors defines them.
    fn groups(layout: Layout, config: &Value) -> Result<Self> {
        let sparsity = &config["sparsity_config"]["format"];
        ensure!(
            sparsity.is_null() || sparsity == "dense" || sparsity == "sparse-24-bitmask",
            Unsupported,
            "unknown layout: the sparsity format is {sparsity}, not dense or sparse-24-bitmask"
        );
        check_transforms(&config["transform_config"])?;
        let Some(groups) = config["config_groups"].as_object() else {
            bail!(Unsupported, "unknown layout: there are no `config_groups`");
        };
        let (mut declared, linear) = (Self::empty(layout), vec![json!("Linear")]);
        for (name, group) in groups
            .iter()
            .filter(|(_, group)| !group["weights"].is_null())
        {
            let scheme = group_scheme(group).about(format_args!("the config's group `{name}`"));
            let targets = group["targets"].as_array().unwrap_or(&linear);
            for target in targets.iter().filter_map(Value::as_str) {
                let scheme = scheme.clone();
                if let Some(pattern) = target.strip_prefix("re:") {
                    declared.patterns.push((python_match(pattern), scheme));
                } else if target == "Linear" {
                    declared.classes.insert(0, scheme);
                } else if target.starts_with(char::is_uppercase) && !target.contains('.') {
                    declared.classes.push(scheme);
                } else {
                    declared.names.insert(target.to_owned(), scheme);
                }
            }
        }
        Ok(declared)
    }

    /// The schemes that may be a layer's. There are several only if the config targets classes,
    /// which the files do not record.
    pub fn schemes(&self, layer: &str) -> Result<&[Result<Scheme>]> {
        let mut modules = std::iter::successors(Some(layer), |name| Some(name.rsplit_once('.')?.0));
        if let Some(scheme) = modules.find_map(|name| self.names.get(name)) {
            return Ok(std::slice::from_ref(scheme));
        }
        for (pattern, scheme) in &self.patterns {
            let pattern = pattern.as_ref().map_err(Error::clone)?;
            if pattern
                .is_match(layer)
                .about(format_args!("the pattern `{pattern}`"))?
            {
                return Ok(std::slice::from_ref(scheme));
            }
        }
        Ok(&self.classes)
    }
}

/// A pattern that matches at the start of a name, as Python's `re.match` does.
pub fn python_match(pattern: &str) -> Result<Regex> {
    Regex::new(&format!("^(?:{pattern})")).about(format_args!("the pattern `{pattern}`"))
}

/// A rotation that was only folded into the weights needs nothing more. Any other must be applied to
/// activations as the model runs, and without it the weights give wrong results.
fn check_transforms(config: &Value) -> Result<()> {
    for (name, group) in config["config_groups"].as_object().into_iter().flatten() {
        for transform in group["apply"].as_array().into_iter().flatten() {
            let location = &transform["location"];
            ensure!(
                location == "weight_input" || location == "weight_output",
                Unsupported,
                "`transform_config` rotates activations as the model runs (`{name}`, at {location}), \
                 and its weights are wrong without that: use a copy with no such rotations"
            );
        }
    }
    Ok(())
}

fn modelopt_scheme(config: &Value) -> Result<Scheme> {
    let algorithm = &config["quant_algo"];
    Ok(match algorithm.as_str().map(str::to_uppercase).as_deref() {
        Some("FP8") => Scheme::new(PER_TENSOR, None),
        Some("FP8_PER_CHANNEL_PER_TOKEN") => Scheme::new(PER_ROW, PER_TOKEN),
        Some("FP8_PB_WO") => Scheme::new(PER_BLOCK, WEIGHT_ONLY),
        Some("MXFP8") => Scheme::new(Blocks::Mx, PER_1X128_BLOCK),
        _ => bail!(
            Unsupported,
            "unknown layout: `quant_algo` is {algorithm}, \
             not FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO or MXFP8"
        ),
    })
}

/// Some tools write every number with a point.
fn is_size(value: &Value, size: usize) -> bool {
    value.as_f64() == Some(size as f64)
}

fn block(config: &Value, key: &str) -> Result<Blocks> {
    let is = |size: &Value, sides: [usize; 2]| {
        size[2].is_null() && (0..2).all(|i| is_size(&size[i], sides[i]))
    };
    match &config[key] {
        size if is(size, [BLOCK, BLOCK]) || size == "128x128" => Ok(PER_BLOCK),
        size if is(size, [1, MX_BLOCK]) => Ok(Blocks::Mx),
        size => bail!(
            Unsupported,
            "unknown layout: `{key}` is {size}, not [128, 128] or [1, 32]"
        ),
    }
}

fn group_scheme(group: &Value) -> Result<Scheme> {
    let (weights, inputs) = (&group["weights"], &group["input_activations"]);
    let weights = strategy(weights).about("`weights`")?;
    if inputs.is_null() {
        return Ok(Scheme::new(weights, WEIGHT_ONLY));
    }
    let granularity = strategy(inputs).about("`input_activations`")?.granularity();
    let is_dynamic = inputs["dynamic"] == true;
    ensure!(
        is_dynamic || granularity == Granularity::PerTensor,
        Unsupported,
        "unknown layout: static activations must be scaled per tensor, not {granularity}"
    );
    Ok(Scheme::new(
        weights,
        is_dynamic.then_some(Activations::Dynamic(granularity)),
    ))
}

fn strategy(arguments: &Value) -> Result<Blocks> {
    let (kind, bits) = (&arguments["type"], &arguments["num_bits"]);
    ensure!(
        kind == "float" && (bits.is_null() || is_size(bits, 8)),
        Unsupported,
        "unknown layout: the type is {kind} with {bits} bits, not float with 8"
    );
    ensure!(
        arguments["symmetric"] != false,
        Unsupported,
        "unknown layout: it has zero points"
    );
    let (strategy, size) = (&arguments["strategy"], &arguments["group_size"]);
    match strategy.as_str() {
        // ModelOpt leaves the strategy out, and compressed-tensors then takes this one.
        None if strategy.is_null() && size.is_null() => Ok(PER_TENSOR),
        Some("tensor") => Ok(PER_TENSOR),
        Some("channel" | "token") => Ok(PER_ROW),
        Some("group") if is_size(size, BLOCK) => Ok(Blocks::Native(Granularity::Group1x128)),
        Some("group") if is_size(size, MX_BLOCK) => Ok(Blocks::Mx),
        Some("block") => block(arguments, "block_structure"),
        _ => bail!(
            Unsupported,
            "unknown layout: the strategy is {strategy}, \
             not tensor, channel, token, block, or group with a size of 128 or 32"
        ),
    }
}

impl Blocks {
    /// The granularity that a layer has once it is loaded.
    pub fn granularity(self) -> Granularity {
        match self {
            Self::Native(granularity) => granularity,
            Self::Mx => Granularity::Group1x128,
        }
    }

    /// The rows and columns of a block in the file. `None` is the whole axis.
    pub fn extent(self) -> [Option<usize>; 2] {
        match self {
            Self::Native(granularity) => granularity.block_extent(),
            Self::Mx => [Some(1), Some(MX_BLOCK)],
        }
    }
}
