//! The Python environment of the tests, which is installed once into the user's cache.

use std::env;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

const REQUIREMENTS: &str = "xtask/requirements.txt";
const TORCH: &str = "2.13.0";

/// The interpreter that `PYTHON` names, or else that of the pinned environment.
///
/// With `gpu`, the pinned PyTorch has CUDA.
pub fn interpreter(sh: &Shell, gpu: bool) -> Result<PathBuf> {
    if let Some(python) = env::var_os("PYTHON") {
        return Ok(python.into());
    }
    let pins = (TORCH, sh.read_file(REQUIREMENTS)?);
    let pins = BuildHasherDefault::<DefaultHasher>::new().hash_one(pins);
    let device = if gpu { "gpu" } else { "cpu" };
    let environments = sh.create_dir(cache_dir()?.join("python"))?;
    let prefix = environments.join(format!("{device}-{pins:016x}"));
    let (python, complete) = (prefix.join("bin/python"), prefix.join("complete"));

    let lock = File::create(prefix.with_extension("lock"))?;
    lock.lock()?;
    if complete.exists() {
        return Ok(python);
    }
    eprintln!(
        "Installing PyTorch and pytest, once, into {}",
        prefix.display()
    );
    sh.remove_path(&prefix)?;
    // conda-forge has a PyTorch for the CPU alone. On Linux, pip's brings gigabytes for CUDA.
    let create = if !gpu && crate::is_installed(sh, "micromamba") {
        cmd!(sh, "micromamba create --quiet --yes --prefix {prefix}")
            .args(["--channel", "conda-forge", "python=3.12", "pip"])
            .arg(format!("pytorch-cpu={TORCH}"))
    } else {
        cmd!(sh, "python3 -m venv {prefix}")
    };
    let install = cmd!(sh, "{python} -m pip install --quiet torch=={TORCH}")
        .args(["--requirement", REQUIREMENTS])
        .env("PIP_ROOT_USER_ACTION", "ignore");
    for step in [create, install] {
        step.ignore_stdout().run().context(
            "cannot install what the Python tests need: install Python 3.11 or later with venv, \
             set PYTHON to an interpreter that has PyTorch, or pass --no-install",
        )?;
    }
    sh.write_file(complete, "")?;
    Ok(python)
}

/// The same folder in which fp8-sys keeps its toolchains and objects.
fn cache_dir() -> Result<PathBuf> {
    let setting = |name| env::var_os(name).filter(|value| !value.is_empty());
    if let Some(dir) = setting("FP8_CACHE_DIR") {
        return Ok(std::path::absolute(dir)?);
    }
    let caches = setting("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(caches
        .context("there is no home folder; set FP8_CACHE_DIR")?
        .join("fp8"))
}
