//! The frozen layer of experts.

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use fp8_candle::Activation::Silu;
use fp8_candle::{Bridge, Checkpoint, FrozenExperts, Granularity};
use serde_json::json;

use crate::checkpoint::{Tensors, write_quantized};
use crate::data::{HIGH_PRECISION, assert_error, normal, sqnr, values};

on_each_device!(
    quantized_stacks_give_the_layer,
    shards_of_a_checkpoint_add_up_to_the_layer,
    takes_a_batch_in_each_dtype_or_no_tokens,
    an_unknown_expert_adds_nothing_and_nan_stays_in_its_token,
    bad_input_is_refused,
);

/// Six roundings to E4M3 reach each output, and one leaves 31.5 dB.
const LEAST_SQNR: f64 = 22.0;
const TOKENS: usize = 30;
const EXPERTS: usize = 4;

/// The gates, the up and the down projections.
fn stacks(device: &Device) -> Result<[Tensor; 3]> {
    let stack = |seed, n, k| anyhow::Ok((normal(seed, (EXPERTS, n, k), device)? / 12.0)?);
    Ok([stack(1, 72, 144)?, stack(2, 72, 144)?, stack(3, 144, 72)?])
}

/// The tokens, the choices and their weights, and the layer's output by candle alone.
fn case(device: &Device) -> Result<[Tensor; 4]> {
    let (cpu, x) = (&Device::Cpu, normal(4, (TOKENS, 144), &Device::Cpu)?);
    let order = normal(5, (TOKENS, EXPERTS), cpu)?.arg_sort_last_dim(false)?;
    let (choices, weights) = (order.narrow(1, 0, 2)?, normal(6, (TOKENS, 2), cpu)?);
    let ([gate, up, down], mut expected) = (stacks(cpu)?, x.zeros_like()?);
    for expert in 0..EXPERTS {
        let project = |x: &Tensor, stack: &Tensor| x.matmul(&stack.get(expert)?.t()?);
        let activated = (project(&x, &gate)?.silu()? * project(&x, &up)?)?;
        let shares = (choices.eq(expert as u32)?.to_dtype(DType::F32)? * &weights)?;
        let results = project(&activated, &down)?.broadcast_mul(&shares.sum_keepdim(1)?)?;
        expected = (expected + results)?;
    }
    let [x, choices, weights] = [x, choices, weights].map(|it| it.to_device(device));
    Ok([x?, choices?, weights?, expected])
}

fn quantized_stacks_give_the_layer(bridge: &Bridge) -> Result<()> {
    let ([gate, up, down], device) = (stacks(bridge.device())?, bridge.device());
    let (gate_up, [x, choices, weights, expected]) = (Tensor::cat(&[gate, up], 1)?, case(device)?);
    for granularity in [Granularity::PerRow, Granularity::Block128x128] {
        let layer = FrozenExperts::quantize(bridge, &gate_up, &down, granularity, Silu)?;
        for choices in [&choices, &choices.to_dtype(DType::I64)?] {
            assert!(sqnr(&expected, &layer.forward(&x, choices, &weights)?)? > LEAST_SQNR);
        }
        let trained = Var::from_tensor(&x)?;
        let gradients = layer.forward(&trained, &choices, &weights)?.backward();
        assert!(gradients.is_err_and(|error| error.to_string().contains("no gradient")));
    }
    Ok(())
}

fn shards_of_a_checkpoint_add_up_to_the_layer(bridge: &Bridge) -> Result<()> {
    let (names, mut tensors) = (["gate", "up", "down"], Tensors::new());
    for (name, stack) in names.iter().zip(stacks(&Device::Cpu)?) {
        for expert in 0..EXPERTS {
            let name = format!("mlp.experts.{expert}.{name}_proj.weight");
            tensors.insert(name, stack.get(expert)?);
        }
    }
    let folder = write_quantized(&tensors, &json!({}))?;
    let model = Checkpoint::open(folder.path())?;
    let [gate, up, down] = names.map(|name| model.experts(&format!("mlp.experts.*.{name}_proj")));
    let (gate, up, down) = (gate?, up?, down?);
    let load = |range| FrozenExperts::from_layers(bridge, &[&gate, &up], &down, Silu, range);

    let [x, choices, weights, expected] = case(bridge.device())?;
    let [first, rest] = [0..1, 1..4].map(|range| load(range)?.forward(&x, &choices, &weights));
    assert!(sqnr(&expected, &(first? + rest?)?)? > LEAST_SQNR);
    assert_error(load(2..5), &["`experts`", "2..5"]);
    assert_error(load(2..2), &["`experts`", "2..2"]);
    let fewer = FrozenExperts::from_layers(bridge, &[&gate, &up], &down[..3], Silu, ..);
    assert_error(fewer, &["`gate_up`", "3 experts", "has 4"]);
    Ok(())
}

fn quantized(bridge: &Bridge) -> Result<FrozenExperts> {
    let [gate, up, down] = stacks(bridge.device())?;
    let gate_up = Tensor::cat(&[gate, up], 1)?;
    let layer = FrozenExperts::quantize(bridge, &gate_up, &down, Granularity::PerRow, Silu);
    Ok(layer?)
}

fn takes_a_batch_in_each_dtype_or_no_tokens(bridge: &Bridge) -> Result<()> {
    let layer = quantized(bridge)?;
    let [x, choices, weights, expected] = case(bridge.device())?.map(|it| it.reshape((5, 6, ())));
    let (x, choices, weights, expected) = (x?, choices?, weights?, expected?);
    for dtype in HIGH_PRECISION {
        let y = layer.forward(&x.to_dtype(dtype)?, &choices, &weights.to_dtype(dtype)?)?;
        assert!(y.dtype() == dtype && sqnr(&expected, &y)? > LEAST_SQNR);
    }
    let [x, choices, weights] = [x, choices, weights].map(|it| it.narrow(1, 0, 0));
    let y = layer.forward(&x?, &choices?, &weights?)?;
    assert_eq!(y.dims(), [5, 0, 144]);
    Ok(())
}

fn an_unknown_expert_adds_nothing_and_nan_stays_in_its_token(bridge: &Bridge) -> Result<()> {
    let (layer, device) = (quantized(bridge)?, bridge.device());
    let (x, weights) = (normal(0, (2, 144), device)?, normal(1, (2, 2), device)?);
    let choices = Tensor::new(&[[1, u32::MAX], [1, EXPERTS as u32]], device)?;
    let expected = layer.forward(&x, &choices.narrow(1, 0, 1)?, &weights.narrow(1, 0, 1)?)?;
    let x = x.broadcast_mul(&Tensor::new(&[[f32::NAN], [1.0]], device)?)?;
    let y = layer.forward(&x, &choices, &weights)?;
    assert!(values(&y.get(0)?)?.iter().all(|value| value.is_nan()));
    assert_eq!(values(&y.get(1)?)?, values(&expected.get(1)?)?);
    Ok(())
}

fn bad_input_is_refused(bridge: &Bridge) -> Result<()> {
    let (layer, [x, choices, weights, expected]) = (quantized(bridge)?, case(bridge.device())?);
    let (narrow, fewer) = (x.narrow(1, 0, 128)?, choices.narrow(0, 0, 7)?);
    let (single, scalar) = (weights.narrow(1, 0, 1)?, x.sum_all()?);
    assert_error(layer.forward(&narrow, &choices, &weights), &["`x`", "128"]);
    assert_error(layer.forward(&scalar, &choices, &weights), &["`x`"]);
    assert_error(layer.forward(&x, &fewer, &weights), &["`choices`", "7×2"]);
    assert_error(layer.forward(&x, &weights, &weights), &["`choices`", "f32"]);
    assert_error(layer.forward(&x, &choices, &single), &["`weights`", "30×1"]);
    assert!(sqnr(&expected, &layer.forward(&x, &choices, &weights)?)? > LEAST_SQNR);
    Ok(())
}
