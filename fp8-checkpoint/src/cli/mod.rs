//! The `fp8` command.

mod dequantize;
mod hub;
mod inspect;
mod output;
mod quantize;
mod recipe;
mod repository;
mod staging;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::Result;
use crate::error::{Context, escape};

/// Quantizes, dequantizes and inspects FP8 models. It needs no GPU.
#[derive(Parser)]
#[command(name = "fp8", version)]
enum Command {
    /// Write an FP8 model that transformers can load
    Quantize(quantize::Arguments),
    /// Write a plain model from an FP8 one
    Dequantize(dequantize::Arguments),
    /// Show a model's layout, and the format, scales and codes of each layer
    Inspect(inspect::Arguments),
}

/// The arguments of every command that writes a model.
#[derive(Args)]
struct Paths {
    /// A model folder, a .safetensors file, or a Hugging Face name such as owner/model
    src: PathBuf,
    /// The folder to write
    dst: PathBuf,
    /// Replace DST if it exists
    #[arg(long)]
    force: bool,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let report = match Command::parse() {
        Command::Quantize(arguments) => quantize::run(&arguments),
        Command::Dequantize(arguments) => dequantize::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
    };
    match report.and_then(|lines| print(&lines)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn print(lines: &[String]) -> Result<()> {
    match writeln!(io::stdout(), "{}", lines.join("\n")) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.about("standard output"),
    }
}

fn warn(message: &str) {
    eprintln!("warning: {}", escape(message));
}

/// A bar that shows only on a terminal.
fn progress(bytes: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left");
    ProgressBar::new(bytes as u64)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
