//! The translation units, and the project's headers that each one includes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::Result;

pub const SOURCE_DIR: &str = "csrc";
pub const INCLUDE_DIRS: [&str; 2] = [SOURCE_DIR, "include"];
pub const FAMILIES: [&str; 2] = ["sm80", "sm90"];

/// Whether a unit has device code. The others are `.cpp` files, for the host compiler alone.
pub fn is_cuda(unit: &Path) -> bool {
    unit.extension().is_some_and(|extension| extension == "cu")
}

pub fn family_dir(family: &str) -> PathBuf {
    Path::new(SOURCE_DIR).join("gemm").join(family)
}

/// The family of GEMM kernels that a unit belongs to, if any.
pub fn family(unit: &Path) -> Option<&'static str> {
    (FAMILIES.into_iter()).find(|family| unit.starts_with(family_dir(family)))
}

/// Every `.cu` and `.cpp` file, with the slow `.cu` ones first so that threads finish together.
pub fn translation_units() -> Result<Vec<PathBuf>> {
    let mut units = Vec::new();
    let mut dirs = vec![PathBuf::from(SOURCE_DIR)];
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            if path.is_dir() {
                dirs.push(path);
            } else if is_cuda(&path) || path.extension().is_some_and(|extension| extension == "cpp")
            {
                units.push(path);
            }
        }
    }
    units.sort_by_key(|unit| (!is_cuda(unit), unit.clone()));
    Ok(units)
}

/// The text of a unit and of each project header that it reaches, in a fixed order.
///
/// Conditionals are ignored, so this may hold a header too many, but never one too few.
pub fn contents(unit: &Path) -> Result<Vec<String>> {
    let mut texts = BTreeMap::new();
    let mut pending = vec![unit.canonicalize()?];
    while let Some(file) = pending.pop() {
        if texts.contains_key(&file) {
            continue;
        }
        let text = fs::read_to_string(&file)
            .map_err(|error| format!("cannot read {}: {error}", file.display()))?;
        pending.extend(
            text.lines()
                .filter_map(|line| resolve(included_name(line)?, &file)),
        );
        texts.insert(file, text);
    }
    Ok(texts.into_values().collect())
}

fn included_name(line: &str) -> Option<&str> {
    let directive = line
        .trim_start()
        .strip_prefix('#')?
        .trim_start()
        .strip_prefix("include")?;
    directive.split(['"', '<', '>']).nth(1)
}

/// Finds a header as the compiler does, if it is one of the project's.
fn resolve(name: &str, includer: &Path) -> Option<PathBuf> {
    let dirs = includer
        .parent()
        .into_iter()
        .chain(INCLUDE_DIRS.map(Path::new));
    dirs.map(|dir| dir.join(name))
        .find(|path| path.is_file())?
        .canonicalize()
        .ok()
}
