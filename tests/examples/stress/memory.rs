//! This process's device memory, which other processes on the GPU do not disturb.

use std::collections::HashMap;
use std::process::Command;
use std::ptr;

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, result as cu, sys};
use fp8_ops::{DType, Device, Tensor};

/// An unusual size. This process finds itself in the driver's list by allocating it.
const MARKER_MIB: u64 = 318;
/// The driver keeps the high-water mark of its own pools, of events and graphs, in steps of 2 MiB.
const DRIVER_SLACK_MIB: u64 = 8;

/// Fails if `work` does, or if it leaves more memory in use than there was before.
pub fn must_not_grow(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let context = CudaContext::new(0)?;
    let pool = pool_of(device)?;
    let pid = find_own_pid()?;
    let measure = || -> Result<(u64, Option<u64>)> {
        context.synchronize()?;
        let mut bytes = 0_u64;
        let in_use = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
        // SAFETY: the pool lives as long as `device`, and the attribute is a u64.
        unsafe {
            cu::mem_pool::trim_to(pool, 0)?;
            cu::mem_pool::get_attribute(pool, in_use, (&raw mut bytes).cast())?;
        }
        let process = pid.and_then(|pid| processes().remove(&pid));
        let (free, total) = cu::mem_get_info()?;
        println!(
            "memory: {bytes} bytes of tensors, {} MiB in this process, {} MiB on the whole GPU",
            process.map_or("unknown".to_owned(), |mib| mib.to_string()),
            (total - free) >> 20
        );
        Ok((bytes, process))
    };

    let before = measure()?;
    work()?;
    let after = measure()?;
    ensure!(after.0 <= before.0, "the memory of tensors grew");
    match (before.1, after.1) {
        (Some(before), Some(after)) => {
            ensure!(
                after <= before + DRIVER_SLACK_MIB,
                "the memory of the process grew"
            );
        }
        _ => println!("nvidia-smi does not show this process, so only its tensors were checked"),
    }
    Ok(())
}

/// The pool that all of a device's tensors come from.
fn pool_of(device: &Device) -> Result<sys::CUmemoryPool> {
    let tensor = Tensor::zeros(device, DType::U8, [1])?;
    let mut pool: sys::CUmemoryPool = ptr::null_mut();
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
    let address = tensor.view().as_ptr().addr() as sys::CUdeviceptr;
    // SAFETY: the tensor is live, and the attribute is a handle.
    unsafe { sys::cuPointerGetAttribute((&raw mut pool).cast(), attribute, address) }.result()?;
    Ok(pool)
}

/// In a container, the driver lists a process under another PID than the process itself sees.
fn find_own_pid() -> Result<Option<u64>> {
    let before = processes();
    // SAFETY: the memory is never touched.
    let marker = unsafe { cu::malloc_sync((MARKER_MIB << 20) as usize) }?;
    let during = processes();
    // SAFETY: it is ours.
    unsafe { cu::free_sync(marker) }?;
    let grew =
        |&(pid, mib): &(u64, u64)| before.get(&pid).is_some_and(|old| old + MARKER_MIB == mib);
    Ok(during.into_iter().find(grew).map(|(pid, _)| pid))
}

/// The MiB that each process has, or nothing if nvidia-smi cannot say.
fn processes() -> HashMap<u64, u64> {
    let listing = Command::new("nvidia-smi")
        .args([
            "--query-compute-apps=pid,used_memory",
            "--format=csv,noheader,nounits",
        ])
        .output()
        .map_or_else(|_| Vec::new(), |output| output.stdout);
    let parse = |line: &str| {
        let (pid, mib) = line.split_once(", ")?;
        pid.parse().ok().zip(mib.parse().ok())
    };
    String::from_utf8_lossy(&listing)
        .lines()
        .filter_map(parse)
        .collect()
}
