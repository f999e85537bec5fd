//! The passes in a CUDA graph, where an allocation or a synchronization would be an error.

use fp8_ops::DType::{BF16, U8};
use fp8_ops::Granularity::{Group1x128, PerRow};
use fp8_ops::linear::Activations::{Dynamic, Unquantized};
use fp8_ops::linear::{Backward, DelayedScales, Forward, GradientsMut, Keep, Recipe};
use fp8_ops::{Device, MatmulOptions, Result, Stream, Tensor, Workspace, bf16};
use fp8_tests::{Random, on_gpu};

use super::delayed::all_delayed;
use super::frozen::CALIBRATED;
use super::{RECIPES, Step, assert_same_bits, recipe};

on_gpu!(
    a_training_step_replays_on_new_data,
    a_frozen_layer_replays_on_new_data,
);

/// All the memory of a training step.
struct Trainer {
    recipe: Recipe,
    results: [Tensor; 4],
    saved: Tensor,
    scales: DelayedScales,
    workspace: Workspace,
}

impl Trainer {
    fn new(step: &Step, recipe: Recipe) -> Result<Self> {
        let (device, mut results) = (step.x.device(), step.blank_results());
        let forward = Forward::new(recipe, &step.x, &step.weight, &mut results[0]);
        Ok(Self {
            recipe,
            saved: Tensor::zeros(device, U8, [forward.saved_size(Keep::Input)?])?,
            results,
            scales: DelayedScales::new(device, recipe)?,
            workspace: Workspace::new(device, 40 << 20)?,
        })
    }

    fn run(&mut self, stream: &Stream, step: &Step) -> Result<()> {
        let [y, input, weight, bias] = &mut self.results;
        Forward::new(self.recipe, &step.x, &step.weight, y)
            .bias(&step.bias)
            .save(Keep::Input, &mut self.saved)
            .delayed(&mut self.scales)
            .run(stream, &mut self.workspace)?;
        let gradients = GradientsMut::new().input(input).weight(weight).bias(bias);
        Backward::new(self.recipe, &step.grad_output, &step.weight, gradients)
            .saved(Keep::Input, &self.saved)
            .delayed(&mut self.scales)
            .run(stream, &mut self.workspace)?;
        self.scales.update(stream)
    }
}

fn refill(tensor: &mut Tensor, seed: u64) -> Result<()> {
    let values = Random::new(seed).normal(tensor.len());
    tensor.copy_from_slice(&values.into_iter().map(bf16::from_f32).collect::<Vec<_>>())
}

fn a_training_step_replays_on_new_data(device: &Device) -> Result<()> {
    let stream = device.default_stream();
    for recipe in [all_delayed()?].into_iter().chain(RECIPES.map(recipe)) {
        let mut step = Step::new(device, BF16, &[300], [144, 272]);
        let (mut direct, mut captured) =
            (Trainer::new(&step, recipe)?, Trainer::new(&step, recipe)?);
        direct.run(&stream, &step)?;
        let graph = device.capture(|stream| captured.run(stream, &step))?;
        // From here on, only the graph keeps these buffers alive.
        drop((captured.workspace, captured.saved, captured.scales));
        graph.launch(&stream)?;

        refill(&mut step.x, 1)?;
        refill(&mut step.grad_output, 2)?;
        graph.launch(&stream)?;
        direct.run(&stream, &step)?;
        for (got, expected) in captured.results.iter().zip(&direct.results) {
            assert_same_bits(got, expected, &recipe.to_string());
        }
    }
    Ok(())
}

fn a_frozen_layer_replays_on_new_data(device: &Device) -> Result<()> {
    for activations in [
        Dynamic(PerRow),
        CALIBRATED,
        Dynamic(Group1x128),
        Unquantized,
    ] {
        let mut step = Step::new(device, BF16, &[8], [144, 272]);
        let layer = step.layer(Recipe::default(), true)?.freeze(activations)?;
        let ([mut y, ..], options) = (step.blank_results(), MatmulOptions::new(BF16));
        let mut workspace = Workspace::new(device, layer.workspace_size(&step.x, &options)?)?;
        let graph = device.capture(|stream| {
            layer.forward_into(stream, &step.x, &options, &mut y, &mut workspace)
        })?;

        refill(&mut step.x, 1)?;
        let expected = layer.forward(&step.x)?;
        drop((layer, workspace));
        graph.launch(&device.default_stream())?;
        assert_same_bits(&y, &expected, &format!("{activations:?}"));
    }
    Ok(())
}
