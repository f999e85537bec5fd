//! Finds the model that SRC names, on disk or on the Hugging Face hub.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use hf_hub::Cache;
use hf_hub::api::sync::ApiBuilder;
use regex_lite::Regex;

use super::output::is_companion;
use super::warn;
use crate::error::{Context, ensure};
use crate::files::{CONFIG, INDEX, MODELOPT_CONFIG, SINGLE_SHARD, stays_inside};
use crate::{Checkpoint, Result};

pub fn open(source: &Path) -> Result<Checkpoint> {
    let Some(name) = model_name(source) else {
        return Checkpoint::open(source);
    };
    let subject = format_args!("{name} is not on disk, and fetching it from the hub failed");
    Checkpoint::open(download(name).about(subject)?.with_file_name("."))
}

/// A mistyped path should not go to the network, so the owner must not be a folder here either.
fn model_name(source: &Path) -> Option<&str> {
    let form = Regex::new(r"^\w[\w.-]*/\w[\w.-]*$").expect("the pattern is valid");
    let name = source.to_str().filter(|name| form.is_match(name))?;
    (!source.parent()?.exists() && !name.ends_with(".safetensors")).then_some(name)
}

/// Fills the hub's usual cache, and returns the path of the config in it.
fn download(name: &str) -> Result<PathBuf> {
    let builder = ApiBuilder::from_env().with_progress(io::stderr().is_terminal());
    let builder = match std::env::var("HF_TOKEN") {
        Ok(token) if !token.is_empty() => builder.with_token(Some(token)),
        _ => builder,
    };
    let repository = builder.build().about("client")?.model(name.to_owned());
    let listing = match repository.info() {
        Ok(listing) => listing,
        Err(error) => {
            let cached = Cache::from_env().model(name.to_owned()).get(CONFIG);
            let config = cached.ok_or(&error).about("the list of files")?;
            warn(&format!("using the cached copy of {name}: {error}"));
            return Ok(config);
        }
    };
    let files = listing.siblings.iter().map(|file| file.rfilename.as_str());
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
        if is_shard(file) || is_companion(file) || [INDEX, MODELOPT_CONFIG].contains(&file) {
            repository.get(file).about(file)?;
        }
    }
    repository.get(CONFIG).about(CONFIG)
}
