//! Quantizes and multiplies linear layers, and reports how fast and how accurate that was.

mod layer;
mod measure;
mod model;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use fp8_ops::Device;
use pico_args::Arguments;

use layer::Layer;
use measure::{CHECKED_TOKENS, Measurement, measure};
use model::Model;

const USAGE: &str = "\
Quantizes a layer's weight and input to E4M3 with a scale for each row, and multiplies them.

  --weights FILE   Do that for each linear weight of a safetensors file, not for a random one.
  --tokens M       The rows of the input. The default is 4096 on a GPU and 128 on the CPU.
  --sparse         Prune the weight to 2:4 by magnitude first, and use the sparse GEMM.
  --cut FILE       With --weights: write one weight of each shape to FILE, and run nothing.
";

const SPARSE_NOTE: &str = "\
That product uses the pruned weight, so SQNR shows the error of FP8 and the kernel alone.
The last figure is the error of pruning alone: that product against the whole weight's.
TFLOP/s counts the pruned zeros too.";

/// The product of two E4M3 operands has an SQNR of about 28 dB. Below this bound, something is
/// wrong.
const MIN_SQNR_DB: f64 = 25.0;
const RANDOM_LAYER: [usize; 2] = [4096, 4096];
const MAX_TOKENS: usize = 1 << 16;

fn main() -> ExitCode {
    match run(Arguments::from_env(), &mut io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(mut args: Arguments, out: &mut impl Write) -> Result<()> {
    if args.contains(["-h", "--help"]) {
        return Ok(write!(out, "{USAGE}")?);
    }
    let weights: Option<PathBuf> = args.opt_value_from_str("--weights")?;
    let tokens: Option<usize> = args.opt_value_from_str("--tokens").context("--tokens")?;
    let cut: Option<PathBuf> = args.opt_value_from_str("--cut")?;
    let sparse = args.contains("--sparse");
    if let Some(unknown) = args.finish().first() {
        bail!("unexpected argument `{}`; see --help", unknown.display());
    }
    if let Some(tokens) = tokens {
        ensure!(
            (1..=MAX_TOKENS).contains(&tokens),
            "--tokens must be 1 to {MAX_TOKENS}, but it is {tokens}"
        );
    }

    let model = weights.as_deref().map(Model::open).transpose()?;
    match (model, cut) {
        (Some(model), Some(path)) => model.save_one_of_each_shape(&path),
        (Some(model), None) => report(model.layers(), tokens, sparse, out),
        (None, Some(_)) => bail!("--cut needs --weights"),
        (None, None) => report([Layer::random(RANDOM_LAYER)], tokens, sparse, out),
    }
}

fn report(
    layers: impl IntoIterator<Item = Layer>,
    tokens: Option<usize>,
    sparse: bool,
    out: &mut impl Write,
) -> Result<()> {
    let device = match Device::cuda(0) {
        Ok(gpu) => gpu,
        Err(reason) => {
            writeln!(out, "No GPU to run on, so this is the CPU path ({reason}).")?;
            Device::cpu()
        }
    };
    let tokens = tokens.unwrap_or(if device.is_cpu() { 128 } else { 4096 });
    writeln!(out, "Device: {}", device.name())?;
    writeln!(
        out,
        "The time is the GEMM's, with warm caches. SQNR is against the unquantized product,"
    )?;
    writeln!(
        out,
        "over the first {} rows of normal input.",
        tokens.min(CHECKED_TOKENS)
    )?;
    if sparse {
        writeln!(out, "{SPARSE_NOTE}")?;
    }
    let pruning = if sparse { " pruning dB" } else { "" };
    writeln!(
        out,
        "\n{:<44} {:>18} {:>10} {:>9} {:>8}{pruning}  kernel",
        "layer", "M×N×K", "µs", "TFLOP/s", "SQNR dB"
    )?;

    let (mut results, mut pruning_results) = (Vec::new(), Vec::new());
    for layer in layers {
        let Measurement {
            kernel,
            seconds,
            sqnr_db,
            pruning_sqnr_db,
        } = measure(&device, &layer, tokens, sparse).with_context(|| layer.name.clone())?;
        let Layer {
            name,
            shape: [n, k],
            ..
        } = layer;
        let (shape, micros) = (format!("{tokens}×{n}×{k}"), seconds * 1e6);
        let tflops = 2e-12 * (tokens * n * k) as f64 / seconds;
        let pruning = pruning_sqnr_db.map_or(String::new(), |db| format!("{db:>11.1}"));
        writeln!(
            out,
            "{name:<44} {shape:>18} {micros:>10.1} {tflops:>9.2} {sqnr_db:>8.1}{pruning}  {kernel}"
        )?;
        ensure!(!sqnr_db.is_nan(), "the product of {name} is not finite");
        results.push((sqnr_db, name));
        pruning_results.extend(pruning_sqnr_db);
    }

    let (lowest, name) = results
        .iter()
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .context("no layers")?;
    if results.len() > 1 {
        writeln!(
            out,
            "\nThe lowest SQNR of {} layers is {lowest:.1} dB, in {name}.",
            results.len()
        )?;
    }
    pruning_results.sort_by(f64::total_cmp);
    if let [least, .., most] = pruning_results[..] {
        let median = pruning_results[pruning_results.len() / 2];
        writeln!(
            out,
            "Pruning alone leaves {least:.1} to {most:.1} dB, with a median of {median:.1}."
        )?;
    }
    ensure!(
        *lowest >= MIN_SQNR_DB,
        "{name} has an SQNR of {lowest:.1} dB, under {MIN_SQNR_DB}"
    );
    Ok(())
}

#[cfg(test)]
mod tests;
