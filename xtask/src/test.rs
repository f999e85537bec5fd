//! Runs every test that this machine can, and says which those were.

use anyhow::{Context, Result, ensure};
use pico_args::Arguments;
use xshell::{Shell, cmd};

use crate::cargo::{self, Build, Workspace};
use crate::{CUDA_BUILDS, c_examples, environment, gpu, python};

/// Under this variable, a Hopper runs the GPU tests again on the code of each of these GPUs.
const SWITCH: &str = "FP8_EMULATE_ARCH";
const EMULATED: [(&str, &str); 2] = [("80", "Rust, as Ampere"), ("89", "Rust, as Ada")];

pub fn run(sh: &Shell, mut args: Arguments) -> Result<()> {
    let require_gpu = args.contains("--gpu");
    let cuda = !args.contains("--no-cuda") && CUDA_BUILDS;
    let install = !args.contains("--no-install");
    let filter: Option<String> = args.opt_free_from_str()?;
    ensure!(
        filter.as_ref().is_none_or(|f| !f.starts_with('-')),
        "no option `{}`",
        filter.unwrap_or_default()
    );
    crate::finish(args)?;

    let gpu = if cuda {
        gpu::find()
    } else {
        Err(anyhow::anyhow!("`cuda` is off"))
    };
    build_for_tests(sh);
    let on_hopper = matches!(gpu, Ok(gpu::HOPPER));
    let no_gpu = match gpu {
        Err(reason) if require_gpu => return Err(reason).context("--gpu needs a GPU"),
        gpu => gpu.err(),
    };
    let gpu = no_gpu.is_none();
    let emulated = if on_hopper { EMULATED.as_slice() } else { &[] };

    let (selection, filter) = (&cargo::selection(cuda), &filter);
    let rust = |targets: &[&str], options: &[&str]| -> Result<String> {
        let cargo = cmd!(sh, "cargo test --no-fail-fast {selection...} {targets...}");
        cargo.arg("--").args(options).args(filter).run()?;
        Ok("passed".to_owned())
    };
    let rust_on_gpu = |is_hopper: bool| match &no_gpu {
        Some(why) => Ok(format!("not run: {why}")),
        None if is_hopper => rust(&["--tests"], &["--ignored"]),
        // Those tests hold the vendors' libraries to what they do on Hopper.
        None => rust(&["--tests"], &["--ignored", "--skip=backends::"]),
    };
    // A suite that fails stops no other, so that one run on a new GPU tells the most.
    let mut outcomes = vec![
        ("Rust, on the CPU", rust(&[], &[])),
        ("Rust, on the GPU", rust_on_gpu(on_hopper)),
    ];
    for &(architecture, suite) in emulated {
        let _switch = sh.push_env(SWITCH, architecture);
        outcomes.push((suite, rust_on_gpu(false)));
    }

    let not_run = |why: &str| Ok(format!("not run: {why}"));
    if filter.is_some() {
        outcomes.push(("C, Python, candle", not_run("a filter picks Rust tests")));
    } else {
        let build = Build::new(sh, "dev", cuda, &cargo::TESTED_TARGETS)?;
        let c = if cuda {
            c_tests(sh, &build, gpu)
        } else {
            not_run("`cuda` is off")
        };
        outcomes.push(("C", c));
        outcomes.push(("Python", python_tests(sh, &build, gpu, emulated, install)));
        let candle = if install {
            candle_tests(sh, gpu)
        } else {
            not_run("--no-install")
        };
        outcomes.push(("candle", candle));
    }

    println!();
    for (suite, outcome) in &outcomes {
        match outcome {
            Ok(outcome) => println!("{suite:<18} {outcome}"),
            Err(error) => println!("{suite:<18} FAILED: {error:#}"),
        }
    }
    ensure!(
        outcomes.iter().all(|(_, outcome)| outcome.is_ok()),
        "some tests failed"
    );
    Ok(())
}

/// The tests of the planner and of the release's plans need Hopper's kernels, on any machine.
pub fn build_for_tests(sh: &Shell) {
    gpu::build_for_this_machine(sh, &[gpu::HOPPER]);
}

fn c_tests(sh: &Shell, build: &Build, gpu: bool) -> Result<String> {
    let prefix = Workspace::read(sh)?.target_dir.join("c-examples");
    let [gemm, decode, released] = c_examples::build(sh, build, &prefix)?;
    if gpu {
        cmd!(sh, "{gemm}").run()?;
        cmd!(sh, "{decode}").run()?;
    }
    cmd!(sh, "{released}").args(gpu.then_some("--gpu")).run()?;
    Ok(passed(gpu))
}

fn python_tests(
    sh: &Shell,
    build: &Build,
    gpu: bool,
    emulated: &[(&str, &str)],
    install: bool,
) -> Result<String> {
    let python = if install {
        environment::interpreter(sh, gpu)?
    } else {
        python::interpreter().into()
    };
    let probe = cmd!(
        sh,
        "{python} -c 'import pytest, torch; print(torch.cuda.is_available())'"
    );
    let Ok(torch_has_cuda) = probe.ignore_stderr().read() else {
        return Ok(format!(
            "not run: {} lacks torch or pytest (see PYTHON)",
            python.display()
        ));
    };
    let gpu = gpu && torch_has_cuda == "True";
    let cpu_only = if gpu {
        [].as_slice()
    } else {
        &["-m", "not gpu"]
    };
    let _path = sh.push_env("PYTHONPATH", python::search_path(sh, build)?);
    let _command = sh.push_env("FP8_COMMAND", &build.artifact("fp8")?.path);
    cmd!(sh, "{python} -m pytest -q {cpu_only...}").run()?;
    for (architecture, _) in emulated.iter().filter(|_| gpu) {
        cmd!(sh, "{python} -m pytest -q -m gpu fp8-python")
            .env(SWITCH, architecture)
            .run()?;
    }
    Ok(passed(gpu))
}

/// fp8-candle is a workspace of its own. candle's `cuda` feature needs a whole CUDA toolkit.
fn candle_tests(sh: &Shell, gpu: bool) -> Result<String> {
    let _in_candle = sh.push_dir("fp8-candle");
    if gpu && crate::is_installed(sh, "nvcc") {
        cmd!(sh, "cargo test --features cuda -- --include-ignored").run()?;
        return Ok(passed(true));
    }
    cmd!(sh, "cargo test").run()?;
    let remedy = gpu.then_some(": for the GPU, candle needs a CUDA toolkit's nvcc on PATH");
    Ok(passed(false) + remedy.unwrap_or_default())
}

fn passed(gpu: bool) -> String {
    let devices = if gpu { "and the GPU" } else { "alone" };
    format!("passed, on the CPU {devices}")
}
