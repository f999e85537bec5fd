//! What Rust refuses, before it writes anything.

use fp8_ops::DType::{BF16, E4M3, F32, I32, U32, U64};
use fp8_ops::ErrorKind::{InvalidArgument, Unsupported};
use fp8_ops::WriteMode::Overwrite;
use fp8_ops::{
    DType, Device, Overflow, Result, Tensor, Workspace, cast, column_sums, column_sums_into,
    combine_rows_into,
};
use fp8_tests::{assert_error, download, on_each_device, on_gpu, upload};

on_each_device!(each_fault_is_named);
on_gpu!(devices_and_workspaces_are_checked);

fn each_fault_is_named(device: &Device) -> Result<()> {
    let zeros =
        |dtype: DType, shape: &[usize]| Tensor::zeros(device, dtype, shape).expect("it fits");
    let (stream, mut out) = (
        device.default_stream(),
        upload(device, &[7.0; 24], F32, [4, 6]),
    );
    let refused = |result, words: &[&str]| assert_error::<()>(result, InvalidArgument, words);

    let mut sum = |x: Tensor, rows| {
        let out = out.view_mut().slice_rows(..rows)?;
        column_sums_into(&stream, &x, Overwrite, out, &mut Workspace::default())
    };
    refused(
        sum(zeros(E4M3, &[3, 6]), 1),
        &["column_sums", "`x`", "E4M3"],
    );
    refused(sum(zeros(F32, &[3, 5]), 1), &["`out`", "3×5", "1×6"]);
    refused(sum(zeros(F32, &[3, 6]), 2), &["`out`", "one row", "2×6"]);

    let (rows, picks, weights) = (
        zeros(BF16, &[9, 6]),
        zeros(I32, &[4, 2]),
        zeros(F32, &[4, 2]),
    );
    let mut combine = |rows: &Tensor, picks: &Tensor, weights: &Tensor| {
        combine_rows_into(&stream, rows, picks, weights, Overwrite, &mut out)
    };
    refused(
        combine(&zeros(E4M3, &[9, 6]), &picks, &weights),
        &["combine_rows", "`rows`", "E4M3"],
    );
    refused(
        combine(&zeros(F32, &[9, 5]), &picks, &weights),
        &["`out`", "4×5", "4×6"],
    );
    refused(
        combine(&rows, &zeros(U32, &[4, 2]), &weights),
        &["`indices`", "i32", "u32"],
    );
    refused(
        combine(&rows, &picks, &zeros(F32, &[2, 4])),
        &["`weights`", "4×2", "2×4"],
    );
    refused(combine(&rows, &picks, &picks), &["`weights`", "i32"]);

    let mut copy = |x: Tensor| x.view().copy_into(&stream, &mut out);
    refused(copy(zeros(BF16, &[4, 6])), &["copy", "bf16", "f32"]);
    refused(copy(zeros(F32, &[6, 4])), &["`out`", "6×4", "4×6"]);

    let mut turn = |x: Tensor| x.view().transpose_into(&stream, &mut out);
    refused(turn(zeros(F32, &[4, 6])), &["transpose", "6×4", "4×6"]);
    refused(turn(zeros(F32, &[1, 6, 4])), &["matrix", "1×6×4"]);
    assert_error(turn(zeros(U64, &[6, 4])), Unsupported, &["u64"]);

    let (two, strided) = (zeros(F32, &[2, 6]), picks.view().slice_cols(..1)?);
    let mut write = |picks| two.view().write_rows_into(&stream, picks, &mut out);
    refused(write(weights.view()), &["write_rows", "`indices`", "f32"]);
    refused(write(strided), &["`indices`", "packed", "stride of 2"]);
    refused(write(picks.view()), &["`source`", "8×6", "2×6"]);
    refused(out.write_rows(&[0, 4], &two), &["`indices[1]`", "4 rows"]);
    refused(
        out.write_rows(&[3, 3], &two),
        &["`indices[1]`", "repeats 3"],
    );
    refused(
        out.write_rows(&[0], &zeros(F32, &[5])),
        &["`source`", "1×6", "is 5"],
    );
    refused(
        out.write_rows(&[0], &zeros(E4M3, &[6])),
        &["`source`", "f32", "E4M3"],
    );

    refused(
        cast(&picks, F32, Overflow::default()).map(drop),
        &["cast", "i32"],
    );
    assert_eq!(download(&out), [7.0; 24]);
    Ok(())
}

fn devices_and_workspaces_are_checked(device: &Device) -> Result<()> {
    let (stream, x) = (
        device.default_stream(),
        Tensor::zeros(device, F32, [4096, 8])?,
    );
    let mut out = upload(device, &[7.0; 8], F32, [8]);
    let on_the_host = Tensor::zeros(&Device::cpu(), F32, [8])?;
    for (result, words) in [
        (
            column_sums_into(&stream, &x, Overwrite, &mut out, &mut Workspace::default()),
            ["column_sums: `workspace`", "0 bytes"],
        ),
        (
            on_the_host.view().copy_into(&stream, &mut out),
            ["`source`", "cpu"],
        ),
        (out.write_rows(&[0], &on_the_host), ["`source`", "cpu"]),
    ] {
        assert_error(result, InvalidArgument, &words);
    }
    let allocating = device.capture(|_| column_sums(&x).map(drop));
    assert_error(allocating, Unsupported, &["capture"]);
    assert_eq!(download(&out), [7.0; 8]);
    Ok(())
}
