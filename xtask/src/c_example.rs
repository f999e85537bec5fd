//! Builds the C example as a C user would: from `fp8.h`, `libfp8.a` and the CUDA runtime.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::cargo::Build;

const STRICT_C99: [&str; 5] = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"];
const LIBRARIES: [&str; 7] = [
    "-lfp8",
    "-lcudart_static",
    "-lstdc++",
    "-lm",
    "-ldl",
    "-lrt",
    "-lpthread",
];

pub fn compile(sh: &Shell, build: &Build, program: &Path) -> Result<()> {
    let cc = sh.var("CC").unwrap_or_else(|_| "cc".to_owned());
    let fp8_lib = build.variable("FP8_LIB")?;
    let cuda_include = build.variable("FP8_CUDA_INCLUDE")?;
    let cuda_lib = build.variable("FP8_CUDA_LIB")?;
    cmd!(
        sh,
        "{cc} {STRICT_C99...} -O2 examples/c/gemm.c -o {program}"
    )
    .args([
        "-Ifp8-sys/include",
        "-isystem",
        cuda_include,
        "-L",
        fp8_lib,
        "-L",
        cuda_lib,
    ])
    .args(LIBRARIES)
    .quiet()
    .run()?;
    Ok(())
}
