//! Machines that cannot run the kernels, played by a stub of the driver.
//!
//! A process loads one driver, so each test runs itself again in a child that finds the stub first.

use std::path::Path;
use std::process::{self, Command};
use std::{env, fs};

use fp8_ops::{Device, ErrorKind};
use fp8_tests::assert_error;

use super::Job;

const IN_CHILD: &str = "FP8_TEST_STUB_DRIVER";
const RECENT_VERSION: u32 = 99_000;
const CUDA_ERROR_NO_DEVICE: u32 = 100;

struct Stub {
    version: u32,
    init_status: u32,
    major: u32,
}

const HOPPER: Stub = Stub {
    version: RECENT_VERSION,
    init_status: 0,
    major: 9,
};

impl Stub {
    fn build(&self, library: &Path) {
        let source = library.with_file_name("stub.c");
        fs::write(&source, include_str!("driver_stub.c")).expect("the folder is writable");
        let status = Command::new(env::var_os("CC").unwrap_or("cc".into()))
            .arg(format!("-DVERSION={}", self.version))
            .arg(format!("-DINIT_STATUS={}", self.init_status))
            .arg(format!("-DMAJOR={}", self.major))
            .args(["-shared", "-fPIC", "-o"])
            .args([library, &source])
            .status();
        assert!(status.expect("there is a C compiler").success());
    }
}

/// With no `stub`, the driver is an empty file, which hides a real one and cannot be loaded.
fn assert_refused(test: &str, stub: Option<Stub>, ordinal: usize, kind: ErrorKind, words: &[&str]) {
    if env::var_os(IN_CHILD).is_some() {
        for _ in 0..2 {
            assert_error(Device::cuda(ordinal), kind, words);
        }
        let mut job = Job::new(&Device::cpu()).expect("the CPU needs no driver");
        job.queue(&Device::cpu().default_stream())
            .expect("the CPU needs no driver");
        return job.assert_done();
    }

    let folder = env::temp_dir().join(format!("fp8-{test}-{}", process::id()));
    let library = folder.join("libcuda.so.1");
    fs::create_dir_all(&folder)
        .and_then(|()| fs::write(&library, ""))
        .expect("it is writable");
    stub.inspect(|stub| stub.build(&library));
    let child = Command::new(env::current_exe().expect("the tests have a path"))
        .args(["--exact", &format!("runtime::driver::{test}")])
        .env(IN_CHILD, "1")
        .env("LD_LIBRARY_PATH", &folder)
        .output()
        .expect("the tests can run themselves");
    fs::remove_dir_all(&folder).expect("the folder is ours");
    let log = String::from_utf8_lossy(&child.stdout) + String::from_utf8_lossy(&child.stderr);
    assert!(
        child.status.success() && log.contains("1 passed"),
        "{}\n{log}",
        child.status
    );
}

#[test]
fn no_driver() {
    assert_refused(
        "no_driver",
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
    assert_refused(
        "an_old_driver",
        Some(stub),
        0,
        ErrorKind::NoDevice,
        &["too old", "11.4"],
    );
}

#[test]
fn no_card() {
    let stub = Stub {
        init_status: CUDA_ERROR_NO_DEVICE,
        ..HOPPER
    };
    assert_refused("no_card", Some(stub), 0, ErrorKind::NoDevice, &["no GPU"]);
}

#[test]
fn no_such_ordinal() {
    assert_refused(
        "no_such_ordinal",
        Some(HOPPER),
        5,
        ErrorKind::NoDevice,
        &["5"],
    );
    assert_error(Device::cuda(usize::MAX), ErrorKind::NoDevice, &["ordinal"]);
}

#[test]
fn older_than_ada() {
    let stub = Stub { major: 8, ..HOPPER };
    assert_refused(
        "older_than_ada",
        Some(stub),
        0,
        ErrorKind::Unsupported,
        &["8.9 or later", "Stub GPU", "8.0"],
    );
}
