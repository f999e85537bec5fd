//! The passes of `Float8Linear`.

use fp8_ops::linear::{Backward, Forward, GradientsMut, Keep, Recipe};
use fp8_ops::plumbing::SavedPart;
use fp8_ops::{Accumulation, Backend, Format, ScaleRule};
use pyo3::prelude::*;

use crate::call::new_bytes;
use crate::error::{Result, choose};
use crate::quantize::GRANULARITIES;
use crate::replay::{Key, run_pass};
use crate::tensor::{Object, Op, Tensor};

const OP: Op = Op("Float8Linear");

const KEEPS: [(&str, Option<Keep>); 3] = [
    ("nothing", None),
    ("amax", Some(Keep::Amax)),
    ("input", Some(Keep::Input)),
];

pub fn parse_recipe(name: &str, emulate: bool) -> Result<Recipe> {
    let recipe: Recipe = name.parse()?;
    Ok(if emulate {
        recipe.backend(Backend::Reference)
    } else {
        recipe
    })
}

/// The casts of the recipe with this name.
#[pyfunction]
pub fn describe_recipe(name: &str) -> Result<String> {
    Ok(parse_recipe(name, false)?.to_string())
}

/// Whether a cast is to E5M2, its granularity, and whether its scales are powers of two.
type Cast = (bool, &'static str, bool);

/// The casts of the two operands of the output, the input's gradient and the weight's gradient.
#[pyfunction]
pub fn recipe_casts(name: &str) -> Result<[Option<[Cast; 2]>; 3]> {
    let describe = |(format, granularity, rule)| {
        let found = GRANULARITIES
            .iter()
            .find(|(_, known)| *known == granularity);
        let (name, _) = found.expect("Python names every granularity");
        (
            format == Format::E5M2,
            *name,
            rule == ScaleRule::new().power_of_two(true),
        )
    };
    let products = parse_recipe(name, false)?.casts();
    Ok(products.map(|casts| Some(casts?.map(describe))))
}

/// `transposed`, `block`, the row multiple and the element size of a [`SavedPart`].
type Part = (bool, [Option<usize>; 2], usize, usize);

/// The alignment of the saved state's parts, and the parts. `dtype` is that of the output.
#[pyfunction]
pub fn saved_layout(recipe: &str, keep: &str, dtype: Object) -> Result<(usize, Vec<Part>)> {
    let (recipe, dtype) = (parse_recipe(recipe, false)?, OP.dtype("input", &dtype)?);
    let keep = choose(OP.0, "keep", &KEEPS, keep)?;
    let parts = keep.map(|keep| SavedPart::all(&recipe, keep, dtype));
    let parts = parts.into_iter().flatten().flatten();
    let describe = |part: SavedPart| {
        (
            part.transposed,
            part.block,
            part.row_multiple(),
            part.dtype.size(),
        )
    };
    Ok((SavedPart::ALIGNMENT, parts.map(describe).collect()))
}

#[pyfunction]
pub fn linear_forward<'py>(
    out: Object<'py>,
    saved: Object<'py>,
    input: Object<'py>,
    weight: Object<'py>,
    bias: Option<Object<'py>>,
    _dtype: Object<'py>,
    recipe: &str,
    emulate: bool,
    keep: &str,
    fast_accum: bool,
) -> Result<()> {
    let (input, weight) = (OP.tensor("input", input)?, OP.tensor("weight", weight)?);
    let bias = OP.optional("bias", bias)?;
    let (mut out, mut saved) = (OP.tensor("out", out)?, OP.tensor("saved", saved)?);
    let words = [
        "forward",
        recipe,
        keep,
        if fast_accum { "fast" } else { "" },
    ];
    let others = [bias.as_ref(), Some(&out), Some(&saved)];
    let key = Key::new(&words, [&input, &weight], &others).filter(|_| !emulate);
    let mut recipe = parse_recipe(recipe, emulate)?;
    if fast_accum {
        recipe = recipe.forward_accumulation(Accumulation::Fast);
    }

    let mut pass = Forward::new(recipe, input.view()?, weight.view()?, out.view_mut()?);
    if let Some(bias) = &bias {
        pass = pass.bias(bias.view()?);
    }
    if let Some(keep) = choose(OP.0, "keep", &KEEPS, keep)? {
        pass = pass.save(keep, saved.view_mut()?);
    }
    run_pass(&input, key, pass, Forward::workspace_size, Forward::run)
}

/// With `suspend`, it returns the tensor that [`linear_resume`] takes.
#[pyfunction]
#[pyo3(signature = (
    grad_input, grad_weight, grad_bias, grad_output, weight, input, saved,
    _input_dtype, _weight_dtype, _bias_dtype, recipe, emulate, keep, suspend = false
))]
pub fn linear_backward<'py>(
    grad_input: Option<Object<'py>>,
    grad_weight: Option<Object<'py>>,
    grad_bias: Option<Object<'py>>,
    grad_output: Object<'py>,
    weight: Object<'py>,
    input: Option<Object<'py>>,
    saved: Object<'py>,
    _input_dtype: Option<Object<'py>>,
    _weight_dtype: Option<Object<'py>>,
    _bias_dtype: Option<Object<'py>>,
    recipe: &str,
    emulate: bool,
    keep: &str,
    suspend: bool,
) -> Result<Option<Object<'py>>> {
    let grad_output = OP.tensor("grad_output", grad_output)?;
    let weight = OP.tensor("weight", weight)?;
    let (input, saved) = (OP.optional("input", input)?, OP.tensor("saved", saved)?);
    let mut grad_input = OP.optional("grad_input", grad_input)?;
    let mut grad_weight = OP.optional("grad_weight", grad_weight)?;
    let mut grad_bias = OP.optional("grad_bias", grad_bias)?;
    let others = [&input, &grad_input, &grad_weight, &grad_bias].map(Option::as_ref);
    let others = [&others[..], &[Some(&saved)]].concat();
    let key = Key::new(
        &["backward", recipe, keep],
        [&grad_output, &weight],
        &others,
    );
    let key = key.filter(|_| !emulate && !suspend);

    let mut gradients = GradientsMut::new();
    if let Some(out) = &mut grad_input {
        gradients = gradients.input(out.view_mut()?);
    }
    if let Some(out) = &mut grad_weight {
        gradients = gradients.weight(out.view_mut()?);
    }
    if let Some(out) = &mut grad_bias {
        gradients = gradients.bias(out.view_mut()?);
    }
    let recipe = parse_recipe(recipe, emulate)?;
    let mut pass = Backward::new(recipe, grad_output.view()?, weight.view()?, gradients);
    if let Some(input) = &input {
        pass = pass.input(input.view()?);
    }
    if let Some(keep) = choose(OP.0, "keep", &KEEPS, keep)? {
        pass = pass.saved(keep, saved.view()?);
    }
    let rest = suspend.then(|| new_bytes(&grad_output, pass.rest_size()?));
    let mut rest = OP.optional("rest", rest.transpose()?)?;
    if let Some(rest) = &mut rest {
        pass = pass.suspend(rest.view_mut()?);
    }
    run_backward(&grad_output, key, pass)?;
    Ok(rest.map(|rest| rest.object))
}

#[pyfunction]
pub fn linear_resume<'py>(
    grad_input: Object<'py>,
    grad_output: Object<'py>,
    weight: Object<'py>,
    rest: Object<'py>,
    recipe: &str,
    emulate: bool,
) -> Result<()> {
    let grad_output = OP.tensor("grad_output", grad_output)?;
    let (weight, rest) = (OP.tensor("weight", weight)?, OP.tensor("rest", rest)?);
    let mut grad_input = OP.tensor("grad_input", grad_input)?;
    let gradients = GradientsMut::new().input(grad_input.view_mut()?);
    let recipe = parse_recipe(recipe, emulate)?;
    let pass = Backward::new(recipe, grad_output.view()?, weight.view()?, gradients);
    run_backward(&grad_output, None, pass.resume(rest.view()?))
}

fn run_backward(on: &Tensor, key: Option<Key>, pass: Backward) -> Result<()> {
    run_pass(on, key, pass, Backward::workspace_size, Backward::run)
}
