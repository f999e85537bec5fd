//! The kernels for Ampere, Ada and Blackwell. A Hopper runs them under `FP8_EMULATE_ARCH`.
//!
//! The other GPU tests check them too, in a second run under that variable. These check what only
//! this family has.

use std::collections::BTreeMap;

use fp8_ops::DType::{BF16, F16, F32};
use fp8_ops::Format::{E4M3, E5M2};
use fp8_ops::Granularity::{PerRow, PerTensor};
use fp8_ops::{
    Accumulation, Backend, Device, ErrorKind, Format, MatmulOptions, MatmulProblem, Plan, Result,
    Tensor, scaled_mm, weight_only_mm,
};
use fp8_tests::child::{in_child, run_in_child};
use fp8_tests::matmul::{BLOCK_PAIRS, Data, Spec, constant, with_scales};
use fp8_tests::{assert_error, download, on_gpu, upload};

const SWITCH: &str = "FP8_EMULATE_ARCH";

on_gpu!(
    auto_chooses_by_the_gpu,
    a_plan_for_another_gpu_is_refused,
    each_kernel_for_dense_codes,
    each_kernel_for_sparse_codes,
    each_kernel_for_f16_activations,
    each_kernel_for_bf16_activations,
    each_kernel_for_block_scales,
    each_plan_decodes_each_code,
    batch_invariant_plans_give_the_same_bits,
);

/// Whether `device` runs this family. A Hopper instead reruns the test as Ampere and as Ada.
fn runs_this_family(device: &Device) -> bool {
    if device.compute_capability() != Some((9, 0)) {
        return true;
    }
    assert!(!in_child(), "{SWITCH} had no effect");
    run_in_child(&[(SWITCH, &"80")]);
    run_in_child(&[(SWITCH, &"89")]);
    false
}

fn auto_chooses_by_the_gpu(device: &Device) -> Result<()> {
    if !runs_this_family(device) {
        return Ok(());
    }
    let has_fp8 = device.compute_capability() >= Some((8, 9));
    let per_tensor = match Backend::CublasLt.library() {
        Ok(_) if has_fp8 => Backend::CublasLt,
        _ => Backend::Cutlass,
    };
    // cuBLASLt cannot multiply E5M2 by E5M2.
    for (granularity, formats, expected) in [
        (PerTensor, [E4M3; 2], per_tensor),
        (PerTensor, [E5M2; 2], Backend::Cutlass),
        (PerRow, [E4M3; 2], Backend::Cutlass),
    ] {
        let spec = Spec {
            granularities: [granularity; 2],
            formats,
            bias: None,
            ..Spec::new([16, 64, 64], Data::Integers)
        };
        let case = spec.on(device);
        case.check(&case.options(BF16));
        assert_eq!(Backend::last_used(), Some(expected), "{spec:?}");
    }
    if !has_fp8 {
        let ones = constant(device, 1.0, 1.0, [16, 16]);
        let options = MatmulOptions::new(BF16).backend(Backend::CublasLt);
        let words = ["cuBLASLt", "8.9", "`cutlass`"];
        let refused = scaled_mm(&ones, &ones, &options);
        assert_error(refused, ErrorKind::Unsupported, &words);
        let asked = MatmulProblem::of(&ones, &ones, &options)?.check_support(device);
        assert_error(asked, ErrorKind::Unsupported, &words[..2]);
    }
    Ok(())
}

/// On Ada, Ampere's plans would skip promotion in the precise mode.
fn a_plan_for_another_gpu_is_refused(device: &Device) -> Result<()> {
    if !runs_this_family(device) {
        return Ok(());
    }
    let ones = constant(device, 1.0, 1.0, [16, 16]);
    let options = MatmulOptions::new(BF16);
    let own = MatmulProblem::of(&ones, &ones, &options)?.plans(device)?[0].name();
    let other = match own.split_at(4) {
        ("sm80", rest) => format!("sm89{rest}"),
        (_, rest) => format!("sm80{rest}"),
    };
    let refused = scaled_mm(&ones, &ones, &options.plan(Plan::from_name(&other)?));
    let words = ["`plan`", device.name()];
    assert_error(refused, ErrorKind::InvalidArgument, &words);
    Ok(())
}

/// Runs each kernel of a kind once, on a problem that is small enough for racecheck.
///
/// One block takes several tiles. K wraps the ring of stages, and ends within a stage.
fn check_each_kernel(device: &Device, kind: impl Fn(Spec) -> Spec) -> Result<()> {
    if !runs_this_family(device) {
        return Ok(());
    }
    let sizes = [9, 264, 1184];
    for formats in [[E4M3, E4M3], [E4M3, E5M2]] {
        let spec = Spec::new(sizes, Data::Integers);
        let case = kind(Spec { formats, ..spec }).on(device);
        let options = (case.options(BF16).accumulation(Accumulation::Fast)).sm_limit(1);
        let mut kernels = BTreeMap::new();
        for plan in case.problem(sizes, &options).plans(device)? {
            if let Some(kernel) = plan.name().strip_suffix("_split2") {
                kernels.insert(kernel, plan);
            } else if !plan.name().contains("_split") {
                kernels.entry(plan.name()).or_insert(plan);
            }
        }
        assert!(!kernels.is_empty());
        for plan in kernels.into_values() {
            case.check(&options.plan(plan));
        }
    }
    Ok(())
}

fn each_kernel_for_dense_codes(device: &Device) -> Result<()> {
    check_each_kernel(device, |spec| spec)
}

fn each_kernel_for_sparse_codes(device: &Device) -> Result<()> {
    check_each_kernel(device, |spec| Spec {
        sparse: true,
        ..spec
    })
}

fn each_kernel_for_f16_activations(device: &Device) -> Result<()> {
    check_each_kernel(device, |spec| Spec {
        activations: Some(F16),
        ..spec
    })
}

fn each_kernel_for_bf16_activations(device: &Device) -> Result<()> {
    check_each_kernel(device, |spec| Spec {
        activations: Some(BF16),
        ..spec
    })
}

fn each_kernel_for_block_scales(device: &Device) -> Result<()> {
    check_each_kernel(device, |spec| Spec {
        granularities: BLOCK_PAIRS[0],
        ..spec
    })
}

/// Row i has code i in one of its columns, and zeros beside it. So its sum is that code's value.
fn each_plan_decodes_each_code(device: &Device) -> Result<()> {
    const K: usize = 144;
    if !runs_this_family(device) {
        return Ok(());
    }
    let ones = constant(device, 1.0, 1.0, [1, K]);
    let options = MatmulOptions::new(F32).accumulation(Accumulation::Fast);
    for format in [E4M3, E5M2] {
        let mut codes = vec![0; 256 * K];
        for code in 0..=u8::MAX {
            codes[usize::from(code) * K + usize::from(code) % K] = code;
        }
        let codes = Tensor::from_codes(device, &codes, format, [256, K])?;
        let codes = with_scales(codes, &[1.0], PerTensor);
        let check = |plan: Plan, sums: Tensor| assert_decoded(format, &download(&sums), plan);

        for [a, b] in [[&ones, &codes], [&codes, &ones]] {
            for plan in MatmulProblem::of(a, b, &options)?.plans(device)? {
                check(plan, scaled_mm(a, b, &options.plan(plan))?);
            }
        }
        for dtype in [F16, BF16] {
            let input = upload(device, &[1.0; K], dtype, [1, K]);
            let problem = MatmulProblem::new([1, 256, K], [dtype, format.into()], &options);
            for plan in problem.plans(device)? {
                check(plan, weight_only_mm(&input, &codes, &options.plan(plan))?);
            }
        }
    }
    Ok(())
}

fn assert_decoded(format: Format, sums: &[f32], plan: Plan) {
    assert_eq!(sums.len(), 256);
    for (code, &sum) in (0..=u8::MAX).zip(sums) {
        let value = format.decode(code);
        assert!(
            sum == value || (sum.is_nan() && value.is_nan()),
            "{plan} read {code:#04x} of {format} as {sum}, and not as {value}"
        );
    }
}

fn batch_invariant_plans_give_the_same_bits(device: &Device) -> Result<()> {
    if !runs_this_family(device) {
        return Ok(());
    }
    let sizes = [70, 136, 1168];
    for activations in [None, Some(BF16)] {
        let spec = Spec {
            activations,
            ..Spec::new(sizes, Data::Normal)
        };
        let case = spec.on(device);
        let options = case.options(F32).batch_invariant(true);
        let plans = case.problem(sizes, &options).plans(device)?;
        assert!(plans.len() > 2, "{plans:?}");
        let first = case.run(&options.plan(plans[0]));
        case.assert_right(&first, &options);
        for plan in plans {
            assert!(case.run(&options.plan(plan)) == first, "{plan}");
        }
    }
    Ok(())
}
