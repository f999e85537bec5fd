//! One FP8 layer in a file, or a part of it.

use std::fmt;
use std::ops::Range;

use fp8_ops::{DType, Format, Granularity};

use crate::error::{bail, ensure};
use crate::stored::Stored;
use crate::{Activations, Checkpoint, Result, bitmask};

/// Despite the second name, both multiply the codes.
pub(crate) const WEIGHT_SCALES: [&str; 2] = ["weight_scale", "weight_scale_inv"];
pub(crate) const INPUT_SCALES: [&str; 2] = ["input_scale", "activation_scale"];
const AXES: [&str; 2] = ["rows", "columns"];

/// A view of a layer's `[N, K]` weight. Slice it, then [`load`](Self::load) or
/// [`fuse`](crate::fuse) it: only the part that is left is read.
#[derive(Clone)]
pub struct Layer<'a> {
    pub(crate) codes: Stored<'a>,
    /// Set if `codes` holds only the values that 2:4 pruning kept.
    pub(crate) mask: Option<Stored<'a>>,
    pub(crate) scales: Stored<'a>,
    pub(crate) bias: Option<Stored<'a>>,
    pub(crate) whole: [usize; 2],
    pub(crate) window: [Range<usize>; 2],
    pub(crate) original: DType,
    format: Format,
    granularity: Granularity,
    activations: Activations,
}

impl<'a> Layer<'a> {
    pub(crate) fn find(model: &'a Checkpoint, name: &str) -> Result<Self> {
        let part = |part: &str| model.shards.get(&format!("{name}.{part}"));
        let (codes, mask, whole) = match ["weight", "compressed", "bitmask", "shape"].map(part) {
            [Some(codes), ..] => match *codes.shape {
                [rows, cols] => (codes, None, [rows, cols]),
                _ => bail!("`{}` is {:?}, not a matrix", codes.name, codes.shape),
            },
            [_, Some(kept), Some(mask), Some(shape)] => {
                (kept, Some(mask), bitmask::dense_shape(kept, mask, shape)?)
            }
            [_, None, None, _] => bail!("there is no tensor `{name}.weight`"),
            _ => bail!("the sparse layer `{name}` needs `compressed`, `bitmask` and `shape`"),
        };
        let Some(format) = codes.format() else {
            bail!("`{}` is {}, not FP8", codes.name, codes.dtype);
        };
        ensure!(!codes.bytes.is_empty(), "`{}` is empty", codes.name);
        let Some(scales) = WEIGHT_SCALES.into_iter().find_map(part) else {
            bail!("`{name}` has no `weight_scale` or `weight_scale_inv`");
        };
        let Some(scheme) = model.declared.scheme(name) else {
            bail!("`{name}` is FP8, but no group of the config targets it");
        };
        let granularity = match (scheme.weights, scales.shape) {
            (Some(declared), _) => declared,
            (None, [] | [1] | [1, 1]) => Granularity::PerTensor,
            (None, [rows] | [rows, 1]) if *rows == whole[0] => Granularity::PerRow,
            (None, shape) => bail!(
                "`{}` is {shape:?}, and there is no config to give the size of its blocks",
                scales.name
            ),
        };
        check_scales(scales, whole, granularity)?;
        let input_scale = INPUT_SCALES.into_iter().find_map(part);
        let activations = match (scheme.activations, input_scale) {
            (None, Some(scale)) => static_scale(scale)?,
            (_, Some(scale)) if scheme.weights.is_none() => static_scale(scale)?,
            (Some(declared), _) => declared,
            (None, None) => bail!("`{name}` has static activations, but no `input_scale`"),
        };
        Ok(Self {
            codes,
            mask,
            scales,
            bias: part("bias"),
            whole,
            window: whole.map(|length| 0..length),
            original: model.dtype(),
            format,
            granularity,
            activations,
        })
    }

    /// The layer's name, without `.weight`.
    pub fn name(&self) -> &'a str {
        self.codes.name.rsplit_once('.').unwrap_or_default().0
    }

    /// The rows and columns of this view: its outputs and its inputs.
    pub fn shape(&self) -> [usize; 2] {
        self.window.each_ref().map(Range::len)
    }

    /// The format of the codes.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Which codes share a scale.
    pub fn granularity(&self) -> Granularity {
        self.granularity
    }

    /// How the layer's input is meant to be quantized.
    pub fn activations(&self) -> Activations {
        self.activations
    }

    /// Makes a layer in one of AMD's FNUZ formats load in NVIDIA's format of the same width. Any
    /// other layer stays as it is.
    ///
    /// The scales are kept, and so is each code's value unless it is subnormal in the new format.
    /// Then it loses its last bit: it moves by at most 2⁻¹⁰ in E4M3, where the largest is 240.
    #[must_use]
    pub fn recode_fnuz(&self) -> Self {
        let format = match self.format {
            Format::E4M3Fnuz => Format::E4M3,
            Format::E5M2Fnuz => Format::E5M2,
            other => other,
        };
        Self {
            format,
            ..self.clone()
        }
    }

    /// Keeps some rows of this view.
    ///
    /// # Errors
    ///
    /// If the range is empty, out of bounds, or starts inside a block of scales.
    pub fn slice_rows(&self, rows: Range<usize>) -> Result<Self> {
        self.slice(0, rows)
    }

    /// Keeps some columns of this view.
    ///
    /// # Errors
    ///
    /// As for [`slice_rows`](Self::slice_rows).
    pub fn slice_cols(&self, cols: Range<usize>) -> Result<Self> {
        self.slice(1, cols)
    }

    /// Keeps one rank's equal share of the rows, as for q, k, v, gate and up.
    ///
    /// # Errors
    ///
    /// If `rank` is not below `ranks`, or the shares would be unequal or split a block of scales.
    pub fn shard_rows(&self, rank: usize, ranks: usize) -> Result<Self> {
        self.shard(0, rank, ranks)
    }

    /// Keeps one rank's equal share of the columns, as for the output and down projections.
    ///
    /// # Errors
    ///
    /// As for [`shard_rows`](Self::shard_rows).
    pub fn shard_cols(&self, rank: usize, ranks: usize) -> Result<Self> {
        self.shard(1, rank, ranks)
    }

    fn shard(&self, axis: usize, rank: usize, ranks: usize) -> Result<Self> {
        let (name, length) = (self.name(), self.shape()[axis]);
        ensure!(rank < ranks, "`{name}`: rank {rank} is not one of {ranks}");
        ensure!(
            length.is_multiple_of(ranks),
            "`{name}`: {length} {} do not divide among {ranks} ranks",
            AXES[axis]
        );
        let share = length / ranks;
        if ranks > 1 {
            // Rank 0's shard always starts on a block. It must still fail when the other ranks do,
            // or it would hang in its first collective.
            self.slice(axis, share..length)?;
        }
        self.slice(axis, rank * share..(rank + 1) * share)
    }

    fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let (name, lines, length) = (self.name(), AXES[axis], self.shape()[axis]);
        ensure!(
            !range.is_empty() && range.end <= length,
            "`{name}`: {range:?} is not a part of its {length} {lines}"
        );
        let block = self.granularity.block_extent()[axis].unwrap_or(1);
        ensure!(
            range.start.is_multiple_of(block),
            "`{name}`: {lines} {range:?} start inside a block of {block} that share a scale"
        );
        let (mut part, start) = (self.clone(), self.window[axis].start);
        part.window[axis] = start + range.start..start + range.end;
        Ok(part)
    }
}

impl fmt::Debug for Layer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layer({:?}, {:?})", self.name(), self.window)
    }
}

/// The rows and columns of the scales of a matrix.
pub(crate) fn scale_grid(shape: [usize; 2], granularity: Granularity) -> [usize; 2] {
    let extent = granularity.block_extent();
    [0, 1].map(|axis| extent[axis].map_or(1, |block| shape[axis].div_ceil(block)))
}

fn check_scales(scales: Stored, shape: [usize; 2], granularity: Granularity) -> Result<()> {
    let [rows, cols] = scale_grid(shape, granularity);
    let fits = match *scales.shape {
        [] => [rows, cols] == [1, 1],
        [length] => [rows, cols] == [length, 1],
        [down, across] | [down, 1, across, 1] => [rows, cols] == [down, across],
        _ => false,
    };
    ensure!(
        fits,
        "`{}` is {:?}, but a weight of {shape:?} scaled {granularity} needs [{rows}, {cols}]",
        scales.name,
        scales.shape
    );
    // Reading no elements checks the dtype.
    scales.read_f32(0..0, &mut Vec::new())
}

fn static_scale(scale: Stored) -> Result<Activations> {
    let name = scale.name;
    ensure!(
        scale.len() == 1,
        "`{name}` is {:?}, but it must be one value",
        scale.shape
    );
    let mut values = Vec::new();
    scale.read_f32(0..1, &mut values)?;
    let value = values[0];
    ensure!(
        value.is_finite() && value > 0.0,
        "`{name}` is {value}, but it must be positive and finite"
    );
    Ok(Activations::Static(value))
}
