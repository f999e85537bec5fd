//! The dense and the weight-only GEMM, under the conventions of `torch._scaled_mm`.

use fp8_ops::plumbing::Matmul;
use fp8_ops::{MatmulProblem, scaled_mm_shape};
use pyo3::prelude::*;

use crate::error::{Result, restate};
use crate::gemm::{RawSettings, Scales, Settings, launch, weight};
use crate::tensor::{Object, Op, Tensor};

#[pyfunction(signature = (
    out, input, mat2, scale_a, scale_b, bias, scale_result, add_to_output, *settings
))]
pub fn scaled_mm<'py>(
    out: Object<'py>,
    input: Object<'py>,
    mat2: Object<'py>,
    scale_a: Object<'py>,
    scale_b: Object<'py>,
    bias: Option<Object<'py>>,
    scale_result: Option<Object<'py>>,
    add_to_output: bool,
    settings: RawSettings<'py>,
) -> Result<()> {
    const OP: Op = Op("scaled_mm");
    let input = OP.tensor("input", input)?;
    let weight = weight(OP.tensor("mat2", mat2)?)?;
    let scale_b = Scales::of_weight(&weight, OP.tensor("scale_b", scale_b)?)?;
    let scale_a = OP.tensor("scale_a", scale_a)?;
    let scale_a = repeat_for_rows(&input, scale_a, scale_b.is_blockwise())?;
    let scale_a = Scales::of_input(&input, scale_a, scale_b.is_blockwise())?;
    let bias = OP.optional("bias", bias)?;
    let scale_result = OP.optional("scale_result", scale_result)?;
    let mut out = OP.tensor("out", out)?;
    let settings = Settings::read(OP, &settings, out.dtype)?;

    let a = input.scaled(&scale_a.tensor, scale_a.granularity)?;
    let b = weight.scaled(&scale_b.tensor, scale_b.granularity)?;
    let options = (settings.options(&bias, &scale_result)?).add_to_output(add_to_output);
    let out = out.view_mut()?.slice_rows(..)?.into();
    launch(&input, &Matmul::scaled(a, b, &options), out)
}

/// Turns scales for 128×128 blocks of `input`, which no kernel takes, into those of each row.
fn repeat_for_rows<'py>(
    input: &Tensor,
    scales: Tensor<'py>,
    blockwise: bool,
) -> Result<Tensor<'py>> {
    const BLOCK: usize = 128;
    let &[m @ (2..), k] = &input.shape[..] else {
        return Ok(scales);
    };
    let blocks = [m.div_ceil(BLOCK), k.div_ceil(BLOCK)];
    if scales.shape != blocks || (blocks == [1, 1] && !blockwise) {
        return Ok(scales);
    }
    let rows = scales
        .object
        .call_method1("repeat_interleave", (BLOCK, 0))?;
    Op(scales.op).tensor(scales.name, rows.call_method1("narrow", (0, 0, m))?)
}

#[pyfunction(signature = (out, input, mat2, scale_b, bias, *settings))]
pub fn weight_only_mm<'py>(
    out: Object<'py>,
    input: Object<'py>,
    mat2: Object<'py>,
    scale_b: Object<'py>,
    bias: Option<Object<'py>>,
    settings: RawSettings<'py>,
) -> Result<()> {
    const OP: Op = Op("weight_only_mm");
    let input = OP.tensor("input", input)?;
    let weight = weight(OP.tensor("mat2", mat2)?)?;
    let scale_b = Scales::of_weight_only(&weight, OP.tensor("scale_b", scale_b)?)?;
    let (bias, mut out) = (OP.optional("bias", bias)?, OP.tensor("out", out)?);
    let settings = Settings::read(OP, &settings, out.dtype)?;

    let b = weight.scaled(&scale_b.tensor, scale_b.granularity)?;
    let options = settings.options(&bias, &None)?;
    let out = out.view_mut()?.slice_rows(..)?.into();
    launch(
        &input,
        &Matmul::weight_only(input.view()?, b, &options),
        out,
    )
}

#[pyfunction(signature = (input, mat2, *settings))]
pub fn list_plans(input: Object, mat2: Object, settings: RawSettings) -> Result<Vec<String>> {
    const OP: Op = Op("list_plans");
    let input = OP.tensor("input", input)?;
    let weight = weight(OP.tensor("mat2", mat2)?)?;
    let settings = Settings::read(OP, &settings, input.dtype)?;
    scaled_mm_shape(&input.shape, &weight.shape).map_err(|error| restate(OP.0, error))?;
    let (a, options) = (input.view()?, settings.options(&None, &None)?);
    let (sizes, dtypes) = (
        [a.rows(), weight.shape[0], a.cols()],
        [a.dtype(), weight.dtype],
    );
    settings.plan_names(&input, &MatmulProblem::new(sizes, dtypes, &options))
}
