//! Chooses the route that computes a checked call on a GPU.

use fp8_core::plumbing::{Launch, ffi};
use fp8_core::{Error, Result};

use super::{Batch, Call, Outputs, Route, is_refusal};
use crate::Autotuner;
use crate::vendor::Vendor;

impl Call<'_> {
    /// Queues the GEMM, after any check of its groups and any tuning. An error does not name the
    /// op.
    ///
    /// # Safety
    ///
    /// As for [`Route::launch`].
    #[inline]
    pub(super) unsafe fn dispatch(
        &self,
        gpu: Launch,
        outputs: &Outputs,
        tuner: Option<&Autotuner>,
    ) -> Result<()> {
        if self.groups.is_some_and(|groups| groups.checked) {
            // SAFETY: every pointer is a checked view on this GPU, and only the groups are read.
            self.with_raw_args(gpu, outputs, None, |args| unsafe {
                ffi!(fp8_gemm_check_groups(gpu.context(), args, gpu.stream()))
            })?;
        }
        let mut route = Route::of(&self.problem);
        // SAFETY: the caller's promise is passed on.
        let attempt = |route: Route| unsafe { route.launch(gpu, self, outputs) };
        // This is `None` if the vendor refuses, and has then written nothing.
        let offer =
            |vendor| Some(attempt(Route::Vendor(vendor))).filter(|outcome| !is_refused(outcome));
        if self.prefers_cublaslt(gpu)
            && let Some(outcome) = offer(Vendor::CublasLt)
        {
            return outcome;
        }
        if let Some(tuner) = tuner {
            if route == Route::Kernels(None) {
                // SAFETY: the caller's promise is passed on.
                route = Route::Kernels(unsafe { tuner.choose_plan(gpu.queue(), self, outputs) }?);
            }
            // SAFETY: as above.
            let winner = unsafe { tuner.choose_vendor(gpu.queue(), self, outputs, route) }?;
            // It was the fastest for a bucket of problems, and may yet refuse this one.
            if let Some(outcome) = winner.and_then(offer) {
                return outcome;
            }
        }
        attempt(route).map_err(|error| advise(route, error))
    }

    /// An autotuner that times the vendors decides for itself.
    #[inline]
    fn prefers_cublaslt(&self, gpu: Launch) -> bool {
        let has_one_scale = |scales: Option<Batch>| scales.is_some_and(|one| one.first.len() == 1);
        Route::may_prefer_cublaslt(&self.problem, gpu.info())
            && !self.problem.settings.times_vendors()
            && has_one_scale(self.a.scales)
            && has_one_scale(self.b.scales)
    }
}

fn is_refused(outcome: &Result<()>) -> bool {
    outcome.as_ref().is_err_and(is_refusal)
}

/// Adds a back end that would serve to a vendor's refusal.
#[cold]
fn advise(route: Route, error: Error) -> Error {
    if !matches!(route, Route::Vendor(_)) || !is_refusal(&error) {
        return error;
    }
    error.with(|message| message.detail += "; or use the `cutlass` back end")
}
