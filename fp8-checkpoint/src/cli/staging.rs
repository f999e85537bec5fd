//! Makes a folder appear whole or not at all.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::Paths;
use crate::error::{Context, bail, ensure};
use crate::files::{INDEX, SINGLE_SHARD};
use crate::{Checkpoint, Result};

/// A hidden folder beside the destination, and so on its file system. Dropping it removes it.
pub struct Staging {
    scratch: TempDir,
    destination: PathBuf,
    replaces: bool,
}

impl Staging {
    pub fn new(paths: &Paths, source: &Checkpoint) -> Result<Self> {
        let destination = resolve(&paths.dst).in_file(&paths.dst)?;
        check_apart(&destination, paths, source).in_file(&paths.dst)?;
        let replaces = destination.exists();
        if replaces {
            check_replaceable(&destination, paths.force).in_file(&paths.dst)?;
        }
        let parent = destination.parent().unwrap_or(&destination);
        let scratch = tempfile::Builder::new()
            .prefix(".fp8-partial-")
            .tempdir_in(parent);
        let scratch = scratch.in_file(parent)?;
        let staging = Self {
            scratch,
            destination,
            replaces,
        };
        fs::create_dir(staging.folder()).in_file(&paths.dst)?;
        Ok(staging)
    }

    /// Where to write the files.
    pub fn folder(&self) -> PathBuf {
        self.scratch.path().join("new")
    }

    pub fn commit(self) -> Result<()> {
        let (destination, old) = (&self.destination, self.scratch.path().join("old"));
        if self.replaces {
            fs::rename(destination, &old).in_file(destination)?;
        }
        let moved = fs::rename(self.folder(), destination).in_file(destination);
        if moved.is_err() && self.replaces && fs::rename(&old, destination).is_err() {
            let _ = self.scratch.keep();
            return moved.about(format_args!("the old model is now {}", old.display()));
        }
        moved
    }
}

/// The real path of something that need not exist yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    if let Ok(real) = path.canonicalize() {
        return Ok(real);
    }
    let Some(name) = path.file_name() else {
        bail!("it does not name a folder");
    };
    let parent = path.with_file_name(".").canonicalize();
    Ok(parent.about("cannot open its parent folder")?.join(name))
}

fn check_apart(destination: &Path, paths: &Paths, source: &Checkpoint) -> Result<()> {
    let shards = source.shards.files.iter().map(|shard| shard.path.as_path());
    for path in shards.chain(source.folder()) {
        ensure!(
            !path.canonicalize().in_file(path)?.starts_with(destination),
            "it holds the source, which is never changed"
        );
    }
    if let Some(folder) = source.folder().filter(|_| !paths.src.is_file()) {
        ensure!(
            !destination.starts_with(folder.canonicalize().in_file(folder)?),
            "it is inside the source, which is never changed"
        );
    }
    Ok(())
}

/// A slip in typing DST must not cost a folder of something else.
fn check_replaceable(destination: &Path, force: bool) -> Result<()> {
    ensure!(force, "it exists: pass --force to replace it");
    let is_empty = destination
        .read_dir()
        .is_ok_and(|mut entries| entries.next().is_none());
    ensure!(
        is_empty
            || [SINGLE_SHARD, INDEX]
                .iter()
                .any(|name| destination.join(name).exists()),
        "it is not a model folder, so even --force does not replace it"
    );
    Ok(())
}
