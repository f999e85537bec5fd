//! The gated GEMMs, dense and grouped.

use fp8_ops::Activation::{self, Gelu, GeluTanh, Silu};
use fp8_ops::DType::{self, BF16, E4M3, F16, F32};
use fp8_ops::ErrorKind::{InvalidArgument, Unsupported};
use fp8_ops::Granularity::{self, Group1x128, PerRow};
use fp8_ops::{
    Accumulation, Autotuner, Backend, Device, Format, GatedOutput, Groups, MatmulOptions,
    MatmulProblem, Result, ScaleRule, ScaledTensor, ScaledTensorMut, ScaledTensorRef, Tensor,
    Workspace, gated_mm, gated_mm_into, grouped_gated_mm, grouped_gated_mm_into,
};
use fp8_tests::matmul::{
    BLOCK_PAIRS, BatchCase, Data, Frame, GRANULARITY_PAIRS, MODES, Mismatch, Routing, Spec,
    assert_same,
};
use fp8_tests::{assert_error, download, on_each_device, on_gpu, oracle, upload};

on_each_device!(
    each_activation_gives_each_output,
    groups_leave_other_rows_alone,
    widths_need_not_be_round_and_work_may_be_empty,
    normal_data_is_as_accurate_as_the_plain_gemm,
    a_nan_token_spoils_no_other_and_the_rule_applies,
    each_fault_is_named,
);
on_gpu!(
    large_sweep_of_every_plan,
    the_autotuner_has_plans_to_choose_from
);

const SCALINGS: [[Granularity; 2]; 2] = [GRANULARITY_PAIRS[0], BLOCK_PAIRS[0]];

/// A dense problem, as a batch of one whose operands are shared.
fn dense() -> Routing {
    Routing::Batched(1)
}

/// Groups of 0, 1, 130, 0 and 150 rows.
fn uneven() -> Routing {
    Routing::contiguous(&[0, 1, 130, 0, 150])
}

/// A gated problem and the oracle's result, which is NaN in the rows of no group.
struct Gated {
    case: BatchCase,
    activation: Activation,
    exact: Vec<f64>,
    /// The error that the approximations allow in each element.
    slack: Vec<f64>,
    width: usize,
}

/// The values or the codes, and any scales.
type Got = [Vec<f32>; 2];

impl Gated {
    fn new(
        device: &Device,
        [m, h, k]: [usize; 3],
        granularities: [Granularity; 2],
        routing: Routing,
        activation: Activation,
    ) -> Self {
        Self::of(
            device,
            Spec {
                granularities,
                ..Spec::new([m, 2 * h, k], Data::Integers)
            },
            routing,
            activation,
        )
    }

    fn of(device: &Device, spec: Spec, routing: Routing, activation: Activation) -> Self {
        let mut spec = spec.routed(routing);
        if spec.routing == dense() {
            spec.shared = [true; 3];
        }
        let (width, case) = (spec.spec.sizes[1] / 2, spec.on(device));
        let y = case.answers().exact();
        let pairs = y
            .chunks(2 * width.max(1))
            .flat_map(|row| row.iter().zip(&row[width..]));
        let element = |(&gate, &up): (&f64, &f64)| {
            (
                oracle::activate(activation, gate) * up,
                1e-5 * (gate * up).abs(),
            )
        };
        let (exact, slack) = pairs.map(element).unzip();
        Self {
            case,
            activation,
            exact,
            slack,
            width,
        }
    }

    fn problem(&self, options: &MatmulOptions) -> MatmulProblem {
        let spec = &self.case.spec.spec;
        let sizes = [spec.sizes[0], self.width, spec.sizes[2]];
        match self.case.groups() {
            Some(_) => self.case.problem(sizes, options).gated(),
            None => spec.problem(sizes, options).gated(),
        }
    }

    fn operands(&self) -> Result<[ScaledTensorRef<'_>; 2]> {
        let [a, b] = [&self.case.a, &self.case.b].map(|side| {
            ScaledTensorRef::from_parts(&side.codes, &side.scales, side.granularity, F32)
        });
        Ok([a?, b?])
    }

    /// Runs it within a frame of NaN, which must not change.
    fn run(&self, options: &MatmulOptions, rule: ScaleRule) -> Result<Got> {
        let (device, dtype, rows) = (
            self.case.values.device(),
            options.out_dtype(),
            self.case.out_sizes()[0],
        );
        let frame = Frame::new([rows, self.width], 16, 16);
        let (mut whole, blocks) = (frame.blank(device, dtype), self.width.div_ceil(128));
        let mut scales = upload(device, &vec![f32::NAN; rows * blocks], F32, [rows, blocks]);
        let values = match &self.case.spec.routing {
            Routing::Masked(counts) => frame.view_mut(&mut whole).reshape([
                counts.len(),
                rows / counts.len(),
                self.width,
            ])?,
            _ => frame.view_mut(&mut whole),
        };
        let out: GatedOutput = match dtype.format() {
            Some(_) => (
                ScaledTensorMut::from_parts(values, &mut scales, Group1x128, F32)?,
                rule,
            )
                .into(),
            None => values.into(),
        };
        let stream = device.default_stream();
        let workspace = &mut Workspace::new(device, self.problem(options).workspace_size(device)?)?;
        if let Some(groups) = self.case.groups() {
            let (a, b) = (self.case.a.view(), self.case.b.view());
            grouped_gated_mm_into(
                &stream,
                a,
                b,
                groups,
                self.activation,
                options,
                out,
                workspace,
            )?;
        } else {
            let [a, b] = self.operands()?;
            gated_mm_into(&stream, a, b, self.activation, options, out, workspace)?;
        }
        let got = download(frame.view(&whole));
        assert_same(
            &download(&whole),
            &frame.around(&got),
            frame.width,
            "the frame changed",
        );
        Ok([got, download(&scales)])
    }

    #[track_caller]
    fn assert_right(&self, [got, scales]: &Got, options: &MatmulOptions) {
        let (exact, slack, width) = (&self.exact, &self.slack, self.width);
        let mismatch = if options.out_dtype() == E4M3 {
            let blocks = |values: &[f64]| {
                let amax =
                    |block: &[f64]| block.iter().map(|value| value.abs()).max_by(f64::total_cmp);
                Vec::from_iter(
                    values
                        .chunks(width.max(1))
                        .flat_map(|row| row.chunks(128).flat_map(amax)),
                )
            };
            let expected = Vec::from_iter(
                blocks(exact)
                    .into_iter()
                    .map(|amax| amax.clamp(1e-12, f64::MAX) / 448.0),
            );
            let (across, block_slack) = (width.div_ceil(128), blocks(slack));
            let scale = |index: usize| scales[index / width * across + index % width / 128];
            let values = Vec::from_iter((0..got.len()).map(|index| got[index] * scale(index)));
            // E4M3 has 3 bits of mantissa, and its subnormals are 2⁻⁹ apart.
            let rounding =
                |index: usize| (exact[index].abs() / 16.0).max(f64::from(scale(index)) / 1024.0);
            Mismatch::find(scales, &expected, across, |block| {
                block_slack[block] / 448.0 + 1e-6 * expected[block]
            })
            .or_else(|| {
                Mismatch::find(&values, exact, width, |index| {
                    rounding(index) + 2.0 * slack[index]
                })
            })
        } else {
            Mismatch::find(got, exact, width, |index| {
                fp8_tests::matmul::rounding_error(options.out_dtype(), exact[index]) + slack[index]
            })
        };
        if let Some(mismatch) = mismatch {
            let plan = self.problem(options).plan(self.case.values.device());
            panic!(
                "{mismatch}\nplan: {plan:?}\n{:?} of {:?}\n{options:?}",
                self.activation, self.case.spec
            );
        }
    }

    #[track_caller]
    fn check(&self, dtype: DType) -> Result<()> {
        let options = self.case.options(dtype);
        self.assert_right(&self.run(&options, ScaleRule::new())?, &options);
        Ok(())
    }
}

fn each_activation_gives_each_output(device: &Device) -> Result<()> {
    for activation in [Silu, Gelu, GeluTanh] {
        for granularities in GRANULARITY_PAIRS.into_iter().chain([BLOCK_PAIRS[0]]) {
            // So short a K keeps the gate where the activations differ.
            let gated = Gated::new(device, [70, 256, 16], granularities, dense(), activation);
            [BF16, F16, F32, E4M3]
                .into_iter()
                .try_for_each(|dtype| gated.check(dtype))?;
        }
    }
    Ok(())
}

fn groups_leave_other_rows_alone(device: &Device) -> Result<()> {
    let routings = [
        (300, uneven()),
        (300, Routing::Contiguous(vec![-3, 140, 20, 999])),
        (70, Routing::Masked(vec![0, 70, 9])),
    ];
    for (m, routing) in routings {
        for granularities in SCALINGS {
            let gated = Gated::new(device, [m, 256, 144], granularities, routing.clone(), Silu);
            gated.check(BF16)?;
            gated.check(E4M3)?;
        }
    }
    Ok(())
}

fn widths_need_not_be_round_and_work_may_be_empty(device: &Device) -> Result<()> {
    for sizes in [
        [3, 1, 32],
        [33, 15, 48],
        [130, 200, 32],
        [5, 1368, 16],
        [0, 128, 16],
        [4, 0, 16],
        [4, 136, 0],
    ] {
        for routing in [dense(), Routing::Contiguous(vec![1, 1, 200])] {
            let gated = Gated::new(device, sizes, SCALINGS[0], routing, Silu);
            gated.check(BF16)?;
            gated.check(E4M3)?;
        }
    }
    Ok(())
}

/// Precise accumulation keeps each projection within 5e-4 on such data.
fn normal_data_is_as_accurate_as_the_plain_gemm(device: &Device) -> Result<()> {
    for granularities in SCALINGS {
        let spec = Spec {
            granularities,
            ..Spec::new([64, 256, 2048], Data::Normal)
        };
        let gated = Gated::of(device, spec, dense(), Silu);
        let ([a, b], options) = (gated.operands()?, gated.case.options(F32));
        let got = download(&gated_mm(a, b, Silu, &options)?);
        let error = oracle::relative_error(&gated.exact, &got);
        assert!(error < 1e-3, "{error:e} for {granularities:?}");
        assert_eq!(got, download(&gated_mm(a, b, Silu, &options)?));
    }
    Ok(())
}

fn a_nan_token_spoils_no_other_and_the_rule_applies(device: &Device) -> Result<()> {
    const TOKEN: usize = 17;
    let mut gated = Gated::new(device, [300, 128, 128], SCALINGS[1], uneven(), Silu);
    let mut scales = download(&gated.case.a.scales);
    scales[TOKEN] = f32::NAN;
    gated.case.a.scales.copy_from_slice(&scales)?;
    gated.exact[TOKEN * 128..][..128].fill(f64::NAN);
    gated.check(BF16)?;
    gated.check(E4M3)?;

    let options = gated.case.options(E4M3);
    let [_, plain] = gated.run(&options, ScaleRule::new())?;
    let [_, doubled] = gated.run(&options, ScaleRule::new().margin(1))?;
    assert_same(
        &doubled,
        &Vec::from_iter(plain.iter().map(|scale| 2.0 * scale)),
        1,
        "a margin",
    );
    Ok(())
}

/// The sums are exact, so a plan that gives the bits of the last one needs no further check.
fn large_sweep_of_every_plan(device: &Device) -> Result<()> {
    // TMA loads the block scales of the last K, and a warp copies those of the one before.
    for (granularities, h, k) in [
        (SCALINGS[0], 200, 1168),
        (SCALINGS[1], 384, 1168),
        (SCALINGS[1], 128, 1024),
    ] {
        for routing in [dense(), uneven()] {
            let gated = Gated::new(device, [300, h, k], granularities, routing, Silu);
            for (dtype, sms) in [(BF16, 0), (E4M3, 0), (BF16, 2), (E4M3, 2)] {
                let (mut names, mut last) = (Vec::new(), Vec::new());
                for mode in MODES {
                    let options = gated.case.options(dtype).sm_limit(sms).accumulation(mode);
                    for plan in gated.problem(&options).plans(device)? {
                        if names.contains(&plan) {
                            continue;
                        }
                        names.push(plan);
                        let got = gated.run(&options.plan(plan), ScaleRule::new())?;
                        let bits =
                            Vec::from_iter(got.iter().flatten().map(|value| value.to_bits()));
                        if bits != last {
                            gated.assert_right(&got, &options.plan(plan));
                            last = bits;
                        }
                    }
                }
                assert!(!names.is_empty(), "no plan serves {:?}", gated.case.spec);
            }
        }
    }
    Ok(())
}

fn the_autotuner_has_plans_to_choose_from(device: &Device) -> Result<()> {
    let (gated, tuner) = (
        Gated::new(device, [300, 256, 256], SCALINGS[1], uneven(), Gelu),
        Autotuner::new().racing_vendors(),
    );
    for dtype in [BF16, E4M3] {
        let options = gated
            .case
            .options(dtype)
            .autotuner(&tuner)
            .accumulation(Accumulation::Fast);
        gated.assert_right(&gated.run(&options, ScaleRule::new())?, &options);
        let problem = gated.problem(&options);
        assert!(
            problem
                .plans(device)?
                .contains(&tuner.plan(device, &problem)?.expect("it is tuned"))
        );
    }
    Ok(())
}

fn each_fault_is_named(device: &Device) -> Result<()> {
    let scaled = |format, shape: &[usize], granularity| {
        ScaledTensor::zeros(device, format, shape, granularity, F32).expect("it fits")
    };
    let e4m3 = |shape: &[usize], granularity| scaled(Format::E4M3, shape, granularity);
    let (a, b, bf16) = (
        e4m3(&[4, 128], PerRow),
        e4m3(&[64, 128], PerRow),
        MatmulOptions::new(BF16),
    );
    let call =
        |a: &ScaledTensor, b: &ScaledTensor, options: MatmulOptions| gated_mm(a, b, Silu, &options);
    assert_eq!(
        call(&e4m3(&[2, 3, 128], PerRow), &b, bf16)?.shape(),
        [2, 3, 32]
    );
    assert_error(
        call(&a, &e4m3(&[63, 128], PerRow), bf16),
        InvalidArgument,
        &["gated_mm", "`b`", "63×128"],
    );
    assert_error(
        call(&scaled(Format::E5M2, &[4, 128], PerRow), &b, bf16),
        Unsupported,
        &["`a`", "E4M3", "E5M2"],
    );
    let in_blocks = e4m3(&[4, 128], Group1x128);
    assert_error(
        call(&in_blocks, &e4m3(&[256, 128], Group1x128), bf16),
        Unsupported,
        &["1×128", "Source::gated"],
    );
    assert_error(
        call(&in_blocks, &e4m3(&[384, 128], BLOCK_PAIRS[0][1]), bf16),
        InvalidArgument,
        &["multiple of 128", "192"],
    );
    assert_error(
        call(&a, &b, bf16.backend(Backend::CublasLt)),
        Unsupported,
        &["`cutlass`"],
    );
    assert_error(
        call(&a, &b, bf16.add_to_output(true)),
        InvalidArgument,
        &["`add_to_output`"],
    );
    assert_error(
        call(&a, &b, MatmulOptions::new(E4M3)),
        InvalidArgument,
        &["`out`", "scales", "gated_mm_into"],
    );
    let (short, one) = (
        Tensor::zeros(device, F32, [32])?,
        Tensor::zeros(device, F32, [1])?,
    );
    assert_error(
        call(&a, &b, bf16.bias(&short)),
        InvalidArgument,
        &["`bias`", "64"],
    );

    let into = |mut out: ScaledTensor, options: MatmulOptions| {
        gated_mm_into(
            &device.default_stream(),
            &a,
            &b,
            Silu,
            &options,
            &mut out,
            &mut Workspace::default(),
        )
    };
    let fp8 = MatmulOptions::new(E4M3);
    assert_error(
        into(e4m3(&[4, 32], PerRow), fp8),
        InvalidArgument,
        &["`out`", "1×128", "per row"],
    );
    assert_error(
        into(e4m3(&[4, 64], Group1x128), fp8),
        InvalidArgument,
        &["`out`", "4×32", "4×64"],
    );
    assert_error(
        into(e4m3(&[4, 32], Group1x128), bf16),
        InvalidArgument,
        &["`out`", "bf16", "E4M3"],
    );
    assert_error(
        into(e4m3(&[4, 32], Group1x128), fp8.result_multiplier(&one)),
        InvalidArgument,
        &["`result_multiplier`"],
    );

    let offsets = Tensor::zeros(device, DType::I32, [1])?;
    assert_error(
        grouped_gated_mm(&a, &b, Groups::along_k(&offsets), Silu, &bf16),
        Unsupported,
        &["grouped_gated_mm", "along K"],
    );
    Ok(())
}
