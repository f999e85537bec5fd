//! 2:4 pruning, compression and the sparse GEMM.

use fp8_ops::plumbing::error;
use fp8_ops::{Granularity, Result, Workspace};
use fp8_sparse::{SparseWeightRef, sparse_mm_into, sparse_mm_problem, sparse_mm_shape};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::call::{RawStream, run};
use crate::matmul::{GemmSettings, format, granularity, operand};
use crate::tensor::{RawTensor, parse_dtype};

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(sparse_prune, module)?)?;
    module.add_function(wrap_pyfunction!(sparse_packed_size, module)?)?;
    module.add_function(wrap_pyfunction!(sparse_compress, module)?)?;
    module.add_function(wrap_pyfunction!(sparse_decompress, module)?)?;
    module.add_function(wrap_pyfunction!(sparse_linear, module)?)?;
    module.add_function(wrap_pyfunction!(list_sparse_plans, module)?)
}

/// The packed bytes, scales, shape and dtype of a `SparseWeight`: see `_sparse.py`.
#[derive(FromPyObject)]
struct RawWeight(RawTensor, RawTensor, [usize; 2], PyBackedStr);

impl RawWeight {
    fn view(&self, op: &str) -> Result<SparseWeightRef<'_>> {
        let Self(packed, scales, shape, dtype) = self;
        let format = parse_dtype(op, "weight.dtype", dtype)?.format();
        let format = format.ok_or_else(|| {
            error!(
                InvalidArgument,
                "{op}: `weight.dtype` must be FP8, but it is {}", &**dtype
            )
        })?;
        let (packed, scales) = (packed.view(op)?, scales.view(op)?);
        let granularity = match scales.len() {
            1 => Granularity::PerTensor,
            _ => Granularity::PerRow,
        };
        // SAFETY: a `SparseWeight` holds the bytes that `sparse_compress` wrote.
        unsafe { SparseWeightRef::from_parts(packed, *shape, format, scales, granularity) }
            .map_err(|error| self.0.blame(op, error))
    }
}

#[pyfunction]
fn sparse_prune(
    py: Python,
    stream: RawStream,
    x: RawTensor,
    scores: Option<RawTensor>,
    mut out: RawTensor,
) -> PyResult<()> {
    const OP: &str = "sparse_prune";
    run(py, stream, |stream| {
        let scores = RawTensor::optional(&scores, OP)?;
        fp8_sparse::prune_into(stream, x.view(OP)?, scores, out.view_mut(OP)?)
    })
}

const COMPRESS: &str = "sparse_compress";

/// Also checks that the scales fit the codes.
#[pyfunction]
fn sparse_packed_size(
    py: Python,
    stream: RawStream,
    codes: RawTensor,
    scales: RawTensor,
) -> PyResult<usize> {
    run(py, stream, |_| {
        let size = fp8_sparse::packed_size(&codes.shape);
        let size = size.map_err(|error| codes.blame(COMPRESS, error))?;
        operand(
            COMPRESS,
            &codes,
            &scales,
            granularity(COMPRESS, &codes, &scales, 1)?,
        )?;
        Ok(size)
    })
}

#[pyfunction]
fn sparse_compress(
    py: Python,
    stream: RawStream,
    codes: RawTensor,
    mut packed: RawTensor,
    prune: bool,
) -> PyResult<()> {
    run(py, stream, |stream| {
        let (codes, packed) = (codes.view(COMPRESS)?, packed.view_mut(COMPRESS)?);
        match prune {
            true => fp8_sparse::prune_and_compress_into(stream, codes, packed),
            false => fp8_sparse::compress_into(stream, codes, packed),
        }
    })
}

#[pyfunction]
fn sparse_decompress(
    py: Python,
    stream: RawStream,
    weight: RawWeight,
    mut out: RawTensor,
) -> PyResult<()> {
    const OP: &str = "sparse_decompress";
    run(py, stream, |stream| {
        fp8_sparse::decompress_into(stream, weight.view(OP)?, out.view_mut(OP)?)
    })
}

#[pyfunction]
fn sparse_linear(
    py: Python,
    stream: RawStream,
    input: (RawTensor, RawTensor),
    weight: RawWeight,
    bias: Option<RawTensor>,
    mut out: RawTensor,
    settings: GemmSettings,
) -> PyResult<()> {
    const OP: &str = "sparse_linear";
    run(py, stream, |stream| {
        let (codes, scales) = &input;
        let k_axis = codes.shape.len().saturating_sub(1);
        let a = operand(OP, codes, scales, granularity(OP, codes, scales, k_axis)?)?;
        let mut options = settings.options(OP)?;
        if let Some(bias) = RawTensor::optional(&bias, OP)? {
            options = options.bias(bias);
        }
        let (b, out) = (weight.view(OP)?, out.view_mut(OP)?);
        sparse_mm_into(stream, a, b, &options, out, &mut Workspace::default())
    })
}

#[pyfunction]
fn list_sparse_plans(
    py: Python,
    stream: RawStream,
    input: RawTensor,
    weight: RawWeight,
    settings: GemmSettings,
) -> PyResult<Vec<String>> {
    const OP: &str = "list_sparse_plans";
    run(py, stream, |stream| {
        let (a, b) = (input.view(OP)?, weight.view(OP)?);
        let n = sparse_mm_shape(a.shape(), b.shape()).map(|_| b.shape()[0])?;
        let formats = [format(OP, &input)?, b.format()];
        let problem = sparse_mm_problem([a.rows(), n, a.cols()], formats, &settings.options(OP)?);
        settings.plan_names(stream.device(), &problem)
    })
}
