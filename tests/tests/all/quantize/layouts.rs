//! Every op at the sizes, strides and alignments where kernels change their ways, and at random ones.

use fp8_ops::DType::{BF16, F16, F32};
use fp8_ops::Format::{E4M3, E5M2};
use fp8_ops::Granularity::{FirstAxis, PerRow, PerTensor};
use fp8_ops::{
    Device, Granularity, Overflow, Result, ScaledTensorRef, Tensor, Workspace, amax_into,
    amax_workspace_size, cast_into, count_codes, dequantize_into, f16, quantize,
};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device, on_gpu, upload};

use super::case::{Case, Mode, Producer, Residual, Target};
use super::guarded::{Guarded, Placement};
use super::model::{self, Blocks, Rule};
use super::{FORMATS, GRANULARITIES, ROW_GRANULARITIES, assert_same};

const PLACEMENTS: [Placement; 3] = [Placement::PACKED, Placement::STRIDED, Placement::MISALIGNED];

/// Each side of a vector, a group, a warp's share and a block's share of a row.
const WIDTHS: [usize; 20] = [
    1, 8, 15, 120, 128, 136, 256, 264, 1024, 1368, 2048, 4096, 4099, 4104, 7168, 16384, 32768,
    32776, 40001, 131072,
];

/// Each side of a tile, and many tiles along either axis.
const MATRICES: [[usize; 2]; 12] = [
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

const EMPTY: [&[usize]; 6] = [&[0, 16], &[16, 0], &[0, 0], &[0], &[3, 0, 5], &[0, 3, 5]];

const PRODUCERS: [Producer; 6] = [
    Producer::LayerNorm,
    Producer::RmsNorm(Residual::None),
    Producer::RmsNorm(Residual::Added),
    Producer::RmsNorm(Residual::Kept),
    Producer::RmsNorm(Residual::InPlace),
    Producer::SiluMul,
];

on_each_device!(
    rows_of_every_width,
    producers_at_every_width,
    many_short_rows,
    every_granularity_of_every_matrix,
    transposes_of_every_matrix,
    every_pair_of_granularities,
    empty_tensors,
    random_quantizations,
    random_producers,
    unfused_ops_on_every_layout,
    large_tensors_pass_32_bit_indices,
);
on_gpu!(the_cpu_and_the_gpu_give_the_same_bytes);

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
fn random_size(random: &mut Random, limit: usize) -> usize {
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
    let is_norm = producer != Producer::SiluMul;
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
fn row_cases(shape: &[usize], at: Placement, random: &mut Random) -> Vec<Case> {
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

fn random_case(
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

fn unfused_ops_on_every_layout(device: &Device) {
    let random = &mut Random::new(17);
    let others: [&[usize]; 5] = [&[3, 5, 7], &[2, 3, 16], &[77], &[3, 131072], &[70001, 8]];
    for shape in MATRICES
        .iter()
        .map(|shape| &shape[..])
        .chain(EMPTY)
        .chain(others)
    {
        for granularity in GRANULARITIES {
            for at in [
                [Placement::PACKED; 2],
                [random.pick(&PLACEMENTS), random.pick(&PLACEMENTS)],
            ] {
                let what = format!("{shape:?} {granularity} at {at:?}");
                let checked = check_unfused_ops(device, &what, shape, granularity, at, random);
                checked.unwrap_or_else(|error| panic!("{what}: {error}"));
            }
        }
    }
}

/// Takes amax, casts, counts, casts back and dequantizes. `at` places the wide tensors and the codes.
fn check_unfused_ops(
    device: &Device,
    what: &str,
    shape: &[usize],
    granularity: Granularity,
    at: [Placement; 2],
    random: &mut Random,
) -> Result<()> {
    let (dtype, format) = (random.pick(&HIGH_PRECISION), random.pick(&FORMATS));
    let (stream, blocks) = (device.default_stream(), Blocks::new(granularity, shape));
    let check = |op: &str, got: &Guarded, exact: &[f32]| {
        let what = format!(
            "{op} of {what}, {dtype} and {format}, into {}",
            got.view().dtype()
        );
        assert_same(
            &what,
            &got.read(&what),
            &model::round_to(got.view().dtype(), exact),
        );
    };
    let spread = random
        .normal(shape.iter().product())
        .into_iter()
        .map(|value| value.powi(7) * 4.0);
    let values = model::round_to(dtype, &Vec::from_iter(spread));
    let x = Guarded::input(device, &values, dtype, shape, at[0]);

    let mut amax = Guarded::output(
        device,
        random.pick(&HIGH_PRECISION),
        &[blocks.count()],
        at[1],
    );
    let mut workspace = Workspace::new(device, amax_workspace_size(x.view(), granularity)?)?;
    amax_into(
        &stream,
        x.view(),
        granularity,
        amax.view_mut(),
        &mut workspace,
    )?;
    check("amax", &amax, &blocks.amax(&values));

    let mut codes = Guarded::output(device, format.into(), shape, at[1]);
    cast_into(&stream, x.view(), Overflow::Saturate, codes.view_mut())?;
    check("cast", &codes, &values);

    let values = model::round_to(format.into(), &values);
    let count = |end: f32| values.iter().filter(|value| value.abs() == end).count() as u64;
    let counts = count_codes(codes.view())?.to_vec::<u64>()?;
    assert_eq!(
        counts,
        [0.0, model::largest(format)].map(count),
        "counts of {what}, {format}"
    );

    let mut out = Guarded::output(device, dtype, shape, at[0]);
    cast_into(&stream, codes.view(), Overflow::Saturate, out.view_mut())?;
    check("cast back", &out, &values);

    let factors = random.uniform(blocks.count(), 0.01, 4.0);
    let scales = Guarded::input(device, &factors, F32, &[factors.len()], at[1]);
    dequantize_into(
        &stream,
        ScaledTensorRef::from_parts(codes.view(), scales.view(), granularity, dtype)?,
        out.view_mut(),
    )?;
    check(
        "dequantize",
        &out,
        &blocks.apply(&values, &factors, |code, scale| code * scale),
    );
    Ok(())
}

/// All rows but the last are zeros, which cost the host no memory.
fn large_tensors_pass_32_bit_indices(device: &Device) -> Result<()> {
    const ROWS: usize = 524289;
    const COLS: usize = 4096;
    let last_row = model::round_to(F16, &Random::new(18).normal(COLS));
    let mut x = Tensor::zeros(device, F16, [ROWS, COLS])?;
    let halves = Vec::from_iter(last_row.iter().copied().map(f16::from_f32));
    x.view_mut()
        .slice_rows(ROWS - 1..)?
        .copy_from_slice(&halves)?;

    let granularities = if device.is_cpu() {
        &[PerRow][..]
    } else {
        &GRANULARITIES
    };
    for &granularity in granularities {
        let blocks = Blocks::new(granularity, &[1, COLS]);
        let multipliers = Rule::default().multipliers(&blocks.amax(&last_row), E4M3);
        let expected = model::round_to(
            E4M3.into(),
            &blocks.apply(&last_row, &multipliers, |value, by| value * by),
        );

        let xq = quantize(&x, E4M3, granularity)?;
        let scales = download(xq.scales().slice_rows(xq.scales().rows() - 1..)?);
        assert_same(
            &format!("last row {granularity}"),
            &download(xq.codes().slice_rows(ROWS - 1..)?),
            &expected,
        );
        assert_same(
            &format!("last scales {granularity}"),
            &scales,
            &Vec::from_iter(multipliers.iter().map(|by| 1.0 / by)),
        );
        if granularity == FirstAxis {
            let zeros = ((ROWS - 1) * COLS) as u64;
            assert_eq!(
                count_codes(xq.codes())?.to_vec::<u64>()?,
                [zeros, COLS as u64]
            );
            let transposing = fp8_ops::QuantizeOptions::new().transpose(true);
            let transposed = fp8_ops::quantize_with(&x, E4M3, PerRow, transposing)?;
            assert_same(
                "last column",
                &download(transposed.codes().slice_cols(ROWS - 1..)?),
                &expected,
            );
            let back = fp8_ops::dequantize(&xq)?;
            assert_same(
                "dequantized",
                &download(back.view().slice_rows(ROWS - 1..)?),
                &last_row,
            );
        }
    }
    Ok(())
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
