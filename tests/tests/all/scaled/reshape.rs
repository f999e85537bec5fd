//! Reshaping.

use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::Granularity::{Block128x128, FirstAxis, Group1x128, Group128x1, PerRow, PerTensor};
use fp8_ops::{Device, Granularity, Result};
use fp8_tests::{assert_error, on_each_device};

use super::{pairs, sample};

on_each_device!(
    every_value_keeps_its_scale,
    a_shape_that_would_move_a_value_is_refused,
    a_view_copies_nothing
);

fn every_value_keeps_its_scale(device: &Device) -> Result<()> {
    let cases: [(Granularity, [&[usize]; 3]); 9] = [
        (FirstAxis, [&[3, 5, 7], &[3, 35], &[1, 35]]),
        (FirstAxis, [&[3, 32], &[3, 4, 8], &[1, 4, 8]]),
        (PerRow, [&[3, 5, 7], &[15, 7], &[15, 1]]),
        (PerTensor, [&[3, 5, 7], &[7, 15], &[1, 1]]),
        (PerTensor, [&[0, 7], &[3, 0], &[1, 1]]),
        (Group1x128, [&[2, 3, 200], &[6, 200], &[6, 2]]),
        (Group1x128, [&[3, 256], &[2, 384], &[2, 3]]),
        (Group128x1, [&[260, 3], &[2, 130, 3], &[3, 3]]),
        (Block128x128, [&[2, 70, 130], &[140, 130], &[2, 2]]),
    ];
    for (granularity, [from, to, scales]) in cases {
        let x = sample(device, granularity, from, 1);
        let (before, x) = (pairs(&x), x.reshape(to)?);
        assert_eq!((&*x.shape(), &*x.scales().shape()), (to, scales));
        assert!(pairs(&x) == before, "{from:?} to {to:?}, {granularity}");
        assert_eq!(x.codes().row_stride() % 16, 0, "a GEMM takes {to:?}");
    }
    Ok(())
}

fn a_shape_that_would_move_a_value_is_refused(device: &Device) {
    let cases: [(_, [&[usize]; 2], _); 6] = [
        (
            FirstAxis,
            [&[3, 5, 7], &[15, 7]],
            ["keep the first axis", "15×7"],
        ),
        (
            PerRow,
            [&[3, 5, 7], &[3, 35]],
            ["keep the last axis", "3×35"],
        ),
        (
            Group1x128,
            [&[2, 192], &[3, 128]],
            ["multiple of 128", "3×128"],
        ),
        (
            Block128x128,
            [&[128, 256], &[256, 128]],
            ["last axis", "256×128"],
        ),
        (PerTensor, [&[3, 5], &[4, 4]], ["as many elements", "4×4"]),
        (
            PerTensor,
            [&[0, 5], &[usize::MAX, 2]],
            ["as many elements", "0×5"],
        ),
    ];
    for (granularity, [from, to], words) in cases {
        let x = sample(device, granularity, from, 2);
        assert_error(x.view().reshape(to), InvalidArgument, &words);
        assert_error(x.reshape(to), InvalidArgument, &words);
    }
}

fn a_view_copies_nothing(device: &Device) -> Result<()> {
    let mut x = sample(device, Group1x128, &[3, 256], 3);
    let (before, address) = (pairs(&x), x.codes().as_ptr());
    let view = x.view_mut().reshape([6, 128])?;
    assert!(pairs(&view) == before);
    assert_eq!(view.view().codes().as_ptr(), address);
    assert_eq!(x.reshape([768])?.codes().as_ptr(), address);

    let padded = sample(device, FirstAxis, &[3, 5, 7], 4);
    assert_error(padded.view().reshape([3, 35]), InvalidArgument, &["gaps"]);
    Ok(())
}
