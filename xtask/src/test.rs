//! Runs every test that this machine can, and says which those were.

use anyhow::{Context, Result, ensure};
use pico_args::Arguments;
use xshell::{Shell, cmd};

use crate::cargo::{self, Build, Workspace};
use crate::{CUDA_BUILDS, c_examples, gpu, python};

pub fn run(sh: &Shell, mut args: Arguments) -> Result<()> {
    let require_gpu = args.contains("--gpu");
    let cuda = !args.contains("--no-cuda") && CUDA_BUILDS;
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
    let on_gpu = |ran: &str| {
        no_gpu
            .as_ref()
            .map_or(ran.to_owned(), |why| format!("not run: {why}"))
    };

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
        ("Rust, on the GPU", on_gpu("passed")),
    ];

    if filter.is_some() {
        summary.push((
            "C and Python",
            "not run: a filter picks Rust tests".to_owned(),
        ));
    } else {
        // Naming the tests keeps their dependencies' features on, so nothing builds twice.
        let build = Build::new(sh, "dev", cuda, &["--lib", "--test", "all"])?;
        if cuda {
            let prefix = Workspace::read(sh)?.target_dir.join("c-examples");
            for program in c_examples::build(sh, &build, &prefix)? {
                if no_gpu.is_none() {
                    cmd!(sh, "{program}").run()?;
                }
            }
        }
        summary.push(("C examples", on_gpu("passed")));
        summary.push(("Python", python_tests(sh, &build, no_gpu.is_none())?));
    }

    println!();
    summary
        .iter()
        .for_each(|(suite, outcome)| println!("{suite:<18} {outcome}"));
    Ok(())
}

fn python_tests(sh: &Shell, build: &Build, gpu: bool) -> Result<String> {
    let python = python::interpreter();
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
        .run()?;
    Ok(format!(
        "passed, on the CPU{}",
        if gpu { " and the GPU" } else { " alone" }
    ))
}
