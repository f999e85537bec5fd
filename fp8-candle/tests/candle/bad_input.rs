//! Bad input is a candle error with our message, and the next call works.

use anyhow::Result;
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::VarBuilder;
use fp8_candle::{
    Bridge, Checkpoint, Format, FrozenLinear, Granularity, Linear, Recipe, fake_quantize,
};
use serde_json::json;

use crate::checkpoint::{self, Tensors};
use crate::data::{PER_TOKEN, assert_error, layer, normal, sqnr};

on_each_device!(
    inputs_are_refused,
    parameters_are_refused,
    files_are_refused
);

fn inputs_are_refused(bridge: &Bridge) -> Result<()> {
    let (original, x) = (
        layer(32, 16, bridge.device())?,
        normal(0, (32, 32), bridge.device())?,
    );
    let frozen = FrozenLinear::quantize(bridge, &original, PER_TOKEN)?;
    let trainable = Linear::new(bridge, original.clone(), Recipe::rowwise());
    let cast = |x: &Tensor| fake_quantize(bridge, x, Format::E4M3, Granularity::PerRow);

    let codes = Tensor::zeros((32, 32), DType::F8E4M3, &Device::Cpu)?;
    let mut faults = vec![
        (x.to_dtype(DType::F64)?, vec!["`x`", "f64"]),
        (x.to_dtype(DType::U8)?, vec!["`x`", "u8"]),
        (codes.to_device(bridge.device())?, vec!["`x`", "E4M3"]),
        (x.t()?, vec!["`x`", "strides [1, 32]", "contiguous()"]),
        (x.i(0)?.broadcast_left(4)?, vec!["`x`", "strides [0, 1]"]),
        (
            x.reshape((4, 8, 32))?.narrow(1, 0, 3)?,
            vec!["`x`", "strides [256, 32, 1]"],
        ),
    ];
    if bridge.device().is_cuda() {
        faults.push((
            x.to_device(&Device::Cpu)?,
            vec!["`x` must be on Cuda", "on Cpu"],
        ));
        let on_another_stream = normal(0, (4, 32), &Device::new_cuda_with_stream(0)?)?;
        faults.push((on_another_stream, vec!["`x` must be on Cuda"]));
    }
    for (bad, words) in faults {
        assert_error(frozen.forward(&bad), &words);
        assert_error(trainable.forward(&bad), &words);
        assert_error(cast(&bad), &words);
    }
    for layer in [&frozen as &dyn Module, &trainable] {
        assert_error(
            layer.forward(&x.narrow(1, 0, 24)?),
            &["`x`", "32×24", "16×32"],
        );
        assert_error(layer.forward(&x.sum_all()?), &["`x`"]);
        assert!(sqnr(&original.forward(&x)?, &layer.forward(&x)?)? >= 25.0);
    }
    Ok(())
}

fn parameters_are_refused(bridge: &Bridge) -> Result<()> {
    let weight = normal(0, (16, 32), bridge.device())?;
    let faults = [
        (weight.to_dtype(DType::F64)?, None, ["`weight`", "f64"]),
        (
            weight.reshape((32, 16))?.t()?,
            None,
            ["`weight`", "strides"],
        ),
        (weight.reshape((2, 8, 32))?, None, ["`weight`", "2×8×32"]),
        (weight.clone(), Some(weight.i(0)?), ["`bias`", "32"]),
    ];
    for (bad_weight, bad_bias, words) in faults {
        let parameters = candle_nn::Linear::new(bad_weight, bad_bias);
        assert_error(
            FrozenLinear::quantize(bridge, &parameters, PER_TOKEN),
            &words,
        );
        assert_error(
            Linear::new(bridge, parameters, Recipe::rowwise()).forward(&weight),
            &words,
        );
    }
    Ok(())
}

fn files_are_refused(bridge: &Bridge) -> Result<()> {
    let tensors = Tensors::from([(
        "up_proj.weight".to_owned(),
        normal(0, (16, 32), &Device::Cpu)?,
    )]);
    let folder = checkpoint::write_quantized(&tensors, &json!({}))?;
    let model = Checkpoint::open(folder.path())?;
    assert_error(
        FrozenLinear::from_checkpoint(bridge, &model, "down_proj"),
        &["`down_proj.weight`"],
    );

    // Read as plain numbers, the codes would be hundreds of times too large.
    let file = std::fs::read(folder.path().join("model.safetensors"))?;
    let vb =
        VarBuilder::from_buffered_safetensors(file, DType::F32, bridge.device())?.pp("up_proj");
    let words = ["`up_proj`", "already quantized", "from_checkpoint"];
    assert_error(
        FrozenLinear::load(bridge, 32, 16, false, vb.clone(), PER_TOKEN),
        &words,
    );
    assert_error(
        Linear::load(bridge, 32, 16, false, vb, Recipe::rowwise()),
        &words,
    );
    Ok(())
}
