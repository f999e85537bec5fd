//! Casts and quantization.

use fp8_ops::{
    Granularity, Overflow, QuantizeOptions, ScaleRule, ScaledTensorMut, Scaling, Source,
};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::call::{run, run_with_workspace};
use crate::error::{Result, choose, invalid};
use crate::tensor::{Object, Op, Tensor, view_optional};

const QUANTIZE: Op = Op("quantize");

pub const GRANULARITIES: [(&str, Granularity); 6] = [
    ("tensor", Granularity::PerTensor),
    ("row", Granularity::PerRow),
    ("column", Granularity::FirstAxis),
    ("1x128", Granularity::Group1x128),
    ("128x1", Granularity::Group128x1),
    ("128x128", Granularity::Block128x128),
];

pub fn parse_granularity(Op(op): Op, name: &str) -> Result<Granularity> {
    choose(op, "granularity", &GRANULARITIES, name)
}

/// What to quantize: see `describe` in `_sources.py`.
struct Input<'py> {
    /// A producer's name, or the granularity of FP8 codes.
    kind: PyBackedStr,
    x: Tensor<'py>,
    operands: [Option<Tensor<'py>>; 2],
    epsilon: f32,
}

impl<'py> Input<'py> {
    fn read(
        kind: PyBackedStr,
        x: Object<'py>,
        [first, second]: [Option<Object<'py>>; 2],
        epsilon: f32,
    ) -> Result<Self> {
        let names = match &*kind {
            "plain" | "layer_norm" => ["x", "weight", "bias"],
            "rms_norm" => ["x", "weight", "residual"],
            "silu_mul" => ["x", "up", ""],
            "gather" => ["x", "indices", ""],
            _ => ["codes", "scales", ""],
        };
        Ok(Self {
            kind,
            x: QUANTIZE.tensor(names[0], x)?,
            operands: [
                QUANTIZE.optional(names[1], first)?,
                QUANTIZE.optional(names[2], second)?,
            ],
            epsilon,
        })
    }

    fn view(&self) -> Result<Source<'_>> {
        let [first, second] = &self.operands;
        let (x, operands) = (
            self.x.view()?,
            [view_optional(first)?, view_optional(second)?],
        );
        let norm = |norm| {
            operands[0]
                .into_iter()
                .fold(norm, Source::weight)
                .epsilon(self.epsilon)
        };
        Ok(match (&*self.kind, first, operands[1].into_iter()) {
            ("plain", ..) => x.into(),
            ("layer_norm", _, bias) => bias.fold(norm(Source::layer_norm(x)), Source::bias),
            ("rms_norm", _, residual) => residual.fold(norm(Source::rms_norm(x)), Source::residual),
            ("silu_mul", Some(up), _) => Source::silu_mul(x, up.view()?),
            ("gather", Some(indices), _) => Source::gather(x, indices.view()?),
            (granularity, Some(scales), _) => (self
                .x
                .scaled(scales, parse_granularity(QUANTIZE, granularity)?)?)
            .into(),
            (kind, None, _) => {
                return Err(invalid!(
                    "quantize" => "the source {kind:?} needs a second tensor, but it is None"
                ));
            }
        })
    }
}

/// Codes and scales to write.
struct Output<'py>(Tensor<'py>, Tensor<'py>);

impl<'py> Output<'py> {
    fn read(codes: Object<'py>, scales: Object<'py>) -> Result<Self> {
        // The caller chose the codes through this argument.
        Ok(Self(
            QUANTIZE.tensor("dtype", codes)?,
            QUANTIZE.tensor("scales", scales)?,
        ))
    }

    fn view_mut(&mut self, granularity: &str) -> Result<ScaledTensorMut<'_>> {
        (self.0).scaled_mut(&mut self.1, parse_granularity(QUANTIZE, granularity)?)
    }
}

fn launch(input: &Input, options: QuantizeOptions, out: ScaledTensorMut) -> Result<()> {
    let source = input.view()?;
    let bytes = fp8_ops::quantize_workspace_size(source, &options, &out)?;
    run_with_workspace(&input.x, bytes, |stream, workspace| {
        fp8_ops::quantize_into(stream, source, options, out, workspace)
    })
}

#[pyfunction]
pub fn quantize<'py>(
    codes: Object<'py>,
    scales: Object<'py>,
    amax_out: Option<Object<'py>>,
    residual_out: Option<Object<'py>>,
    x: Object<'py>,
    kind: PyBackedStr,
    first: Option<Object<'py>>,
    second: Option<Object<'py>>,
    epsilon: f32,
    _dtype: Object<'py>,
    granularity: &str,
    transpose: bool,
    multiplier: Option<Object<'py>>,
    scale: Option<Object<'py>>,
    amax: Option<Object<'py>>,
    power_of_two: bool,
    margin: u32,
    max_amax: Option<f32>,
    max_multiplier: Option<f32>,
) -> Result<()> {
    let mut input = Input::read(kind, x, [first, second], epsilon)?;
    let mut out = Output::read(codes, scales)?;
    let mut amax_out = QUANTIZE.optional("amax_out", amax_out)?;
    let mut residual_out = QUANTIZE.optional("residual_out", residual_out)?;
    let given = (
        QUANTIZE.optional("multiplier", multiplier)?,
        QUANTIZE.optional("scale", scale)?,
        QUANTIZE.optional("amax", amax)?,
    );

    let rule = ScaleRule::new().power_of_two(power_of_two).margin(margin);
    let rule = max_amax.into_iter().fold(rule, ScaleRule::max_amax);
    let rule = max_multiplier
        .into_iter()
        .fold(rule, ScaleRule::max_multiplier);
    let scaling = match &given {
        (Some(multiplier), ..) => Scaling::Multiplier(multiplier.view()?),
        (_, Some(scale), _) => Scaling::Scale(scale.view()?),
        (.., Some(amax)) => Scaling::FromAmax(amax.view()?, rule),
        _ => Scaling::Dynamic(rule),
    };
    let mut options = QuantizeOptions::new().scaling(scaling).transpose(transpose);
    if let Some(amax) = &mut amax_out {
        options = options.amax_out(amax.view_mut()?);
    }
    if let Some(sum) = &mut residual_out {
        options = match input.operands[1].take_if(|residual| residual.is_same(sum)) {
            Some(_) => options.residual_in_place(sum.view_mut()?),
            None => options.residual_out(sum.view_mut()?),
        };
    }
    launch(&input, options, out.view_mut(granularity)?)
}

#[pyfunction]
pub fn quantize_both<'py>(
    codes: Object<'py>,
    scales: Object<'py>,
    transposed_codes: Object<'py>,
    transposed_scales: Object<'py>,
    x: Object<'py>,
    kind: PyBackedStr,
    first: Option<Object<'py>>,
    second: Option<Object<'py>>,
    epsilon: f32,
    _dtype: Object<'py>,
    granularity: &str,
    power_of_two: bool,
) -> Result<()> {
    let input = Input::read(kind, x, [first, second], epsilon)?;
    let mut out = Output::read(codes, scales)?;
    let mut transposed = Output::read(transposed_codes, transposed_scales)?;
    let scaling = Scaling::Dynamic(ScaleRule::new().power_of_two(power_of_two));
    let options = QuantizeOptions::new().scaling(scaling);
    let options = options.transposed_out(transposed.view_mut(granularity)?, scaling);
    launch(&input, options, out.view_mut(granularity)?)
}

#[pyfunction]
pub fn cast(out: Object, x: Object, _dtype: Object, saturate: bool) -> Result<()> {
    const OP: Op = Op("cast");
    let (x, mut out) = (OP.tensor("x", x)?, OP.tensor("dtype", out)?);
    let overflow = match saturate {
        true => Overflow::Saturate,
        false => Overflow::NonSaturating,
    };
    let (values, out) = (x.view()?, out.view_mut()?);
    run(&x, |stream| {
        fp8_ops::cast_into(stream, values, overflow, out)
    })
}

#[pyfunction]
pub fn amax(out: Object, x: Object, granularity: &str) -> Result<()> {
    const OP: Op = Op("amax");
    let (x, mut out) = (OP.tensor("x", x)?, OP.tensor("out", out)?);
    let (values, out) = (x.view()?, out.view_mut()?);
    let granularity = parse_granularity(OP, granularity)?;
    let bytes = fp8_ops::amax_workspace_size(values, granularity)?;
    run_with_workspace(&x, bytes, |stream, workspace| {
        fp8_ops::amax_into(stream, values, granularity, out, workspace)
    })
}

#[pyfunction]
pub fn count_codes(out: Object, codes: Object) -> Result<()> {
    const OP: Op = Op("count_codes");
    let (codes, mut out) = (OP.tensor("codes", codes)?, OP.tensor("out", out)?);
    let (view, out) = (codes.view()?, out.view_mut()?);
    run(&codes, |stream| {
        fp8_ops::count_codes_into(stream, view, out)
    })
}

#[pyfunction]
pub fn dequantize<'py>(
    out: Object<'py>,
    codes: Object<'py>,
    scales: Object<'py>,
    granularity: &str,
    _dtype: Object<'py>,
) -> Result<()> {
    const OP: Op = Op("dequantize");
    let (codes, scales) = (OP.tensor("codes", codes)?, OP.tensor("scales", scales)?);
    let mut out = OP.tensor("dtype", out)?;
    let x = codes.scaled(&scales, parse_granularity(OP, granularity)?)?;
    let out = out.view_mut()?;
    run(&codes, |stream| fp8_ops::dequantize_into(stream, x, out))
}
