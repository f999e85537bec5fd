//! Asks the driver which GPU this machine has.

use std::ffi::{c_int, c_uint};

use anyhow::{Result, anyhow, ensure};
use libloading::Library;
use xshell::Shell;

const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;
const AMPERE: c_int = 80;
pub const HOPPER: c_int = 90;
const ARCHITECTURES: &str = "FP8_CUDA_ARCHS";

/// The compute capability of the first visible GPU, as major × 10 + minor. Fails, and says what is
/// missing, unless the kernels can run on it.
pub fn find() -> Result<c_int> {
    let capability = compute_capability()?;
    ensure!(
        capability >= AMPERE,
        "GPU 0 has compute capability {}.{}, and the kernels need Ampere (8.0) or later",
        capability / 10,
        capability % 10
    );
    Ok(capability)
}

/// Builds for another GPU than a Hopper in its own machine code, and for the `others` too.
///
/// Without Hopper among them, its owner is spared the minutes that those kernels take to compile.
pub fn build_for_this_machine(sh: &Shell, others: &[c_int]) {
    if let Ok(capability) = find()
        && capability != HOPPER
        && sh.var_os(ARCHITECTURES).is_none()
    {
        let list = others.iter().chain([&capability]).map(c_int::to_string);
        sh.set_var(ARCHITECTURES, list.collect::<Vec<_>>().join(","));
    }
}

fn compute_capability() -> Result<c_int> {
    // SAFETY: NVIDIA's driver is made to be loaded at run time.
    let driver = unsafe { Library::new("libcuda.so.1") };
    // The driver starts threads, so it must never be unloaded.
    let driver = Box::leak(Box::new(
        driver.map_err(|_| anyhow!("there is no NVIDIA driver"))?,
    ));
    let (mut device, mut major, mut minor) = (0, 0, 0);
    // SAFETY: the signatures are those of cuda.h, and the pointers are to live integers.
    let found = unsafe {
        let init = driver.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?;
        let get = driver.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?;
        let attribute = driver.get::<unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int>(
            b"cuDeviceGetAttribute",
        )?;
        init(0) == 0
            && get(&mut device, 0) == 0
            && attribute(&mut major, COMPUTE_CAPABILITY_MAJOR, device) == 0
            && attribute(&mut minor, COMPUTE_CAPABILITY_MINOR, device) == 0
    };
    ensure!(found, "the driver finds no GPU");
    Ok(major * 10 + minor)
}
