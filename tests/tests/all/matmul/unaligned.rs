//! Large outputs whose rows are not aligned, which the default plan computes in several launches.
//!
//! That takes an N of at least 8192, and 64 rows for each element in 32 bytes of the output.

use fp8_ops::DType::{self, BF16, E4M3, F16, F32};
use fp8_ops::{Device, MatmulOptions, Result, TensorMut, Workspace};
use fp8_tests::matmul::{
    BLOCK_PAIRS, Case, Data, Frame, GRANULARITY_PAIRS, MODES, Spec, assert_same, round_to,
};
use fp8_tests::{download, on_each_device, on_gpu, upload};

on_each_device!(
    large_16_bit_outputs,
    large_f32_outputs,
    large_fp8_outputs,
    large_weight_only_outputs,
    large_outputs_are_added_to_once,
    large_batch_invariant_outputs_have_the_bits_of_aligned_ones,
);
on_gpu!(large_outputs_replay_in_a_graph);

/// The output's place in a frame of NaN: the columns to its left and to its right.
type Margins = [usize; 2];

fn spec(m: usize, n: usize) -> Spec {
    Spec::new([m, n, 32], Data::Integers)
}

/// Has `run` write an output that held `before`. It must then hold `after`, in an unchanged frame.
#[track_caller]
fn assert_writes(
    case: &Case,
    options: &MatmulOptions,
    [left, right]: Margins,
    (before, after): (f32, &[f32]),
    run: impl FnOnce(TensorMut) -> Result<()>,
) -> Result<()> {
    let [m, n, _] = case.spec.sizes;
    let frame = Frame::new([m, n], left, right);
    // It is a vector, because a new FP8 matrix would pad its rows to 16 bytes.
    let values = frame.around(&vec![before; m * n]);
    let mut whole = upload(
        case.a.device(),
        &values,
        options.out_dtype(),
        [values.len()],
    );
    let rows = whole.view_mut().reshape([m + 1, frame.width])?;
    run(rows.slice_rows(..m)?.slice_cols(left..left + n)?)?;
    let context = format_args!("from column {left} of {}\n{:?}", frame.width, case.spec);
    assert_same(
        &download(&whole),
        &frame.around(after),
        frame.width,
        context,
    );
    Ok(())
}

#[track_caller]
fn check(device: &Device, spec: Spec, dtype: DType, margins: &[Margins]) -> Result<()> {
    let case = spec.on(device);
    let (options, expected) = (case.options(dtype), case.rounded(dtype));
    margins.iter().try_for_each(|&margins| {
        let run = |out: TensorMut| case.run_into(&options, out);
        assert_writes(&case, &options, margins, (f32::NAN, &expected), run)
    })
}

fn large_16_bit_outputs(device: &Device) -> Result<()> {
    // An odd stride from an aligned start and from an odd one, then even strides, of which the last
    // is aligned.
    check(
        device,
        spec(1024, 8193),
        BF16,
        &[[0, 0], [3, 5], [1, 4], [5, 10]],
    )?;
    let per_tensor = Spec {
        granularities: GRANULARITY_PAIRS[3],
        bias: None,
        ..spec(1037, 8192)
    };
    check(device, per_tensor, BF16, &[[7, 8]])?;
    let mixed = Spec {
        granularities: GRANULARITY_PAIRS[1],
        bias: Some(BF16),
        ..spec(1039, 8200)
    };
    check(device, mixed, F16, &[[1, 2]])
}

fn large_f32_outputs(device: &Device) -> Result<()> {
    check(device, spec(512, 8193), F32, &[[0, 0], [3, 3]])?;
    let mixed = Spec {
        granularities: GRANULARITY_PAIRS[2],
        bias: Some(F16),
        ..spec(517, 8192)
    };
    check(device, mixed, F32, &[[1, 2]])
}

fn large_fp8_outputs(device: &Device) -> Result<()> {
    check(device, spec(2048, 8193), E4M3, &[[5, 3]])?;

    let case = spec(2061, 8192).on(device);
    let multiplier = upload(device, &[0.75], F32, [1]);
    let options = case.options(E4M3).result_multiplier(&multiplier);
    let results = Vec::from_iter(case.rounded(F32).iter().map(|result| result * 0.75));
    let run = |out: TensorMut| case.run_into(&options, out);
    assert_writes(
        &case,
        &options,
        [1, 16],
        (f32::NAN, &round_to(E4M3, &results)),
        run,
    )
}

/// A weight in blocks cannot start at any row, so it must take one launch.
fn large_weight_only_outputs(device: &Device) -> Result<()> {
    for granularities in [GRANULARITY_PAIRS[0], BLOCK_PAIRS[0]] {
        let spec = Spec {
            granularities,
            activations: Some(BF16),
            ..spec(1029, 8193)
        };
        check(device, spec, BF16, &[[3, 1]])?;
    }
    Ok(())
}

/// Several launches would compute some columns twice.
fn large_outputs_are_added_to_once(device: &Device) -> Result<()> {
    let case = spec(517, 8193).on(device);
    let options = case.options(F32).add_to_output(true);
    let sums = Vec::from_iter(case.rounded(F32).iter().map(|result| result + 100.0));
    let run = |out: TensorMut| case.run_into(&options, out);
    assert_writes(&case, &options, [1, 1], (100.0, &sums), run)
}

/// K is deep enough to split, as the planner otherwise would for the thin launches at the edges.
fn large_batch_invariant_outputs_have_the_bits_of_aligned_ones(device: &Device) -> Result<()> {
    let case = Spec::new([517, 8192, 1040], Data::Normal).on(device);
    for mode in MODES {
        let options = case.options(F32).accumulation(mode).batch_invariant(true);
        let run = |out: TensorMut| case.run_into(&options, out);
        assert_writes(
            &case,
            &options,
            [3, 2],
            (f32::NAN, &case.run(&options)),
            run,
        )?;
    }
    Ok(())
}

fn large_outputs_replay_in_a_graph(device: &Device) -> Result<()> {
    let case = spec(1037, 8193).on(device);
    let (options, expected) = (case.options(BF16), case.rounded(BF16));
    assert_writes(&case, &options, [3, 1], (f32::NAN, &expected), |out| {
        let workspace = &mut Workspace::default();
        let graph = device.capture(|stream| case.queue(stream, &options, out, workspace))?;
        let stream = device.default_stream();
        graph.launch(&stream)?;
        stream.synchronize()
    })
}
