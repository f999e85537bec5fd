//! Frozen layers, over the tensors of a `FrozenLinear` module.
//!
//! Each call reads the module's tensors anew, so it never uses memory that they have left.

use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
use fp8_ops::linear::{Activations, FrozenPass, FrozenRef};
use fp8_ops::{DType, Format, Granularity, MatmulOptions, ScaledTensorRef};
use fp8_sparse::SparseWeightRef;
use pyo3::prelude::*;

use crate::autotune::Autotuner;
use crate::call::run_with_workspace;
use crate::error::{Result, choose, invalid, restate};
use crate::tensor::{Object, Op, Tensor, view_optional};

const OP: Op = Op("FrozenLinear");

const GRANULARITIES: [(&str, Granularity); 4] = [
    ("row", PerRow),
    ("tensor", PerTensor),
    ("1x128", Group1x128),
    ("128x128", Block128x128),
];

/// A layer as an op takes it: see `Fields` in `_serving/_op.py`.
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
    fn read(fields: &[Object<'py>]) -> Result<Self> {
        let [
            weight,
            scales,
            bias,
            input_scale,
            granularity,
            activations,
            cap,
            n,
            k,
        ] = fields
        else {
            return Err(invalid!(OP.0 => "a layer has 9 fields, but {} are given", fields.len()));
        };
        let optional = |name, object: &Object<'py>| {
            OP.optional(name, (!object.is_none()).then(|| object.clone()))
        };
        let activations = match (activations.extract::<Option<&str>>()?, cap.extract()?) {
            (None, _) => Activations::Unquantized,
            (Some("row"), Some(cap)) => Activations::Capped(cap),
            (Some(name), _) => {
                Activations::Dynamic(choose(OP.0, "activations", &GRANULARITIES, name)?)
            }
        };
        let weight = OP.tensor("weight", weight.clone())?;
        Ok(Self {
            packed: match weight.dtype {
                DType::U8 => Some([n.extract()?, k.extract()?]),
                _ => None,
            },
            weight,
            scales: OP.tensor("weight_scale", scales.clone())?,
            bias: optional("bias", bias)?,
            input_scale: optional("input_scale", input_scale)?,
            granularity: choose(OP.0, "granularity", &GRANULARITIES, granularity.extract()?)?,
            activations,
        })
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

fn options(dtype: DType, autotuner: &Option<Py<Autotuner>>) -> MatmulOptions<'_> {
    let options = MatmulOptions::new(dtype);
    (autotuner.as_ref()).map_or(options, |tuner| options.autotuner(&tuner.get().0))
}

fn launch(input: &Tensor, pass: &FrozenPass, out: &mut Tensor) -> Result<()> {
    let bytes = pass.workspace_size();
    let (bytes, out) = (
        bytes.map_err(|error| restate(OP.0, error))?,
        out.view_mut()?,
    );
    run_with_workspace(input, bytes, |stream, workspace| {
        pass.run(stream, out, workspace)
    })
}

/// Reads an input of any strides.
fn read_input<'py>(name: &'static str, object: Object<'py>) -> Result<Tensor<'py>> {
    let input = OP.tensor(name, object)?;
    if input.even_rows().is_some() {
        return Ok(input);
    }
    OP.tensor(name, input.object.call_method0("contiguous")?)
}

#[pyfunction]
fn frozen_linear<'py>(
    out: Object<'py>,
    input: Object<'py>,
    layer: Vec<Object<'py>>,
    autotuner: Option<Py<Autotuner>>,
) -> Result<()> {
    let (input, mut out) = (read_input("input", input)?, OP.tensor("out", out)?);
    let layer = Layer::read(&layer)?;
    let (weight, options) = (layer.weight()?, options(out.dtype, &autotuner));
    let layers = [layer.view(&weight)?];
    let pass = FrozenPass::new(input.view()?.into(), &layers, &options);
    launch(&input, &pass, &mut out)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(frozen_linear, module)?)
}
