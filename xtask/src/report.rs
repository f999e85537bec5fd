//! Runs the tests and the benchmarks on this machine's GPU, and writes a file to send to the project.

use std::fs::File;
use std::io::Write;
use std::process::Command;

use anyhow::{Context, Result};
use pico_args::Arguments;
use xshell::{Shell, cmd};

use crate::cargo::Workspace;
use crate::{environment, gpu, test};

pub fn run(sh: &Shell, args: Arguments) -> Result<()> {
    crate::finish(args)?;
    gpu::find().context("a report needs a GPU")?;
    // The benchmarks then share the tests' kernels.
    test::build_for_tests(sh);
    let (xtask, python) = (
        std::env::current_exe()?,
        environment::interpreter(sh, true)?,
    );
    let path = Workspace::read(sh)?.target_dir.join("fp8-report.txt");
    let mut report = File::create(&path)?;
    println!("Writing {}, which takes many minutes.", path.display());

    let fields = "name,compute_cap,driver_version,memory.total,clocks.max.sm,power.limit";
    let benchmarks = "bandwidth + weight-only + dense + blockwise + quantize".split(' ');
    for (title, step) in [
        (
            "GPU",
            cmd!(sh, "nvidia-smi --format=csv --query-gpu={fields}"),
        ),
        ("Commit", cmd!(sh, "git describe --always --dirty")),
        ("Tests", cmd!(sh, "{xtask} test --gpu")),
        ("Benchmarks", cmd!(sh, "{xtask} bench {benchmarks...}")),
    ] {
        writeln!(report, "==> {title}")?;
        let mut step = Command::from(step.env("PYTHON", &python));
        step.stdout(report.try_clone()?).stderr(report.try_clone()?);
        // A failure is what a report is for, so the next step runs anyway.
        let outcome = match step.status() {
            Ok(status) if status.success() => "done".to_owned(),
            Ok(status) => format!("FAILED, with {status}"),
            Err(error) => format!("not run: {error}"),
        };
        writeln!(report, "==> {title}: {outcome}\n")?;
        println!("{title}: {outcome}");
    }
    println!("Read it, since it has this machine's paths, and attach it to an issue.");
    Ok(())
}
