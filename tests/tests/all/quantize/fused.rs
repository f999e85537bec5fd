//! Norms, activations, amax and transposes in the same pass as the cast.

use fp8_ops::DType::{BF16, F16, F32};
use fp8_ops::Format::{E4M3, E5M2};
use fp8_ops::Granularity::{PerRow, PerTensor};
use fp8_ops::{
    Device, QuantizeOptions, Result, ScaleRule, Source, Tensor, quantize, quantize_both,
    quantize_shape, quantize_with,
};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device, upload};

use super::case::{Case, Mode, Producer, Residual, Target};
use super::{FORMATS, GRANULARITIES, ROW_GRANULARITIES, assert_same, model};

on_each_device!(
    a_given_multiplier_comes_with_amax,
    large_activations_come_with_amax,
    large_activations_pass_through_layer_norm,
    layer_norm_survives_a_large_mean,
    flat_rows_and_extreme_gates_stay_finite,
    a_nan_before_a_norm_spoils_its_row_alone,
    silu_takes_the_halves_of_one_tensor,
    both_orientations_equal_two_quantizations,
);

fn with_amax(shape: &[usize], multiplier: f32) -> Case {
    let out = Target::new(E4M3, PerTensor).mode(Mode::Multiplier(multiplier));
    Case {
        amax: Some(F32),
        ..Case::new(shape, F16, out)
    }
}

fn a_given_multiplier_comes_with_amax(device: &Device) {
    let random = &mut Random::new(7);
    for shape in [[1, 1, 15], [1, 10, 15], [1, 10, 512], [1, 10, 4096]] {
        for (multiplier, amax) in [0.2, 1.0]
            .into_iter()
            .flat_map(|each| HIGH_PRECISION.map(|amax| (each, Some(amax))))
        {
            let plain = Case {
                amax,
                dtype: random.pick(&HIGH_PRECISION),
                ..with_amax(&shape, multiplier)
            };
            plain.check(device);
            let dtype = Some(plain.dtype);
            for (weight, bias) in [
                (None, None),
                (dtype, None),
                (None, dtype),
                (dtype, dtype),
                (Some(F32), Some(BF16)),
            ] {
                Case {
                    producer: Producer::LayerNorm,
                    weight,
                    bias,
                    ..plain.clone()
                }
                .check(device);
            }
        }
    }
}

fn large_activations_come_with_amax(device: &Device) {
    with_amax(&[4, 2048, 4096], 0.2).check(device);
    Case::new(&[4, 2048, 4096], BF16, Target::new(E4M3, PerTensor)).check(device);
}

fn large_activations_pass_through_layer_norm(device: &Device) {
    let plain = with_amax(&[4, 2048, 4096], 0.2);
    Case {
        producer: Producer::LayerNorm,
        weight: Some(F16),
        bias: Some(F16),
        ..plain
    }
    .check(device);
}

/// In f32, the mean of the squares minus the square of the mean has no correct digit here.
fn layer_norm_survives_a_large_mean(device: &Device) {
    for (dtype, mean, deviation) in [
        (F32, 1e4, 0.01),
        (F32, -1e6, 1.0),
        (F16, 1000.0, 1.0),
        (BF16, 200.0, 1.0),
    ] {
        for cols in [15, 1368, 4096, 40000] {
            let plain = Case::new(&[5, cols], dtype, Target::new(E4M3, PerRow));
            Case {
                producer: Producer::LayerNorm,
                mean,
                deviation,
                ..plain
            }
            .check(device);
        }
    }
}

fn flat_rows_and_extreme_gates_stay_finite(device: &Device) -> Result<()> {
    for cols in [15, 256] {
        let fill = |value| upload(device, &vec![value; 2 * cols], F32, [2, cols]);
        let (zeros, threes, low, high) = (fill(0.0), fill(3.0), fill(-1e4), fill(1e4));
        for (name, source, expected) in [
            ("LayerNorm of a constant", Source::layer_norm(&threes), 0.0),
            ("RMSNorm of zeros", Source::rms_norm(&zeros), 0.0),
            ("a closed gate", Source::silu_mul(&low, &threes), 0.0),
            ("an open gate", Source::silu_mul(&high, &threes), 448.0),
        ] {
            let xq = quantize(source, E4M3, PerRow)?;
            assert!(
                download(xq.scales()).iter().all(|scale| scale.is_normal()),
                "{name}, {cols} wide"
            );
            assert_eq!(
                download(xq.codes()),
                vec![expected; 2 * cols],
                "{name}, {cols} wide"
            );
        }
    }
    Ok(())
}

fn a_nan_before_a_norm_spoils_its_row_alone(device: &Device) {
    for producer in [
        Producer::LayerNorm,
        Producer::RmsNorm(Residual::Added),
        Producer::Gated(fp8_ops::Activation::Silu),
        Producer::Gated(fp8_ops::Activation::Gelu),
    ] {
        for (granularity, cols) in ROW_GRANULARITIES
            .into_iter()
            .flat_map(|each| [(each, 15), (each, 512)])
        {
            let plain = Case::new(&[9, cols], BF16, Target::new(E4M3, granularity));
            Case {
                producer,
                planted: vec![f32::NAN],
                amax: Some(F32),
                ..plain
            }
            .check(device);
        }
    }
}

fn silu_takes_the_halves_of_one_tensor(device: &Device) -> Result<()> {
    let both = upload(device, &Random::new(8).normal(6 * 2736), BF16, [6, 2736]);
    let (gate, up) = (
        both.view().slice_cols(..1368)?,
        both.view().slice_cols(1368..)?,
    );
    let fused = quantize(Source::silu_mul(gate, up), E4M3, PerRow)?;
    let apart = quantize(
        Source::silu_mul(&gate.to_device(device)?, &up.to_device(device)?),
        E4M3,
        PerRow,
    )?;
    assert_same("codes", &download(fused.codes()), &download(apart.codes()));
    assert_same(
        "scales",
        &download(fused.scales()),
        &download(apart.scales()),
    );
    Ok(())
}

fn both_orientations_equal_two_quantizations(device: &Device) -> Result<()> {
    let [rows, cols] = [200, 136];
    let values = Random::new(9).normal(rows * cols);
    let x = Tensor::from_slice(device, &values, [rows, cols])?;
    let x_transposed = Tensor::from_slice(
        device,
        &model::transpose(&values, [rows, cols]),
        [cols, rows],
    )?;
    let rule = ScaleRule::new().power_of_two(true);
    let transposing = || QuantizeOptions::from(rule).transpose(true);
    assert_eq!(quantize_shape(&x, &transposing())?, [cols, rows]);

    for (granularity, format) in GRANULARITIES
        .into_iter()
        .zip([E4M3, E5M2].into_iter().chain(FORMATS))
    {
        let (straight, transposed) = quantize_both(&x, format, granularity, rule)?;
        let alone = quantize_with(&x, format, granularity, transposing())?;
        for (got, input) in [
            (straight, &x),
            (transposed, &x_transposed),
            (alone, &x_transposed),
        ] {
            let (expected, what) = (
                quantize_with(input, format, granularity, rule)?,
                format!("{input:?} {granularity}"),
            );
            assert_eq!(got.shape(), expected.shape());
            assert_same(&what, &download(got.codes()), &download(expected.codes()));
            assert_same(&what, &download(got.scales()), &download(expected.scales()));
        }
    }
    Ok(())
}
