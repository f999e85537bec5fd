//! Plans forced on ragged shapes.
//!
//! Each `large` sweep runs every kernel of its kind, and one sweep of each kind runs every plan.

mod sweep;

use fp8_ops::DType::{self, BF16, E4M3, F16, F32};
use fp8_ops::{
    Accumulation, Device, ErrorKind, MatmulOptions, MatmulProblem, Plan, Result, scaled_mm,
};
use fp8_tests::matmul::{BLOCK_PAIRS, Data, Routing, SCALINGS, Spec};
use fp8_tests::{assert_error, on_each_device, on_gpu};

use self::sweep::Share::{self, OfEachKernel, Sample};
use self::sweep::Sweep;

on_each_device!(
    a_sample_of_plans,
    a_sample_of_output_policies,
    a_sample_of_sparse_plans,
    a_sample_of_block_scaled_and_weight_only_plans,
    a_sample_of_batched_and_grouped_plans,
);
on_gpu!(
    large_dense_sweep,
    large_sweep_on_few_sms_with_an_odd_width,
    large_sparse_sweep,
    large_sweep_with_128x128_block_scales,
    large_sweep_with_1x128_block_scales,
    large_weight_only_sweep_in_f16,
    large_weight_only_sweep_in_bf16,
    large_sweep_of_dense_output_policies,
    large_sweep_of_other_output_policies,
    large_batched_sweep,
    large_sweep_of_the_contiguous_layout,
    large_sweep_of_the_masked_layout,
    large_sweep_of_grouped_output_policies,
    a_forced_plan_is_reported_or_refused,
);

/// Ten blocks of 128, the last one partial: enough for the largest split of K.
const DEEP: usize = 1168;
/// Precise sparse kernels take panels of 128 in pairs. These have 15 and 16 panels, the last one
/// partial, so either is enough for the largest split.
const ODD_PANELS: usize = 1888;
const EVEN_PANELS: usize = 2016;
/// Three blocks, the last one partial, so that the pipeline wraps in the middle of a tile.
const SHALLOW: usize = 352;
/// TMA loads block scales if K has a multiple of four blocks, and otherwise a warp copies them.
/// Most splits divide these 20 blocks into parts that are no multiple of four.
const DEEP_TMA_SCALES: usize = 2560;

/// The dtypes of the output besides a plain 16-bit one, and whether the GEMM adds to it.
const OUTPUT_POLICIES: [(DType, bool); 4] =
    [(E4M3, false), (F32, false), (BF16, true), (F32, true)];

fn run_all(
    device: &Device,
    sweeps: impl IntoIterator<Item = Sweep>,
    kind: impl Fn(Sweep) -> Sweep,
) -> Result<()> {
    (sweeps.into_iter()).try_for_each(|sweep| kind(sweep).run(device))
}

/// TMA stores, an odd width, one tile, and several tiles to a block.
///
/// Within one tile, most blocks of a cluster lie outside the output, and K is too short to split.
fn ragged_shapes(deep: usize, tiny: usize) -> [Sweep; 4] {
    [
        Sweep::new([333, 408, deep], BF16, Share::ALL),
        Sweep::new([270, 275, deep], BF16, OfEachKernel(5)),
        Sweep::new([3, 24, tiny], F16, OfEachKernel(3)),
        Sweep::new([777, 1032, SHALLOW], BF16, OfEachKernel(5)).on_sms(8),
    ]
}

/// Those, and scales that TMA loads: with split-K, with several tiles to a block, and with a
/// partial last block.
fn block_scaled_shapes() -> impl Iterator<Item = Sweep> {
    ragged_shapes(DEEP, 48).into_iter().chain([
        Sweep::new([141, 264, DEEP_TMA_SCALES], BF16, OfEachKernel(3)),
        Sweep::new([521, 776, 1024], BF16, OfEachKernel(5)).on_sms(8),
        Sweep::new([270, 275, 464], F32, OfEachKernel(7)).on_sms(2),
    ])
}

fn large_dense_sweep(device: &Device) -> Result<()> {
    run_all(device, ragged_shapes(DEEP, 48), |sweep| sweep)
}

fn large_sweep_on_few_sms_with_an_odd_width(device: &Device) -> Result<()> {
    Sweep::new([650, 901, 336], BF16, OfEachKernel(5))
        .on_sms(8)
        .run(device)
}

fn a_sample_of_plans(device: &Device) -> Result<()> {
    Sweep::new([141, 168, DEEP], F16, Sample(127)).run(device)?;
    Sweep::new([141, 167, DEEP], BF16, Sample(131)).run(device)
}

fn large_sparse_sweep(device: &Device) -> Result<()> {
    let with_even_panels = [
        Sweep::new([141, 168, EVEN_PANELS], BF16, OfEachKernel(3)),
        Sweep::new([521, 776, 480], BF16, OfEachKernel(5)).on_sms(8),
    ];
    let sweeps = ragged_shapes(ODD_PANELS, 32).into_iter();
    run_all(device, sweeps.chain(with_even_panels), Sweep::sparse)
}

fn a_sample_of_sparse_plans(device: &Device) -> Result<()> {
    let sweeps = [
        Sweep::new([141, 168, ODD_PANELS], F16, Sample(83)),
        Sweep::new([141, 167, EVEN_PANELS], F32, Sample(89)),
        Sweep::new([270, 272, SHALLOW], BF16, Sample(43)).on_sms(2),
    ];
    run_all(device, sweeps, Sweep::sparse)
}

fn large_sweep_with_128x128_block_scales(device: &Device) -> Result<()> {
    run_all(device, block_scaled_shapes(), |sweep| {
        sweep.scaled(BLOCK_PAIRS[0])
    })
}

fn large_sweep_with_1x128_block_scales(device: &Device) -> Result<()> {
    run_all(device, block_scaled_shapes(), |sweep| {
        sweep.scaled(BLOCK_PAIRS[1])
    })
}

fn sweep_weight_only(device: &Device, activations: DType) -> Result<()> {
    let in_blocks = block_scaled_shapes().map(|sweep| sweep.scaled(BLOCK_PAIRS[0]));
    let sweeps = ragged_shapes(DEEP, 48).into_iter().chain(in_blocks);
    run_all(device, sweeps, |sweep| sweep.weight_only(activations))
}

fn large_weight_only_sweep_in_f16(device: &Device) -> Result<()> {
    sweep_weight_only(device, F16)
}

fn large_weight_only_sweep_in_bf16(device: &Device) -> Result<()> {
    sweep_weight_only(device, BF16)
}

fn a_sample_of_block_scaled_and_weight_only_plans(device: &Device) -> Result<()> {
    let samples = [
        Sweep::new([141, 167, DEEP], F16, Sample(127)),
        Sweep::new([141, 168, DEEP_TMA_SCALES], F16, Sample(131)),
        Sweep::new([270, 272, 512], BF16, Sample(61)).on_sms(2),
    ];
    for granularities in BLOCK_PAIRS {
        run_all(device, samples.clone(), |sweep| sweep.scaled(granularities))?;
    }
    for &granularities in &SCALINGS[..2] {
        run_all(device, samples.clone(), |sweep| {
            sweep.scaled(granularities).weight_only(BF16)
        })?;
    }
    Ok(())
}

/// Each policy on an aligned and on an odd width, with several tiles to a block and with split-K.
fn output_policies(share: Share) -> impl Iterator<Item = Sweep> {
    OUTPUT_POLICIES.into_iter().flat_map(move |(out, add)| {
        let sweep = |sizes| Sweep::new(sizes, out, share).adding(add);
        [
            sweep([521, 528, SHALLOW]).on_sms(8),
            sweep([521, 531, SHALLOW]).on_sms(8),
            sweep([270, 272, ODD_PANELS]).split_k(),
            sweep([141, 275, ODD_PANELS]).split_k(),
        ]
    })
}

fn large_sweep_of_dense_output_policies(device: &Device) -> Result<()> {
    run_all(device, output_policies(OfEachKernel(11)), |sweep| sweep)
}

/// One plan of each kernel. Those for 1×128 blocks serve 128×128 blocks too.
fn large_sweep_of_other_output_policies(device: &Device) -> Result<()> {
    let sweeps = || output_policies(OfEachKernel(usize::MAX));
    run_all(device, sweeps(), Sweep::sparse)?;
    run_all(device, sweeps(), |sweep| sweep.scaled(BLOCK_PAIRS[0]))?;
    run_all(device, sweeps(), |sweep| sweep.weight_only(BF16))?;
    run_all(device, sweeps(), |sweep| {
        sweep.scaled(BLOCK_PAIRS[0]).weight_only(F16)
    })
}

fn a_sample_of_output_policies(device: &Device) -> Result<()> {
    for (out, add) in OUTPUT_POLICIES {
        let sweeps = [
            Sweep::new([270, 272, SHALLOW], out, Sample(47)).on_sms(2),
            Sweep::new([141, 167, DEEP], out, Sample(157)).split_k(),
        ];
        run_all(device, sweeps, |sweep| sweep.adding(add))?;
    }
    Ok(())
}

/// Each kind of scales, with TMA stores and a K that can be split, and with an odd width on few
/// SMs. Block scales have both again, at depths where TMA loads them.
fn sweep_products(device: &Device, m: usize, routing: &Routing, share: Share) -> Result<()> {
    let shapes = [(136, DEEP, 0), (147, 336, 8), (136, 1536, 0), (147, 512, 8)];
    for granularities in SCALINGS {
        let count = if BLOCK_PAIRS.contains(&granularities) {
            4
        } else {
            2
        };
        for &(n, k, sm_limit) in &shapes[..count] {
            let sweep = Sweep {
                routing: Some(routing.clone()),
                ..Sweep::new([m, n, k], BF16, share)
            };
            sweep.on_sms(sm_limit).scaled(granularities).run(device)?;
        }
    }
    Ok(())
}

fn large_batched_sweep(device: &Device) -> Result<()> {
    sweep_products(device, 141, &Routing::Batched(3), OfEachKernel(7))
}

fn large_sweep_of_the_contiguous_layout(device: &Device) -> Result<()> {
    let routing = Routing::contiguous(&[0, 3, 270, 0, 1, 128, 77]);
    sweep_products(device, 520, &routing, OfEachKernel(3))
}

fn large_sweep_of_the_masked_layout(device: &Device) -> Result<()> {
    let routing = Routing::Masked(vec![130, 0, 141, 5]);
    sweep_products(device, 141, &routing, OfEachKernel(11))
}

/// A group's last tile must leave the next group's rows alone, whatever the output.
fn large_sweep_of_grouped_output_policies(device: &Device) -> Result<()> {
    let routing = Routing::contiguous(&[0, 3, 270, 0, 1, 128, 77]);
    let sweeps = OUTPUT_POLICIES.map(|(out, add)| Sweep {
        routing: Some(routing.clone()),
        ..Sweep::new([520, 272, SHALLOW], out, OfEachKernel(29)).adding(add)
    });
    run_all(device, sweeps, |sweep| sweep.on_sms(8))
}

fn a_sample_of_batched_and_grouped_plans(device: &Device) -> Result<()> {
    sweep_products(device, 21, &Routing::Batched(3), Sample(421))?;
    sweep_products(device, 150, &Routing::contiguous(&[3, 0, 140]), Sample(443))
}

fn a_forced_plan_is_reported_or_refused(device: &Device) -> Result<()> {
    let case = Spec::new([16, 64, 64], Data::Integers).on(device);
    let options = case.options(F32);
    let problem = |options: MatmulOptions| MatmulProblem::of(&case.a, &case.b, &options);
    let plans = problem(options)?.plans(device)?;
    let last = plans[plans.len() - 1];
    assert_eq!(problem(options)?.plan(device)?, Some(plans[0]));
    assert_eq!(problem(options.plan(last))?.plan(device)?, Some(last));
    assert_eq!(Plan::from_name(last.name())?, last);

    // Outside Hopper's kernels, most plans serve both modes.
    if last.name().contains("_precise_") {
        let other_mode = options.plan(last).accumulation(Accumulation::Fast);
        assert_error(
            scaled_mm(&case.a, &case.b, &other_mode),
            ErrorKind::InvalidArgument,
            &["scaled_mm: ", last.name(), "accumulation"],
        );
    }
    case.check(&options.plan(last));
    Ok(())
}
