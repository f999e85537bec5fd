//! Frozen layers, over the tensors of a `FrozenLinear` module.
//!
//! Each call reads the module's tensors anew, so it never uses memory that they have left.

use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
use fp8_ops::linear::{Activations, FrozenPass, FrozenRef};
use fp8_ops::{Activation, DType, Format, Granularity, MatmulOptions, ScaledTensorRef, Source};
use fp8_sparse::{PANEL_ROWS, SparseWeightRef};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::autotune::Autotuner;
use crate::call::run_with_workspace;
use crate::error::{Result, choose, ensure, restate};
use crate::tensor::{Object, Op, Tensor, view_optional};

const OP: Op = Op("FrozenLinear");

const GRANULARITIES: [(&str, Granularity); 4] = [
    ("row", PerRow),
    ("tensor", PerTensor),
    ("1x128", Group1x128),
    ("128x128", Block128x128),
];

/// A layer as Python passes it: see `Fields` in `_serving/_op.py`.
type Fields<'py> = (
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

struct Layer<'py> {
    weight: Tensor<'py>,
    scales: Tensor<'py>,
    bias: Option<Tensor<'py>>,
    input_scale: Option<Tensor<'py>>,
    granularity: Granularity,
    activations: Activations,
    /// N and K of a weight that is packed.
    packed: Option<[usize; 2]>,
}

enum Weight<'a> {
    Dense(ScaledTensorRef<'a>),
    Sparse(SparseWeightRef<'a>),
}

impl<'py> Layer<'py> {
    fn read(fields: &Fields<'py>) -> Result<Self> {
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

    fn weight(&self) -> Result<Weight<'_>> {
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

    fn view<'a>(&'a self, weight: &'a Weight) -> Result<FrozenRef<'a>> {
        let (bias, scale) = (
            view_optional(&self.bias)?,
            view_optional(&self.input_scale)?,
        );
        let layer = match weight {
            Weight::Dense(weight) => FrozenRef::new(weight, bias, self.activations, scale),
            Weight::Sparse(weight) => FrozenRef::new(weight, bias, self.activations, scale),
        };
        layer.check(OP.0)?;
        Ok(layer)
    }
}

/// Reads layers that share an input, and joins the neighbours that are one layer in memory.
fn read_neighbours<'py>(layers: &[Fields<'py>]) -> Result<Vec<Layer<'py>>> {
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

/// Reads an input of any strides.
fn read_input<'py>(name: &'static str, object: Object<'py>) -> Result<Tensor<'py>> {
    let input = OP.tensor(name, object)?;
    if input.even_rows().is_some() {
        return Ok(input);
    }
    OP.tensor(name, input.object.call_method0("contiguous")?)
}

/// Writes the results of `layers` side by side, for `input` or for its RMSNorm.
///
/// With a `residual`, the layers are a gate, an up and a down projection. The norm is then that of
/// `input + residual`, and `out` is that sum plus the MLP's result.
#[pyfunction(signature = (out, input, layers, autotuner, norm = None, residual = None))]
fn frozen_forward<'py>(
    out: Object<'py>,
    input: Object<'py>,
    layers: Vec<Fields<'py>>,
    autotuner: Option<Py<Autotuner>>,
    norm: Option<(Object<'py>, f32)>,
    residual: Option<Object<'py>>,
) -> Result<()> {
    let (input, mut out) = (read_input("input", input)?, OP.tensor("out", out)?);
    let residual = residual.map(|it| read_input("residual", it)).transpose()?;
    let (norm_weight, epsilon) = norm.unzip();
    let norm_weight = OP.optional("norm.weight", norm_weight)?;
    let mut source = Source::from(input.view()?);
    if let Some((weight, epsilon)) = norm_weight.as_ref().zip(epsilon) {
        let norm = Source::rms_norm(input.view()?).weight(weight.view()?);
        source =
            (view_optional(&residual)?.into_iter()).fold(norm.epsilon(epsilon), Source::residual);
    }

    let downs = usize::from(residual.is_some());
    ensure!(layers.len() > downs, OP.0, "layers" => "has only {} entries", layers.len());
    let (neighbours, down) = layers.split_at(layers.len() - downs);
    let mut layers = read_neighbours(neighbours)?;
    layers.extend(down.first().map(Layer::read).transpose()?);
    let weights: Vec<_> = layers.iter().map(Layer::weight).collect::<Result<_>>()?;
    let views = layers
        .iter()
        .zip(&weights)
        .map(|(layer, weight)| layer.view(weight));
    let views: Vec<_> = views.collect::<Result<_>>()?;
    let (neighbours, down) = views.split_at(views.len() - downs);

    let mut options = MatmulOptions::new(out.dtype);
    if let Some(tuner) = &autotuner {
        options = options.autotuner(&tuner.get().0);
    }
    let mut pass = FrozenPass::new(source, neighbours, &options);
    if let [down] = down {
        pass = pass.gated(Activation::Silu, down).residual_block();
    }
    let bytes = pass
        .workspace_size()
        .map_err(|error| restate(OP.0, error))?;
    let out = out.view_mut()?;
    run_with_workspace(&input, bytes, |stream, workspace| {
        pass.run(stream, out, workspace)
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(frozen_forward, module)?)
}
