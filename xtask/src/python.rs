//! Lays out the package `fp8_torch` from a cargo build, and packs it as a wheel.
//!
//! `maturin build` would compile the crates again under settings of its own, so maturin only writes
//! the metadata here. The tests and the benchmarks need none of these tools.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pico_args::Arguments;
use xshell::{Shell, cmd};

use crate::cargo::{Build, TESTED_TARGETS, Workspace};

const LIBRARY: &str = "fp8_python";
const MODULE: &str = "fp8_torch/_native.abi3.so";
const WHEEL_TOOLS: [[&str; 2]; 4] = [
    ["auditwheel", "--version"],
    ["maturin", "--version"],
    ["patchelf", "--version"],
    ["wheel", "version"],
];

pub fn interpreter() -> OsString {
    env::var_os("PYTHON").unwrap_or_else(|| "python3".into())
}

/// The command `wheel`.
pub fn wheel(sh: &Shell, mut args: Arguments) -> Result<()> {
    let out: Option<PathBuf> = args.opt_value_from_str("--out")?;
    let profile: Option<String> = args.opt_value_from_str("--profile")?;
    crate::finish(args)?;
    ensure!(crate::CUDA_BUILDS, "the wheel needs Linux");
    check_wheel_tools(sh)?;
    let out = match out {
        Some(out) => std::path::absolute(out).context("--out needs a folder")?,
        None => Workspace::read(sh)?.target_dir.join("wheels"),
    };
    let build = match profile.as_deref().unwrap_or("release") {
        "dev" => Build::new(sh, "dev", true, &TESTED_TARGETS),
        profile => Build::new(sh, profile, true, &["--lib"]),
    }?;
    println!("{}", write_wheel(sh, &build, &out)?.display());
    Ok(())
}

/// Call it first, so that a missing tool is reported before a build that can take minutes.
pub fn check_wheel_tools(sh: &Shell) -> Result<()> {
    for [tool, version] in WHEEL_TOOLS {
        let tools = WHEEL_TOOLS.map(|[tool, _]| tool).join(" ");
        (cmd!(sh, "{tool} {version}").quiet().ignore_stdout().run())
            .with_context(|| format!("a wheel needs {tool} on PATH: pip install {tools}"))?;
    }
    Ok(())
}

/// Adds this build's wheel to the folder `out`, and returns its path.
///
/// auditwheel gives it the oldest manylinux tag that the module's symbols allow, or refuses it.
pub fn write_wheel(sh: &Shell, build: &Build, out: &Path) -> Result<PathBuf> {
    let staging = sh.create_temp_dir()?;
    let [contents, plain, audited] =
        ["contents", "plain", "audited"].map(|name| staging.path().join(name));
    let python = interpreter();
    install(sh, build, &contents)?;
    sh.create_dir(&plain)?;
    // Each of these reports every step, so its output shows only in an error.
    for step in [
        cmd!(sh, "strip {contents}/{MODULE}"),
        cmd!(
            sh,
            "maturin pep517 write-dist-info --manifest-path fp8-python/Cargo.toml"
        )
        .arg("--interpreter")
        .arg(python)
        .arg("--metadata-directory")
        .arg(&contents),
        cmd!(sh, "wheel pack {contents} --dest-dir {plain}"),
    ] {
        run_silently(step)?;
    }
    let plain = sh.read_dir(plain)?;
    run_silently(cmd!(
        sh,
        "auditwheel repair --wheel-dir {audited} {plain...}"
    ))?;

    let wheel = sh
        .read_dir(audited)?
        .pop()
        .context("auditwheel wrote no wheel")?;
    sh.copy_file(&wheel, sh.create_dir(out)?)?;
    Ok(out.join(wheel.file_name().unwrap_or_default()))
}

fn run_silently(command: xshell::Cmd) -> Result<()> {
    let command = command.ignore_status();
    let output = command.output()?;
    let messages = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{command}` failed:\n{messages}");
    Ok(())
}

/// Puts the package in the folder `site`, in place of any that was there.
fn install(sh: &Shell, build: &Build, site: &Path) -> Result<()> {
    let package = site.join("fp8_torch");
    sh.remove_path(&package)?;
    copy_files(sh, "fp8-python/python/fp8_torch", &package)?;
    Ok(sh.copy_file(&build.artifact(LIBRARY)?.path, site.join(MODULE))?)
}

/// A `PYTHONPATH` under which this build's package is the one that gets imported.
pub fn search_path(sh: &Shell, build: &Build) -> Result<OsString> {
    let site = build.artifact(LIBRARY)?.path.with_file_name("python");
    install(sh, build, &site)?;
    let inherited = env::var_os("PYTHONPATH");
    let paths = [site]
        .into_iter()
        .chain(inherited.iter().flat_map(env::split_paths));
    env::join_paths(paths).context("the checkout's path cannot go in PYTHONPATH")
}

/// Copies a folder of Python sources, less the interpreter's caches.
pub fn copy_files(sh: &Shell, from: impl AsRef<Path>, to: &Path) -> Result<()> {
    sh.create_dir(to)?;
    for path in sh.read_dir(from)? {
        let name = path.file_name().unwrap_or_default();
        if path.is_file() {
            sh.copy_file(&path, to)?;
        } else if name != "__pycache__" {
            copy_files(sh, &path, &to.join(name))?;
        }
    }
    Ok(())
}
