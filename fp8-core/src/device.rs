//! Where tensors live.

use std::fmt;
use std::sync::Arc;

use crate::Result;
use crate::capture::refuse_during_capture;
use crate::gpu::{DeviceInfo, Gpu, ffi};

/// The CPU, or one NVIDIA GPU: an Ampere or any later one.
///
/// Clones are cheap, and any thread may use one. Two devices are equal if they are the same
/// hardware. Data never moves between devices, and work never falls back to the CPU, unless asked.
#[derive(Clone)]
pub struct Device {
    gpu: Option<Arc<Gpu>>,
}

/// The device of views of host slices.
pub(crate) static CPU: Device = Device::cpu();

impl Device {
    /// The CPU, which emulates every op. It checks shapes, strides and alignment as a GPU does.
    ///
    /// It also takes some GEMMs that tensor cores refuse, such as those of FNUZ formats. It has no
    /// plans, and its GEMMs always accumulate in f32. It has no graphs either, but
    /// [`Stream::check_capture`](crate::Stream::check_capture) holds code to their rules.
    pub const fn cpu() -> Self {
        Self { gpu: None }
    }

    /// Opens the GPU with this CUDA ordinal, in its primary context.
    ///
    /// # Errors
    ///
    /// If the `cuda` feature is off, there is no driver, the driver is too old, there is no such
    /// GPU, it is older than Ampere, or the build has no code for it.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let gpu = Some(Arc::new(Gpu::open(ordinal)?));
        Ok(Self { gpu })
    }

    /// The CUDA ordinal, or `None` for the CPU.
    #[inline]
    pub fn ordinal(&self) -> Option<usize> {
        self.gpu().map(|gpu| gpu.ordinal())
    }

    /// Whether this is the CPU.
    #[inline]
    pub fn is_cpu(&self) -> bool {
        self.gpu.is_none()
    }

    /// The GPU's product name, or "CPU".
    pub fn name(&self) -> &str {
        self.gpu().map_or("CPU", |gpu| gpu.name())
    }

    /// The GPU's compute capability as (major, minor), such as (8, 9) for Ada. The CPU has none.
    pub fn compute_capability(&self) -> Option<(u32, u32)> {
        let number = device_info(self)?.compute_capability.unsigned_abs();
        Some((number / 10, number % 10))
    }

    /// Loads every kernel now, so that no later call or capture pays for it. May synchronize.
    ///
    /// # Errors
    ///
    /// During a capture, or if CUDA cannot load the kernels.
    pub fn warm_up(&self) -> Result<()> {
        const OP: &str = "Device::warm_up";
        refuse_during_capture(OP, self)?;
        let Some(gpu) = self.gpu() else { return Ok(()) };
        // SAFETY: the context lives as long as `gpu`.
        unsafe { ffi!(fp8_context_warm_up(gpu.context()) as OP) }
    }

    #[inline]
    pub(crate) fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.gpu.as_ref()
    }
}

/// The properties of the device, if it is a GPU.
#[inline]
pub fn device_info(device: &Device) -> Option<&DeviceInfo> {
    device.gpu().map(|gpu| gpu.info())
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.ordinal() == other.ordinal()
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ordinal() {
            Some(ordinal) => write!(f, "cuda:{ordinal}"),
            None => f.write_str("cpu"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
