//! Recipes with delayed scaling.

use fp8_ops::DType::F32;
use fp8_ops::Format::{E4M3, E5M2};
use fp8_ops::Granularity::PerTensor;
use fp8_ops::linear::{Backward, Cast, DelayedScales, Forward, GradientsMut, Keep, Recipe};
use fp8_ops::{Device, Result};
use fp8_tests::{download, on_each_device};

use super::{Step, assert_same_bits, assert_same_gradients, filled, run_backward, run_forward};

on_each_device!(
    the_second_step_on_the_same_data_matches_dynamic_scaling,
    a_delayed_cast_can_have_a_dynamic_second,
    an_infinite_gradient_raises_the_flag,
);

pub(super) fn all_delayed() -> Result<Recipe> {
    let (e4m3, e5m2) = (Cast::delayed(E4M3, 4), Cast::delayed(E5M2, 4));
    let builder = Recipe::builder().input(e4m3).weight(e4m3);
    builder.grad_output(e5m2).build()
}

fn the_second_step_on_the_same_data_matches_dynamic_scaling(device: &Device) -> Result<()> {
    let step = Step::new(device, F32, &[2, 20], [48, 32]);
    let mut dynamic = step.layer(Recipe::tensorwise(), true)?;
    let (expected_y, saved) = dynamic.forward(&step.x)?;
    let expected = dynamic.backward(&saved, &step.grad_output)?;

    let mut layer = step.layer(all_delayed()?, true)?;
    assert_same_bits(&layer.infer(&step.x)?, &expected_y, "inference");
    let (first_y, saved) = layer.forward(&step.x)?;
    assert_ne!(download(&first_y), download(&expected_y));
    assert_same_bits(&layer.forward(&step.x)?.0, &first_y, "before an update");
    layer.backward(&saved, &step.grad_output)?;
    layer.delayed_scales().update(&device.default_stream())?;

    let (y, saved) = layer.forward(&step.x)?;
    assert_same_bits(&y, &expected_y, "output");
    assert_same_gradients(&layer.backward(&saved, &step.grad_output)?, &expected, "");
    Ok(())
}

/// The forward pass then needs the input's amax twice: for the history, and for the backward pass.
fn a_delayed_cast_can_have_a_dynamic_second(device: &Device) -> Result<()> {
    let (stream, step) = (
        device.default_stream(),
        Step::new(device, F32, &[20], [48, 32]),
    );
    let builder = Recipe::builder().input(Cast::delayed(E4M3, 4));
    let recipe = (builder.input_for_grad_weight(Cast::dynamic(E4M3, PerTensor))).build()?;
    let mut scales = DelayedScales::new(device, recipe)?;
    let [mut y, _, mut grad_weight, _] = step.blank_results();

    let forward = Forward::new(recipe, &step.x, &step.weight, &mut y).delayed(&mut scales);
    let saved = run_forward(&stream, forward, Some(Keep::Amax))?;
    let gradients = GradientsMut::new().weight(&mut grad_weight);
    let backward = Backward::new(recipe, &step.grad_output, &step.weight, gradients);
    let backward = backward.input(&step.x).saved(Keep::Amax, &saved);
    run_backward(&stream, backward.delayed(&mut scales))?;
    scales.update(&stream)?;

    let mut dynamic = step.layer(Recipe::tensorwise(), false)?;
    let (_, saved) = dynamic.forward(&step.x)?;
    let expected = dynamic.backward(&saved, &step.grad_output)?.weight;
    assert_same_bits(&grad_weight, &expected, "grad_weight");
    let amax = download(&step.x)
        .iter()
        .fold(0.0, |max, x| x.abs().max(max));
    let multipliers: Vec<_> = scales.states().map(|x| download(x.multipliers())).collect();
    assert_eq!(multipliers, [[448.0 / amax]]);
    Ok(())
}

fn an_infinite_gradient_raises_the_flag(device: &Device) -> Result<()> {
    let step = Step::new(device, F32, &[4], [16, 16]);
    let mut layer = step.layer(all_delayed()?, false)?;
    let (y, saved) = layer.forward(&step.x)?;
    let gradients = layer.backward(&saved, &filled(&y, f32::NAN))?;
    assert!(download(&gradients.weight).iter().all(|x| x.is_nan()));

    layer.backward(&saved, &filled(&y, f32::INFINITY))?;
    let scales = layer.delayed_scales();
    scales.update(&device.default_stream())?;
    let flags: Result<Vec<_>> = scales.states().map(|x| x.take_non_finite()).collect();
    assert_eq!(flags?, [false, false, true]);
    Ok(())
}
