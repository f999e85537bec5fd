//! Frozen layers with fused sources, and the gated MLP.

#[cfg(feature = "cuda")]
mod c_api;
mod unquantized;

use fp8_ops::DType::{BF16, F32};
use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::Format::{E4M3, E5M2};
use fp8_ops::Granularity::{Group1x128, PerRow, PerTensor};
use fp8_ops::linear::Activations::{self, Capped, Dynamic, Static, Unquantized};
use fp8_ops::linear::{FrozenLinear, FrozenMlp, FrozenWeight};
use fp8_ops::{
    Activation, DType, Device, MatmulOptions, Result, Source, Tensor, TensorMut, TensorRef,
    Workspace, quantize, quantize_with,
};
use fp8_sparse::{SparseLinear, sparsify};
use fp8_tests::{Random, assert_error, download, on_each_device, oracle, sqnr, upload};

on_each_device!(
    a_fused_source_keeps_the_bias_the_static_scale_and_the_cap,
    every_input_runs_in_a_workspace_sized_by_rows,
    a_second_bias_is_refused,
    an_input_of_another_scheme_is_refused,
    an_mlp_follows_the_oracle_with_few_rows_and_with_many,
    an_mlp_of_layers_that_do_not_fit_is_refused,
);

const QUANTIZED: [Activations; 5] = [
    Dynamic(PerRow),
    Dynamic(PerTensor),
    Dynamic(Group1x128),
    Static(0.05),
    Capped(20.0),
];

fn full(device: &Device, value: f32, shape: &[usize]) -> Tensor {
    upload(device, &vec![value; shape.iter().product()], F32, shape)
}

fn normal(device: &Device, deviation: f32, shape: &[usize]) -> Tensor {
    let len: usize = shape.iter().product();
    let values = Random::new(len as u64).normal(len);
    let values = Vec::from_iter(values.iter().map(|value| value * deviation));
    upload(device, &values, BF16, shape)
}

/// It sums 32 values, and adds 100.
fn summing(device: &Device, activations: Activations) -> Result<FrozenLinear> {
    let (weight, bias) = (full(device, 1.0, &[1, 32]), full(device, 100.0, &[1]));
    FrozenLinear::quantize(&weight, Some(bias.view()), activations)
}

fn a_fused_source_keeps_the_bias_the_static_scale_and_the_cap(device: &Device) -> Result<()> {
    // Each normalized value is 1, which the last two saturate at a quarter.
    let x = full(device, 3.0, &[1, 32]);
    for (activations, expected) in [
        (Dynamic(PerRow), 132.0),
        (Static(0.25 / 448.0), 108.0),
        (Capped(0.25), 108.0),
    ] {
        let y = download(&summing(device, activations)?.forward(Source::rms_norm(&x))?)[0];
        assert!((y - expected).abs() < 1e-3, "{activations:?}: {y}");
    }
    Ok(())
}

fn every_input_runs_in_a_workspace_sized_by_rows(device: &Device) -> Result<()> {
    let weight = normal(device, 1.0, &[24, 160]);
    let bias = || normal(device, 1.0, &[24]);
    for activations in QUANTIZED {
        let dense = FrozenLinear::quantize(&weight, Some(bias().view()), activations)?;
        sources_match_their_own_codes(device, &dense)?;
        if activations != Dynamic(Group1x128) {
            let sparse = SparseLinear::new(sparsify(&weight, E4M3)?, Some(bias()), activations)?;
            sources_match_their_own_codes(device, &sparse)?;
        }
    }
    Ok(())
}

fn sources_match_their_own_codes(
    device: &Device,
    layer: &FrozenLinear<impl FrozenWeight>,
) -> Result<()> {
    let (stream, options) = (device.default_stream(), MatmulOptions::new(BF16));
    let mut workspace = Workspace::new(device, layer.workspace_size_for_rows(6, &options)?)?;
    let (granularity, scaling) = layer.input_scaling().expect("it quantizes");
    let (x, weight) = (
        normal(device, 2.0, &[2, 3, 160]),
        normal(device, 1.0, &[160]),
    );
    let indices = Tensor::from_slice(device, &[5, 0, 5], [3])?;
    for source in [
        Source::from(&x),
        Source::rms_norm(&x).weight(&weight).residual(&x),
        Source::layer_norm(&x),
        Source::silu_mul(&x, &x),
        Source::gather(&x, &indices),
    ] {
        let codes = quantize_with(source, E4M3, granularity, scaling)?;
        let expected = layer.forward(Source::from(&codes))?;
        let mut out = Tensor::zeros(device, BF16, expected.shape())?;
        layer.forward_into(&stream, source, &options, &mut out, &mut workspace)?;
        assert_eq!(download(&out), download(&expected), "{source:?}");
    }
    Ok(())
}

fn a_second_bias_is_refused(device: &Device) -> Result<()> {
    let (x, bias) = (full(device, 1.0, &[1, 32]), full(device, 1000.0, &[1]));
    let (stream, options) = (device.default_stream(), MatmulOptions::new(F32).bias(&bias));
    let bare = FrozenLinear::quantize(&x, None, Dynamic(PerRow))?;
    let workspace = &mut Workspace::new(device, bare.workspace_size(&x, &options)?)?;
    let mut out = full(device, 7.0, &[1, 1]);

    let layer = summing(device, Dynamic(PerRow))?;
    let result = layer.forward_into(&stream, &x, &options, &mut out, workspace);
    assert_error(result, InvalidArgument, &["`options`", "no bias"]);
    assert_eq!(download(&out), [7.0]);
    bare.forward_into(&stream, &x, &options, &mut out, workspace)?;
    assert!((download(&out)[0] - 1032.0).abs() < 1e-3);
    Ok(())
}

fn an_input_of_another_scheme_is_refused(device: &Device) -> Result<()> {
    let x = full(device, 1.0, &[2, 32]);
    for (activations, format, granularity, words) in [
        (Dynamic(PerRow), E5M2, PerRow, ["E5M2", "E4M3"]),
        (Static(1.0), E4M3, PerRow, ["per row", "per tensor"]),
        (Unquantized, E4M3, PerRow, ["`x`", "not quantized"]),
    ] {
        let codes = quantize(&x, format, granularity)?;
        let result = summing(device, activations)?.forward(Source::from(&codes));
        assert_error(result, InvalidArgument, &words);
    }
    Ok(())
}

fn an_mlp_follows_the_oracle_with_few_rows_and_with_many(device: &Device) -> Result<()> {
    let (k, most) = (32, 1030);
    // The gated GEMM takes block scales only for the first width, and no f32.
    for (width, dtype) in [(128, BF16), (72, BF16), (128, F32)] {
        let weights = [[2 * width, k], [k, width]].map(|shape| normal(device, 0.14, &shape));
        let (x, bias) = (
            normal(device, 1.0, &[most, k]),
            normal(device, 0.5, &[2 * width]),
        );
        let expected = mlp_oracle(&x, &weights, &bias);
        for activations in QUANTIZED {
            let gate_up = FrozenLinear::quantize(&weights[0], Some(bias.view()), activations)?;
            let down = FrozenLinear::quantize(&weights[1], None, activations)?;
            let mlp = FrozenMlp::new(gate_up, Activation::Silu, down)?;
            for rows in [3, 511, 1023, most] {
                let y = added_to_one(&mlp, x.view().slice_rows(..rows)?, dtype, most)?;
                let decibels = sqnr(&expected[..rows * k], &y);
                assert!(
                    decibels > 21.0,
                    "{activations:?}, {rows}×{width}: {decibels} dB"
                );
            }
        }
    }
    Ok(())
}

/// The MLP's result, by way of adding it to an output of ones, in a workspace for `most` rows.
fn added_to_one(mlp: &FrozenMlp, x: TensorRef, dtype: DType, most: usize) -> Result<Vec<f32>> {
    let (device, options) = (x.device(), MatmulOptions::new(dtype).add_to_output(true));
    let workspace = &mut Workspace::new(device, mlp.workspace_size_for_rows(most, &options)?)?;
    let mut out = upload(device, &vec![1.0; x.len()], dtype, x.shape());
    let stream = device.default_stream();
    stream.check_capture(|stream| mlp.forward_into(stream, x, &options, &mut out, workspace))?;
    Ok(download(&out).iter().map(|y| y - 1.0).collect())
}

fn mlp_oracle(x: &Tensor, [gate_up, down]: &[Tensor; 2], bias: &Tensor) -> Vec<f64> {
    let (m, k, width, bias) = (x.rows(), x.cols(), down.cols(), download(bias));
    let both = oracle::product(&download(x), &download(gate_up), [m, 2 * width, k]);
    let activate = |index: usize| {
        let (row, col) = (index / width, index % width);
        let at = |col: usize| both[row * 2 * width + col].0 + f64::from(bias[col]);
        (at(col) / (1.0 + (-at(col)).exp()) * at(width + col)) as f32
    };
    let hidden = Vec::from_iter((0..m * width).map(activate));
    let y = oracle::product(&hidden, &download(down), [m, k, width]);
    y.into_iter().map(|(sum, _)| sum).collect()
}

fn an_mlp_of_layers_that_do_not_fit_is_refused(device: &Device) -> Result<()> {
    let gate_up = summing(device, Dynamic(PerRow))?;
    let mlp = FrozenMlp::new(gate_up, Activation::Silu, summing(device, Dynamic(PerRow))?);
    assert_error(mlp, InvalidArgument, &["`gate_up`", "64 rows"]);
    if !device.is_cpu() {
        let gate_up = FrozenLinear::quantize(&full(device, 1.0, &[64, 32]), None, Unquantized)?;
        let down = summing(&Device::cpu(), Unquantized)?;
        let mlp = FrozenMlp::new(gate_up, Activation::Silu, down);
        assert_error(mlp, InvalidArgument, &["`down`"]);
    }
    Ok(())
}
