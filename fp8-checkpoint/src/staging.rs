//! Makes a folder appear whole or not at all, and never at the cost of a user's own files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Result;
use crate::error::{Context, bail, ensure};
use crate::locate::{CONFIG, STEMS, index_name, shard_number, whole_name};

/// The scratch folders of this process. It is locked while one is made, removed or committed.
static SCRATCH: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// While the caller holds these, no model is half-way into its place.
pub fn scratch_folders() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    SCRATCH.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A hidden folder beside the destination, and so on its file system. Dropping it removes it.
pub struct Staging {
    scratch: PathBuf,
    destination: PathBuf,
    replaceable: Option<BTreeSet<PathBuf>>,
}

impl Staging {
    /// With `replaceable`, the destination may hold a model's weights and config, and those files.
    pub fn new(destination: &Path, replaceable: Option<BTreeSet<PathBuf>>) -> Result<Self> {
        let (shown, destination) = (destination, resolve(destination).in_file(destination)?);
        check_replaceable(&destination, replaceable.as_ref()).in_file(shown)?;
        let (parent, mut folders) = (
            destination.parent().unwrap_or(&destination),
            scratch_folders(),
        );
        let scratch = tempfile::Builder::new()
            .prefix(".fp8-partial-")
            .tempdir_in(parent)
            .in_file(parent)?;
        fs::create_dir(scratch.path().join("new")).in_file(shown)?;
        let scratch = scratch.keep();
        folders.insert(scratch.clone());
        Ok(Self {
            scratch,
            destination,
            replaceable,
        })
    }

    /// Where to write the files.
    pub fn folder(&self) -> PathBuf {
        self.scratch.join("new")
    }

    pub fn commit(self) -> Result<()> {
        let (destination, old) = (&self.destination, self.scratch.join("old"));
        // Writing may have taken an hour, and the destination may have gained files since.
        let replaces =
            check_replaceable(destination, self.replaceable.as_ref()).in_file(destination)?;
        let mut folders = scratch_folders();
        if replaces {
            fs::rename(destination, &old).in_file(destination)?;
        }
        let moved = fs::rename(self.folder(), destination).in_file(destination);
        if moved.is_err() && replaces && fs::rename(&old, destination).is_err() {
            folders.remove(&self.scratch);
            return moved.about(format_args!("the old model is now {}", old.display()));
        }
        moved
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let mut folders = scratch_folders();
        if folders.remove(&self.scratch) {
            let _ = fs::remove_dir_all(&self.scratch);
        }
    }
}

/// The real path of something that need not exist yet.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    if let Ok(real) = path.canonicalize() {
        return Ok(real);
    }
    let Some(name) = path.file_name() else {
        bail!(InvalidArgument, "it does not name a folder");
    };
    let parent = path.with_file_name(".").canonicalize();
    Ok(parent.about("cannot open its parent folder")?.join(name))
}

fn is_weights(name: &str) -> bool {
    let is_of = |stem| {
        name == whole_name(stem)
            || name == index_name(stem)
            || shard_number(name).is_some_and(|shard| shard.0 == stem)
    };
    STEMS.into_iter().any(is_of)
}

/// Returns whether there is a folder to replace.
fn check_replaceable(destination: &Path, files: Option<&BTreeSet<PathBuf>>) -> Result<bool> {
    if destination.symlink_metadata().is_err() {
        return Ok(false);
    }
    let Some(files) = files else {
        bail!(
            AlreadyExists,
            "it exists: call `replace(true)` to replace it"
        );
    };
    let (mut folders, mut foreign) = (vec![PathBuf::new()], BTreeSet::new());
    let (mut has_weights, mut is_empty) = (false, true);
    while let Some(folder) = folders.pop() {
        for entry in destination
            .join(&folder)
            .read_dir()
            .about("it is not a model folder")?
        {
            let entry = entry.about("cannot list it")?;
            let (path, is_folder) = (
                folder.join(entry.file_name()),
                entry.file_type().about("cannot list it")?.is_dir(),
            );
            let holds_weights = !is_folder && path.to_str().is_some_and(is_weights);
            (has_weights, is_empty) = (has_weights || holds_weights, false);
            if is_folder
                && files
                    .iter()
                    .any(|file| file.starts_with(&path) && *file != path)
            {
                folders.push(path);
            } else if is_folder
                || !(holds_weights || path == Path::new(CONFIG) || files.contains(&path))
            {
                foreign.insert(format!(
                    "{}{}",
                    path.display(),
                    if is_folder { "/" } else { "" }
                ));
            }
        }
    }
    // A slip in typing the destination must not cost a folder of something else.
    ensure!(
        is_empty || has_weights,
        AlreadyExists,
        "it is not a model folder, so it is never replaced"
    );
    ensure!(
        foreign.is_empty(),
        AlreadyExists,
        "replacing it would remove {}, which this model does not have: move that away, or write elsewhere",
        crate::error::list(foreign.iter())
    );
    Ok(true)
}
