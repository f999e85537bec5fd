//! The `fp8` command, for a program that wants to offer it under its own entry point.

mod companions;
mod conversion;
mod dequantize;
mod encode;
mod hub;
mod inspect;
mod quantize;
mod recipe;
mod repository;
#[cfg(unix)]
mod signals;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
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

/// Runs the command that the process's arguments name. It takes over the signals that end a process.
pub fn main() -> ExitCode {
    #[cfg(unix)]
    signals::clean_up_on_exit();
    let report = match Command::parse() {
        Command::Quantize(arguments) => quantize::run(&arguments),
        Command::Dequantize(arguments) => dequantize::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
    };
    match report.and_then(|lines| print(&lines)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error}");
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
    // Unlike `eprintln!`, this does not panic if nobody is reading.
    let _ = writeln!(io::stderr(), "warning: {}", escape(message));
}

/// A bar that shows only on a terminal.
fn progress(bytes: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left");
    ProgressBar::new(bytes as u64)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
