//! What engines and trainers ask of a GEMM beyond the product.

use fp8_ops::{
    Backend, DType, Device, ErrorKind, Format, MatmulOptions, MatmulProblem, Result, Tensor,
    Workspace, scaled_mm, scaled_mm_amax_into,
};
use fp8_tests::matmul::{Data, MODES, Spec, assert_same, constant, round_to};
use fp8_tests::{HIGH_PRECISION, Random, assert_error, download, on_each_device, upload};

use super::multiply_into;

on_each_device!(
    the_result_multiplier_multiplies,
    fp8_output_saturates_and_reports_amax,
    amax_is_nan_or_zero_when_the_result_is,
    adding_to_the_output_rounds_once,
    a_limit_on_sms_changes_no_result,
    a_rows_bits_are_the_same_in_a_large_batch,
    a_repeated_call_gives_the_same_bits,
    one_workspace_serves_every_smaller_m,
);

fn the_result_multiplier_multiplies(device: &Device) -> Result<()> {
    let ones = constant(device, 1.0, 1.0, [16, 16]);
    let half = upload(device, &[0.5], DType::F32, [1]);
    let out = scaled_mm(
        &ones,
        &ones,
        &MatmulOptions::new(DType::E4M3).result_multiplier(&half),
    )?;
    assert_eq!(out.to_vec::<u8>()?, [0x50; 256]);
    Ok(())
}

fn fp8_output_saturates_and_reports_amax(device: &Device) -> Result<()> {
    for sizes in [[3, 17, 64], [140, 272, 256], [16, 64, 2048]] {
        let case = Spec::new(sizes, Data::Integers).on(device);
        let results = case.rounded(DType::F32);
        let largest = results
            .iter()
            .fold(0f32, |largest, result| largest.max(result.abs()));
        for (format, backend) in [
            (Format::E4M3, Backend::Cutlass),
            (Format::E5M2, Backend::Cutlass),
            (Format::E4M3, Backend::Reference),
        ] {
            let factor = 3.0 * format.largest() / largest;
            let multiplier = upload(device, &[factor], DType::F32, [1, 1]);
            let options = case
                .options(format.into())
                .result_multiplier(&multiplier)
                .backend(backend);
            let mut out = Tensor::zeros(device, format.into(), [sizes[0], sizes[1]])?;
            let mut amax = upload(device, &[1e30], DType::F32, [1]);
            let (stream, workspace) = (device.default_stream(), &mut Workspace::default());
            scaled_mm_amax_into(
                &stream, &case.a, &case.b, &options, &mut out, &mut amax, workspace,
            )?;

            let multiplied: Vec<f32> = results.iter().map(|result| result * factor).collect();
            let context = case.describe(&options);
            assert_same(
                &download(&out),
                &round_to(format.into(), &multiplied),
                sizes[1],
                &context,
            );
            assert_eq!(download(&amax), [largest], "{context}");
        }
    }
    Ok(())
}

fn amax_is_nan_or_zero_when_the_result_is(device: &Device) -> Result<()> {
    let b = constant(device, 1.0, 1.0, [8, 16]);
    for (rows, value, expected) in [(2, f32::NAN, f32::NAN), (2, -2.0, 32.0), (0, 1.0, 0.0)] {
        let a = constant(device, value, 1.0, [rows, 16]);
        let mut out = Tensor::zeros(device, DType::BF16, [rows, 8])?;
        let mut amax = upload(device, &[99.0], DType::F32, [1]);
        let (stream, options) = (device.default_stream(), MatmulOptions::new(DType::BF16));
        scaled_mm_amax_into(
            &stream,
            &a,
            &b,
            &options,
            &mut out,
            &mut amax,
            &mut Workspace::default(),
        )?;
        assert_same(
            &download(&amax),
            &[expected],
            1,
            format_args!("{rows} rows of {value}"),
        );
    }
    Ok(())
}

/// The results need more bits than 16-bit types have, so rounding them before the addition would
/// show.
fn adding_to_the_output_rounds_once(device: &Device) -> Result<()> {
    for [m, n, k] in [[5, 19, 0], [9, 64, 2048], [150, 264, 512], [67, 35, 256]] {
        let case = Spec::new([m, n, k], Data::Integers).on(device);
        let earlier = Random::new(1).integers(m * n, -100..=100);
        let sums: Vec<f32> = case
            .rounded(DType::F32)
            .iter()
            .zip(&earlier)
            .map(|(a, b)| a + b)
            .collect();
        for dtype in HIGH_PRECISION {
            for backend in [Backend::Cutlass, Backend::Reference] {
                let options = case.options(dtype).add_to_output(true).backend(backend);
                let mut out = upload(device, &earlier, dtype, [m, n]);
                multiply_into(&case.a, &case.b, &options, &mut out)?;
                assert_same(
                    &download(&out),
                    &round_to(dtype, &sums),
                    n,
                    case.describe(&options),
                );

                let no_output = scaled_mm(&case.a, &case.b, &options);
                assert_error(
                    no_output,
                    ErrorKind::InvalidArgument,
                    &["add_to_output", "scaled_mm_into"],
                );
            }
        }
    }
    Ok(())
}

fn a_limit_on_sms_changes_no_result(device: &Device) {
    for sizes in [[4, 1024, 1024], [300, 520, 256]] {
        let case = Spec::new(sizes, Data::Integers).on(device);
        for limit in [1, 2, 7, 100, usize::MAX] {
            for mode in MODES {
                case.check(&case.options(DType::BF16).accumulation(mode).sm_limit(limit));
            }
        }
    }
}

fn a_rows_bits_are_the_same_in_a_large_batch(device: &Device) -> Result<()> {
    const ROW: usize = 2000;
    for (n, k) in [(8, 1040), (264, 4096)] {
        let case = Spec::new([4096, n, k], Data::Normal).on(device);
        for mode in MODES {
            let options = case
                .options(DType::F32)
                .accumulation(mode)
                .batch_invariant(true);
            let among = |rows: usize, position: usize| -> Result<_> {
                let a = case
                    .a
                    .view()
                    .slice_rows(ROW - position..ROW - position + rows)?;
                let out = scaled_mm(a, &case.b, &options)?;
                let plan = MatmulProblem::of(a, &case.b, &options)?.plan(device)?;
                Ok((download(out.view().slice_rows(position..=position)?), plan))
            };
            let (alone, first_plan) = among(1, 0)?;
            for (rows, position) in [(2, 1), (16, 11), (257, 0), (257, 256), (4096, ROW)] {
                let (got, plan) = among(rows, position)?;
                let context = format_args!(
                    "row {position} of {rows}×{n}×{k} by {plan:?}, and alone by {first_plan:?}"
                );
                assert_same(&got, &alone, n, context);
            }
        }
    }
    Ok(())
}

fn a_repeated_call_gives_the_same_bits(device: &Device) {
    let case = Spec::new([24, 256, 8192], Data::Normal).on(device);
    for mode in MODES {
        let options = case.options(DType::F32).accumulation(mode);
        let (first, context) = (case.run(&options), case.describe(&options));
        for overlap in [true, false, true, true] {
            assert_same(&case.run(&options.overlap(overlap)), &first, 256, &context);
        }
    }
}

fn one_workspace_serves_every_smaller_m(device: &Device) -> Result<()> {
    let options = MatmulOptions::new(DType::BF16);
    let size = |m| {
        MatmulProblem::new([m, 8192, 28672], [Format::E4M3; 2], &options).workspace_size(device)
    };
    let for_all = size(16384)?;
    assert!(for_all <= 32 << 20);
    for m in [0, 1, 16, 100, 1024] {
        assert!(size(m)? <= for_all, "M = {m}");
    }
    Ok(())
}
