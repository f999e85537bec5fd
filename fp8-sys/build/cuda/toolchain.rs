//! Finds nvcc, the CUDA runtime and CUTLASS: the system's if it has them, or else NVIDIA's wheels.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::cache::Cache;
use super::{Result, output_of, setting, wheels};

/// The first release that has `--compress-mode`.
const OLDEST_NVCC: (u32, u32) = (12, 8);

pub struct Toolchain {
    pub nvcc: PathBuf,
    pub cuda_include: PathBuf,
    pub cuda_lib: PathBuf,
    pub cutlass_include: PathBuf,
    /// Differs between any two releases of nvcc or of CUTLASS.
    pub version: String,
}

impl Toolchain {
    pub fn find(cache: &Cache) -> Result<Self> {
        let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
        let nvcc = match system_nvcc()? {
            Some(nvcc) => nvcc,
            None if arch != env::consts::ARCH => {
                return Err(format!(
                    "pip would fetch a CUDA runtime for {}, but the target is {arch}; build on \
                     such a machine, or set CUDA_HOME to a toolkit that has that target",
                    env::consts::ARCH
                )
                .into());
            }
            None => wheels::CUDA.install(cache)?.join("nvidia/cu13/bin/nvcc"),
        };
        let cutlass = match setting("CUTLASS_DIR") {
            Some(dir) => PathBuf::from(dir),
            None => wheels::CUTLASS
                .install(cache)?
                .join("cutlass_library/source"),
        };
        let cutlass_include = dir_with("cutlass/version.h", &cutlass, &["include"], "CUTLASS_DIR")?;
        let cutlass_version = fs::read_to_string(cutlass_include.join("cutlass/version.h"))?;

        // NVIDIA's installers and wheels, conda and Debian each lay the toolkit out differently.
        // The folders that name no target are the host's, so they come last.
        let target = format!(
            "targets/{}-linux",
            if arch == "aarch64" { "sbsa" } else { &arch }
        );
        let includes = [&format!("{target}/include"), "include"];
        let libs = [
            &format!("{target}/lib"),
            &format!("lib/{arch}-linux-gnu"),
            "lib64",
            "lib",
        ];
        let real_nvcc = nvcc.canonicalize()?;
        let toolkit = real_nvcc.ancestors().nth(2).unwrap_or(Path::new("/"));
        Ok(Self {
            cuda_include: dir_with("cuda_runtime.h", toolkit, &includes, "CUDA_HOME")?,
            cuda_lib: dir_with("libcudart_static.a", toolkit, &libs, "CUDA_HOME")?,
            cutlass_include,
            version: nvcc_version(&real_nvcc)? + &cutlass_version,
            nvcc: real_nvcc,
        })
    }
}

/// An nvcc named by `NVCC` must work. One that a search finds is skipped if it is too old.
fn system_nvcc() -> Result<Option<PathBuf>> {
    let on_path = |name: &Path| -> Vec<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path)
            .map(|dir| dir.join(name))
            .filter(|file| file.is_file())
            .collect()
    };
    if let Some(named) = setting("NVCC").map(PathBuf::from) {
        nvcc_version(&named).map_err(|error| format!("NVCC: {error}"))?;
        return Ok(Some(on_path(&named).into_iter().next().unwrap_or(named)));
    }
    let homes = ["CUDA_HOME", "CUDA_PATH"]
        .map(setting)
        .into_iter()
        .flatten();
    let candidates = homes
        .map(|home| Path::new(&home).join("bin/nvcc"))
        .chain(on_path(Path::new("nvcc")))
        .chain([PathBuf::from("/usr/local/cuda/bin/nvcc")]);
    for nvcc in candidates.filter(|nvcc| nvcc.is_file()) {
        match nvcc_version(&nvcc) {
            Ok(_) => return Ok(Some(nvcc)),
            Err(error) => println!("cargo::warning=skipping an nvcc: {error}"),
        }
    }
    Ok(None)
}

/// What `nvcc --version` prints, if that is a release that can build the kernels.
fn nvcc_version(nvcc: &Path) -> Result<String> {
    let text = output_of(Command::new(nvcc).arg("--version"))?;
    let name = nvcc.display();
    let (major, minor) = release(&text).ok_or(format!("{name} does not state its release"))?;
    if (major, minor) < OLDEST_NVCC {
        let (oldest_major, oldest_minor) = OLDEST_NVCC;
        let rule = format!("the kernels need {oldest_major}.{oldest_minor} or later");
        return Err(format!("{name} is release {major}.{minor}, but {rule}").into());
    }
    Ok(text)
}

/// Reads "Cuda compilation tools, release 13.0, V13.0.88".
fn release(version: &str) -> Option<(u32, u32)> {
    let (major, minor) = version
        .split_once("release ")?
        .1
        .split_once(',')?
        .0
        .split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

fn dir_with(file: &str, root: &Path, subdirs: &[&str], variable: &str) -> Result<PathBuf> {
    let found = subdirs
        .iter()
        .map(|subdir| root.join(subdir))
        .find(|dir| dir.join(file).is_file());
    let (root, subdirs) = (root.display(), subdirs.join(", "));
    Ok(found.ok_or(format!(
        "{root} has no {file} in {subdirs}; set {variable} to a folder that has"
    ))?)
}
