//! Machines that cannot run the kernels, simulated by a stub of the driver.
//!
//! A process loads one driver, so each test runs itself again in a child that finds the stub first.

use std::fs;
use std::path::Path;

use fp8_ops::{Device, ErrorKind};
use fp8_tests::assert_error;
use fp8_tests::child::{build_stub, in_child, run_in_child};

use super::Job;

const RECENT_VERSION: u32 = 99_000;
const CUDA_ERROR_NO_DEVICE: u32 = 100;

struct Stub {
    version: u32,
    init_status: u32,
    major: u32,
    emulates: &'static str,
}

const HOPPER: Stub = Stub {
    version: RECENT_VERSION,
    init_status: 0,
    major: 9,
    emulates: "",
};

impl Stub {
    fn build(&self, library: &Path) {
        let macros = [
            ("VERSION", self.version),
            ("INIT_STATUS", self.init_status),
            ("MAJOR", self.major),
        ];
        build_stub(library, include_str!("driver_stub.c"), &macros);
    }
}

/// With no `stub`, the driver is an empty file, which hides a real one and cannot be loaded.
fn assert_refused(stub: Option<Stub>, ordinal: usize, kind: ErrorKind, words: &[&str]) {
    if in_child() {
        for _ in 0..2 {
            assert_error(Device::cuda(ordinal), kind, words);
        }
        let mut job = Job::new(&Device::cpu()).expect("the CPU needs no driver");
        job.queue(&Device::cpu().default_stream())
            .expect("the CPU needs no driver");
        return job.assert_done();
    }

    let folder = tempfile::tempdir().expect("there is a temporary folder");
    let library = folder.path().join("libcuda.so.1");
    fs::write(&library, "").expect("it is writable");
    let emulates = stub.as_ref().map_or("", |stub| stub.emulates);
    stub.inspect(|stub| stub.build(&library));
    run_in_child(&[
        ("LD_LIBRARY_PATH", &folder.path()),
        ("FP8_EMULATE_ARCH", &emulates),
    ]);
}

#[test]
fn no_driver() {
    assert_refused(
        None,
        0,
        ErrorKind::NoDevice,
        &["Device::cuda: ", "no NVIDIA driver"],
    );
}

#[test]
fn an_old_driver() {
    let stub = Stub {
        version: 11_040,
        ..HOPPER
    };
    assert_refused(Some(stub), 0, ErrorKind::NoDevice, &["too old", "11.4"]);
}

#[test]
fn no_card() {
    let stub = Stub {
        init_status: CUDA_ERROR_NO_DEVICE,
        ..HOPPER
    };
    assert_refused(Some(stub), 0, ErrorKind::NoDevice, &["no GPU"]);
}

#[test]
fn no_such_ordinal() {
    assert_refused(Some(HOPPER), 5, ErrorKind::NoDevice, &["5"]);
    assert_error(Device::cuda(usize::MAX), ErrorKind::NoDevice, &["ordinal"]);
}

#[test]
fn a_driver_that_cannot_decompress_the_kernels() {
    let stub = Stub {
        version: 12_020,
        ..HOPPER
    };
    let words = ["too old", "12.2", "update the driver"];
    assert_refused(Some(stub), 0, ErrorKind::NoDevice, &words);
}

#[test]
fn older_than_ampere() {
    let stub = Stub { major: 7, ..HOPPER };
    let words = ["Stub GPU", "7.0", "Ampere (8.0) or later", "newer GPU"];
    assert_refused(Some(stub), 0, ErrorKind::Unsupported, &words);
}

#[test]
fn an_unknown_architecture_to_emulate() {
    let stub = Stub {
        emulates: "ada",
        ..HOPPER
    };
    let words = ["FP8_EMULATE_ARCH", "80 or 89", "`ada`"];
    assert_refused(Some(stub), 0, ErrorKind::InvalidArgument, &words);
}

#[test]
fn a_newer_architecture_to_emulate() {
    let stub = Stub {
        major: 8,
        emulates: "89",
        ..HOPPER
    };
    let words = ["FP8_EMULATE_ARCH is 89", "Stub GPU", "8.0"];
    assert_refused(Some(stub), 0, ErrorKind::Unsupported, &words);
}
