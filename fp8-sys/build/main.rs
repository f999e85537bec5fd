//! Tells dependents where the header is and, with `cuda`, builds the kernels.

#[cfg(feature = "cuda")]
mod cuda;

fn main() {
    println!("cargo::rerun-if-changed=include");
    let package = std::env::var("CARGO_MANIFEST_DIR").expect("cargo runs build scripts");
    println!("cargo::metadata=include={package}/include");

    #[cfg(feature = "cuda")]
    if let Err(error) = cuda::build() {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
