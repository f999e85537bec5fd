//! Finds the linear weights in a safetensors file.

use std::collections::HashSet;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use fp8_ops::{bf16, f16};
use memmap2::Mmap;
use safetensors::tensor::{TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors};

use crate::layer::Layer;

/// Lookup tables are matrices named `weight` too. These are the words that models name them with.
const EMBEDDINGS: [&str; 4] = ["embed", "wte", "wpe", "relative_attention_bias"];
/// The file starts with the header's length, as a u64.
const HEADER_OFFSET: usize = size_of::<u64>();

pub struct Model {
    file: Mmap,
    data_offset: usize,
    /// In the order of the file.
    linear: Vec<(String, TensorInfo)>,
}

impl Model {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(path).with_context(|| format!("cannot use {}", path.display()))
    }

    fn read(path: &Path) -> Result<Self> {
        ensure!(
            !path.is_dir(),
            "it is a folder; name a .safetensors file in it"
        );
        // SAFETY: the demo only reads, and like any loader assumes that nobody rewrites the file.
        let file = unsafe { Mmap::map(&File::open(path)?) }?;
        let (header_bytes, header) = SafeTensors::read_metadata(&file)
            .map_err(|error| anyhow!("it is not a whole safetensors file ({error})"))?;
        let linear: Vec<_> = (header.offset_keys().into_iter())
            .filter_map(|name| header.info(&name).cloned().map(|info| (name, info)))
            .filter(|(name, info)| is_linear(name, info))
            .collect();
        ensure!(
            !linear.is_empty(),
            "it has no linear weight: a matrix named `weight` in f32, f16 or bf16"
        );
        Ok(Self {
            file,
            data_offset: HEADER_OFFSET + header_bytes,
            linear,
        })
    }

    /// Decodes one layer at a time, so that a model need not fit in memory.
    pub fn layers(&self) -> impl Iterator<Item = Layer> {
        self.linear.iter().map(|(name, info)| Layer {
            name: name.clone(),
            shape: [info.shape[0], info.shape[1]],
            weight: match info.dtype {
                Dtype::F16 => decode(self.bytes(info), |b| f16::from_le_bytes(b).to_f32()),
                Dtype::BF16 => decode(self.bytes(info), |b| bf16::from_le_bytes(b).to_f32()),
                _ => decode(self.bytes(info), f32::from_le_bytes),
            },
        })
    }

    pub fn save_one_of_each_shape(&self, path: &Path) -> Result<()> {
        let mut seen = HashSet::new();
        let mut sample = Vec::new();
        for (name, info) in self
            .linear
            .iter()
            .filter(|(_, info)| seen.insert(&info.shape))
        {
            sample.push((
                name,
                TensorView::new(info.dtype, info.shape.clone(), self.bytes(info))?,
            ));
        }
        // All of it is read before any is written, since `path` could be the mapped file.
        std::fs::write(path, safetensors::serialize(sample, None)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn bytes(&self, info: &TensorInfo) -> &[u8] {
        let (start, end) = info.data_offsets;
        &self.file[self.data_offset..][start..end]
    }
}

fn is_linear(name: &str, info: &TensorInfo) -> bool {
    name.ends_with("weight")
        && !EMBEDDINGS.iter().any(|word| name.contains(word))
        && matches!(info.shape[..], [n, k] if n > 0 && k > 0)
        && matches!(info.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16)
}

fn decode<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(value).collect()
}
