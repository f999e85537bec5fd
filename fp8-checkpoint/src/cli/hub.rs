//! Finds the model that SRC names, on disk or on the Hugging Face hub.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;

use super::repository::{Repository, is_offline};
use super::{companions, warn};
use crate::error::{Context, bail, ensure};
use crate::files::{indexed_shards, stays_inside};
use crate::locate::{Weights, choose_weights};
use crate::{Checkpoint, ErrorKind, Result};

#[derive(Args)]
pub struct Source {
    /// A model folder, a .safetensors file, or a Hugging Face name such as owner/model
    pub src: PathBuf,
    /// The branch, tag or commit of a Hugging Face name [default: main]
    #[arg(long)]
    revision: Option<String>,
}

impl Source {
    /// Also returns the hub's files that were not fetched.
    pub fn open(&self) -> Result<(Checkpoint, Vec<String>)> {
        let Some(name) = self.model_name() else {
            ensure!(
                self.revision.is_none(),
                "--revision needs a Hugging Face name, but {} is a path",
                self.src.display()
            );
            return Ok((Checkpoint::open(&self.src)?, Vec::new()));
        };
        let subject = format_args!("{name} is not on disk, and fetching it from the hub failed");
        let (folder, left_out) =
            download(name, self.revision.as_deref().unwrap_or("main")).about(subject)?;
        Ok((Checkpoint::open(folder)?, left_out))
    }

    /// A mistyped path should not go to the network, so the owner must not be a folder here either.
    fn model_name(&self) -> Option<&str> {
        let is_word = |character: char| character.is_ascii_alphanumeric() || character == '_';
        let is_part = |part: &str| {
            part.starts_with(is_word) && part.chars().all(|c| is_word(c) || ".-".contains(c))
        };
        let (name, (owner, model)) = self
            .src
            .to_str()
            .and_then(|name| Some((name, name.split_once('/')?)))?;
        let is_file = [".safetensors", ".bin", ".gguf"]
            .iter()
            .any(|ending| name.ends_with(ending));
        (is_part(owner) && is_part(model) && !is_file && !self.src.parent()?.exists())
            .then_some(name)
    }
}

/// Fills the hub's usual cache. Returns the model's folder in it, and the files that were left out.
fn download(name: &str, revision: &str) -> Result<(PathBuf, Vec<String>)> {
    let repository = Repository::new(name, revision)?;
    if is_offline() {
        let Some(folder) = repository.cached() else {
            bail!(
                NotFound,
                "HF_HUB_OFFLINE is set, and its revision `{revision}` is not in the cache"
            );
        };
        return Ok((folder, Vec::new()));
    }
    let listing = match (repository.list(), repository.cached()) {
        (Err(error), Some(folder)) => {
            warn(&format!("using the cached copy of {name}: {error}"));
            return Ok((folder, Vec::new()));
        }
        (listing, _) => listing.about("the list of files")?,
    };
    let (commit, mut files) = (&listing.commit, listing.files);
    let fetch = |file: &str| repository.fetch(commit, file).about(file);
    files.retain(|file| stays_inside(file));
    let weights = match choose_weights(&files)?.1 {
        Weights::Files(shards) => BTreeSet::from_iter(shards),
        Weights::Index(index) => indexed_shards(&fetch(&index)?)?
            .into_values()
            .chain([index])
            .collect(),
    };
    files.retain(|file| !weights.contains(file));
    let mut failure = Ok(());
    let sorted = companions::sort(&files, |config| {
        let listed = files.iter().find(|file| *file == config);
        let path = listed.and_then(|file| fetch(file).map_err(|error| failure = Err(error)).ok());
        path.map(|path| companions::read_model_type(&path))
            .unwrap_or_default()
    });
    failure?;
    weights.iter().try_for_each(|file| fetch(file).map(drop))?;
    let mut left_out = Vec::from_iter(sorted.left_out);
    for file in sorted.kept {
        match fetch(&file) {
            // A mirror may list more than it holds. Without its JSON files a model is misread.
            Err(error) if error.kind() == ErrorKind::NotFound && !file.ends_with(".json") => {
                warn(&error.to_string());
                left_out.push(file);
            }
            other => drop(other?),
        }
    }
    Ok((repository.record(commit)?, left_out))
}
