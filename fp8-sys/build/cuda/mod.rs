//! Compiles `csrc` into `libfp8.a`, and links it with the static CUDA runtime.
//!
//! Cargo runs the script in the package's folder, and every project path here is relative to it.
//! That keeps the location of the checkout out of the cache's keys.

mod architectures;
mod cache;
mod compiler;
mod manifest;
mod sources;
mod toolchain;
mod wheels;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, thread};

use architectures::Architectures;
use cache::{Cache, Object};
use compiler::Compiler;
use toolchain::Toolchain;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub fn build() -> Result<()> {
    println!("cargo::rerun-if-changed={}", sources::SOURCE_DIR);
    // docs.rs has no network, and documentation links nothing.
    if setting("DOCS_RS").is_some() {
        return Ok(());
    }
    check_system(&env::var("CARGO_CFG_TARGET_OS")?)?;
    let architectures = Architectures::from_environment()?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let cache = Cache::open(&out_dir)?;
    let toolchain = Toolchain::find(&cache)?;
    // An upgrade of the toolkit, or an emptied cache, must not leave cargo with stale paths.
    println!("cargo::rerun-if-changed={}", toolchain.nvcc.display());
    let compiler = Compiler::new(&toolchain, &architectures)?;

    let mut units = sources::translation_units()?;
    units.retain(|unit| !architectures.of(unit).is_empty());
    let objects = in_parallel(&units, |unit| compiler.compile(unit, &cache))?;
    report_warnings(&objects)?;
    let manifest = manifest::write(&architectures, &objects, &out_dir)?;
    archive(&objects, &manifest, &out_dir)?;
    link_runtime(&toolchain);
    cache.prune();
    Ok(())
}

fn check_system(system: &str) -> Result<()> {
    let remedy = match system {
        "linux" => return Ok(()),
        "windows" => "; for an NVIDIA GPU, build under WSL 2",
        "macos" => "; there is no back end for Apple's GPUs",
        _ => "",
    };
    Err(format!(
        "the `cuda` feature needs Linux, but the target is {system}. Without that feature, the \
         Rust ops and the `fp8` command run on the CPU{remedy}"
    )
    .into())
}

/// Reads an environment variable that the build depends on. An empty one counts as unset.
fn setting(name: &str) -> Option<OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Runs a command, and returns all that it printed.
fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if !output.status.success() {
        return Err(format!("{program} failed ({}):\n{text}", output.status).into());
    }
    Ok(text)
}

/// Compiles on as many threads as cargo has jobs. Starts no new unit once one has failed.
fn in_parallel(
    units: &[PathBuf],
    compile: impl Fn(&Path) -> Result<Object> + Sync,
) -> Result<Vec<Object>> {
    let jobs: usize = env::var("NUM_JOBS")?.parse()?;
    let next = AtomicUsize::new(0);
    let work = || -> Result<Vec<Object>> {
        std::iter::from_fn(|| units.get(next.fetch_add(1, Ordering::Relaxed)))
            .map(|unit| compile(unit).inspect_err(|_| next.store(units.len(), Ordering::Relaxed)))
            .collect()
    };
    let mut objects = Vec::new();
    thread::scope(|scope| -> Result<()> {
        let workers: Vec<_> = (0..jobs.min(units.len()))
            .map(|_| scope.spawn(work))
            .collect();
        for worker in workers {
            objects.extend(worker.join().expect("compiling does not panic")?);
        }
        Ok(())
    })?;
    objects.sort_by(|a, b| a.unit.cmp(&b.unit));
    Ok(objects)
}

/// A clean compile prints nothing, so every line counts. That includes ptxas's notices that it has
/// serialized wgmma instructions, which no `-Werror` flag covers.
fn report_warnings(objects: &[Object]) -> Result<()> {
    let deny = setting("FP8_DENY_WARNINGS").is_some_and(|value| value != "0");
    let mut clean = true;
    for object in objects
        .iter()
        .filter(|object| !object.warnings.trim().is_empty())
    {
        clean = false;
        println!("cargo::warning=in {}:", object.unit.display());
        object
            .warnings
            .lines()
            .for_each(|line| println!("cargo::warning={line}"));
    }
    if deny && !clean {
        return Err("the compiler warned, and FP8_DENY_WARNINGS is set".into());
    }
    Ok(())
}

fn archive(objects: &[Object], manifest: &Path, out_dir: &Path) -> Result<()> {
    let mut library = cc::Build::new();
    library
        .file(manifest)
        .include(sources::SOURCE_DIR)
        .flag("-fvisibility=hidden");
    for object in objects {
        // An archive knows its members by their base names, so those must differ.
        let member = out_dir.join(format!("{}.o", object.unit.display()).replace('/', "-"));
        fs::copy(&object.path, &member)?;
        library.object(member);
    }
    library.cpp(true).try_compile("fp8")?;
    publish("lib", out_dir);
    Ok(())
}

/// The runtime opens the driver on first use, so a program starts on a machine that has none.
fn link_runtime(toolchain: &Toolchain) {
    println!(
        "cargo::rustc-link-search=native={}",
        toolchain.cuda_lib.display()
    );
    println!("cargo::rustc-link-lib=static=cudart_static");
    for system_library in ["dl", "rt", "pthread"] {
        println!("cargo::rustc-link-lib={system_library}");
    }
    publish("nvcc", &toolchain.nvcc);
    publish("cuda_include", &toolchain.cuda_include);
    publish("cuda_lib", &toolchain.cuda_lib);
}

/// Tells dependent build scripts of a path, and also xtask, which builds the C example from
/// cargo's JSON messages. Those carry `rustc-env` but not `metadata`.
fn publish(name: &str, path: &Path) {
    println!("cargo::metadata={name}={}", path.display());
    println!(
        "cargo::rustc-env=FP8_{}={}",
        name.to_uppercase(),
        path.display()
    );
}
