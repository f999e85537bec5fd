//! Reading and writing checkpoints, for `_transformers`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use fp8_checkpoint::plumbing::{self, Outline};
use fp8_checkpoint::{Activations, Error, ErrorKind};
use fp8_ops::{Granularity, TensorRef};
use pyo3::exceptions::{PyFileNotFoundError, PyMemoryError, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict};

use crate::error::{Result, choose};
use crate::tensor::Object;

const GRANULARITIES: [(&str, Granularity); 4] = [
    ("tensor", Granularity::PerTensor),
    ("row", Granularity::PerRow),
    ("1x128", Granularity::Group1x128),
    ("128x128", Granularity::Block128x128),
];

fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::NotFound => PyFileNotFoundError::new_err(message),
        ErrorKind::Io => PyOSError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

/// Copies runs of bytes, one after another, into a new tensor on the CPU.
fn to_torch<'py>(
    py: Python<'py>,
    runs: &[&[u8]],
    dtype: &str,
    shape: &[usize],
) -> PyResult<Object<'py>> {
    let torch = py.import("torch")?;
    let options = PyDict::new(py);
    options.set_item("dtype", torch.getattr(dtype)?)?;
    let length = runs.iter().map(|run| run.len()).sum();
    let bytes = PyByteArray::new_with(py, length, |mut out| {
        Ok(runs.iter().try_for_each(|run| out.write_all(run))?)
    })?;
    let flat = torch.call_method("frombuffer", (bytes,), Some(&options))?;
    flat.call_method1("view", (shape,))
}

/// A loaded weight as PyTorch's tensors. The scales have as many axes as the codes.
fn weight<'py>(
    py: Python<'py>,
    codes: TensorRef,
    scales: TensorRef,
    granularity: Granularity,
) -> PyResult<(Object<'py>, Object<'py>)> {
    let dtype = match codes.dtype() {
        fp8_ops::DType::E5M2 => "float8_e5m2",
        _ => "float8_e4m3fn",
    };
    let mut grid = codes.shape().to_vec();
    for (side, block) in grid
        .iter_mut()
        .rev()
        .zip(granularity.block_extent().into_iter().rev())
    {
        *side = block.map_or(1, |block| side.div_ceil(block));
    }
    // The rows of codes may be padded.
    let rows = Vec::from_iter((0..codes.rows()).map(|row| codes.host_row(row)));
    let scales = bytemuck::cast_slice::<f32, u8>(scales.host_slice());
    Ok((
        to_torch(py, &rows, dtype, &codes.shape())?,
        to_torch(py, &[scales], "float32", &grid)?,
    ))
}

/// A `FrozenLinear`'s `activations`, `input_scale` and `input_cap`.
type Inputs = (Option<&'static str>, Option<f32>, Option<f32>);

fn inputs(activations: Activations) -> Inputs {
    let name = |granularity| {
        let found = GRANULARITIES
            .iter()
            .find(|&&(_, known)| known == granularity);
        found.map(|&(name, _)| name)
    };
    match activations {
        Activations::Static(scale) => (name(Granularity::PerTensor), Some(scale), None),
        Activations::Capped(cap) => (name(Granularity::PerRow), None, Some(cap)),
        Activations::Dynamic(granularity) => (name(granularity), None, None),
        _ => (None, None, None),
    }
}

/// An FP8 tensor in a file. The fields are those of [`plumbing::Stored`].
#[pyclass(frozen, get_all)]
struct StoredLayer {
    layer: String,
    shape: Vec<usize>,
    transposed: bool,
    moves_rows: bool,
    is_expert: bool,
}

impl From<plumbing::Stored<'_>> for StoredLayer {
    fn from(stored: plumbing::Stored) -> Self {
        Self {
            layer: stored.layer.into(),
            shape: stored.shape,
            transposed: stored.transposed,
            moves_rows: stored.moves_rows,
            is_expert: stored.is_expert,
        }
    }
}

/// The files, the names of the plain tensors, and the FP8 ones.
type Contents = (Vec<PathBuf>, Vec<String>, BTreeMap<String, StoredLayer>);

#[pyclass(frozen)]
pub struct Checkpoint(fp8_checkpoint::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        fp8_checkpoint::Checkpoint::open(path)
            .map(Self)
            .map_err(exception)
    }

    fn folder(&self) -> Option<PathBuf> {
        self.0.folder().map(PathBuf::from)
    }

    fn contents(&self) -> PyResult<Contents> {
        let found = plumbing::contents(&self.0).map_err(exception)?;
        let quantized = (found.quantized.into_iter()).map(|(name, stored)| (name, stored.into()));
        Ok((
            found.files.into_iter().map(PathBuf::from).collect(),
            found.plain.into_iter().map(String::from).collect(),
            quantized.collect(),
        ))
    }

    fn load_layer<'py>(
        &self,
        py: Python<'py>,
        name: &str,
    ) -> PyResult<(Object<'py>, Object<'py>, Inputs)> {
        let loaded = py
            .detach(|| plumbing::load_layer(&self.0, name))
            .map_err(exception)?;
        let tensor = &loaded.tensor;
        let (codes, scales) = weight(py, tensor.codes(), tensor.scales(), tensor.granularity())?;
        Ok((codes, scales, inputs(loaded.activations)))
    }

    fn load_projection<'py>(
        &self,
        py: Python<'py>,
        parts: Vec<Vec<String>>,
    ) -> PyResult<(Object<'py>, Object<'py>)> {
        let loaded = py
            .detach(|| plumbing::load_projection(&self.0, &parts))
            .map_err(exception)?;
        weight(
            py,
            loaded.codes.view(),
            loaded.scales.view(),
            loaded.granularity,
        )
    }

    /// A layer's values as flat f32, in the file's order.
    fn decode<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Object<'py>> {
        let values = py
            .detach(|| plumbing::decode(&self.0, name))
            .map_err(exception)?;
        to_torch(
            py,
            &[bytemuck::cast_slice(&values)],
            "float32",
            &[values.len()],
        )
    }
}

/// The attributes of `_transformers.saving.Layer`.
#[derive(FromPyObject)]
pub struct Layer {
    name: String,
    shape: [usize; 2],
    granularity: String,
    activations: Option<String>,
    input_scale: Option<f32>,
    transposed: bool,
}

impl Layer {
    fn outline(self) -> Result<Outline> {
        let parse = |name, given| choose("save_pretrained", name, &GRANULARITIES, given);
        let activations = match (self.input_scale, &self.activations) {
            (Some(scale), _) => Activations::Static(scale),
            (_, Some(given)) => Activations::Dynamic(parse("activations", given)?),
            _ => Activations::Unquantized,
        };
        Ok(Outline {
            granularity: parse("granularity", &self.granularity)?,
            name: self.name,
            shape: self.shape,
            activations,
            transposed: self.transposed,
        })
    }
}

#[pyclass(frozen, get_all)]
pub struct CheckpointPlan {
    refused: BTreeMap<String, String>,
    config: String,
    tensors: Vec<Vec<(String, Vec<usize>)>>,
    warnings: Vec<String>,
}

#[pyfunction]
pub fn plan_checkpoint(
    config: &str,
    layers: Vec<Layer>,
    plain: BTreeMap<String, Vec<usize>>,
) -> Result<CheckpointPlan> {
    let layers = layers
        .into_iter()
        .map(Layer::outline)
        .collect::<Result<Vec<_>>>()?;
    let plan = plumbing::plan(config, &layers, &plain).map_err(exception)?;
    Ok(CheckpointPlan {
        refused: plan.refused,
        config: plan.config,
        tensors: plan.tensors,
        warnings: plan.warnings,
    })
}
