//! The choice of a back end, and the vendors' libraries behind it.

mod batches;
mod bits;
#[cfg(target_os = "linux")]
mod loading;
mod options;
mod refusals;
mod stack;
mod streams;
mod tuning;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fp8_ops::{Backend, Device, Granularity};
use fp8_tests::matmul::{Data, Spec};

const VENDORS: [Backend; 2] = [Backend::CublasLt, Backend::Cudnn];

/// What every back end takes: scales per tensor, and no bias.
fn plain(sizes: [usize; 3], data: Data) -> Spec {
    Spec {
        granularities: [Granularity::PerTensor; 2],
        bias: None,
        ..Spec::new(sizes, data)
    }
}

/// Runs `body` on each item, and fails at the end if any did.
///
/// cuDNN compiles one kernel at a time for a device, so each thread opens its own `Device`.
fn check_each<T: Send>(device: &Device, items: Vec<T>, body: impl Fn(&Device, T) + Sync) {
    let open = || match device.is_cpu() {
        true => Device::cpu(),
        false => fp8_tests::gpu(),
    };
    let total = items.len();
    // Plain threads: the CPU's ops and the oracle wait on rayon's pool, which would nest the cases.
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let items = std::sync::Mutex::new(items.into_iter());
    let next = || items.lock().expect("no case holds the lock").next();
    let work = || {
        let device = open();
        let outcomes = std::iter::from_fn(next)
            .map(|item| catch_unwind(AssertUnwindSafe(|| body(&device, item))));
        outcomes.filter(Result::is_err).count()
    };
    let failed: usize = std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads.min(total)).map(|_| scope.spawn(work)));
        workers
            .into_iter()
            .map(|one| one.join().expect("the GPU opens"))
            .sum()
    });
    assert!(failed == 0, "{failed} of {total} cases failed");
}

/// Asserts that the thread's latest GEMM ran on the back end that `asked` resolves to.
#[track_caller]
fn assert_ran_on(device: &Device, asked: Backend) {
    let expected = match asked {
        _ if device.is_cpu() => Backend::Reference,
        Backend::Auto => Backend::Cutlass,
        named => named,
    };
    assert_eq!(Backend::last_used(), Some(expected));
}
