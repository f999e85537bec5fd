//! Builds the C and C++ examples as their users would, against the C package, and likewise the
//! program that guards the released C API.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::cargo::Build;
use crate::dist::{self, SYSTEM_LIBRARIES};

const STRICT: [&str; 5] = ["-O2", "-pedantic", "-Wall", "-Wextra", "-Werror"];
const RPATH: &str = "-Wl,-rpath,$ORIGIN/../lib";

/// Installs the package in `prefix`, and returns the programs, which are in its `bin`.
///
/// One example links the static library and the other the shared one, so that both get to run.
pub fn build(sh: &Shell, build: &Build, prefix: &Path) -> Result<[PathBuf; 3]> {
    dist::install(sh, build, prefix)?;
    let bin = sh.create_dir(prefix.join("bin"))?;
    let [gemm, decode, released] = ["gemm", "decode", "released"].map(|name| bin.join(name));
    let compiler = |variable: &str, default: &str| sh.var(variable).unwrap_or(default.to_owned());
    let (cc, cxx) = (compiler("CC", "cc"), compiler("CXX", "c++"));
    let cuda_include = build.variable("FP8_CUDA_INCLUDE")?;
    let cuda_lib = build.variable("FP8_CUDA_LIB")?;
    for command in [
        cmd!(sh, "{cc} -std=c99 examples/c/gemm.c -o {gemm} -l:libfp8.a"),
        cmd!(
            sh,
            "{cxx} -std=c++17 examples/cpp/decode.cpp -o {decode} -lfp8"
        )
        .arg(RPATH),
        // It includes the released header, which lies beside it.
        cmd!(sh, "{cc} -std=c99 compat/c/program.c -o {released} -lfp8").arg(RPATH),
    ] {
        command
            .args(STRICT)
            .args(["-s", "-isystem", cuda_include, "-L", cuda_lib, "-I"])
            .arg(prefix.join("include"))
            .arg("-L")
            .arg(prefix.join("lib"))
            .arg("-lcudart_static")
            .args(SYSTEM_LIBRARIES)
            .quiet()
            .run()?;
    }
    Ok([gemm, decode, released])
}
