//! Turns one translation unit into an object, unless the cache has it.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::cache::{self, Cache, Object};
use super::toolchain::Toolchain;
use super::{Result, output_of, sources};

const COMMON_FLAGS: [&str; 3] = ["-std=c++17", "-O3", "-DNDEBUG"];
const NVCC_FLAGS: [&str; 4] = [
    "--expt-relaxed-constexpr",
    // wgmma and setmaxnreg exist only in the architecture-specific target.
    "-gencode=arch=compute_90a,code=sm_90a",
    "--compress-mode=size",
    "-Xptxas=--warn-on-spills",
];
/// PTX that the driver compiles for Ada or Blackwell. Machine code for each would slow the build,
/// and would fail it for spills in kernels whose registers are tuned for Hopper.
const OTHER_GPUS_FLAG: &str = "-gencode=arch=compute_89,code=compute_89";

pub struct Compiler<'a> {
    toolchain: &'a Toolchain,
    host: cc::Tool,
    host_version: String,
}

impl<'a> Compiler<'a> {
    pub fn new(toolchain: &'a Toolchain) -> Result<Self> {
        // Nothing here follows cargo's profile, so that all profiles share their objects.
        let host = cc::Build::new()
            .cpp(true)
            .opt_level(3)
            .debug(false)
            .pic(true)
            .inherit_rustflags(false)
            .warnings(true)
            .extra_warnings(true)
            .flag("-fvisibility=hidden")
            .flag("-fvisibility-inlines-hidden")
            .try_get_compiler()?;
        let host_version =
            output_of(Command::new(host.path()).arg("--version")).map_err(|error| {
                format!("the `cuda` feature needs a C++ compiler (see CXX): {error}")
            })?;
        Ok(Self {
            toolchain,
            host,
            host_version,
        })
    }

    pub fn compile(&self, unit: &Path, cache: &Cache) -> Result<Object> {
        loop {
            let key = self.key(unit)?;
            let entry = cache.lock_object(&key)?;
            let [path, partial, log] =
                ["unit.o", "partial.o", "log"].map(|name| entry.dir.join(name));
            if !path.exists() {
                let warnings = output_of(self.command(unit).arg("-o").arg(&partial))?;
                // An edit during the compile would file the object under the wrong content.
                if self.key(unit)? != key {
                    continue;
                }
                fs::write(&log, warnings)?;
                fs::rename(&partial, &path)?;
            }
            return Ok(Object {
                unit: unit.to_owned(),
                path,
                warnings: fs::read_to_string(log)?,
            });
        }
    }

    /// Covers all that the object depends on. The toolchain counts by version, not by location.
    fn key(&self, unit: &Path) -> Result<String> {
        let versions = [self.toolchain.version.clone(), self.host_version.clone()];
        Ok(cache::key(
            versions
                .into_iter()
                .chain(self.arguments(unit))
                .chain(sources::contents(unit)?),
        ))
    }

    fn arguments(&self, unit: &Path) -> Vec<String> {
        let mut arguments = Vec::from(COMMON_FLAGS.map(String::from));
        let host_flags = self
            .host
            .args()
            .iter()
            .map(|flag| flag.display().to_string());
        if sources::is_cuda(unit) {
            arguments.extend(NVCC_FLAGS.map(String::from));
            if !sources::needs_hopper(unit) {
                arguments.push(OTHER_GPUS_FLAG.into());
            }
            // nvcc splits the value at commas that are not escaped.
            arguments
                .extend(host_flags.map(|flag| format!("-Xcompiler={}", flag.replace(',', "\\,"))));
        } else {
            arguments.extend(host_flags);
        }
        arguments.extend(sources::INCLUDE_DIRS.map(|dir| format!("-I{dir}")));
        arguments.extend(["-c".to_owned(), unit.display().to_string()]);
        arguments
    }

    fn command(&self, unit: &Path) -> Command {
        let Toolchain {
            nvcc,
            cuda_include,
            cutlass_include,
            ..
        } = self.toolchain;
        let mut command;
        if sources::is_cuda(unit) {
            command = Command::new(nvcc);
            command.arg("-ccbin").arg(self.host.path());
        } else {
            command = Command::new(self.host.path());
            // nvcc adds these by itself. CUDA 13 keeps libcu++ in the subfolder.
            command.arg("-idirafter").arg(cuda_include.join("cccl"));
            // Naming the compiler's own folder again would break its `#include_next`.
            if cuda_include != Path::new("/usr/include") {
                command.arg("-isystem").arg(cuda_include);
            }
        }
        command
            .arg("-isystem")
            .arg(cutlass_include)
            .args(self.arguments(unit));
        command
    }
}
