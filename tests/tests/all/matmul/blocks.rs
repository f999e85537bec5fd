//! Scales that vary along K.

use fp8_ops::{
    Backend, DType, Device, Format, MatmulOptions, Result, Tensor, Workspace, quantize, scaled_mm,
    scaled_mm_amax_into,
};
use fp8_tests::matmul::{
    BLOCK_PAIRS, Data, FORMAT_PAIRS, MODES, Spec, assert_same, round_to, with_scales,
};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device, on_gpu, oracle, sqnr, upload};

on_each_device!(
    each_block_of_k_has_its_own_scale,
    edges_may_be_ragged,
    every_pair_of_formats_works_in_both_modes,
    quantized_operands_keep_their_signal,
    a_nan_scale_reaches_its_own_block_alone,
    the_epilogue_is_that_of_any_gemm,
);
on_gpu!(a_replay_reads_the_scales_afresh);

fn specs(sizes: [usize; 3], data: Data) -> [Spec; 2] {
    BLOCK_PAIRS.map(|granularities| Spec {
        granularities,
        ..Spec::new(sizes, data)
    })
}

fn ones(device: &Device, rows: usize, k: usize) -> Tensor {
    upload(device, &vec![1.0; rows * k], DType::E4M3, [rows, k])
}

fn each_block_of_k_has_its_own_scale(device: &Device) -> Result<()> {
    for [a, b] in BLOCK_PAIRS {
        let a = with_scales(ones(device, 1, 192), &[1.0, 2.0], a);
        let b = with_scales(ones(device, 1, 192), &[1.0, 1.0], b);
        let out = scaled_mm(&a, &b, &MatmulOptions::new(DType::F32))?;
        assert_eq!(download(&out), [256.0]);
    }
    Ok(())
}

fn edges_may_be_ragged(device: &Device) {
    let shapes = [
        [0, 16, 128],
        [3, 0, 128],
        [3, 16, 0],
        [1, 1, 16],
        [33, 129, 127],
        [128, 128, 128],
        [5, 391, 129],
        [130, 264, 400],
    ];
    for spec in shapes
        .into_iter()
        .flat_map(|sizes| specs(sizes, Data::Integers))
    {
        let case = spec.on(device);
        case.check(&case.options(DType::F32).backend(Backend::Reference));
        for out in HIGH_PRECISION {
            case.check(&case.options(out).pad_k(true));
        }
    }
}

fn every_pair_of_formats_works_in_both_modes(device: &Device) {
    for spec in specs([17, 136, 272], Data::Normal) {
        for formats in FORMAT_PAIRS {
            let case = Spec { formats, ..spec }.on(device);
            for mode in MODES {
                case.check(&case.options(DType::BF16).accumulation(mode));
            }
        }
    }
}

fn quantized_operands_keep_their_signal(device: &Device) -> Result<()> {
    let ([m, n, k], random) = ([24, 136, 400], &mut Random::new(0));
    let (mut x, w, bias) = (random.normal(m * k), random.normal(n * k), random.normal(n));
    x[..k].fill(0.0);
    let products = oracle::product(&x, &w, [m, n, k]);
    let biased = products.iter().zip(bias.iter().cycle());
    let exact = Vec::from_iter(biased.map(|(&(sum, _), &bias)| sum + f64::from(bias)));
    let bias_tensor = upload(device, &bias, DType::F32, [n]);
    for [a, b] in BLOCK_PAIRS {
        let a = quantize(
            &upload(device, &x, DType::F32, [2, m / 2, k]),
            Format::E4M3,
            a,
        )?;
        let b = quantize(&upload(device, &w, DType::F32, [n, k]), Format::E4M3, b)?;
        let out = scaled_mm(&a, &b, &MatmulOptions::new(DType::F32).bias(&bias_tensor))?;
        assert_eq!(out.shape(), [2, m / 2, n]);
        let got = download(&out);
        assert!(sqnr(&exact, &got) >= 25.0, "{} dB", sqnr(&exact, &got));
        assert_same(&got[..n], &bias, n, "a row of zeros gives the bias");
    }
    Ok(())
}

fn a_nan_scale_reaches_its_own_block_alone(device: &Device) -> Result<()> {
    let ([m, n], [a_blocks, b_blocks]) = ([3, 264], BLOCK_PAIRS[0]);
    // The second row of `a`, and the second block of the rows of `b`.
    let scales = [1.0, 1.0, 1.0, f32::NAN, 1.0, 1.0];
    let a = with_scales(ones(device, m, 256), &scales, a_blocks);
    let b = with_scales(ones(device, n, 256), &scales, b_blocks);
    let is_spoiled = |index: usize| index / n == 1 || index % n / 128 == 1;
    let expected = (0..m * n).map(|index| if is_spoiled(index) { f32::NAN } else { 256.0 });
    let out = scaled_mm(&a, &b, &MatmulOptions::new(DType::F32))?;
    assert_same(&download(&out), &Vec::from_iter(expected), n, "NaN scales");
    Ok(())
}

fn the_epilogue_is_that_of_any_gemm(device: &Device) -> Result<()> {
    let [m, n] = [19, 136];
    let quarter = upload(device, &[0.25], DType::F32, [1]);
    for spec in specs([m, n, 272], Data::Integers) {
        let case = spec.on(device);
        let exact = case.rounded(DType::F32);
        let times = |factor: f32| Vec::from_iter(exact.iter().map(|value| value * factor));

        let options = case.options(DType::E4M3).result_multiplier(&quarter);
        let mut out = Tensor::zeros(device, DType::E4M3, [m, n])?;
        let mut amax = Tensor::zeros(device, DType::F32, [1])?;
        let (stream, workspace) = (device.default_stream(), &mut Workspace::default());
        scaled_mm_amax_into(
            &stream, &case.a, &case.b, &options, &mut out, &mut amax, workspace,
        )?;
        let expected = round_to(DType::E4M3, &times(0.25));
        assert_same(&download(&out), &expected, n, case.describe(&options));
        let largest = exact.iter().map(|value| value.abs()).fold(0.0, f32::max);
        assert_eq!(download(&amax), [largest]);

        let options = case.options(DType::F32).add_to_output(true);
        let mut out = upload(device, &exact, DType::F32, [m, n]);
        case.run_into(&options, out.view_mut())?;
        assert_same(&download(&out), &times(2.0), n, case.describe(&options));
    }
    Ok(())
}

fn a_replay_reads_the_scales_afresh(device: &Device) -> Result<()> {
    let [a_blocks, b_blocks] = BLOCK_PAIRS[0];
    let mut a = with_scales(ones(device, 1, 192), &[1.0, 2.0], a_blocks);
    let b = with_scales(ones(device, 1, 192), &[1.0, 1.0], b_blocks);
    let mut out = Tensor::zeros(device, DType::F32, [1, 1])?;
    let (options, workspace) = (MatmulOptions::new(DType::F32), &mut Workspace::default());
    let graph = device
        .capture(|stream| fp8_ops::scaled_mm_into(stream, &a, &b, &options, &mut out, workspace))?;
    a.view_mut()
        .into_parts()
        .1
        .copy_from_slice(&[2.0f32, 4.0])?;
    graph.launch(&device.default_stream())?;
    assert_eq!(download(&out), [512.0]);
    Ok(())
}
