//! The error of accumulation, and how well plans and back ends agree.

use fp8_ops::Accumulation::{Fast, Precise};
use fp8_ops::{
    Accumulation, Backend, DType, Device, ErrorKind, Granularity, MatmulOptions, MatmulProblem,
    Result, Tensor, scaled_mm,
};
use fp8_tests::matmul::{
    BLOCK_PAIRS, Case, Data, MODES, Mismatch, Routing, SCALINGS, Spec, assert_same, with_scales,
};
use fp8_tests::{
    HIGH_PRECISION, assert_error, download, on_each_device, on_gpu, oracle, sqnr, upload,
};

on_each_device!(
    precise_accumulation_holds_at_large_k,
    block_scaled_accumulation_holds_at_large_k,
    grouped_accumulation_holds_at_large_k,
    weight_only_accumulation_holds_at_large_k,
    sparse_accumulation_holds_at_large_k,
    fast_accumulation_holds_at_large_k,
    precise_accumulation_keeps_ones_beside_a_huge_term,
    the_reference_accumulates_in_f32,
    a_ragged_k_needs_padding,
);
on_gpu!(
    kernels_match_the_reference,
    kernels_match_the_reference_on_large_problems,
    plans_of_one_mode_agree_on_a_large_problem,
);

/// The bounds on the relative error of the tensor cores in precise mode, at any K.
const PRECISE_BOUNDS: [(Data, f64); 2] = [(Data::Normal, 2e-4), (Data::Uniform, 8e-4)];
/// Their bounds in fast mode on uniform data, by K. These are cuBLASLt's errors, which are known
/// to two digits: 1.3e-2, 0.13 and 0.37.
const FAST_BOUNDS: [(usize, f64); 3] = [(1024, 1.35e-2), (8192, 0.135), (28672, 0.375)];

/// The relative error of adding `k` terms in f32. Each addition is off by at most 2⁻²⁴, and such
/// errors grow as the square root of their number.
fn f32_bound(k: usize) -> f64 {
    (k as f64).sqrt() * 2f64.powi(-24)
}

/// The CPU accumulates in f32 in either mode, so it is held to a far tighter bound than a GPU.
fn bound_on(device: &Device, k: usize, of_tensor_cores: f64) -> f64 {
    match device.is_cpu() {
        true => f32_bound(k),
        false => of_tensor_cores,
    }
}

fn without_bias(sizes: [usize; 3], data: Data) -> Spec {
    Spec {
        bias: None,
        ..Spec::new(sizes, data)
    }
}

/// Each of `depths` as K with each kind of data, and the bound of precise mode for that data.
fn precise_problems([m, n]: [usize; 2], depths: &[usize]) -> impl Iterator<Item = (Spec, f64)> {
    depths.iter().flat_map(move |&k| {
        PRECISE_BOUNDS.map(|(data, bound)| (without_bias([m, n, k], data), bound))
    })
}

#[track_caller]
fn assert_error_at_most<T: Copy + Into<f64>>(exact: &[T], got: &[f32], bound: f64, what: &str) {
    let error = oracle::relative_error(exact, got);
    assert!(error <= bound, "{error:e} exceeds {bound:e}\n{what}");
}

/// Checks the default plan and a batch-invariant one, which never splits K.
fn check_accumulation(case: &Case, mode: Accumulation, of_tensor_cores: f64) {
    let bound = bound_on(case.a.device(), case.spec.sizes[2], of_tensor_cores);
    for unsplit in [false, true] {
        let options = (case.options(DType::F32).accumulation(mode)).batch_invariant(unsplit);
        let got = case.run(&options);
        assert_error_at_most(&case.exact(), &got, bound, &case.describe(&options));
    }
}

fn precise_accumulation_holds_at_large_k(device: &Device) {
    for (spec, bound) in precise_problems([64, 64], &[16, 128, 1024, 8192, 28672]) {
        check_accumulation(&spec.on(device), Precise, bound);
    }
}

/// Block scales make either mode precise.
fn block_scaled_accumulation_holds_at_large_k(device: &Device) {
    for (mut spec, bound) in precise_problems([16, 136], &[16, 1024, 28672]) {
        for granularities in BLOCK_PAIRS {
            spec.granularities = granularities;
            let case = spec.on(device);
            for mode in MODES {
                check_accumulation(&case, mode, bound);
            }
        }
    }
}

fn grouped_accumulation_holds_at_large_k(device: &Device) -> Result<()> {
    for (mut spec, bound) in precise_problems([40, 32], &[16, 1024, 28672]) {
        for granularities in SCALINGS {
            spec.granularities = granularities;
            let case = spec.routed(Routing::contiguous(&[7, 33])).on(device);
            let options = case.options(DType::F32);
            let mut out = Tensor::zeros(device, DType::F32, case.out_sizes())?;
            case.run_into(&options, out.view_mut())?;
            let (exact, bound) = (
                case.answers().exact(),
                bound_on(device, spec.sizes[2], bound),
            );
            assert_error_at_most(&exact, &download(&out), bound, &case.describe(&options));
        }
    }
    Ok(())
}

fn weight_only_accumulation_holds_at_large_k(device: &Device) {
    for (mut spec, bound) in precise_problems([16, 136], &[16, 1024, 28672]) {
        for activations in [DType::F16, DType::BF16] {
            for &granularities in &SCALINGS[..2] {
                (spec.activations, spec.granularities) = (Some(activations), granularities);
                check_accumulation(&spec.on(device), Precise, bound);
            }
        }
    }
}

fn sparse_accumulation_holds_at_large_k(device: &Device) {
    for (mut spec, bound) in precise_problems([32, 64], &[1024, 8192, 28672]) {
        spec.sparse = true;
        let case = spec.on(device);
        check_accumulation(&case, Precise, bound);
        if spec.data == Data::Normal {
            case.check(&case.options(DType::BF16));
        }
    }
}

fn fast_accumulation_holds_at_large_k(device: &Device) {
    for (k, bound) in FAST_BOUNDS {
        for (m, sparse) in [(64, false), (32, true)] {
            let mut spec = without_bias([m, 64, k], Data::Uniform);
            spec.sparse = sparse;
            check_accumulation(&spec.on(device), Fast, bound);
        }
    }
}

fn precise_accumulation_keeps_ones_beside_a_huge_term(device: &Device) -> Result<()> {
    const K: usize = 16384;
    let mut row = vec![1.0; K];
    row[..256].fill(0.0);
    row[0] = 256.0;
    let codes = upload(device, &row.repeat(16), DType::E4M3, [16, K]);
    let operand = with_scales(codes, &[1.0], Granularity::PerTensor);
    for unsplit in [false, true] {
        let options = MatmulOptions::new(DType::F32).batch_invariant(unsplit);
        assert_eq!(
            download(&scaled_mm(&operand, &operand, &options)?),
            [81664.0; 256]
        );
    }
    Ok(())
}

fn disagreement(
    case: &Case,
    got: &[f32],
    expected: &[f32],
    rtol: f64,
    atol: f64,
) -> Option<Mismatch> {
    let tolerance = |index: usize| atol + rtol * f64::from(expected[index].abs());
    Mismatch::find(got, expected, case.spec.sizes[1], tolerance)
}

/// The tests below compare the kernels with this back end, so here it is compared with the oracle.
fn the_reference_accumulates_in_f32(device: &Device) {
    for (spec, _) in precise_problems([33, 40], &[16, 1024, 28672]) {
        let (case, bound) = (spec.on(device), f32_bound(spec.sizes[2]));
        for mode in MODES {
            let options = (case.options(DType::F32).accumulation(mode)).backend(Backend::Reference);
            let got = case.run(&options);
            assert_error_at_most(&case.exact(), &got, bound, &case.describe(&options));
        }
    }
}

fn kernels_match_the_reference(device: &Device) {
    let case = Spec::new([16, 32, 16], Data::Normal).on(device);
    for (out, tolerance) in [(DType::F32, 3e-3), (DType::F16, 7e-2), (DType::BF16, 7e-2)] {
        let options = case.options(out);
        let reference = case.run(&options.backend(Backend::Reference));
        if let Some(mismatch) =
            disagreement(&case, &case.run(&options), &reference, tolerance, tolerance)
        {
            panic!("{mismatch}\n{}", case.describe(&options));
        }
    }
}

/// The planner's choices from decode to several waves of tiles, at sizes too slow for the oracle.
fn kernels_match_the_reference_on_large_problems(device: &Device) {
    let shapes = [
        [1, 2048, 4096],
        [48, 1536, 4096],
        [228, 1280, 4096],
        [1000, 3080, 1024],
        [2304, 2056, 1024],
    ];
    let quantized = SCALINGS.map(|granularities| (granularities, None));
    let weight_only = [
        (SCALINGS[0], Some(DType::BF16)),
        (SCALINGS[1], Some(DType::F16)),
    ];
    for sizes in shapes {
        for (granularities, activations) in quantized.into_iter().chain(weight_only) {
            let [integers, normal] = [Data::Integers, Data::Normal].map(|data| {
                let mut spec = Spec::new(sizes, data);
                (spec.granularities, spec.activations) = (granularities, activations);
                spec.on(device)
            });

            for out in HIGH_PRECISION {
                let options = integers.options(out);
                let reference = integers.run(&options.backend(Backend::Reference));
                for options in MODES.map(|mode| options.accumulation(mode)) {
                    let what = integers.describe(&options);
                    assert_same(&integers.run(&options), &reference, sizes[1], what);
                }
            }

            let (options, (_, bound)) = (normal.options(DType::F32), PRECISE_BOUNDS[0]);
            let reference = normal.run(&options.backend(Backend::Reference));
            let got = normal.run(&options);
            assert_error_at_most(&reference, &got, bound, &normal.describe(&options));
        }
    }
}

fn a_ragged_k_needs_padding(device: &Device) {
    for (sizes, shape) in [([64, 2048, 15], "64×15"), ([16, 128, 41], "16×41")] {
        let case = Spec::new(sizes, Data::Normal).on(device);
        let options = case.options(DType::F32);
        let refused = scaled_mm(&case.a, &case.b, &options);
        assert_error(
            refused,
            ErrorKind::InvalidArgument,
            &["scaled_mm", "K must be", shape, "pad_k"],
        );

        case.check(&options.backend(Backend::Reference));
        let decibels = sqnr(&case.exact(), &case.run(&options.pad_k(true)));
        assert!(
            decibels > 50.0,
            "{decibels} dB\n{}",
            case.describe(&options)
        );
    }
}

fn plans_of_one_mode_agree_on_a_large_problem(device: &Device) -> Result<()> {
    /// Prime, so that the sample does not pick the same variant of every kernel.
    const SAMPLE_STEP: usize = 13;
    let case = Spec::new([33, 2048, 1024], Data::Normal).on(device);
    let mut failures = Vec::new();
    for (mode, atol) in [(Precise, 0.05), (Fast, 0.07)] {
        let options = case.options(DType::BF16).accumulation(mode);
        let plans = MatmulProblem::of(&case.a, &case.b, &options)?.plans(device)?;
        let by_default = case.run(&options);
        let mut others: Vec<_> = (plans.iter().step_by(SAMPLE_STEP))
            .map(|&plan| (plan.name(), options.plan(plan)))
            .collect();
        if mode == Precise {
            others.push(("the reference", options.backend(Backend::Reference)));
        }
        for (name, other) in others {
            let mismatch = disagreement(&case, &case.run(&other), &by_default, 1e-2, atol);
            failures.extend(
                mismatch.map(|mismatch| format!("{name} against {}: {mismatch}", plans[0])),
            );
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
