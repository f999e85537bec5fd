//! A model's shards, mapped into memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;

use crate::RawTensor;
use crate::Result;
use crate::error::{Context, bail, ensure};
use crate::json::{read_json, regular_size};

/// An index names every tensor, as a header does, so the two share a limit.
const HEADER_LIMIT: u64 = 64 << 20;

/// The first bytes of files that are often mistaken for safetensors. A pickle is a ZIP archive, or
/// before PyTorch 1.6 a bare one.
const OTHER_FORMATS: [(&[u8], &str); 3] = [
    (b"GGUF", GGUF),
    (b"PK\x03\x04", PYTORCH),
    (b"\x80\x02\x8a\x0a", PYTORCH),
];
pub const GGUF: &str = "a GGUF file, which has no FP8: get the safetensors that it was made from";
pub const PYTORCH: &str =
    "a PyTorch pickle: load it in transformers, and `save_pretrained` writes safetensors";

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
        if let Some((_, found)) = OTHER_FORMATS
            .iter()
            .find(|(start, _)| map.starts_with(start))
        {
            bail!(Unsupported, "it is {found}");
        }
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
    pub fn of_files(paths: &[PathBuf]) -> Result<Self> {
        let mut shards = Self::default();
        for path in paths {
            shards.add(path).in_file(path)?;
        }
        Ok(shards)
    }

    pub fn of_index(path: &Path) -> Result<Self> {
        let places = indexed_shards(path)?;
        let names = places.values().collect::<BTreeSet<_>>();
        let paths: Vec<_> = names.iter().map(|name| path.with_file_name(name)).collect();
        let shards = Self::of_files(&paths)?;
        for (tensor, shard) in places {
            ensure!(
                shards.tensors.contains_key(&tensor),
                "{}: `{tensor}` is missing, though the index puts it there",
                path.with_file_name(shard).display()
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

    pub fn get(&self, name: &str) -> Option<RawTensor<'_>> {
        let (name, (shard, info)) = self.tensors.get_key_value(name)?;
        let (file, (start, end)) = (&self.files[*shard], info.data_offsets);
        Some(RawTensor {
            name,
            dtype: info.dtype,
            shape: &info.shape,
            bytes: &file.map[file.data_start..][start..end],
        })
    }

    /// The tensors of one shard, in order of name.
    #[cfg(feature = "cli")]
    pub fn in_shard(&self, number: usize) -> impl Iterator<Item = RawTensor<'_>> {
        let own = self
            .tensors
            .iter()
            .filter(move |(_, (shard, _))| *shard == number);
        own.filter_map(|(name, _)| self.get(name))
    }

    /// The names that start with `prefix`, without it.
    pub fn under(&self, prefix: String) -> impl Iterator<Item = &str> {
        (self.tensors.range(prefix.clone()..))
            .map_while(move |(name, _)| name.strip_prefix(&prefix))
    }

    /// The tensors, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = RawTensor<'_>> {
        self.tensors.keys().filter_map(|name| self.get(name))
    }
}

/// Reads an index, and gives the shard of each tensor.
pub fn indexed_shards(path: &Path) -> Result<BTreeMap<String, String>> {
    weight_map(&read_json(path, HEADER_LIMIT)?.unwrap_or_default()).in_file(path)
}

fn weight_map(index: &Value) -> Result<BTreeMap<String, String>> {
    let Some(entries) = index["weight_map"].as_object() else {
        bail!("it has no `weight_map`");
    };
    let mut places = BTreeMap::new();
    for (tensor, shard) in entries {
        let Some(name) = shard.as_str().filter(|name| stays_inside(name)) else {
            bail!("the shard of `{tensor}` is {shard}, but it must be inside the model's folder");
        };
        places.insert(tensor.clone(), name.to_owned());
    }
    Ok(places)
}
