//! What can be asked about a GEMM without running it.

use std::ptr;

use fp8_core::plumbing::{device_info, ensure, ffi, is_hopper, raw_dtype, sys};
use fp8_core::{DType, Device, Granularity, Result, ScaledTensorRef};

use super::checks::{
    check_granularities, check_granularity, check_output_dtype, check_tensor_core_dtypes,
};
use super::options::Settings;
use super::{MatmulCall, MatmulOptions, Plan, Route, batched, grouped, scaled, weight_only};
use crate::vendor;

/// Room for every plan of a problem, so that one ranking lists them all.
const USUAL_PLANS: usize = 4096;

/// A GEMM without its data: all that its plan and its workspace depend on.
///
/// ```
/// use fp8_ops::{DType, Device, Format, MatmulOptions, MatmulProblem};
///
/// let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
/// let options = MatmulOptions::new(DType::BF16);
/// let problem = MatmulProblem::new([16, 4096, 4096], [Format::E4M3; 2], &options);
/// for plan in problem.plans(&device)?.iter().take(3) {
///     println!("{plan}");
/// }
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatmulProblem {
    pub(crate) sizes: [usize; 3],
    pub(crate) dtypes: [DType; 2],
    /// The granularity of `b`, if its scales vary along K.
    pub(crate) blocks: Option<Granularity>,
    pub(crate) batching: Batching,
    pub(crate) settings: Settings,
    pub(crate) sparse: bool,
}

/// How many products a problem has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Batching {
    Single,
    Batched(usize),
    Grouped(usize),
}

impl MatmulProblem {
    /// The problem of sizes `[M, N, K]`, with the formats or the dtypes of `a` and `b`.
    ///
    /// An `a` that is not FP8 makes it that of [`weight_only_mm`](super::weight_only_mm).
    pub fn new(sizes: [usize; 3], dtypes: [impl Into<DType>; 2], options: &MatmulOptions) -> Self {
        Self {
            sizes,
            dtypes: dtypes.map(Into::into),
            blocks: None,
            batching: Batching::Single,
            settings: options.settings,
            sparse: false,
        }
    }

    /// The problem of [`scaled_mm`](super::scaled_mm) with these arguments.
    ///
    /// # Errors
    ///
    /// If the shapes or the granularities do not go together.
    pub fn of<'a>(
        a: impl Into<ScaledTensorRef<'a>>,
        b: impl Into<ScaledTensorRef<'a>>,
        options: &MatmulOptions,
    ) -> Result<Self> {
        let call = MatmulCall::single(scaled::OP, a.into().into(), b.into().into(), options);
        call.shape()?;
        call.check_scales()?;
        Ok(call.problem())
    }

    /// The same problem with `b` scaled so, and `a` to match. Block scales have plans of their own.
    #[must_use]
    pub fn b_granularity(mut self, granularity: Granularity) -> Self {
        let whole_rows = matches!(granularity, Granularity::PerTensor | Granularity::PerRow);
        self.blocks = (!whole_rows).then_some(granularity);
        self
    }

    /// The problem of [`batched_mm`](super::batched_mm) with `count` such products.
    #[must_use]
    pub fn batched(mut self, count: usize) -> Self {
        self.batching = Batching::Batched(count);
        self
    }

    /// The problem of [`grouped_mm`](super::grouped_mm) with this many experts. M is the
    /// [rows of an average group](super::Groups::expected_rows).
    #[must_use]
    pub fn grouped(mut self, experts: usize) -> Self {
        self.batching = Batching::Grouped(experts);
        self
    }

    /// The same problem with a 2:4 sparse `b`.
    #[doc(hidden)]
    #[must_use]
    pub fn sparse(self) -> Self {
        Self {
            sparse: true,
            ..self
        }
    }

    /// A workspace size in bytes, under 33 MiB, for every plan and every M up to this one.
    ///
    /// The vendors run with less than they ask for, but then have fewer kernels to choose from.
    ///
    /// # Errors
    ///
    /// If the device cannot take these sizes, dtypes or options.
    pub fn workspace_size(&self, device: &Device) -> Result<usize> {
        let mut bytes = 0;
        if let Some((_, problem)) = self.for_tensor_cores(device)? {
            // SAFETY: the problem states its size, and `bytes` is writable.
            unsafe { ffi!(fp8_gemm_workspace_size(&problem, &mut bytes)) }
                .map_err(|error| error.in_op(self.op()))?;
        }
        let [m, n, _] = self.sizes;
        let for_vendors = match self.route(device) {
            _ if device.is_cpu() => 0,
            Some(Route::Vendor(vendor)) => vendor.workspace_size([m, n], self.count()),
            Some(_) if !self.settings.races_vendors() => 0,
            _ => vendor::LARGEST_WORKSPACE_BYTES,
        };
        Ok(bytes.max(for_vendors))
    }

    /// The plan that the GEMM uses: the forced one, or else the first of [`plans`](Self::plans).
    ///
    /// It is `None` on the CPU and for back ends other than ours. Under an autotuner, ask
    /// [`Autotuner::plan`](crate::Autotuner::plan) instead.
    ///
    /// # Errors
    ///
    /// As for [`workspace_size`](Self::workspace_size).
    pub fn plan(&self, device: &Device) -> Result<Option<Plan>> {
        let best = self.plans(device)?.first().copied();
        Ok(best.map(|best| self.settings.plan.unwrap_or(best)))
    }

    /// Every plan that serves the problem, by rising estimated time.
    ///
    /// There are none on the CPU or for back ends other than ours.
    ///
    /// # Errors
    ///
    /// As for [`workspace_size`](Self::workspace_size).
    pub fn plans(&self, device: &Device) -> Result<Vec<Plan>> {
        let Some((info, problem)) = self.for_tensor_cores(device)? else {
            return Ok(Vec::new());
        };
        let list = |plans: &mut [*const sys::fp8_gemm_plan]| {
            let (mut count, capacity) = (0, plans.len());
            // SAFETY: both structs state their size, and `plans` has room for `capacity`.
            unsafe {
                ffi!(fp8_gemm_list_plans(
                    info,
                    &problem,
                    plans.as_mut_ptr(),
                    capacity,
                    &mut count
                ))
            }
            .map(|()| count)
            .map_err(|error| error.in_op(self.op()))
        };
        let mut plans = vec![ptr::null(); USUAL_PLANS];
        let count = list(&mut plans)?;
        plans.resize(count, ptr::null());
        if count > USUAL_PLANS {
            list(&mut plans)?;
        }
        Ok(plans.into_iter().map(Plan).collect())
    }

    fn op(&self) -> &'static str {
        match self.batching {
            Batching::Batched(_) => batched::OP,
            Batching::Grouped(_) => grouped::OP,
            Batching::Single if self.sparse => "sparse_mm",
            Batching::Single if self.dtypes[0].is_high_precision() => weight_only::OP,
            Batching::Single => scaled::OP,
        }
    }

    fn route(&self, device: &Device) -> Option<Route> {
        self.settings.route(is_hopper(device), self.sparse)
    }

    /// The number of products.
    pub(crate) fn count(&self) -> usize {
        match self.batching {
            Batching::Single => 1,
            Batching::Batched(count) | Batching::Grouped(count) => count,
        }
    }

    fn check(&self) -> Result<()> {
        let (op, [a, b]) = (self.op(), self.dtypes);
        check_output_dtype(op, &self.settings)?;
        ensure!(
            self.sizes.iter().all(|&size| i64::try_from(size).is_ok()),
            "{op}: the sizes {:?} overflow 63 bits",
            self.sizes
        );
        let count = self.count();
        ensure!(
            i64::try_from(count).is_ok(),
            "{op}: a count of {count} overflows 63 bits"
        );
        ensure!(
            (a.is_high_precision() || a.format().is_some()) && b.format().is_some(),
            "{op}: `a` must be FP8, f32, f16 or bf16 and `b` FP8, but they are {a} and {b}"
        );
        match self.blocks {
            Some(b) if a.is_high_precision() || self.sparse => check_granularity(op, "b", b),
            Some(b) => check_granularities(op, Granularity::Group1x128, b),
            None => Ok(()),
        }
    }

    /// Checks the problem, and states it for the planner unless no plan will run it.
    fn for_tensor_cores<'d>(
        &self,
        device: &'d Device,
    ) -> Result<Option<(&'d sys::fp8_device_info, sys::fp8_gemm_problem)>> {
        self.check()?;
        let settings = &self.settings;
        let runs_a_plan =
            is_hopper(device) && matches!(self.route(device), Some(Route::Kernels(_)));
        let Some(info) = device_info(device).filter(|_| runs_a_plan) else {
            return Ok(None);
        };
        check_tensor_core_dtypes(self.op(), self.dtypes)?;
        let [m, n, k] = self.sizes.map(|size| size as i64);
        let [a_dtype, b_dtype] = self.dtypes.map(raw_dtype);
        let problem = sys::fp8_gemm_problem {
            struct_size: size_of::<sys::fp8_gemm_problem>(),
            m,
            n,
            k,
            a_dtype,
            b_dtype,
            out_dtype: raw_dtype(settings.out_dtype),
            accumulation: settings.raw_accumulation(),
            flags: settings.raw_flags(),
            sm_limit: settings.raw_sm_limit(),
            sparse: self.sparse.into(),
            scaling: match self.blocks {
                None => sys::FP8_GEMM_SCALING_ROWS,
                Some(Granularity::Group1x128) => sys::FP8_GEMM_SCALING_GROUPS,
                Some(_) => sys::FP8_GEMM_SCALING_BLOCKS,
            },
            batches: match self.batching {
                Batching::Single => 0,
                Batching::Batched(count) | Batching::Grouped(count) => count as i64,
            },
            grouped: matches!(self.batching, Batching::Grouped(1..)).into(),
        };
        Ok(Some((info, problem)))
    }
}

impl MatmulCall<'_> {
    pub(crate) fn problem(&self) -> MatmulProblem {
        let Self { a, b, options, .. } = self;
        let (m, batching) = match (self.count(), self.groups()) {
            (None, _) => (a.rows(), Batching::Single),
            (Some(count), None) => (a.rows(), Batching::Batched(count)),
            (Some(count), Some(groups)) => {
                (groups.average_rows(a.rows()), Batching::Grouped(count))
            }
        };
        let plain = MatmulProblem::new([m, b.rows(), a.cols()], [a.dtype(), b.dtype()], options);
        MatmulProblem {
            batching,
            sparse: b.sparse.is_some(),
            ..plain.b_granularity(b.granularity)
        }
    }
}
