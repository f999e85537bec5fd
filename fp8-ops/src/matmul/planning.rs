//! What can be asked about a GEMM without running it: its workspace and its plans.

use std::ptr;

use fp8_core::plumbing::{device_info, ffi, raw_dtype, sys};
use fp8_core::{Device, Granularity, Result};

use super::{Batching, Kind, MatmulProblem, Plan, Route};
use crate::vendor::{self, Vendor};

/// Room for every plan of a problem, so that one ranking lists them all.
const USUAL_PLANS: usize = 4096;

impl MatmulProblem {
    /// A workspace size in bytes, under 33 MiB, for every plan and every M up to this one.
    ///
    /// The vendors run with less than they ask for, but then have fewer kernels to choose from.
    ///
    /// # Errors
    ///
    /// If the device cannot take these sizes, dtypes or options.
    pub fn workspace_size(&self, device: &Device) -> Result<usize> {
        self.check(self.granularities())?;
        self.checked_workspace_size(device)
    }

    /// [`workspace_size`](Self::workspace_size) of a problem that has passed its check.
    pub(super) fn checked_workspace_size(&self, device: &Device) -> Result<usize> {
        let Some(info) = device_info(device) else {
            return Ok(0);
        };
        let mut bytes = 0;
        if let Some(problem) = self.for_planner()? {
            // SAFETY: the problem states its size, and `bytes` is writable.
            unsafe { ffi!(fp8_gemm_workspace_size(&problem, &mut bytes) as self.op()) }?;
        }
        let [m, n, _] = self.sizes;
        let for_vendor =
            |one: Vendor| one.workspace_size([m, n], self.batching.count().unwrap_or(1));
        let for_vendors = match Route::of(self) {
            Route::Vendor(vendor) => for_vendor(vendor),
            _ if self.settings.times_vendors() => vendor::LARGEST_WORKSPACE_BYTES,
            _ if Route::may_prefer_cublaslt(self, info) => for_vendor(Vendor::CublasLt),
            _ => 0,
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
        self.check(self.granularities())?;
        let Some(info) = device_info(device) else {
            return Ok(Vec::new());
        };
        let Some(problem) = self.for_planner()? else {
            return Ok(Vec::new());
        };
        let list = |plans: &mut [*const sys::fp8_gemm_plan]| {
            let (info, out, room, mut count) = (&info.raw, plans.as_mut_ptr(), plans.len(), 0);
            // SAFETY: both structs state their size, and `out` has that much room.
            unsafe { ffi!(fp8_gemm_list_plans(info, &problem, out, room, &mut count) as self.op()) }
                .map(|()| count)
        };
        let mut plans = vec![ptr::null(); USUAL_PLANS];
        let count = list(&mut plans)?;
        plans.resize(count, ptr::null());
        if count > USUAL_PLANS {
            list(&mut plans)?;
        }
        Ok(plans.into_iter().map(Plan).collect())
    }

    /// The flags of its `fp8_gemm_args`.
    #[inline]
    pub(super) fn raw_flags(&self) -> u32 {
        let flags = self.settings.raw_flags();
        match self.batching {
            // To the planner, a count of 0 means no batch.
            Batching::AlongK(1..) => flags | sys::FP8_GEMM_GROUPS_ALONG_K,
            _ => flags,
        }
    }

    /// A checked problem in the planner's terms, unless it does not run on our kernels.
    fn for_planner(&self) -> Result<Option<sys::fp8_gemm_problem>> {
        if !matches!(Route::of(self), Route::Kernels(_)) {
            return Ok(None);
        }
        self.check_tensor_core_dtypes()?;
        let settings = &self.settings;
        let [m, _, k] = self.sizes.map(|size| size as i64);
        let [a_dtype, b_dtype] = self.dtypes.map(raw_dtype);
        Ok(Some(sys::fp8_gemm_problem {
            struct_size: size_of::<sys::fp8_gemm_problem>(),
            m,
            n: self.b_rows().try_into().unwrap_or(i64::MAX),
            k,
            a_dtype,
            b_dtype,
            out_dtype: raw_dtype(settings.out_dtype),
            accumulation: settings.raw_accumulation(),
            flags: self.raw_flags() | if self.gated { sys::FP8_GEMM_GATED } else { 0 },
            sm_limit: settings.raw_sm_limit(),
            sparse: (self.kind == Kind::Sparse).into(),
            scaling: match self.blocks {
                None => sys::FP8_GEMM_SCALING_ROWS,
                Some(Granularity::Group1x128) => sys::FP8_GEMM_SCALING_GROUPS,
                Some(_) => sys::FP8_GEMM_SCALING_BLOCKS,
            },
            batches: self.batching.count().unwrap_or(0) as i64,
            grouped: matches!(
                self.batching,
                Batching::Grouped(1..) | Batching::AlongK(1..)
            )
            .into(),
        }))
    }
}
