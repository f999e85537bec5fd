//! 2:4 pruning, compression and the sparse GEMM.

use fp8_ops::{DType, Error, Granularity, Workspace};
use fp8_sparse::{SparseWeightRef, sparse_mm_into, sparse_mm_problem, sparse_mm_shape};
use pyo3::prelude::*;

use crate::call::run;
use crate::error::{Result, restate};
use crate::gemm::{RawSettings, Scales, Settings};
use crate::tensor::{Object, Op, Tensor, view_optional};

const COMPRESS: Op = Op("sparse_compress");

/// The fields of a `SparseWeight`: see `_sparse.py`.
struct Weight<'py> {
    packed: Tensor<'py>,
    scales: Tensor<'py>,
    shape: [usize; 2],
    dtype: DType,
}

impl<'py> Weight<'py> {
    fn read(
        op: Op,
        packed: Object<'py>,
        scales: Object<'py>,
        shape: [usize; 2],
        dtype: Object<'py>,
    ) -> Result<Self> {
        Ok(Self {
            packed: op.tensor("weight", packed)?,
            scales: op.tensor("weight.scales", scales)?,
            shape,
            dtype: op.dtype("weight.dtype", &dtype)?,
        })
    }

    fn view(&self) -> Result<SparseWeightRef<'_>> {
        let format = Op(self.packed.op).format("weight.dtype", self.dtype)?;
        let (packed, scales) = (self.packed.view()?, self.scales.view()?);
        let granularity = match scales.len() {
            1 => Granularity::PerTensor,
            _ => Granularity::PerRow,
        };
        // SAFETY: a `SparseWeight` holds the bytes that `sparse_compress` wrote.
        unsafe { SparseWeightRef::from_parts(packed, self.shape, format, scales, granularity) }
            .map_err(|error| self.packed.blame(error))
    }
}

#[pyfunction]
pub fn sparse_prune(out: Object, x: Object, scores: Option<Object>) -> Result<()> {
    const OP: Op = Op("sparse_prune");
    let (x, scores) = (OP.tensor("x", x)?, OP.optional("scores", scores)?);
    let mut out = OP.tensor("out", out)?;
    let (values, scores, out) = (x.view()?, view_optional(&scores)?, out.view_mut()?);
    run(&x, |stream| {
        fp8_sparse::prune_into(stream, values, scores, out)
    })
}

#[pyfunction]
pub fn sparse_packed_size(shape: Vec<usize>) -> Result<usize> {
    let of_codes = |error: Error| error.with(|message| message.argument = "codes".into());
    fp8_sparse::packed_size(shape).map_err(|error| restate(COMPRESS.0, of_codes(error)))
}

/// Takes the scales only to check that they fit the codes.
#[pyfunction]
pub fn sparse_compress<'py>(
    packed: Object<'py>,
    codes: Object<'py>,
    scales: Object<'py>,
    prune: bool,
) -> Result<()> {
    let codes = COMPRESS.tensor("codes", codes)?;
    let scales = Scales::of_rows(&codes, COMPRESS.tensor("scales", scales)?)?;
    codes.scaled(&scales.tensor, scales.granularity)?;
    let mut packed = COMPRESS.tensor("packed", packed)?;
    let (dense, packed) = (codes.view()?, packed.view_mut()?);
    run(&codes, |stream| match prune {
        true => fp8_sparse::prune_and_compress_into(stream, dense, packed),
        false => fp8_sparse::compress_into(stream, dense, packed),
    })
}

#[pyfunction]
pub fn sparse_decompress<'py>(
    out: Object<'py>,
    packed: Object<'py>,
    scales: Object<'py>,
    shape: [usize; 2],
    dtype: Object<'py>,
) -> Result<()> {
    const OP: Op = Op("sparse_decompress");
    let weight = Weight::read(OP, packed, scales, shape, dtype)?;
    let mut out = OP.tensor("out", out)?;
    let (view, out) = (weight.view()?, out.view_mut()?);
    run(&weight.packed, |stream| {
        fp8_sparse::decompress_into(stream, view, out)
    })
}

#[pyfunction(signature = (out, input, input_scales, packed, scales, shape, dtype, bias, *settings))]
pub fn sparse_linear<'py>(
    out: Object<'py>,
    input: Object<'py>,
    input_scales: Object<'py>,
    packed: Object<'py>,
    scales: Object<'py>,
    shape: [usize; 2],
    dtype: Object<'py>,
    bias: Option<Object<'py>>,
    settings: RawSettings<'py>,
) -> Result<()> {
    const OP: Op = Op("sparse_linear");
    let input = OP.tensor("input", input)?;
    let input_scales = Scales::of_rows(&input, OP.tensor("input_scales", input_scales)?)?;
    let weight = Weight::read(OP, packed, scales, shape, dtype)?;
    let (bias, mut out) = (OP.optional("bias", bias)?, OP.tensor("out", out)?);
    let settings = Settings::read(OP, &settings, out.dtype)?;

    let a = input.scaled(&input_scales.tensor, input_scales.granularity)?;
    let (b, options, out) = (
        weight.view()?,
        settings.options(&bias, &None)?,
        out.view_mut()?,
    );
    run(&input, |stream| {
        sparse_mm_into(stream, a, b, &options, out, &mut Workspace::default())
    })
}

#[pyfunction(signature = (input, packed, scales, shape, dtype, *settings))]
pub fn list_sparse_plans<'py>(
    input: Object<'py>,
    packed: Object<'py>,
    scales: Object<'py>,
    shape: [usize; 2],
    dtype: Object<'py>,
    settings: RawSettings<'py>,
) -> Result<Vec<String>> {
    const OP: Op = Op("list_sparse_plans");
    let input = OP.tensor("input", input)?;
    let weight = Weight::read(OP, packed, scales, shape, dtype)?;
    let settings = Settings::read(OP, &settings, DType::BF16)?;
    let (a, b) = (input.view()?, weight.view()?);
    sparse_mm_shape(a.shape(), b.shape()).map_err(|error| restate(OP.0, error))?;
    let problem = sparse_mm_problem(
        [a.rows(), shape[0], a.cols()],
        [input.format()?, b.format()],
        &settings.options(&None, &None)?,
    );
    settings.plan_names(&input, &problem)
}
