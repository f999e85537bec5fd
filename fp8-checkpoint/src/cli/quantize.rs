//! `fp8 quantize`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;

use bytemuck::Pod;
use clap::{Args, ValueEnum};
use fp8_ops::{Element, Granularity, bf16, f16};
use indicatif::DecimalBytes;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::conversion::Paths;
use super::encode::{add, check_no_nan, encode};
use super::recipe::{self, Options, Piece, Recipe};
use crate::declare::Scheme;
use crate::error::{Context, bail, ensure, escape};
use crate::json::{CONFIG_LIMIT, number, read_json};
use crate::names::wildcard;
use crate::output::{Planned, ShardWriter};
use crate::{Activations, Checkpoint, Layout, RawTensor, Result, Writer};

const WORST_LAYERS_SHOWN: usize = 5;
/// Plain tensors are named in the summary if those of one name hold this share of the weights.
const LARGE_SHARE: f64 = 0.01;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    /// Which values share a scale [default: row, block in the fp8 layout, or tensor for GPT-2's Conv1D]
    #[arg(long)]
    scheme: Option<Weights>,
    /// The convention that DST follows
    #[arg(long, default_value = "compressed-tensors")]
    layout: Target,
    /// Also leave these layers alone: down_proj, 'layers.0.*_proj' or 're:.*mlp'. May be repeated
    #[arg(long, value_name = "PATTERN")]
    ignore: Vec<String>,
    /// How inputs are to be quantized, in compressed-tensors [default: token, or 1×128 beside blocks]
    #[arg(long)]
    activations: Option<Inputs>,
    /// Declare static activations, from a JSON object of each layer's scale. The key "*" covers the rest
    #[arg(long, value_name = "FILE", conflicts_with = "activations")]
    input_scales: Option<PathBuf>,
    /// In the fp8 layout, also quantize the stacks of experts that transformers reads only on an FP8 GPU
    #[arg(long)]
    stacked_experts: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Weights {
    /// One scale for each weight
    Tensor,
    /// One scale for each output
    Row,
    /// One scale for each 128×128 block
    Block,
}

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    CompressedTensors,
    Fp8,
}

#[derive(Clone, Copy, ValueEnum)]
enum Inputs {
    /// A scale for each token, found as the model runs
    Token,
    /// One scale for the whole input, found as the model runs. Experts under --scheme tensor need it in vLLM and SGLang
    Tensor,
    /// Only the weights are FP8
    None,
}

impl Arguments {
    fn options(&self) -> Result<Options<'_>> {
        let (layout, granularity) = match (self.layout, self.scheme) {
            (Target::Fp8, Some(Weights::Row)) => {
                bail!("the fp8 layout has no scales for rows: use --scheme block or tensor")
            }
            (Target::Fp8, Some(Weights::Tensor)) => (Layout::Fp8, Granularity::PerTensor),
            (Target::Fp8, _) => (Layout::Fp8, Granularity::Block128x128),
            (_, Some(Weights::Tensor)) => (Layout::CompressedTensors, Granularity::PerTensor),
            (_, Some(Weights::Block)) => (Layout::CompressedTensors, Granularity::Block128x128),
            _ => (Layout::CompressedTensors, Granularity::PerRow),
        };
        ensure!(
            layout != Layout::Fp8 || (self.activations.is_none() && self.input_scales.is_none()),
            "--activations and --input-scales need --layout compressed-tensors"
        );
        ensure!(
            !self.stacked_experts
                || (layout, granularity) == (Layout::Fp8, Granularity::Block128x128),
            "--stacked-experts needs --layout fp8, with its blocks"
        );
        Ok(Options {
            layout,
            granularity,
            ignore: &self.ignore,
            stacked_experts: self.stacked_experts,
        })
    }

    /// Reads the static scales. A key that names no layer is a slip, which `*` would hide.
    fn static_scales(&self, recipe: &Recipe) -> Result<Option<Value>> {
        let Some(path) = &self.input_scales else {
            return Ok(None);
        };
        let Some(scales) = read_json(path, CONFIG_LIMIT)? else {
            bail!("--input-scales: there is no file {}", path.display());
        };
        let mut unknown = scales.as_object().cloned().unwrap_or_default();
        for name in recipe.values().flatten().map(layer_name).chain(["*"]) {
            unknown.remove(name);
        }
        match unknown.keys().next() {
            Some(key) => bail!("{}: `{key}` is not a layer of the model", path.display()),
            None => Ok(Some(scales)),
        }
    }

    fn activations(
        &self,
        layer: &str,
        weights: Granularity,
        scales: Option<&Value>,
    ) -> Result<Activations> {
        if let Some(scales) = scales {
            let Some(scale) = scales.get(layer).or(scales.get("*")).and_then(number) else {
                bail!("--input-scales has no number for `{layer}`, and none for \"*\"");
            };
            return Ok(Activations::Static(scale as f32));
        }
        Ok(match self.activations {
            Some(Inputs::None) => Activations::Unquantized,
            Some(Inputs::Tensor) => Activations::Dynamic(Granularity::PerTensor),
            None if weights == Granularity::Block128x128 => {
                Activations::Dynamic(Granularity::Group1x128)
            }
            _ => Activations::Dynamic(Granularity::PerRow),
        })
    }
}

fn layer_name<'a>(piece: &'a Piece) -> &'a str {
    piece.name.strip_suffix(".weight").unwrap_or(&piece.name)
}

/// What the layers share while they are written.
#[derive(Default)]
struct Progress {
    codes: Vec<u8>,
    /// Each layer's ratio of signal to quantization noise, in decibels.
    sqnr: Vec<(f64, String)>,
}

pub fn run(arguments: &Arguments) -> Result<Vec<String>> {
    let (paths, mut options) = (&arguments.paths, arguments.options()?);
    let (source, (model, left_out)) = (&paths.source.src, paths.source.open()?);
    ensure!(
        model.layout() == Layout::Undeclared && model.layers.is_empty(),
        "{}: it is already quantized: run `fp8 dequantize` first",
        source.display()
    );
    let progress = &RefCell::<Progress>::default();
    let writer = paths.writer(
        &model,
        options.layout,
        Some(model.config.clone().unwrap_or(json!({}))),
    )?;
    if arguments.scheme.is_none() && writer.architecture.has_conv1d() {
        options.granularity = Granularity::PerTensor;
    }
    let recipe = recipe::decide(&model, &writer.architecture, &options).in_file(source)?;
    let (must_unstack, scales) = (
        writer.architecture.unstacks(options.layout),
        arguments.static_scales(&recipe)?,
    );
    let (sizes, left_out) = paths.convert(&model, left_out, writer, |tensor, writer| {
        let pieces = recipe.get(tensor.name).map_or(&[][..], Vec::as_slice);
        let is_cut = must_unstack && pieces.iter().any(|piece| piece.name != tensor.name);
        if !is_cut && pieces.iter().all(|piece| piece.verdict.is_err()) {
            return writer.plain(
                Planned::new(tensor.name, tensor.dtype, tensor.shape),
                move |shard| {
                    check_no_nan(tensor)?;
                    shard.write(tensor.bytes)
                },
            );
        }
        pieces.iter().try_for_each(|piece| {
            let scheme = piece.verdict.ok().map(|weights| {
                let activations =
                    arguments.activations(layer_name(piece), weights, scales.as_ref());
                activations.map(|activations| Scheme {
                    weights,
                    activations,
                })
            });
            let add = match tensor.dtype {
                Dtype::F32 => add_piece::<f32>,
                Dtype::F16 => add_piece::<f16>,
                _ => add_piece::<bf16>,
            };
            add(piece.clone(), scheme.transpose()?, progress, writer)
        })
    })?;

    let mut sqnr = progress.take().sqnr;
    sqnr.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut lines = vec![format!(
        "Quantized {} layers to E4M3, scaled {}: {sizes}.",
        sqnr.len(),
        options.granularity
    )];
    lines.extend(shares(&model, &recipe));
    lines.push("Lowest SQNR:".to_owned());
    let worst = sqnr.iter().take(WORST_LAYERS_SHOWN);
    lines.extend(worst.map(|(decibels, name)| format!("  {decibels:5.1} dB  {}", escape(name))));
    lines.extend(left_out);
    Ok(lines)
}

fn add_piece<'a, T: Element + Pod + Send + Sync>(
    piece: Piece<'a>,
    scheme: Option<Scheme>,
    progress: &'a RefCell<Progress>,
    writer: &mut Writer<'a>,
) -> Result<()> {
    let (name, shape, source) = (layer_name(&piece).to_owned(), piece.shape(), piece.source);
    let Some(scheme) = scheme else {
        return writer.plain(
            Planned::new(&piece.name, source.dtype, &shape),
            move |shard| {
                let values = piece.values::<T>(piece.matrices.start);
                let bytes = bytemuck::cast_slice(&values);
                check_no_nan(RawTensor { bytes, ..source })?;
                shard.write(bytes)
            },
        );
    };
    let count = piece.is_stack.then_some(piece.matrices.len());
    writer.quantized(
        &name,
        count,
        shape,
        scheme,
        move |shard: &mut ShardWriter| {
            let (mut progress, mut scales, mut total) =
                (progress.borrow_mut(), Vec::new(), [0.0; 2]);
            for index in piece.matrices.clone() {
                let values = piece.values::<T>(index);
                let matrix = RawTensor {
                    shape: &shape,
                    bytes: bytemuck::cast_slice(&values),
                    ..source
                };
                let (own, energies) =
                    encode::<T>(matrix, scheme.weights, &mut progress.codes, shard)?;
                scales.extend(own);
                total = add(total, energies);
            }
            let [signal, noise] = total;
            let decibels = if noise > 0.0 {
                10.0 * (signal / noise).log10()
            } else {
                f64::INFINITY
            };
            progress.sqnr.push((decibels, piece.name));
            Ok(scales)
        },
    )
}

/// Says what share of the weights became FP8, and names what stayed large.
fn shares(model: &Checkpoint, recipe: &Recipe) -> Vec<String> {
    let (mut total, mut quantized, mut plain) = (0, 0, BTreeMap::<_, [usize; 2]>::new());
    for tensor in model.shards.iter().filter(RawTensor::is_float) {
        let pieces = recipe.get(tensor.name).map_or(&[][..], Vec::as_slice);
        let done = pieces.iter().filter(|piece| piece.verdict.is_ok()).count() * tensor.len()
            / pieces.len().max(1);
        let reason = pieces
            .iter()
            .find_map(|piece| piece.verdict.err())
            .unwrap_or(recipe::NOT_LINEAR);
        let [values, bytes] = plain.entry((wildcard(tensor.name), reason)).or_default();
        *values += tensor.len() - done;
        *bytes += (tensor.len() - done) * tensor.dtype.bitsize() / 8;
        (total, quantized) = (total + tensor.len(), quantized + done);
    }
    let share = |values: usize| values as f64 / total as f64;
    let mut large: Vec<_> = plain
        .into_iter()
        .filter(|(_, [values, _])| share(*values) >= LARGE_SHARE)
        .collect();
    large.sort_by_key(|(_, [values, _])| std::cmp::Reverse(*values));
    let ending = if large.is_empty() {
        "."
    } else {
        ". The largest of the rest:"
    };
    let mut lines = vec![format!(
        "{:.1}% of the weights are FP8{ending}",
        100.0 * share(quantized)
    )];
    lines.extend(large.into_iter().map(|((name, reason), [values, bytes])| {
        format!(
            "  {:5.1}%  {} ({}): {reason}",
            100.0 * share(values),
            escape(&name),
            DecimalBytes(bytes as u64)
        )
    }));
    lines
}
