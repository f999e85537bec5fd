//! Transposing.

use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::Format::{E4M3, E5M2};
use fp8_ops::Granularity::{FirstAxis, PerRow, PerTensor};
use fp8_ops::{DType, Device, MatmulOptions, Result, ScaledTensor, quantize, scaled_mm};
use fp8_tests::{Random, assert_error, download, on_each_device, oracle, sqnr, upload};

use super::{pairs, sample};
use crate::quantize::{GRANULARITIES, model};

on_each_device!(
    the_scaled_axis_moves_with_the_data,
    a_weight_quantized_as_k_by_n_multiplies,
    the_output_must_be_the_transpose
);

fn the_scaled_axis_moves_with_the_data(device: &Device) -> Result<()> {
    for granularity in GRANULARITIES {
        for [rows, cols] in [[130, 259], [6, 6], [0, 3]] {
            let x = sample(device, granularity, &[rows, cols], 1);
            let (before, turned) = (pairs(&x), x.transpose()?);
            let expected = (0..rows * cols).map(|index| before[index % rows * cols + index / rows]);
            assert_eq!(turned.shape(), [cols, rows]);
            assert!(pairs(&turned).into_iter().eq(expected), "{granularity}");

            let mut back = sample(device, granularity, &[rows, cols], 2);
            (turned.view()).transpose_into(&device.default_stream(), &mut back)?;
            assert!(pairs(&back) == before, "{granularity}, and back");
        }
    }
    Ok(())
}

fn a_weight_quantized_as_k_by_n_multiplies(device: &Device) -> Result<()> {
    let (sizes @ [m, n, k], mut random) = ([24, 40, 64], Random::new(3));
    let (a, b) = (random.normal(m * k), random.normal(k * n));
    let exact = oracle::product(&a, &model::transpose(&b, [k, n]), sizes);
    let exact = Vec::from_iter(exact.into_iter().map(|(sum, _)| sum));
    let a = quantize(&upload(device, &a, DType::F32, [m, k]), E4M3, PerRow)?;
    for granularity in [PerTensor, FirstAxis] {
        let b = quantize(&upload(device, &b, DType::F32, [k, n]), E4M3, granularity)?;
        let out = scaled_mm(&a, &b.transpose()?, &MatmulOptions::new(DType::F32))?;
        let quality = sqnr(&exact, &download(&out));
        assert!(quality >= 25.0, "{granularity}: {quality} dB");
    }
    Ok(())
}

fn the_output_must_be_the_transpose(device: &Device) -> Result<()> {
    let (x, stream) = (sample(device, PerRow, &[4, 6], 4), device.default_stream());
    for (format, shape, granularity, words) in [
        (
            E4M3,
            [6, 4],
            PerRow,
            ["transpose", "must be scaled along the first axis"],
        ),
        (E4M3, [4, 6], FirstAxis, ["6×4", "4×6"]),
        (E5M2, [6, 4], FirstAxis, ["E4M3", "E5M2"]),
    ] {
        let mut out = ScaledTensor::zeros(device, format, shape, granularity, DType::F32)?;
        assert_error(
            x.view().transpose_into(&stream, &mut out),
            InvalidArgument,
            &words,
        );
        assert_eq!(pairs(&out), [[0.0; 2]; 24]);
    }
    let cube = sample(device, PerRow, &[3, 5, 7], 5);
    assert_error(cube.transpose(), InvalidArgument, &["matrix", "3×5×7"]);
    Ok(())
}
