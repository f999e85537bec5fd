//! The autotuner, which chooses plans by timing them.

mod benchmark;
mod bucket;
mod cache;
#[cfg(test)]
mod released;
mod report;
mod trial;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::Instant;

use fp8_core::{Device, ErrorKind, Result, Stream};
use rustc_hash::FxHashMap;

use self::bucket::Bucket;
use self::cache::CacheFile;
use self::report::Reporter;
use self::trial::Trial;
use crate::matmul::{Call, MatmulProblem, Outputs, Plan, Route};
use crate::vendor::Vendor;

/// What the cache file says of a bucket in which nothing beat the untuned choice.
const PLANNER: &str = "planner";

/// Chooses the plans of GEMMs by timing them. Pass it to
/// [`MatmulOptions::autotuner`](crate::MatmulOptions::autotuner).
///
/// The first GEMM in each bucket of M times the most promising plans on scratch output, which
/// allocates and synchronizes. Later ones cost a look-up. A GEMM that is being captured never
/// tunes: it takes the choice that is known, or else the planner's.
///
/// Clones share their choices, and any thread or device may use one. Progress and warnings go to
/// the `log` crate. With no logger, warnings go to stderr, as does progress if that is a terminal.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// # let (e4m3, per_row) = (Format::E4M3, Granularity::PerRow);
/// # let zeros = |rows| ScaledTensor::zeros(&device, e4m3, [rows, 64], per_row, DType::BF16);
/// # let (x, weight) = (zeros(8)?, zeros(32)?);
/// let tuner = Autotuner::new();
/// let options = MatmulOptions::new(DType::BF16).autotuner(&tuner);
/// let tuned_now = scaled_mm(&x, &weight, &options)?;
/// let looked_up = scaled_mm(&x, &weight, &options)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Autotuner {
    shared: Arc<Shared>,
    frozen: bool,
    pub(crate) times_vendors: bool,
}

#[derive(Default)]
struct Shared {
    /// By CUDA ordinal and bucket. Every call looks here, so the hash is a cheap one.
    choices: RwLock<FxHashMap<(Option<usize>, Bucket), Choice>>,
    /// Held while timing, since two benchmarks at once would disturb each other.
    timing: Mutex<()>,
    cache: Option<PathBuf>,
    reporter: Reporter,
}

#[derive(Clone, Copy, PartialEq)]
enum Choice {
    /// Not tuned, and not in the cache file when that was last read.
    Untuned,
    /// The planner chooses afresh for each M of the bucket.
    Planner,
    Plan(Plan),
    Vendor(Vendor),
}

impl Autotuner {
    /// A tuner that keeps its choices in memory alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// A tuner that takes choices from the JSON file at `path`, and adds each new one to it.
    ///
    /// Processes may share the file, which need not exist. One that is damaged, or is from another
    /// model of GPU, is ignored with a warning, and moves to `PATH.old` once there is a choice to
    /// save. A failure to save is a warning too. A file from another version of the library is
    /// read, and an entry whose plan is gone is tuned again.
    pub fn with_cache(path: impl AsRef<Path>) -> Self {
        // The process may change its directory before the first GEMM.
        let path = std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().into());
        let shared = Shared {
            cache: Some(path),
            ..Shared::default()
        };
        Self {
            shared: Arc::new(shared),
            ..Self::default()
        }
    }

    /// A clone that uses this tuner's choices and never tunes, for calls that must not stall.
    #[must_use]
    pub fn frozen(&self) -> Self {
        Self {
            frozen: true,
            ..self.clone()
        }
    }

    /// A clone under which [`Backend::Auto`](crate::Backend) also times cuBLASLt and cuDNN.
    ///
    /// They are compared with our tuned kernel, unless they are missing or refuse. Such a GEMM asks
    /// for their workspace, and [`Backend::last_used`](crate::Backend::last_used) tells which won.
    #[must_use]
    pub fn racing_vendors(&self) -> Self {
        Self {
            times_vendors: true,
            ..self.clone()
        }
    }

    /// [`MatmulProblem::plan`], given what has been tuned so far. It times nothing.
    ///
    /// # Errors
    ///
    /// As for [`MatmulProblem::plan`].
    pub fn plan(&self, device: &Device, problem: &MatmulProblem) -> Result<Option<Plan>> {
        let Some(planned) = problem.plan(device)? else {
            return Ok(None);
        };
        let tuned = Bucket::of(problem).and_then(|bucket| self.recall(device, bucket).plan());
        Ok(tuned.or(Some(planned)))
    }

    /// The plan to force on a call, which is tuned first if need be.
    ///
    /// # Safety
    ///
    /// As for [`Route::launch`].
    pub(crate) unsafe fn choose_plan(
        &self,
        stream: &Stream,
        call: &Call,
        outputs: &Outputs,
    ) -> Result<Option<Plan>> {
        let Some(bucket) = Bucket::of(&call.problem) else {
            return Ok(None);
        };
        let routes = || {
            let plans = bucket.candidates(stream.device(), &call.problem)?;
            Ok(Vec::from_iter(
                plans.into_iter().map(Some).map(Route::Kernels),
            ))
        };
        // SAFETY: the caller's promise is passed on.
        Ok(unsafe { self.choose(stream, call, outputs, bucket, routes) }?.plan())
    }

    /// The vendor that beats `ours`, if one does.
    ///
    /// # Safety
    ///
    /// As for [`Route::launch`].
    pub(crate) unsafe fn choose_vendor(
        &self,
        stream: &Stream,
        call: &Call,
        outputs: &Outputs,
        ours: Route,
    ) -> Result<Option<Vendor>> {
        let bucket = self.times_vendors.then(|| Bucket::of_backends(call));
        let Some(bucket) = bucket.flatten() else {
            return Ok(None);
        };
        let routes = || {
            Ok(Vec::from_iter(
                [ours].into_iter().chain(Vendor::ALL.map(Route::Vendor)),
            ))
        };
        // SAFETY: the caller's promise is passed on.
        match unsafe { self.choose(stream, call, outputs, bucket, routes) }? {
            Choice::Vendor(vendor) => Ok(Some(vendor)),
            Choice::Untuned | Choice::Planner | Choice::Plan(_) => Ok(None),
        }
    }

    /// The choice for a bucket. If it is untuned and may be tuned now, it is the fastest of
    /// `routes`.
    ///
    /// # Safety
    ///
    /// As for [`Route::launch`].
    unsafe fn choose(
        &self,
        stream: &Stream,
        call: &Call,
        outputs: &Outputs,
        bucket: Bucket,
        routes: impl FnOnce() -> Result<Vec<Route>>,
    ) -> Result<Choice> {
        let device = stream.device();
        let choice = self.recall(device, bucket);
        if choice != Choice::Untuned || self.frozen || !stream.may_synchronize()? {
            return Ok(choice);
        }

        let _timing = (self.shared.timing.lock()).unwrap_or_else(PoisonError::into_inner);
        // Another thread or process may have tuned the bucket meanwhile.
        let choice = match self.remember(device, bucket, self.read_cache(device, bucket)) {
            // SAFETY: the caller's promise is passed on.
            Choice::Untuned => unsafe { self.tune(stream, call, outputs, bucket, routes()?) }?,
            known => known,
        };
        Ok(self.remember(device, bucket, choice))
    }

    fn recall(&self, device: &Device, bucket: Bucket) -> Choice {
        let choices = (self.shared.choices.read()).unwrap_or_else(PoisonError::into_inner);
        let known = choices.get(&(device.ordinal(), bucket)).copied();
        drop(choices);
        known.unwrap_or_else(|| self.remember(device, bucket, self.read_cache(device, bucket)))
    }

    /// Returns the choice that is now in force. The first is final, so that a call's bits stay the
    /// same.
    fn remember(&self, device: &Device, bucket: Bucket, choice: Choice) -> Choice {
        let mut choices = (self.shared.choices.write()).unwrap_or_else(PoisonError::into_inner);
        let standing = choices.entry((device.ordinal(), bucket)).or_insert(choice);
        if *standing == Choice::Untuned {
            *standing = choice;
        }
        *standing
    }

    /// # Safety
    ///
    /// As for [`Route::launch`].
    unsafe fn tune(
        &self,
        stream: &Stream,
        call: &Call,
        outputs: &Outputs,
        bucket: Bucket,
        mut routes: Vec<Route>,
    ) -> Result<Choice> {
        let (started, reporter) = (Instant::now(), &self.shared.reporter);
        reporter.progress(format_args!("timing {} plans for {bucket}", routes.len()));
        // SAFETY: the caller's promise is passed on.
        let winner = match unsafe { Trial::run(stream, call, outputs, &mut routes) } {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                reporter.warn(format!("leaving {bucket} to the planner: {error}"));
                return Ok(Choice::Planner);
            }
            outcome => outcome?,
        };
        let Some(winner) = winner else {
            return Ok(Choice::Planner);
        };
        let choice = match routes[winner.index] {
            Route::Vendor(vendor) => Choice::Vendor(vendor),
            Route::Kernels(Some(plan)) if winner.index != benchmark::BASELINE => Choice::Plan(plan),
            Route::Kernels(_) | Route::Reference => Choice::Planner,
        };
        reporter.progress(format_args!(
            "chose {} in {:.0?}, at {:.2}× the speed of the planner's choice",
            routes[winner.index],
            started.elapsed(),
            winner.speedup
        ));
        self.write_cache(stream.device(), bucket, choice);
        Ok(choice)
    }

    fn read_cache(&self, device: &Device, bucket: Bucket) -> Choice {
        let Some(path) = &self.shared.cache else {
            return Choice::Untuned;
        };
        let choice = CacheFile::new(path, device).read().and_then(|plans| {
            let name = plans.get(&bucket.to_string());
            name.map_or(Ok(Choice::Untuned), |name| {
                Choice::named(name, device, bucket)
            })
        });
        choice.unwrap_or_else(|reason| {
            let warning = format!("ignoring the cache {}: {reason}", path.display());
            self.shared.reporter.warn(warning);
            Choice::Untuned
        })
    }

    fn write_cache(&self, device: &Device, bucket: Bucket, choice: Choice) {
        let Some(path) = &self.shared.cache else {
            return;
        };
        let name = match choice {
            Choice::Plan(plan) => plan.name(),
            Choice::Vendor(vendor) => vendor.backend().name(),
            Choice::Untuned | Choice::Planner => PLANNER,
        };
        if let Err(error) = CacheFile::new(path, device).add(&bucket.to_string(), name) {
            let warning = format!("cannot save to the cache {}: {error}", path.display());
            self.shared.reporter.warn(warning);
        }
    }
}

impl fmt::Debug for Autotuner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Autotuner")
            .field("cache", &self.shared.cache)
            .field("frozen", &self.frozen)
            .field("times_vendors", &self.times_vendors)
            .finish_non_exhaustive()
    }
}

impl Choice {
    /// A name from the cache file may have been edited, so it counts only if it serves the bucket.
    fn named(name: &str, device: &Device, bucket: Bucket) -> Result<Self, String> {
        if name == PLANNER {
            return Ok(Self::Planner);
        }
        let choice = if bucket.is_of_backends() {
            let mut vendors = Vendor::ALL.into_iter();
            vendors
                .find(|vendor| vendor.backend().name() == name)
                .map(Self::Vendor)
        } else {
            let mut plans = bucket.plans(device).into_iter();
            plans.find(|plan| plan.name() == name).map(Self::Plan)
        };
        choice.ok_or_else(|| format!("it gives {name:?} for \"{bucket}\", which has no such plan"))
    }

    fn plan(self) -> Option<Plan> {
        match self {
            Self::Plan(plan) => Some(plan),
            Self::Untuned | Self::Planner | Self::Vendor(_) => None,
        }
    }
}
