//! The ways to compute a GEMM on a GPU, and the launch by each.

use std::fmt;

use fp8_core::plumbing::{DeviceInfo, Launch, device_info, in_op};
use fp8_core::{Device, Error, ErrorKind, Result};

use super::{Backend, Batching, Call, Kind, MatmulProblem, Outputs, Plan};
use crate::vendor::{Vendor, multiplies_fp8};

/// One way to compute a GEMM on a GPU.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    /// Our kernels, under the planner's choice unless a plan is given.
    Kernels(Option<Plan>),
    Vendor(Vendor),
    Reference,
}

impl Route {
    /// The route that a GPU takes without tuning, unless it
    /// [prefers cuBLASLt](Self::may_prefer_cublaslt).
    #[inline]
    pub fn of(problem: &MatmulProblem) -> Self {
        let plan = problem.settings.plan;
        match problem.settings.backend {
            _ if problem.needs_our_kernels() => Self::Kernels(plan),
            Backend::Auto | Backend::Cutlass => Self::Kernels(plan),
            Backend::CublasLt => Self::Vendor(Vendor::CublasLt),
            Backend::Cudnn => Self::Vendor(Vendor::Cudnn),
            Backend::Reference => Self::Reference,
        }
    }

    /// Whether `auto` tries cuBLASLt first, if each operand has one scale for its tensor.
    ///
    /// That is the one kind of scales that it documents for Ada and Blackwell too. NVIDIA has tuned
    /// it on those GPUs, and our kernels are tuned on Hopper alone.
    #[inline]
    pub fn may_prefer_cublaslt(problem: &MatmulProblem, gpu: &DeviceInfo) -> bool {
        let settings = &problem.settings;
        !gpu.is_hopper()
            && multiplies_fp8(gpu)
            && (settings.backend, settings.plan) == (Backend::Auto, None)
            && (problem.kind, problem.blocks, problem.gated) == (Kind::Scaled, None, false)
            && matches!(problem.batching, Batching::Single | Batching::Batched(_))
            // It would take a limit for a hint.
            && settings.sm_limit == 0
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

impl MatmulProblem {
    /// Whether `device` can compute this problem. It needs no data, so ask before loading a model.
    ///
    /// A vendor's back end may still refuse a call for its scales, its bias or its alignment.
    ///
    /// ```
    /// use fp8_ops::{DType, Device, MatmulOptions, MatmulProblem};
    ///
    /// fn can_decode_weight_only(device: &Device) -> bool {
    ///     let options = MatmulOptions::new(DType::BF16);
    ///     let problem = MatmulProblem::new([1, 4096, 4096], [DType::BF16, DType::E4M3], &options);
    ///     problem.check_support(device).is_ok()
    /// }
    ///
    /// assert!(can_decode_weight_only(&Device::cpu()));
    /// ```
    ///
    /// # Errors
    ///
    /// With the reason, if it cannot.
    pub fn check_support(&self, device: &Device) -> Result<()> {
        self.plans(device)?;
        match (Route::of(self), device_info(device)) {
            (Route::Vendor(vendor), Some(gpu)) => vendor.check(gpu, self).map_err(in_op(self.op())),
            _ => Ok(()),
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
