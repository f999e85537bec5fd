//! Writes the C package: the header, both libraries, and the files that build systems find them by.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pico_args::Arguments;
use xshell::{Shell, cmd};

use crate::cargo::{Build, Workspace};

const HEADER: &str = "fp8-sys/include/fp8.h";
/// Each file in `xtask/dist` that gets its `@NAME@`s filled in, and its folder in the prefix.
const TEMPLATES: [(&str, &str); 3] = [
    ("fp8.pc", "lib/pkgconfig"),
    ("fp8-config.cmake", "lib/cmake/fp8"),
    ("fp8-config-version.cmake", "lib/cmake/fp8"),
];
/// All that the libraries need from the system.
pub const SYSTEM_LIBRARIES: [&str; 5] = ["-lstdc++", "-lm", "-ldl", "-lrt", "-lpthread"];

pub fn run(sh: &Shell, mut args: Arguments) -> Result<()> {
    let prefix: Option<PathBuf> = args.opt_value_from_str("--prefix")?;
    crate::finish(args)?;
    ensure!(crate::CUDA_BUILDS, "the C package needs Linux");
    let prefix = match prefix {
        Some(prefix) => std::path::absolute(prefix).context("--prefix needs a folder")?,
        None => Workspace::read(sh)?.target_dir.join("dist"),
    };
    // A folder that cannot be written should fail before the build, which can take minutes.
    sh.create_dir(&prefix)?;
    install(sh, &Build::kernels(sh)?, &prefix)?;
    println!("{}: see docs/c.md", prefix.display());
    Ok(())
}

/// Adds the package to `prefix`, and leaves other files there alone.
pub fn install(sh: &Shell, build: &Build, prefix: &Path) -> Result<()> {
    let soname = format!("libfp8.so.{}", abi_version(sh)?);
    let staging = sh.create_temp_dir()?;
    let object = staging.path().join("fp8.o");
    seal(sh, build, &object)?;
    let (shared, archive) = (
        staging.path().join(&soname),
        staging.path().join("libfp8.a"),
    );
    link_shared(sh, &object, &soname, &shared)?;
    cmd!(sh, "ar crsD {archive} {object}").quiet().run()?;

    // `install` makes a new file, so a program that has the old library mapped carries on.
    let put = |mode: &str, file: &Path, folder: &str| {
        let folder = prefix.join(folder);
        cmd!(sh, "install -D -m {mode} -t {folder} {file}")
            .quiet()
            .run()
    };
    put("755", &shared, "lib")?;
    cmd!(sh, "ln -sfn {soname} {prefix}/lib/libfp8.so")
        .quiet()
        .run()?;
    put("644", &archive, "lib")?;
    put("644", Path::new(HEADER), "include")?;
    for licence in crate::LICENCES {
        put("644", Path::new(licence), "share/licenses/fp8")?;
    }
    for (name, folder) in TEMPLATES {
        let text = sh
            .read_file(Path::new("xtask/dist").join(name))?
            .replace("@VERSION@", env!("CARGO_PKG_VERSION"))
            .replace("@SONAME@", &soname)
            .replace("@SYSTEM_LIBRARIES@", &SYSTEM_LIBRARIES.join(" "));
        let file = staging.path().join(name);
        sh.write_file(&file, text)?;
        put("644", &file, folder)?;
    }
    Ok(())
}

fn abi_version(sh: &Shell) -> Result<u32> {
    let header = sh.read_file(HEADER)?;
    let version = header
        .lines()
        .find_map(|line| line.strip_prefix("#define FP8_ABI_VERSION "));
    Ok(version.context("fp8.h states no ABI version")?.parse()?)
}

/// Joins the kernels and the CUDA runtime in one object, in which only the API is visible.
///
/// So a program can link any CUDA runtime of its own, or none, beside either library.
fn seal(sh: &Shell, build: &Build, object: &Path) -> Result<()> {
    let (kernels, cuda) = (build.variable("FP8_LIB")?, build.variable("FP8_CUDA_LIB")?);
    // A linker drops a section group if it has seen one of that name, and a local symbol in it too.
    cmd!(sh, "ld --relocatable --force-group-allocation -o {object}")
        .args(["--whole-archive", &format!("{kernels}/libfp8.a")])
        .args(["--no-whole-archive", &format!("{cuda}/libcudart_static.a")])
        .quiet()
        .run()?;
    // objcopy cannot make a "unique" symbol local until it is weak.
    cmd!(sh, "objcopy --wildcard --weaken-symbol=_Z* {object}")
        .quiet()
        .run()?;
    cmd!(
        sh,
        "objcopy --wildcard --keep-global-symbol=fp8_* --localize-hidden --strip-unneeded {object}"
    )
    .quiet()
    .run()?;
    Ok(())
}

fn link_shared(sh: &Shell, object: &Path, soname: &str, library: &Path) -> Result<()> {
    let cc = sh.var("CC").unwrap_or_else(|_| "cc".to_owned());
    cmd!(
        sh,
        "{cc} -shared -s {object} -o {library} {SYSTEM_LIBRARIES...}"
    )
    .arg(format!("-Wl,-soname,{soname}"))
    .arg("-Wl,--version-script=xtask/dist/exports.map")
    // The CUDA runtime leaves destructors with the threads that use it, so it must stay loaded.
    .args(["-Wl,-z,nodelete", "-Wl,-z,defs", "-Wl,-z,noexecstack"])
    .quiet()
    .run()?;
    Ok(())
}
