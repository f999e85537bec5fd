//! Finding the vendors' libraries, with stubs in their place.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use fp8_ops::{Autotuner, Backend, DType, Device, ErrorKind, scaled_mm};
use fp8_tests::child::{build_stub, in_child, run_in_child};
use fp8_tests::matmul::Data;
use fp8_tests::{assert_error, on_gpu};
use tempfile::tempdir;

use super::{assert_ran_on, plain};

on_gpu!(everything_else_runs_without_the_libraries);

const CUBLASLT: &str = "libcublasLt.so.13";
const CUBLASLT_PATH: &str = "FP8_CUBLASLT_PATH";
const CUDNN_PATH: &str = "FP8_CUDNN_PATH";
/// Tells a child process what to expect of the files that its parent made.
const EXPECTED: &str = "FP8_TEST_EXPECTED";

fn stub(library: PathBuf, [major, minor]: [u32; 2], complete: bool) -> PathBuf {
    let macros = [
        ("MAJOR", major),
        ("MINOR", minor),
        ("COMPLETE", complete.into()),
    ];
    build_stub(&library, include_str!("vendor_stub.c"), &macros);
    library
}

#[test]
fn names_parse_and_print() {
    for name in ["auto", "cutlass", "cublaslt", "cudnn", "reference"] {
        assert_eq!(name.parse::<Backend>().unwrap().to_string(), name);
    }
    let invalid = ErrorKind::InvalidArgument;
    assert_error(
        "cublas".parse::<Backend>(),
        invalid,
        &["\"cublas\"", "cublaslt"],
    );
    assert_error(
        Backend::Auto.library(),
        invalid,
        &["Backend::library: ", "`auto`"],
    );
}

#[test]
fn an_unusable_library_is_an_error_that_says_why() {
    if in_child() {
        let reason = env::var(EXPECTED).unwrap();
        for (backend, name, variable) in [
            (Backend::CublasLt, "cuBLASLt 12.1 or later", CUBLASLT_PATH),
            (Backend::Cudnn, "cuDNN 9.0 or later", CUDNN_PATH),
        ] {
            let words = [
                name,
                variable,
                &env::var(variable).unwrap(),
                &reason,
                "pip install",
            ];
            assert_error(backend.library(), ErrorKind::Unsupported, &words);
        }
        return;
    }
    let folder = tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::write(path("empty.so"), "").unwrap();
    for (library, reason) in [
        (path("missing.so"), "No such file"),
        (path("empty.so"), "too short"),
        (stub(path("old.so"), [8, 9], true), "8.9.7, is too old"),
        (stub(path("partial.so"), [13, 0], false), "has no function"),
    ] {
        run_in_child(&[
            (CUBLASLT_PATH, &library),
            (CUDNN_PATH, &library),
            (EXPECTED, &reason),
        ]);
    }
}

#[test]
fn the_first_usable_library_in_the_search_order_is_taken() {
    if in_child() {
        let minor = Backend::CublasLt.library().unwrap().version()[1];
        return assert_eq!(Ok(minor.to_string()), env::var(EXPECTED));
    }
    let folder = tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let install = |place: &str, version| stub(path(place).join(CUBLASLT), version, true);
    install("given", [13, 1]);
    let preloaded = install("process", [13, 2]);
    install("loader", [13, 3]);
    install("toolkit/lib64", [13, 4]);
    install("venv/lib/python3.12/site-packages/nvidia/cu13/lib", [13, 5]);
    // These hide any that the machine has on the loader's path.
    install("old", [11, 8]);
    fs::write(path("old/libcublasLt.so.12"), "").unwrap();

    // Each round removes the location that the round before it loaded from.
    let places = [
        (CUBLASLT_PATH, path("given"), PathBuf::new()),
        ("LD_PRELOAD", preloaded, PathBuf::new()),
        ("LD_LIBRARY_PATH", path("loader"), path("old")),
        ("CUDA_HOME", path("toolkit"), PathBuf::new()),
        ("VIRTUAL_ENV", path("venv"), PathBuf::new()),
    ];
    for round in 0..places.len() {
        let minor = (round + 1).to_string();
        let mut variables: Vec<(_, &dyn AsRef<OsStr>)> =
            vec![(EXPECTED, &minor), ("CUDA_PATH", &""), ("PYTHONPATH", &"")];
        for (index, (name, present, absent)) in places.iter().enumerate() {
            variables.push((name, if index < round { absent } else { present }));
        }
        run_in_child(&variables);
    }
}

#[test]
fn a_path_can_be_given_until_a_library_is_in_use() {
    if !in_child() {
        let folder = tempdir().unwrap();
        stub(folder.path().join("first").join(CUBLASLT), [13, 1], true);
        let missing = folder.path().join("missing");
        return run_in_child(&[(CUBLASLT_PATH, &missing), (EXPECTED, &folder.path())]);
    }
    let folder = PathBuf::from(env::var_os(EXPECTED).unwrap());
    // SAFETY: the stub has no initializer, and only its version is asked for.
    let load = |path: &Path| unsafe { Backend::CublasLt.load_from(folder.join(path)) };
    assert_error(
        Backend::CublasLt.library(),
        ErrorKind::Unsupported,
        &["missing"],
    );
    for path in ["first".into(), Path::new("first").join(CUBLASLT)] {
        assert_eq!(load(&path).unwrap().version(), [13, 1, 7]);
    }
    let in_use = Backend::CublasLt.library().unwrap().to_string();
    assert_eq!(
        in_use,
        format!("cuBLASLt 13.1.7 from {}/first/{CUBLASLT}", folder.display())
    );
    assert_error(
        load(Path::new("second")),
        ErrorKind::InvalidArgument,
        &["second", &in_use],
    );
}

fn everything_else_runs_without_the_libraries(device: &Device) {
    if !in_child() {
        let folder = tempdir().unwrap();
        return run_in_child(&[
            (CUBLASLT_PATH, &folder.path()),
            (CUDNN_PATH, &folder.path()),
        ]);
    }
    let case = plain([16, 32, 64], Data::Integers).on(device);
    let options = case.options(DType::BF16);
    for (backend, name) in [(Backend::CublasLt, "cuBLASLt"), (Backend::Cudnn, "cuDNN")] {
        let outcome = scaled_mm(&case.a, &case.b, &options.backend(backend));
        assert_error(
            outcome,
            ErrorKind::Unsupported,
            &["scaled_mm: cannot load", name, "`cutlass`"],
        );
    }
    case.check(&options.autotuner(&Autotuner::new().racing_vendors()));
    assert_ran_on(device, Backend::Cutlass);
}
