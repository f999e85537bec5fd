//! Chooses the route that computes a checked call on a GPU.

use fp8_core::plumbing::{Launch, error, ffi};
use fp8_core::{Error, Result};

use super::{Call, Outputs, Route, is_refusal};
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
            if !gpu.queue().may_synchronize()? {
                return Err(error!(
                    Unsupported,
                    "checked groups synchronize, which is not allowed during a capture"
                ));
            }
            // SAFETY: every pointer is a checked view on this GPU, and only the groups are read.
            self.with_raw_args(gpu, outputs, None, |args| unsafe {
                ffi!(fp8_gemm_check_groups(gpu.context(), args, gpu.stream()))
            })?;
        }
        let mut route = Route::of(&self.problem, gpu.info().is_hopper());
        // SAFETY: the caller's promise is passed on.
        let attempt = |route: Route| unsafe { route.launch(gpu, self, outputs) };
        if let Some(tuner) = tuner {
            if route == Some(Route::Kernels(None)) {
                // SAFETY: the caller's promise is passed on.
                let plan = unsafe { tuner.choose_plan(gpu.queue(), self, outputs) }?;
                route = Some(Route::Kernels(plan));
            }
            // SAFETY: as above.
            let winner = unsafe { tuner.choose_vendor(gpu.queue(), self, outputs, route) }?;
            // It was the fastest for a bucket of problems, and may yet refuse this one.
            match winner.map(Route::Vendor).map(attempt) {
                Some(Err(error)) if is_refusal(&error) => {}
                Some(outcome) => return outcome,
                None => {}
            }
        }
        match route {
            Some(route @ (Route::Kernels(_) | Route::Reference)) => attempt(route),
            Some(vendor) => attempt(vendor).map_err(|error| advise(gpu, error)),
            None => first_to_serve(Vendor::ALL.map(Route::Vendor), attempt)
                .map_err(|error| advise(gpu, error)),
        }
    }
}

/// Adds a back end that would serve to a vendor's refusal.
#[cold]
fn advise(gpu: Launch, error: Error) -> Error {
    let advice = match (is_refusal(&error), gpu.info().is_hopper()) {
        (false, _) => "",
        (true, true) => "; or use the `cutlass` back end",
        (true, false) => "; or use the `reference` back end, which is slow",
    };
    error.with(|message| message.detail += advice)
}

/// Tries each route until one does not refuse. If all do, the error has every reason.
fn first_to_serve<const N: usize>(
    routes: [Route; N],
    mut attempt: impl FnMut(Route) -> Result<()>,
) -> Result<()> {
    let mut reasons = Vec::new();
    for route in routes {
        match attempt(route) {
            Err(error) if is_refusal(&error) => reasons.push(error.to_string()),
            outcome => return outcome,
        }
    }
    Err(error!(Unsupported, "{}", reasons.join("; and ")))
}

#[cfg(test)]
mod tests {
    use fp8_core::{DType, Format};

    use super::*;
    use crate::matmul::{Kind, MatmulOptions, MatmulProblem};

    #[test]
    fn auto_takes_our_kernels_on_hopper_and_the_vendors_elsewhere() {
        let (options, formats) = (MatmulOptions::new(DType::BF16), [Format::E4M3; 2]);
        let dense = MatmulProblem::new([16; 3], formats, &options);
        let sparse = MatmulProblem {
            kind: Kind::Sparse,
            ..dense
        };
        assert!(Route::of(&dense, true) == Some(Route::Kernels(None)));
        assert!(Route::of(&dense, false).is_none());
        assert!(Route::of(&sparse, false) == Some(Route::Kernels(None)));
    }

    #[test]
    fn only_a_refusal_moves_on() {
        let try_both = |outcomes: [Result<()>; 2]| {
            let mut outcomes = outcomes.into_iter();
            let routes = Vendor::ALL.map(Route::Vendor);
            let outcome = first_to_serve(routes, |_| outcomes.next().unwrap());
            (outcome.map_err(|error| error.to_string()), outcomes.len())
        };
        let refusal = |reason| Err(error!(Unsupported, "{reason}"));
        assert_eq!(try_both([Ok(()), Ok(())]), (Ok(()), 1));
        assert_eq!(try_both([refusal("a"), Ok(())]), (Ok(()), 0));
        assert_eq!(
            try_both([refusal("a"), refusal("b")]).0.unwrap_err(),
            "a; and b"
        );
        let fault = Err(error!(Cuda, "fault"));
        assert_eq!(try_both([fault, Ok(())]), (Err("fault".into()), 1));
    }
}
