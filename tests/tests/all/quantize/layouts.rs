//! Quantization at the sizes, strides and alignments where the choice of kernel changes, and at
//! random ones.

use fp8_ops::Activation::{Gelu, GeluTanh, Silu};
use fp8_ops::DType::{BF16, F16, F32};
use fp8_ops::Format::{E4M3, E5M2};
use fp8_ops::Granularity::{PerRow, PerTensor};
use fp8_ops::{Device, Granularity, Result, quantize};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device, on_gpu, upload};

use super::case::{Case, Mode, Producer, Residual, Target};
use super::guarded::Placement;
use super::model::Rule;
use super::{FORMATS, GRANULARITIES, ROW_GRANULARITIES, assert_same};

pub(super) const PLACEMENTS: [Placement; 3] =
    [Placement::PACKED, Placement::STRIDED, Placement::MISALIGNED];

/// Widths on either side of a vector, a 1×128 block, and the parts of a row that one warp and one
/// thread block take.
pub(super) const WIDTHS: [usize; 20] = [
    1, 8, 15, 120, 128, 136, 256, 264, 1024, 1368, 2048, 4096, 4099, 4104, 7168, 16384, 32768,
    32776, 40001, 131072,
];

/// Shapes on either side of one tile, and with many tiles along either axis.
pub(super) const MATRICES: [[usize; 2]; 12] = [
    [1, 1],
    [3, 15],
    [16, 4096],
    [32, 136],
    [33, 1368],
    [128, 128],
    [129, 257],
    [256, 384],
    [4232, 24],
    [24, 4232],
    [8201, 3],
    [2, 8201],
];

pub(super) const EMPTY: [&[usize]; 6] = [&[0, 16], &[16, 0], &[0, 0], &[0], &[3, 0, 5], &[0, 3, 5]];

const PRODUCERS: [Producer; 8] = [
    Producer::LayerNorm,
    Producer::RmsNorm(Residual::None),
    Producer::RmsNorm(Residual::Added),
    Producer::RmsNorm(Residual::Kept),
    Producer::RmsNorm(Residual::InPlace),
    Producer::Gated(Silu),
    Producer::Gated(Gelu),
    Producer::Gated(GeluTanh),
];

on_each_device!(
    rows_of_every_width,
    producers_at_every_width,
    many_short_rows,
    large_rows_in_each_dtype,
    large_counts_of_partial_amax,
    every_granularity_of_every_matrix,
    transposes_of_every_matrix,
    columns_of_a_few_rows,
    every_pair_of_granularities,
    empty_tensors,
    random_quantizations,
    random_producers,
);
on_gpu!(
    large_transposes_of_tall_and_wide_matrices,
    the_cpu_and_the_gpu_give_the_same_bytes
);

fn random_mode(random: &mut Random) -> Mode {
    let rule = Rule {
        max_amax: random.pick(&[None, None, Some(1.5)]),
        margin: random.pick(&[0, 0, 3]),
        max_multiplier: random.pick(&[None, None, Some(150.0)]),
        power_of_two: random.coin(),
    };
    random.pick(&[
        Mode::Dynamic(rule),
        Mode::Dynamic(rule),
        Mode::FromAmax(rule),
        Mode::Multiplier(77.7),
        Mode::Scale(0.013),
    ])
}

fn random_target(random: &mut Random, granularities: &[Granularity]) -> Target {
    let format = random.pick(&[&FORMATS[..], &[E4M3, E5M2]].concat());
    Target::new(format, random.pick(granularities))
        .mode(random_mode(random))
        .at(Placement::random(random))
}

/// Half of the sizes are multiples of 8, which the vectorized kernels need.
pub(super) fn random_size(random: &mut Random, limit: usize) -> usize {
    random
        .size(1..=limit)
        .next_multiple_of(random.pick(&[1, 8]))
}

/// Gives `case` a producer, with whichever of its operands it takes.
fn with_producer(case: Case, producer: Producer, random: &mut Random) -> Case {
    let mut vector = |is_taken: bool| {
        random
            .pick(&[None, Some(case.dtype), Some(case.dtype), Some(F32)])
            .filter(|_| is_taken)
    };
    let is_norm = !matches!(producer, Producer::Gated(_));
    let (weight, bias) = (vector(is_norm), vector(producer == Producer::LayerNorm));
    Case {
        producer,
        weight,
        bias,
        epsilon: random.pick(&[None, Some(0.25)]).filter(|_| is_norm),
        ..case
    }
}

/// Rows scaled in each way that one pass can serve, and per tensor.
pub(super) fn row_cases(shape: &[usize], at: Placement, random: &mut Random) -> Vec<Case> {
    let dynamic =
        ROW_GRANULARITIES.map(|granularity| Target::new(random.pick(&[E4M3, E5M2]), granularity));
    let given = Target::new(E4M3, PerTensor).mode(Mode::Multiplier(50.0));
    let case = |(out, amax): (Target, _)| Case {
        amax,
        ..Case::new(shape, random.pick(&HIGH_PRECISION), out.at(at))
    };
    dynamic
        .map(|out| (out, None))
        .into_iter()
        .chain([(given, Some(F32))])
        .map(case)
        .collect()
}

fn rows_of_every_width(device: &Device) {
    let random = &mut Random::new(10);
    for (cols, at) in WIDTHS
        .into_iter()
        .flat_map(|cols| PLACEMENTS.map(|at| (cols, at)))
    {
        row_cases(&[3, cols], at, random)
            .iter()
            .for_each(|case| case.check(device));
    }
}

fn producers_at_every_width(device: &Device) {
    let random = &mut Random::new(11);
    for (cols, producer) in WIDTHS
        .into_iter()
        .flat_map(|cols| PRODUCERS.map(|producer| (cols, producer)))
    {
        let at = random.pick(&[
            Placement::PACKED,
            Placement::PACKED,
            Placement::STRIDED,
            Placement::MISALIGNED,
        ]);
        for case in row_cases(&[2, cols], at, random) {
            with_producer(case, producer, random).check(device);
        }
    }
}

/// More rows than one wave of blocks takes, and than the second axis of a grid can count.
fn many_short_rows(device: &Device) {
    let random = &mut Random::new(12);
    for shape in [[70001, 8], [70001, 3], [2500, 264]] {
        for case in row_cases(&shape, Placement::PACKED, random) {
            case.check(device);
            with_producer(case, random.pick(&PRODUCERS), random).check(device);
        }
    }
}

/// Above a million values, each thread holds several vectors, even without a norm that requires it.
fn large_rows_in_each_dtype(device: &Device) {
    let random = &mut Random::new(24);
    for (dtype, shape) in [(F32, [260, 4104]), (F16, [4100, 264]), (BF16, [150, 7168])] {
        let requantize = Producer::Requantize(random.pick(&FORMATS), random.pick(&GRANULARITIES));
        for producer in [Producer::Plain, Producer::Gated(Silu), requantize] {
            for case in row_cases(&shape, random.pick(&PLACEMENTS[..2]), random) {
                Case {
                    dtype,
                    producer,
                    ..case
                }
                .check(device);
            }
        }
    }
}

/// Here thread blocks loop over several tiles or rows, and a separate kernel reduces their amaxes.
fn large_counts_of_partial_amax(device: &Device) {
    let (per_tensor, amax) = (Target::new(E4M3, PerTensor), Some(F32));
    let tall = Case::new(&[530000, 8], F16, per_tensor.at(Placement::STRIDED));
    Case {
        amax,
        ..tall.clone()
    }
    .check(device);
    Case {
        amax,
        transposed: Some(Target::new(E5M2, PerRow)),
        ..tall
    }
    .check(device);
    let wide = Case::new(&[4200, 1032], BF16, per_tensor);
    Case {
        amax,
        producer: Producer::RmsNorm(Residual::InPlace),
        ..wide
    }
    .check(device);
}

fn every_granularity_of_every_matrix(device: &Device) {
    let random = &mut Random::new(13);
    for (shape, granularity) in MATRICES
        .into_iter()
        .flat_map(|shape| GRANULARITIES.map(|each| (shape, each)))
    {
        for at in PLACEMENTS {
            let out = Target::new(random.pick(&[E4M3, E5M2]), granularity).at(at);
            Case::new(&shape, random.pick(&HIGH_PRECISION), out).check(device);
        }
    }
}

fn transposes_of_every_matrix(device: &Device) {
    let random = &mut Random::new(14);
    for (shape, granularity) in MATRICES
        .into_iter()
        .flat_map(|shape| GRANULARITIES.map(|each| (shape, each)))
    {
        for at in [Placement::PACKED, Placement::MISALIGNED] {
            let out = Target::new(E4M3, granularity).at(at);
            let both = Case {
                transposed: Some(out),
                ..Case::new(&shape, random.pick(&HIGH_PRECISION), out)
            };
            both.check(device);
            Case { out: None, ..both }.check(device);
        }
    }
}

/// Up to 32 rows, one thread takes a whole column.
fn columns_of_a_few_rows(device: &Device) {
    let random = &mut Random::new(25);
    for rows in [1, 7, 8, 16, 17, 24, 32, 33] {
        for granularity in GRANULARITIES {
            let out = Target::new(random.pick(&[E4M3, E5M2]), granularity);
            let out = out.mode(random_mode(random)).at(random.pick(&PLACEMENTS));
            let straight = Case {
                planted: vec![-0.0, f32::NAN, f32::INFINITY],
                ..Case::new(&[rows, 264], random.pick(&HIGH_PRECISION), out)
            };
            straight.check(device);
            Case {
                out: None,
                transposed: Some(out),
                ..straight
            }
            .check(device);
        }
    }
}

/// The shapes cover both orders of the tiles. With this many, a thread block prefetches a later
/// tile.
fn large_transposes_of_tall_and_wide_matrices(device: &Device) {
    let random = &mut Random::new(26);
    for shape in [[8312, 136], [136, 8312]] {
        for granularity in ROW_GRANULARITIES {
            let out = Target::new(E4M3, granularity);
            Case {
                transposed: Some(out),
                amax: random.pick(&[None, Some(F32)]),
                ..Case::new(&shape, BF16, out)
            }
            .check(device);
        }
    }
}

fn every_pair_of_granularities(device: &Device) {
    let random = &mut Random::new(15);
    for (first, second) in GRANULARITIES
        .into_iter()
        .flat_map(|first| GRANULARITIES.map(|second| (first, second)))
    {
        for shape in [[136, 264], [130, 15], [15, 1368]] {
            let plain = Case::new(&shape, BF16, Target::new(E4M3, first));
            Case {
                transposed: Some(Target::new(E5M2, second)),
                amax: Some(F32),
                ..plain.clone()
            }
            .check(device);
            Case {
                producer: Producer::Requantize(random.pick(&FORMATS), second),
                ..plain
            }
            .check(device);
        }
    }
}

fn empty_tensors(device: &Device) {
    let random = &mut Random::new(16);
    for shape in EMPTY {
        for granularity in GRANULARITIES {
            let plain = Case::new(shape, F16, Target::new(E4M3, granularity));
            plain.check(device);
            if shape.len() == 2 {
                let transposed = Some(random_target(random, &GRANULARITIES));
                Case {
                    transposed,
                    amax: Some(F16),
                    ..plain
                }
                .check(device);
            }
        }
        for case in row_cases(shape, Placement::PACKED, random) {
            with_producer(case, random.pick(&PRODUCERS), random).check(device);
        }
    }
}

pub(super) fn random_case(
    seed: u64,
    random: &mut Random,
    shape: &[usize],
    granularities: &[Granularity],
) -> Case {
    let out = random_target(random, granularities);
    let case = Case::new(shape, random.pick(&HIGH_PRECISION), out);
    let at = if random.coin() {
        out.at
    } else {
        Placement::random(random)
    };
    Case {
        seed,
        at,
        amax: random.pick(&[None, None, Some(F32), Some(F16), Some(BF16)]),
        ..case
    }
}

fn random_quantizations(device: &Device) {
    for seed in 0..400 {
        let random = &mut Random::new(seed);
        let shape = [random_size(random, 300), random_size(random, 600)];
        let mut case = random_case(seed, random, &shape, &GRANULARITIES);
        case.planted = random
            .pick::<&[f32]>(&[
                &[],
                &[],
                &[-0.0, 1e-7, 6e4],
                &[f32::NAN],
                &[f32::NEG_INFINITY],
            ])
            .to_vec();
        match random.size(0..=4) {
            0 => (case.out, case.transposed) = (None, case.out),
            1 => case.transposed = Some(random_target(random, &GRANULARITIES)),
            2 => {
                (case.shape, case.amax) =
                    (vec![random.size(1..=5), random.size(1..=4), shape[1]], None)
            }
            _ => {}
        }
        if random.size(0..=3) == 0 {
            let own = case
                .out
                .map(|out| out.granularity)
                .filter(|_| case.shape.len() > 2);
            case.producer = Producer::Requantize(
                random.pick(&FORMATS),
                own.unwrap_or(random.pick(&GRANULARITIES)),
            );
        }
        case.check(device);
    }
}

fn random_producers(device: &Device) {
    for seed in 0..300 {
        let random = &mut Random::new(seed);
        let shape = [
            random.size(1..=3),
            random.size(1..=9),
            random_size(random, 5000),
        ];
        let case = random_case(seed, random, &shape, &ROW_GRANULARITIES);
        let operands_at = if random.coin() {
            case.at
        } else {
            Placement::random(random)
        };
        with_producer(
            Case {
                operands_at,
                ..case
            },
            random.pick(&PRODUCERS),
            random,
        )
        .check(device);
    }
}

fn the_cpu_and_the_gpu_give_the_same_bytes(gpu: &Device) -> Result<()> {
    let random = &mut Random::new(19);
    for (format, granularity) in FORMATS
        .into_iter()
        .flat_map(|format| GRANULARITIES.map(|each| (format, each)))
    {
        let (shape, dtype) = (
            [random_size(random, 400), random_size(random, 1500)],
            random.pick(&HIGH_PRECISION),
        );
        let mut values = random.normal(shape[0] * shape[1]);
        values[0] = random.pick(&[1.0, -f32::NAN, f32::NEG_INFINITY]);
        let on_cpu = quantize(
            &upload(&Device::cpu(), &values, dtype, shape),
            format,
            granularity,
        )?;
        let on_gpu = quantize(&upload(gpu, &values, dtype, shape), format, granularity)?;
        let what = format!(
            "{shape:?} of {dtype} from {} to {format} {granularity}",
            values[0]
        );
        assert!(
            on_gpu.codes().to_vec::<u8>()? == on_cpu.codes().to_vec::<u8>()?,
            "{what}: the codes differ"
        );
        assert_same(
            &what,
            &download(on_gpu.scales()),
            &download(on_cpu.scales()),
        );
    }
    Ok(())
}
