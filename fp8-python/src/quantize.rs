//! Casts and quantization.
//!
//! An op that may need a workspace returns the bytes that it lacks, having done nothing, or 0 once
//! it has run. So most calls cross from Python once, and PyTorch allocates for the others.

use fp8_ops::plumbing::error;
use fp8_ops::{
    DType, Granularity, Overflow, QuantizeOptions, Result, ScaleRule, ScaledTensorMut, Scaling,
    Shape, Source, Workspace,
};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::call::{RawStream, run};
use crate::matmul::operand;
use crate::tensor::RawTensor;

const QUANTIZE: &str = "quantize";

const GRANULARITIES: [(&str, Granularity); 6] = [
    ("tensor", Granularity::PerTensor),
    ("row", Granularity::PerRow),
    ("column", Granularity::FirstAxis),
    ("1x128", Granularity::Group1x128),
    ("128x1", Granularity::Group128x1),
    ("128x128", Granularity::Block128x128),
];

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(scales_shape, module)?)?;
    module.add_function(wrap_pyfunction!(cast, module)?)?;
    module.add_function(wrap_pyfunction!(amax, module)?)?;
    module.add_function(wrap_pyfunction!(quantize, module)?)?;
    module.add_function(wrap_pyfunction!(dequantize, module)?)
}

fn parse_granularity(op: &str, name: &str) -> Result<Granularity> {
    let known = GRANULARITIES.iter().find(|(known, _)| *known == name);
    known.map(|&(_, granularity)| granularity).ok_or_else(|| {
        let names = GRANULARITIES.map(|(name, _)| name);
        error!(
            InvalidArgument,
            "{op}: `granularity` must be one of {names:?}, but it is {name:?}"
        )
    })
}

/// A kind, `x`, two operands and epsilon: see `RawSource` in `_sources.py`.
#[derive(FromPyObject)]
struct RawSource(
    PyBackedStr,
    RawTensor,
    Option<RawTensor>,
    Option<RawTensor>,
    f32,
);

impl RawSource {
    fn view(&self) -> Result<Source<'_>> {
        let Self(kind, x, first, second, epsilon) = self;
        let view = x.view(QUANTIZE)?;
        let operands = [
            RawTensor::optional(first, QUANTIZE)?,
            RawTensor::optional(second, QUANTIZE)?,
        ];
        let norm = |norm| {
            operands[0]
                .into_iter()
                .fold(norm, Source::weight)
                .epsilon(*epsilon)
        };
        Ok(match (&**kind, first, operands) {
            ("layer_norm", _, [_, bias]) => bias
                .into_iter()
                .fold(norm(Source::layer_norm(view)), Source::bias),
            ("rms_norm", _, [_, residual]) => residual
                .into_iter()
                .fold(norm(Source::rms_norm(view)), Source::residual),
            ("silu_mul", _, [Some(up), _]) => Source::silu_mul(view, up),
            (granularity, Some(scales), _) => operand(
                QUANTIZE,
                x,
                scales,
                parse_granularity(QUANTIZE, granularity)?,
            )?
            .into(),
            _ => view.into(),
        })
    }
}

/// `power_of_two`, `margin`, `max_amax` and `max_multiplier`.
#[derive(FromPyObject)]
struct RawRule(bool, u32, Option<f32>, Option<f32>);

impl RawRule {
    fn build(&self) -> ScaleRule {
        let &Self(power_of_two, margin, max_amax, max_multiplier) = self;
        let rule = ScaleRule::new().power_of_two(power_of_two).margin(margin);
        let rule = max_amax.into_iter().fold(rule, ScaleRule::max_amax);
        max_multiplier
            .into_iter()
            .fold(rule, ScaleRule::max_multiplier)
    }
}

/// Codes, scales, their granularity, a rule, and a given tensor whose name tells what it is.
#[derive(FromPyObject)]
struct RawOutput(
    RawTensor,
    RawTensor,
    PyBackedStr,
    RawRule,
    Option<RawTensor>,
);

impl RawOutput {
    fn view_mut(&mut self) -> Result<(ScaledTensorMut<'_>, Scaling<'_>)> {
        let Self(codes, scales, granularity, rule, given) = self;
        let dtype = codes.dtype(QUANTIZE)?;
        dtype.format().ok_or_else(|| {
            error!(
                InvalidArgument,
                "{QUANTIZE}: `dtype` must be FP8, but it is {dtype}"
            )
        })?;
        let scaling = match &*given {
            None => Scaling::Dynamic(rule.build()),
            Some(given) if given.name == "multiplier" => Scaling::Multiplier(given.view(QUANTIZE)?),
            Some(given) if given.name == "scale" => Scaling::Scale(given.view(QUANTIZE)?),
            Some(given) => Scaling::FromAmax(given.view(QUANTIZE)?, rule.build()),
        };
        let (codes, scales) = (codes.view_mut(QUANTIZE)?, scales.view_mut(QUANTIZE)?);
        let granularity = parse_granularity(QUANTIZE, granularity)?;
        Ok((
            ScaledTensorMut::from_parts(codes, scales, granularity, DType::F32)?,
            scaling,
        ))
    }
}

/// The optional `amax_out` and `residual_out`. The second is named "residual" if it is also that.
#[derive(FromPyObject)]
struct RawExtras(Option<RawTensor>, Option<RawTensor>);

impl RawExtras {
    fn options(&mut self) -> Result<QuantizeOptions<'_>> {
        let mut options = QuantizeOptions::new();
        if let Some(amax) = &mut self.0 {
            options = options.amax_out(amax.view_mut(QUANTIZE)?);
        }
        let Some(sum) = &mut self.1 else {
            return Ok(options);
        };
        Ok(if sum.name == "residual" {
            options.residual_in_place(sum.view_mut(QUANTIZE)?)
        } else {
            options.residual_out(sum.view_mut(QUANTIZE)?)
        })
    }
}

/// Runs `op` if it needs no workspace or has one. Otherwise returns the bytes that it needs.
fn with_workspace(
    name: &str,
    needed: usize,
    memory: &mut Option<RawTensor>,
    op: impl FnOnce(&mut Workspace) -> Result<()>,
) -> Result<usize> {
    let mut workspace = match memory {
        None if needed > 0 => return Ok(needed),
        None => Workspace::default(),
        Some(memory) => {
            let mut bytes = memory.view_mut(name)?;
            // SAFETY: these are the bytes of a writable view, which outlives the workspace.
            unsafe { Workspace::from_raw_parts(bytes.device(), bytes.as_mut_ptr(), bytes.len()) }?
        }
    };
    op(&mut workspace).map(|()| 0)
}

#[pyfunction]
fn scales_shape(
    py: Python,
    stream: RawStream,
    op: &str,
    granularity: &str,
    shape: Vec<usize>,
) -> PyResult<Vec<usize>> {
    run(py, stream, |_| {
        Ok(parse_granularity(op, granularity)?
            .scales_shape(Shape::new(op, &shape)?)
            .to_vec())
    })
}

#[pyfunction]
fn cast(
    py: Python,
    stream: RawStream,
    x: RawTensor,
    mut out: RawTensor,
    saturate: bool,
) -> PyResult<()> {
    const OP: &str = "cast";
    let overflow = if saturate {
        Overflow::Saturate
    } else {
        Overflow::NonSaturating
    };
    run(py, stream, |stream| {
        fp8_ops::cast_into(stream, x.view(OP)?, overflow, out.view_mut(OP)?)
    })
}

#[pyfunction]
fn amax(
    py: Python,
    stream: RawStream,
    x: RawTensor,
    granularity: &str,
    mut out: RawTensor,
    mut workspace: Option<RawTensor>,
) -> PyResult<usize> {
    const OP: &str = "amax";
    run(py, stream, |stream| {
        let (x, granularity) = (x.view(OP)?, parse_granularity(OP, granularity)?);
        let needed = fp8_ops::amax_workspace_size(x, granularity)?;
        with_workspace(OP, needed, &mut workspace, |workspace| {
            fp8_ops::amax_into(stream, x, granularity, out.view_mut(OP)?, workspace)
        })
    })
}

#[pyfunction]
fn quantize(
    py: Python,
    stream: RawStream,
    source: RawSource,
    mut outputs: [Option<RawOutput>; 2],
    mut extras: RawExtras,
    mut workspace: Option<RawTensor>,
) -> PyResult<usize> {
    run(py, stream, |stream| {
        let (source, options) = (source.view()?, extras.options()?);
        let [straight, transposed] = outputs
            .each_mut()
            .map(|output| output.as_mut().map(RawOutput::view_mut));
        let (options, (out, scaling)) = match (straight.transpose()?, transposed.transpose()?) {
            (Some(out), Some((transposed, scaling))) => {
                (options.transposed_out(transposed, scaling), out)
            }
            (Some(out), None) => (options, out),
            (None, Some(out)) => (options.transpose(true), out),
            (None, None) => return Ok(0),
        };
        let options = options.scaling(scaling);
        let needed = fp8_ops::quantize_workspace_size(source, &options, &out)?;
        with_workspace(QUANTIZE, needed, &mut workspace, |workspace| {
            fp8_ops::quantize_into(stream, source, options, out, workspace)
        })
    })
}

#[pyfunction]
fn dequantize(
    py: Python,
    stream: RawStream,
    codes: RawTensor,
    scales: RawTensor,
    granularity: &str,
    mut out: RawTensor,
) -> PyResult<()> {
    const OP: &str = "dequantize";
    run(py, stream, |stream| {
        let x = operand(OP, &codes, &scales, parse_granularity(OP, granularity)?)?;
        fp8_ops::dequantize_into(stream, x, out.view_mut(OP)?)
    })
}
