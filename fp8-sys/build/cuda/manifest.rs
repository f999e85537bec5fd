//! Writes the source that defines `kBuild`, which `common/architectures.h` declares.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use super::Result;
use super::architectures::Architectures;
use super::cache::Object;

pub fn write(architectures: &Architectures, objects: &[Object], out_dir: &Path) -> Result<PathBuf> {
    let (mut images, mut kernels) = (String::new(), String::new());
    for (index, ptx) in objects.iter().flat_map(|object| &object.ptx).enumerate() {
        let (symbol, path) = (format!("fp8_ptx_{index}"), ptx.image.display());
        writeln!(
            images,
            r#"asm(R"(.pushsection .rodata; .balign 16; {symbol}: .incbin "{path}"; .popsection)");
extern "C" __attribute__((visibility("hidden"))) const unsigned char {symbol}[];"#
        )?;
        for name in ptx.kernels.lines() {
            writeln!(kernels, r#"{{{}, "{name}", {symbol}}},"#, ptx.architecture)?;
        }
    }
    // A set prints as a C++ initializer list.
    let Architectures { machine_code, ptx } = architectures;
    let source = format!(
        "#include \"common/architectures.h\"\n{images}\
         const fp8::Build fp8::kBuild{{{machine_code:?}, {ptx:?}, {{\n{kernels}}}}};\n"
    );
    let path = out_dir.join("manifest.cpp");
    fs::write(&path, source)?;
    Ok(path)
}
