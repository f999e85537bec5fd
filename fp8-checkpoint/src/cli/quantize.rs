//! `fp8 quantize`.

use bytemuck::Pod;
use clap::Args;
use fp8_ops::{Device, Element, Format, Granularity, ScaledTensor, TensorRef, bf16, f16, quantize};
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::json;

use super::output::{Conversion, Planned, ShardWriter, convert};
use super::recipe::{Recipe, Scheme, Target};
use super::{Paths, hub};
use crate::error::{Context, ensure, escape};
use crate::stored::Stored;
use crate::{Layout, Result};

const WORST_LAYERS_SHOWN: usize = 5;
/// How many values are converted to f32 at a time, which keeps them in the L1 cache.
const CHUNK: usize = 4096;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    /// Which values share a scale [default: row, or block in the fp8 layout]
    #[arg(long)]
    scheme: Option<Scheme>,
    /// The convention that DST follows
    #[arg(long, default_value = "compressed-tensors")]
    layout: Target,
    /// Also leave these layers alone: down_proj, 'layers.0.*_proj' or 're:.*mlp'. May be repeated
    #[arg(long, value_name = "PATTERN")]
    ignore: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result<Vec<String>> {
    let source = &arguments.paths.src;
    let model = hub::open(source)?;
    ensure!(
        model.layout() == Layout::Undeclared && model.layer_names().next().is_none(),
        "{}: it is already quantized: run `fp8 dequantize` first",
        source.display()
    );
    let recipe = Recipe::new(
        &model,
        arguments.scheme,
        arguments.layout,
        &arguments.ignore,
    );
    let recipe = recipe.in_file(source)?;
    let mut config = model.config.clone().unwrap_or_else(|| json!({}));
    config["quantization_config"] = recipe.quantization_config();

    let mut job = Quantizing {
        recipe,
        sqnr: Vec::new(),
    };
    let sizes = convert(&model, &arguments.paths, Some(&config), &mut job)?;
    job.recipe.warn_of_loaders();

    job.sqnr.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (count, granularity) = (job.sqnr.len(), job.recipe.granularity());
    let mut lines = vec![
        format!("Quantized {count} layers to E4M3, scaled {granularity}: {sizes}."),
        "Lowest SQNR:".to_owned(),
    ];
    for (decibels, name) in job.sqnr.iter().take(WORST_LAYERS_SHOWN) {
        lines.push(format!("  {decibels:5.1} dB  {}", escape(name)));
    }
    Ok(lines)
}

struct Quantizing<'a> {
    recipe: Recipe<'a>,
    sqnr: Vec<(f64, String)>,
}

impl Conversion for Quantizing<'_> {
    fn plan(&self, tensor: Stored) -> Vec<Planned> {
        match self.recipe.scales_of(tensor) {
            Some(scales) => vec![Planned::like(tensor, Dtype::F8_E4M3), scales],
            None => vec![Planned::like(tensor, tensor.dtype)],
        }
    }

    fn write(&mut self, tensor: Stored, shard: &mut ShardWriter) -> Result<()> {
        shard.start(tensor.name)?;
        let Some(planned) = self.recipe.scales_of(tensor) else {
            check_no_nan(tensor)?;
            return shard.write(tensor.bytes);
        };
        let weight = quantize_stored(tensor, self.recipe.granularity())?;
        let scales = weight.scales().host_slice::<f32>();
        // Any value that is not finite makes the scale of its block NaN.
        ensure!(
            scales.iter().all(|scale| scale.is_finite()),
            "`{}` holds NaN or an infinity",
            tensor.name
        );
        let mut rows = (0..tensor.shape[0]).map(|row| weight.codes().host_row(row));
        let (written, decibels) = rayon::join(
            || rows.try_for_each(|codes| shard.write(codes)),
            || sqnr(tensor, &weight),
        );
        written?;
        self.sqnr.push((decibels?, tensor.name.to_owned()));
        shard.start(&planned.name)?;
        shard.write(bytemuck::cast_slice(scales))
    }
}

/// Reads the values in place, unless the file leaves them unaligned.
fn quantize_stored(tensor: Stored, granularity: Granularity) -> Result<ScaledTensor> {
    fn borrow<T: Element + Pod>(tensor: Stored<'_>) -> Option<TensorRef<'_>> {
        let values = bytemuck::try_cast_slice::<u8, T>(tensor.bytes).ok()?;
        TensorRef::from_slice(values, tensor.shape).ok()
    }
    let borrowed = match tensor.dtype {
        Dtype::F32 => borrow::<f32>(tensor),
        Dtype::F16 => borrow::<f16>(tensor),
        _ => borrow::<bf16>(tensor),
    };
    Ok(match borrowed {
        Some(values) => quantize(values, Format::E4M3, granularity)?,
        None => quantize(&tensor.upload(&Device::cpu())?, Format::E4M3, granularity)?,
    })
}

/// Infinities pass, because attention masks hold them.
fn check_no_nan(tensor: Stored) -> Result<()> {
    if tensor.high_precision().is_none() {
        return Ok(());
    }
    let starts = (0..tensor.len()).into_par_iter().step_by(CHUNK);
    starts.try_for_each_init(Vec::new, |values, start| {
        values.clear();
        tensor.read_f32(start..tensor.len().min(start + CHUNK), values)?;
        let has_nan = values
            .iter()
            .fold(false, |seen, value| seen | value.is_nan());
        ensure!(!has_nan, "`{}` holds NaN", tensor.name);
        Ok(())
    })
}

/// The ratio of signal to quantization noise, in decibels.
fn sqnr(original: Stored, weight: &ScaledTensor) -> Result<f64> {
    let (rows, cols) = (original.shape[0], original.shape[1]);
    let [down, across] = weight.granularity().block_extent();
    let (down, across) = (down.unwrap_or(rows), across.unwrap_or(cols));
    let buffers = || (Vec::new(), vec![0.0; cols]);
    let energies = (0..rows)
        .into_par_iter()
        .map_init(buffers, |(values, codes), row| {
            values.clear();
            original.read_f32(row * cols..(row + 1) * cols, values)?;
            weight
                .format()
                .decode_slice(weight.codes().host_row(row), codes);
            let scales = weight.scales().host_row::<f32>(row / down);
            let blocks = values.chunks(across).zip(codes.chunks(across)).zip(scales);
            Ok(blocks
                .map(|((values, codes), &scale)| energy(values, codes, scale))
                .fold([0.0; 2], add))
        });
    let [signal, noise] = energies
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .fold([0.0; 2], add);
    Ok(if noise > 0.0 {
        10.0 * (signal / noise).log10()
    } else {
        f64::INFINITY
    })
}

fn add(a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
    [a[0] + b[0], a[1] + b[1]]
}

/// The sums of squares of the values and of their errors.
fn energy(values: &[f32], codes: &[f32], scale: f32) -> [f64; 2] {
    // Separate accumulators let the loop vectorize. They are in units of the scale, so f32 has the range.
    const ACCUMULATORS: usize = 32;
    let (mut signal, mut noise, multiplier) =
        ([0.0; ACCUMULATORS], [0.0; ACCUMULATORS], scale.recip());
    for (values, codes) in values.chunks(ACCUMULATORS).zip(codes.chunks(ACCUMULATORS)) {
        let accumulators = signal.iter_mut().zip(&mut noise);
        for ((signal, noise), (value, code)) in accumulators.zip(values.iter().zip(codes)) {
            let exact = value * multiplier;
            *signal += exact * exact;
            *noise += (exact - code) * (exact - code);
        }
    }
    [signal, noise].map(|sums| f64::from(sums.iter().sum::<f32>()) * f64::from(scale).powi(2))
}
