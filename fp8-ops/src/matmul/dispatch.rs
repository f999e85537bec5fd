//! Sends a checked call to the back end that computes it.

use std::{fmt, ptr};

use fp8_core::plumbing::{Launch, error, ffi};
use fp8_core::{Error, ErrorKind, Result};

use super::{Backend, MatmulCall, Outputs, Plan};
use crate::vendor::{Vendor, in_op};

/// One way to compute a GEMM on a GPU.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    /// Our kernels, under the planner's choice unless a plan is given.
    Kernels(Option<Plan>),
    Vendor(Vendor),
    Reference,
}

impl MatmulCall<'_> {
    /// Queues the GEMM, after any tuning that the options ask for.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    #[inline]
    pub(super) unsafe fn dispatch(&self, gpu: Launch, outputs: &Outputs) -> Result<()> {
        let settings = &self.options.settings;
        let mut route = settings.route(gpu.is_hopper(), self.b.sparse.is_some());
        // SAFETY: the caller's promise is passed on.
        let attempt = |route| unsafe { self.launch(gpu, outputs, route) };

        if let Some(tuner) = self.options.autotuner {
            if route == Some(Route::Kernels(None)) {
                // SAFETY: the caller's promise is passed on.
                let plan = unsafe { tuner.choose_plan(gpu.queue(), self, outputs) }?;
                route = Some(Route::Kernels(plan));
            }
            // SAFETY: as above.
            let winner = unsafe { tuner.choose_vendor(gpu.queue(), self, outputs, route) }?;
            // It won for a bucket of problems, and may yet refuse this one.
            match winner.map(Route::Vendor).map(attempt) {
                Some(Err(error)) if is_refusal(&error) => {}
                Some(outcome) => return outcome.map_err(|error| in_op(self.op, &error)),
                None => {}
            }
        }
        match route {
            Some(route @ (Route::Kernels(_) | Route::Reference)) => attempt(route),
            Some(vendor) => attempt(vendor).map_err(|error| self.advise(gpu, &error)),
            None => first_to_serve(Vendor::ALL.map(Route::Vendor), attempt)
                .map_err(|error| self.advise(gpu, &error)),
        }
    }

    /// Queues the GEMM by one route. A vendor's error does not name the op.
    ///
    /// # Safety
    ///
    /// The call is not a batch of none, and would pass `check` with `outputs` on `gpu`'s stream.
    #[inline]
    pub(crate) unsafe fn launch(&self, gpu: Launch, outputs: &Outputs, route: Route) -> Result<()> {
        let batch = self.raw_batch(gpu, outputs);
        let mut args = self.raw_args(gpu, outputs);
        args.batch = batch.as_ref().map_or(ptr::null(), ptr::from_ref);
        if let Route::Kernels(Some(plan)) = route {
            args.plan = plan.as_raw();
        }
        let (context, stream) = (gpu.context(), gpu.stream());
        // SAFETY: every pointer is a checked view on this GPU, which `gpu` keeps alive.
        unsafe {
            match route {
                Route::Kernels(_) if self.b.sparse.is_some() => {
                    let bytes = self.b.storage.first().len();
                    ffi!(fp8_sparse_gemm(context, &args, bytes, stream))
                }
                Route::Kernels(_) => ffi!(fp8_gemm(context, &args, stream)),
                Route::Reference => ffi!(fp8_gemm_reference(context, &args, stream)),
                Route::Vendor(vendor) => Ok(vendor.launch(gpu, &args)?),
            }
        }
        .map(|()| route.backend().note_use())
        .map_err(|error| error.in_op(self.op))
    }

    /// A vendor's error, with the op and, for a refusal, a back end that would serve.
    #[cold]
    fn advise(&self, gpu: Launch, error: &Error) -> Error {
        let op = self.op;
        match (is_refusal(error), gpu.is_hopper()) {
            (false, _) => in_op(op, error),
            (true, true) => error!(Unsupported, "{op}: {error}; or use the `cutlass` back end"),
            (true, false) => error!(
                Unsupported,
                "{op}: {error}; or use the `reference` back end, which is slow"
            ),
        }
    }
}

impl Route {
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
    use fp8_core::DType;

    use super::*;
    use crate::MatmulOptions;

    #[test]
    fn auto_takes_our_kernels_on_hopper_and_the_vendors_elsewhere() {
        let settings = MatmulOptions::new(DType::BF16).settings;
        assert!(settings.route(true, false) == Some(Route::Kernels(None)));
        assert!(settings.route(false, false).is_none());
        assert!(settings.route(false, true) == Some(Route::Kernels(None)));
    }

    #[test]
    fn only_a_refusal_moves_on() {
        let race = |outcomes: [Result<()>; 2]| {
            let mut outcomes = outcomes.into_iter();
            let routes = Vendor::ALL.map(Route::Vendor);
            let outcome = first_to_serve(routes, |_| outcomes.next().unwrap());
            (outcome.map_err(|error| error.to_string()), outcomes.len())
        };
        let refusal = |reason| Err(error!(Unsupported, "{reason}"));
        assert_eq!(race([Ok(()), Ok(())]), (Ok(()), 1));
        assert_eq!(race([refusal("a"), Ok(())]), (Ok(()), 0));
        assert_eq!(
            race([refusal("a"), refusal("b")]).0.unwrap_err(),
            "a; and b"
        );
        let fault = Err(error!(Cuda, "fault"));
        assert_eq!(race([fault, Ok(())]), (Err("fault".into()), 1));
    }
}
