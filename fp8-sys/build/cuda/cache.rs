//! The user's cache of toolchains and objects, shared by every checkout, profile and process.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

use super::{Result, setting};

const OBJECTS: &str = "objects";
const LOCK: &str = "lock";
const UNUSED_OBJECT_LIFETIME: Duration = Duration::from_secs(14 * 24 * 60 * 60);

/// A compiled translation unit.
pub struct Object {
    pub unit: PathBuf,
    pub path: PathBuf,
    pub warnings: String,
    pub ptx: Vec<Ptx>,
}

/// A unit's PTX for one architecture, in a fat binary of its own.
pub struct Ptx {
    pub architecture: u32,
    pub image: PathBuf,
    /// The mangled names, one on each line.
    pub kernels: String,
}

pub struct Cache {
    root: PathBuf,
}

/// The folder of one cached thing, which no other build touches until this is dropped.
pub struct Entry {
    pub dir: PathBuf,
    _lock: File,
}

impl Cache {
    /// Opens the user's cache, or one in `out_dir` where a sandbox has no home to write to.
    pub fn open(out_dir: &Path) -> Result<Self> {
        if let Some(root) = setting("FP8_CACHE_DIR") {
            return Ok(Self {
                root: std::path::absolute(root)?,
            });
        }
        let root = setting("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".cache")))
            .map(|caches| caches.join("fp8"))
            .filter(|root| open_lock(root).is_ok())
            .unwrap_or_else(|| out_dir.join("cache"));
        Ok(Self { root })
    }

    pub fn lock_object(&self, key: &str) -> Result<Entry> {
        lock(self.root.join(OBJECTS).join(key))
    }

    pub fn lock_toolchain(&self, key: &str) -> Result<Entry> {
        lock(self.root.join("toolchains").join(key))
    }

    /// Removes the objects that no build has used lately. Failing to is no reason to fail a build.
    pub fn prune(&self) {
        for entry in fs::read_dir(self.root.join(OBJECTS))
            .into_iter()
            .flatten()
            .flatten()
        {
            let last_use = entry
                .path()
                .join(LOCK)
                .metadata()
                .and_then(|lock| lock.modified());
            if last_use.is_ok_and(|time| time + UNUSED_OBJECT_LIFETIME < SystemTime::now()) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}

/// A name for some content: 128 bits of its hash.
pub fn key(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize()[..16]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn lock(dir: PathBuf) -> Result<Entry> {
    let file = open_lock(&dir)
        .and_then(|file| file.lock().map(|()| file))
        .map_err(|error| {
            format!(
                "cannot lock {}: {error}; set FP8_CACHE_DIR to a writable folder",
                dir.display()
            )
        })?;
    Ok(Entry { dir, _lock: file })
}

/// The lock file's modification time records the entry's last use.
fn open_lock(dir: &Path) -> std::io::Result<File> {
    fs::create_dir_all(dir)?;
    let file = File::create(dir.join(LOCK))?;
    file.set_modified(SystemTime::now())?;
    Ok(file)
}
