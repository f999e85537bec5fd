//! Compiles the attention kernel, with the nvcc that fp8-sys found or installed.

use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

const SOURCE: &str = "src/attention/kernel.cu";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let out_dir = env::var_os("OUT_DIR").expect("cargo sets it");
    let image = Path::new(&out_dir).join("attention.fatbin");
    let Some(nvcc) = env::var_os("DEP_FP8_NVCC") else {
        // This build has no GPU code.
        return fs::write(image, []);
    };
    let flags = ["--fatbin", "-arch=all-major", SOURCE, "-o"];
    let status = Command::new(nvcc).args(flags).arg(image).status()?;
    assert!(status.success(), "nvcc could not compile {SOURCE}");
    Ok(())
}
