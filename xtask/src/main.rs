//! The project's chores. It depends on no product crate, so it builds in seconds.

#[cfg(feature = "bindgen")]
mod bindings;

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use pico_args::Arguments;
use xshell::Shell;

const USAGE: &str = "\
usage: cargo xtask COMMAND

  bindgen [--check]   Regenerate fp8-sys/src/bindings.rs from fp8.h. Needs libclang.
";

fn main() -> ExitCode {
    match run(Arguments::from_env()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(mut args: Arguments) -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(std::env::var("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?);
    sh.change_dir("..");
    match args.subcommand()?.as_deref() {
        Some("bindgen") => bindgen(&sh, args.contains("--check")),
        Some("help") | None => {
            print!("{USAGE}");
            Ok(())
        }
        Some(other) => bail!("no command `{other}`\n\n{USAGE}"),
    }
}

#[cfg(feature = "bindgen")]
use bindings::regenerate as bindgen;

#[cfg(not(feature = "bindgen"))]
fn bindgen(sh: &Shell, check: bool) -> Result<()> {
    let check = check.then_some("--check");
    let with_bindgen = [
        "--package",
        "xtask",
        "--profile",
        "xtask",
        "--features",
        "bindgen",
    ];
    Ok(xshell::cmd!(
        sh,
        "cargo run --quiet {with_bindgen...} -- bindgen {check...}"
    )
    .quiet()
    .run()?)
}
