//! The choices that a GEMM offers.

use fp8_core::plumbing::sys;
use fp8_core::{DType, TensorRef};

use super::{Backend, Plan, Route};
use crate::Autotuner;
use crate::vendor::Vendor;

/// How the tensor cores add up products. The CPU and the reference back end always add in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Accumulation {
    /// Partial sums move to f32 every 128 values of K.
    #[default]
    Precise,
    /// Sums stay in the tensor cores' narrower accumulator.
    ///
    /// The error grows with K, most of all when the products share a sign: on such data it passes
    /// 10% by K = 8192.
    Fast,
}

/// The output's dtype, and all that is optional in a GEMM.
///
/// ```
/// use fp8_ops::{Accumulation, DType, MatmulOptions};
///
/// let options = MatmulOptions::new(DType::BF16).accumulation(Accumulation::Fast).sm_limit(120);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MatmulOptions<'a> {
    pub(super) bias: Option<TensorRef<'a>>,
    pub(super) result_multiplier: Option<TensorRef<'a>>,
    pub(super) autotuner: Option<&'a Autotuner>,
    pub(super) settings: Settings,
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
    pub overlap: bool,
    pub sm_limit: usize,
    pub plan: Option<Plan>,
    /// Whether the autotuner is one that [races the vendors](Autotuner::racing_vendors).
    pub tuner_races_vendors: bool,
}

impl<'a> MatmulOptions<'a> {
    /// The defaults, for an output of f32, f16, bf16, E4M3 or E5M2. FP8 output saturates.
    pub fn new(out_dtype: DType) -> Self {
        let settings = Settings {
            out_dtype,
            accumulation: Accumulation::default(),
            backend: Backend::default(),
            pad_k: false,
            add_to_output: false,
            batch_invariant: false,
            overlap: true,
            sm_limit: 0,
            plan: None,
            tuner_races_vendors: false,
        };
        Self {
            bias: None,
            result_multiplier: None,
            autotuner: None,
            settings,
        }
    }

    /// Adds a vector of N values of f32, f16 or bf16 to each row of the result.
    ///
    /// A batched or a grouped GEMM also takes a matrix, with one such vector for each product.
    pub fn bias(mut self, bias: impl Into<TensorRef<'a>>) -> Self {
        self.bias = Some(bias.into());
        self
    }

    /// For FP8 output: one f32 on the device, which multiplies the result before it saturates.
    pub fn result_multiplier(mut self, multiplier: impl Into<TensorRef<'a>>) -> Self {
        self.result_multiplier = Some(multiplier.into());
        self
    }

    /// Trades accuracy for speed. The default is [`Accumulation::Precise`].
    pub fn accumulation(mut self, accumulation: Accumulation) -> Self {
        self.settings.accumulation = accumulation;
        self
    }

    /// Chooses what computes the product. The default is [`Backend::Auto`].
    pub fn backend(mut self, backend: Backend) -> Self {
        self.settings.backend = backend;
        self
    }

    /// Accepts a K that is not a multiple of 16, as if padded with zeros. Nothing is copied.
    pub fn pad_k(mut self, pad: bool) -> Self {
        self.settings.pad_k = pad;
        self
    }

    /// Adds the result to what the output holds, in f32, and rounds once. Not for FP8 output.
    pub fn add_to_output(mut self, add: bool) -> Self {
        self.settings.add_to_output = add;
        self
    }

    /// Makes the bits of a row depend neither on M nor on the row's position.
    ///
    /// Scale `a` per row as well, or a row's codes will depend on its neighbours.
    pub fn batch_invariant(mut self, invariant: bool) -> Self {
        self.settings.batch_invariant = invariant;
        self
    }

    /// Occupies at most this many SMs, to leave room for other streams. 0 means no limit.
    ///
    /// A limit also turns [`overlap`](Self::overlap) off.
    pub fn sm_limit(mut self, sms: usize) -> Self {
        self.settings.sm_limit = sms;
        self
    }

    /// Lets the kernel set itself up while the stream's previous one ends. It is on by default.
    ///
    /// The kernel still waits before it reads or writes memory, so the results are the same.
    pub fn overlap(mut self, overlap: bool) -> Self {
        self.settings.overlap = overlap;
        self
    }

    /// Overrides the planner's choice. Only our own kernels have a use for it.
    pub fn plan(mut self, plan: Plan) -> Self {
        self.settings.plan = Some(plan);
        self
    }

    /// Chooses the plan by timing, unless one is [forced](Self::plan).
    ///
    /// The CPU has no use for it, nor has a back end other than `Auto` and `Cutlass`.
    pub fn autotuner(mut self, autotuner: &'a Autotuner) -> Self {
        self.autotuner = Some(autotuner);
        self.settings.tuner_races_vendors = autotuner.races_vendors;
        self
    }

    /// The dtype of the output.
    pub fn out_dtype(&self) -> DType {
        self.settings.out_dtype
    }

    #[doc(hidden)]
    pub fn adds_to_output(&self) -> bool {
        self.settings.add_to_output
    }

    #[inline]
    pub(super) fn uses_tensor_cores(&self) -> bool {
        self.settings.backend != Backend::Reference
    }

    #[doc(hidden)]
    pub fn allows_our_kernels(&self) -> bool {
        matches!(self.settings.backend, Backend::Auto | Backend::Cutlass)
    }
}

impl Settings {
    /// The route that a GPU takes without tuning. `None` is each vendor in turn.
    #[inline]
    pub fn route(&self, is_hopper: bool, sparse: bool) -> Option<Route> {
        Some(match self.backend {
            // Only our kernels know the sparse layout, so it is for them to refuse another GPU.
            _ if sparse => Route::Kernels(self.plan),
            Backend::Auto if !is_hopper && self.plan.is_none() => return None,
            Backend::Auto | Backend::Cutlass => Route::Kernels(self.plan),
            Backend::CublasLt => Route::Vendor(Vendor::CublasLt),
            Backend::Cudnn => Route::Vendor(Vendor::Cudnn),
            Backend::Reference => Route::Reference,
        })
    }

    pub fn races_vendors(&self) -> bool {
        self.tuner_races_vendors && self.backend == Backend::Auto && self.plan.is_none()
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
            | flag(!self.overlap, sys::FP8_GEMM_NO_OVERLAP)
    }

    pub fn raw_sm_limit(&self) -> i32 {
        self.sm_limit.try_into().unwrap_or(i32::MAX)
    }
}
