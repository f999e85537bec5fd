//! The ways to run a GEMM on the tensor cores.

use std::ffi::CString;
use std::{fmt, ptr};

use fp8_core::Result;
use fp8_core::plumbing::{error, ffi, plan_name, sys};

/// A kernel, and a way to spread it over the GPU.
///
/// A plan serves every shape, given the dtypes, scales and accumulation that it was made for. The
/// same inputs under the same plan give the same bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Plan(pub(super) *const sys::fp8_gemm_plan);

// SAFETY: a plan is a constant of the library, which is never freed.
unsafe impl Send for Plan {}
// SAFETY: as for `Send`.
unsafe impl Sync for Plan {}

impl Plan {
    /// The plan with this name. It needs no GPU.
    ///
    /// # Errors
    ///
    /// If this version of the library has no such plan, or the `cuda` feature is off.
    pub fn from_name(name: &str) -> Result<Self> {
        const OP: &str = "Plan::from_name";
        let terminated = CString::new(name)
            .map_err(|_| error!(InvalidArgument, OP => "no plan is named {name:?}"))?;
        let mut plan = ptr::null();
        // SAFETY: the name is terminated, and `plan` is writable.
        unsafe { ffi!(fp8_gemm_find_plan(terminated.as_ptr(), &mut plan) as OP) }?;
        Ok(Self(plan))
    }

    /// The plan's unique name. Names may change between versions of the library.
    pub fn name(self) -> &'static str {
        // SAFETY: the pointer came from the C API.
        unsafe { plan_name(self.0) }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
