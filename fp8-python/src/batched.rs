//! The batched and the grouped GEMM.

use fp8_ops::plumbing::Matmul;
use fp8_ops::{
    Granularity, Groups, MatmulOptions, ScaledBatch, TensorRef, pad_groups_into, padded_group_cols,
};
use pyo3::prelude::*;

use crate::call::{new_bytes, run};
use crate::error::{Result, ensure, invalid};
use crate::gemm::{RawSettings, Scales, Settings, launch, weight};
use crate::tensor::{Object, Op, Tensor};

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

    fn multiply(
        &self,
        groups: Option<&Groups>,
        options: &MatmulOptions,
        mut out: Tensor,
    ) -> Result<()> {
        let view = |side: usize| {
            let (codes, scales) = (&self.codes[side], &self.scales[side]);
            codes.format()?;
            let batch = codes.batch()?;
            ensure!(
                matches!(batch.shape().len(), 2 | 3),
                codes.op, codes.name => "must have two or three axes, but it has {}",
                codes.shape.len()
            );
            ScaledBatch::from_parts(batch, scales.tensor.batch()?, scales.granularity)
                .map_err(|error| scales.tensor.blame(error))
        };
        let matmul = Matmul::batched(view(0)?, view(1)?, groups, options);
        launch(&self.codes[0], &matmul, out.batch_mut()?)
    }
}

#[pyfunction(signature = (out, a, b, a_scale, b_scale, *settings))]
pub fn bmm<'py>(
    out: Object<'py>,
    a: Object<'py>,
    b: Object<'py>,
    a_scale: Object<'py>,
    b_scale: Object<'py>,
    settings: RawSettings<'py>,
) -> Result<()> {
    const OP: Op = Op("bmm_fp8");
    let codes = [OP.tensor("a", a)?, OP.tensor("b", b)?];
    let a_scale = OP.tensor("a_scale", a_scale)?;
    let operands = Operands::new(codes, [a_scale, OP.tensor("b_scale", b_scale)?])?;
    let out = OP.tensor("out", out)?.into_batch();
    let settings = Settings::read(OP, &settings, out.dtype)?;
    operands.multiply(None, &settings.options(&None, &None)?, out)
}

#[pyfunction(signature = (
    out, input, mat2, scale_a, scale_b, offs, counts, bias, scale_result, expected_rows, *settings
))]
pub fn scaled_grouped_mm<'py>(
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
    let mut scale_a = OP.tensor("scale_a", scale_a)?;
    let mut scale_b = OP.tensor("scale_b", scale_b)?;
    let bias = OP.optional("bias", bias)?;
    let scale_result = OP.optional("scale_result", scale_result)?;
    let mut out = OP.tensor("out", out)?.into_batch();
    let settings = Settings::read(OP, &settings, out.dtype)?;
    let options = settings.options(&bias, &scale_result)?;
    if let (Some(offs), None, 2, 2) = (&offs, &counts, input.shape.len(), mat2.shape.len()) {
        let (mat2, offs) = (weight(mat2)?, offs.view()?);
        ensure!(
            input.shape[1] == mat2.shape[1],
            OP.0, "mat2" => "must have a row for each of the {} columns of `input`, but it has {}",
            input.shape[1],
            mat2.shape[1]
        );
        let (a, b) = (Padded::new(&input, offs)?, Padded::new(&mat2, offs)?);
        let (a, b, groups) = (
            a.batch(&scale_a)?,
            b.batch(&scale_b)?,
            Groups::along_k(offs),
        );
        let matmul = Matmul::batched(a, b, Some(&groups), &options);
        return launch(&input, &matmul, out.batch_mut()?);
    }

    let (rank, form) = if offs.is_some() {
        (
            2,
            "with `offs`, `input` must be M×K and `mat2` G×K×N or K×N",
        )
    } else {
        (3, "without `offs`, `input` must be G×M×K and `mat2` G×K×N")
    };
    ensure!(
        input.shape.len() == rank && mat2.shape.len() == 3,
        OP.0 => "{form}, but they are {:?} and {:?}",
        input.shape,
        mat2.shape
    );
    // PyTorch's row scales lack the axis of K.
    if scale_a.shape.len() == rank - 1 {
        scale_a.unsqueeze(rank - 1);
    }
    if scale_b.shape.len() == 2 {
        scale_b.unsqueeze(1);
    }
    let operands = Operands::new([input, mat2], [scale_a, scale_b])?;
    let mut groups = match (&offs, &counts) {
        (Some(offs), None) => Some(Groups::packed(offs.view()?)),
        (None, Some(counts)) => Some(Groups::slots(counts.view()?)),
        (None, None) => None,
        _ => return Err(invalid!(OP.0 => "give `offs` or `counts`, but both are given")),
    };
    if let Some(rows) = expected_rows {
        ensure!(rows >= 0, OP.0, "expected_rows" => "must not be negative, but it is {rows}");
        groups = groups.map(|groups| groups.expected_rows(rows as usize));
    }
    operands.multiply(groups.as_ref(), &options, out)
}

/// A copy of an operand whose columns are divided into groups, with each group aligned.
struct Padded<'py> {
    /// The argument that it is a copy of.
    name: &'static str,
    codes: Tensor<'py>,
    groups: usize,
}

impl<'py> Padded<'py> {
    fn new(codes: &Tensor<'py>, offs: TensorRef) -> Result<Self> {
        let (name, groups, source) = (codes.name, offs.len(), codes.view()?);
        codes.format()?;
        let (rows, cols) = (source.rows(), padded_group_cols(source.cols(), groups));
        let mut copy = Op(codes.op).tensor(name, new_bytes(codes, rows * cols)?)?;
        (copy.dtype, copy.shape, copy.strides) = (codes.dtype, vec![rows, cols], vec![cols, 1]);
        let out = copy.view_mut()?;
        run(codes, |stream| pad_groups_into(stream, source, offs, out))?;
        Ok(Self {
            name,
            codes: copy,
            groups,
        })
    }

    /// With PyTorch's scales: one for each row of each group.
    fn batch<'a>(&'a self, scales: &'a Tensor) -> Result<ScaledBatch<'a>> {
        let (groups, rows) = (self.groups, self.codes.shape[0]);
        ensure!(
            scales.shape == [groups * rows] || scales.shape == [groups, rows],
            scales.op, scales.name => "must have {} values, {rows} for each of the {groups} groups \
             of `{}`, but it is {:?}",
            groups * rows,
            self.name,
            scales.shape
        );
        let codes = self.codes.view()?;
        (scales.view()?.reshape([groups, rows, 1]))
            .and_then(|scales| ScaledBatch::from_parts(codes, scales, Granularity::PerRow))
            .map_err(|error| scales.blame(error))
    }
}
