//! The ways to compute a GEMM on a GPU, and the launch by each.

use std::fmt;

use fp8_core::plumbing::Launch;
use fp8_core::{Error, ErrorKind, Result};

use super::{Backend, Call, MatmulProblem, Outputs, Plan};
use crate::vendor::Vendor;

/// One way to compute a GEMM on a GPU.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    /// Our kernels, under the planner's choice unless a plan is given.
    Kernels(Option<Plan>),
    Vendor(Vendor),
    Reference,
}

impl Route {
    /// The route that a GPU takes without tuning. `None` is each vendor in turn.
    #[inline]
    pub fn of(problem: &MatmulProblem, is_hopper: bool) -> Option<Self> {
        let plan = problem.settings.plan;
        Some(match problem.settings.backend {
            _ if problem.needs_our_kernels() => Self::Kernels(plan),
            Backend::Auto if !is_hopper && plan.is_none() => return None,
            Backend::Auto | Backend::Cutlass => Self::Kernels(plan),
            Backend::CublasLt => Self::Vendor(Vendor::CublasLt),
            Backend::Cudnn => Self::Vendor(Vendor::Cudnn),
            Backend::Reference => Self::Reference,
        })
    }

    /// Queues the GEMM. An error does not name the op.
    ///
    /// # Safety
    ///
    /// The call is not a batch of none, and would pass `check_memory` with `outputs` on `gpu`'s
    /// stream.
    #[inline]
    pub unsafe fn launch(self, gpu: Launch, call: &Call, outputs: &Outputs) -> Result<()> {
        // SAFETY: every pointer is a checked view on this GPU, which `gpu` keeps alive.
        unsafe {
            match self {
                Self::Kernels(plan) => call.launch_kernel(gpu, outputs, plan),
                Self::Vendor(vendor) => vendor.launch(gpu, call, outputs),
                Self::Reference => call.launch_reference(gpu, outputs),
            }
        }
        .map(|()| self.backend().note_use())
    }

    #[inline]
    fn backend(self) -> Backend {
        match self {
            Self::Kernels(_) => Backend::Cutlass,
            Self::Vendor(vendor) => vendor.backend(),
            Self::Reference => Backend::Reference,
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernels(Some(plan)) => plan.fmt(f),
            _ => self.backend().fmt(f),
        }
    }
}

/// Whether a back end has declined a call, and written nothing.
pub(crate) fn is_refusal(error: &Error) -> bool {
    error.kind() == ErrorKind::Unsupported
}
