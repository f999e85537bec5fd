//! Packs all that needs a GPU into one archive, for a machine with no Rust and no network.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pico_args::Arguments;
use xshell::{Shell, cmd};

use crate::cargo::{Build, TESTED_TARGETS, Target, Workspace};
use crate::{LICENCES, c_examples, python};

const NAME: &str = "fp8-bundle";
const MAX_BYTES: u64 = 40_000_000;
const PEERS: &str = "bench/requirements-peers.txt";
/// Every program holds its own copy of the kernels. A dictionary this large stores them once.
const COMPRESSOR: &str = "xz --threads=1 --lzma2=preset=0,dict=64MiB";

pub fn run(sh: &Shell, mut args: Arguments) -> Result<()> {
    let weights: Option<PathBuf> = args.opt_value_from_str("--weights")?;
    let (peers, torchao) = (args.contains("--peers"), args.contains("--torchao"));
    let profile = args
        .opt_value_from_str("--profile")?
        .unwrap_or_else(|| "release".to_owned());
    crate::finish(args)?;
    python::check_wheel_tools(sh)?;

    let workspace = Workspace::read(sh)?;
    let mut targets = [&TESTED_TARGETS[..], &["--examples"]].concat();
    let benches = workspace
        .targets
        .iter()
        .filter(|target| target.kind == "bench");
    targets.extend(benches.flat_map(|bench| ["--bench", &bench.name]));
    let build = Build::new(sh, &profile, true, &targets)?;

    let dir = workspace.target_dir.join(NAME);
    sh.remove_path(&dir)?;
    add_programs(sh, &workspace, &build, &dir)?;
    add_python(sh, &build, &dir)?;
    for file in LICENCES.into_iter().chain(["xtask/bundle/run.sh"]) {
        sh.copy_file(file, &dir)?;
    }
    if let Some(weights) = weights {
        let (demo, weights) = (dir.join("bin/fp8-demo"), std::path::absolute(weights)?);
        cmd!(
            sh,
            "{demo} --weights {weights} --cut {dir}/layers.safetensors"
        )
        .quiet()
        .run()?;
    }
    if peers {
        add_wheels(sh, &["--requirement", PEERS], &dir)?;
    } else if torchao {
        add_wheels(sh, &["torchao", "--constraint", PEERS], &dir)?;
    }
    pack(sh, &workspace.target_dir)
}

/// Each program goes in a folder named for its kind of target.
fn add_programs(sh: &Shell, workspace: &Workspace, build: &Build, dir: &Path) -> Result<()> {
    let is_program =
        |target: &&Target| ["bin", "test", "bench", "example"].contains(&&*target.kind);
    for target @ Target { kind, name } in workspace.targets.iter().filter(is_program) {
        let Some(artifact) = build.artifacts.iter().find(|built| built.target == *target) else {
            eprintln!("left out: the {kind} `{name}`, which is not part of the build");
            continue;
        };
        let (built, program) = (&artifact.path, sh.create_dir(dir.join(kind))?.join(name));
        cmd!(sh, "strip {built} -o {program}").quiet().run()?;
    }
    c_examples::build(sh, build, &dir.join("c"))?;
    // It is already inside the C example.
    Ok(sh.remove_path(dir.join("c/lib/libfp8.a"))?)
}

fn add_python(sh: &Shell, build: &Build, dir: &Path) -> Result<()> {
    python::write_wheel(sh, build, &dir.join("wheels"))?;
    python::copy_files(sh, "fp8-python/tests", &dir.join("python-tests"))?;
    python::copy_files(sh, "bench", &dir.join("benchmarks"))
}

/// Downloads for the GPU machine, whose Python and C library need not be this machine's.
fn add_wheels(sh: &Shell, requirements: &[&str], dir: &Path) -> Result<()> {
    let (python, arch) = (python::interpreter(), std::env::consts::ARCH);
    // pip takes each tag literally, and does not imply the older ones.
    let platforms =
        ["manylinux_2_28", "manylinux2014"].map(|tag| format!("--platform={tag}_{arch}"));
    cmd!(sh, "{python} -m pip download --quiet --dest {dir}/wheels")
        .args(["--no-deps", "--only-binary=:all:", "--python-version=3.12"])
        .args(platforms)
        .args(requirements)
        .run()?;
    Ok(())
}

fn pack(sh: &Shell, target_dir: &Path) -> Result<()> {
    let archive = target_dir.join(format!("{NAME}.tar.xz"));
    cmd!(sh, "tar --create --file {archive} --directory {target_dir}")
        .args([
            "--owner=0",
            "--group=0",
            "--use-compress-program",
            COMPRESSOR,
            NAME,
        ])
        .quiet()
        .run()?;
    let bytes = archive.metadata()?.len();
    let megabytes = bytes as f64 / 1e6;
    println!(
        "{} ({megabytes:.1} MB): unpack it, then see {NAME}/run.sh",
        archive.display()
    );
    ensure!(
        bytes < MAX_BYTES,
        "the bundle must stay under {} MB",
        MAX_BYTES / 1_000_000
    );
    Ok(())
}
