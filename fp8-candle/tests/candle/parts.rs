//! Frozen layers from candle's FP8 tensors and back, dense and sparse.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use fp8_candle::{Activations, Bridge, Checkpoint, FrozenLinear, Granularity};
use serde_json::json;

use crate::checkpoint::{Tensors, write_quantized};
use crate::data::{PER_TOKEN, assert_error, layer, normal, sqnr, values};

on_each_device!(
    a_layer_is_rebuilt_from_its_parts,
    scales_of_16_bits_apply_to_a_slice_of_codes,
    bad_parts_are_refused,
    a_sparse_layer_gives_the_dense_ones_results_and_parts,
    a_sparse_layer_loads_from_a_checkpoint,
);

fn a_layer_is_rebuilt_from_its_parts(bridge: &Bridge) -> Result<()> {
    let device = bridge.device();
    let blocks = Activations::Dynamic(Granularity::Group1x128);
    // The rows of 41 codes are padded within the layer, and not in candle.
    for (activations, width, scales) in [
        (PER_TOKEN, 41, [136, 1]),
        (Activations::Static(0.01), 64, [136, 1]),
        (blocks, 272, [2, 3]),
    ] {
        let (original, x) = (layer(width, 136, device)?, normal(0, (5, width), device)?);
        let first = FrozenLinear::quantize(bridge, &original, activations)?;
        let (codes, bias) = (first.codes()?, first.bias()?.expect("it has a bias"));
        assert_eq!(
            (codes.dtype(), codes.dims()),
            (DType::F8E4M3, &[136, width][..])
        );
        assert_eq!(
            (first.scales()?.dims(), first.activations()),
            (&scales[..], activations)
        );
        assert_eq!(
            values(&bias)?,
            values(original.bias().expect("it has a bias"))?
        );

        let second = FrozenLinear::from_parts(
            bridge,
            &codes,
            &first.scales()?,
            first.granularity(),
            Some(&bias),
            activations,
        )?;
        drop((codes, bias));
        assert_eq!(values(&second.forward(&x)?)?, values(&first.forward(&x)?)?);
    }
    Ok(())
}

fn codes(device: &Device) -> Result<Tensor> {
    let codes = normal(0, (16, 64), &Device::Cpu)?.to_dtype(DType::F8E4M3)?;
    Ok(codes.to_device(device)?)
}

fn scales_of_16_bits_apply_to_a_slice_of_codes(bridge: &Bridge) -> Result<()> {
    let device = bridge.device();
    let slice = codes(device)?.narrow(1, 3, 32)?;
    let scales = normal(1, 16, device)?.abs()?.to_dtype(DType::BF16)?;
    let frozen = FrozenLinear::from_parts(
        bridge,
        &slice,
        &scales,
        Granularity::PerRow,
        None,
        PER_TOKEN,
    )?;
    assert!(frozen.bias()?.is_none());
    assert_eq!(values(&frozen.codes()?)?, values(&slice)?);

    let real = |x: &Tensor| x.to_device(&Device::Cpu)?.to_dtype(DType::F32);
    let weight = real(&slice)?.broadcast_mul(&real(&scales)?.unsqueeze(1)?)?;
    let y = frozen.forward(&Tensor::eye(32, DType::F32, device)?)?;
    assert!(sqnr(&weight.t()?, &y)? >= 100.0);
    Ok(())
}

fn bad_parts_are_refused(bridge: &Bridge) -> Result<()> {
    let (codes, scales) = (
        codes(bridge.device())?,
        normal(1, (16, 1), bridge.device())?.abs()?,
    );
    let build = |codes: &Tensor, scales: &Tensor, activations| {
        FrozenLinear::from_parts(
            bridge,
            codes,
            scales,
            Granularity::PerRow,
            None,
            activations,
        )
    };
    let values = normal(0, (16, 64), bridge.device())?;
    assert_error(build(&values, &scales, PER_TOKEN), &["`codes`", "f32"]);
    assert_error(
        build(&codes.t()?, &scales, PER_TOKEN),
        &["`codes`", "contiguous()"],
    );
    assert_error(
        build(&codes, &scales.narrow(0, 0, 8)?, PER_TOKEN),
        &["`scales`", "16×1", "8×1"],
    );
    assert_error(
        build(&codes, &scales.to_dtype(DType::U8)?, PER_TOKEN),
        &["`scales`", "u8"],
    );
    let stack = codes.reshape((2, 8, 64))?;
    assert_error(build(&stack, &scales, PER_TOKEN), &["2×8×64"]);
    let blocks = Activations::Dynamic(Granularity::Group1x128);
    assert_error(build(&codes, &scales, blocks), &["`activations`"]);
    assert_error(
        build(&codes, &scales, PER_TOKEN)?.to_sparse(),
        &["non-zero"],
    );
    Ok(())
}

/// A layer whose zeros are in different places in every other group of four.
fn pruned(device: &Device) -> Result<candle_nn::Linear> {
    let dense = layer(128, 48, device)?;
    let mask = Tensor::new(&[1f32, 0.0, 0.0, 1.0, 0.0, 1.0, 1.0, 0.0], device)?.repeat(16)?;
    Ok(candle_nn::Linear::new(
        dense.weight().broadcast_mul(&mask)?,
        dense.bias().cloned(),
    ))
}

fn a_sparse_layer_gives_the_dense_ones_results_and_parts(bridge: &Bridge) -> Result<()> {
    let dense = FrozenLinear::quantize(bridge, &pruned(bridge.device())?, PER_TOKEN)?;
    let sparse = dense.to_sparse()?;
    assert_eq!(values(&sparse.codes()?)?, values(&dense.codes()?)?);
    assert_eq!(values(&sparse.scales()?)?, values(&dense.scales()?)?);

    let x = Var::from_tensor(&normal(0, (5, 128), bridge.device())?)?;
    let (expected, got) = (dense.forward(&x)?, sparse.forward(&x)?);
    assert!(sqnr(&expected, &got)? >= 60.0);
    let gradient = |y: Tensor| values(y.backward()?.get(&x).expect("x is a variable"));
    assert_eq!(gradient(got)?, gradient(expected)?);
    Ok(())
}

fn a_sparse_layer_loads_from_a_checkpoint(bridge: &Bridge) -> Result<()> {
    let (weight, x) = (
        pruned(&Device::Cpu)?.weight().clone(),
        normal(0, (5, 128), &Device::Cpu)?,
    );
    let tensors = Tensors::from([
        ("up_proj.weight".to_owned(), weight.clone()),
        (
            "down_proj.weight".to_owned(),
            normal(1, (48, 128), &Device::Cpu)?,
        ),
    ]);
    let folder = write_quantized(&tensors, &json!({}))?;
    let model = Checkpoint::open(folder.path())?;
    let sparse = FrozenLinear::from_sparse_layers(bridge, &[model.layer("up_proj")?])?;
    let y = sparse.forward(&x.to_device(bridge.device())?)?;
    assert!(sqnr(&x.matmul(&weight.t()?)?, &y)? >= 25.0);
    let dense = FrozenLinear::from_sparse_layers(bridge, &[model.layer("down_proj")?]);
    assert_error(dense, &["`down_proj`", "non-zero"]);
    Ok(())
}
