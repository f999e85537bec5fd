//! Writes a model folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use fp8_ops::{DType, Format, Granularity, ScaledTensorRef, TensorRef};
use fp8_sparse::{SparseWeightRef, decompress};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::architecture::{Architecture, Operation};
use crate::checkpoint::remove_quantization;
use crate::config::BLOCK;
use crate::declare::{Declaration, Scheme, Written};
use crate::error::{Context, bail, ensure};
use crate::locate::{CONFIG, STEMS, index_name, shard_name, whole_name};
use crate::output::{Planned, ShardWriter, write_file};
use crate::quantized::{all_finite, scale_grid};
use crate::staging::Staging;
use crate::{Activations, Checkpoint, Layout, RawTensor, Result, json};

const DEFAULT_SHARD_BYTES: usize = 5_000_000_000;

/// Tensors that go into one shard together, and the function that makes them when their turn comes.
struct Entry<'a> {
    tensors: Vec<Planned>,
    fill: Fill<'a>,
}

type Fill<'a> = Box<dyn FnOnce(&mut ShardWriter) -> Result<()> + 'a>;
type Download = fn(TensorRef) -> Result<Vec<u8>>;

/// Gathers a model's tensors, and [writes](Self::write) them as a folder that transformers loads.
///
/// It only borrows them, from any device, and copies one at a time to the host as it writes. A bias
/// is a plain [`tensor`](Self::tensor) named `LAYER.bias`.
///
/// ```
/// use fp8_checkpoint::{Activations, Checkpoint, Layout, Writer};
/// use fp8_ops::{Device, Format, Granularity, Tensor, quantize};
///
/// let values = Tensor::from_slice(&Device::cpu(), &[0.5_f32; 256], [16, 16])?;
/// let weight = quantize(&values, Format::E4M3, Granularity::PerRow)?;
///
/// let mut writer = Writer::new(Layout::CompressedTensors, r#"{"model_type": "llama"}"#)?;
/// writer.tensor("model.embed_tokens.weight", &values)?;
/// writer.layer("model.layers.0.mlp.up_proj", &weight, Activations::Static(0.25))?;
/// # let scratch = tempfile::tempdir().unwrap();
/// # let folder = scratch.path().join("model");
/// for warning in writer.write(&folder)? {
///     eprintln!("warning: {warning}");
/// }
/// assert_eq!(Checkpoint::open(&folder)?.layer_names().count(), 1);
/// # Ok::<(), fp8_checkpoint::Error>(())
/// ```
pub struct Writer<'a> {
    layout: Layout,
    pub(crate) config: Option<Value>,
    pub(crate) architecture: Architecture,
    shards: Vec<Vec<Entry<'a>>>,
    shard_bytes: usize,
    last_shard_bytes: usize,
    names: BTreeSet<String>,
    layers: BTreeMap<String, Written>,
    /// The plain tensors that have two axes or more, and so may be a module's weight.
    matrices: Vec<String>,
    replace: bool,
    pub(crate) stem: &'static str,
    pub(crate) config_name: &'static str,
    /// Files to copy, by their names in the model.
    pub(crate) copies: Vec<(String, PathBuf)>,
    /// Is told the size of each tensor that has been written.
    pub(crate) progress: Box<dyn Fn(usize)>,
}

impl<'a> Writer<'a> {
    /// Starts a model with the JSON text of its `config.json`, whose quantization it will replace.
    /// A model with no FP8 layer may have the layout [`Undeclared`](Layout::Undeclared).
    ///
    /// # Errors
    ///
    /// If the layout is ModelOpt's or `fbgemm_fp8`, or `config` is not a JSON object.
    pub fn new(layout: Layout, config: &str) -> Result<Self> {
        ensure!(
            matches!(
                layout,
                Layout::CompressedTensors | Layout::Fp8 | Layout::Undeclared
            ),
            Unsupported,
            "Writer::new: `layout` is {layout}, but only compressed-tensors and fp8 can be written"
        );
        let config = json::parse(config.as_bytes()).about("Writer::new: `config`")?;
        Ok(Self::with_config(layout, Some(config)))
    }

    pub(crate) fn with_config(layout: Layout, mut config: Option<Value>) -> Self {
        config.iter_mut().for_each(remove_quantization);
        Self {
            layout,
            architecture: Architecture::of(config.as_ref().unwrap_or(&Value::Null)),
            config,
            shards: vec![Vec::new()],
            shard_bytes: DEFAULT_SHARD_BYTES,
            last_shard_bytes: 0,
            names: BTreeSet::from(["__metadata__".to_owned()]),
            layers: BTreeMap::new(),
            matrices: Vec::new(),
            replace: false,
            stem: STEMS[0],
            config_name: CONFIG,
            copies: Vec::new(),
            progress: Box::new(|_| ()),
        }
    }

    /// From now on, starts a new shard rather than let one pass `bytes`, which is 5 GB by default.
    /// A layer is never split.
    #[must_use]
    pub fn shard_bytes(mut self, bytes: usize) -> Self {
        self.shard_bytes = bytes;
        self
    }

    /// Lets [`write`](Self::write) replace a folder that is empty, or holds a model and nothing else.
    #[must_use]
    pub fn replace(mut self, replace: bool) -> Self {
        self.replace = replace;
        self
    }

    /// Adds a tensor that is not quantized, under its full name.
    ///
    /// # Errors
    ///
    /// If the name is taken.
    pub fn tensor(&mut self, name: &str, tensor: impl Into<TensorRef<'a>>) -> Result<()> {
        let tensor = tensor.into();
        let (dtype, read): (_, Download) = match tensor.dtype() {
            DType::F32 => (Dtype::F32, download::<f32>),
            DType::F16 => (Dtype::F16, download::<fp8_ops::f16>),
            DType::BF16 => (Dtype::BF16, download::<fp8_ops::bf16>),
            DType::U8 => (Dtype::U8, download::<u8>),
            DType::U32 => (Dtype::U32, download::<u32>),
            DType::U64 => (Dtype::U64, download::<u64>),
            DType::I32 => (Dtype::I32, download::<i32>),
            DType::I64 => (Dtype::I64, download::<i64>),
            other => bail!(
                InvalidArgument,
                "`{name}` is {other}: add it with its scales by `layer`, or else by `raw`"
            ),
        };
        let planned = Planned::new(name, dtype, &tensor.shape());
        self.plain(planned, move |shard| shard.write(&read(tensor)?))
    }

    /// Adds a tensor's bytes as they are, under the name that it has.
    ///
    /// # Errors
    ///
    /// If the name is taken.
    pub fn raw(&mut self, tensor: RawTensor<'a>) -> Result<()> {
        let planned = Planned::new(tensor.name, tensor.dtype, tensor.shape);
        self.plain(planned, move |shard| shard.write(tensor.bytes))
    }

    /// Adds an `[N, K]` weight as `NAME.weight`, with its scales and any static scale of its input.
    ///
    /// compressed-tensors lets each layer have its own scheme. In the `fp8` layout, all have 128×128
    /// blocks with activations in 1×128 blocks, or all have one scale with activations per token.
    ///
    /// # Errors
    ///
    /// - The name is taken, or the weight is not a matrix of E4M3.
    /// - The layout cannot declare the scheme.
    /// - transformers would not read the layer rightly, as with a head, a router or a tied weight.
    ///   The kind is [`Unsupported`](crate::ErrorKind::Unsupported), and you can add it plain instead.
    pub fn layer(
        &mut self,
        name: &str,
        weight: impl Into<ScaledTensorRef<'a>>,
        activations: Activations,
    ) -> Result<()> {
        let weight = weight.into();
        let scheme = Scheme {
            weights: weight.granularity(),
            activations,
        };
        let shape = self.check_codes(name, weight.codes().dtype(), &weight.shape(), 2)?;
        self.quantized(name, None, shape, scheme, move |shard| {
            write_parts(weight.codes(), weight.scales(), shard)
        })
    }

    /// Adds a 2:4 sparse weight as a [`layer`](Self::layer) with its zeros, which any loader reads, and
    /// which [`load_sparse`](crate::Layer::load_sparse) compresses again.
    ///
    /// # Errors
    ///
    /// As for [`layer`](Self::layer).
    pub fn sparse_layer(
        &mut self,
        name: &str,
        weight: impl Into<SparseWeightRef<'a>>,
        activations: Activations,
    ) -> Result<()> {
        let weight = weight.into();
        let scheme = Scheme {
            weights: weight.granularity(),
            activations,
        };
        let shape = self.check_codes(name, weight.format().into(), &weight.shape(), 2)?;
        self.quantized(name, None, shape, scheme, move |shard| {
            let dense = decompress(weight)?;
            write_parts(dense.codes(), dense.scales(), shard)
        })
    }

    /// Adds one projection of all of a layer's experts, with the codes and scales of [`Experts`](crate::Experts).
    ///
    /// With `*` for the expert's number, as in `mlp.experts.*.up_proj`, each expert becomes a layer
    /// of its own, as most architectures store them. Otherwise they are written as one stack, which
    /// transformers takes only with 128×128 blocks in the `fp8` layout.
    ///
    /// # Errors
    ///
    /// If `codes` is not `[E, N, K]`, or `scales` is not f32 with a grid for each expert; and as for
    /// [`layer`](Self::layer). Then none of the experts has been added.
    pub fn experts(
        &mut self,
        name: &str,
        codes: impl Into<TensorRef<'a>>,
        scales: impl Into<TensorRef<'a>>,
        granularity: Granularity,
        activations: Activations,
    ) -> Result<()> {
        let (codes, scales, scheme) = (
            codes.into(),
            scales.into(),
            Scheme {
                weights: granularity,
                activations,
            },
        );
        let shape @ [rows, cols] = self.check_codes(name, codes.dtype(), &codes.shape(), 3)?;
        let (count, [down, across]) = (
            codes.shape()[0],
            scale_grid(shape, granularity.block_extent()),
        );
        ensure!(
            scales.dtype() == DType::F32 && scales.shape() == [count, down, across],
            InvalidArgument,
            "`{name}`: `scales` is {} of {}, but it must be {count}×{down}×{across} of f32",
            scales.shape(),
            scales.dtype()
        );
        if !name.contains('*') {
            return self.quantized(name, Some(count), shape, scheme, move |shard| {
                write_parts(codes, scales, shard)
            });
        }
        let (codes, scales) = (
            codes.reshape([count * rows, cols])?,
            scales.reshape([count * down, across])?,
        );
        let names: Vec<_> = (0..count)
            .map(|index| name.replacen('*', &index.to_string(), 1))
            .collect();
        names
            .iter()
            .try_for_each(|name| self.check_free(&format!("{name}.weight")))?;
        for (index, name) in names.iter().enumerate() {
            let codes = codes.slice_rows(index * rows..(index + 1) * rows)?;
            let scales = scales.slice_rows(index * down..(index + 1) * down)?;
            self.quantized(name, None, shape, scheme, move |shard| {
                write_parts(codes, scales, shard)
            })?;
        }
        Ok(())
    }

    /// Adds a plain tensor whose bytes `fill` will write.
    pub(crate) fn plain(
        &mut self,
        planned: Planned,
        fill: impl FnOnce(&mut ShardWriter) -> Result<()> + 'a,
    ) -> Result<()> {
        let (name, is_matrix) = (planned.name.clone(), planned.shape.len() > 1);
        let subject = name.clone();
        self.add(vec![planned], move |shard| {
            shard.start(&subject).and_then(|()| fill(shard))
        })?;
        self.matrices.extend(is_matrix.then_some(name));
        Ok(())
    }

    /// Adds a layer, or a stack of `count` experts. `fill` will write the codes and return the scales.
    pub(crate) fn quantized(
        &mut self,
        name: &str,
        count: Option<usize>,
        shape: [usize; 2],
        mut scheme: Scheme,
        fill: impl FnOnce(&mut ShardWriter) -> Result<Vec<f32>> + 'a,
    ) -> Result<()> {
        let codes = if count.is_some() {
            name.to_owned()
        } else {
            format!("{name}.weight")
        };
        let mut input_scale = None;
        if let Activations::Static(scale) = &mut scheme.activations {
            ensure!(
                scale.is_finite() && *scale > 0.0,
                InvalidArgument,
                "`{name}`: its static scale is {scale}, but it must be positive and finite"
            );
            input_scale = Some(std::mem::replace(scale, 1.0));
        }
        let destination = self.architecture.destination(&codes);
        ensure!(
            count.is_none() || !destination.loses_scales,
            InvalidArgument,
            "`{name}` would be renamed without its scales when loaded: call it `{}`",
            destination.tensor
        );
        let layer = Written {
            destination,
            scheme,
            shape,
            is_stack: count.is_some(),
        };
        self.check_scheme(&layer).about(format_args!("`{name}`"))?;

        let is_fp8 = self.layout == Layout::Fp8;
        let grid = match scheme.weights {
            Granularity::PerTensor if !is_fp8 => vec![1],
            // The loader joins the scales of an expert's gate and up along their first axis.
            Granularity::PerTensor if layer.destination.operation != Operation::Stack => vec![],
            granularity => scale_grid(shape, granularity.block_extent()).to_vec(),
        };
        let stacked = |shape: &[usize]| count.iter().chain(shape).copied().collect::<Vec<_>>();
        let scales = format!("{codes}_{}", if is_fp8 { "scale_inv" } else { "scale" });
        let input = input_scale.map(|scale| (format!("{name}.input_scale"), scale));
        let mut planned = vec![
            Planned::new(&codes, Dtype::F8_E4M3, &stacked(&shape)),
            Planned::new(&scales, Dtype::F32, &stacked(&grid)),
        ];
        planned.extend(
            input
                .iter()
                .map(|(name, _)| Planned::new(name, Dtype::F32, &[1])),
        );
        self.add(planned, move |shard| {
            shard.start(&codes)?;
            let values = fill(shard).about(format_args!("`{codes}`"))?;
            ensure!(
                values.iter().all(|scale| scale.is_finite()),
                "`{codes}` holds NaN or an infinity"
            );
            shard.start(&scales)?;
            shard.write(bytemuck::cast_slice(&values))?;
            input.map_or(Ok(()), |(name, scale)| {
                shard
                    .start(&name)
                    .and_then(|()| shard.write(&scale.to_le_bytes()))
            })
        })?;
        self.layers.insert(name.to_owned(), layer);
        Ok(())
    }

    /// Returns the `[N, K]` of a caller's codes.
    fn check_codes(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        axes: usize,
    ) -> Result<[usize; 2]> {
        ensure!(
            dtype == DType::E4M3 && shape.len() == axes && !shape.contains(&0),
            InvalidArgument,
            "`{name}` is {shape:?} of {dtype}, but it must be E4M3, with {axes} axes and not empty"
        );
        ensure!(
            !self.architecture.is_conv1d(name),
            Unsupported,
            "`{name}` is a Conv1D, whose weight is stored as [K, N]: add it as a plain tensor"
        );
        Ok([shape[axes - 2], shape[axes - 1]])
    }

    fn check_scheme(&self, layer: &Written) -> Result<()> {
        use {Activations::*, Granularity::*};
        let (
            layout,
            Scheme {
                weights,
                activations,
            },
        ) = (self.layout, layer.scheme);
        let is_declarable = match (layout, weights, activations) {
            (_, FirstAxis | Group128x1, _) => false,
            (Layout::Fp8, Block128x128, Dynamic(Group1x128)) => true,
            (Layout::Fp8, PerTensor, Dynamic(PerRow)) => !layer.is_stack,
            (Layout::CompressedTensors, Group1x128, _) if !layer.shape[1].is_multiple_of(BLOCK) => {
                false
            }
            (
                Layout::CompressedTensors,
                _,
                Unquantized | Static(_) | Dynamic(PerTensor | PerRow | Group1x128),
            ) => true,
            _ => false,
        };
        ensure!(
            is_declarable,
            Unsupported,
            "the layout {layout} cannot declare {:?} scaled {weights} with {activations:?} activations",
            layer.shape
        );
        let first = self
            .layers
            .values()
            .next()
            .map_or(weights, |first| first.scheme.weights);
        ensure!(
            layout != Layout::Fp8 || first == weights,
            Unsupported,
            "it is scaled {weights} and another layer {first}, but only compressed-tensors can mix schemes"
        );
        if let Some(obstacle) =
            self.architecture
                .obstacle(&layer.destination, layout, layer.is_stack)
        {
            bail!(Unsupported, "it is {obstacle}: add it as a plain tensor");
        }
        ensure!(
            !layer.destination.needs_row_scales(layout, weights),
            Unsupported,
            "it is scaled {weights}, but transformers rearranges it, and then needs a scale for each row"
        );
        Ok(())
    }

    fn check_free(&self, name: &str) -> Result<()> {
        ensure!(
            !self.names.contains(name),
            InvalidArgument,
            "the name `{name}` is taken by another tensor"
        );
        Ok(())
    }

    fn add(
        &mut self,
        tensors: Vec<Planned>,
        fill: impl FnOnce(&mut ShardWriter) -> Result<()> + 'a,
    ) -> Result<()> {
        tensors
            .iter()
            .try_for_each(|tensor| self.check_free(&tensor.name))?;
        self.names
            .extend(tensors.iter().map(|tensor| tensor.name.clone()));
        let bytes: usize = tensors.iter().map(Planned::bytes).sum();
        if self.last_shard_bytes + bytes > self.shard_bytes {
            self.end_shard();
        }
        self.last_shard_bytes += bytes;
        let shard = self.shards.last_mut().expect("there is always a shard");
        shard.push(Entry {
            tensors,
            fill: Box::new(fill),
        });
        Ok(())
    }

    pub(crate) fn end_shard(&mut self) {
        self.shards.push(Vec::new());
        self.last_shard_bytes = 0;
    }

    /// The tensors of each layer or plain tensor so far, in the order that they were added.
    pub(crate) fn planned(&self) -> impl Iterator<Item = &[Planned]> {
        self.shards.iter().flatten().map(|entry| &entry.tensors[..])
    }

    /// The size of all the tensors so far.
    pub(crate) fn bytes(&self) -> usize {
        self.planned().flatten().map(Planned::bytes).sum()
    }

    /// Puts the quantization into the config, and returns the warnings about it.
    pub(crate) fn declare(&mut self) -> Result<Vec<String>> {
        let Some(config) = self.config.as_mut().filter(|_| !self.layers.is_empty()) else {
            return Ok(Vec::new());
        };
        let layers = self.layers.values().map(|layer| &layer.destination);
        self.architecture
            .check_loadable(self.layout, layers, &self.names)?;
        let plain = self.matrices.iter().filter_map(|name| {
            let destination = self.architecture.destination(name);
            let module = match name.rsplit_once('.') {
                Some((module, last)) if last == "weight" || destination.is_experts() => module,
                _ => name,
            };
            destination.is_weight().then_some((module, destination))
        });
        let declaration = Declaration {
            layout: self.layout,
            architecture: &self.architecture,
            layers: &self.layers,
            plain: plain.collect(),
        };
        config["quantization_config"] = declaration.config()?;
        Ok(declaration.warnings(config))
    }

    /// Writes the folder, which appears whole or not at all. Returns warnings for the user: that the
    /// architecture is unverified, or that some loader refuses or misreads this model.
    ///
    /// # Errors
    ///
    /// - `folder` exists and may not be [replaced](Self::replace), or cannot be written.
    /// - There are no tensors, or a code or a scale is NaN or infinite.
    /// - Layers that load into one module, as experts do, are not quantized alike.
    /// - transformers fails on this architecture in this layout, whatever is quantized.
    /// - [`Checkpoint`] would not read the model back, as when a header passes its limit.
    pub fn write(mut self, folder: impl AsRef<Path>) -> Result<Vec<String>> {
        let (destination, warnings, total) = (folder.as_ref(), self.declare()?, self.bytes());
        self.shards.retain(|entries| !entries.is_empty());
        let count = self.shards.len();
        ensure!(
            count > 0,
            InvalidArgument,
            "{}: there is no tensor to write",
            destination.display()
        );
        let mut others: BTreeSet<_> = self
            .copies
            .iter()
            .map(|(name, _)| PathBuf::from(name))
            .collect();
        others.extend(self.config.iter().map(|_| self.config_name.into()));
        let staging = Staging::new(destination, self.replace.then_some(others))?;
        let folder = staging.folder();

        let mut weight_map = BTreeMap::new();
        for (number, entries) in (1..).zip(self.shards) {
            let name = if count == 1 {
                whole_name(self.stem)
            } else {
                shard_name(self.stem, number, count)
            };
            let planned: Vec<_> = entries.iter().flat_map(|entry| &entry.tensors).collect();
            weight_map.extend(
                planned
                    .iter()
                    .map(|tensor| (tensor.name.clone(), name.clone())),
            );
            let shown = destination.join(&name);
            let mut shard = ShardWriter::create(&folder.join(name), planned).in_file(&shown)?;
            for entry in entries {
                (entry.fill)(&mut shard).about(format_args!("making {}", shown.display()))?;
                (self.progress)(entry.tensors.iter().map(Planned::bytes).sum());
            }
            shard.finish().in_file(&shown)?;
        }
        if count > 1 {
            let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
            write_file(
                &folder,
                &index_name(self.stem),
                json::print(&index).as_bytes(),
            )?;
        }
        if let Some(config) = &self.config {
            write_file(&folder, self.config_name, json::print(config).as_bytes())?;
        }
        for (name, source) in &self.copies {
            write_file(&folder, name, fs::File::open(source).in_file(source)?)?;
        }
        let subject = format_args!(
            "{} is not written, as it could not be read back",
            destination.display()
        );
        read_back(&folder).about(subject)?;
        staging.commit()?;
        Ok(warnings)
    }
}

impl fmt::Debug for Writer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Writer({}, {} FP8 layers, {} bytes)",
            self.layout,
            self.layers.len(),
            self.bytes()
        )
    }
}

fn read_back(folder: &Path) -> Result<()> {
    let model = Checkpoint::open(folder)?;
    model
        .layers
        .iter()
        .try_for_each(|name| model.quantized(name)?.activations(0).map(drop))
}

fn download<T: fp8_ops::Element + bytemuck::Pod>(tensor: TensorRef) -> Result<Vec<u8>> {
    Ok(bytemuck::cast_slice(&tensor.to_vec::<T>()?).to_vec())
}

fn write_parts(codes: TensorRef, scales: TensorRef, shard: &mut ShardWriter) -> Result<Vec<f32>> {
    let codes = codes.to_vec::<u8>()?;
    ensure!(all_finite(&codes, Format::E4M3), "it holds NaN");
    shard.write(&codes)?;
    Ok(scales.to_vec()?)
}
