//! The layer for inference.

use std::thread;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::VarBuilder;
use fp8_candle::{Activations, Bridge, Checkpoint, FrozenLinear, Granularity};
use serde_json::json;

use crate::checkpoint::{self, Tensors};
use crate::data::{HIGH_PRECISION, PER_TOKEN, layer, normal, sqnr, values};

on_each_device!(
    is_near_candles_layer,
    takes_no_rows,
    loads_from_a_var_builder,
    loads_and_fuses_a_checkpoints_layers,
    passes_a_gradient_to_its_input,
    keeps_its_order_among_candles_ops_on_any_thread,
);

const MIN_SQNR_DB: f64 = 25.0;

fn is_near_candles_layer(bridge: &Bridge) -> Result<()> {
    let blocks = Activations::Dynamic(Granularity::Group1x128);
    for activations in [
        PER_TOKEN,
        blocks,
        Activations::Unquantized,
        Activations::Static(0.01),
    ] {
        for shape in [&[1, 256][..], &[2, 9, 256], &[2, 1, 3, 41]] {
            let original = layer(shape[shape.len() - 1], 72, bridge.device())?;
            let frozen = FrozenLinear::quantize(bridge, &original, activations)?;
            let x = normal(0, shape, bridge.device())?;
            for dtype in HIGH_PRECISION {
                let y = frozen.forward(&x.to_dtype(dtype)?)?;
                assert!(y.dtype() == dtype && y.device().same_device(bridge.device()));
                let sqnr = sqnr(&original.forward(&x)?, &y)?;
                assert!(
                    sqnr >= MIN_SQNR_DB,
                    "{activations:?} {shape:?} {dtype:?}: {sqnr} dB"
                );
            }
        }
    }
    Ok(())
}

fn takes_no_rows(bridge: &Bridge) -> Result<()> {
    let frozen = FrozenLinear::quantize(bridge, &layer(32, 16, bridge.device())?, PER_TOKEN)?;
    let x = normal(0, (2, 3, 32), bridge.device())?.narrow(1, 3, 0)?;
    assert_eq!(frozen.forward(&x)?.dims(), [2, 0, 16]);
    Ok(())
}

fn tensors_of(name: &str, layer: &candle_nn::Linear) -> Tensors {
    let bias = layer
        .bias()
        .map(|bias| (format!("{name}.bias"), bias.clone()));
    let weight = (format!("{name}.weight"), layer.weight().clone());
    bias.into_iter().chain([weight]).collect()
}

fn loads_from_a_var_builder(bridge: &Bridge) -> Result<()> {
    let original = layer(64, 48, bridge.device())?;
    let vb = VarBuilder::from_tensors(tensors_of("up", &original), DType::BF16, bridge.device());
    let frozen = FrozenLinear::load(bridge, 64, 48, true, vb.pp("up"), PER_TOKEN)?;
    let x = normal(0, (5, 64), bridge.device())?;
    assert!(sqnr(&original.forward(&x)?, &frozen.forward(&x)?)? >= MIN_SQNR_DB);
    Ok(())
}

fn loads_and_fuses_a_checkpoints_layers(bridge: &Bridge) -> Result<()> {
    let (q, k) = (layer(64, 48, &Device::Cpu)?, layer(64, 16, &Device::Cpu)?);
    let mut tensors = tensors_of("q_proj", &q);
    tensors.extend(tensors_of("k_proj", &k));
    let folder = checkpoint::write_quantized(&tensors, &json!({}))?;
    let model = Checkpoint::open(folder.path())?;
    let x = normal(0, (5, 64), &Device::Cpu)?;
    let (q, k, x) = (
        q.forward(&x)?,
        k.forward(&x)?,
        x.to_device(bridge.device())?,
    );

    let alone = FrozenLinear::from_checkpoint(bridge, &model, "q_proj")?;
    assert!(sqnr(&q, &alone.forward(&x)?)? >= MIN_SQNR_DB);
    let parts = [
        model.layer("q_proj")?.shard_rows(1, 2)?,
        model.layer("k_proj")?,
    ];
    let fused = FrozenLinear::from_layers(bridge, &parts)?;
    let expected = Tensor::cat(&[q.narrow(1, 24, 24)?, k], 1)?;
    assert!(sqnr(&expected, &fused.forward(&x)?)? >= MIN_SQNR_DB);
    Ok(())
}

fn passes_a_gradient_to_its_input(bridge: &Bridge) -> Result<()> {
    let original = layer(64, 48, bridge.device())?;
    let frozen = FrozenLinear::quantize(bridge, &original, PER_TOKEN)?;
    let grad_y = normal(3, (5, 48), bridge.device())?;
    for dtype in HIGH_PRECISION {
        let x = Var::from_tensor(&normal(0, (5, 64), bridge.device())?.to_dtype(dtype)?)?;
        let gradients = (frozen.forward(&x)? * grad_y.to_dtype(dtype)?)?.backward()?;
        let got = gradients.get(&x).expect("x is a variable");
        assert!(sqnr(&grad_y.matmul(original.weight())?, got)? >= MIN_SQNR_DB);
    }
    Ok(())
}

/// Nothing synchronizes before the end, and each input is freed at once, so its memory is reused.
fn keeps_its_order_among_candles_ops_on_any_thread(bridge: &Bridge) -> Result<()> {
    const STEPS: usize = 60;
    let device = bridge.device();
    let rotation = Tensor::eye(256, DType::F32, device)?
        .roll(1, 0)?
        .contiguous()?;
    let rotate =
        FrozenLinear::quantize(bridge, &candle_nn::Linear::new(rotation, None), PER_TOKEN)?;
    let chain = move |device: Device| -> Result<()> {
        // Signs are exact in FP8.
        let start = normal(0, (64, 256), &device)?.sign()?;
        let mut x = start.clone();
        for _ in 0..STEPS {
            x = rotate.forward(&x.neg()?)?.sign()?;
        }
        assert!(values(&x)? == values(&start.roll(STEPS as i32, 1)?)?);
        Ok(())
    };
    let threads = [(); 2].map(|()| {
        let (chain, device) = (chain.clone(), device.clone());
        thread::spawn(move || chain(device))
    });
    drop(chain);
    (threads.into_iter()).try_for_each(|thread| thread.join().expect("the chain is right"))
}
