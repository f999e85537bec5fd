//! The batched and the grouped GEMM.

use fp8_ops::{Groups, MatmulOptions, ScaledBatch, batched_mm_into, grouped_mm_into};
use pyo3::prelude::*;

use crate::call::run_with_workspace;
use crate::error::{Result, ensure, invalid};
use crate::gemm::{RawSettings, Scales, Settings, problem, weight};
use crate::tensor::{Object, Op, Tensor};

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(bmm, module)?)?;
    module.add_function(wrap_pyfunction!(scaled_grouped_mm, module)?)
}

/// Both operands of a batch, and their scales, each with K last.
struct Operands<'py> {
    codes: [Tensor<'py>; 2],
    scales: [Scales<'py>; 2],
}

impl<'py> Operands<'py> {
    fn new([a, b]: [Tensor<'py>; 2], [scale_a, scale_b]: [Tensor<'py>; 2]) -> Result<Self> {
        let (a, b) = (a.into_batch(), weight(b.into_batch())?);
        let scale_b = Scales::of_weight(&b, scale_b.into_batch())?;
        let scale_a = Scales::of_input(&a, scale_a.into_batch(), scale_b.is_blockwise())?;
        let mut scales = [scale_a, scale_b];
        scales
            .iter_mut()
            .for_each(|scales| scales.tensor.broadcast());
        Ok(Self {
            codes: [a, b],
            scales,
        })
    }

    fn workspace_size(&self, options: &MatmulOptions) -> Result<usize> {
        let [a, b] = &self.codes;
        let count = a.batch.or(b.batch).map_or(0, |(count, _)| count);
        let problem = problem(a, b, options)?.b_granularity(self.scales[1].granularity);
        Ok(problem.batched(count).workspace_size(a.device)?)
    }

    fn views(&self) -> Result<[ScaledBatch<'_>; 2]> {
        let view = |side: usize| {
            let (codes, scales) = (&self.codes[side], &self.scales[side]);
            codes.format()?;
            ScaledBatch::from_parts(codes.batch()?, scales.tensor.batch()?, scales.granularity)
                .map_err(|error| scales.tensor.blame(error))
        };
        Ok([view(0)?, view(1)?])
    }
}

#[pyfunction(signature = (out, a, b, a_scale, b_scale, *settings))]
fn bmm<'py>(
    out: Object<'py>,
    a: Object<'py>,
    b: Object<'py>,
    a_scale: Object<'py>,
    b_scale: Object<'py>,
    settings: RawSettings<'py>,
) -> Result<()> {
    const OP: Op = Op("bmm_fp8");
    let operands = Operands::new(
        [OP.tensor("a", a)?, OP.tensor("b", b)?],
        [
            OP.tensor("a_scale", a_scale)?,
            OP.tensor("b_scale", b_scale)?,
        ],
    )?;
    let mut out = OP.tensor("out", out)?.into_batch();
    let settings = Settings::read(OP, &settings, out.dtype)?;
    let ([a, b], options, out) = (
        operands.views()?,
        settings.options(&None)?,
        out.batch_mut()?,
    );
    let bytes = operands.workspace_size(&options)?;
    run_with_workspace(&operands.codes[0], bytes, |stream, workspace| {
        batched_mm_into(stream, a, b, &options, out, workspace)
    })
}

#[pyfunction(signature = (
    out, input, mat2, scale_a, scale_b, offs, counts, bias, scale_result, expected_rows, *settings
))]
fn scaled_grouped_mm<'py>(
    out: Object<'py>,
    input: Object<'py>,
    mat2: Object<'py>,
    scale_a: Object<'py>,
    scale_b: Object<'py>,
    offs: Option<Object<'py>>,
    counts: Option<Object<'py>>,
    bias: Option<Object<'py>>,
    scale_result: Option<Object<'py>>,
    expected_rows: Option<i64>,
    settings: RawSettings<'py>,
) -> Result<()> {
    const OP: Op = Op("scaled_grouped_mm");
    let (input, mat2) = (OP.tensor("input", input)?, OP.tensor("mat2", mat2)?);
    let (offs, counts) = (OP.optional("offs", offs)?, OP.optional("counts", counts)?);
    let (rank, form) = if offs.is_some() {
        (2, "with `offs`, `input` must be M×K")
    } else {
        (3, "without `offs`, `input` must be G×M×K")
    };
    ensure!(
        input.shape.len() == rank && mat2.shape.len() == 3,
        "{}: {form} and `mat2` G×K×N, but they are {:?} and {:?}",
        OP.0,
        input.shape,
        mat2.shape
    );
    // PyTorch's row scales lack the axis of K.
    let (mut scale_a, mut scale_b) = (
        OP.tensor("scale_a", scale_a)?,
        OP.tensor("scale_b", scale_b)?,
    );
    if scale_a.shape.len() == rank - 1 {
        scale_a.unsqueeze(rank - 1);
    }
    if scale_b.shape.len() == 2 {
        scale_b.unsqueeze(1);
    }
    let operands = Operands::new([input, mat2], [scale_a, scale_b])?;
    let (bias, multiplier) = (
        OP.optional("bias", bias)?,
        OP.optional("scale_result", scale_result)?,
    );
    let mut out = OP.tensor("out", out)?.into_batch();
    let settings = Settings::read(OP, &settings, out.dtype)?;

    let mut groups = match (&offs, &counts) {
        (Some(offs), None) => Some(Groups::packed(offs.view()?)),
        (None, Some(counts)) => Some(Groups::slots(counts.view()?)),
        (None, None) => None,
        _ => {
            return Err(invalid!(
                "{}: give `offs` or `counts`, but both are given",
                OP.0
            ));
        }
    };
    if let Some(rows) = expected_rows {
        let rows = usize::try_from(rows).map_err(|_| {
            invalid!(
                "{}: `expected_rows` must not be negative, but it is {rows}",
                OP.0
            )
        })?;
        groups = groups.map(|groups| groups.expected_rows(rows));
    }
    let ([a, b], mut options, out) = (
        operands.views()?,
        settings.options(&bias)?,
        out.batch_mut()?,
    );
    if let Some(multiplier) = &multiplier {
        options = options.result_multiplier(multiplier.view()?);
    }
    let bytes = operands.workspace_size(&options)?;
    run_with_workspace(
        &operands.codes[0],
        bytes,
        |stream, workspace| match groups {
            Some(groups) => grouped_mm_into(stream, a, b, groups, &options, out, workspace),
            None => batched_mm_into(stream, a, b, &options, out, workspace),
        },
    )
}
