//! The GEMM whose groups lie along K, and the ops that lay out its operands.

use std::collections::HashSet;

use fp8_ops::DType::{self, BF16, F32, I32};
use fp8_ops::ErrorKind::{InvalidArgument, Unsupported};
use fp8_ops::Granularity::{self, Block128x128, Group1x128, PerRow, PerTensor};
use fp8_ops::{
    Autotuner, Backend, Device, Format, Groups, MatmulOptions, MatmulProblem, Result, ScaledBatch,
    ScaledTensor, Tensor, Workspace, grouped_mm, grouped_mm_into, pad_groups_into,
    padded_group_cols,
};
use fp8_tests::matmul::{FORMAT_PAIRS, MODES, assert_same, group_ranges, round_to};
use fp8_tests::{Random, assert_error, download, on_each_device, on_gpu, upload};

on_each_device!(
    each_group_has_its_own_product_and_scales,
    the_result_can_be_added_to_the_output,
    bad_offsets_are_clamped_or_refused,
    there_may_be_thousands_of_groups_or_no_values,
    each_fault_is_named,
);
on_gpu!(
    large_sweep_of_every_plan,
    the_reference_and_the_autotuner_serve_it
);

/// Groups of 0, 1, 127, 128, 0, 129, 700 and 0 values, and 15 values of none.
const UNEVEN: [i32; 8] = [0, 1, 128, 256, 256, 385, 1085, 1085];
const LEN: usize = 1100;

/// Small whole numbers with power-of-two scales, so that every sum is exact. The columns of no
/// group hold NaN, and so do their scales.
struct Side {
    codes: Tensor,
    scales: Tensor,
    granularity: Granularity,
    /// Each group's scaled values, row by row.
    groups: Vec<Vec<Vec<f32>>>,
}

impl Side {
    fn new(
        offsets: &Tensor,
        [rows, len]: [usize; 2],
        format: Format,
        granularity: Granularity,
    ) -> Result<Self> {
        let (device, count, random) = (
            offsets.device(),
            offsets.len(),
            &mut Random::new(rows as u64),
        );
        let (values, padded) = (
            random.integers(rows * len, -2..=2),
            padded_group_cols(len, count),
        );
        let mut codes = upload(
            device,
            &vec![f32::NAN; rows * padded],
            format.into(),
            [rows, padded],
        );
        let packed = upload(device, &values, format.into(), [rows, len]);
        pad_groups_into(&device.default_stream(), &packed, offsets, &mut codes)?;

        let shape = match granularity {
            PerTensor => vec![count, 1, 1],
            PerRow => vec![count, rows, 1],
            _ => vec![rows, padded / 128],
        };
        let drawn = Vec::from_iter(
            (0..shape.iter().product()).map(|_: usize| random.pick(&[0.5f32, 1.0, 2.0])),
        );
        let mut scales = if granularity == Group1x128 {
            vec![f32::NAN; drawn.len()]
        } else {
            drawn.clone()
        };
        let mut expected = vec![f32::NAN; rows * padded];
        let mut groups = vec![vec![Vec::new(); rows]; count];
        for (index, group) in group_ranges(&offsets.to_vec()?, padded - 128 * count)
            .into_iter()
            .enumerate()
        {
            for (row, scaled) in groups[index].iter_mut().enumerate() {
                for step in 0..group.len().next_multiple_of(128) {
                    let (k, col) = (group.start + step, 128 * (group.start / 128 + index) + step);
                    let value = if k < group.end.min(len) {
                        values[row * len + k]
                    } else {
                        0.0
                    };
                    let scale = match granularity {
                        PerTensor => index,
                        PerRow => index * rows + row,
                        _ => (row * padded + col) / 128,
                    };
                    (expected[row * padded + col], scales[scale]) = (value, drawn[scale]);
                    scaled.push(value * drawn[scale]);
                }
            }
        }
        assert_same(&download(&codes), &expected, padded, "the padded layout");
        Ok(Self {
            codes,
            scales: upload(device, &scales, F32, shape),
            granularity,
            groups,
        })
    }

    fn view(&self) -> ScaledBatch<'_> {
        ScaledBatch::from_parts(&self.codes, &self.scales, self.granularity).expect("the parts fit")
    }
}

struct Case {
    sides: [Side; 2],
    offsets: Tensor,
    bias: Tensor,
    /// With the bias.
    exact: Vec<f32>,
    sizes: [usize; 3],
}

impl Case {
    fn new(
        device: &Device,
        sizes: [usize; 3],
        offsets: &[i32],
        granularities: [Granularity; 2],
    ) -> Result<Self> {
        Self::with_formats(device, sizes, offsets, granularities, FORMAT_PAIRS[0])
    }

    fn with_formats(
        device: &Device,
        sizes @ [m, n, len]: [usize; 3],
        offsets: &[i32],
        granularities: [Granularity; 2],
        formats: [Format; 2],
    ) -> Result<Self> {
        let (count, offsets) = (
            offsets.len(),
            Tensor::from_slice(device, offsets, [offsets.len()])?,
        );
        let [a, b] = [0, 1].map(|side| {
            Side::new(
                &offsets,
                [sizes[side], len],
                formats[side],
                granularities[side],
            )
        });
        let (a, b, bias) = (a?, b?, Random::new(1).integers(count * n, -8..=8));
        let element = |index: usize| {
            let (group, row, col) = (index / (m * n), index / n % m, index % n);
            fp8_tests::oracle::dot(&a.groups[group][row], &b.groups[group][col]).0 as f32
                + bias[group * n + col]
        };
        let exact = (0..count * m * n).map(element).collect();
        Ok(Self {
            sides: [a, b],
            offsets,
            bias: upload(device, &bias, F32, [count, n]),
            exact,
            sizes,
        })
    }

    fn options(&self, dtype: DType) -> MatmulOptions<'_> {
        MatmulOptions::new(dtype).bias(&self.bias)
    }

    fn problem(&self, options: &MatmulOptions) -> MatmulProblem {
        let ([m, n, len], count) = (self.sizes, self.offsets.len());
        let dtypes = self.sides.each_ref().map(|side| side.codes.dtype());
        let average = (padded_group_cols(len, count) - 128 * count).div_ceil(count.max(1));
        MatmulProblem::new([m, n, average], dtypes, options)
            .b_granularity(self.sides[1].granularity)
            .grouped_along_k(count)
    }

    /// An output in which every element is `value`.
    fn output(&self, value: f32, dtype: DType) -> Tensor {
        let shape = [self.offsets.len(), self.sizes[0], self.sizes[1]];
        upload(
            self.offsets.device(),
            &vec![value; self.exact.len()],
            dtype,
            shape,
        )
    }

    fn run_into(&self, options: &MatmulOptions, out: &mut Tensor) -> Result<()> {
        let (device, [a, b]) = (self.offsets.device(), self.sides.each_ref().map(Side::view));
        let workspace = &mut Workspace::new(device, self.problem(options).workspace_size(device)?)?;
        grouped_mm_into(
            &device.default_stream(),
            a,
            b,
            Groups::along_k(&self.offsets),
            options,
            out,
            workspace,
        )
    }

    #[track_caller]
    fn check(&self, options: &MatmulOptions) -> Result<()> {
        let mut out = self.output(f32::NAN, options.out_dtype());
        self.run_into(options, &mut out)?;
        let context = format_args!(
            "{:?}, {}\n{options:?}",
            self.sizes, self.sides[1].granularity
        );
        assert_same(
            &download(&out),
            &round_to(options.out_dtype(), &self.exact),
            self.sizes[1],
            context,
        );
        Ok(())
    }
}

fn each_group_has_its_own_product_and_scales(device: &Device) -> Result<()> {
    let scalings = [
        [PerRow, PerRow],
        [PerTensor, PerRow],
        [PerRow, PerTensor],
        [Group1x128; 2],
    ];
    for (granularities, formats) in scalings
        .into_iter()
        .zip(FORMAT_PAIRS)
        .chain([([Group1x128; 2], FORMAT_PAIRS[0])])
    {
        for [m, n] in [[136, 40], [15, 131]] {
            let case = Case::with_formats(device, [m, n, LEN], &UNEVEN, granularities, formats)?;
            for (dtype, mode) in [BF16, F32].into_iter().zip(MODES) {
                case.check(&case.options(dtype).accumulation(mode))?;
            }
        }
    }
    Ok(())
}

fn the_result_can_be_added_to_the_output(device: &Device) -> Result<()> {
    for granularity in [PerRow, Group1x128] {
        let case = Case::new(device, [24, 72, LEN], &UNEVEN, [granularity; 2])?;
        let sums = Vec::from_iter(case.exact.iter().map(|value| value + 3.0));
        for dtype in [BF16, F32] {
            let mut out = case.output(3.0, dtype);
            case.run_into(&case.options(dtype).add_to_output(true), &mut out)?;
            assert_same(&download(&out), &round_to(dtype, &sums), 72, granularity);
        }
    }
    Ok(())
}

fn bad_offsets_are_clamped_or_refused(device: &Device) -> Result<()> {
    for (offsets, fault) in [
        ([-5, 200, 90, 310], "offsets[0]"),
        ([16, 48, i32::MAX, 7], "offsets[2]"),
    ] {
        for granularity in [PerRow, Group1x128] {
            let case = Case::new(device, [16, 24, 300], &offsets, [granularity; 2])?;
            case.check(&case.options(F32))?;
            let ([a, b], groups) = (
                case.sides.each_ref().map(Side::view),
                Groups::along_k(&case.offsets).checked(true),
            );
            assert_error(
                grouped_mm(a, b, groups, &case.options(F32)),
                InvalidArgument,
                &[fault, "T = 512"],
            );
        }
    }
    Ok(())
}

fn there_may_be_thousands_of_groups_or_no_values(device: &Device) -> Result<()> {
    let many = Vec::from_iter((0..2100).map(|group| group / 3 * 2));
    for (sizes, offsets) in [
        ([2, 8, 1400], &many[..]),
        ([8, 16, 0], &[0; 4]),
        ([8, 16, 40], &[]),
        ([0, 16, 40], &[9, 40]),
    ] {
        for granularity in [PerRow, Group1x128] {
            let case = Case::new(device, sizes, offsets, [granularity; 2])?;
            case.check(&case.options(BF16))?;
        }
    }
    Ok(())
}

fn large_sweep_of_every_plan(device: &Device) -> Result<()> {
    for granularity in [PerRow, Group1x128] {
        let case = Case::new(device, [136, 72, LEN], &UNEVEN, [granularity; 2])?;
        let (blank, mut out) = (case.output(f32::NAN, BF16), case.output(0.0, BF16));
        let (expected, mut tried) = (round_to(BF16, &case.exact), HashSet::new());
        let bits = upload(device, &expected, BF16, out.shape()).to_vec::<fp8_ops::bf16>()?;
        // On few SMs a block has many tiles, whose ranges of K differ.
        for (mode, sms) in MODES.into_iter().flat_map(|mode| [(mode, 4), (mode, 0)]) {
            let options = case.options(BF16).accumulation(mode).sm_limit(sms);
            for plan in case
                .problem(&options)
                .plans(device)?
                .into_iter()
                .filter(|&plan| tried.insert(plan))
            {
                blank.view().copy_into(&device.default_stream(), &mut out)?;
                case.run_into(&options.plan(plan), &mut out)?;
                if out.to_vec::<fp8_ops::bf16>()? != bits {
                    assert_same(&download(&out), &expected, 72, plan);
                }
            }
        }
        assert!(!tried.is_empty());
    }
    Ok(())
}

fn the_reference_and_the_autotuner_serve_it(device: &Device) -> Result<()> {
    for granularity in [PerRow, Group1x128] {
        let (case, tuner) = (
            Case::new(device, [136, 72, LEN], &UNEVEN, [granularity; 2])?,
            Autotuner::new(),
        );
        case.check(&case.options(F32).backend(Backend::Reference))?;
        case.check(&case.options(BF16).autotuner(&tuner))?;
    }
    Ok(())
}

fn each_fault_is_named(device: &Device) -> Result<()> {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape).expect("it fits");
    let scaled = |shape: &[usize], granularity| {
        ScaledTensor::zeros(device, Format::E4M3, shape, granularity, F32).expect("it fits")
    };
    let (offsets, options, a) = (
        zeros(I32, &[3]),
        MatmulOptions::new(BF16),
        scaled(&[8, 512], PerRow),
    );
    let call = |a: &ScaledTensor, b: ScaledBatch, offsets| {
        grouped_mm(a, b, Groups::along_k(offsets), &options)
    };
    let refused = |b: ScaledBatch, words: &[&str]| {
        assert_error(call(&a, b, &offsets), InvalidArgument, words)
    };
    assert_eq!(
        call(&a, (&scaled(&[16, 512], PerTensor)).into(), &offsets)?.shape(),
        [3, 8, 16]
    );
    refused(
        (&scaled(&[16, 256], PerRow)).into(),
        &["grouped_mm", "`b`", "256 columns", "pad_groups_into"],
    );
    refused((&scaled(&[16, 1024], PerRow)).into(), &["8×512", "16×1024"]);
    refused(
        (&scaled(&[3, 16, 512], PerRow)).into(),
        &["`b`", "one matrix", "3×16×512"],
    );
    let codes = zeros(DType::E4M3, &[16, 512]);
    refused(
        ScaledBatch::from_parts(&codes, &zeros(F32, &[2, 16, 1]), PerRow)?,
        &["`b`", "2 groups", "3 offsets"],
    );
    refused(
        ScaledBatch::from_parts(&codes, &zeros(F32, &[3, 16, 4]), Group1x128)?,
        &["`b`", "1×128", "one matrix"],
    );
    let (in_blocks, long) = (scaled(&[16, 512], Block128x128), zeros(DType::I64, &[3]));
    assert_error(
        call(
            &scaled(&[8, 512], Group1x128),
            (&in_blocks).into(),
            &offsets,
        ),
        Unsupported,
        &["`b`", "128×128"],
    );
    assert_error(
        call(&a, (&a).into(), &long),
        InvalidArgument,
        &["`offsets`", "i32", "i64"],
    );

    let pad = |codes: Tensor, mut out: Tensor| {
        pad_groups_into(&device.default_stream(), &codes, &offsets, &mut out)
    };
    let fp8 = |shape: &[usize]| zeros(DType::E4M3, shape);
    assert_error(
        pad(zeros(BF16, &[4, 9]), fp8(&[4, 512])),
        InvalidArgument,
        &["pad_groups", "`codes`", "bf16"],
    );
    assert_error(
        pad(fp8(&[4, 9]), fp8(&[5, 512])),
        InvalidArgument,
        &["`out`", "4 rows", "5×512"],
    );
    assert_error(
        pad(fp8(&[4, 9]), fp8(&[4, 392])),
        InvalidArgument,
        &["`out`", "512", "392"],
    );
    Ok(())
}
