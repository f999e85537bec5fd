//! Sorts a checkpoint's tensors into plain ones and FP8 layers, and loads the layers to the host.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fp8_ops::Device;
use serde_json::Value;

use crate::architecture::{Architecture, Operation};
use crate::linear::fuse_for_gemm;
use crate::names::has_ending;
use crate::quantized::DROPPED;
use crate::{Checkpoint, Experts, Layer, Result, Weight, fuse_experts};

/// A checkpoint, as the plain model that it stands for.
pub struct Contents<'a> {
    pub files: Vec<&'a Path>,
    /// The tensors that are read as they are, biases among them.
    pub plain: Vec<&'a str>,
    /// The FP8 layers and stacks, by the name of the tensor that a plain model has in their place.
    pub quantized: BTreeMap<String, Stored<'a>>,
}

pub struct Stored<'a> {
    pub layer: &'a str,
    /// That of the plain tensor.
    pub shape: Vec<usize>,
    /// Whether the last two axes of `shape` are `[K, N]`.
    pub transposed: bool,
    /// Whether transformers' loader only splits, joins or permutes its rows.
    pub moves_rows: bool,
    /// Whether it is a stack of experts, or the loader puts it into one as it is.
    pub is_expert: bool,
}

pub fn contents(model: &Checkpoint) -> Result<Contents<'_>> {
    let architecture = Architecture::of(model.config.as_ref().unwrap_or(&Value::Null));
    let (mut quantized, mut parts) = (BTreeMap::new(), BTreeSet::new());
    for layer in &model.layers {
        let found = model.quantized(layer)?;
        parts.extend(found.parts().chain([found.codes]).map(|part| part.name));
        let (name, shape) = found.plain_form();
        let operation = architecture.destination(&name).operation;
        let stored = Stored {
            layer,
            shape,
            transposed: found.transposed,
            moves_rows: operation == Operation::Rows,
            is_expert: match found.count {
                Some(_) => matches!(operation, Operation::Rename | Operation::Orient),
                None => operation == Operation::Stack,
            },
        };
        quantized.insert(name, stored);
    }
    let is_plain =
        |name: &&str| !parts.contains(name) && !DROPPED.iter().any(|last| has_ending(name, last));
    Ok(Contents {
        files: model.shards.files.iter().map(|file| &*file.path).collect(),
        plain: model.tensor_names().filter(is_plain).collect(),
        quantized,
    })
}

/// Loads a layer as [`Layer::load_linear`] does, recoded from FNUZ and without its bias.
pub fn load_layer(model: &Checkpoint, name: &str) -> Result<Weight> {
    fuse_for_gemm(&[model.layer(name)?.recode_fnuz()], &Device::cpu())
}

/// Loads one projection of an expert layer. Each of `parts` names a stack, or each expert's layer.
pub fn load_projection(model: &Checkpoint, parts: &[Vec<String>]) -> Result<Experts> {
    let views = |names: &Vec<String>| {
        let views = match &names[..] {
            [stack] if model.is_stack(stack) => model.experts(stack),
            _ => names.iter().map(|name| model.layer(name)).collect(),
        };
        Ok(views?.iter().map(Layer::recode_fnuz).collect())
    };
    let parts = parts.iter().map(views).collect::<Result<Vec<Vec<_>>>>()?;
    fuse_experts(
        &Vec::from_iter(parts.iter().map(Vec::as_slice)),
        &Device::cpu(),
    )
}

/// The values of the tensor that a plain model has in a layer's place.
pub fn decode(model: &Checkpoint, name: &str) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    model.quantized(name)?.decode_as_stored(|values| {
        all.extend_from_slice(values);
        Ok(())
    })?;
    Ok(all)
}
