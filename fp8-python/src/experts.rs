//! Mixture-of-experts layers, and the ops that they are made of.

use std::ops::RangeTo;

use fp8_ops::experts::{
    FrozenExperts, GroupedBackward, GroupedForward, GroupedWeightCodes, Projection,
};
use fp8_ops::linear::GradientsMut;
use fp8_ops::{
    Activation, Granularity, ScaleRule, TensorMut, TensorRef, quantize_scatter_into, route_into,
};
use pyo3::prelude::*;

use crate::call::{run, run_with_workspace};
use crate::error::{Result, choose, restate};
use crate::linear::parse_recipe;
use crate::tensor::{Object, Op, Tensor, view_optional};

const FROZEN: Op = Op("FrozenExperts");
const GROUPED: Op = Op("grouped_linear");

const ACTIVATIONS: [(&str, Activation); 3] = [
    ("silu", Activation::Silu),
    ("gelu", Activation::Gelu),
    ("gelu_tanh", Activation::GeluTanh),
];

#[pyfunction]
pub fn route(
    offs: Object,
    rows: Object,
    tokens: Object,
    top_k_index: Object,
    _experts: usize,
    first_expert: usize,
) -> Result<()> {
    const OP: Op = Op("route");
    let choices = OP.tensor("top_k_index", top_k_index)?;
    let (mut offs, mut rows) = (OP.tensor("offs", offs)?, OP.tensor("rows", rows)?);
    let mut tokens = OP.tensor("tokens", tokens)?;
    let (offs, rows, tokens) = (offs.view_mut()?, rows.view_mut()?, tokens.view_mut()?);
    let ids = choices.view()?;
    run(&choices, |stream| {
        route_into(stream, ids, first_expert, offs, rows, Some(tokens))
    })
}

#[pyfunction]
pub fn quantize_scatter(codes: Object, scales: Object, input: Object, rows: Object) -> Result<()> {
    const OP: Op = Op("quantize_scatter");
    let (input, rows) = (OP.tensor("input", input)?, OP.tensor("rows", rows)?);
    let (mut codes, mut scales) = (OP.tensor("codes", codes)?, OP.tensor("scales", scales)?);
    let granularity = match scales.shape.last() {
        Some(1) => Granularity::PerRow,
        _ => Granularity::Group1x128,
    };
    let out = codes.scaled_mut(&mut scales, granularity)?;
    let (x, rows) = (input.view()?, rows.view()?);
    run(&input, |stream| {
        quantize_scatter_into(stream, x, rows, ScaleRule::new(), out)
    })
}

/// The tensors of one projection of `FrozenExperts`.
struct Stored<'py> {
    codes: Tensor<'py>,
    scales: Tensor<'py>,
    bias: Option<Tensor<'py>>,
}

impl<'py> Stored<'py> {
    fn read(
        names: [&'static str; 3],
        (codes, scales, bias): (Object<'py>, Object<'py>, Option<Object<'py>>),
    ) -> Result<Self> {
        Ok(Self {
            codes: FROZEN.tensor(names[0], codes)?,
            scales: FROZEN.tensor(names[1], scales)?,
            bias: FROZEN.optional(names[2], bias)?,
        })
    }

    fn view(&self) -> Result<Projection<TensorRef<'_>>> {
        use Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
        let (codes, scales) = (self.codes.view()?, self.scales.view()?);
        let granularity = match (&self.codes.shape[..], &self.scales.shape[..]) {
            (_, [_, 1, 1]) => PerTensor,
            ([_, n, _], [_, down, 1]) if down == n => PerRow,
            ([_, n, _], [_, down, _]) if down == n => Group1x128,
            _ => Block128x128,
        };
        Projection::new(codes, scales, granularity, view_optional(&self.bias)?).map_err(|error| {
            let error = error.with(|message| {
                let part = match &*message.argument {
                    "scales" => &self.scales,
                    "bias" => self.bias.as_ref().unwrap_or(&self.codes),
                    _ => &self.codes,
                };
                message.argument = part.name.into();
            });
            restate(FROZEN.0, error)
        })
    }
}

#[pyfunction]
pub fn frozen_experts<'py>(
    out: Object<'py>,
    hidden_states: Object<'py>,
    top_k_index: Object<'py>,
    top_k_weights: Object<'py>,
    gate_up: Object<'py>,
    gate_up_scale: Object<'py>,
    gate_up_bias: Option<Object<'py>>,
    down: Object<'py>,
    down_scale: Object<'py>,
    down_bias: Option<Object<'py>>,
    activation: &str,
    first_expert: usize,
    total_experts: usize,
) -> Result<()> {
    let input = FROZEN.tensor("hidden_states", hidden_states)?;
    let choices = FROZEN.tensor("top_k_index", top_k_index)?;
    let weights = FROZEN.tensor("top_k_weights", top_k_weights)?;
    let mut out = FROZEN.tensor("out", out)?;
    let names = ["gate_up_proj", "gate_up_proj_scale", "gate_up_proj_bias"];
    let gate_up = Stored::read(names, (gate_up, gate_up_scale, gate_up_bias))?;
    let names = ["down_proj", "down_proj_scale", "down_proj_bias"];
    let down = Stored::read(names, (down, down_scale, down_bias))?;
    let activation = choose(FROZEN.0, "activation", &ACTIVATIONS, activation)?;

    let restate = |error| restate(FROZEN.0, error);
    let layer = FrozenExperts::new(gate_up.view()?, down.view()?, activation)
        .and_then(|layer| layer.shard(first_expert, total_experts))
        .map_err(restate)?;
    let (x, choices, weights) = (input.view()?, choices.view()?, weights.view()?);
    let bytes = (layer.workspace_size(x.rows(), choices.cols())).map_err(restate)?;
    let out = out.view_mut()?;
    run_with_workspace(&input, bytes, |stream, workspace| {
        layer.forward_into(stream, x, choices, weights, out, workspace)
    })
}

/// Sizes the workspace of a pass of the grouped layer, and runs it on the device of a tensor.
macro_rules! run_pass {
    ($on:expr, $pass:expr) => {{
        let pass = $pass;
        let bytes = (pass.workspace_size()).map_err(|error| restate(GROUPED.0, error))?;
        run_with_workspace($on, bytes, |stream, workspace| pass.run(stream, workspace))
    }};
}

/// The part of a buffer that a pass takes. Python allocates enough for either recipe.
fn used(size: fp8_ops::Result<usize>, bytes: TensorRef) -> Result<RangeTo<usize>> {
    let size = size.map_err(|error| restate(GROUPED.0, error))?;
    Ok(..size.min(bytes.cols()))
}

fn prefix<'a>(bytes: &'a Tensor, size: fp8_ops::Result<usize>) -> Result<TensorRef<'a>> {
    let bytes = bytes.view()?;
    Ok(bytes.slice_cols(used(size, bytes)?)?)
}

fn prefix_mut<'a>(bytes: &'a mut Tensor, size: fp8_ops::Result<usize>) -> Result<TensorMut<'a>> {
    let used = used(size, bytes.view()?)?;
    Ok(bytes.view_mut()?.slice_cols(used)?)
}

#[pyfunction]
pub fn grouped_weight_codes(codes: Object, weight: Object, recipe: &str) -> Result<()> {
    let (weight, recipe) = (
        GROUPED.tensor("weight", weight)?,
        parse_recipe(recipe, false)?,
    );
    let mut codes = GROUPED.tensor("codes", codes)?;
    let codes = prefix_mut(&mut codes, GroupedWeightCodes::size(recipe, weight.view()?))?;
    run_pass!(
        &weight,
        GroupedWeightCodes::new(recipe, weight.view()?, codes)
    )
}

#[pyfunction]
pub fn grouped_forward<'py>(
    out: Object<'py>,
    saved: Object<'py>,
    input: Object<'py>,
    weight: Object<'py>,
    offs: Object<'py>,
    codes: Option<Object<'py>>,
    recipe: &str,
    emulate: bool,
    fast_accum: bool,
    save: bool,
) -> Result<()> {
    let (input, weight) = (
        GROUPED.tensor("input", input)?,
        GROUPED.tensor("weight", weight)?,
    );
    let (offs, codes) = (
        GROUPED.tensor("offs", offs)?,
        GROUPED.optional("codes", codes)?,
    );
    let (mut out, mut saved) = (GROUPED.tensor("out", out)?, GROUPED.tensor("saved", saved)?);
    let mut recipe = parse_recipe(recipe, emulate)?;
    if fast_accum {
        recipe = recipe.forward_accumulation(fp8_ops::Accumulation::Fast);
    }
    let (x, out) = (input.view()?, out.view_mut()?);
    let mut pass = GroupedForward::new(recipe, x, weight.view()?, offs.view()?, out);
    if let Some(codes) = &codes {
        let size = GroupedWeightCodes::size(recipe, weight.view()?);
        pass = pass.codes(prefix(codes, size)?);
    }
    if save {
        let saved = prefix_mut(&mut saved, pass.saved_size())?;
        pass = pass.save(saved);
    }
    run_pass!(&input, pass)
}

/// `input` is the forward pass's, or the bytes that it saved. With `suspend`, it fills `rest`.
#[pyfunction]
pub fn grouped_grad_weight<'py>(
    grad_weight: Object<'py>,
    rest: Object<'py>,
    grad_output: Object<'py>,
    weight: Object<'py>,
    offs: Object<'py>,
    input: Object<'py>,
    recipe: &str,
    emulate: bool,
    suspend: bool,
) -> Result<()> {
    let grad_output = GROUPED.tensor("grad_output", grad_output)?;
    let (input, weight) = (
        GROUPED.tensor("input", input)?,
        GROUPED.tensor("weight", weight)?,
    );
    let (offs, mut rest) = (GROUPED.tensor("offs", offs)?, GROUPED.tensor("rest", rest)?);
    let mut grad_weight = GROUPED.tensor("grad_weight", grad_weight)?;
    let gradients = GradientsMut::new().weight(grad_weight.view_mut()?);
    let (recipe, g) = (parse_recipe(recipe, emulate)?, grad_output.view()?);
    let mut pass = GroupedBackward::new(recipe, g, weight.view()?, offs.view()?, gradients);
    pass = match input.dtype {
        fp8_ops::DType::U8 => {
            let saved = prefix(&input, pass.saved_size())?;
            pass.saved(saved)
        }
        _ => pass.input(input.view()?),
    };
    if suspend {
        let rest = prefix_mut(&mut rest, pass.rest_size())?;
        pass = pass.suspend(rest);
    }
    run_pass!(&grad_output, pass)
}

#[pyfunction]
pub fn grouped_grad_input<'py>(
    grad_input: Object<'py>,
    grad_output: Object<'py>,
    weight: Object<'py>,
    offs: Object<'py>,
    rest: Option<Object<'py>>,
    codes: Option<Object<'py>>,
    recipe: &str,
    emulate: bool,
) -> Result<()> {
    let grad_output = GROUPED.tensor("grad_output", grad_output)?;
    let (weight, offs) = (
        GROUPED.tensor("weight", weight)?,
        GROUPED.tensor("offs", offs)?,
    );
    let (rest, codes) = (
        GROUPED.optional("rest", rest)?,
        GROUPED.optional("codes", codes)?,
    );
    let mut grad_input = GROUPED.tensor("grad_input", grad_input)?;
    let gradients = GradientsMut::new().input(grad_input.view_mut()?);
    let (recipe, g) = (parse_recipe(recipe, emulate)?, grad_output.view()?);
    let mut pass = GroupedBackward::new(recipe, g, weight.view()?, offs.view()?, gradients);
    if let Some(rest) = &rest {
        let rest = prefix(rest, pass.rest_size())?;
        pass = pass.resume(rest);
    }
    if let Some(codes) = &codes {
        let size = GroupedWeightCodes::size(recipe, weight.view()?);
        pass = pass.codes(prefix(codes, size)?);
    }
    run_pass!(&grad_output, pass)
}
