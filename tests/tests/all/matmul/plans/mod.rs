//! Every plan, forced on ragged shapes, so that every compiled kernel is run.

mod sweep;

use fp8_ops::{
    Accumulation, DType, Device, ErrorKind, MatmulOptions, MatmulProblem, Plan, Result, scaled_mm,
};
use fp8_tests::matmul::{BLOCK_PAIRS, Data, Routing, SCALINGS, Spec};
use fp8_tests::{assert_error, on_gpu};

use self::sweep::Sweep;

on_gpu!(
    large_sweep_with_tma_stores,
    large_sweep_with_f32_output,
    large_sweep_with_an_odd_width,
    large_sweep_within_one_tile,
    large_sweep_on_few_sms_with_tma_stores,
    large_sweep_on_few_sms_with_an_odd_width,
    a_sample_of_plans,
    large_sparse_sweep_with_tma_stores,
    large_sparse_sweep_with_an_odd_width,
    large_sparse_sweep_within_one_tile,
    large_sparse_sweep_on_few_sms,
    a_sample_of_sparse_plans,
    large_sweep_with_128x128_block_scales,
    large_sweep_with_1x128_block_scales,
    large_weight_only_sweep_in_f16,
    large_weight_only_sweep_in_bf16,
    a_sample_of_block_scaled_and_weight_only_plans,
    large_batched_sweep,
    large_sweep_of_the_contiguous_layout,
    large_sweep_of_the_masked_layout,
    a_sample_of_batched_and_grouped_plans,
    a_forced_plan_is_reported_or_refused,
);

/// Ten K tiles, the last one partial: enough for the largest split of K.
const DEEP: usize = 1168;
/// The same, for a K that must be a multiple of 32.
const SPARSE_DEEP: usize = 1184;

fn large_sweep_with_tma_stores(device: &Device) -> Result<()> {
    Sweep::new([333, 408, DEEP], DType::BF16).run(device)
}

fn large_sweep_with_f32_output(device: &Device) -> Result<()> {
    Sweep::new([301, 280, DEEP], DType::F32).run(device)
}

fn large_sweep_with_an_odd_width(device: &Device) -> Result<()> {
    Sweep::new([270, 275, DEEP], DType::BF16).run(device)
}

/// Most blocks of a cluster lie outside the output, and K is too short to split.
fn large_sweep_within_one_tile(device: &Device) -> Result<()> {
    Sweep::new([3, 24, 48], DType::F16).run(device)
}

/// Each persistent block runs several tiles, and its pipeline wraps in the middle of one.
fn large_sweep_on_few_sms_with_tma_stores(device: &Device) -> Result<()> {
    Sweep {
        sm_limit: 8,
        ..Sweep::new([777, 1032, 336], DType::BF16)
    }
    .run(device)
}

fn large_sweep_on_few_sms_with_an_odd_width(device: &Device) -> Result<()> {
    Sweep {
        sm_limit: 8,
        ..Sweep::new([650, 901, 336], DType::BF16)
    }
    .run(device)
}

/// Few enough plans for compute-sanitizer.
fn a_sample_of_plans(device: &Device) -> Result<()> {
    Sweep {
        step: 61,
        ..Sweep::new([141, 168, DEEP], DType::F16)
    }
    .run(device)?;
    Sweep {
        step: 67,
        ..Sweep::new([141, 167, DEEP], DType::F32)
    }
    .run(device)
}

fn large_sparse_sweep_with_tma_stores(device: &Device) -> Result<()> {
    Sweep::sparse([333, 408, SPARSE_DEEP], DType::BF16).run(device)
}

fn large_sparse_sweep_with_an_odd_width(device: &Device) -> Result<()> {
    Sweep::sparse([270, 275, SPARSE_DEEP], DType::F32).run(device)
}

fn large_sparse_sweep_within_one_tile(device: &Device) -> Result<()> {
    Sweep::sparse([3, 24, 32], DType::F16).run(device)
}

fn large_sparse_sweep_on_few_sms(device: &Device) -> Result<()> {
    Sweep {
        sm_limit: 8,
        ..Sweep::sparse([521, 776, 352], DType::BF16)
    }
    .run(device)
}

fn a_sample_of_sparse_plans(device: &Device) -> Result<()> {
    Sweep {
        step: 37,
        ..Sweep::sparse([141, 168, SPARSE_DEEP], DType::F16)
    }
    .run(device)?;
    Sweep {
        step: 41,
        ..Sweep::sparse([141, 167, SPARSE_DEEP], DType::F32)
    }
    .run(device)
}

/// TMA stores, an odd width, one tile, and several tiles to a block.
fn sweep_ragged_shapes(device: &Device, kind: impl Fn(Sweep) -> Sweep) -> Result<()> {
    let sweeps = [
        Sweep::new([333, 408, DEEP], DType::BF16),
        Sweep::new([270, 275, DEEP], DType::F32),
        Sweep::new([3, 24, 48], DType::F16),
        Sweep {
            sm_limit: 8,
            ..Sweep::new([521, 776, 336], DType::BF16)
        },
    ];
    sweeps
        .into_iter()
        .try_for_each(|sweep| kind(sweep).run(device))
}

fn large_sweep_with_128x128_block_scales(device: &Device) -> Result<()> {
    sweep_ragged_shapes(device, |sweep| sweep.scaled(BLOCK_PAIRS[0]))
}

fn large_sweep_with_1x128_block_scales(device: &Device) -> Result<()> {
    sweep_ragged_shapes(device, |sweep| sweep.scaled(BLOCK_PAIRS[1]))
}

fn large_weight_only_sweep_in_f16(device: &Device) -> Result<()> {
    sweep_ragged_shapes(device, |sweep| sweep.weight_only(DType::F16))
}

fn large_weight_only_sweep_in_bf16(device: &Device) -> Result<()> {
    sweep_ragged_shapes(device, |sweep| sweep.weight_only(DType::BF16))
}

fn a_sample_of_block_scaled_and_weight_only_plans(device: &Device) -> Result<()> {
    let sample = || Sweep {
        step: 43,
        ..Sweep::new([141, 167, DEEP], DType::F16)
    };
    sample().scaled(BLOCK_PAIRS[0]).run(device)?;
    sample().scaled(BLOCK_PAIRS[1]).run(device)?;
    sample().weight_only(DType::BF16).run(device)
}

/// Each kind of scales, with TMA stores and a K that can be split, and with an odd width on few
/// SMs.
fn sweep_products(device: &Device, m: usize, routing: &Routing, step: usize) -> Result<()> {
    for granularities in SCALINGS {
        for (n, k, sm_limit) in [(136, DEEP, 0), (147, 336, 8)] {
            let sweep = Sweep {
                routing: Some(routing.clone()),
                sm_limit,
                step,
                ..Sweep::new([m, n, k], DType::BF16)
            };
            sweep.scaled(granularities).run(device)?;
        }
    }
    Ok(())
}

fn large_batched_sweep(device: &Device) -> Result<()> {
    sweep_products(device, 141, &Routing::Batched(3), 3)
}

fn large_sweep_of_the_contiguous_layout(device: &Device) -> Result<()> {
    sweep_products(
        device,
        520,
        &Routing::contiguous(&[0, 3, 270, 0, 1, 128, 77]),
        1,
    )
}

fn large_sweep_of_the_masked_layout(device: &Device) -> Result<()> {
    sweep_products(device, 141, &Routing::Masked(vec![130, 0, 141, 5]), 3)
}

fn a_sample_of_batched_and_grouped_plans(device: &Device) -> Result<()> {
    sweep_products(device, 21, &Routing::Batched(3), 211)?;
    sweep_products(device, 150, &Routing::contiguous(&[3, 0, 140]), 223)
}

fn a_forced_plan_is_reported_or_refused(device: &Device) -> Result<()> {
    let case = Spec::new([16, 64, 64], Data::Integers).on(device);
    let options = case.options(DType::F32);
    let problem = |options: MatmulOptions| MatmulProblem::of(&case.a, &case.b, &options);
    let plans = problem(options)?.plans(device)?;
    let last = plans[plans.len() - 1];
    assert_eq!(problem(options)?.plan(device)?, Some(plans[0]));
    assert_eq!(problem(options.plan(last))?.plan(device)?, Some(last));
    assert_eq!(Plan::from_name(last.name())?, last);

    let other_mode = options.plan(last).accumulation(Accumulation::Fast);
    assert_error(
        scaled_mm(&case.a, &case.b, &other_mode),
        ErrorKind::InvalidArgument,
        &["scaled_mm: ", last.name(), "accumulation"],
    );
    case.check(&options.plan(last));
    Ok(())
}
