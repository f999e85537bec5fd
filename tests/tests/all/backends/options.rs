//! The plain GEMM's shapes, scales and options on the vendors' back ends.

use fp8_ops::{Accumulation, Backend, DType, Device, MatmulOptions, Tensor, Workspace};
use fp8_ops::{scaled_mm, scaled_mm_into};
use fp8_tests::matmul::{
    Data, FORMAT_PAIRS, Frame, GRANULARITY_PAIRS, MODES, Spec, assert_same, constant, round_to,
    with_scales,
};
use fp8_tests::{HIGH_PRECISION, download, on_each_device, upload};

use super::{VENDORS, assert_ran_on, check_each, plain};

on_each_device!(
    large_range_of_scales_and_outputs,
    large_range_of_shapes,
    empty_work,
    slices_of_wider_buffers,
    fp8_output,
    precise_accumulation_keeps_small_terms,
    cublaslt_adds_to_the_output,
    any_workspace_serves_scales_per_tensor,
);

fn on_each_vendor<T: Copy>(items: impl IntoIterator<Item = T>) -> Vec<(Backend, T)> {
    let pairs = items
        .into_iter()
        .flat_map(|item| VENDORS.map(|backend| (backend, item)));
    pairs.collect()
}

fn large_range_of_scales_and_outputs(device: &Device) {
    let cases =
        (GRANULARITY_PAIRS.into_iter()).flat_map(|pair| HIGH_PRECISION.map(|out| (pair, out)));
    let cases = on_each_vendor(cases.enumerate());
    check_each(
        device,
        cases,
        |device, (backend, (index, (granularities, out)))| {
            // M = N, so that scales on the wrong axis would fit.
            let spec = Spec {
                granularities,
                formats: FORMAT_PAIRS[(index + index / 3) % 3],
                bias: Some(if out == DType::F16 { out } else { DType::BF16 }),
                ..Spec::new([64, 64, 64], Data::Integers)
            };
            let case = spec.on(device);
            case.check(
                &case
                    .options(out)
                    .backend(backend)
                    .accumulation(MODES[index % 2]),
            );
            assert_ran_on(device, backend);
        },
    );
}

fn large_range_of_shapes(device: &Device) {
    let shapes = [
        [1, 16, 16],
        [128, 4096, 512],
        [3, 2048, 1024],
        [33, 16, 1024],
        [257, 2048, 16],
    ];
    let specs = shapes.into_iter().flat_map(|sizes| {
        let per_row = Spec {
            bias: None,
            ..Spec::new(sizes, Data::Normal)
        };
        [plain(sizes, Data::Normal), per_row]
    });
    check_each(device, on_each_vendor(specs), |device, (backend, spec)| {
        spec.on(device)
            .check(&MatmulOptions::new(DType::BF16).backend(backend));
    });
}

fn empty_work(device: &Device) {
    for (backend, sizes) in on_each_vendor([[0, 16, 16], [16, 0, 16], [3, 5, 0]]) {
        let case = Spec::new(sizes, Data::Integers).on(device);
        case.check(&case.options(DType::F32).backend(backend));
    }
}

fn slices_of_wider_buffers(device: &Device) {
    let [m, n, k] = [24, 48, 64];
    check_each(device, VENDORS.into(), |device, backend| {
        let case = plain([m, n, k], Data::Integers).on(device);
        let (a_frame, b_frame) = (Frame::new([m, k], 16, 32), Frame::new([n, k], 32, 16));
        let a = a_frame.upload(device, &download(case.a.codes()), DType::E4M3);
        let b = b_frame.upload(device, &download(case.b.codes()), DType::E4M3);
        // The scales are aligned only as an f32 is.
        let [a_scale, b_scale] = [&case.a, &case.b].map(|side| download(side.scales())[0]);
        let scales = upload(device, &[f32::NAN, a_scale, b_scale], DType::F32, [3]);
        let [a, b] = [(a_frame.view(&a), 1), (b_frame.view(&b), 2)].map(|(codes, at)| {
            let scale = scales.view().slice_cols(at..=at).unwrap();
            fp8_ops::ScaledTensorRef::from_parts(codes, scale, case.a.granularity(), DType::F32)
                .unwrap()
        });
        let frame = Frame::new([m, n], 8, 8);
        let mut out = frame.blank(device, DType::BF16);
        let options = MatmulOptions::new(DType::BF16).backend(backend);
        let (stream, mut workspace) = (
            device.default_stream(),
            Workspace::new(device, 32 << 20).unwrap(),
        );
        scaled_mm_into(
            &stream,
            a,
            b,
            &options,
            frame.view_mut(&mut out),
            &mut workspace,
        )
        .unwrap();
        let expected = frame.around(&case.rounded(DType::BF16));
        assert_same(&download(&out), &expected, frame.width, backend);
    });
}

fn fp8_output(device: &Device) {
    check_each(device, VENDORS.into(), |device, backend| {
        let ones = constant(device, 1.0, 1.0, [16, 16]);
        for (multiplier, expected) in [(0.5, 8.0), (100.0, 448.0)] {
            let multiplier = upload(device, &[multiplier], DType::F32, [1]);
            let options = MatmulOptions::new(DType::E4M3).result_multiplier(&multiplier);
            let out = scaled_mm(&ones, &ones, &options.backend(backend)).unwrap();
            assert_same(&download(&out), &[expected; 256], 16, backend);
        }
    });
}

fn precise_accumulation_keeps_small_terms(device: &Device) {
    let (rows, k) = (16, 16384);
    let row = (0..k).map(|i| [256.0, 0.0, 1.0][usize::from(i > 0) + usize::from(i >= 256)]);
    let codes = Vec::from_iter(row.cycle().take(rows * k));
    check_each(device, VENDORS.into(), |device, backend| {
        let codes = upload(device, &codes, DType::E4M3, [rows, k]);
        let x = with_scales(codes, &[1.0], fp8_ops::Granularity::PerTensor);
        let options = MatmulOptions::new(DType::F32).accumulation(Accumulation::Precise);
        let out = scaled_mm(&x, &x, &options.backend(backend)).unwrap();
        assert_same(&download(&out), &[81664.0; 256], rows, backend);
    });
}

fn cublaslt_adds_to_the_output(device: &Device) -> fp8_ops::Result<()> {
    let case = plain([24, 48, 64], Data::Integers).on(device);
    for dtype in HIGH_PRECISION {
        let mut out = upload(device, &[3.0; 24 * 48], dtype, [24, 48]);
        let options = case.options(dtype).backend(Backend::CublasLt);
        case.run_into(&options.add_to_output(true), out.view_mut())?;
        let expected = Vec::from_iter(case.exact().iter().map(|&value| value as f32 + 3.0));
        assert_same(&download(&out), &round_to(dtype, &expected), 48, dtype);
    }
    Ok(())
}

/// Given enough workspace, cuBLASLt would split this K.
fn any_workspace_serves_scales_per_tensor(device: &Device) -> fp8_ops::Result<()> {
    let case = plain([8, 64, 8192], Data::Normal).on(device);
    let options = case.options(DType::BF16).backend(Backend::CublasLt);
    for bytes in [0, 100, 1 << 20] {
        let mut out = Tensor::zeros(device, DType::BF16, [8, 64])?;
        let (stream, mut workspace) = (device.default_stream(), Workspace::new(device, bytes)?);
        scaled_mm_into(
            &stream,
            &case.a,
            &case.b,
            &options,
            &mut out,
            &mut workspace,
        )?;
        case.assert_right(&download(&out), &options);
    }
    Ok(())
}
