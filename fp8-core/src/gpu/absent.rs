//! The GPU of a build without `cuda`: types with no values, so callers need no `cfg`.

use std::any::Any;
use std::sync::OnceLock;

use fp8_sys::{fp8_context, fp8_gemm_plan, fp8_status};

use super::types::{DeviceInfo, Fill, RawStream, RowCopy, User};
use crate::error::{Result, error};

const NO_CUDA: &str = "this build has no GPU support; enable the `cuda` feature";

/// Stands in for a call to the C API, which is not linked.
#[doc(hidden)]
#[macro_export]
macro_rules! __ffi {
    ($function:ident($($argument:expr),* $(,)?) $(as $op:expr)?) => {{
        $(let _ = $argument;)*
        $crate::plumbing::check_status(0)$(.map_err($crate::plumbing::in_op($op)))?
    }};
}

/// Fails, since no C function can have been called.
///
/// # Safety
///
/// It is safe. The keyword lets `ffi!` need an `unsafe` block in every build.
pub unsafe fn check_status(_: fp8_status) -> Result<()> {
    Err(error!(NoDevice, "{NO_CUDA}"))
}

/// There are no plans in this build.
///
/// # Safety
///
/// As for [`check_status`].
pub unsafe fn plan_name(_: *const fp8_gemm_plan) -> &'static str {
    ""
}

pub(crate) enum Gpu {}
pub(crate) enum Executable {}
pub(crate) enum Current {}

macro_rules! unreachable_methods {
    ($($(#[$safety:ident])? $name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {$(
        pub $($safety)? fn $name(&self, $(_: $argument),*) $(-> $result)? {
            match *self {}
        }
    )+};
}

// It also stands in for the primary context and the allocator.
impl Gpu {
    pub fn open(_: usize) -> Result<Self> {
        Err(error!(NoDevice, "Device::cuda" => "{NO_CUDA}"))
    }

    unreachable_methods! {
        ordinal() -> usize;
        name() -> &str;
        info() -> &DeviceInfo;
        attachments() -> &[OnceLock<Box<dyn Any + Send + Sync>>];
        primary() -> &Self;
        allocator() -> &Self;
        enter() -> Result<Current>;
        context() -> *mut fp8_context;
        prepare_thread();
        default_stream() -> RawStream;
        lend_stream() -> Result<RawStream>;
        take_back_stream(RawStream);
        synchronize(RawStream) -> Result<()>;
        order(RawStream, RawStream) -> Result<()>;
        time(RawStream, usize, &mut dyn FnMut(usize) -> Result<()>) -> Result<Vec<f32>>;
        is_capturing(RawStream) -> Result<bool>;
        create_stream() -> Result<RawStream>;
        destroy_stream(RawStream);
        begin_capture(RawStream) -> Result<()>;
        end_capture(RawStream) -> Result<Executable>;
        abandon_capture(RawStream);
        allocate(usize, Fill) -> Result<*mut u8>;
        #[unsafe] free(*mut u8, Vec<User>);
        #[unsafe] copy(&RowCopy) -> Result<()>;
    }
}

impl Executable {
    unreachable_methods! {
        launch(RawStream) -> Result<()>;
    }
}
