//! The scale formula, its options, granularities, degenerate data and statistics.

use fp8_ops::Format::{E4M3, E4M3Fnuz};
use fp8_ops::Granularity::{Block128x128, FirstAxis, Group1x128, PerRow, PerTensor};
use fp8_ops::{
    DType, Device, Result, ScaleRule, ScaledTensor, Scaling, Tensor, count_codes, dequantize,
    dequantize_as, quantize, quantize_with, requantize,
};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device, sqnr, upload};

use super::case::{Case, Mode, Target};
use super::model::{self, Blocks, Rule};
use super::{FORMATS, GRANULARITIES, assert_same};

on_each_device!(
    each_option_of_the_rule_has_its_effect,
    the_rule_holds_at_every_magnitude,
    a_tiny_f16_amax_gives_a_finite_scale,
    degenerate_blocks_stay_finite,
    given_factors_are_not_inverted_first,
    scales_keep_the_axes_of_their_tensor,
    normal_data_round_trips_above_25_db,
    a_non_finite_value_spoils_its_own_block_alone,
    statistics_count_both_ends_of_the_range,
    fnuz_data_requantizes_to_the_same_values,
);

fn each_option_of_the_rule_has_its_effect(device: &Device) -> Result<()> {
    let x = Tensor::from_slice(device, &[0.001f32, -0.005], [2])?;
    let rule = ScaleRule::new();
    for (rule, multiplier, codes) in [
        (rule, 448.0 / 0.005f32, [88.0, -448.0]),
        (rule.power_of_two(true), 65536.0, [64.0, -320.0]),
        (rule.max_multiplier(65504.0), 65504.0, [64.0, -320.0]),
        (
            rule.max_multiplier(65504.0).power_of_two(true),
            32768.0,
            [32.0, -160.0],
        ),
        (rule.max_amax(0.002), 448.0 / 0.002, [224.0, -448.0]),
        (rule.margin(2), 112.0 / 0.005, [22.0, -112.0]),
    ] {
        let xq = quantize_with(&x, E4M3, PerTensor, rule)?;
        assert_eq!(download(xq.scales()), [1.0 / multiplier], "{rule:?}");
        assert_eq!(download(xq.codes()), codes, "{rule:?}");
    }
    Ok(())
}

fn the_rule_holds_at_every_magnitude(device: &Device) {
    let power_of_two = Rule {
        power_of_two: true,
        ..Rule::default()
    };
    for rule in [
        Rule::default(),
        power_of_two,
        Rule {
            margin: 64,
            ..Rule::default()
        },
    ] {
        for (deviation, format) in [1e-42, 1e-38, 1e-12, 1e-3, 1e12, 3e37]
            .into_iter()
            .zip(FORMATS.into_iter().cycle())
        {
            let out = Target::new(format, PerRow).mode(Mode::Dynamic(rule));
            Case {
                deviation,
                ..Case::new(&[300, 8], DType::F32, out)
            }
            .check(device);
        }
    }
}

fn a_tiny_f16_amax_gives_a_finite_scale(device: &Device) -> Result<()> {
    for format in FORMATS {
        let largest = model::largest(format);
        let x = upload(device, &[largest / 65504.0; 16], DType::F16, [16]);
        let xq = quantize(&x, format, PerTensor)?;
        assert!(download(xq.scales())[0].is_normal(), "{format}");
        assert_eq!(download(xq.codes()), [largest; 16], "{format}");
    }
    Ok(())
}

fn degenerate_blocks_stay_finite(device: &Device) -> Result<()> {
    let x = Tensor::from_slice(device, &[0.0f32, 0.0, 1e-38, -1e-38, f32::MAX, 0.0], [3, 2])?;
    for format in FORMATS {
        let (xq, largest) = (quantize(&x, format, PerRow)?, model::largest(format));
        let floor = 1.0 / (largest / 1e-12);
        assert_eq!(
            download(xq.scales()),
            [floor, floor, 1.0 / (largest / f32::MAX)],
            "{format}"
        );
        assert_eq!(
            download(xq.codes()),
            [0.0, 0.0, 0.0, 0.0, largest, 0.0],
            "{format}"
        );
    }
    Ok(())
}

/// Each value is made to land beside a tie, where multiplying and dividing can round differently.
fn given_factors_are_not_inverted_first(device: &Device) -> Result<()> {
    const TIE: f32 = 1.0625;
    let factors = Random::new(3).uniform(4096, 1.0, 2.0);
    let given = Tensor::from_slice(device, &factors, [factors.len()])?;
    let multiply: fn(f32, f32) -> f32 = |value, factor| value * factor;
    let divide: fn(f32, f32) -> f32 = |value, factor| value / factor;
    for (scaling, op, inverse) in [
        (Scaling::Multiplier(given.view()), multiply, divide),
        (Scaling::Scale(given.view()), divide, multiply),
    ] {
        let codes_under = |op: &dyn Fn(f32, f32) -> f32| {
            let scaled = factors
                .iter()
                .flat_map(|&factor| [op(inverse(TIE, factor), factor); 8]);
            model::round_to(DType::E4M3, &Vec::from_iter(scaled))
        };
        let expected = codes_under(&op);
        assert_ne!(
            expected,
            codes_under(&|value, factor| inverse(value, 1.0 / factor))
        );

        let values = Vec::from_iter(factors.iter().flat_map(|&factor| [inverse(TIE, factor); 8]));
        let x = Tensor::from_slice(device, &values, [factors.len(), 8])?;
        assert_same(
            &format!("{scaling:?}"),
            &download(quantize_with(&x, E4M3, PerRow, scaling)?.codes()),
            &expected,
        );
    }
    Ok(())
}

fn scales_keep_the_axes_of_their_tensor(device: &Device) -> Result<()> {
    for (shape, granularity, scales_shape) in [
        (&[3, 5, 7][..], FirstAxis, &[1, 5, 7][..]),
        (&[3, 5, 7], PerRow, &[3, 5, 1]),
        (&[3, 5, 7], PerTensor, &[1, 1, 1]),
        (&[3, 5, 129], Group1x128, &[3, 5, 2]),
        (&[130, 257], Block128x128, &[2, 3]),
    ] {
        let values = Random::new(4).normal(shape.iter().product());
        let xq = quantize(
            &Tensor::from_slice(device, &values, shape)?,
            E4M3,
            granularity,
        )?;
        assert_eq!((&*xq.shape(), &*xq.scales().shape()), (shape, scales_shape));
        let amax = Blocks::new(granularity, shape).amax(&values);
        let expected = Vec::from_iter(amax.iter().map(|amax| 1.0 / (448.0 / amax)));
        assert_same(
            &format!("{shape:?} {granularity}"),
            &download(xq.scales()),
            &expected,
        );
    }
    Ok(())
}

fn normal_data_round_trips_above_25_db(device: &Device) -> Result<()> {
    for shape in [&[8, 16][..], &[4, 8, 16], &[2, 4, 8, 16]] {
        let x = upload(
            device,
            &Random::new(5).normal(shape.iter().product()),
            DType::BF16,
            shape,
        );
        for (granularity, power_of_two) in GRANULARITIES
            .into_iter()
            .flat_map(|each| [(each, false), (each, true)])
        {
            let xq = quantize_with(
                &x,
                E4M3,
                granularity,
                ScaleRule::new().power_of_two(power_of_two),
            )?;
            for (back, dtype) in [
                (dequantize(&xq)?, DType::BF16),
                (dequantize_as(&xq, DType::F32)?, DType::F32),
            ] {
                assert_eq!((back.dtype(), back.shape()), (dtype, x.shape()));
                let decibels = sqnr(&download(&x), &download(&back));
                assert!(
                    decibels >= 25.0,
                    "{shape:?} {granularity}, power of two {power_of_two}: {decibels} dB"
                );
            }
        }
    }
    Ok(())
}

fn a_non_finite_value_spoils_its_own_block_alone(device: &Device) -> Result<()> {
    const SPOILED: usize = 129 * 264 + 130;
    let shape = [260, 264];
    let rule = ScaleRule::new()
        .max_amax(100.0)
        .max_multiplier(1e4)
        .power_of_two(true);
    for (poison, format) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -f32::NAN]
        .into_iter()
        .zip(FORMATS)
    {
        let mut values = Random::new(6).normal(shape[0] * shape[1]);
        values[SPOILED] = poison;
        for (granularity, dtype) in GRANULARITIES
            .into_iter()
            .zip(HIGH_PRECISION.into_iter().cycle())
        {
            let blocks = Blocks::new(granularity, &shape);
            let xq = quantize_with(
                &upload(device, &values, dtype, shape),
                format,
                granularity,
                rule,
            )?;
            let back = download(&dequantize(&xq)?);
            super::assert_each(
                &format!("{poison} in {dtype}, to {format} {granularity}"),
                back.len(),
                |i| {
                    if blocks.of(i) == blocks.of(SPOILED) {
                        back[i].is_nan()
                    } else {
                        back[i].is_finite()
                    }
                },
                |i| format!("is {}", back[i]),
            );
        }
    }
    Ok(())
}

fn statistics_count_both_ends_of_the_range(device: &Device) -> Result<()> {
    let (ones, mixed) = ([1.0; 16], [[1e9; 16], [1.0; 16], [1e-9; 16]].concat());
    for (values, multiplier, expected) in [
        (&ones[..], 1e9f32, [0, 16]),
        (&ones, 1e-9, [16, 0]),
        (&mixed, 1.0, [16, 16]),
    ] {
        let given = Tensor::from_slice(device, &[multiplier], [1])?;
        for (format, dtype) in FORMATS
            .into_iter()
            .flat_map(|format| HIGH_PRECISION.map(|dtype| (format, dtype)))
        {
            let x = upload(device, values, dtype, [values.len()]);
            let xq = quantize_with(&x, format, PerTensor, Scaling::Multiplier(given.view()))?;
            assert_eq!(
                count_codes(xq.codes())?.to_vec::<u64>()?,
                expected,
                "{dtype} × {multiplier} to {format}"
            );
        }
    }
    Ok(())
}

/// A power of two moves these codes into E4M3's range with no rounding, subnormals included.
fn fnuz_data_requantizes_to_the_same_values(device: &Device) -> Result<()> {
    let finite = Vec::from_iter((0..=u8::MAX).filter(|code| code & 0x7F != 0x7F && *code != 0x80));
    let codes = Tensor::from_codes(device, &finite, E4M3Fnuz, [1, finite.len()])?;
    let scale = Tensor::from_slice(device, &[0.25f32], [1])?;
    let amd = ScaledTensor::from_parts(codes, scale, PerTensor, DType::F16)?;

    let nvidia = requantize(&amd, E4M3, PerRow)?;
    assert_eq!(
        (
            nvidia.format(),
            nvidia.granularity(),
            nvidia.original_dtype()
        ),
        (E4M3, PerRow, DType::F16)
    );
    assert_eq!(download(nvidia.scales()), [0.125]);
    assert_same(
        "values",
        &download(&dequantize(&nvidia)?),
        &download(&dequantize(&amd)?),
    );
    Ok(())
}
