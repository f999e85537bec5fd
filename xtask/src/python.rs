//! Lays out the package `fp8_torch` from a cargo build, so that no chore needs maturin.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use xshell::Shell;

use crate::cargo::Build;

const LIBRARY: &str = "fp8_python";

pub fn interpreter() -> OsString {
    env::var_os("PYTHON").unwrap_or_else(|| "python3".into())
}

/// Puts the package in the folder `site`, in place of any that was there.
pub fn install(sh: &Shell, build: &Build, site: &Path) -> Result<()> {
    let package = site.join("fp8_torch");
    sh.remove_path(&package)?;
    copy_files(sh, "fp8-python/python/fp8_torch", &package)?;
    Ok(sh.copy_file(
        &build.artifact(LIBRARY)?.path,
        package.join("_native.abi3.so"),
    )?)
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
