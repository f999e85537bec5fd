//! What a vendor cannot do is an error that says why, and writes nothing.

use fp8_ops::{
    Backend, DType, Device, ErrorKind, Format, Granularity, Groups, MatmulOptions, Result,
    ScaledTensor, Tensor, Workspace, grouped_mm, scaled_mm, scaled_mm_amax_into, scaled_mm_into,
    weight_only_mm,
};
use fp8_tests::matmul::{Case, Data, Spec};
use fp8_tests::{assert_error, download, on_gpu, upload};

use super::{assert_ran_on, plain};

on_gpu!(
    options_and_layouts,
    other_kinds_of_gemm,
    a_workspace_too_small_for_the_scales
);

const SIZES: [usize; 3] = [16, 32, 128];
const NAMES: [(Backend, &str); 2] = [(Backend::CublasLt, "cuBLASLt"), (Backend::Cudnn, "cuDNN")];

/// Also asserts that the back end which the message advises does take the call.
#[track_caller]
fn assert_refused(case: &Case, options: MatmulOptions, words: &[&str]) {
    let ([m, n, _], device) = (case.spec.sizes, case.a.device());
    let mut out = upload(device, &vec![2.0; m * n], options.out_dtype(), [m, n]);
    let words = [words, &["scaled_mm: ", "`cutlass`"]].concat();
    assert_error(
        case.run_into(&options, out.view_mut()),
        ErrorKind::Unsupported,
        &words,
    );
    assert_eq!(download(&out), vec![2.0; m * n], "{words:?}");
    case.run_into(&options.backend(Backend::Cutlass), out.view_mut())
        .unwrap();
}

fn options_and_layouts(device: &Device) {
    let on = |backend, dtype| MatmulOptions::new(dtype).backend(backend);
    let spec = plain(SIZES, Data::Integers);
    let case = spec.on(device);
    for (backend, name) in NAMES {
        let options = on(backend, DType::BF16);
        assert_refused(
            &case,
            options.batch_invariant(true),
            &[name, "batch_invariant"],
        );
        let ragged = plain([16, 32, 41], Data::Integers).on(device);
        assert_refused(&ragged, options.pad_k(true), &[name, "pad_k", "41"]);
    }

    let cudnn = on(Backend::Cudnn, DType::BF16);
    assert_refused(
        &case,
        cudnn.add_to_output(true),
        &["cuDNN", "add_to_output"],
    );
    assert_refused(&case, cudnn.sm_limit(8), &["cuDNN", "sm_limit"]);

    let cublaslt = |dtype| on(Backend::CublasLt, dtype);
    let odd = plain([16, 17, 128], Data::Integers).on(device);
    assert_refused(
        &odd,
        cublaslt(DType::BF16),
        &["cuBLASLt", "N = 17", "16 bytes"],
    );
    let bias = upload(device, &[1.0; 32], DType::F32, [32]);
    assert_refused(
        &case,
        cublaslt(DType::F16).bias(&bias),
        &["`bias` of f16", "f32"],
    );
    assert_refused(&case, cublaslt(DType::E5M2), &["cuBLASLt", "E5M2"]);
    let per_row = Spec::new(SIZES, Data::Integers).on(device);
    assert_refused(&per_row, cublaslt(DType::E4M3), &["cuBLASLt", "per row"]);

    case.check(&cublaslt(DType::BF16));
    assert_ran_on(device, Backend::CublasLt);
}

fn other_kinds_of_gemm(device: &Device) -> Result<()> {
    let zeros = |shape: &[usize], granularity| {
        ScaledTensor::zeros(device, Format::E4M3, shape, granularity, DType::BF16)
    };
    let (rows, blocks) = (
        zeros(&[16, 128], Granularity::PerRow)?,
        zeros(&[16, 128], Granularity::Group1x128)?,
    );
    let experts = zeros(&[2, 16, 128], Granularity::PerRow)?;
    let offsets = Tensor::from_slice(device, &[8_i32, 16], [2])?;
    let unquantized = Tensor::zeros(device, DType::BF16, [16, 128])?;
    let mut out = Tensor::zeros(device, DType::BF16, [16, 16])?;
    let mut amax = Tensor::zeros(device, DType::F32, [1])?;
    let (stream, workspace) = (device.default_stream(), &mut Workspace::default());
    for (backend, name) in NAMES {
        let options = MatmulOptions::new(DType::BF16).backend(backend);
        let refused = |outcome: Result<()>, words: [&str; 2]| {
            assert_error(outcome, ErrorKind::Unsupported, &[name, words[0], words[1]]);
        };
        refused(
            scaled_mm(&blocks, &blocks, &options).map(drop),
            ["scaled_mm: ", "per block"],
        );
        refused(
            weight_only_mm(&unquantized, &rows, &options).map(drop),
            ["weight_only_mm: ", "no weight-only GEMM"],
        );
        let grouped = grouped_mm(&rows, &experts, Groups::packed(&offsets), &options);
        refused(grouped.map(drop), ["grouped_mm: ", "groups"]);
        let with_amax = scaled_mm_amax_into(
            &stream, &rows, &rows, &options, &mut out, &mut amax, workspace,
        );
        refused(with_amax, ["scaled_mm: ", "`amax`"]);
    }
    Ok(())
}

fn a_workspace_too_small_for_the_scales(device: &Device) -> Result<()> {
    let spec = Spec {
        granularities: [Granularity::PerRow, Granularity::PerTensor],
        ..plain(SIZES, Data::Integers)
    };
    let case = spec.on(device);
    let mut out = Tensor::zeros(device, DType::BF16, [16, 32])?;
    let options = MatmulOptions::new(DType::BF16).backend(Backend::CublasLt);
    let (stream, workspace) = (device.default_stream(), &mut Workspace::default());
    let outcome = scaled_mm_into(&stream, &case.a, &case.b, &options, &mut out, workspace);
    assert_error(
        outcome,
        ErrorKind::Unsupported,
        &["cuBLASLt", "128 bytes of `workspace`"],
    );
    Ok(())
}
