//! Trains a small byte-level language model in bf16 and under each FP8 recipe, and compares them.

mod adam;
mod model;
mod report;
mod text;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use fp8_ops::Device;
use fp8_ops::linear::{Recipe, convert};
use indicatif::{ProgressBar, ProgressStyle};
use pico_args::Arguments;
use rayon::prelude::*;

use model::LanguageModel;
use text::Text;

const USAGE: &str = "\
Trains a byte-level language model in bf16 and under each FP8 recipe, with three seeds each.
Fails if a recipe's final loss is not within 2% of bf16's for every seed.

  --text PATH   A file, or a folder whose .md and .rs files are read. The default is this project.
  --steps N     The steps of each run. The default is 600.
  --out FOLDER  Where training.csv and training.svg go. The default is ./results.
  --cpu         Use the CPU even if there is a GPU.
";

/// The baseline comes first.
const RECIPES: [&str; 5] = [
    "unquantized",
    "tensorwise",
    "rowwise",
    "rowwise_with_gw_hp",
    "blockwise",
];
const SEEDS: u64 = 3;
const BATCH: usize = 512;
const HELD_OUT_BATCHES: usize = 32;
const PEAK_LEARNING_RATE: f32 = 3e-3;
const TOLERANCE: f32 = 0.02;

/// The losses of one training run, in nats for each byte.
struct Run {
    recipe: &'static str,
    seed: u64,
    /// The loss of each step's batch.
    curve: Vec<f32>,
    /// The loss on the held-out text, after the last step.
    final_loss: f32,
}

fn main() -> Result<()> {
    let mut args = Arguments::from_env();
    if args.contains(["-h", "--help"]) {
        print!("{USAGE}");
        return Ok(());
    }
    let project = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..");
    let text = args.opt_value_from_str("--text")?.unwrap_or_else(project);
    let steps: usize = args.opt_value_from_str("--steps")?.unwrap_or(600);
    let out: PathBuf = args
        .opt_value_from_str("--out")?
        .unwrap_or("results".into());
    let on_cpu = args.contains("--cpu") || Device::cuda(0).is_err();
    if let Some(unknown) = args.finish().first() {
        bail!("unexpected argument `{}`; see --help", unknown.display());
    }
    ensure!(steps > 0, "--steps must be at least 1");
    std::fs::create_dir_all(&out).with_context(|| out.display().to_string())?;

    // Each run opens the GPU for itself, and so has a stream of its own.
    let open = || {
        if on_cpu {
            Ok(Device::cpu())
        } else {
            Device::cuda(0)
        }
    };
    let text = Text::read(&text)?;
    println!(
        "{steps} steps of {BATCH} bytes, from {text}, on {}",
        open()?.name()
    );

    let jobs = RECIPES.map(|recipe| (0..SEEDS).map(move |seed| (recipe, seed)));
    let jobs: Vec<_> = jobs.into_iter().flatten().collect();
    let progress = progress_bar(jobs.len() * steps)?;
    let runs = (jobs.into_par_iter().with_max_len(1))
        .map(|(recipe, seed)| {
            let run = train(&open()?, &text, (recipe, seed), steps, &progress);
            run.with_context(|| format!("training under {recipe}"))
        })
        .collect::<Result<Vec<_>>>()?;
    progress.finish_and_clear();

    report::write_csv(&out.join("training.csv"), &runs)?;
    report::draw(&out.join("training.svg"), &runs)?;
    println!("The loss curves are in {}.", out.display());
    report::compare(&runs)
}

/// The seed alone decides the first weights and the batches, so only the arithmetic differs.
fn train(
    device: &Device,
    text: &Text,
    (recipe, seed): (&'static str, u64),
    steps: usize,
    progress: &ProgressBar,
) -> Result<Run> {
    let mut random = Rng::with_seed(seed);
    let mut model = LanguageModel::new(device, &mut random)?;
    convert(&mut model, recipe.parse::<Recipe>()?, |_, _| true)?;

    let mut curve = Vec::with_capacity(steps);
    for step in 0..steps {
        let batch = text.training_batch(BATCH, &mut random);
        curve.push(model.train(&batch, learning_rate(step, steps))?);
        progress.inc(1);
    }

    let held_out = text.held_out_samples(HELD_OUT_BATCHES * BATCH);
    let losses = held_out.chunks(BATCH).map(|batch| model.evaluate(batch));
    Ok(Run {
        recipe,
        seed,
        curve,
        final_loss: losses.sum::<Result<f32>>()? / HELD_OUT_BATCHES as f32,
    })
}

/// It rises over the first twentieth of the steps, and falls to zero in a straight line.
fn learning_rate(step: usize, steps: usize) -> f32 {
    let done = (step as f32 + 0.5) / steps as f32;
    PEAK_LEARNING_RATE * (done * 20.0).min(1.0) * (1.0 - done)
}

fn progress_bar(steps: usize) -> Result<ProgressBar> {
    if !io::stderr().is_terminal() {
        return Ok(ProgressBar::hidden());
    }
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {eta} left")?;
    Ok(ProgressBar::new(steps as u64).with_style(style))
}
