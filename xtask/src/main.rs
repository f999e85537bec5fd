//! The project's chores. It depends on no product crate, so it builds in seconds.

#[cfg(feature = "bindgen")]
mod bindings;
mod bundle;
mod c_examples;
mod cargo;
mod dist;
mod environment;
mod gpu;
mod python;
mod report;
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

  demo [--weights FILE.safetensors] [--sparse] [--cuda]
      Quantize and multiply a layer, or each linear layer of a model. --help lists more.
      --cuda builds the CUDA kernels even if there is no GPU.
  test [--gpu | --no-cuda] [--no-install] [FILTER]
      Run all the tests that this machine can. --gpu fails if it has no GPU.
      --no-cuda builds with Rust alone. --no-install fetches neither PyTorch nor candle.
  report
      Run the tests and benchmarks on this machine's GPU, and write target/fp8-report.txt.
  python
      Print the path of the tests' Python interpreter, after installing it if need be.
  bench [BENCHMARK] [OPTIONS]
      Time the library against its peers, or draw the chart. --help lists the benchmarks.
  bundle [--weights FILE.safetensors] [--peers | --torchao] [--profile NAME]
      Write target/fp8-bundle.tar.xz, which runs on a GPU machine with no Rust and no network.
      --weights adds a few layers of a model, --peers the wheels of all the benchmarks' peers,
      and --torchao that of torchao alone.
  dist [--prefix DIR]
      Write the C package to DIR, by default target/dist.
  wheel [--out DIR] [--profile NAME]
      Write the wheel of fp8_torch to DIR, by default target/wheels.
  bindgen [--check]
      Regenerate fp8-sys/src/bindings.rs from fp8.h. Needs libclang.

PYTHON names an interpreter that has PyTorch. Without it, `test` installs one into the user's
cache, as does `report`, and the other commands use python3.
FP8_CUDA_ARCHS lists the GPUs to compile for, as in `86,89`, or is `all`.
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
        Some("demo") => demo(&sh, args),
        Some("test") => test::run(&sh, args),
        Some("report") => report::run(&sh, args),
        Some("python") => {
            finish(args)?;
            let python = environment::interpreter(&sh, gpu::find().is_ok())?;
            println!("{}", python.display());
            Ok(())
        }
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

/// Fails if any argument is left after the known ones were parsed.
fn finish(args: Arguments) -> Result<()> {
    match args.finish().first() {
        Some(unknown) => bail!("unexpected argument `{}`\n\n{USAGE}", unknown.display()),
        None => Ok(()),
    }
}

fn is_installed(sh: &Shell, program: &str) -> bool {
    cmd!(sh, "{program} --version").output().is_ok()
}

/// Runs a program in the user's directory, so that relative paths work, and exits with its status.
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

fn demo(sh: &Shell, mut args: Arguments) -> Result<()> {
    let cuda = args.contains("--cuda") || (CUDA_BUILDS && gpu::find().is_ok());
    gpu::build_for_this_machine(sh, &[]);
    if CUDA_BUILDS && !cuda {
        eprintln!(
            "There is no GPU, so the CUDA kernels are not built. \
             To build them anyway, which takes minutes: cargo xtask demo --cuda"
        );
    }
    let build = Build::new(sh, "release", cuda, &["--bin", "fp8-demo"])?;
    let (demo, args) = (&build.artifact("fp8-demo")?.path, args.finish());
    hand_over(cmd!(sh, "{demo} {args...}"))
}

fn bench(sh: &Shell, args: Vec<OsString>) -> Result<()> {
    let (python, scripts) = (python::interpreter(), sh.current_dir().join("bench"));
    let needs_gpu = !args
        .iter()
        .any(|arg| arg == "chart" || arg == "--help" || arg == "-h");
    let mut command = cmd!(sh, "{python} {scripts} {args...}");
    if needs_gpu {
        gpu::find().context("the benchmarks need a GPU")?;
        gpu::build_for_this_machine(sh, &[]);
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
