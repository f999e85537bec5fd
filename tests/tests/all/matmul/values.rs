//! The right product, for each type, scale and shape.

use fp8_ops::{
    Backend, DType, Device, ErrorKind, Format, Granularity, MatmulOptions, Result, quantize,
    scaled_mm, scaled_mm_shape,
};
use fp8_tests::matmul::{
    Data, FORMAT_PAIRS, GRANULARITY_PAIRS, MODES, Spec, assert_same, constant, with_scales,
};
use fp8_tests::{
    HIGH_PRECISION, Random, assert_error, download, on_each_device, oracle, sqnr, upload,
};

on_each_device!(
    every_mix_of_formats_scales_and_dtypes,
    a_large_grid_of_shapes,
    very_narrow_and_very_wide_outputs,
    small_integers_are_exact,
    empty_work,
    the_epilogue_rounds_once,
    each_sides_scales_reach_its_own_axis,
    non_finite_codes_stay_in_their_row,
    fnuz_operands_need_the_cpu_or_the_reference,
    quantized_layers_keep_their_signal,
    a_zero_row_gives_the_bias,
);

const BACKENDS: [Backend; 2] = [Backend::Cutlass, Backend::Reference];

fn every_mix_of_formats_scales_and_dtypes(device: &Device) {
    for formats in FORMAT_PAIRS {
        for granularities in GRANULARITY_PAIRS {
            for bias in [None, Some(DType::F32), Some(DType::F16), Some(DType::BF16)] {
                let case = Spec {
                    formats,
                    granularities,
                    bias,
                    ..Spec::new([19, 40, 144], Data::Normal)
                }
                .on(device);
                for out in HIGH_PRECISION {
                    for backend in BACKENDS {
                        case.check(&case.options(out).backend(backend));
                    }
                }
            }
        }
    }
}

/// Up to K = 1024, on data of mixed signs, fast accumulation stays within precise mode's bound.
fn check_both_modes(device: &Device, sizes: [usize; 3]) {
    for bias in [None, Some(DType::BF16)] {
        let case = Spec {
            bias,
            ..Spec::new(sizes, Data::Normal)
        }
        .on(device);
        for mode in MODES {
            case.check(&case.options(DType::BF16).accumulation(mode));
        }
    }
}

fn a_large_grid_of_shapes(device: &Device) {
    for m in [1, 3, 15, 33, 257, 1024] {
        for (n, k) in [(16, 16), (16, 1024), (2048, 16), (2048, 1024)] {
            check_both_modes(device, [m, n, k]);
        }
    }
    check_both_modes(device, [16, 32, 16]);
    check_both_modes(device, [1024, 512, 1024]);
}

fn very_narrow_and_very_wide_outputs(device: &Device) {
    for sizes in [[1, 1, 16], [300, 1, 64], [33, 17, 64], [3, 50257, 32]] {
        check_both_modes(device, sizes);
    }
}

fn small_integers_are_exact(device: &Device) {
    for sizes in [[1, 16, 16], [7, 33, 128], [130, 264, 256], [515, 259, 48]] {
        for formats in FORMAT_PAIRS {
            let case = Spec {
                formats,
                ..Spec::new(sizes, Data::Integers)
            }
            .on(device);
            for mode in MODES {
                case.check(&case.options(DType::F32).accumulation(mode));
            }
        }
    }
}

fn empty_work(device: &Device) -> Result<()> {
    for backend in BACKENDS {
        for [m, n, k] in [[0, 32, 16], [5, 0, 16], [0, 0, 0], [5, 24, 0]] {
            for bias in [None, Some(DType::F16)] {
                let case = Spec {
                    bias,
                    ..Spec::new([m, n, k], Data::Normal)
                }
                .on(device);
                let out = scaled_mm(&case.a, &case.b, &case.options(DType::F32).backend(backend))?;
                let row = case.bias.as_ref().map_or_else(|| vec![0.0; n], download);
                assert_eq!(out.shape(), [m, n]);
                assert_eq!(
                    download(&out),
                    row.repeat(m),
                    "{backend:?}, {:?}",
                    case.spec
                );
            }
        }
    }
    Ok(())
}

/// The bias almost cancels the product, so that any other order of rounding shows.
fn the_epilogue_rounds_once(device: &Device) -> Result<()> {
    let (a_scale, b_scale, sum) = (0.123_456_7f32, 7.654_321f32, 48.0 * 1.75f32);
    let shift = -(sum * (a_scale * b_scale));
    let expected = sum.mul_add(a_scale * b_scale, shift);
    assert_ne!(expected, 0.0);

    let (a, b) = (
        constant(device, 1.75, a_scale, [3, 48]),
        constant(device, 1.0, b_scale, [8, 48]),
    );
    let bias = upload(device, &[shift; 8], DType::F32, [8]);
    for backend in BACKENDS {
        let out = scaled_mm(
            &a,
            &b,
            &MatmulOptions::new(DType::F32).bias(&bias).backend(backend),
        )?;
        assert_eq!(download(&out), [expected; 24], "{backend:?}");
    }
    Ok(())
}

fn each_sides_scales_reach_its_own_axis(device: &Device) -> Result<()> {
    const SIZE: usize = 32;
    let ones = |first_scale: usize| {
        let scales: Vec<f32> = (first_scale..first_scale + SIZE)
            .map(|scale| scale as f32)
            .collect();
        let codes = upload(device, &[1.0; SIZE * SIZE], DType::E4M3, [SIZE, SIZE]);
        with_scales(codes, &scales, Granularity::PerRow)
    };
    let out = scaled_mm(&ones(1), &ones(100), &MatmulOptions::new(DType::F32))?;
    let element = |index| (SIZE * (1 + index / SIZE) * (100 + index % SIZE)) as f32;
    let expected: Vec<f32> = (0..SIZE * SIZE).map(element).collect();
    assert_same(
        &download(&out),
        &expected,
        SIZE,
        "ones, with distinct row scales",
    );
    Ok(())
}

fn non_finite_codes_stay_in_their_row(device: &Device) -> Result<()> {
    let mut codes = [1.0; 4 * 32];
    (codes[32 + 5], codes[2 * 32 + 31]) = (f32::NAN, -1.0);
    let mut codes = oracle::encode(Format::E5M2, &codes);
    codes[3 * 32] = 0x7C;
    let codes = fp8_ops::Tensor::from_codes(device, &codes, Format::E5M2, [4, 32])?;
    let (a, b) = (
        with_scales(codes, &[1.0], Granularity::PerTensor),
        constant(device, 1.0, 1.0, [8, 32]),
    );
    let expected = [32.0, f32::NAN, 30.0, f32::INFINITY]
        .map(|value| [value; 8])
        .concat();
    for mode in MODES {
        let out = scaled_mm(&a, &b, &MatmulOptions::new(DType::BF16).accumulation(mode))?;
        assert_same(&download(&out), &expected, 8, format_args!("{mode:?}"));
    }
    Ok(())
}

fn fnuz_operands_need_the_cpu_or_the_reference(device: &Device) {
    for (formats, name) in [
        ([Format::E4M3Fnuz, Format::E4M3], "`a` is E4M3FNUZ"),
        ([Format::E5M2, Format::E5M2Fnuz], "`b` is E5M2FNUZ"),
    ] {
        let case = Spec {
            formats,
            ..Spec::new([5, 24, 32], Data::Normal)
        }
        .on(device);
        let options = case.options(DType::F32);
        case.check(&options.backend(Backend::Reference));
        if device.is_cpu() {
            case.check(&options);
        } else {
            assert_error(
                scaled_mm(&case.a, &case.b, &options),
                ErrorKind::Unsupported,
                &[name, "requantize"],
            );
        }
    }
}

fn quantized_layers_keep_their_signal(device: &Device) -> Result<()> {
    let mut random = Random::new(7);
    let weight = upload(device, &random.normal(64 * 32), DType::BF16, [64, 32]);
    for shape in [&[16, 32][..], &[2, 16, 32], &[1, 2, 16, 32]] {
        let x = upload(
            device,
            &random.normal(shape.iter().product()),
            DType::BF16,
            shape,
        );
        let sums = oracle::product(&download(&x), &download(&weight), [x.rows(), 64, 32]);
        let unquantized: Vec<f64> = sums.iter().map(|&(sum, _)| sum).collect();
        for [of_x, of_weight] in GRANULARITY_PAIRS {
            let (a, b) = (
                quantize(&x, Format::E4M3, of_x)?,
                quantize(&weight, Format::E4M3, of_weight)?,
            );
            let out = scaled_mm(&a, &b, &MatmulOptions::new(DType::BF16))?;
            assert_eq!(*out.shape(), [&shape[..shape.len() - 1], &[64]].concat());
            assert_eq!(out.shape(), scaled_mm_shape(shape, [64, 32])?);
            let decibels = sqnr(&unquantized, &download(&out));
            assert!(
                decibels >= 25.0,
                "{shape:?}, {of_x} by {of_weight}: {decibels} dB"
            );
        }
    }
    Ok(())
}

fn a_zero_row_gives_the_bias(device: &Device) -> Result<()> {
    let case = Spec::new([3, 24, 32], Data::Normal).on(device);
    let mut values = Random::new(1).normal(3 * 32);
    values[32..64].fill(0.0);
    let a = quantize(
        &upload(device, &values, DType::F32, [3, 32]),
        Format::E4M3,
        Granularity::PerRow,
    )?;
    assert!(download(a.scales()).iter().all(|scale| scale.is_finite()));
    let out = scaled_mm(&a, &case.b, &case.options(DType::F32))?;
    assert_eq!(
        Some(download(out.view().slice_rows(1..2)?)),
        case.bias.as_ref().map(download)
    );
    Ok(())
}
