//! What the layer and its passes refuse.

use fp8_ops::DType::{BF16, E4M3, F16, F32, U8};
use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::linear::{Backward, DelayedScales, Forward, GradientsMut, Keep, Linear, Recipe};
use fp8_ops::{Accumulation, Backend, Device, Result, Tensor, Workspace};
use fp8_tests::{assert_error, download, on_each_device, on_gpu};

use super::delayed::all_delayed;
use super::{Step, run_forward};

on_each_device!(
    parameters_and_inputs_must_fit,
    the_gradient_must_be_like_the_output,
    saved_state_must_be_this_layers_and_current,
    a_refused_forward_pass_writes_nothing,
    a_refused_backward_pass_writes_nothing,
);
on_gpu!(
    tensors_must_share_a_device,
    delayed_scales_must_be_on_the_device,
);

#[track_caller]
fn refused<T>(result: Result<T>, words: &[&str]) {
    assert_error(result, InvalidArgument, words);
}

fn step(device: &Device) -> Step {
    Step::new(device, BF16, &[2, 4], [32, 16])
}

fn is_blank(tensor: &Tensor) -> bool {
    download(tensor).iter().all(|value| value.is_nan())
}

fn parameters_and_inputs_must_fit(device: &Device) -> Result<()> {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let new = |weight, bias| Linear::new(weight, bias, Recipe::default());
    refused(new(zeros(F32, &[2, 3, 4])?, None), &["`weight`", "2×3×4"]);
    refused(new(zeros(E4M3, &[3, 4])?, None), &["`weight`", "E4M3"]);
    let long_bias = Some(zeros(F32, &[4])?);
    refused(new(zeros(F32, &[3, 4])?, long_bias), &["`bias`", "1×3"]);

    let mut layer = new(zeros(F32, &[3, 4])?, None)?;
    refused(
        layer.forward(&zeros(F32, &[4, 3])?),
        &["`x`", "4 columns", "4×3"],
    );
    refused(layer.infer(&zeros(F32, &[])?), &["`x`", "a scalar"]);
    refused(layer.infer(&zeros(U8, &[4])?), &["`x`", "u8"]);
    refused(layer.compute_dtype(E4M3), &["`dtype`", "E4M3"]);
    Ok(())
}

fn the_gradient_must_be_like_the_output(device: &Device) -> Result<()> {
    let step = step(device);
    let mut layer = step.layer(Recipe::default(), true)?;
    let (_, saved) = layer.forward(&step.x)?;
    for (dtype, shape, word) in [
        (BF16, [2, 4, 16], "2×4×16"),
        (BF16, [4, 2, 32], "4×2×32"),
        (F16, [2, 4, 32], "of f16"),
    ] {
        let result = layer.backward(&saved, &Tensor::zeros(device, dtype, shape)?);
        refused(result, &["`grad_output`", "2×4×32 of bf16", word]);
    }
    Ok(())
}

fn saved_state_must_be_this_layers_and_current(device: &Device) -> Result<()> {
    let (step, recipe) = (step(device), Recipe::tensorwise());
    let mut layer = step.layer(recipe, true)?;
    let (_, saved) = layer.forward(&step.x)?;
    let twin = step
        .layer(recipe, true)?
        .backward(&saved, &step.grad_output);
    refused(twin, &["`saved`", "another layer"]);

    for (changed, words) in [
        (
            recipe.backend(Backend::Reference),
            ["`backend`", "Reference"],
        ),
        (
            recipe.forward_accumulation(Accumulation::Fast),
            ["`forward_accumulation`", "Fast"],
        ),
        (Recipe::rowwise(), ["the casts", "dyn_axs_e4m3"]),
    ] {
        layer.set_recipe(changed)?;
        refused(layer.backward(&saved, &step.grad_output), &words);
    }
    layer.set_recipe(recipe)?;
    layer.backward(&saved, &step.grad_output)?;
    layer.weight_mut();
    refused(layer.backward(&saved, &step.grad_output), &["`weight_mut`"]);
    Ok(())
}

fn a_refused_forward_pass_writes_nothing(device: &Device) -> Result<()> {
    let (step, stream) = (step(device), device.default_stream());
    let [mut y, mut like_x, ..] = step.blank_results();
    let mut workspace = Workspace::new(device, 1 << 20)?;
    let mut run = |pass: Forward| pass.run(&stream, &mut workspace);
    let (recipe, x, w) = (Recipe::default(), &step.x, &step.weight);

    refused(
        run(Forward::new(recipe, x, w, &mut like_x)),
        &["`out`", "8×32", "2×4×16"],
    );
    refused(
        run(Forward::new(recipe, x, w, &mut y).bias(x)),
        &["`bias`", "1×32"],
    );
    refused(
        run(Forward::new(all_delayed()?, x, w, &mut y)),
        &["`delayed`", "del_ten"],
    );
    let mut scales = DelayedScales::new(device, all_delayed()?)?;
    refused(
        run(Forward::new(recipe, x, w, &mut y).delayed(&mut scales)),
        &["`delayed`"],
    );

    let size = Forward::new(recipe, x, w, &mut y).saved_size(Keep::Amax)?;
    let mut bytes = Tensor::zeros(device, U8, [size + 1])?;
    let too_long = Forward::new(recipe, x, w, &mut y).save(Keep::Amax, &mut bytes);
    refused(run(too_long), &["`saved`", &format!("{size} u8")]);
    let shifted = bytes.view_mut().slice_cols(1..)?;
    let misaligned = Forward::new(recipe, x, w, &mut y).save(Keep::Amax, shifted);
    refused(run(misaligned), &["`saved`", "aligned"]);

    let pass = Forward::new(recipe, x, w, &mut y);
    let size = pass.workspace_size()?;
    let result = pass.run(&stream, &mut Workspace::new(device, size - 1)?);
    refused(result, &["`workspace`", &format!("{size} bytes")]);
    assert!(is_blank(&y) && is_blank(&like_x));
    Ok(())
}

fn a_refused_backward_pass_writes_nothing(device: &Device) -> Result<()> {
    let (step, stream) = (step(device), device.default_stream());
    let mut results = step.blank_results();
    let [y, input, weight, bias] = &mut results;
    let forward = Forward::new(Recipe::default(), &step.x, &step.weight, &mut *y);
    let saved = run_forward(&stream, forward, Some(Keep::Input))?;
    let mut workspace = Workspace::new(device, 1 << 20)?;
    let mut run = |pass: Backward| pass.run(&stream, &mut workspace);
    let (recipe, g, w) = (Recipe::default(), &step.grad_output, &step.weight);

    let swapped = GradientsMut::new().bias(&mut *bias).input(&mut *weight);
    refused(
        run(Backward::new(recipe, g, w, swapped)),
        &["`grad_input`", "8×16"],
    );
    let swapped = GradientsMut::new().bias(&mut *bias).weight(&mut *input);
    refused(
        run(Backward::new(recipe, g, w, swapped)),
        &["`grad_weight`", "32×16"],
    );
    let both = GradientsMut::new().input(&mut *input).weight(&mut *weight);
    refused(run(Backward::new(recipe, g, w, both)), &["needs the input"]);

    let mut rest = Tensor::zeros(device, U8, [16])?;
    let pass = Backward::new(recipe, g, w, GradientsMut::new().input(&mut *input));
    refused(run(pass.suspend(&mut rest)), &["`grad_input`", "resumes"]);
    let pass = Backward::new(recipe, g, w, GradientsMut::new().bias(&mut *bias));
    refused(run(pass.resume(&rest)), &["parameters", "suspends"]);
    let pass = Backward::new(recipe, g, w, GradientsMut::new().bias(&mut *bias));
    refused(
        run(pass.suspend(&mut rest)),
        &["`rest`", "2×4×32", "16 of u8"],
    );

    let fewer_rows = g.view().slice_rows(1..)?;
    let pass = Backward::new(recipe, fewer_rows, w, GradientsMut::new().bias(&mut *bias));
    refused(run(pass.input(&step.x)), &["`grad_output`", "8×32", "7×32"]);
    let pass = Backward::new(recipe, g, w, GradientsMut::new().bias(&mut *bias));
    refused(
        run(pass.saved(Keep::Amax, &saved)),
        &["`saved`", "`Keep::Amax`"],
    );
    let pass = Backward::new(recipe, g, w, GradientsMut::new().bias(bias).input(input));
    refused(
        pass.run(&stream, &mut Workspace::default()),
        &["`workspace`"],
    );
    assert!(results[1..].iter().all(is_blank));
    Ok(())
}

fn tensors_must_share_a_device(device: &Device) -> Result<()> {
    let (step, on_host) = (step(device), step(&Device::cpu()));
    let mut layer = step.layer(Recipe::default(), true)?;
    refused(layer.forward(&on_host.x), &["`x`", "cpu"]);
    let (_, saved) = layer.forward(&step.x)?;
    refused(
        layer.backward(&saved, &on_host.grad_output),
        &["`grad_output`", "cpu"],
    );
    let mixed = Linear::new(step.weight, Some(on_host.bias), Recipe::default());
    refused(mixed, &["`bias`", "cpu"]);
    Ok(())
}

fn delayed_scales_must_be_on_the_device(device: &Device) -> Result<()> {
    let (step, stream, recipe) = (step(device), device.default_stream(), all_delayed()?);
    let mut scales = DelayedScales::new(&Device::cpu(), recipe)?;
    let mut workspace = Workspace::new(device, 1 << 20)?;
    let [mut y, mut input, _, mut bias] = step.blank_results();

    let pass = Forward::new(recipe, &step.x, &step.weight, &mut y).delayed(&mut scales);
    refused(pass.run(&stream, &mut workspace), &["`delayed`", "cpu"]);
    let gradients = GradientsMut::new().input(&mut input).bias(&mut bias);
    let pass = Backward::new(recipe, &step.grad_output, &step.weight, gradients);
    let result = pass.delayed(&mut scales).run(&stream, &mut workspace);
    refused(result, &["`delayed`", "cpu"]);
    assert!([y, input, bias].iter().all(is_blank));
    Ok(())
}
