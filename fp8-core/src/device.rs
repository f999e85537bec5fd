//! Where tensors live.

use std::fmt;
use std::sync::Arc;

use crate::gpu::Gpu;
use crate::graph::refuse_during_capture;
use crate::{Result, Stream};

/// The CPU, or one GPU: an Ada, a Hopper or a Blackwell.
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
    /// The CPU, which emulates every op under the same rules as the GPU.
    pub const fn cpu() -> Self {
        Self { gpu: None }
    }

    /// Opens the GPU with this CUDA ordinal, in its primary context.
    ///
    /// ```
    /// use fp8_core::Device;
    ///
    /// let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
    /// println!("running on {}", device.name());
    /// ```
    ///
    /// # Errors
    ///
    /// If the `cuda` feature is off, there is no driver, the driver is too old, there is no such
    /// GPU, or it is older than Ada.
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

    /// The stream that the allocating form of each op runs on.
    ///
    /// Clones of this device share it. Another opening of the GPU has its own, but ops on the two
    /// that share a [`Tensor`](crate::Tensor) still run in order. It is not CUDA's legacy default
    /// stream, and does not synchronize with that one.
    pub fn default_stream(&self) -> Stream {
        Stream::default_of(self)
    }

    /// Loads every kernel now, so that no later call or capture pays for it. May synchronize.
    ///
    /// # Errors
    ///
    /// During a capture, or if CUDA cannot load the kernels.
    pub fn warm_up(&self) -> Result<()> {
        const OP: &str = "Device::warm_up";
        let Some(gpu) = self.gpu() else { return Ok(()) };
        refuse_during_capture(OP)?;
        // SAFETY: the context lives as long as `gpu`.
        unsafe { crate::__ffi!(fp8_context_warm_up(gpu.context())) }
            .map_err(|error| error.in_op(OP))
    }

    #[inline]
    pub(crate) fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.gpu.as_ref()
    }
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
