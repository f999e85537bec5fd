//! Which of a model's other files go with it. All do, but for other copies of the weights, the state
//! of training, and the files of tools such as Git.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use crate::error::Context;
use crate::json::{CONFIG_LIMIT, read_json};
use crate::locate::{CONFIG, MODELOPT_CONFIG};
use crate::{Checkpoint, Result};

/// Formats that hold a whole model, whatever the file is called.
const MODEL_FORMATS: [&str; 15] = [
    "safetensors",
    "pth",
    "ckpt",
    "h5",
    "msgpack",
    "ot",
    "onnx",
    "onnx_data",
    "gguf",
    "tflite",
    "mlmodel",
    "nemo",
    "keras",
    "engine",
    "distcp",
];
/// Formats that may hold anything, such as a model's voices, and the names under which they hold
/// its weights or the state of its training.
const OPEN_FORMATS: [&str; 3] = ["bin", "pt", "npz"];
const WEIGHT_NAMES: [&str; 12] = [
    "model",
    "pytorch_model",
    "diffusion_pytorch_model",
    "openvino_model",
    "consolidated",
    "weights",
    "ggml",
    "checkpoint",
    "optimizer",
    "scheduler",
    "scaler",
    "training_args",
];
/// The starts of the names of folders that hold an export or the state of training.
const OTHER_FOLDERS: [&str; 10] = [
    "checkpoint",
    "global_step",
    "runs",
    "wandb",
    "onnx",
    "openvino",
    "coreml",
    "original",
    "metal",
    "__pycache__",
];

/// Names inside the model's folder, with `/` between their parts.
#[derive(Default)]
pub struct Sorted {
    pub kept: Vec<String>,
    pub left_out: BTreeSet<String>,
}

fn is_weights(name: &str) -> bool {
    let name = name.strip_suffix(".index.json").unwrap_or(name);
    let (start, format) = (
        name.split(['.', '-']).next().unwrap_or(name),
        name.rsplit('.').next().unwrap_or(name),
    );
    MODEL_FORMATS.contains(&format)
        || (OPEN_FORMATS.contains(&format) && WEIGHT_NAMES.contains(&start))
}

fn is_other_folder(name: &str) -> bool {
    name.starts_with('.') || OTHER_FOLDERS.iter().any(|start| name.starts_with(start))
}

/// Sorts the files that are not the model's own weights. `model_type` reads that of a config.
///
/// A subfolder with weights is a part of the model if sentence-transformers numbered it, or its
/// config is of another type, as a speech tokenizer's is. Otherwise it is another copy.
pub fn sort(files: &[String], mut model_type: impl FnMut(&str) -> Value) -> Sorted {
    let with_weights = files
        .iter()
        .filter_map(|file| file.rsplit_once('/'))
        .filter(|(_, name)| is_weights(name));
    let mut copies: BTreeSet<_> = with_weights.map(|(folder, _)| folder).collect();
    copies.retain(|folder| {
        let is_numbered = folder
            .split_once('_')
            .is_some_and(|(number, _)| number.parse::<u8>().is_ok());
        !is_numbered && !folder.split('/').any(is_other_folder) && {
            let own = model_type(&format!("{folder}/{CONFIG}"));
            own.is_null() || own == model_type(CONFIG)
        }
    });
    let mut sorted = Sorted::default();
    for file in files {
        let mut folders = file.match_indices('/').map(|(slash, _)| &file[..slash]);
        let is_left = |folder: &&str| {
            copies.contains(folder) || folder.rsplit('/').next().is_some_and(is_other_folder)
        };
        if let Some(folder) = folders.find(is_left) {
            sorted.left_out.insert(format!("{folder}/"));
        } else if !file.contains('/') && (is_weights(file) || file.starts_with('.'))
            || file.ends_with('/')
        {
            sorted.left_out.insert(file.clone());
        } else {
            sorted.kept.push(file.clone());
        }
    }
    sorted
}

pub fn read_model_type(config: &Path) -> Value {
    read_json(config, CONFIG_LIMIT)
        .ok()
        .flatten()
        .unwrap_or_default()["model_type"]
        .clone()
}

/// Sorts the files beside an open model, apart from those that are written anew.
pub fn of_folder(root: &Path, model: &Checkpoint, destination: &Path) -> Result<Sorted> {
    let (mut folders, mut files) = (vec![String::new()], Vec::new());
    while let Some(folder) = folders.pop() {
        let path = root.join(&folder);
        for entry in path.read_dir().in_file(&path)? {
            let entry = entry.in_file(&path)?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if root.join(&folder).join(&name).is_file() {
                files.push(format!("{folder}{name}"));
            } else if entry
                .path()
                .canonicalize()
                .is_ok_and(|real| real == destination)
            {
                continue;
            } else if entry.file_type().in_file(&path)?.is_dir() && !is_other_folder(&name) {
                folders.push(format!("{folder}{name}/"));
            } else {
                // A link to a folder may lead in a circle, so it is left out with the pipes.
                files.push(format!("{folder}{name}/"));
            }
        }
    }
    let index = crate::locate::index_name(model.location.stem);
    let is_shard = |file: &str| {
        model
            .shards
            .files
            .iter()
            .any(|shard| shard.path.ends_with(file))
    };
    files.retain(|file| {
        !is_shard(file) && ![&index, model.location.config].contains(&file.as_str())
    });
    let mut sorted = sort(&files, |config| read_model_type(&root.join(config)));
    // These describe the weights as they were.
    let stale = sorted.kept.extract_if(.., |file| {
        [CONFIG, MODELOPT_CONFIG].contains(&file.as_str())
    });
    sorted.left_out.extend(stale);
    Ok(sorted)
}
