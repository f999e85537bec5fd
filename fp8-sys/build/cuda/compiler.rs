//! Turns one translation unit into an object, unless the cache has it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::architectures::{Architectures, ptx_flag};
use super::cache::{self, Cache, Object, Ptx};
use super::toolchain::Toolchain;
use super::{Result, output_of, sources};

const COMMON_FLAGS: [&str; 3] = ["-std=c++17", "-O3", "-DNDEBUG"];
const COMPRESS_FLAG: &str = "--compress-mode=size";
/// The one unit that names the families of GEMM kernels.
const PLANNER: &str = "csrc/gemm/plan.cpp";

pub struct Compiler<'a> {
    toolchain: &'a Toolchain,
    architectures: &'a Architectures,
    host: cc::Tool,
    host_version: String,
}

impl<'a> Compiler<'a> {
    pub fn new(toolchain: &'a Toolchain, architectures: &'a Architectures) -> Result<Self> {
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
            architectures,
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
                let warnings = self.run(unit, &partial, &entry.dir)?;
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
                ptx: (self.ptx_architectures(unit).into_iter())
                    .map(|architecture| {
                        let [image, kernels] = ptx_files(&entry.dir, architecture);
                        let kernels = fs::read_to_string(kernels)?;
                        Ok(Ptx {
                            architecture,
                            image,
                            kernels,
                        })
                    })
                    .collect::<Result<_>>()?,
            });
        }
    }

    /// Compiles `object`, puts the unit's PTX in `dir`, and returns the warnings.
    fn run(&self, unit: &Path, object: &Path, dir: &Path) -> Result<String> {
        let mut command = self.command(unit);
        command.args(self.arguments(unit)).arg("-o").arg(object);
        let architectures = self.ptx_architectures(unit);
        if architectures.is_empty() {
            return output_of(&mut command);
        }
        let kept = dir.join("kept");
        fs::create_dir_all(&kept)?;
        let warnings = output_of(command.arg("--keep-dir").arg(&kept))?;
        for architecture in architectures {
            // nvcc names the architecture only if there are several.
            let stem = kept.join(unit.file_stem().ok_or("a unit has no name")?);
            let ptx = Some(stem.with_extension(format!("compute_{architecture}.ptx")))
                .filter(|ptx| ptx.exists())
                .unwrap_or_else(|| stem.with_extension("ptx"));
            let [image, kernels] = ptx_files(dir, architecture);
            let flags = ["--fatbin", COMPRESS_FLAG, &ptx_flag(architecture), "-o"];
            output_of(self.command(unit).args(flags).arg(image).arg(&ptx))?;
            let text = fs::read_to_string(ptx)?;
            let entries = text.split(".entry ").skip(1);
            let names: Vec<_> = entries.filter_map(|rest| rest.split('(').next()).collect();
            fs::write(kernels, names.join("\n"))?;
        }
        fs::remove_dir_all(kept)?;
        Ok(warnings)
    }

    fn ptx_architectures(&self, unit: &Path) -> Vec<u32> {
        let ptx = self.architectures.of(unit).ptx.into_iter();
        ptx.filter(|_| sources::is_cuda(unit)).collect()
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
            let architectures = self.architectures.of(unit);
            arguments.push("--expt-relaxed-constexpr".into());
            arguments.extend(architectures.nvcc_flags());
            arguments.extend([COMPRESS_FLAG, "-Xptxas=--warn-on-spills"].map(String::from));
            if !architectures.ptx.is_empty() {
                arguments.push("--keep".into());
            }
            // nvcc splits the value at commas that are not escaped.
            arguments
                .extend(host_flags.map(|flag| format!("-Xcompiler={}", flag.replace(',', "\\,"))));
        } else {
            arguments.extend(host_flags);
        }
        if unit == Path::new(PLANNER) {
            arguments.extend(self.architectures.family_flags());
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
        command.arg("-isystem").arg(cutlass_include);
        command
    }
}

/// Where a cache entry keeps the image of some PTX, and the names of its kernels.
fn ptx_files(dir: &Path, architecture: u32) -> [PathBuf; 2] {
    ["fatbin", "kernels"].map(|kind| dir.join(format!("compute_{architecture}.{kind}")))
}
