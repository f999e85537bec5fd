//! A GPU's primary context, and its streams.

use std::ptr;

use cudarc::driver::result::{self as cu, DriverError};
use cudarc::driver::sys;

use crate::error::{Error, Result, error};
use crate::gpu::RawStream;

/// Names the step that a driver error came from. `From` would put cudarc in our public API.
pub fn failed(step: &'static str) -> impl Fn(DriverError) -> Error {
    move |DriverError(code)| match code {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            error!(OutOfMemory, "out of memory: cannot {step}")
        }
        _ => error!(Cuda, "CUDA could not {step}: {code:?}"),
    }
}

pub fn handle(stream: RawStream) -> sys::CUstream {
    stream.as_ptr().cast()
}

/// A GPU's primary context. It is never released, so that queued work can outlive its device.
#[derive(Clone, Copy)]
pub struct Primary(sys::CUcontext);

impl Primary {
    pub fn retain(ordinal: i32) -> Result<Self> {
        let device = cu::init().and_then(|()| cu::device::get(ordinal));
        // SAFETY: the driver has just given us `device`.
        let context = device.and_then(|device| unsafe { cu::primary_ctx::retain(device) });
        context
            .map(Self)
            .map_err(failed("open the primary context"))
    }

    /// Makes the context current, and relaxes this thread's capture mode, so that its calls cannot
    /// invalidate the capture of another stream.
    pub fn enter(self) -> Result<Current> {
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

    #[cfg(feature = "cudarc-0_19")]
    pub fn is(self, context: sys::CUcontext) -> bool {
        self.0 == context
    }

    /// If it fails, each launch makes the context current by itself.
    #[cold]
    pub fn bind_if_none_is_current(self) {
        if matches!(cu::ctx::get_current(), Ok(None)) {
            // SAFETY: the context is never released.
            let _ = unsafe { cu::ctx::set_current(self.0) };
        }
    }

    /// The stream does not block on the legacy one, whose use would otherwise break its capture.
    pub fn create_stream(self) -> Result<RawStream> {
        let _current = self.enter()?;
        let stream = cu::stream::create(cu::stream::StreamKind::NonBlocking);
        Ok(RawStream::new(
            stream.map_err(failed("create a stream"))?.cast(),
        ))
    }

    pub fn synchronize(self, stream: RawStream) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: a `RawStream` is a live stream of this context.
        unsafe { cu::stream::synchronize(handle(stream)) }.map_err(failed("finish a stream's work"))
    }

    pub fn is_capturing(self, stream: RawStream) -> Result<bool> {
        let _current = self.enter()?;
        // SAFETY: a `RawStream` is a live stream of this context.
        match unsafe { cu::stream::is_capturing(handle(stream)) } {
            Ok(status) => Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE),
            // To use the legacy stream now would break the capture of a stream that blocks on it.
            Err(DriverError(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)) => Ok(true),
            Err(error) => Err(failed("query a stream")(error)),
        }
    }

    pub fn destroy_stream(self, stream: RawStream) {
        let _current = self.enter();
        // SAFETY: the stream is ours and is not used again. Its queued work still runs.
        let _ = unsafe { cu::stream::destroy(handle(stream)) };
    }
}

/// Restores the thread's context and capture mode when it is dropped.
pub struct Current {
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

pub struct OwnedStream {
    primary: Primary,
    pub raw: RawStream,
}

impl OwnedStream {
    pub fn new(primary: Primary) -> Result<Self> {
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
