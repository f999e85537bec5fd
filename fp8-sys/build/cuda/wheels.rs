//! Fetches NVIDIA's wheels with pip, pinned by name and hash, into the user's cache.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use super::cache::{self, Cache};
use super::{Result, output_of};

pub struct Wheels {
    name: &'static str,
    /// What a user can do so that nothing needs fetching.
    alternative: &'static str,
    requirements: &'static str,
}

pub const CUDA: Wheels = Wheels {
    name: "nvcc 13.0",
    alternative: "set CUDA_HOME to a CUDA toolkit, 12.8 or later",
    requirements: include_str!("requirements-cuda.txt"),
};

pub const CUTLASS: Wheels = Wheels {
    name: "CUTLASS 4.2",
    alternative: "set CUTLASS_DIR to a checkout of CUTLASS 4.2",
    requirements: include_str!("requirements-cutlass.txt"),
};

impl Wheels {
    /// The folder that holds the unpacked wheels.
    pub fn install(&self, cache: &Cache) -> Result<PathBuf> {
        let Self {
            name,
            alternative,
            requirements,
        } = self;
        let entry = cache.lock_toolchain(&cache::key([requirements, env::consts::ARCH]))?;
        let [installed, partial, list] =
            ["installed", "partial", "requirements.txt"].map(|file| entry.dir.join(file));
        if installed.exists() {
            return Ok(installed);
        }
        if is_offline() {
            return Err(format!("cannot fetch {name} while offline; {alternative}").into());
        }
        announce(&format!(
            "fetching {name} with pip, once, into {}",
            entry.dir.display()
        ));
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        fs::write(&list, requirements)?;
        let mut pip = Command::new("python3");
        pip.args([
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-input",
            "--no-deps",
            "--no-compile",
        ]);
        pip.args([
            "--no-user",
            "--only-binary=:all:",
            "--require-hashes",
            "--requirement",
        ]);
        pip.arg(list).arg("--target").arg(&partial);
        output_of(&mut pip).map_err(|error| {
            format!("cannot fetch {name}; install Python 3 with pip, or {alternative}\n{error}")
        })?;
        fs::rename(partial, &installed)?;
        Ok(installed)
    }
}

/// Cargo does not pass its own flags to build scripts, so read them off the parent process.
fn is_offline() -> bool {
    #[cfg(unix)]
    if let Ok(cargo) = fs::read(format!(
        "/proc/{}/cmdline",
        std::os::unix::process::parent_id()
    )) {
        let mut flags = cargo.split(|&byte| byte == 0);
        if flags.any(|flag| flag == b"--offline" || flag == b"--frozen") {
            return true;
        }
    }
    env::var("CARGO_NET_OFFLINE").is_ok_and(|value| value == "true")
}

/// Cargo holds a script's warnings until it ends, hides them for a dependency and replays them on
/// every later build. So write to the terminal if there is one.
fn announce(message: &str) {
    let terminal = fs::OpenOptions::new().write(true).open("/dev/tty");
    if terminal
        .and_then(|mut terminal| writeln!(terminal, "\nfp8-sys: {message}"))
        .is_err()
    {
        println!("cargo::warning={message}");
    }
}
