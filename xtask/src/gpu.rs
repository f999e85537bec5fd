//! Asks the driver which GPU this machine has.

use std::ffi::{c_int, c_uint};

use anyhow::{Result, anyhow, ensure};
use libloading::Library;

const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const HOPPER: c_int = 9;

/// Succeeds if the first visible GPU is a Hopper, and otherwise says what is missing.
pub fn find_hopper() -> Result<()> {
    let major = compute_capability_major()?;
    ensure!(
        major == HOPPER,
        "GPU 0 has compute capability {major}, and a Hopper has {HOPPER}"
    );
    Ok(())
}

/// That of the first visible GPU. Fails if there is none.
pub fn compute_capability_major() -> Result<c_int> {
    // SAFETY: NVIDIA's driver is made to be loaded at run time.
    let driver = unsafe { Library::new("libcuda.so.1") };
    // The driver starts threads, so it must never be unloaded.
    let driver = Box::leak(Box::new(
        driver.map_err(|_| anyhow!("there is no NVIDIA driver"))?,
    ));
    let (mut device, mut major) = (0, 0);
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
    };
    ensure!(found, "the driver finds no GPU");
    Ok(major)
}
