//! The text to learn, cut into samples.

use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use walkdir::{DirEntry, WalkDir};

/// The bytes from which the model predicts the next.
pub const CONTEXT: usize = 8;

/// The last of every ten pages is held out.
const PAGE: usize = 1024;
const PAGES_IN_TURN: usize = 10;

/// A context, then the byte that follows it.
pub type Sample = [u8; CONTEXT + 1];

pub struct Text {
    training: Vec<Sample>,
    held_out: Vec<Sample>,
}

impl Text {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let entries = WalkDir::new(path).sort_by_file_name().into_iter();
        for entry in entries.filter_entry(|entry| entry.depth() == 0 || is_source(entry)) {
            let entry = entry?;
            if entry.path().is_file() {
                bytes.extend(fs::read(entry.path()).with_context(|| format!("{entry:?}"))?);
            }
        }
        ensure!(
            bytes.len() >= PAGES_IN_TURN * PAGE,
            "{} must hold at least {} bytes of text, but it has {}",
            path.display(),
            PAGES_IN_TURN * PAGE,
            bytes.len()
        );

        let (mut training, mut held_out) = (Vec::new(), Vec::new());
        for (index, page) in bytes.chunks(PAGE).enumerate() {
            let samples = page.windows(CONTEXT + 1).flat_map(Sample::try_from);
            match (index + 1).is_multiple_of(PAGES_IN_TURN) {
                true => held_out.extend(samples),
                false => training.extend(samples),
            }
        }
        Ok(Self { training, held_out })
    }

    pub fn training_batch(&self, size: usize, random: &mut Rng) -> Vec<Sample> {
        let sample = |_| self.training[random.usize(..self.training.len())];
        (0..size).map(sample).collect()
    }

    /// Samples at even intervals.
    pub fn held_out_samples(&self, count: usize) -> Vec<Sample> {
        let sample = |index| self.held_out[index * self.held_out.len() / count];
        (0..count).map(sample).collect()
    }
}

fn is_source(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    match entry.file_type().is_dir() {
        true => !name.starts_with('.') && name != "target",
        false => name.ends_with(".md") || name.ends_with(".rs"),
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (training, held_out) = (self.training.len(), self.held_out.len());
        write!(f, "{training} samples with {held_out} more held out")
    }
}
