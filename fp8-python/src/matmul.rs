//! The dense and the weight-only GEMM, under the conventions of `torch._scaled_mm`.

use fp8_ops::{scaled_mm_into, weight_only_mm_into};
use pyo3::prelude::*;

use crate::call::run_with_workspace;
use crate::error::Result;
use crate::gemm::{RawSettings, Scales, Settings, problem, weight};
use crate::tensor::{Object, Op};

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(scaled_mm, module)?)?;
    module.add_function(wrap_pyfunction!(weight_only_mm, module)?)?;
    module.add_function(wrap_pyfunction!(list_plans, module)?)
}

#[pyfunction(signature = (out, input, mat2, scale_a, scale_b, bias, scale_result, *settings))]
fn scaled_mm<'py>(
    out: Object<'py>,
    input: Object<'py>,
    mat2: Object<'py>,
    scale_a: Object<'py>,
    scale_b: Object<'py>,
    bias: Option<Object<'py>>,
    scale_result: Option<Object<'py>>,
    settings: RawSettings<'py>,
) -> Result<()> {
    const OP: Op = Op("scaled_mm");
    let (input, weight) = (
        OP.tensor("input", input)?,
        weight(OP.tensor("mat2", mat2)?)?,
    );
    let scale_b = Scales::of_weight(&weight, OP.tensor("scale_b", scale_b)?)?;
    let scale_a = Scales::of_input(
        &input,
        OP.tensor("scale_a", scale_a)?,
        scale_b.is_blockwise(),
    )?;
    let (bias, multiplier) = (
        OP.optional("bias", bias)?,
        OP.optional("scale_result", scale_result)?,
    );
    let mut out = OP.tensor("out", out)?;
    let settings = Settings::read(OP, &settings, out.dtype)?;

    let a = input.scaled(&scale_a.tensor, scale_a.granularity)?;
    let b = weight.scaled(&scale_b.tensor, scale_b.granularity)?;
    let (mut options, out) = (settings.options(&bias)?, out.view_mut()?);
    if let Some(multiplier) = &multiplier {
        options = options.result_multiplier(multiplier.view()?);
    }
    let problem = problem(&input, &weight, &options)?.b_granularity(scale_b.granularity);
    run_with_workspace(
        &input,
        problem.workspace_size(input.device)?,
        |stream, workspace| scaled_mm_into(stream, a, b, &options, out, workspace),
    )
}

#[pyfunction(signature = (out, input, mat2, scale_b, bias, *settings))]
fn weight_only_mm<'py>(
    out: Object<'py>,
    input: Object<'py>,
    mat2: Object<'py>,
    scale_b: Object<'py>,
    bias: Option<Object<'py>>,
    settings: RawSettings<'py>,
) -> Result<()> {
    const OP: Op = Op("weight_only_mm");
    let (input, weight) = (
        OP.tensor("input", input)?,
        weight(OP.tensor("mat2", mat2)?)?,
    );
    let scale_b = Scales::of_weight(&weight, OP.tensor("scale_b", scale_b)?)?;
    let (bias, mut out) = (OP.optional("bias", bias)?, OP.tensor("out", out)?);
    let settings = Settings::read(OP, &settings, out.dtype)?;

    let (a, b) = (
        input.view()?,
        weight.scaled(&scale_b.tensor, scale_b.granularity)?,
    );
    let (options, out) = (settings.options(&bias)?, out.view_mut()?);
    let problem = problem(&input, &weight, &options)?.b_granularity(scale_b.granularity);
    run_with_workspace(
        &input,
        problem.workspace_size(input.device)?,
        |stream, workspace| weight_only_mm_into(stream, a, b, &options, out, workspace),
    )
}

#[pyfunction(signature = (input, mat2, *settings))]
fn list_plans(input: Object, mat2: Object, settings: RawSettings) -> Result<Vec<String>> {
    const OP: Op = Op("list_plans");
    let (input, weight) = (
        OP.tensor("input", input)?,
        weight(OP.tensor("mat2", mat2)?)?,
    );
    let settings = Settings::read(OP, &settings, input.dtype)?;
    fp8_ops::scaled_mm_shape(&input.shape, &weight.shape)?;
    let problem = problem(&input, &weight, &settings.options(&None)?)?;
    settings.plan_names(input.device, &problem)
}
