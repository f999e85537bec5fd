//! Copying, and writing rows by index.

use fp8_ops::ErrorKind::{InvalidArgument, Unsupported};
use fp8_ops::Granularity::{Block128x128, FirstAxis, Group1x128, PerRow, PerTensor};
use fp8_ops::{DType, Device, Format, Result, ScaledTensor, Tensor, dequantize_into};
use fp8_tests::{assert_error, download, on_each_device, on_gpu, upload};

use super::{pairs, sample};
use crate::quantize::GRANULARITIES;

on_each_device!(
    a_copy_keeps_every_value,
    written_rows_keep_their_values,
    a_failed_write_changes_nothing
);
on_gpu!(a_cache_is_written_inside_a_graph);

/// A sample that has the scales of `model`, if those are shared by all rows.
fn sample_like(model: &ScaledTensor, shape: &[usize], seed: u64) -> Result<ScaledTensor> {
    let (device, granularity) = (model.device(), model.granularity());
    let mut tensor = sample(device, granularity, shape, seed);
    if matches!(granularity, PerTensor | FirstAxis) {
        let (_, mut scales) = tensor.view_mut().into_parts();
        scales.copy_from_slice(&download(model.scales()))?;
    }
    Ok(tensor)
}

fn a_copy_keeps_every_value(device: &Device) -> Result<()> {
    let (shape, stream) = ([2, 70, 131], device.default_stream());
    for granularity in GRANULARITIES {
        let source = sample(device, granularity, &shape, 1);
        let mut out = sample_like(&source, &shape, 2)?;
        source.view().copy_into(&stream, &mut out)?;
        let expected = pairs(&source);
        assert!(pairs(&out) == expected, "{granularity}");

        let mut plain = Tensor::zeros(device, DType::F32, shape)?;
        dequantize_into(&stream, &source, &mut plain)?;
        let values = expected.iter().map(|[code, scale]| code * scale);
        assert!(download(&plain).into_iter().eq(values), "{granularity}");
    }
    Ok(())
}

fn written_rows_keep_their_values(device: &Device) -> Result<()> {
    const COLS: usize = 131;
    for granularity in [PerTensor, FirstAxis, PerRow, Group1x128] {
        for rows in [3, 1] {
            let mut cache = sample(device, granularity, &[8, COLS], 3);
            let source = sample_like(&cache, &[rows, COLS], 4)?;
            let (mut expected, new, targets) = (pairs(&cache), pairs(&source), [7, 0, 4]);
            for (row, target) in targets.into_iter().enumerate() {
                expected[target * COLS..][..COLS]
                    .copy_from_slice(&new[row % rows * COLS..][..COLS]);
            }
            cache.write_rows(&targets, &source)?;
            assert!(pairs(&cache) == expected, "{rows} rows, {granularity}");
        }
    }
    Ok(())
}

fn a_failed_write_changes_nothing(device: &Device) -> Result<()> {
    let stream = device.default_stream();
    for granularity in [PerTensor, FirstAxis, PerRow] {
        let mut cache = sample(device, granularity, &[2, 16], 5);
        let (before, good) = (pairs(&cache), sample_like(&cache, &[2, 16], 6)?);
        let e5m2 = ScaledTensor::zeros(device, Format::E5M2, [2, 16], granularity, DType::F32)?;
        let mut faults = vec![
            (e5m2, ["E4M3", "E5M2"]),
            (sample(device, Group1x128, &[2, 16], 7), ["`out`", "1×128"]),
            (sample(device, granularity, &[3, 16], 8), ["2×16", "3×16"]),
        ];
        if granularity != PerRow {
            faults.push((
                sample(device, granularity, &[2, 16], 9),
                ["`source`", "equal scales"],
            ));
        }
        for (source, words) in &faults {
            assert_error(cache.write_rows(&[1, 0], source), InvalidArgument, words);
            assert_error(
                source.view().copy_into(&stream, &mut cache),
                InvalidArgument,
                words,
            );
        }
        assert_error(
            cache.write_rows(&[0, 2], &good),
            InvalidArgument,
            &["`indices[1]`"],
        );

        let plain = upload(device, &[1.0; 16], DType::BF16, [16]);
        let (first, (codes, _)) = (
            Tensor::from_slice(device, &[0], [1])?,
            cache.view_mut().into_parts(),
        );
        let mixed = plain.view().write_rows_into(&stream, &first, codes);
        assert_error(mixed, InvalidArgument, &["E4M3", "bf16"]);
        assert!(pairs(&cache) == before, "{granularity}");
    }
    let [mut blocks, row] = [2, 1].map(|rows| sample(device, Block128x128, &[rows, 16], 10));
    assert_error(blocks.write_rows(&[0], &row), Unsupported, &["128×128"]);
    Ok(())
}

fn a_cache_is_written_inside_a_graph(device: &Device) -> Result<()> {
    let (mut cache, keys) = (
        sample(device, PerRow, &[4, 2, 64], 11),
        sample(device, PerRow, &[2, 64], 12),
    );
    let mut slots = Tensor::from_slice(device, &[0, 0], [2])?;
    let graph = device.capture(|stream| keys.view().write_rows_into(stream, &slots, &mut cache))?;
    let (mut expected, new) = (pairs(&cache), pairs(&keys));
    for slot in [6, 1] {
        slots.copy_from_slice(&[-1, slot as i32])?;
        graph.launch(&device.default_stream())?;
        expected[slot * 64..][..64].copy_from_slice(&new[64..]);
        assert!(pairs(&cache) == expected, "slot {slot}");
    }

    let mut shared = sample(device, PerTensor, &[8, 64], 13);
    let keys = sample_like(&shared, &[2, 64], 14)?;
    let compared =
        device.capture(|stream| keys.view().write_rows_into(stream, &slots, &mut shared));
    assert_error(
        compared,
        Unsupported,
        &["write_rows", "capture", "codes alone"],
    );
    Ok(())
}
