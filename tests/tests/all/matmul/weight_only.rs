//! The GEMM whose activations are not quantized.

use fp8_ops::{
    Backend, DType, Device, ErrorKind, Format, Granularity, MatmulOptions, Result, ScaledTensorRef,
    Tensor, Workspace, weight_only_mm, weight_only_mm_into, weight_only_mm_shape,
};
use fp8_tests::matmul::{
    BLOCK_PAIRS, Data, FORMAT_PAIRS, Frame, GRANULARITY_PAIRS, MODES, SCALINGS, Spec, assert_same,
    constant, round_to, with_scales,
};
use fp8_tests::{HIGH_PRECISION, Random, assert_error, download, on_each_device, oracle, upload};

on_each_device!(
    any_shape_matches_the_oracle,
    every_format_and_granularity_works,
    a_nan_scale_reaches_only_the_columns_of_its_block,
    a_weight_in_1x128_blocks_is_refused,
    every_code_is_decoded_exactly,
    activations_keep_all_their_bits,
    column_slices_leave_their_padding_alone,
    f32_activations_need_the_cpu_or_the_reference,
    activations_must_be_floating_point,
);

const SIXTEEN_BIT: [DType; 2] = [DType::F16, DType::BF16];

fn spec(sizes: [usize; 3], data: Data, activations: DType) -> Spec {
    Spec {
        activations: Some(activations),
        ..Spec::new(sizes, data)
    }
}

fn any_shape_matches_the_oracle(device: &Device) {
    let shapes = [
        [0, 16, 16],
        [3, 0, 16],
        [3, 16, 0],
        [1, 1, 16],
        [1, 264, 1168],
        [15, 17, 40],
        [33, 136, 272],
        [257, 72, 144],
        [20, 300, 512],
    ];
    for sizes in shapes {
        for dtype in SIXTEEN_BIT {
            for &granularities in &SCALINGS[..2] {
                let case = Spec {
                    granularities,
                    ..spec(sizes, Data::Integers, dtype)
                }
                .on(device);
                case.check(&case.options(DType::F32).backend(Backend::Reference));
                for out in HIGH_PRECISION.into_iter().chain([DType::E4M3]) {
                    case.check(&case.options(out).pad_k(true));
                }
            }
        }
    }
}

fn every_format_and_granularity_works(device: &Device) {
    for dtype in SIXTEEN_BIT {
        for &formats in &FORMAT_PAIRS[..2] {
            for granularities in [GRANULARITY_PAIRS[0], GRANULARITY_PAIRS[1], BLOCK_PAIRS[0]] {
                let case = Spec {
                    formats,
                    granularities,
                    ..spec([48, 144, 176], Data::Normal, dtype)
                }
                .on(device);
                for mode in MODES {
                    case.check(&case.options(dtype).accumulation(mode));
                }
            }
        }
    }
}

fn a_nan_scale_reaches_only_the_columns_of_its_block(device: &Device) -> Result<()> {
    let ([m, n, k], dtype) = ([3, 300, 144], DType::BF16);
    let a = upload(device, &vec![1.0; m * k], dtype, [m, k]);
    let b = upload(device, &vec![1.0; n * k], DType::E4M3, [n, k]);
    let scales = [1.0, 2.0, 4.0, f32::NAN, 0.5, 8.0];
    let b = with_scales(b, &scales, Granularity::Block128x128);
    let row = [&[160.0; 128][..], &[f32::NAN; 128], &[192.0; 44]].concat();
    let out = weight_only_mm(&a, &b, &MatmulOptions::new(dtype))?;
    assert_same(&download(&out), &row.repeat(m), n, "a NaN in block [1, 1]");
    Ok(())
}

fn a_weight_in_1x128_blocks_is_refused(device: &Device) {
    let spec = Spec {
        granularities: BLOCK_PAIRS[1],
        ..spec([4, 16, 256], Data::Integers, DType::BF16)
    };
    let (case, options) = (spec.on(device), MatmulOptions::new(DType::F32));
    let a = case.activations.as_ref().expect("it is weight-only");
    let (kind, words) = (
        ErrorKind::Unsupported,
        ["weight_only_mm", "`b`", "128×128", "1×128"],
    );
    assert_error(weight_only_mm(a, &case.b, &options), kind, &words);
    assert_error(
        spec.problem(spec.sizes, &options).plans(device),
        kind,
        &words,
    );
}

/// Subnormals, infinities and NaN included, each at its own place along K.
fn every_code_is_decoded_exactly(device: &Device) -> Result<()> {
    const K: usize = 256;
    let mut codes = vec![0; 256 * K];
    (0..=255).for_each(|code| codes[usize::from(code) * (K + 1)] = code);
    for format in [Format::E4M3, Format::E5M2] {
        let b = Tensor::from_codes(device, &codes, format, [256, K])?;
        let b = with_scales(b, &[1.0], Granularity::PerTensor);
        for dtype in SIXTEEN_BIT {
            let a = upload(device, &[1.0; K], dtype, [1, K]);
            let out = weight_only_mm(&a, &b, &MatmulOptions::new(DType::F32))?;
            let context = format_args!("{dtype} × {format}");
            assert_same(&download(&out), &oracle::values(format), 256, context);
        }
    }
    Ok(())
}

fn activations_keep_all_their_bits(device: &Device) -> Result<()> {
    const K: usize = 32;
    let identity = Vec::from_iter((0..K * K).map(|index| f32::from(index % (K + 1) == 0)));
    let b = upload(device, &identity, DType::E4M3, [K, K]);
    let b = with_scales(b, &[1.0], Granularity::PerTensor);
    for (dtype, extremes) in [(DType::F16, [65504.0, 6e-8]), (DType::BF16, [1e38, 1e-30])] {
        let mut values = Random::new(0).normal(6 * K);
        (values[0], values[K]) = extremes.into();
        let a = upload(device, &values, dtype, [2, 3, K]);
        let out = weight_only_mm(&a, &b, &MatmulOptions::new(DType::F32))?;
        assert_eq!(out.shape(), weight_only_mm_shape(a.shape(), b.shape())?);
        assert_same(&download(&out), &round_to(dtype, &values), K, dtype);
    }
    Ok(())
}

fn column_slices_leave_their_padding_alone(device: &Device) -> Result<()> {
    let ([m, n, k], dtype) = ([9, 72, 141], DType::BF16);
    let case = spec([m, n, k], Data::Integers, dtype).on(device);
    let (a_frame, b_frame) = (Frame::new([m, k], 8, 11), Frame::new([n, k], 16, 5));
    let a = case.activations.as_ref().expect("it is weight-only");
    let a = a_frame.upload(device, &download(a), dtype);
    let b = b_frame.upload(device, &download(case.b.codes()), DType::E4M3);
    let (a, b) = (a_frame.view(&a), b_frame.view(&b));
    let b = ScaledTensorRef::from_parts(b, case.b.scales(), Granularity::PerRow, dtype)?;
    let (stream, workspace) = (device.default_stream(), &mut Workspace::default());
    let options = case.options(dtype).pad_k(true);
    for margin in [8, 3] {
        let frame = Frame::new([m, n], margin, margin);
        let mut whole = frame.blank(device, dtype);
        weight_only_mm_into(
            &stream,
            a,
            b,
            &options,
            frame.view_mut(&mut whole),
            workspace,
        )?;
        let expected = frame.around(&case.rounded(dtype));
        assert_same(
            &download(&whole),
            &expected,
            frame.width,
            case.describe(&options),
        );
    }
    Ok(())
}

fn f32_activations_need_the_cpu_or_the_reference(device: &Device) {
    let case = spec([5, 24, 48], Data::Normal, DType::F32).on(device);
    let options = case.options(DType::F32);
    case.check(&options.backend(Backend::Reference));
    if device.is_cpu() {
        return case.check(&options);
    }
    let a = case.activations.as_ref().expect("it is weight-only");
    let words = ["weight_only_mm", "`a` is f32", "f16 or bf16"];
    assert_error(
        weight_only_mm(a, &case.b, &options),
        ErrorKind::Unsupported,
        &words,
    );
}

fn activations_must_be_floating_point(device: &Device) -> Result<()> {
    let (b, options) = (
        constant(device, 1.0, 1.0, [8, 16]),
        MatmulOptions::new(DType::F32),
    );
    for dtype in [DType::E4M3, DType::I32] {
        let refused = weight_only_mm(&Tensor::zeros(device, dtype, [4, 16])?, &b, &options);
        let words = ["weight_only_mm", "`a`", &dtype.to_string()];
        assert_error(refused, ErrorKind::InvalidArgument, &words);
    }
    Ok(())
}
