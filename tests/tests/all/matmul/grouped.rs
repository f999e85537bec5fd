//! The grouped GEMM.

use fp8_ops::{
    Backend, DType, Device, ErrorKind, Groups, MatmulOptions, Result, ScaledTensorRef, Stream,
    Tensor, Workspace, grouped_mm, grouped_mm_into, grouped_mm_shape, scaled_mm,
};
use fp8_tests::matmul::{
    BatchCase, Data, FORMAT_PAIRS, Frame, GRANULARITY_PAIRS, MODES, Routing, SCALINGS, Spec,
    assert_same,
};
use fp8_tests::{HIGH_PRECISION, Random, assert_error, download, on_each_device, on_gpu, upload};

on_each_device!(
    groups_may_have_any_size,
    random_routings_match_the_oracle,
    there_may_be_many_experts,
    empty_work_is_no_error,
    offsets_and_counts_are_clamped,
    checked_groups_report_what_would_be_clamped,
    a_new_output_is_zero_outside_the_groups,
    a_group_adds_to_its_own_rows_once,
    rows_of_no_group_may_hold_nan,
    a_rows_bits_do_not_depend_on_its_group,
    groups_must_fit_their_operands,
);
on_gpu!(
    a_replay_follows_the_routing,
    large_gemms_side_by_side_each_claim_all_their_tiles,
    each_cluster_claims_many_tiles,
    checked_groups_cannot_be_captured
);

fn case(device: &Device, sizes: [usize; 3], routing: Routing) -> BatchCase {
    Spec::new(sizes, Data::Integers).routed(routing).on(device)
}

/// The case with each kind of scales.
fn cases(device: &Device, sizes: [usize; 3], routing: &Routing) -> [BatchCase; 3] {
    SCALINGS.map(|granularities| {
        let spec = Spec {
            granularities,
            ..Spec::new(sizes, Data::Integers)
        };
        spec.routed(routing.clone()).on(device)
    })
}

fn both_layouts(counts: &[i32]) -> [Routing; 2] {
    [
        Routing::contiguous(counts),
        Routing::Masked(counts.to_vec()),
    ]
}

fn run_with(case: &BatchCase, groups: Groups, stream: &Stream, out: &mut Tensor) -> Result<()> {
    let (a, b, options) = (case.a.view(), case.b.view(), case.options(out.dtype()));
    let out = case.as_output(out.view_mut())?;
    grouped_mm_into(
        stream,
        a,
        b,
        groups,
        &options,
        out,
        &mut Workspace::default(),
    )
}

fn blank(case: &BatchCase) -> Tensor {
    let [rows, n] = case.out_sizes();
    upload(
        case.values.device(),
        &vec![f32::NAN; rows * n],
        DType::F32,
        [rows, n],
    )
}

fn groups_may_have_any_size(device: &Device) -> Result<()> {
    let counts = [[0, 0, 0, 0], [0, 0, 140, 0], [1, 129, 0, 10], [64, 7, 1, 3]];
    for layout in 0..2 {
        let routings = counts.map(|counts| both_layouts(&counts)[layout].clone());
        for mut case in cases(device, [140, 136, 144], &routings[0]) {
            for routing in routings.clone() {
                case.reroute(routing)?;
                case.check(&case.options(DType::BF16));
            }
            case.check(&case.options(DType::F32));
            case.check(&case.options(DType::F32).backend(Backend::Reference));
        }
    }
    Ok(())
}

fn random_routings_match_the_oracle(device: &Device) {
    for seed in 0..40 {
        let random = &mut Random::new(seed);
        let (experts, most) = (random.size(1..=6), random.pick(&[3, 20, 150]));
        let counts = Vec::from_iter((0..experts).map(|_| random.size(0..=most) as i32));
        let (routing, m) = match random.coin() {
            true => (
                Routing::contiguous(&counts),
                counts.iter().sum::<i32>() as usize + 2,
            ),
            false => (Routing::Masked(counts), most),
        };
        let n = random.size(1..=200).next_multiple_of(random.pick(&[1, 8]));
        let spec = Spec {
            formats: random.pick(&FORMAT_PAIRS),
            granularities: random.pick(&[&GRANULARITY_PAIRS[..], &SCALINGS].concat()),
            bias: random.coin().then(|| random.pick(&HIGH_PRECISION)),
            seed,
            ..Spec::new([m, n, random.size(1..=300)], Data::Normal)
        };
        let case = spec.routed(routing).on(device);
        let options = case.options(random.pick(&HIGH_PRECISION)).pad_k(true);
        case.check(
            &options
                .accumulation(random.pick(&MODES))
                .sm_limit(random.pick(&[0, 3])),
        );
    }
}

fn there_may_be_many_experts(device: &Device) {
    for experts in [33, 257, 1500] {
        let random = &mut Random::new(0);
        let counts = Vec::from_iter((0..experts).map(|_| random.pick(&[0, 0, 1, 3])));
        let total = counts.iter().sum::<i32>() as usize;
        for (routing, m) in both_layouts(&counts).into_iter().zip([total, 3]) {
            let case = case(device, [m, 8, 16], routing);
            case.check(&case.options(DType::BF16));
        }
    }
}

fn empty_work_is_no_error(device: &Device) {
    let problems = [
        (&[][..], [4, 8, 16]),
        (&[0, 0], [0, 8, 16]),
        (&[1, 2], [4, 0, 16]),
        (&[1, 2], [4, 8, 0]),
    ];
    for (counts, sizes) in problems {
        for routing in both_layouts(counts) {
            for case in cases(device, sizes, &routing) {
                case.check(&case.options(DType::F32));
            }
        }
    }
}

/// Offsets and counts for M = 40, and the first of each that is out of range.
fn out_of_range() -> [(Routing, &'static [&'static str]); 7] {
    let (contiguous, masked) = (Routing::Contiguous, Routing::Masked);
    [
        (
            contiguous(vec![20, 10, 30, 35]),
            &["`offsets[1]`", "from 20", "is 10"],
        ),
        (
            contiguous(vec![-5, 9, 3, 9]),
            &["`offsets[0]`", "from 0", "is -5"],
        ),
        (
            contiguous(vec![10, 41, 30, 40]),
            &["`offsets[1]`", "M = 40", "is 41"],
        ),
        (
            contiguous(vec![7, i32::MIN, i32::MAX, -1]),
            &["`offsets[1]`", "-2147483648"],
        ),
        (
            contiguous(vec![i32::MAX; 4]),
            &["`offsets[0]`", "2147483647"],
        ),
        (
            masked(vec![40, 41, 0, 3]),
            &["`counts[1]`", "M = 40", "is 41"],
        ),
        (
            masked(vec![3, -1, i32::MAX, i32::MIN]),
            &["`counts[1]`", "is -1"],
        ),
    ]
}

fn offsets_and_counts_are_clamped(device: &Device) {
    for (routing, _) in out_of_range() {
        for case in cases(device, [40, 24, 144], &routing) {
            case.check(&case.options(DType::BF16));
            case.check(&case.options(DType::F32));
            case.check(&case.options(DType::F32).backend(Backend::Reference));
        }
    }
}

fn checked_groups_report_what_would_be_clamped(device: &Device) -> Result<()> {
    let stream = Stream::new(device)?;
    let run = |routing| {
        let case = case(device, [40, 24, 16], routing);
        let mut out = blank(&case);
        let groups = case.groups().expect("it is grouped").checked(true);
        let outcome = run_with(&case, groups, &stream, &mut out);
        (outcome, download(&out), case)
    };
    for (routing, words) in out_of_range() {
        let (outcome, got, _) = run(routing);
        assert_error(outcome, ErrorKind::InvalidArgument, words);
        assert!(got.iter().all(|value| value.is_nan()));
    }
    for routing in both_layouts(&[0, 40, 0, 0]) {
        let (outcome, got, case) = run(routing);
        outcome?;
        case.assert_right(&got, &case.options(DType::F32));
    }
    Ok(())
}

fn a_new_output_is_zero_outside_the_groups(device: &Device) -> Result<()> {
    for routing in both_layouts(&[3, 0, 9]) {
        let case = case(device, [20, 24, 32], routing);
        let (a, b, options) = (case.a.view(), case.b.view(), case.options(DType::F32));
        let mut expected = case.answers().rounded(DType::F32);
        expected
            .iter_mut()
            .filter(|x| x.is_nan())
            .for_each(|x| *x = 0.0);
        // No hint changes the result.
        for rows in [0, 4, usize::MAX] {
            let groups = case.groups().expect("it is grouped").expected_rows(rows);
            let out = grouped_mm(a, b, groups, &options)?;
            assert_eq!(out.shape(), grouped_mm_shape(a.shape(), b.shape())?);
            assert_same(&download(&out), &expected, 24, case.describe(&options));
        }
    }
    Ok(())
}

/// A tile that wrote into the next group's rows would show here, whichever of the two wrote last.
fn a_group_adds_to_its_own_rows_once(device: &Device) -> Result<()> {
    for routing in both_layouts(&[3, 1, 70, 0, 9]) {
        for case in cases(device, [90, 72, 144], &routing) {
            let options = case.options(DType::F32).add_to_output(true);
            let answers = case.answers().rounded(DType::F32);
            let mut out = upload(
                device,
                &vec![5.0; answers.len()],
                DType::F32,
                case.out_sizes(),
            );
            case.run_into(&options, out.view_mut())?;
            let expected = answers
                .iter()
                .map(|x| if x.is_nan() { 5.0 } else { x + 5.0 });
            assert_same(
                &download(&out),
                &Vec::from_iter(expected),
                72,
                case.describe(&options),
            );
        }
    }
    Ok(())
}

fn rows_of_no_group_may_hold_nan(device: &Device) -> Result<()> {
    const N: usize = 24;
    for routing in both_layouts(&[3, 0, 9]) {
        for mut case in cases(device, [20, N, 144], &routing) {
            let exact = case.answers().exact();
            for part in [&mut case.a.codes, &mut case.a.scales] {
                let mut values = download(&*part);
                for (row, answers) in values.chunks_mut(part.cols()).zip(exact.chunks(N)) {
                    if answers[0].is_nan() {
                        row.fill(f32::NAN);
                    }
                }
                *part = upload(device, &values, part.dtype(), part.shape());
            }
            case.check(&case.options(DType::BF16));
        }
    }
    Ok(())
}

fn a_rows_bits_do_not_depend_on_its_group(device: &Device) -> Result<()> {
    let [m, n, k] = [150, 40, 2064];
    for granularities in SCALINGS {
        let spec = Spec {
            granularities,
            bias: None,
            ..Spec::new([m, n, k], Data::Normal)
        };
        let mut case = spec.routed(Routing::Contiguous(vec![0, 0])).on(device);
        let options = MatmulOptions::new(DType::F32).batch_invariant(true);
        let (a, b) = (&case.a, &case.b);
        let scales = b.scales.view().slice_rows(b.scales.rows() / 2..)?;
        let codes = b.codes.view().slice_rows(n..)?;
        let plain = download(&scaled_mm(
            ScaledTensorRef::from_parts(&a.codes, &a.scales, a.granularity, DType::F32)?,
            ScaledTensorRef::from_parts(codes, scales, b.granularity, DType::F32)?,
            &options,
        )?);
        for start in [0, 7, m - 1] {
            case.reroute(Routing::Contiguous(vec![start as i32, m as i32]))?;
            let mut out = blank(&case);
            case.run_into(&options, out.view_mut())?;
            let (got, expected) = (&download(&out)[start * n..], &plain[start * n..]);
            assert_same(got, expected, n, case.describe(&options));
        }
    }
    Ok(())
}

/// The faults that the C API's structs cannot express.
fn groups_must_fit_their_operands(device: &Device) -> Result<()> {
    let [contiguous, masked] =
        both_layouts(&[1, 2, 1]).map(|routing| case(device, [4, 8, 16], routing));
    let (matrix, stack, experts) = (contiguous.a.view(), masked.a.view(), contiguous.b.view());
    let short = Tensor::zeros(device, DType::I32, [2])?;
    let unsigned = Tensor::zeros(device, DType::U32, [3])?;
    let (offsets, counts) = (
        Groups::packed(&contiguous.values),
        Groups::slots(&masked.values),
    );
    let faults: [(_, _, _, &[&str]); 5] = [
        (
            matrix,
            experts,
            Groups::packed(&short),
            &["`offsets`", "3 i32", "is 2"],
        ),
        (
            stack,
            experts,
            Groups::slots(&unsigned),
            &["`counts`", "i32", "u32"],
        ),
        (stack, experts, offsets, &["`offsets`", "M×K", "3×4×16"]),
        (matrix, experts, counts, &["`counts`", "E×M×K", "4×16"]),
        (matrix, matrix, offsets, &["`b`", "E×N×K", "4×16"]),
    ];
    let options = MatmulOptions::new(DType::F32);
    for (a, b, groups, words) in faults {
        assert_error(
            grouped_mm(a, b, groups, &options),
            ErrorKind::InvalidArgument,
            words,
        );
    }
    if !device.is_cpu() {
        let on_the_host = contiguous.values.to_device(&Device::cpu())?;
        let refused = grouped_mm(matrix, experts, Groups::packed(&on_the_host), &options);
        assert_error(refused, ErrorKind::InvalidArgument, &["`offsets`", "cpu"]);
    }
    Ok(())
}

fn a_replay_follows_the_routing(device: &Device) -> Result<()> {
    let counts = [[1, 0, 0], [50, 50, 50], [0, 150, 0], [0, 0, 0], [130, 1, 7]];
    let stream = Stream::new(device)?;
    for layout in 0..2 {
        let routings = counts.map(|counts| both_layouts(&counts)[layout].clone());
        for mut case in cases(device, [150, 136, 144], &routings[0]) {
            let frame = Frame::new(case.out_sizes(), 8, 8);
            let mut whole = frame.blank(device, DType::BF16);
            let options = case.options(DType::BF16);
            let graph = device
                .capture(|stream| case.queue(stream, &options, frame.view_mut(&mut whole)))?;
            for routing in routings.clone() {
                case.reroute(routing)?;
                whole.copy_from_slice(&vec![fp8_ops::bf16::NAN; whole.len()])?;
                graph.launch(&stream)?;
                let expected = frame.around(&case.answers().rounded(DType::BF16));
                assert_same(
                    &download(&whole),
                    &expected,
                    frame.width,
                    format_args!("{:?}", case.spec),
                );
            }
        }
    }
    Ok(())
}

/// With a K this long, the clusters take their tiles from a counter.
fn cases_that_claim_tiles(device: &Device) -> [BatchCase; 3] {
    let routing = Routing::contiguous(&[130, 0, 1, 67, 70]);
    cases(device, [268, 264, 1536], &routing)
}

fn each_cluster_claims_many_tiles(device: &Device) -> Result<()> {
    for case in cases_that_claim_tiles(device) {
        let options = case.options(DType::F32).sm_limit(4);
        let expected = case.answers().rounded(DType::F32);
        let plans = case.problem([54, 264, 1536], &options).plans(device)?;
        for &plan in plans.iter().step_by(7) {
            let mut out = blank(&case);
            case.run_into(&options.plan(plan), out.view_mut())?;
            assert_same(&download(&out), &expected, 264, plan);
        }
    }
    Ok(())
}

/// Launches that shared a counter would each get only some of their tiles.
fn large_gemms_side_by_side_each_claim_all_their_tiles(device: &Device) -> Result<()> {
    const ROUNDS: usize = 50;
    let [case, ..] = cases_that_claim_tiles(device);
    let options = case.options(DType::F32).sm_limit(2).add_to_output(true);
    let zeros = || Tensor::zeros(device, DType::F32, case.out_sizes()).expect("it fits");
    let (mut eager, mut replayed) = ([(); 2].map(|()| zeros()), [(); 2].map(|()| zeros()));
    let streams = [(); 4].map(|()| Stream::new(device).expect("there is a stream"));
    let capture = |out: &mut Tensor| device.capture(|on| case.queue(on, &options, out.view_mut()));
    let graphs = [capture(&mut replayed[0])?, capture(&mut replayed[1])?];
    let mut alone = zeros();
    for _ in 0..ROUNDS {
        case.run_into(&options, alone.view_mut())?;
    }
    device.default_stream().synchronize()?;
    for _ in 0..ROUNDS {
        for side in 0..2 {
            case.queue(&streams[side], &options, eager[side].view_mut())?;
            graphs[side].launch(&streams[2 + side])?;
        }
    }
    streams.iter().try_for_each(Stream::synchronize)?;
    for out in eager.iter().chain(&replayed) {
        assert_same(&download(out), &download(&alone), 264, "side by side");
    }
    Ok(())
}

fn checked_groups_cannot_be_captured(device: &Device) {
    let case = case(device, [4, 8, 16], Routing::contiguous(&[1, 3]));
    let (groups, mut out) = (Groups::packed(&case.values).checked(true), blank(&case));
    let refused = device.capture(|stream| run_with(&case, groups, stream, &mut out));
    assert_error(
        refused,
        ErrorKind::Unsupported,
        &["grouped_mm", "checked", "capture"],
    );
    case.check(&case.options(DType::F32));
}
