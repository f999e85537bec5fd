//! One test body, run on each device.

use fp8_core::{Device, ErrorKind, Result};

/// Makes the tests `name::cpu` and `name::gpu` from each `fn name(device: &Device)`.
///
/// A body returns `()` or a `Result`. One that is too big for compute-sanitizer has `large` in its
/// name.
#[macro_export]
macro_rules! on_each_device {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn cpu() -> impl std::process::Termination {
                super::$name(&fp8_core::Device::cpu())
            }

            $crate::gpu_test!($name);
        }
    )+};
}

/// Makes only the test `name::gpu` from each `fn name(device: &Device)`.
#[macro_export]
macro_rules! on_gpu {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            $crate::gpu_test!($name);
        }
    )+};
}

/// Without `cuda` the function is not a test, but its body is still compiled.
#[doc(hidden)]
#[macro_export]
macro_rules! gpu_test {
    ($name:ident) => {
        #[cfg_attr(feature = "cuda", test, ignore = "needs a Hopper GPU")]
        #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
        fn gpu() -> impl std::process::Termination {
            super::$name(&$crate::gpu())
        }
    };
}

/// Opens the first GPU anew, so that tests in parallel threads share no stream.
pub fn gpu() -> Device {
    Device::cuda(0).unwrap_or_else(|error| panic!("this test needs a Hopper GPU: {error}"))
}

/// Asserts that `result` is an error of `kind`, whose message has each of `words`.
#[track_caller]
pub fn assert_error<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = result else {
        panic!("expected {kind:?} naming {words:?}, but the call succeeded");
    };
    let message = error.to_string();
    assert!(
        error.kind() == kind && words.iter().all(|word| message.contains(word)),
        "expected {kind:?} naming {words:?}, but got {:?}: {message}",
        error.kind()
    );
}
