//! The options of a GEMM that are part of its problem.

use fp8_core::DType;
use fp8_core::plumbing::sys;

use super::{Backend, Plan};

/// How the tensor cores add up products. The CPU and the reference back end always add in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Accumulation {
    /// The accumulators are promoted to f32 every 128 products: every 128 values of K, or 256 in a
    /// sparse GEMM.
    #[default]
    Precise,
    /// All of K stays in the tensor cores' accumulators, which keep fewer bits than f32.
    ///
    /// The error grows with K, most of all when the products share a sign: on such data it passes
    /// 10% by K = 8192.
    Fast,
}

/// The options that borrow nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Settings {
    pub out_dtype: DType,
    pub accumulation: Accumulation,
    pub backend: Backend,
    pub pad_k: bool,
    pub add_to_output: bool,
    pub batch_invariant: bool,
    /// Programmatic dependent launch, which the public API calls `overlap`.
    pub pdl: bool,
    pub sm_limit: usize,
    pub plan: Option<Plan>,
    /// Whether the autotuner is one that also benchmarks the vendors' libraries.
    pub tuner_times_vendors: bool,
}

impl Settings {
    pub fn allows_our_kernels(&self) -> bool {
        matches!(self.backend, Backend::Auto | Backend::Cutlass)
    }

    pub fn times_vendors(&self) -> bool {
        self.tuner_times_vendors && self.backend == Backend::Auto && self.plan.is_none()
    }

    pub fn raw_accumulation(&self) -> sys::fp8_accumulation {
        match self.accumulation {
            Accumulation::Precise => sys::FP8_ACCUMULATION_PRECISE,
            Accumulation::Fast => sys::FP8_ACCUMULATION_FAST,
        }
    }

    pub fn raw_flags(&self) -> u32 {
        let flag = |set: bool, bit: u32| if set { bit } else { 0 };
        flag(self.pad_k, sys::FP8_GEMM_PAD_K)
            | flag(self.add_to_output, sys::FP8_GEMM_ADD_TO_OUTPUT)
            | flag(self.batch_invariant, sys::FP8_GEMM_BATCH_INVARIANT)
            | flag(!self.pdl, sys::FP8_GEMM_NO_OVERLAP)
    }

    pub fn raw_sm_limit(&self) -> i32 {
        self.sm_limit.try_into().unwrap_or(i32::MAX)
    }
}
