//! The cache file: plans' names by bucket, for one model of GPU.
//!
//! A writer holds `PATH.lock`, merges its entry with what the file holds then, and renames
//! `PATH.new` over it. So no entry is lost, and a reader sees a whole file with no need to lock.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use fp8_core::Device;
use fp8_core::plumbing::device_info;
use serde::{Deserialize, Serialize};

#[cfg(test)]
mod tests;

const FORMAT: u32 = 1;
const LIBRARY: &str = env!("CARGO_PKG_VERSION");
/// Room for some 30,000 buckets.
const MAX_BYTES: usize = 4 << 20;
/// A save takes milliseconds, so a lock that is held for longer belongs to a stopped process.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const LOCK_POLL: Duration = Duration::from_millis(2);
/// Some editors begin a UTF-8 file with it.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

type Plans = BTreeMap<String, String>;

/// What every format has.
#[derive(Deserialize)]
struct Header {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    format: u32,
    /// The version that last wrote the file. Any other reads it too, since each entry is checked
    /// against the plans that serve its bucket.
    library: String,
    gpu: String,
    plans: Plans,
}

pub(super) struct CacheFile {
    path: PathBuf,
    gpu: String,
    lock_patience: Duration,
}

impl CacheFile {
    pub fn new(path: &Path, device: &Device) -> Self {
        // The slices of a partitioned GPU may share its name.
        let sms = device_info(device).map_or(0, |info| info.raw.sm_count);
        Self {
            // A rename would replace a symbolic link, and its other names would not share the lock.
            path: fs::canonicalize(path).unwrap_or_else(|_| path.into()),
            gpu: format!("{}, {sms} SMs", device.name()),
            lock_patience: LOCK_PATIENCE,
        }
    }

    /// The entries, or why the file cannot be used. A missing or empty file has none.
    pub fn read(&self) -> Result<Plans, String> {
        self.parse(&self.bytes().map_err(|error| error.to_string())?)
    }

    /// Adds or replaces one entry. A file whose contents cannot be used moves to `PATH.old`.
    pub fn add(&self, bucket: &str, plan: &str) -> io::Result<()> {
        self.exists()?;
        if let Some(folder) = self.path.parent() {
            fs::create_dir_all(folder)?;
        }
        let _lock = self.lock()?;
        let mut plans = match self.parse(&self.bytes()?) {
            Ok(plans) => plans,
            Err(_) => fs::rename(&self.path, self.sibling("old")).map(|()| Plans::new())?,
        };
        plans.insert(bucket.into(), plan.into());
        self.replace(plans)
    }

    /// Fails if the path is something else than a file: to open a pipe could block for ever.
    fn exists(&self) -> io::Result<bool> {
        match fs::metadata(&self.path) {
            Ok(metadata) if metadata.is_file() => Ok(true),
            Ok(_) => Err(io::Error::other("it is not a regular file")),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The start of the file: enough to tell that it is too large.
    fn bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if self.exists()? {
            let mut start = File::open(&self.path)?.take(MAX_BYTES as u64 + 1);
            start.read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    fn parse(&self, bytes: &[u8]) -> Result<Plans, String> {
        if bytes.len() > MAX_BYTES {
            return Err(format!("it is larger than {} MiB", MAX_BYTES >> 20));
        }
        if let [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] = bytes {
            return Err("it is in UTF-16; save it as UTF-8".into());
        }
        let json = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
        if json.trim_ascii().is_empty() {
            return Ok(Plans::new());
        }
        let damaged = |error| format!("it is damaged: {error}");
        let Header { format } = serde_json::from_slice(json).map_err(damaged)?;
        if format != FORMAT {
            return Err(format!("its format is {format}, not {FORMAT}"));
        }
        let Contents { gpu, plans, .. } = serde_json::from_slice(json).map_err(damaged)?;
        if gpu != self.gpu {
            return Err(format!("it is for the GPU {gpu:?}, not {:?}", self.gpu));
        }
        Ok(plans)
    }

    fn replace(&self, plans: Plans) -> io::Result<()> {
        let contents = Contents {
            format: FORMAT,
            library: LIBRARY.into(),
            gpu: self.gpu.clone(),
            plans,
        };
        let json = serde_json::to_string_pretty(&contents)? + "\n";
        if json.len() > MAX_BYTES {
            let reason = format!("it is full, at {} MiB", MAX_BYTES >> 20);
            return Err(io::Error::other(reason));
        }
        let draft = self.sibling("new");
        // A writer that crashed may have left one, perhaps as another user.
        let _ = fs::remove_file(&draft);
        let mut file = File::create_new(&draft)?;
        if let Ok(replaced) = fs::metadata(&self.path) {
            // Some file systems have no permissions to keep.
            let _ = file.set_permissions(replaced.permissions());
        }
        file.write_all(json.as_bytes())?;
        file.sync_data()?;
        fs::rename(draft, &self.path)
    }

    /// The lock lasts until the file is closed, as it is when its process dies.
    fn lock(&self) -> io::Result<File> {
        let path = self.sibling("lock");
        let writable = File::options().append(true).create(true).open(&path);
        // Another user's lock file can be locked all the same, on a local file system.
        let file = writable.or_else(|error| File::open(&path).or(Err(error)))?;
        let deadline = Instant::now() + self.lock_patience;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if Instant::now() >= deadline => {
                    let reason = format!("another process keeps {} locked", path.display());
                    return Err(io::Error::other(reason));
                }
                Err(TryLockError::WouldBlock) => thread::sleep(LOCK_POLL),
            }
        }
    }

    fn sibling(&self, extension: &str) -> PathBuf {
        let mut path = self.path.clone().into_os_string();
        path.extend([".", extension].map(std::ffi::OsStr::new));
        path.into()
    }
}
