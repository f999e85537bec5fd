//! A model's files: its JSON documents, and its shards mapped into memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;

use crate::Result;
use crate::error::{Context, bail, ensure};
use crate::stored::Stored;

pub const CONFIG: &str = "config.json";
pub const MODELOPT_CONFIG: &str = "hf_quant_config.json";
pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE_SHARD: &str = "model.safetensors";

pub const CONFIG_LIMIT: u64 = 16 << 20;
/// An index names every tensor, as a header does, so the two share a limit.
const HEADER_LIMIT: u64 = 64 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// Reads a JSON object of at most `limit` bytes, or `None` if there is no such file.
pub fn read_json(path: &Path, limit: u64) -> Result<Option<Value>> {
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    let read = || {
        let size = regular_size(path)?;
        ensure!(
            size <= limit,
            "it has {size} bytes, and the limit is {limit}"
        );
        let bytes = fs::read(path).about("cannot read it")?;
        let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
        let value: Value = serde_json::from_slice(text).about("not JSON in UTF-8")?;
        ensure!(value.is_object(), "it must hold a JSON object");
        Ok(Some(value))
    };
    read().in_file(path)
}

/// Asked before a file is opened, because opening a pipe would block.
fn regular_size(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path).about("cannot open it")?;
    ensure!(metadata.is_file(), "it is not a regular file");
    Ok(metadata.len())
}

/// Whether `name`, joined to a folder, stays inside it on every system.
pub fn stays_inside(name: &str) -> bool {
    let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    !name.is_empty() && !name.contains(['\\', ':']) && Path::new(name).components().all(is_plain)
}

#[derive(Debug)]
pub struct Shard {
    pub path: PathBuf,
    map: Mmap,
    data_start: usize,
}

impl Shard {
    fn open(path: &Path) -> Result<(Self, Metadata)> {
        regular_size(path)?;
        let file = File::open(path).about("cannot open it")?;
        // SAFETY: the map is only read, and `Checkpoint::open` requires that the file not change.
        let map = unsafe { Mmap::map(&file) }.about("cannot map it")?;
        ensure!(
            !map.starts_with(b"version https://git-lfs"),
            "it is a Git LFS pointer: run `git lfs pull`"
        );
        let Some((length, rest)) = map.split_first_chunk() else {
            bail!("truncated: it has only {} bytes", map.len());
        };
        let length = u64::from_le_bytes(*length);
        ensure!(
            length <= HEADER_LIMIT,
            "its safetensors header claims {length} bytes, and the limit is {HEADER_LIMIT}"
        );
        let Some((header, data)) = rest.split_at_checked(length as usize) else {
            bail!("truncated: it ends inside its header of {length} bytes");
        };
        // Parsing checks that the tensors are contiguous, and that each has the size of its shape.
        let header: Metadata = serde_json::from_slice(header).about("bad safetensors header")?;
        let (needed, held) = (header.data_len(), data.len());
        ensure!(
            held == needed,
            "{}: its tensors take {needed} bytes, but it holds {held}",
            if held < needed {
                "truncated"
            } else {
                "too long"
            }
        );
        let shard = Self {
            path: path.to_owned(),
            data_start: map.len() - held,
            map,
        };
        Ok((shard, header))
    }
}

/// Every tensor of a model by name, whichever shard it is in.
#[derive(Debug, Default)]
pub struct Shards {
    pub files: Vec<Shard>,
    tensors: BTreeMap<String, (usize, TensorInfo)>,
}

impl Shards {
    pub fn of_file(path: &Path) -> Result<Self> {
        let mut shards = Self::default();
        shards.add(path).in_file(path)?;
        Ok(shards)
    }

    pub fn of_folder(folder: &Path) -> Result<Self> {
        let path = folder.join(INDEX);
        let Some(index) = read_json(&path, HEADER_LIMIT)? else {
            return Self::of_file(&folder.join(SINGLE_SHARD));
        };
        let places = weight_map(&index).in_file(&path)?;
        let mut shards = Self::default();
        for name in places.values().collect::<BTreeSet<_>>() {
            let path = folder.join(name);
            shards.add(&path).in_file(&path)?;
        }
        for (tensor, shard) in places {
            ensure!(
                shards.tensors.contains_key(tensor),
                "{}: `{tensor}` is missing, though the index puts it there",
                folder.join(shard).display()
            );
        }
        Ok(shards)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let (shard, header) = Shard::open(path)?;
        let number = self.files.len();
        self.files.push(shard);
        for (name, info) in header.tensors() {
            if let Some((other, _)) = self.tensors.insert(name.clone(), (number, info.clone())) {
                bail!("`{name}` is also in {}", self.files[other].path.display());
            }
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<Stored<'_>> {
        let (name, (shard, info)) = self.tensors.get_key_value(name)?;
        let (file, (start, end)) = (&self.files[*shard], info.data_offsets);
        Some(Stored {
            name,
            shard: *shard,
            dtype: info.dtype,
            shape: &info.shape,
            bytes: &file.map[file.data_start..][start..end],
        })
    }

    /// The tensors, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = Stored<'_>> {
        self.tensors.keys().filter_map(|name| self.get(name))
    }
}

/// The shard of each tensor.
fn weight_map(index: &Value) -> Result<BTreeMap<&str, &str>> {
    let Some(entries) = index["weight_map"].as_object() else {
        bail!("it has no `weight_map`");
    };
    let mut places = BTreeMap::new();
    for (tensor, shard) in entries {
        let Some(name) = shard.as_str().filter(|name| stays_inside(name)) else {
            bail!("the shard of `{tensor}` is {shard}, but it must be inside the model's folder");
        };
        places.insert(tensor.as_str(), name);
    }
    Ok(places)
}
