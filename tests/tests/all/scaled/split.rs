//! Splitting, concatenating and slicing.

use fp8_ops::ErrorKind::{InvalidArgument, Unsupported};
use fp8_ops::Granularity::{Block128x128, FirstAxis, Group1x128, Group128x1, PerRow, PerTensor};
use fp8_ops::{DType, Device, Format, Result, ScaledTensor, ScaledTensorRef};
use fp8_tests::{assert_error, download, on_each_device};

use super::{pairs, sample};
use crate::quantize::GRANULARITIES;

on_each_device!(
    split_then_concat_is_the_identity,
    an_empty_tensor_may_have_long_axes,
    cuts_must_fall_between_scales,
    parts_must_be_alike,
    a_slice_of_rows_keeps_its_scales
);

fn split_then_concat_is_the_identity(device: &Device) -> Result<()> {
    let on_blocks: [(&[usize], usize, &[usize]); 6] = [
        (&[261, 9], 0, &[128, 0, 128, 5, 0]),
        (&[3, 300], 1, &[256, 44]),
        (&[5, 64, 3], 0, &[2, 3]),
        (&[2, 70, 130], 2, &[128, 2]),
        (&[200], 0, &[128, 72]),
        (&[0, 5], 0, &[0, 0]),
    ];
    let anywhere: [(&[usize], usize, &[usize]); 3] = [
        (&[3, 5, 7], 0, &[1, 2]),
        (&[3, 5, 7], 1, &[1, 4]),
        (&[2, 4, 3, 130], 2, &[2, 1]),
    ];
    for granularity in GRANULARITIES {
        let has_tall_blocks = matches!(granularity, Group128x1 | Block128x128);
        for &(shape, axis, sizes) in on_blocks
            .iter()
            .chain(anywhere.iter().filter(|_| !has_tall_blocks))
        {
            let what = format!("{shape:?} scaled {granularity}, on axis {axis}");
            let whole = sample(device, granularity, shape, 1);
            let (parts, all) = (whole.split(axis, sizes)?, pairs(&whole));
            let (inner, mut start) = (shape[axis + 1..].iter().product::<usize>(), 0);
            assert_eq!(parts.len(), sizes.len());
            for (part, size) in parts.iter().zip(sizes) {
                let is_inside =
                    |index: &usize| (start..start + size).contains(&(index / inner % shape[axis]));
                let expected = (0..all.len()).filter(is_inside).map(|index| all[index]);
                assert!(pairs(part).into_iter().eq(expected), "{what}, from {start}");
                start += size;
            }
            let joined = ScaledTensor::concat(&parts, axis)?;
            assert_eq!(joined.shape(), whole.shape(), "{what}");
            assert!(
                joined.codes().to_vec::<u8>()? == whole.codes().to_vec::<u8>()?,
                "{what}"
            );
            assert!(
                download(joined.scales()) == download(whole.scales()),
                "{what}"
            );
        }
    }
    Ok(())
}

fn an_empty_tensor_may_have_long_axes(device: &Device) -> Result<()> {
    const LONG: usize = 1 << 30;
    let whole = ScaledTensor::zeros(device, Format::E4M3, [LONG, LONG, 0], PerTensor, DType::F32)?;
    let parts = whole.split(1, &[1, LONG - 1])?;
    assert_eq!(parts[1].shape(), [LONG, LONG - 1, 0]);
    assert_eq!(ScaledTensor::concat(&parts, 1)?.shape(), whole.shape());
    Ok(())
}

fn cuts_must_fall_between_scales(device: &Device) {
    let by_1x128 = sample(device, Group1x128, &[2, 200], 2);
    let words = ["split", "1×128", "ends at 100"];
    assert_error(by_1x128.split(1, &[100, 100]), InvalidArgument, &words);
    let words = ["concat", "1×128", "ends at 200"];
    assert_error(
        ScaledTensor::concat([&by_1x128; 2], 1),
        InvalidArgument,
        &words,
    );
    assert_error(
        by_1x128.split(2, &[2]),
        InvalidArgument,
        &["`axis`", "2×200"],
    );
    assert_error(
        by_1x128.split(0, &[1]),
        InvalidArgument,
        &["`sizes`", "[1]"],
    );
    assert_error(
        by_1x128.split(0, &[usize::MAX, 3]),
        InvalidArgument,
        &["`sizes`"],
    );

    let blocks = sample(device, Block128x128, &[4, 64, 8], 3);
    assert_error(
        blocks.split(0, &[1, 3]),
        InvalidArgument,
        &["128×128", "ends at 1"],
    );
    assert_error(
        blocks.split(1, &[32, 32]),
        Unsupported,
        &["`axis`", "first or the last"],
    );
}

fn parts_must_be_alike(device: &Device) -> Result<()> {
    let refused = |parts: [&ScaledTensor; 2], axis, words: &[&str]| {
        assert_error(ScaledTensor::concat(parts, axis), InvalidArgument, words);
    };
    for (granularity, axis) in [(PerTensor, 0), (PerRow, 1), (FirstAxis, 0)] {
        let [one, other] = [4, 5].map(|seed| sample(device, granularity, &[4, 6], seed));
        refused([&one, &other], axis, &["`parts[1]`", "equal scales"]);
    }
    let zeros = |format, shape: &[usize], granularity, original| {
        ScaledTensor::zeros(device, format, shape, granularity, original)
    };
    let (e4m3, bf16) = (Format::E4M3, DType::BF16);
    let first = zeros(e4m3, &[4, 6], PerTensor, bf16)?;
    for (other, words) in [
        (
            zeros(Format::E5M2, &[4, 6], PerTensor, bf16)?,
            ["E4M3", "E5M2"],
        ),
        (
            zeros(e4m3, &[4, 6], PerRow, bf16)?,
            ["per tensor", "per row"],
        ),
        (
            zeros(e4m3, &[4, 6], PerTensor, DType::F32)?,
            ["bf16", "f32"],
        ),
        (zeros(e4m3, &[4, 7], PerTensor, bf16)?, ["4×6", "4×7"]),
        (zeros(e4m3, &[], PerTensor, bf16)?, ["4×6", "a scalar"]),
    ] {
        refused([&first, &other], 0, &words);
    }
    let nothing: [ScaledTensorRef; 0] = [];
    assert_error(
        ScaledTensor::concat(nothing, 0),
        InvalidArgument,
        &["empty"],
    );
    Ok(())
}

fn a_slice_of_rows_keeps_its_scales(device: &Device) -> Result<()> {
    for granularity in GRANULARITIES {
        let x = sample(device, granularity, &[300, 5], 6);
        for rows in [0..128, 128..300, 300..300] {
            let expected = &pairs(&x)[rows.start * 5..rows.end * 5];
            assert!(
                pairs(x.view().slice_rows(rows)?) == expected,
                "{granularity}"
            );
        }
    }
    let blocks = sample(device, Block128x128, &[300, 5], 7);
    let words = ["slice_rows", "multiples of 128", "0..200"];
    assert_error(blocks.view().slice_rows(..200), InvalidArgument, &words);
    let cube = sample(device, FirstAxis, &[3, 5, 7], 8);
    assert_error(
        cube.view().slice_rows(..5),
        Unsupported,
        &["first axis", "3×5×7"],
    );
    Ok(())
}
