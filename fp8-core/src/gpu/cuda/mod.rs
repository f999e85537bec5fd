//! An open GPU: its contexts and streams.

mod event;
mod graph;
mod memory;

use std::any::Any;
use std::cell::Cell;
use std::ffi::CStr;
use std::ptr;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::result::{self as cu, DriverError};
use cudarc::driver::sys;
use fp8_sys::{fp8_context, fp8_device_info, fp8_gemm_plan, fp8_status};

pub(crate) use self::graph::Executable;
use self::memory::Allocator;
use super::{RawStream, lock};
use crate::plumbing::error;
use crate::{Error, ErrorKind, Result};

/// Calls a function of the C API, and turns its status into a `Result<()>`.
#[doc(hidden)]
#[macro_export]
macro_rules! __ffi {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::plumbing::check_status($crate::plumbing::sys::$function($($argument),*))
    };
}

/// Turns a status of the C API into a `Result`.
///
/// # Safety
///
/// `status` comes from this thread's latest call.
#[inline]
pub unsafe fn check_status(status: fp8_status) -> Result<()> {
    let kind = match status {
        fp8_sys::FP8_SUCCESS => return Ok(()),
        fp8_sys::FP8_ERROR_INVALID_ARGUMENT => ErrorKind::InvalidArgument,
        fp8_sys::FP8_ERROR_UNSUPPORTED => ErrorKind::Unsupported,
        fp8_sys::FP8_ERROR_NO_DEVICE => ErrorKind::NoDevice,
        fp8_sys::FP8_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        _ => ErrorKind::Cuda,
    };
    // SAFETY: the message is never null, and stays valid until this thread's next failure.
    let message = unsafe { CStr::from_ptr(fp8_sys::fp8_last_error()) };
    Err(Error::new(kind, message.to_string_lossy()))
}

/// The name of a plan.
///
/// # Safety
///
/// `plan` comes from the C API.
pub unsafe fn plan_name(plan: *const fp8_gemm_plan) -> &'static str {
    // SAFETY: plans and their names are never freed.
    let name = unsafe { CStr::from_ptr(fp8_sys::fp8_gemm_plan_name(plan)) };
    name.to_str().unwrap_or_default()
}

/// Names the step that a driver error came from. `From` would put cudarc in our public API.
fn failed(step: &'static str) -> impl Fn(DriverError) -> Error {
    move |DriverError(code)| match code {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            error!(OutOfMemory, "out of memory: cannot {step}")
        }
        _ => error!(Cuda, "CUDA could not {step}: {code:?}"),
    }
}

pub(crate) struct Gpu {
    ordinal: usize,
    name: String,
    info: fp8_device_info,
    is_hopper: bool,
    /// What the crates above keep for this GPU.
    attachment: OnceLock<Box<dyn Any + Send + Sync>>,
    library: Library,
    primary: Primary,
    default_stream: OwnedStream,
    /// Buffers remember streams by handle, so a stream lives as long as its GPU and is lent again.
    idle_streams: Mutex<Vec<RawStream>>,
    allocator: Allocator,
}

// SAFETY: the driver and the C API let any thread use these handles.
unsafe impl Send for Gpu {}
// SAFETY: they also let threads use them at once.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let index = i32::try_from(ordinal).map_err(|_| {
            error!(
                NoDevice,
                "Device::cuda: there is no GPU with ordinal {ordinal}"
            )
        })?;
        // This comes first: it reports a missing or old driver, on which cudarc would panic.
        let library = Library::open(index).map_err(|error| error.in_op("Device::cuda"))?;
        let info = library.device_info()?;
        // SAFETY: the C API terminates the name.
        let name = unsafe { CStr::from_ptr(info.name.as_ptr()) };
        let primary = Primary::retain(index)?;
        Ok(Self {
            ordinal,
            name: name.to_string_lossy().into_owned(),
            info,
            is_hopper: is_hopper(index)?,
            attachment: OnceLock::new(),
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

    pub fn info(&self) -> &fp8_device_info {
        &self.info
    }

    #[inline]
    pub fn is_hopper(&self) -> bool {
        self.is_hopper
    }

    pub fn attachment(&self) -> &OnceLock<Box<dyn Any + Send + Sync>> {
        &self.attachment
    }

    pub fn enter(&self) -> Result<Current> {
        self.primary.enter()
    }

    #[inline]
    pub fn context(&self) -> *mut fp8_context {
        self.library.0
    }

    /// Spares this thread's launches a push and a pop of the context, where nobody can tell.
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

    pub fn synchronize(&self, stream: RawStream) -> Result<()> {
        let _current = self.primary.enter()?;
        // SAFETY: a `RawStream` is a live stream of this context.
        unsafe { cu::stream::synchronize(handle(stream)) }.map_err(failed("finish a stream's work"))
    }

    pub fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let _current = self.primary.enter()?;
        // SAFETY: a `RawStream` is a live stream of this context.
        match unsafe { cu::stream::is_capturing(handle(stream)) } {
            Ok(status) => Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE),
            // To use the legacy stream now would break the capture of a stream that blocks on it.
            Err(DriverError(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)) => Ok(true),
            Err(error) => Err(failed("query a stream")(error)),
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.free_postponed();
        for stream in lock(&self.idle_streams).drain(..) {
            self.primary.destroy_stream(stream);
        }
    }
}

fn is_hopper(ordinal: i32) -> Result<bool> {
    let major = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    // SAFETY: the driver has just given us `device`.
    let major = cu::device::get(ordinal)
        .and_then(|device| unsafe { cu::device::get_attribute(device, major) });
    Ok(major.map_err(failed("query the GPU"))? == 9)
}

fn handle(stream: RawStream) -> sys::CUstream {
    stream.as_ptr().cast()
}

/// The C API's context.
struct Library(*mut fp8_context);

impl Library {
    fn open(ordinal: i32) -> Result<Self> {
        let mut context = ptr::null_mut();
        // Views know their device, which spares each call a question to the driver per pointer.
        let flags = fp8_sys::FP8_CONTEXT_TRUST_POINTERS;
        let version = fp8_sys::FP8_ABI_VERSION;
        // SAFETY: `context` is writable.
        unsafe { __ffi!(fp8_context_create(version, ordinal, flags, &mut context)) }?;
        Ok(Self(context))
    }

    fn device_info(&self) -> Result<fp8_device_info> {
        let mut info = fp8_device_info {
            struct_size: size_of::<fp8_device_info>(),
            ..Default::default()
        };
        // SAFETY: the context is live, and `info` states its size.
        unsafe { __ffi!(fp8_context_device_info(self.0, &mut info)) }?;
        Ok(info)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and work that was queued with it stays valid.
        unsafe { fp8_sys::fp8_context_destroy(self.0) };
    }
}

/// A GPU's primary context. It is never released, so that queued work can outlive its device.
#[derive(Clone, Copy)]
struct Primary(sys::CUcontext);

impl Primary {
    fn retain(ordinal: i32) -> Result<Self> {
        let device = cu::init().and_then(|()| cu::device::get(ordinal));
        // SAFETY: the driver has just given us `device`.
        let context = device.and_then(|device| unsafe { cu::primary_ctx::retain(device) });
        context
            .map(Self)
            .map_err(failed("open the primary context"))
    }

    /// Makes the context current, and this thread's calls harmless to captures of other streams.
    fn enter(self) -> Result<Current> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is never released, and `Current` undoes both calls.
        unsafe {
            sys::cuCtxPushCurrent_v2(self.0)
                .result()
                .map_err(failed("enter the context"))?;
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
        }
        Ok(Current { earlier_mode: mode })
    }

    /// If it fails, each launch makes the context current by itself.
    #[cold]
    fn bind_if_none_is_current(self) {
        if matches!(cu::ctx::get_current(), Ok(None)) {
            // SAFETY: the context is never released.
            let _ = unsafe { cu::ctx::set_current(self.0) };
        }
    }

    /// The stream does not block on the legacy one, whose use would otherwise break its capture.
    fn create_stream(self) -> Result<RawStream> {
        let _current = self.enter()?;
        let stream = cu::stream::create(cu::stream::StreamKind::NonBlocking);
        Ok(RawStream::new(
            stream.map_err(failed("create a stream"))?.cast(),
        ))
    }

    fn destroy_stream(self, stream: RawStream) {
        let _current = self.enter();
        // SAFETY: the stream is ours and is not used again. Its queued work still runs.
        let _ = unsafe { cu::stream::destroy(handle(stream)) };
    }
}

/// Restores the thread's context and capture mode when it is dropped.
pub(crate) struct Current {
    earlier_mode: sys::CUstreamCaptureMode,
}

impl Drop for Current {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        // SAFETY: both arguments are writable, and `enter` pushed a context.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.earlier_mode);
            sys::cuCtxPopCurrent_v2(&mut popped);
        }
    }
}

struct OwnedStream {
    primary: Primary,
    raw: RawStream,
}

impl OwnedStream {
    fn new(primary: Primary) -> Result<Self> {
        Ok(Self {
            primary,
            raw: primary.create_stream()?,
        })
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        self.primary.destroy_stream(self.raw);
    }
}
