//! What can be asked about a GEMM without running it.

use std::ffi::CString;
use std::{fmt, ptr};

use fp8_core::plumbing::{device_info, ensure, error, ffi, plan_name, raw_dtype, sys};
use fp8_core::{Device, Format, Result, ScaledTensorRef};

use super::call::{check_output_dtype, check_tensor_core_format};
use super::options::Settings;
use super::{Backend, MatmulOptions, OP, scaled_mm_shape};

/// A kernel, and a way to spread it over the GPU.
///
/// A plan serves every shape, given the formats and the accumulation that it was made for. The same
/// inputs under the same plan give the same bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Plan(*const sys::fp8_gemm_plan);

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
            .map_err(|_| error!(InvalidArgument, "{OP}: no plan is named {name:?}"))?;
        let mut plan = ptr::null();
        // SAFETY: the name is terminated, and `plan` is writable.
        unsafe { ffi!(fp8_gemm_find_plan(terminated.as_ptr(), &mut plan)) }
            .map_err(|error| error.in_op(OP))?;
        Ok(Self(plan))
    }

    /// The plan's unique name. Names may change between versions of the library.
    pub fn name(self) -> &'static str {
        // SAFETY: the pointer came from the C API.
        unsafe { plan_name(self.0) }
    }

    pub(crate) fn as_raw(self) -> *const sys::fp8_gemm_plan {
        self.0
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
    pub(crate) formats: [Format; 2],
    pub(crate) settings: Settings,
    pub(crate) sparse: bool,
}

impl MatmulProblem {
    /// The problem of sizes `[M, N, K]`, with the formats of `a` and `b`.
    pub fn new(sizes: [usize; 3], formats: [Format; 2], options: &MatmulOptions) -> Self {
        Self {
            sizes,
            formats,
            settings: options.settings,
            sparse: false,
        }
    }

    /// The problem of multiplying `a` by `b`.
    ///
    /// # Errors
    ///
    /// As for [`scaled_mm_shape`].
    pub fn of<'a>(
        a: impl Into<ScaledTensorRef<'a>>,
        b: impl Into<ScaledTensorRef<'a>>,
        options: &MatmulOptions,
    ) -> Result<Self> {
        let (a, b) = (a.into(), b.into());
        scaled_mm_shape(a.shape(), b.shape())?;
        let sizes = [a.codes().rows(), b.codes().rows(), a.codes().cols()];
        Ok(Self::new(sizes, [a.format(), b.format()], options))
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

    /// A workspace size in bytes, at most 32 MiB, for every plan and every M up to this one.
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
        Ok(bytes)
    }

    /// The plan that the GEMM uses: the forced one, or else the first of [`plans`](Self::plans).
    ///
    /// It is `None` on the CPU and for the reference back end. Under an autotuner, ask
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
    /// There are none on the CPU or for the reference back end.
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
        let mut plans = vec![ptr::null(); list(&mut [])?];
        list(&mut plans)?;
        Ok(plans.into_iter().map(Plan).collect())
    }

    fn op(&self) -> &'static str {
        if self.sparse { "sparse_mm" } else { OP }
    }

    /// Checks the problem, and states it for the planner unless no plan will run it.
    fn for_tensor_cores<'d>(
        &self,
        device: &'d Device,
    ) -> Result<Option<(&'d sys::fp8_device_info, sys::fp8_gemm_problem)>> {
        let (op, settings) = (self.op(), &self.settings);
        check_output_dtype(op, settings)?;
        ensure!(
            self.sizes.iter().all(|&size| i64::try_from(size).is_ok()),
            "{op}: the sizes {:?} overflow 63 bits",
            self.sizes
        );
        let Some(info) = device_info(device).filter(|_| settings.backend == Backend::Cutlass)
        else {
            return Ok(None);
        };
        check_tensor_core_format(op, "a", self.formats[0])?;
        check_tensor_core_format(op, "b", self.formats[1])?;
        let [m, n, k] = self.sizes.map(|size| size as i64);
        let [a_dtype, b_dtype] = self.formats.map(|format| raw_dtype(format.into()));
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
            ..Default::default()
        };
        Ok(Some((info, problem)))
    }
}
