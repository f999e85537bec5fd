//! An FP8 tensor in a file, with its scales: one matrix, or a stack of experts.

use std::borrow::Cow;
use std::ops::Range;

use fp8_ops::{Format, Granularity};
use safetensors::Dtype;

use crate::config::{BLOCK, Blocks, Scheme};
use crate::error::{Context, bail, ensure};
use crate::files::Shards;
use crate::raw::append_transposed;
use crate::{Activations, Checkpoint, Layout, RawTensor, Result, bitmask, json};

/// Names that only the scales of a weight have. Despite `_inv`, all of them multiply the codes.
const WEIGHT_SCALES: [&str; 4] = [
    "weight_scale",
    "weight_scale_inv",
    "scale_weight",
    "qscale_weight",
];
/// Names that are a weight's scales beside FP8 codes, and may be anything elsewhere.
const BARE_SCALES: [&str; 2] = ["scale", "scale_inv"];
const INPUT_SCALES: [&str; 4] = [
    "input_scale",
    "activation_scale",
    "scale_input",
    "qscale_act",
];
/// What else an FP8 layer may hold that a plain one does not.
const EXTRAS: [&str; 8] = [
    "compressed",
    "bitmask",
    "shape",
    "input_scale_ub",
    "output_scale",
    "weight_zero_point",
    "input_zero_point",
    "comfy_quant",
];
/// The last parts of the names of tensors that belong to no layer, and mean nothing in a plain model:
/// the scales of a quantized attention cache, and ComfyUI's marker.
pub const DROPPED: [&str; 7] = [
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
    "qscale_act",
    "scaled_fp8",
];

/// The rows and the columns of a part of a matrix.
pub type Window = [Range<usize>; 2];

#[derive(Clone, Copy)]
pub struct Quantized<'a> {
    pub name: &'a str,
    pub codes: RawTensor<'a>,
    pub format: Format,
    /// The number of experts, if the tensor is a stack.
    pub count: Option<usize>,
    /// `[N, K]` of one matrix.
    pub shape: [usize; 2],
    /// Whether the file holds each matrix, and its scales, as `[K, N]`.
    pub transposed: bool,
    pub blocks: Blocks,
    /// The rows and columns that share a scale in the file.
    extent: [usize; 2],
    /// `None` if the codes are the values.
    pub scales: Option<RawTensor<'a>>,
    /// Set if `codes` holds only the values that 2:4 pruning kept.
    mask: Option<RawTensor<'a>>,
    scheme: Scheme,
    model: &'a Checkpoint,
}

/// Every layer that has codes or a scale, so that the lack of the other is noticed.
pub fn layer_names(shards: &Shards) -> Vec<String> {
    let layers = shards.iter().filter_map(|tensor| {
        let (layer, last) = tensor.name.rsplit_once('.').unwrap_or_default();
        if WEIGHT_SCALES.contains(&last)
            || last == "bitmask"
            || (last == "scale" && tensor.dtype == Dtype::F8_E8M0)
        {
            return Some(layer);
        }
        // A weight that is a bare parameter, as stacked experts are, has its scales under its own name.
        let is_scaled = |suffix| shards.get(&format!("{}_{suffix}", tensor.name)).is_some();
        let is_fp8 =
            tensor.format().is_some() && !EXTRAS.contains(&last) && !last.ends_with("_scale");
        let is_weight = tensor.shape.len() > 1 && !last.ends_with("bias");
        ((is_fp8 && (is_weight || is_scaled("scale"))) || is_scaled("scale_inv"))
            .then(|| tensor.name.strip_suffix(".weight").unwrap_or(tensor.name))
    });
    let mut layers: Vec<_> = layers.map(str::to_owned).collect();
    layers.sort_unstable();
    layers.dedup();
    layers
}

/// One of a layer's tensors, such as its `bias`.
fn part<'a>(shards: &'a Shards, layer: &str, part: &str) -> Option<RawTensor<'a>> {
    (shards.get(&format!("{layer}.{part}"))).or_else(|| {
        shards
            .get(layer)
            .and_then(|_| shards.get(&format!("{layer}_{part}")))
    })
}

fn weight_scales<'a>(shards: &'a Shards, layer: &str) -> Option<RawTensor<'a>> {
    WEIGHT_SCALES
        .iter()
        .chain(&BARE_SCALES)
        .find_map(|name| part(shards, layer, name))
}

/// Whether a layer may lack scales, as in image models that were simply cast to FP8.
///
/// Anywhere else a missing scale is a fault, and so is a scale under a name that is not known here.
fn may_be_unscaled(model: &Checkpoint, codes: RawTensor) -> bool {
    let shards = &model.shards;
    let module = &codes.name[..codes.name.rfind('.').map_or(0, |dot| dot + 1)];
    let is_scale = |name: &str| {
        name.contains("scale")
            && !name.contains('.')
            && !name.contains("scale_shift")
            && name != "scaled_fp8"
    };
    let has_marker = || {
        shards
            .iter()
            .any(|tensor| tensor.name.ends_with("scaled_fp8"))
    };
    model.layout() == Layout::Undeclared
        && !model.location.is_partial
        && !shards.under(module.to_owned()).any(is_scale)
        && (model
            .layers
            .iter()
            .all(|layer| weight_scales(shards, layer).is_none())
            || has_marker())
}

impl<'a> Quantized<'a> {
    pub fn find(model: &'a Checkpoint, name: &str) -> Result<Self> {
        let schemes = model.declared.schemes(name)?;
        let mut found = schemes.iter().map(|scheme| {
            Self::under(model, name, scheme.clone().about(format_args!("`{name}`"))?)
        });
        let Some(first) = found.next() else {
            bail!("`{name}` is FP8, but no group of the config targets it");
        };
        first.or_else(|error| found.find(Result::is_ok).unwrap_or(Err(error)))
    }

    fn under(model: &'a Checkpoint, name: &str, scheme: Scheme) -> Result<Self> {
        let part = |which| part(&model.shards, name, which);
        if let Some(tag) = part("comfy_quant") {
            let format = &json::parse(tag.bytes).about(format_args!("`{}`", tag.name))?["format"];
            let is_fp8 = format
                .as_str()
                .is_some_and(|format| format.starts_with("float8"));
            ensure!(
                is_fp8,
                Unsupported,
                "`{name}` is tagged {format}, which is not plain FP8"
            );
        }
        let whole = part("weight").or(model.shards.get(name));
        let (codes, mask, count, stored) =
            match (whole, ["compressed", "bitmask", "shape"].map(part)) {
                (Some(codes), _) => match *codes.shape {
                    [count, rows, cols] => (codes, None, Some(count), [rows, cols]),
                    [rows, _, ..] => (codes, None, None, [rows, codes.len() / rows.max(1)]),
                    _ => (codes, None, None, [1, codes.len()]),
                },
                (_, [Some(kept), Some(mask), Some(shape)]) => (
                    kept,
                    Some(mask),
                    None,
                    bitmask::dense_shape(kept, mask, shape)?,
                ),
                (_, [None, None, _]) => bail!("there is no tensor `{name}.weight`"),
                _ => bail!("the sparse layer `{name}` needs `compressed`, `bitmask` and `shape`"),
            };
        let Some(format) = codes.format() else {
            bail!(Unsupported, "`{}` is {}, not FP8", codes.name, codes.dtype);
        };
        ensure!(!codes.bytes.is_empty(), "`{}` is empty", codes.name);
        let scales = weight_scales(&model.shards, name);
        ensure!(
            scales.is_some() || may_be_unscaled(model, codes),
            "`{name}` has no `weight_scale` or `weight_scale_inv`{}",
            if model.location.is_partial {
                " in this shard: name the model's folder"
            } else {
                ""
            }
        );
        let mut found = Self {
            name: &codes.name[..name.len()],
            codes,
            format,
            count,
            shape: stored,
            transposed: false,
            blocks: Blocks::Native(Granularity::PerTensor),
            extent: stored,
            scales,
            mask,
            scheme,
            model,
        };
        let is_transposed = match count {
            Some(_) => model.is_transposed(name, stored),
            None => mask.is_none() && model.is_conv1d(name),
        };
        if is_transposed {
            found = found.transpose();
        }
        scales.map_or(Ok(found), |scales| found.fit(scales))
    }

    /// The same bytes, read with rows and columns exchanged.
    pub fn transpose(mut self) -> Self {
        self.transposed ^= true;
        self.shape.reverse();
        self.extent.reverse();
        self
    }

    /// Works out which codes share each scale, and checks that against the config.
    fn fit(mut self, scales: RawTensor) -> Result<Self> {
        ensure!(
            scales.is_float() || matches!(scales.dtype, Dtype::U8 | Dtype::F8_E8M0),
            "`{}` is {}, but it must be F32, F16 or BF16",
            scales.name,
            scales.dtype
        );
        let own = match (self.count, scales.shape) {
            (Some(count), [first, rest @ ..]) if *first == count => rest,
            (Some(count), shape) if scales.len() != 1 => {
                bail!(
                    "`{}` is {shape:?}, but its first axis must be {count}, the number of experts",
                    scales.name
                )
            }
            (_, shape) => shape,
        };
        let [per_tensor, per_row] =
            [Granularity::PerTensor, Granularity::PerRow].map(Blocks::Native);
        let mut grid = match *own {
            _ if own.iter().all(|&side| side == 1) => [1, 1],
            [length] if self.transposed => [1, length],
            [length] => [length, 1],
            [down, across] | [down, 1, across, 1] => [down, across],
            [down, 1, 1, 1, ..] if scales.len() == down => [down, 1],
            _ => [0, 0],
        };
        if self.transposed {
            grid.reverse();
        }
        // A scale for each output shows which way a stack lies, whatever its architecture says.
        let may_be_per_row = self.scheme.weights.is_none_or(|blocks| blocks == per_row);
        if self.count.is_some() && may_be_per_row && grid[1] > 1 && grid == [1, self.shape[1]] {
            (self, grid) = (self.transpose(), [grid[1], 1]);
        }
        let [rows, cols] = self.shape;
        let fits = |blocks: Blocks| grid == scale_grid([rows, cols], blocks.extent());
        self.blocks = match self.scheme.weights {
            Some(declared) if fits(declared) => declared,
            // One scale can mean only one thing. An FP8 embedding has it beside layers in blocks.
            _ if fits(per_tensor) => per_tensor,
            None if fits(per_row) => per_row,
            // The gate and the up projection of an expert each keep their own scale.
            Some(declared)
                if declared == per_tensor
                    && self.count.is_some()
                    && grid == [2, 1]
                    && rows % 2 == 0 =>
            {
                (self.blocks, self.extent) = (per_row, [rows / 2, cols]);
                return Ok(self);
            }
            Some(declared) => bail!(
                "`{}` is {:?}, but the config gives a weight of {:?} scales of {:?}",
                scales.name,
                scales.shape,
                self.shape,
                scale_grid(self.shape, declared.extent())
            ),
            None => bail!(
                "`{}` is {:?}, and there is no config to give the size of its blocks",
                scales.name,
                scales.shape
            ),
        };
        self.extent = [0, 1].map(|axis| self.blocks.extent()[axis].unwrap_or(self.shape[axis]));
        Ok(self)
    }

    pub fn part(&self, which: &str) -> Option<RawTensor<'a>> {
        part(&self.model.shards, self.name, which)
    }

    /// Every tensor that is a part of the quantized form, and has no place in a plain model.
    pub fn parts(&self) -> impl Iterator<Item = RawTensor<'a>> {
        let names = WEIGHT_SCALES.iter().chain(&INPUT_SCALES).chain(&EXTRAS);
        names.filter_map(|name| self.part(name)).chain(self.scales)
    }

    /// The name and the shape of the tensor that a plain model has in its place.
    pub fn plain_form(&self) -> (String, Vec<usize>) {
        match self.mask {
            Some(_) => (format!("{}.weight", self.name), self.shape.to_vec()),
            None => (self.codes.name.to_owned(), self.codes.shape.to_vec()),
        }
    }

    /// Hands over the values of the [plain form](Self::plain_form) in order, some rows at a time.
    pub fn decode_as_stored(self, mut take: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let layer = if self.transposed {
            self.transpose()
        } else {
            self
        };
        let [rows, cols] = layer.shape;
        for index in 0..layer.count.unwrap_or(1) {
            for start in (0..rows).step_by(BLOCK) {
                take(&layer.decode(index, &[start..rows.min(start + BLOCK), 0..cols])?)?;
            }
        }
        Ok(())
    }

    /// How the input of one matrix is meant to be quantized.
    pub fn activations(&self, index: usize) -> Result<Activations> {
        let scale = INPUT_SCALES.into_iter().find_map(|name| self.part(name));
        let scale = match (self.scheme.activations, scale) {
            (None, Some(scale)) => scale,
            (_, Some(scale)) if self.scheme.weights.is_none() => scale,
            (Some(declared), _) => return Ok(declared),
            (None, None) => bail!(
                "`{}` has static activations, but no `input_scale`",
                self.name
            ),
        };
        let (name, length) = (scale.name, scale.len());
        ensure!(
            length == 1 || Some(length) == self.count,
            "`{name}` is {:?}, but it must be one value for each matrix",
            scale.shape
        );
        let mut values = Vec::new();
        scale.read_f32(0..length, &mut values)?;
        let value = values[index % length];
        ensure!(
            value.is_finite() && value > 0.0,
            "`{name}` is {value}, but it must be positive and finite"
        );
        Ok(Activations::Static(value))
    }

    /// Appends a window of the codes of one matrix, with a sparse layer's zeros put back.
    pub fn append_codes(&self, index: usize, window: &Window, out: &mut Vec<u8>) -> Result<()> {
        let ([rows, cols], [height, width], start) = (window.clone(), self.shape, out.len());
        let matrix = &self.codes.bytes[index * height * width..];
        if self.transposed {
            append_transposed(matrix, height, window.clone(), out);
        } else {
            for row in rows.clone() {
                let whole_row = match self.mask {
                    Some(mask) => Cow::Owned(bitmask::expand_row(self.codes, mask, row)?),
                    None => Cow::Borrowed(&matrix[row * width..][..width]),
                };
                out.extend_from_slice(&whole_row[cols.clone()]);
            }
        }
        let mut read = rows.zip(out[start..].chunks(cols.len()));
        match read.find(|(_, codes)| !all_finite(codes, self.format)) {
            Some((row, _)) => bail!(
                "`{}` holds NaN or an infinity in row {row}",
                self.codes.name
            ),
            None => Ok(()),
        }
    }

    /// Appends the scales that one row of a matrix has over some columns.
    pub fn append_scales(
        &self,
        index: usize,
        row: usize,
        cols: &Range<usize>,
        out: &mut Vec<f32>,
    ) -> Result<()> {
        let Some(scales) = self.scales else {
            out.push(1.0);
            return Ok(());
        };
        let [down, across] = scale_grid(self.shape, self.extent.map(Some));
        // All the experts may share one scale.
        let first = index * down * across % scales.len();
        let (row, start) = (row / self.extent[0], out.len());
        for col in cols.start / self.extent[1]..cols.end.div_ceil(self.extent[1]) {
            let place = first
                + if self.transposed {
                    col * down + row
                } else {
                    row * across + col
                };
            scales.read_f32(place..place + 1, out)?;
        }
        match out[start..].iter().find(|scale| !scale.is_finite()) {
            Some(bad) => bail!("`{}` holds {bad}, but scales must be finite", scales.name),
            None => Ok(()),
        }
    }

    /// The real values of a window that starts on a block.
    pub fn decode(&self, index: usize, window: &Window) -> Result<Vec<f32>> {
        let ([rows, cols], mut codes, mut scales) = (window, Vec::new(), Vec::new());
        self.append_codes(index, window, &mut codes)?;
        let mut values = vec![0.0; codes.len()];
        self.format.decode_slice(&codes, &mut values);
        for (row, values) in rows.clone().zip(values.chunks_mut(cols.len())) {
            scales.clear();
            self.append_scales(index, row, cols, &mut scales)?;
            for (values, scale) in values.chunks_mut(self.extent[1]).zip(&scales) {
                values.iter_mut().for_each(|value| *value *= scale);
            }
        }
        let is_finite = values
            .iter()
            .fold(true, |finite, value| finite & value.is_finite());
        ensure!(
            is_finite,
            "`{}` overflows f32 under its scales",
            self.codes.name
        );
        Ok(values)
    }
}

/// The rows and columns of the scales of a matrix.
pub fn scale_grid(shape: [usize; 2], extent: [Option<usize>; 2]) -> [usize; 2] {
    [0, 1].map(|axis| extent[axis].map_or(1, |block| shape[axis].div_ceil(block)))
}

pub fn all_finite(codes: &[u8], format: Format) -> bool {
    // The codes that are not finite are those that have `pattern` under `mask`.
    let (mask, pattern) = match format {
        Format::E4M3 => (0x7F, 0x7F),
        Format::E5M2 => (0x7C, 0x7C),
        _ => (0xFF, 0x80),
    };
    // Without an early exit, the loop vectorizes.
    codes
        .iter()
        .fold(true, |finite, code| finite & (code & mask != pattern))
}
