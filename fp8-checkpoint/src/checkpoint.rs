//! A model on disk.

use std::path::Path;

use fp8_ops::{DType, Device, Tensor};
use serde_json::Value;

use crate::architecture::{is_conv1d, stacks_are_transposed};
use crate::config::Declared;
use crate::error::{Context, bail, ensure};
use crate::files::Shards;
use crate::json::{self, CONFIG_LIMIT, read_json};
use crate::layer::equal_share;
use crate::locate::{self, Location, MODELOPT_CONFIG};
use crate::quantized::{self, Quantized};
use crate::{Layer, Layout, RawTensor, Result};

/// Where a config may hold its quantization, as JSON pointers.
const QUANTIZATION_KEYS: [&str; 3] = [
    "/quantization_config",
    "/text_config/quantization_config",
    "/compression_config",
];

/// An open model. See the [crate's example](crate).
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) location: Location,
    pub(crate) config: Option<Value>,
    pub(crate) declared: Declared,
    pub(crate) shards: Shards,
    /// The FP8 layers and the stacks of experts, in order.
    pub(crate) layers: Vec<String>,
}

impl Checkpoint {
    /// Opens a model folder or a `.safetensors` file. Each layer is checked when it is asked for, so
    /// one that cannot be read does not block the others.
    ///
    /// A file whose name starts with `model` is read under the config beside it. The files are
    /// mapped into memory, so nothing may change or shorten them while the checkpoint is open.
    ///
    /// # Errors
    ///
    /// If a file is missing, truncated, malformed or past its size limit, or the config's layout is
    /// not one of FP8 or needs its activations rotated.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (location, shards) = locate::open(path.as_ref())?;
        let (config, declared) = match &location.folder {
            Some(folder) => read_configs(&folder.join(location.config))?,
            None => (None, Declared::nothing()),
        };
        let layers = quantized::layer_names(&shards);
        Ok(Self {
            location,
            config,
            declared,
            shards,
            layers,
        })
    }

    /// The convention that the config declares.
    pub fn layout(&self) -> Layout {
        self.declared.layout
    }

    /// The folder that holds the config and the tokenizer, unless this is a file on its own.
    pub fn folder(&self) -> Option<&Path> {
        self.location.folder.as_deref()
    }

    /// The config as JSON text, if there is one. As in the file, a number may be `Infinity` or `NaN`.
    pub fn config(&self) -> Option<String> {
        self.config.as_ref().map(json::print)
    }

    /// The names of the quantized layers, without `.weight`. Stacks of experts are not among them.
    pub fn layer_names(&self) -> impl Iterator<Item = &str> {
        self.layers
            .iter()
            .map(String::as_str)
            .filter(|name| !self.is_stack(name))
    }

    /// The names of the quantized tensors that each hold all of a layer's [experts](Self::experts).
    pub fn stack_names(&self) -> impl Iterator<Item = &str> {
        self.layers
            .iter()
            .map(String::as_str)
            .filter(|name| self.is_stack(name))
    }

    pub(crate) fn is_stack(&self, name: &str) -> bool {
        let codes = self
            .shards
            .get(&format!("{name}.weight"))
            .or(self.shards.get(name));
        codes.is_some_and(|codes| codes.shape.len() == 3)
    }

    fn is_layer(&self, name: &str) -> bool {
        self.layers
            .binary_search_by(|layer| layer.as_str().cmp(name))
            .is_ok()
    }

    pub(crate) fn quantized(&self, name: &str) -> Result<Quantized<'_>> {
        if !self.is_layer(name) {
            match self.shards.get(&format!("{name}.weight")) {
                Some(plain) => bail!(NotFound, "`{}` is {}, not FP8", plain.name, plain.dtype),
                None => bail!(NotFound, "there is no tensor `{name}.weight`"),
            }
        }
        Quantized::find(self, name)
    }

    /// Finds an FP8 layer, such as `model.layers.0.mlp.up_proj`. It copies no codes yet.
    ///
    /// # Errors
    ///
    /// If there is no such layer, it is not one matrix of FP8, or a scale is missing or has the
    /// wrong shape.
    pub fn layer(&self, name: &str) -> Result<Layer<'_>> {
        let stored = self.quantized(name)?;
        let (tensor, shape) = (stored.codes.name, stored.codes.shape);
        ensure!(
            stored.count.is_none(),
            InvalidArgument,
            "`{tensor}` is {shape:?}, a stack: call `experts`"
        );
        ensure!(
            shape.len() == 2,
            Unsupported,
            "`{tensor}` is {shape:?}, not a matrix"
        );
        Layer::new(stored, 0, self.dtype())
    }

    /// Finds one projection of each expert, for [`fuse_experts`](crate::fuse_experts).
    ///
    /// `name` is a stack, such as `mlp.experts.down_proj`, or has `*` for the expert's number, as in
    /// `mlp.experts.*.down_proj`. Each view is `[N, K]`, even if the stack is stored transposed.
    ///
    /// # Errors
    ///
    /// If there is no such stack, a number is missing among the experts, and as for
    /// [`layer`](Self::layer).
    pub fn experts(&self, name: &str) -> Result<Vec<Layer<'_>>> {
        let Some((before, after)) = name.split_once('*') else {
            let stored = self.quantized(name)?;
            let Some(count) = stored.count else {
                bail!(
                    InvalidArgument,
                    "`{name}` is one matrix: put `*` for the expert's number"
                );
            };
            return (0..count)
                .map(|index| Layer::new(stored, index, self.dtype()))
                .collect();
        };
        let numbers = (self.shards.under(before.to_owned()))
            .filter_map(|rest| rest.split_once(after)?.0.parse::<usize>().ok());
        let last = numbers.max().unwrap_or(0);
        (0..=last)
            .map(|index| self.layer(&format!("{before}{index}{after}")))
            .collect()
    }

    /// The full names of all tensors.
    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.shards.iter().map(|tensor| tensor.name)
    }

    /// Borrows any tensor as it lies in the file.
    ///
    /// # Errors
    ///
    /// If there is no such tensor.
    pub fn raw(&self, name: &str) -> Result<RawTensor<'_>> {
        match self.shards.get(name) {
            Some(tensor) => Ok(tensor),
            None => bail!(NotFound, "there is no tensor `{name}`"),
        }
    }

    /// Copies a tensor that is not quantized, such as a bias or an embedding, to `device`.
    ///
    /// An FP8 bias or norm becomes f32. `BOOL` becomes u8, and `I8`, `I16`, `U16` and `I64` become i32.
    ///
    /// # Errors
    ///
    /// If there is no such tensor, it is a layer's codes, no dtype holds its values, or the device
    /// has no room.
    pub fn tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        self.plain(name)?.upload(device)
    }

    /// Copies one rank's equal share of a plain tensor along `axis`, as for a parallel embedding.
    ///
    /// # Errors
    ///
    /// If there is no such axis, `rank` is not below `ranks`, or the shares would be unequal; and as
    /// for [`tensor`](Self::tensor).
    pub fn tensor_shard(
        &self,
        name: &str,
        axis: usize,
        rank: usize,
        ranks: usize,
        device: &Device,
    ) -> Result<Tensor> {
        let whole = self.plain(name)?;
        let mut shape = whole.shape.to_vec();
        ensure!(
            axis < shape.len(),
            InvalidArgument,
            "`{name}` is {shape:?}, which has no axis {axis}"
        );
        shape[axis] = equal_share(
            name,
            shape[axis],
            &format!("values along axis {axis}"),
            rank,
            ranks,
        )?;
        let run = shape[axis..].iter().product::<usize>() * whole.dtype.bitsize() / 8;
        let runs: Vec<_> = whole
            .bytes
            .chunks(run.max(1))
            .skip(rank)
            .step_by(ranks)
            .collect();
        RawTensor {
            shape: &shape,
            bytes: &runs.concat(),
            ..whole
        }
        .upload(device)
    }

    fn plain(&self, name: &str) -> Result<RawTensor<'_>> {
        let tensor = self.raw(name)?;
        let layer = [".weight", ".compressed"]
            .iter()
            .find_map(|part| name.strip_suffix(part));
        ensure!(
            !self.is_layer(layer.unwrap_or(name)),
            InvalidArgument,
            "`{name}` is {}, and quantized: call `layer`, `experts` or `raw`",
            tensor.dtype
        );
        Ok(tensor)
    }

    /// One of the config's settings. A multimodal model keeps some only for its text model.
    fn setting(&self, keys: &[&str]) -> Option<&Value> {
        let config = self.config.as_ref()?;
        let places = [config, &config["text_config"]].into_iter();
        places
            .flat_map(|place| keys.iter().map(move |key| &place[key]))
            .find(|value| !value.is_null())
    }

    /// The dtype that the model computes in.
    pub(crate) fn dtype(&self) -> DType {
        match self
            .setting(&["dtype", "torch_dtype"])
            .and_then(Value::as_str)
        {
            Some("float32") => DType::F32,
            Some("float16") => DType::F16,
            _ => DType::BF16,
        }
    }

    /// Whether a layer is a `Conv1D` that is stored as the loader decodes it, which is `[K, N]`.
    pub(crate) fn is_conv1d(&self, name: &str) -> bool {
        self.config.as_ref().is_some_and(|config| {
            config["quantization_config"]["dequantize"] == true && is_conv1d(config, name)
        })
    }

    /// Whether a stack whose matrices are `stored` is `[E, K, N]`.
    pub(crate) fn is_transposed(&self, name: &str, stored: [usize; 2]) -> bool {
        let hidden = self.setting(&["hidden_size"]).and_then(Value::as_u64);
        let last = name
            .trim_end_matches(".weight")
            .rsplit('.')
            .next()
            .unwrap_or(name);
        let is_down = ["down", "output", "w2", "fc2"]
            .iter()
            .any(|start| last.starts_with(start));
        match stored.map(|side| Some(side as u64) == hidden) {
            [true, false] => !is_down,
            [false, true] => is_down,
            _ => self.config.as_ref().is_some_and(stacks_are_transposed),
        }
    }
}

/// Takes out of a config all that declares a quantization.
pub(crate) fn remove_quantization(config: &mut Value) {
    for (parent, key) in QUANTIZATION_KEYS
        .iter()
        .filter_map(|path| path.rsplit_once('/'))
    {
        if let Some(Value::Object(entries)) = config.pointer_mut(parent) {
            entries.remove(key);
        }
    }
}

fn read_configs(path: &Path) -> Result<(Option<Value>, Declared)> {
    let config = read_json(path, CONFIG_LIMIT)?;
    let quantization = (QUANTIZATION_KEYS.iter())
        .filter_map(|key| config.as_ref()?.pointer(key))
        .find(|value| !value.is_null());
    let separate = path.with_file_name(MODELOPT_CONFIG);
    // ModelOpt may list the layers of a mixed model in its own file alone.
    let is_complete =
        |config: &&Value| config["quant_algo"] != "MIXED_PRECISION" || !separate.exists();
    let declared = if let Some(quantization) = quantization.filter(is_complete) {
        Declared::parse(quantization).in_file(path)?
    } else if let Some(quantization) = read_json(&separate, CONFIG_LIMIT)? {
        Declared::modelopt(&quantization).in_file(&separate)?
    } else {
        Declared::nothing()
    };
    Ok((config, declared))
}
