//! Reads the tensors of a `FrozenLinear` module.

use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
use fp8_ops::linear::{Activations, FrozenRef};
use fp8_ops::{DType, Format, Granularity, ScaledTensorRef, TensorRef};
use fp8_sparse::{PANEL_ROWS, SparseWeightRef};
use pyo3::pybacked::PyBackedStr;

use super::OP;
use crate::error::{Result, choose};
use crate::tensor::{Object, Tensor, view_optional};

const GRANULARITIES: [(&str, Granularity); 4] = [
    ("row", PerRow),
    ("tensor", PerTensor),
    ("1x128", Group1x128),
    ("128x128", Block128x128),
];

/// A layer as Python passes it: see `Fields` in `_serving/_op.py`.
pub type Fields<'py> = (
    Object<'py>,
    Object<'py>,
    Option<Object<'py>>,
    Option<Object<'py>>,
    PyBackedStr,
    Option<PyBackedStr>,
    Option<f32>,
    usize,
    usize,
);

pub struct Layer<'py> {
    pub weight: Tensor<'py>,
    pub scales: Tensor<'py>,
    pub bias: Option<Tensor<'py>>,
    pub input_scale: Option<Tensor<'py>>,
    granularity: Granularity,
    pub activations: Activations,
    /// N and K of a weight that is packed.
    packed: Option<[usize; 2]>,
}

pub enum Weight<'a> {
    Dense(ScaledTensorRef<'a>),
    Sparse(SparseWeightRef<'a>),
}

impl Weight<'_> {
    pub fn layer<'a>(
        &'a self,
        bias: Option<TensorRef<'a>>,
        activations: Activations,
        input_scale: Option<TensorRef<'a>>,
    ) -> FrozenRef<'a> {
        match self {
            Self::Dense(weight) => FrozenRef::new(weight, bias, activations, input_scale),
            Self::Sparse(weight) => FrozenRef::new(weight, bias, activations, input_scale),
        }
    }
}

impl<'py> Layer<'py> {
    pub fn read(fields: &Fields<'py>) -> Result<Self> {
        let (weight, scales, bias, input_scale, granularity, activations, cap, n, k) = fields;
        let parse = |name, given| choose(OP.0, name, &GRANULARITIES, given);
        let weight = OP.tensor("weight", weight.clone())?;
        Ok(Self {
            packed: (weight.dtype == DType::U8).then_some([*n, *k]),
            weight,
            scales: OP.tensor("weight_scale", scales.clone())?,
            bias: OP.optional("bias", bias.clone())?,
            input_scale: OP.optional("input_scale", input_scale.clone())?,
            granularity: parse("granularity", granularity)?,
            activations: match (activations.as_deref(), *cap) {
                (None, _) => Activations::Unquantized,
                (Some("row"), Some(cap)) => Activations::Capped(cap),
                (Some(name), _) => Activations::Dynamic(parse("activations", name)?),
            },
        })
    }

    /// Appends the rows of `next`, if each of its tensors follows ours in memory.
    fn absorb(&mut self, next: &Self) -> bool {
        let ends_between_scales = match (self.packed, self.granularity.block_extent()[0]) {
            (_, None) => false,
            (Some([n, k]), _) => n % PANEL_ROWS == 0 && next.packed.is_some_and(|it| it[1] == k),
            (None, Some(rows)) => self.weight.shape.first().is_some_and(|n| n % rows == 0),
        };
        let biases_follow = match (&self.bias, &next.bias) {
            (Some(first), Some(next)) => follows(first, next),
            (first, next) => first.is_none() && next.is_none(),
        };
        let is_one_layer = ends_between_scales
            && biases_follow
            && (self.granularity, self.activations) == (next.granularity, next.activations)
            && (self.input_scale.is_none() && next.input_scale.is_none())
            && follows(&self.weight, &next.weight)
            && follows(&self.scales, &next.scales);
        if !is_one_layer {
            return false;
        }
        self.weight.shape[0] += next.weight.shape[0];
        self.scales.shape[0] += next.scales.shape[0];
        if let Some((bias, next)) = self.bias.as_mut().zip(next.bias.as_ref()) {
            bias.shape[0] += next.shape[0];
        }
        if let Some((sizes, [n, _])) = self.packed.as_mut().zip(next.packed) {
            sizes[0] += n;
        }
        true
    }

    pub fn weight(&self) -> Result<Weight<'_>> {
        let granularity = self.granularity;
        let Some(shape) = self.packed else {
            return Ok(Weight::Dense(
                self.weight.scaled(&self.scales, granularity)?,
            ));
        };
        let (packed, scales) = (self.weight.view()?, self.scales.view()?);
        // SAFETY: the module's bytes are those that `sparse_compress` wrote.
        unsafe { SparseWeightRef::from_parts(packed, shape, Format::E4M3, scales, granularity) }
            .map(Weight::Sparse)
            .map_err(|error| self.weight.blame(error))
    }

    pub fn view<'a>(&'a self, weight: &'a Weight) -> Result<FrozenRef<'a>> {
        let (bias, scale) = (
            view_optional(&self.bias)?,
            view_optional(&self.input_scale)?,
        );
        let layer = weight.layer(bias, self.activations, scale);
        layer.check(OP.0)?;
        Ok(layer)
    }
}

/// Reads layers that share an input, and joins the neighbours that are one layer in memory.
pub fn read_neighbours<'py>(layers: &[Fields<'py>]) -> Result<Vec<Layer<'py>>> {
    let mut joined: Vec<Layer> = Vec::with_capacity(layers.len());
    for fields in layers {
        let layer = Layer::read(fields)?;
        if !joined.last_mut().is_some_and(|last| last.absorb(&layer)) {
            joined.push(layer);
        }
    }
    Ok(joined)
}

/// Whether the rows of `next` carry on from those of `first`, with no gap.
fn follows(first: &Tensor, next: &Tensor) -> bool {
    let (Ok(start), Ok(end)) = (first.view(), next.view()) else {
        return false;
    };
    (first.dtype, first.ordinal) == (next.dtype, next.ordinal)
        && !first.shape.is_empty()
        && first.shape.get(1..) == next.shape.get(1..)
        && first.is_packed()
        && next.is_packed()
        && start.as_ptr().addr() + start.len() * first.dtype.size() == end.as_ptr().addr()
}
