//! The dense GEMM, under the conventions of `torch._scaled_mm`.

use fp8_ops::plumbing::{ensure, error};
use fp8_ops::{
    Accumulation, DType, Device, Format, Granularity, MatmulOptions, MatmulProblem, Plan, Result,
    ScaledTensorRef, Workspace, scaled_mm_into,
};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::autotune::Autotuner;
use crate::call::{RawStream, run};
use crate::tensor::{RawTensor, parse_dtype};

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(scaled_mm, module)?)?;
    module.add_function(wrap_pyfunction!(list_plans, module)?)
}

/// The settings that any GEMM takes: see `GemmSettings` in `_native.pyi`.
pub struct GemmSettings {
    out_dtype: PyBackedStr,
    fast: bool,
    plan: Option<PyBackedStr>,
    overlap: bool,
    batch_invariant: bool,
    sm_limit: Option<i64>,
    autotuner: Option<Py<Autotuner>>,
}

impl<'py> FromPyObject<'_, 'py> for GemmSettings {
    type Error = PyErr;

    fn extract(tuple: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (out_dtype, fast, plan, overlap, batch_invariant, sm_limit, autotuner) =
            tuple.extract()?;
        Ok(Self {
            out_dtype,
            fast,
            plan,
            overlap,
            batch_invariant,
            sm_limit,
            autotuner,
        })
    }
}

impl GemmSettings {
    pub fn options(&self, op: &str) -> Result<MatmulOptions<'_>> {
        let mut options = MatmulOptions::new(parse_dtype(op, "out_dtype", &self.out_dtype)?)
            .accumulation(if self.fast {
                Accumulation::Fast
            } else {
                Accumulation::Precise
            })
            .overlap(self.overlap)
            .batch_invariant(self.batch_invariant);
        if let Some(name) = &self.plan {
            options = options.plan(Plan::from_name(name)?);
        }
        if let Some(limit) = self.sm_limit {
            ensure!(
                limit > 0,
                "{op}: `sm_limit` must be positive, but it is {limit}"
            );
            options = options.sm_limit(usize::try_from(limit).unwrap_or(usize::MAX));
        }
        if let Some(tuner) = &self.autotuner {
            options = options.autotuner(&tuner.get().0);
        }
        Ok(options)
    }

    /// The names of the plans that serve `problem`: the one that it gets, then the others by rank.
    pub fn plan_names(&self, device: &Device, problem: &MatmulProblem) -> Result<Vec<String>> {
        let mut plans = problem.plans(device)?;
        if let Some(tuner) = &self.autotuner
            && let Some(chosen) = tuner.get().0.plan(device, problem)?
        {
            plans.retain(|&plan| plan != chosen);
            plans.insert(0, chosen);
        }
        Ok(plans.iter().map(|plan| plan.name().to_owned()).collect())
    }
}

#[pyfunction]
#[expect(
    clippy::too_many_arguments,
    reason = "they are those of torch._scaled_mm"
)]
fn scaled_mm(
    py: Python,
    stream: RawStream,
    input: RawTensor,
    mat2: RawTensor,
    scale_a: RawTensor,
    scale_b: RawTensor,
    bias: Option<RawTensor>,
    scale_result: Option<RawTensor>,
    mut out: RawTensor,
    settings: GemmSettings,
) -> PyResult<()> {
    const OP: &str = "scaled_mm";
    run(py, stream, |stream| {
        let a_granularity = granularity(OP, &input, &scale_a, input.shape.len().saturating_sub(1))?;
        let b_granularity = granularity(OP, &mat2, &scale_b, 0)?;
        let (weight, scale_b) = (as_rows(OP, mat2)?, scale_b.transposed());
        let a = operand(OP, &input, &scale_a, a_granularity)?;
        let b = operand(OP, &weight, &scale_b, b_granularity)?;

        let mut options = settings.options(OP)?;
        if let Some(bias) = RawTensor::optional(&bias, OP)? {
            options = options.bias(bias);
        }
        if let Some(multiplier) = RawTensor::optional(&scale_result, OP)? {
            options = options.result_multiplier(multiplier);
        }
        scaled_mm_into(
            stream,
            a,
            b,
            &options,
            out.view_mut(OP)?,
            &mut Workspace::default(),
        )
    })
}

#[pyfunction]
fn list_plans(
    py: Python,
    stream: RawStream,
    input: RawTensor,
    mat2: RawTensor,
    settings: GemmSettings,
) -> PyResult<Vec<String>> {
    const OP: &str = "list_plans";
    run(py, stream, |stream| {
        let weight = as_rows(OP, mat2)?;
        let (a, b) = (input.view(OP)?, weight.view(OP)?);
        fp8_ops::scaled_mm_shape(a.shape(), b.shape())?;
        let formats = [format(OP, &input)?, format(OP, &weight)?];
        let problem = MatmulProblem::new(
            [a.rows(), b.rows(), a.cols()],
            formats,
            &settings.options(OP)?,
        );
        settings.plan_names(stream.device(), &problem)
    })
}

/// PyTorch takes the second operand as K×N in column-major order, which is our N×K.
fn as_rows(op: &str, mat2: RawTensor) -> Result<RawTensor> {
    let weight = mat2.transposed();
    ensure!(
        weight.shape.len() == 2 && weight.row_stride(op).is_ok(),
        "{op}: `mat2` must be a column-major K×N matrix, such as `weight.T`, but its shape is {:?} \
         and its strides are {:?}",
        Vec::from_iter(weight.shape.iter().rev()),
        Vec::from_iter(weight.strides.iter().rev()),
    );
    Ok(weight)
}

/// PyTorch states a granularity by the scales' shape: one element, or the operand's with K as 1.
pub fn granularity(
    op: &str,
    codes: &RawTensor,
    scales: &RawTensor,
    k_axis: usize,
) -> Result<Granularity> {
    if scales.shape.iter().all(|&size| size == 1) {
        return Ok(Granularity::PerTensor);
    }
    let sizes = codes.shape.iter().enumerate();
    let per_row = sizes.map(|(axis, &size)| if axis == k_axis { 1 } else { size });
    ensure!(
        per_row.clone().eq(scales.shape.iter().copied()),
        "{op}: `{}` must have one element or the shape {:?}, since `{}` is {:?}, but it is {:?}",
        scales.name,
        Vec::from_iter(per_row),
        codes.name,
        codes.shape,
        scales.shape
    );
    Ok(Granularity::PerRow)
}

/// Joins codes and scales. A GEMM never looks at the dtype that they were quantized from.
pub fn operand<'a>(
    op: &str,
    codes: &'a RawTensor,
    scales: &'a RawTensor,
    granularity: Granularity,
) -> Result<ScaledTensorRef<'a>> {
    format(op, codes)?;
    ScaledTensorRef::from_parts(codes.view(op)?, scales.view(op)?, granularity, DType::F32)
        .map_err(|error| scales.blame(op, error))
}

pub fn format(op: &str, codes: &RawTensor) -> Result<Format> {
    let (name, dtype) = (&codes.name, codes.dtype(op)?);
    dtype.format().ok_or_else(|| {
        error!(
            InvalidArgument,
            "{op}: `{name}` must be FP8, but it is {dtype}"
        )
    })
}
