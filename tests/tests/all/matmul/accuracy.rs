//! How far sums stray, and how well plans and back ends agree.

use fp8_ops::{
    Accumulation, Backend, DType, Device, ErrorKind, Granularity, MatmulOptions, MatmulProblem,
    Result, Tensor, scaled_mm,
};
use fp8_tests::matmul::{
    BLOCK_PAIRS, Case, Data, MODES, Mismatch, Routing, SCALINGS, Spec, with_scales,
};
use fp8_tests::{assert_error, download, on_each_device, on_gpu, oracle, sqnr, upload};

on_each_device!(
    precise_sums_hold_at_large_k,
    block_scaled_sums_hold_at_large_k,
    grouped_sums_hold_at_large_k,
    weight_only_sums_hold_at_large_k,
    fast_sums_at_large_k_are_no_worse_than_the_vendors,
    precise_sums_keep_ones_beside_a_huge_term,
    kernels_match_the_reference,
    a_ragged_k_needs_padding,
);
on_gpu!(plans_of_one_mode_agree_on_a_large_problem);

/// The bounds of precise accumulation on the relative error.
const PRECISE_BOUNDS: [(Data, f64); 2] = [(Data::Normal, 2e-4), (Data::Uniform, 8e-4)];

fn without_bias(sizes: [usize; 3], data: Data) -> Spec {
    Spec {
        bias: None,
        ..Spec::new(sizes, data)
    }
}

/// The relative error of the default plan, or of a batch-invariant one, which never splits K.
fn assert_error_at_most(case: &Case, mode: Accumulation, bound: f64) {
    for unsplit in [false, true] {
        let options = case
            .options(DType::F32)
            .accumulation(mode)
            .batch_invariant(unsplit);
        let error = oracle::relative_error(&case.exact(), &case.run(&options));
        assert!(
            error <= bound,
            "{error:e} exceeds {bound:e}\n{}",
            case.describe(&options)
        );
    }
}

fn precise_sums_hold_at_large_k(device: &Device) {
    for k in [16, 128, 1024, 8192, 28672] {
        for (data, bound) in PRECISE_BOUNDS {
            let case = without_bias([64, 64, k], data).on(device);
            assert_error_at_most(&case, Accumulation::Precise, bound);
        }
    }
}

/// Block scales make either mode precise.
fn block_scaled_sums_hold_at_large_k(device: &Device) {
    for k in [16, 1024, 28672] {
        for granularities in BLOCK_PAIRS {
            for (data, bound) in PRECISE_BOUNDS {
                let case = Spec {
                    granularities,
                    ..without_bias([16, 136, k], data)
                }
                .on(device);
                for mode in MODES {
                    assert_error_at_most(&case, mode, bound);
                }
            }
        }
    }
}

fn grouped_sums_hold_at_large_k(device: &Device) -> Result<()> {
    for k in [16, 1024, 28672] {
        for granularities in SCALINGS {
            for (data, bound) in PRECISE_BOUNDS {
                let spec = Spec {
                    granularities,
                    ..without_bias([40, 32, k], data)
                };
                let case = spec.routed(Routing::packed(&[7, 33])).on(device);
                let options = case.options(DType::F32);
                let mut out = Tensor::zeros(device, DType::F32, case.out_sizes())?;
                case.run_into(&options, out.view_mut())?;
                let error = oracle::relative_error(&case.answers().exact(), &download(&out));
                assert!(
                    error <= bound,
                    "{error:e} exceeds {bound:e}\n{}",
                    case.describe(&options)
                );
            }
        }
    }
    Ok(())
}

fn weight_only_sums_hold_at_large_k(device: &Device) {
    for k in [16, 1024, 28672] {
        for activations in [DType::F16, DType::BF16].map(Some) {
            for (data, bound) in PRECISE_BOUNDS {
                let case = Spec {
                    activations,
                    ..without_bias([16, 64, k], data)
                }
                .on(device);
                assert_error_at_most(&case, Accumulation::Precise, bound);
            }
        }
    }
}

fn fast_sums_at_large_k_are_no_worse_than_the_vendors(device: &Device) {
    // cuBLASLt's errors are known to two digits: 1.3e-2, 0.13 and 0.37.
    for (k, bound) in [(1024, 1.35e-2), (8192, 0.135), (28672, 0.375)] {
        let case = without_bias([64, 64, k], Data::Uniform).on(device);
        assert_error_at_most(&case, Accumulation::Fast, bound);
    }
}

fn precise_sums_keep_ones_beside_a_huge_term(device: &Device) -> Result<()> {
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

        let reference = case.run(&options.backend(Backend::Reference));
        case.assert_right(&reference, &options);
        let decibels = sqnr(&reference, &case.run(&options.pad_k(true)));
        assert!(
            decibels > 50.0,
            "{decibels} dB\n{}",
            case.describe(&options)
        );
    }
}

fn plans_of_one_mode_agree_on_a_large_problem(device: &Device) -> Result<()> {
    /// Prime, so that the sample does not fall in step with the variants of each kernel.
    const SAMPLE_STEP: usize = 13;
    let case = Spec::new([33, 2048, 1024], Data::Normal).on(device);
    let mut failures = Vec::new();
    for (mode, atol) in [(Accumulation::Precise, 0.05), (Accumulation::Fast, 0.07)] {
        let options = case.options(DType::BF16).accumulation(mode);
        let plans = MatmulProblem::of(&case.a, &case.b, &options)?.plans(device)?;
        let by_default = case.run(&options);
        let mut others: Vec<_> = (plans.iter().step_by(SAMPLE_STEP))
            .map(|&plan| (plan.name(), options.plan(plan)))
            .collect();
        if mode == Accumulation::Precise {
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
