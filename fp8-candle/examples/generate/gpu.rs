//! Opens the GPU.

use anyhow::Result;
use candle_core::Device;

/// The first GPU, without two costs that candle's defaults add to each step of decoding.
#[cfg(feature = "cuda")]
pub fn open() -> Result<Device> {
    use candle_core::cuda::cudarc::driver::result::{device, mem_pool};
    use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;

    let opened = Device::new_cuda(0)?;
    let gpu = opened.as_cuda_device()?;
    // Each tensor would get two CUDA events, to order its uses on different streams.
    // SAFETY: the program uses candle on one stream.
    unsafe { gpu.disable_event_tracking() };
    // The pool would give its free memory back whenever the host reads a token.
    let mut kept_bytes = u64::MAX;
    // SAFETY: the device is open, and the attribute is a u64.
    unsafe {
        let pool = device::get_mem_pool(gpu.cuda_stream().context().cu_device())?;
        let value = (&raw mut kept_bytes).cast();
        mem_pool::set_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, value)?;
    }
    Ok(opened)
}

/// A build without `cuda` has only the CPU, and says so.
#[cfg(not(feature = "cuda"))]
pub fn open() -> Result<Device> {
    eprintln!("Running on the CPU. For a GPU, build with `--features cuda`.");
    Ok(Device::Cpu)
}
