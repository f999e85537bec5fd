//! A candle device, and this library's handle to the same hardware.

use candle_core::{Device, DeviceLocation, Error, Result, bail};

/// A candle device, opened for FP8 work. Make one for each device, and clone it freely.
///
/// ```
/// let bridge = fp8_candle::Bridge::new(&candle_core::Device::Cpu)?;
/// assert!(bridge.device().is_cpu());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Bridge {
    // Dropped before `candle`, since its last frees wait for work on candle's stream.
    pub(crate) fp8: fp8_ops::Device,
    candle: Device,
}

impl Bridge {
    /// Opens the CPU or a GPU.
    ///
    /// # Errors
    ///
    /// On Metal, and as for [`fp8_ops::Device::cuda`].
    pub fn new(device: &Device) -> Result<Self> {
        let fp8 = match device.location() {
            DeviceLocation::Cpu => fp8_ops::Device::cpu(),
            DeviceLocation::Cuda { gpu_id } => {
                fp8_ops::Device::cuda(gpu_id).map_err(Error::wrap)?
            }
            other => {
                bail!("Bridge::new: `device` must be the CPU or a CUDA GPU, but it is {other:?}")
            }
        };
        let candle = device.clone();
        Ok(Self { fp8, candle })
    }

    /// The device that every tensor must be on.
    pub fn device(&self) -> &Device {
        &self.candle
    }

    /// Runs `load`, which works on this library's own stream, between two waits. So it sees what
    /// candle has written, reads nothing after candle frees it, and leaves a result for any stream.
    pub(crate) fn load<T, E: std::error::Error + Send + Sync + 'static>(
        &self,
        load: impl FnOnce(&fp8_ops::Device) -> std::result::Result<T, E>,
    ) -> Result<T> {
        self.candle.synchronize()?;
        let result = load(&self.fp8);
        let stream = self.fp8.default_stream();
        stream.synchronize().map_err(Error::wrap)?;
        result.map_err(Error::wrap)
    }
}
