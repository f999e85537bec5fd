//! Calls into the C API, and its context.

use std::ffi::CStr;
use std::ptr;

use fp8_sys::{fp8_context, fp8_device_info, fp8_gemm_plan, fp8_status};

use crate::error::{Error, ErrorKind, Result};
use crate::gpu::DeviceInfo;

/// Calls a function of the C API, and turns its status into a `Result<()>`.
///
/// An error names the C function, or with `ffi!(function(…) as op)`, that op.
#[doc(hidden)]
#[macro_export]
macro_rules! __ffi {
    ($function:ident($($argument:expr),* $(,)?) $(as $op:expr)?) => {
        $crate::plumbing::check_status($crate::plumbing::sys::$function($($argument),*))
            $(.map_err($crate::plumbing::in_op($op)))?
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
    let message = unsafe { CStr::from_ptr(fp8_sys::fp8_last_error()) }.to_string_lossy();
    // The C API begins each message with the name of its function.
    let (function, rule) = message.split_once(": ").unwrap_or(("", &message));
    Err(Error::new(kind, function, "", rule.into()))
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

/// The C API's context.
pub struct Library(pub *mut fp8_context);

impl Library {
    pub fn open(ordinal: i32) -> Result<Self> {
        let mut context = ptr::null_mut();
        // Views know their device, so the C API need not ask the driver about each pointer.
        let flags = fp8_sys::FP8_CONTEXT_TRUST_POINTERS;
        let version = fp8_sys::FP8_ABI_VERSION;
        // SAFETY: `context` is writable.
        unsafe { __ffi!(fp8_context_create(version, ordinal, flags, &mut context)) }?;
        Ok(Self(context))
    }

    pub fn device_info(&self) -> Result<DeviceInfo> {
        let mut raw = fp8_device_info {
            struct_size: size_of::<fp8_device_info>(),
            ..Default::default()
        };
        // SAFETY: the context is live, and `raw` states its size.
        unsafe { __ffi!(fp8_context_device_info(self.0, &mut raw)) }?;
        // SAFETY: the context is live.
        let compute_capability = unsafe { fp8_sys::fp8_context_compute_capability(self.0) };
        Ok(DeviceInfo {
            raw,
            compute_capability,
        })
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and work that was queued with it stays valid.
        unsafe { fp8_sys::fp8_context_destroy(self.0) };
    }
}
