//! The losses as a table, a CSV file and a plot.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf32;
use plotters::prelude::*;

use crate::{Run, SEEDS, TOLERANCE};

/// The points of a curve in the plot.
const POINTS: usize = 30;
const COLOURS: [RGBColor; 5] = [
    BLACK,
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
];

/// The runs of each recipe, the baseline's first.
fn by_recipe(runs: &[Run]) -> impl Iterator<Item = (&str, &[Run])> {
    let label = |recipe| {
        if recipe == runs[0].recipe {
            "bf16"
        } else {
            recipe
        }
    };
    (runs.chunks(SEEDS as usize)).map(move |seeds| (label(seeds[0].recipe), seeds))
}

/// Prints the final losses, and fails if one is too far from the baseline's for the same seed.
pub fn compare(runs: &[Run]) -> Result<()> {
    println!("The loss on held-out text for each seed, and against bf16:");
    let mut outliers = Vec::new();
    for (recipe, seeds) in by_recipe(runs) {
        print!("{recipe:20}");
        for (run, baseline) in seeds.iter().zip(runs) {
            let change = run.final_loss / baseline.final_loss - 1.0;
            print!("  {:.4} {:+.2}%", run.final_loss, 100.0 * change);
            if change.is_nan() || change.abs() > TOLERANCE {
                outliers.push(format!("{recipe} with seed {}", run.seed));
            }
        }
        println!();
    }
    let percent = 100.0 * TOLERANCE;
    ensure!(
        outliers.is_empty(),
        "not within {percent}% of bf16: {}",
        outliers.join(", ")
    );
    Ok(())
}

pub fn write_csv(path: &Path, runs: &[Run]) -> Result<()> {
    let mut csv = "recipe,seed,step,loss\n".to_owned();
    for (recipe, seeds) in by_recipe(runs) {
        for run in seeds {
            for (step, loss) in run.curve.iter().enumerate() {
                writeln!(csv, "{recipe},{},{step},{loss}", run.seed)?;
            }
        }
    }
    fs::write(path, csv).with_context(|| path.display().to_string())
}

type Curve = Vec<(f32, f32)>;

/// Steps and losses, as means over the seeds and over a stretch of steps.
fn smoothed(seeds: &[Run]) -> Curve {
    let steps: Vec<usize> = (0..seeds[0].curve.len()).collect();
    let point = |stretch: &[usize]| {
        let losses = seeds
            .iter()
            .flat_map(|run| stretch.iter().map(|&step| run.curve[step]));
        let middle = stretch[0] as f32 + stretch.len() as f32 / 2.0;
        (
            middle,
            losses.sum::<f32>() / (seeds.len() * stretch.len()) as f32,
        )
    };
    steps
        .chunks(steps.len().div_ceil(POINTS))
        .map(point)
        .collect()
}

/// Draws the curves, and beside them each one's distance from the baseline.
pub fn draw(path: &Path, runs: &[Run]) -> Result<()> {
    let losses: Vec<_> = by_recipe(runs)
        .map(|(recipe, seeds)| (recipe, smoothed(seeds)))
        .collect();
    let against_baseline = |&(recipe, ref curve): &(_, Curve)| {
        let points = curve.iter().zip(&losses[0].1);
        let change = points.map(|(&(step, loss), (_, base))| (step, 100.0 * (loss / base - 1.0)));
        (recipe, change.collect())
    };
    let changes: Vec<(_, Curve)> = losses.iter().map(against_baseline).collect();

    let canvas = SVGBackend::new(path, (960, 360)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let (left, right) = canvas.split_horizontally(480);
    draw_panel(&left, "training loss, nats for each byte", &losses)?
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE)
        .draw()?;
    draw_panel(&right, "against bf16, %", &changes)?;
    canvas.present().with_context(|| path.display().to_string())
}

fn draw_panel<'a, 'b>(
    area: &'a DrawingArea<SVGBackend<'b>, Shift>,
    title: &str,
    curves: &[(&str, Curve)],
) -> Result<ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf32, RangedCoordf32>>> {
    let points = || curves.iter().flat_map(|(_, curve)| curve);
    let last_step = points().map(|point| point.0).fold(1.0, f32::max);
    let low = points().map(|point| point.1).fold(f32::MAX, f32::min);
    let high = points().map(|point| point.1).fold(f32::MIN, f32::max);
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 18))
        .margin(12)
        .x_label_area_size(36)
        .y_label_area_size(40)
        .build_cartesian_2d(0.0..last_step, low - 0.1..high + 0.1)?;
    (chart.configure_mesh().max_light_lines(0).x_desc("step"))
        .x_label_formatter(&|step| format!("{step:.0}"))
        .draw()?;
    for ((recipe, curve), colour) in curves.iter().zip(COLOURS) {
        chart
            .draw_series(LineSeries::new(curve.iter().copied(), colour))?
            .label(*recipe)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour));
    }
    Ok(chart)
}
