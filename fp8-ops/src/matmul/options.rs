//! The choices that a GEMM offers.

use fp8_core::{DType, TensorRef};

use super::{Accumulation, Backend, Batching, Kind, MatmulProblem, Plan, Settings};
use crate::Autotuner;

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
    pub(crate) bias: Option<TensorRef<'a>>,
    pub(crate) result_multiplier: Option<TensorRef<'a>>,
    pub(super) autotuner: Option<&'a Autotuner>,
    pub(crate) settings: Settings,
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
            pdl: true,
            sm_limit: 0,
            plan: None,
            tuner_times_vendors: false,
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

    /// Programmatic dependent launch (PDL): lets the kernel set itself up while the stream's
    /// previous one ends. It is on by default.
    ///
    /// The kernel still waits before it reads or writes memory, so the results are the same.
    pub fn overlap(mut self, overlap: bool) -> Self {
        self.settings.pdl = overlap;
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
        self.settings.tuner_times_vendors = autotuner.times_vendors;
        self
    }

    /// The dtype of the output.
    pub fn out_dtype(&self) -> DType {
        self.settings.out_dtype
    }
}

impl MatmulProblem {
    /// The problem of sizes `[M, N, K]`, with the formats or the dtypes of `a` and `b`.
    ///
    /// An `a` that is not FP8 makes it that of [`weight_only_mm`](super::weight_only_mm).
    pub fn new(sizes: [usize; 3], dtypes: [impl Into<DType>; 2], options: &MatmulOptions) -> Self {
        let dtypes = dtypes.map(Into::into);
        let kind = match dtypes[0].is_high_precision() {
            true => Kind::WeightOnly,
            false => Kind::Scaled,
        };
        Self {
            kind,
            batching: Batching::Single,
            sizes,
            dtypes,
            blocks: None,
            gated: false,
            settings: options.settings,
        }
    }
}
