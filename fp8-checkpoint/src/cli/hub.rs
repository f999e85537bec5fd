//! Finds the model that SRC names, on disk or on the Hugging Face hub.

use std::path::{Path, PathBuf};

use regex_lite::Regex;

use super::output::is_companion;
use super::repository::Repository;
use super::warn;
use crate::error::{Context, ensure};
use crate::files::{CONFIG, INDEX, MODELOPT_CONFIG, SINGLE_SHARD, stays_inside};
use crate::{Checkpoint, Result};

pub fn open(source: &Path) -> Result<Checkpoint> {
    let Some(name) = model_name(source) else {
        return Checkpoint::open(source);
    };
    let subject = format_args!("{name} is not on disk, and fetching it from the hub failed");
    Checkpoint::open(download(name).about(subject)?)
}

/// A mistyped path should not go to the network, so the owner must not be a folder here either.
fn model_name(source: &Path) -> Option<&str> {
    let form = Regex::new(r"^\w[\w.-]*/\w[\w.-]*$").expect("the pattern is valid");
    let name = source.to_str().filter(|name| form.is_match(name))?;
    (!source.parent()?.exists() && !name.ends_with(".safetensors")).then_some(name)
}

/// Fills the hub's usual cache, and returns the model's folder in it.
fn download(name: &str) -> Result<PathBuf> {
    let repository = Repository::new(name)?;
    let listing = match repository.list() {
        Ok(listing) => listing,
        Err(error) => {
            let folder = repository
                .cached()
                .ok_or(&error)
                .about("the list of files")?;
            warn(&format!("using the cached copy of {name}: {error}"));
            return Ok(folder);
        }
    };
    let files = listing.files.iter().map(String::as_str);
    let is_sharded = files.clone().any(|file| file == INDEX);
    ensure!(
        is_sharded || files.clone().any(|file| file == SINGLE_SHARD),
        "it has no {SINGLE_SHARD} or {INDEX}"
    );
    let is_shard = |file: &str| match is_sharded {
        true => file.ends_with(".safetensors") && !file.starts_with("consolidated"),
        false => file == SINGLE_SHARD,
    };
    for file in files.filter(|file| stays_inside(file) && !file.contains('/')) {
        if is_shard(file) || is_companion(file) || [CONFIG, INDEX, MODELOPT_CONFIG].contains(&file)
        {
            repository.fetch(&listing.commit, file).about(file)?;
        }
    }
    repository.set_latest(&listing.commit)
}
