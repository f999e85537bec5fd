//! An open GPU: its contexts and streams.

mod event;
mod graph;
mod library;
mod memory;
mod primary;

use std::any::Any;
use std::cell::Cell;
use std::ffi::CStr;
use std::sync::{Mutex, OnceLock};

use fp8_sys::fp8_context;

pub(crate) use self::graph::Executable;
use self::library::Library;
pub use self::library::{check_status, plan_name};
use self::memory::Allocator;
use self::primary::{OwnedStream, Primary};
use super::types::{DeviceInfo, RawStream, lock};
use crate::error::{Result, error, in_op};

pub(crate) struct Gpu {
    ordinal: usize,
    name: String,
    info: DeviceInfo,
    /// What the crates above keep for this GPU: the handle and the plans of each vendor's library.
    attachments: [OnceLock<Box<dyn Any + Send + Sync>>; 2],
    library: Library,
    primary: Primary,
    default_stream: OwnedStream,
    /// A pool of streams. Buffers remember streams by handle, so none is destroyed before its GPU.
    idle_streams: Mutex<Vec<RawStream>>,
    allocator: Allocator,
}

// SAFETY: the driver and the C API let any thread use these handles.
unsafe impl Send for Gpu {}
// SAFETY: they also let threads use them at once.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        const OP: &str = "Device::cuda";
        let index = i32::try_from(ordinal)
            .map_err(|_| error!(NoDevice, OP => "there is no GPU with ordinal {ordinal}"))?;
        // This comes first: it reports a missing or old driver, on which cudarc would panic.
        let library = Library::open(index).map_err(in_op(OP))?;
        let info = library.device_info()?;
        // SAFETY: the C API terminates the name.
        let name = unsafe { CStr::from_ptr(info.raw.name.as_ptr()) };
        let primary = Primary::retain(index)?;
        Ok(Self {
            ordinal,
            name: name.to_string_lossy().into_owned(),
            info,
            attachments: Default::default(),
            library,
            primary,
            default_stream: OwnedStream::new(primary)?,
            idle_streams: Mutex::default(),
            allocator: Allocator::new(primary, index)?,
        })
    }

    #[inline]
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    #[inline]
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    pub fn attachments(&self) -> &[OnceLock<Box<dyn Any + Send + Sync>>] {
        &self.attachments
    }

    pub fn primary(&self) -> Primary {
        self.primary
    }

    pub fn allocator(&self) -> &Allocator {
        &self.allocator
    }

    #[inline]
    pub fn context(&self) -> *mut fp8_context {
        self.library.0
    }

    /// Makes GPU 0's context current on a thread that has none, to save each launch a push and pop.
    ///
    /// To the CUDA runtime, a thread with no context is on GPU 0, whose primary context it binds at
    /// its first call. This does the same. To bind another GPU's would change the thread's device.
    #[inline]
    pub fn prepare_thread(&self) {
        thread_local!(static PREPARED: Cell<bool> = const { Cell::new(false) });
        if self.ordinal == 0 && !PREPARED.replace(true) {
            self.primary.bind_if_none_is_current();
        }
    }

    #[inline]
    pub fn default_stream(&self) -> RawStream {
        self.default_stream.raw
    }

    pub fn lend_stream(&self) -> Result<RawStream> {
        let idle = lock(&self.idle_streams).pop();
        idle.map_or_else(|| self.primary.create_stream(), Ok)
    }

    pub fn take_back_stream(&self, stream: RawStream) {
        lock(&self.idle_streams).push(stream);
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.allocator.free_postponed();
        for stream in lock(&self.idle_streams).drain(..) {
            self.primary.destroy_stream(stream);
        }
    }
}
