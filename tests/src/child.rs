//! Tests of what a process loads only once, such as the driver. Each reruns itself in a child
//! process.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

const IN_CHILD: &str = "FP8_TEST_IN_CHILD";

/// Whether [`run_in_child`] started this process.
pub fn in_child() -> bool {
    env::var_os(IN_CHILD).is_some()
}

/// Runs the current test alone in a new process with these variables, and asserts that it passes.
#[track_caller]
pub fn run_in_child(variables: &[(&str, &dyn AsRef<OsStr>)]) {
    let test = thread::current().name().map(String::from);
    let child = Command::new(env::current_exe().expect("the tests have a path"))
        .args(["--include-ignored", "--exact"])
        .arg(test.expect("a test's thread has its name"))
        .env(IN_CHILD, "1")
        .envs(variables.iter().copied())
        .output()
        .expect("the tests can run themselves");
    let log = String::from_utf8_lossy(&child.stdout) + String::from_utf8_lossy(&child.stderr);
    assert!(
        child.status.success() && log.contains("1 passed"),
        "{}\n{log}",
        child.status
    );
}

/// Compiles C `source`, with these macros, to a shared library whose soname is its file's name.
pub fn build_stub(library: &Path, source: &str, macros: &[(&str, u32)]) {
    let (folder, name) = (library.parent().zip(library.file_name())).expect("it names a file");
    let path = folder.join("stub.c");
    fs::create_dir_all(folder)
        .and_then(|()| fs::write(&path, source))
        .expect("the folder is writable");
    let status = Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .args((macros.iter()).map(|(name, value)| format!("-D{name}={value}")))
        .arg(format!("-Wl,-soname,{}", name.display()))
        .args(["-shared", "-fPIC", "-o"])
        .args([library, &path])
        .status();
    assert!(status.expect("there is a C compiler").success());
}
