//! The released Rust API still compiles, and what releases stored still opens.

mod api;
mod stored;

#[cfg(feature = "cuda")]
#[test]
fn the_c_library_has_the_version_of_the_crates() {
    // SAFETY: the version is a terminated constant of the library.
    let version = unsafe { std::ffi::CStr::from_ptr(fp8_sys::fp8_version()) };
    assert_eq!(version.to_str(), Ok(env!("CARGO_PKG_VERSION")));
}
