//! Runs every test that this machine can, and says which those were.

use anyhow::{Context, Result, ensure};
use pico_args::Arguments;
use xshell::{Shell, cmd};

use crate::cargo::{self, Build, Workspace};
use crate::{CUDA_BUILDS, c_examples, environment, gpu, python};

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
        gpu::find_hopper()
    } else {
        Err(anyhow::anyhow!("`cuda` is off"))
    };
    let no_gpu = match gpu {
        Err(reason) if require_gpu => return Err(reason).context("--gpu needs a Hopper GPU"),
        gpu => gpu.err(),
    };
    let on_gpu = no_gpu
        .as_ref()
        .map_or("passed".to_owned(), |why| format!("not run: {why}"));

    let (selection, filter) = (&cargo::selection(cuda), &filter);
    cmd!(sh, "cargo test {selection...} -- {filter...}").run()?;
    if no_gpu.is_none() {
        cmd!(
            sh,
            "cargo test {selection...} --test all -- --ignored {filter...}"
        )
        .run()?;
    }
    let mut summary = vec![
        ("Rust, on the CPU", "passed".to_owned()),
        ("Rust, on the GPU", on_gpu),
    ];

    if filter.is_some() {
        summary.push((
            "C, Python, candle",
            "not run: a filter picks Rust tests".to_owned(),
        ));
    } else {
        // Naming the tests keeps their dependencies' features on, so nothing builds twice.
        let build = Build::new(sh, "dev", cuda, &["--lib", "--bins", "--test", "all"])?;
        let gpu = no_gpu.is_none();
        let c = if cuda {
            c_tests(sh, &build, gpu)?
        } else {
            "not run: `cuda` is off".to_owned()
        };
        summary.push(("C", c));
        summary.push(("Python", python_tests(sh, &build, gpu, install)?));
        let candle = if install {
            candle_tests(sh, gpu)?
        } else {
            "not run: --no-install".to_owned()
        };
        summary.push(("candle", candle));
    }

    println!();
    summary
        .iter()
        .for_each(|(suite, outcome)| println!("{suite:<18} {outcome}"));
    Ok(())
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

fn python_tests(sh: &Shell, build: &Build, gpu: bool, install: bool) -> Result<String> {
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
    cmd!(sh, "{python} -m pytest -q {cpu_only...}")
        .env("PYTHONPATH", python::search_path(sh, build)?)
        .env("FP8_COMMAND", &build.artifact("fp8")?.path)
        .run()?;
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
