//! The project's chores. It depends on no product crate, so it builds in seconds.

#[cfg(feature = "bindgen")]
mod bindings;
mod bundle;
mod c_examples;
mod cargo;
mod dist;
mod gpu;
mod python;
mod test;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use pico_args::Arguments;
use xshell::{Shell, cmd};

#[cfg(feature = "bindgen")]
use bindings::regenerate as bindgen;
use cargo::Build;

const USAGE: &str = "\
usage: cargo xtask COMMAND

  demo [--weights FILE.safetensors] [--sparse]
      Quantize and multiply a layer, or each linear layer of a model. --help lists more.
  test [--gpu | --no-cuda] [FILTER]
      Run all the tests that this machine can. --gpu fails if it has no Hopper GPU.
      --no-cuda builds with Rust alone.
  bench [RACE] [OPTIONS]
      Race against the peers, or draw the chart. --help lists the races.
  bundle [--weights FILE.safetensors] [--torchao] [--profile NAME]
      Write target/fp8-bundle.tar.xz, which runs on a GPU machine with no Rust and no network.
      --weights adds a few layers of a model, and --torchao the peer of the sparse race.
  dist [--prefix DIR]
      Write the C package to DIR, by default target/dist.
  wheel [--out DIR] [--profile NAME]
      Write the wheel of fp8_torch to DIR, by default target/wheels.
  bindgen [--check]
      Regenerate fp8-sys/src/bindings.rs from fp8.h. Needs libclang.

PYTHON names the interpreter that has PyTorch. The default is python3.
";

/// Whether the `cuda` feature can be built here.
const CUDA_BUILDS: bool = cfg!(target_os = "linux");

/// What ships with every binary.
const LICENCES: [&str; 3] = ["LICENSE-MIT", "LICENSE-APACHE", "NOTICE"];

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
    let package = std::env::var("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
    let sh = Shell::new()?;
    sh.change_dir(
        Path::new(&package)
            .parent()
            .context("xtask lies in the workspace")?,
    );
    match args.subcommand()?.as_deref() {
        Some("demo") => demo(&sh, args.finish()),
        Some("test") => test::run(&sh, args),
        Some("bench") => bench(&sh, args.finish()),
        Some("bundle") => bundle::run(&sh, args),
        Some("dist") => dist::run(&sh, args),
        Some("wheel") => python::wheel(&sh, args),
        Some("bindgen") => {
            let check = args.contains("--check");
            finish(args)?;
            bindgen(&sh, check)
        }
        Some("help") | None => {
            print!("{USAGE}");
            Ok(())
        }
        Some(other) => bail!("no command `{other}`\n\n{USAGE}"),
    }
}

/// Refuses the arguments that nothing has taken.
fn finish(args: Arguments) -> Result<()> {
    match args.finish().first() {
        Some(unknown) => bail!("unexpected argument `{}`\n\n{USAGE}", unknown.display()),
        None => Ok(()),
    }
}

/// Runs a program where the user is, so that relative paths work, and exits as it does.
fn hand_over(command: xshell::Cmd) -> Result<()> {
    let mut command = std::process::Command::from(command);
    let status = command.current_dir(std::env::current_dir()?).status();
    let status =
        status.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    std::process::exit(
        status
            .code()
            .with_context(|| format!("ended by {status}"))?,
    )
}

fn demo(sh: &Shell, args: Vec<OsString>) -> Result<()> {
    let build = Build::new(sh, "release", CUDA_BUILDS, &["--bin", "fp8-demo"])?;
    let demo = &build.artifact("fp8-demo")?.path;
    hand_over(cmd!(sh, "{demo} {args...}"))
}

fn bench(sh: &Shell, args: Vec<OsString>) -> Result<()> {
    let (python, scripts) = (python::interpreter(), sh.current_dir().join("bench"));
    let is_race = !args
        .iter()
        .any(|arg| arg == "chart" || arg == "--help" || arg == "-h");
    let mut command = cmd!(sh, "{python} {scripts} {args...}");
    if is_race {
        gpu::find_hopper().context("the races need a Hopper GPU")?;
        let build = Build::new(sh, "release", true, &["--lib"])?;
        command = command.env("PYTHONPATH", python::search_path(sh, &build)?);
    }
    hand_over(command)
}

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
    hand_over(cmd!(
        sh,
        "cargo run --quiet {with_bindgen...} -- bindgen {check...}"
    ))
}
