//! Finds a model's weights and its config, given a path as a user would give it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::{Context, bail};
use crate::files::{GGUF, PYTORCH, Shards};

pub const CONFIG: &str = "config.json";
pub const MODELOPT_CONFIG: &str = "hf_quant_config.json";
pub const MISTRAL_CONFIG: &str = "params.json";
/// What the files of weights are called by transformers, diffusers and Mistral.
pub const STEMS: [&str; 3] = ["model", "diffusion_pytorch_model", "consolidated"];

/// Where a model lies.
#[derive(Debug)]
pub struct Location {
    /// Where the config and the tokenizer are. A file on its own has neither.
    pub folder: Option<PathBuf>,
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub stem: &'static str,
    pub config: &'static str,
    /// Whether the path named one shard of several.
    pub is_partial: bool,
}

/// The files of a folder that hold its model.
pub enum Weights {
    Files(Vec<String>),
    Index(String),
}

pub fn open(path: &Path) -> Result<(Location, Shards)> {
    let mut location = Location {
        folder: None,
        stem: STEMS[0],
        config: CONFIG,
        is_partial: false,
    };
    if !path.metadata().in_file(path)?.is_dir() {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        location.folder = name.starts_with("model").then(|| path.with_file_name("."));
        let is_indexed = location.folder.is_some()
            && name != whole_name(STEMS[0])
            && path.with_file_name(index_name(STEMS[0])).exists();
        location.is_partial = shard_number(&name).map_or(is_indexed, |(.., count)| count > 1);
        return Ok((location, Shards::of_files(&[path.to_owned()])?));
    }
    let folder = match fs::read_to_string(path.join("refs/main")) {
        Ok(commit) if is_commit(commit.trim()) => path.join("snapshots").join(commit.trim()),
        _ => path.to_owned(),
    };
    let entries = folder.read_dir().in_file(&folder)?.flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    let (stem, weights) = choose_weights(&names).in_file(&folder)?;
    let shards = match weights {
        Weights::Index(name) => Shards::of_index(&folder.join(name))?,
        Weights::Files(names) => Shards::of_files(
            &names
                .iter()
                .map(|name| folder.join(name))
                .collect::<Vec<_>>(),
        )?,
    };
    if stem == "consolidated" && folder.join(MISTRAL_CONFIG).exists() {
        location.config = MISTRAL_CONFIG;
    }
    let folder = Some(folder);
    Ok((
        Location {
            folder,
            stem,
            ..location
        },
        shards,
    ))
}

/// Picks among a folder's files as transformers does, which takes a whole file before an index.
pub fn choose_weights(names: &[String]) -> Result<(&'static str, Weights)> {
    for stem in STEMS {
        let [whole, index] = [whole_name(stem), index_name(stem)];
        if names.contains(&whole) {
            return Ok((stem, Weights::Files(vec![whole])));
        }
        if names.contains(&index) {
            return Ok((stem, Weights::Index(index)));
        }
        let shards = names.iter().filter_map(|name| shard_number(name));
        let mut counts = shards
            .filter(|shard| shard.0 == stem)
            .map(|(.., count)| count);
        let Some(count) = counts.next() else { continue };
        if let Some(other) = counts.find(|&other| other != count) {
            bail!(
                "it has shards of {count} and of {other}, and no {index} to choose: remove one set"
            );
        }
        let all = (1..=count).map(|number| shard_name(stem, number, count));
        if let Some(missing) = all.clone().find(|name| !names.contains(name)) {
            bail!(
                NotFound,
                "it has shards with no {index}, and {missing} is missing: fetch it"
            );
        }
        return Ok((stem, Weights::Files(all.collect())));
    }
    let ending = |endings: &[&str]| {
        names
            .iter()
            .find(|name| endings.iter().any(|end| name.ends_with(end)))
    };
    if let Some(name) = ending(&[".safetensors"]) {
        bail!(
            NotFound,
            "it has no model.safetensors and no index of shards: to read {name} alone, name that file"
        );
    } else if let Some(name) = ending(&[".gguf"]) {
        bail!(Unsupported, "it has no safetensors, and {name} is {GGUF}");
    } else if let Some(name) = ending(&[".bin", ".pt", ".pth", ".ckpt"]) {
        bail!(
            Unsupported,
            "it has no safetensors, and {name} is {PYTORCH}"
        );
    } else if let Some(name) = names.iter().find(|name| name.starts_with("models--")) {
        bail!(
            NotFound,
            "it is a hub cache: name one model in it, such as {name}"
        );
    } else if ending(&["snapshots"]).is_some() {
        bail!(
            NotFound,
            "it is a model in a hub cache, with no refs/main: name a folder in its snapshots"
        );
    } else if ending(&["model_index.json"]).is_some() {
        bail!(
            NotFound,
            "it is a diffusers pipeline: name the folder of one part, such as transformer"
        );
    }
    bail!(
        NotFound,
        "it has no model.safetensors and no index of shards"
    );
}

pub fn whole_name(stem: &str) -> String {
    format!("{stem}.safetensors")
}

pub fn index_name(stem: &str) -> String {
    format!("{stem}.safetensors.index.json")
}

pub fn shard_name(stem: &str, number: usize, count: usize) -> String {
    format!("{stem}-{number:05}-of-{count:05}.safetensors")
}

/// The stem, the number and the count in a name from [`shard_name`].
pub fn shard_number(name: &str) -> Option<(&str, usize, usize)> {
    let (rest, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    Some((stem, number.parse().ok()?, count.parse().ok()?))
}

/// A commit becomes the name of a folder, so it must be a hash and never a path.
pub fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
