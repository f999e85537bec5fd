//! Sources whose values are rounded instead of quantized, and sources that are split into heads.

use fp8_ops::DType::{BF16, F16, F32, I32};
use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::Format::E4M3;
use fp8_ops::Granularity::{Block128x128, FirstAxis, PerRow};
use fp8_ops::{
    Activation, DType, Device, Overflow, QuantizeOptions, Result, Source, Tensor, TensorRef, cast,
    cast_into, dequantize_as, quantize, quantize_with,
};
use fp8_tests::{HIGH_PRECISION, Random, assert_error, download, on_each_device, oracle, upload};

use super::{ROW_GRANULARITIES, assert_each, assert_same};

on_each_device!(
    every_source_is_rounded_once,
    large_sources_are_rounded_once,
    heads_of_a_column_slice_are_those_of_a_packed_copy,
    a_scaled_source_is_dequantized,
    sources_that_do_not_fit_are_refused,
);

const ROUND: Overflow = Overflow::Saturate;

fn normal(device: &Device, seed: u64, dtype: DType, shape: &[usize]) -> Tensor {
    let values = Random::new(seed).normal(shape.iter().product());
    upload(device, &values, dtype, shape)
}

/// Casts `source` into the middle of a wider tensor, and compares it with `expected(row, col)`.
#[track_caller]
fn assert_rounded(
    device: &Device,
    source: Source,
    (dtype, [rows, cols]): (DType, [usize; 2]),
    expected: impl Fn(usize, usize) -> f64,
) -> Result<()> {
    let width = cols + 16;
    let mut frame = upload(device, &vec![7.0; rows * width], dtype, [rows, width]);
    let out = frame.view_mut().slice_cols(8..8 + cols)?;
    cast_into(&device.default_stream(), source, ROUND, out)?;
    let half_step = match dtype {
        BF16 => 2f64.powi(-8),
        F16 => 2f64.powi(-11),
        _ => 0.0,
    };
    let got = download(&frame);
    let expected = |index: usize| match (index % width).checked_sub(8) {
        Some(col) if col < cols => expected(index / width, col),
        _ => 7.0,
    };
    let is_right = |index: usize| {
        let exact = expected(index);
        (f64::from(got[index]) - exact).abs() <= exact.abs() * (half_step + 1e-5) + 1e-5
    };
    let describe = |index| format!("got {}, expected {}", got[index], expected(index));
    assert_each(&format!("{source:?}"), got.len(), is_right, describe);
    Ok(())
}

fn check_sources(device: &Device, [from, to]: [DType; 2], [rows, cols]: [usize; 2]) -> Result<()> {
    let tensors = [(1, rows), (2, rows), (3, 1), (4, 1)];
    let tensors = tensors.map(|(seed, rows)| normal(device, seed, from, &[rows, cols]));
    let [xs, ups, weights, biases] = tensors.each_ref().map(download);
    let [x, up, weight, bias] = &tensors;
    let at = |values: &[f32], row: usize, col: usize| f64::from(values[row * cols + col]);
    let moments = |values: &[f32]| {
        let mean = |row: &[f32], power| {
            row.iter().map(|&x| f64::from(x).powi(power)).sum::<f64>() / cols as f64
        };
        Vec::from_iter(values.chunks(cols).map(|row| (mean(row, 1), mean(row, 2))))
    };
    let out = (to, [rows, cols]);

    let of_x = moments(&xs);
    let source = Source::layer_norm(x).weight(weight).bias(bias);
    assert_rounded(device, source, out, |row, col| {
        let (mean, square) = of_x[row];
        let normalized = (at(&xs, row, col) - mean) / (square - mean * mean + 1e-5).sqrt();
        normalized * at(&weights, 0, col) + at(&biases, 0, col)
    })?;
    let source = Source::rms_norm(x).weight(weight).epsilon(0.5);
    assert_rounded(device, source, out, |row, col| {
        at(&xs, row, col) / (of_x[row].1 + 0.5).sqrt() * at(&weights, 0, col)
    })?;
    let sums = Vec::from_iter(xs.iter().zip(&ups).map(|(x, up)| x + up));
    let sums = download(&upload(&Device::cpu(), &sums, from, [rows, cols]));
    let of_sums = moments(&sums);
    assert_rounded(device, Source::rms_norm(x).residual(up), out, |row, col| {
        at(&sums, row, col) / (of_sums[row].1 + 1e-5).sqrt()
    })?;
    for activation in [Activation::Silu, Activation::GeluTanh] {
        assert_rounded(device, Source::gated(x, up, activation), out, |row, col| {
            oracle::activate(activation, at(&xs, row, col)) * at(&ups, row, col)
        })?;
    }
    // The first index is out of range.
    let indices = Vec::from_iter((0..rows).map(|row| (rows - row) as i32));
    let indices = Tensor::from_slice(device, &indices, [rows])?;
    assert_rounded(
        device,
        Source::gather(x, &indices),
        out,
        |row, col| match row {
            0 => 0.0,
            _ => at(&xs, rows - row, col),
        },
    )
}

/// The widths are of rows in a half-warp, in a block, and that cannot be read as vectors.
fn every_source_is_rounded_once(device: &Device) -> Result<()> {
    for from in HIGH_PRECISION {
        for to in HIGH_PRECISION {
            for cols in [64, 576, 131] {
                check_sources(device, [from, to], [3, cols])?;
            }
        }
    }
    Ok(())
}

/// Above a million values, each thread of the kernel holds several vectors.
fn large_sources_are_rounded_once(device: &Device) -> Result<()> {
    check_sources(device, [F32, BF16], [130, 8192])
}

fn heads_of_a_column_slice_are_those_of_a_packed_copy(device: &Device) -> Result<()> {
    for (dtype, tokens, heads, size, start) in [
        (BF16, 5, 3, 64, 576),
        (F32, 1, 8, 128, 8),
        (F16, 37, 2, 256, 0),
        (BF16, 3, 2, 1160, 16),
        (BF16, 4, 3, 20, 3),
        (BF16, 4, 1, 64, 8),
        (BF16, 0, 3, 64, 8),
    ] {
        let qkv = normal(device, 5, dtype, &[tokens, start + 2 * heads * size]);
        let (keys, values) = (start..start + heads * size, start + heads * size..);
        let slices = [qkv.view().slice_cols(keys)?, qkv.view().slice_cols(values)?];
        let shape = [tokens, heads, size];
        let packed = slices.map(|slice| upload(device, &download(slice), dtype, shape));
        let (packed, weight) = (
            packed.each_ref().map(Tensor::view),
            normal(device, 6, F32, &[size]),
        );
        let [split, copied] = [slices, packed].map(|[x, up]: [TensorRef; 2]| {
            let norm = Source::rms_norm(x).weight(&weight);
            [x.into(), Source::silu_mul(x, up), norm]
        });
        for (index, (split, copied)) in split.into_iter().zip(copied).enumerate() {
            let (split, what) = (split.heads(heads), format!("{index} of {shape:?}"));
            let [got, expected] = [cast(split, F32, ROUND)?, cast(copied, F32, ROUND)?];
            assert_eq!(got.shape(), shape);
            if index == 2 && size > 256 {
                // The norm of so long a head sums in another order.
                assert!(
                    oracle::sqnr(&download(&expected), &download(&got)) > 100.0,
                    "{what}"
                );
                continue;
            }
            assert_same(&what, &download(&got), &download(&expected));
            for granularity in ROW_GRANULARITIES {
                let [got, expected] = [split, copied].map(|x| quantize(x, E4M3, granularity));
                let (got, expected) = (got?, expected?);
                assert_eq!(got.scales().shape(), expected.scales().shape());
                assert_same(&what, &download(got.codes()), &download(expected.codes()));
                assert_same(&what, &download(got.scales()), &download(expected.scales()));
            }
        }
    }
    Ok(())
}

fn a_scaled_source_is_dequantized(device: &Device) -> Result<()> {
    let codes = quantize(&normal(device, 7, BF16, &[3, 40]), E4M3, PerRow)?;
    let got = cast(Source::from(&codes), F32, ROUND)?;
    assert_eq!(download(&got), download(&dequantize_as(&codes, F32)?));
    Ok(())
}

fn sources_that_do_not_fit_are_refused(device: &Device) -> Result<()> {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (x, weight, indices) = (
        zeros(BF16, &[2, 48])?,
        zeros(F32, &[48])?,
        zeros(I32, &[2])?,
    );
    let (codes, norm) = (quantize(&x, E4M3, PerRow)?, Source::rms_norm(&x));
    for (source, words) in [
        (norm.heads(0), ["`heads`", "it is 0"]),
        (norm.heads(5), ["`heads`", "48 columns"]),
        (norm.heads(3).weight(&weight), ["`weight`", "of 16"]),
        (norm.heads(3).residual(&x), ["`heads`", "residual"]),
        (Source::gather(&x, &indices).heads(3), ["`heads`", "gather"]),
        (Source::from(&codes).heads(3), ["`heads`", "scaled"]),
        (Source::from(&x).weight(&weight), ["`weight`", "plain"]),
        (Source::gather(codes.codes(), &indices), ["`x`", "E4M3"]),
    ] {
        assert_error(cast(source, F32, ROUND), InvalidArgument, &words);
        assert_error(quantize(source, E4M3, PerRow), InvalidArgument, &words);
    }
    let words = ["RMSNorm", "`quantize`"];
    assert_error(cast(norm, E4M3.into(), ROUND), InvalidArgument, &words);
    let written = cast_into(
        &device.default_stream(),
        norm.heads(3),
        ROUND,
        &mut zeros(F32, &[2, 48])?,
    );
    assert_error(written, InvalidArgument, &["`out`", "2×3×16"]);

    let split = Source::from(&x).heads(3);
    for granularity in [FirstAxis, Block128x128] {
        assert_error(
            quantize(split, E4M3, granularity),
            InvalidArgument,
            &["heads", "per"],
        );
    }
    let mut residual = zeros(BF16, &[2, 48])?;
    for (source, options) in [
        (split, QuantizeOptions::new().transpose(true)),
        (
            norm.heads(3),
            QuantizeOptions::new().residual_in_place(&mut residual),
        ),
    ] {
        assert_error(
            quantize_with(source, E4M3, PerRow, options),
            InvalidArgument,
            &["heads"],
        );
    }
    Ok(())
}
