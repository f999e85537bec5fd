//! The quantize that gathers rows by index.

use fp8_ops::DType::{BF16, F16, F32, I32};
use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::Format::E4M3;
use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow};
use fp8_ops::{
    Device, QuantizeOptions, Result, ScaledTensor, Source, Tensor, Workspace, quantize,
    quantize_into, quantize_shape, quantize_with,
};
use fp8_tests::{Random, assert_error, download, on_each_device, on_gpu, upload};

use super::case::{Case, Producer, Target};
use super::guarded::Placement;
use super::layouts::{PLACEMENTS, WIDTHS, random_case, random_size, row_cases};
use super::{ROW_GRANULARITIES, assert_same};

on_each_device!(
    rows_of_every_width_are_gathered,
    one_row_or_none_on_either_side,
    large_gathers,
    random_gathers,
    indices_give_the_leading_axes,
    bad_gathers_are_refused,
);
on_gpu!(a_graph_follows_its_indices);

fn gather(device: &Device, stored_rows: usize, case: Case) {
    let producer = Producer::Gather(stored_rows);
    Case { producer, ..case }.check(device);
}

fn rows_of_every_width_are_gathered(device: &Device) {
    let random = &mut Random::new(27);
    for cols in WIDTHS {
        for case in row_cases(&[4, cols], random.pick(&PLACEMENTS), random) {
            gather(device, 3, case);
        }
    }
}

/// The stride of a matrix of one row does not matter. But a gather's input and output have
/// different numbers of rows, so one having a single row does not make the other's stride
/// irrelevant.
fn one_row_or_none_on_either_side(device: &Device) {
    let random = &mut Random::new(28);
    let odd_stride = Placement { offset: 0, gap: 3 };
    for (stored_rows, shape) in [
        (9, [1, 256]),
        (1, [9, 256]),
        (0, [9, 256]),
        (9, [0, 256]),
        (9, [4, 0]),
    ] {
        for (seed, case) in (0..).zip(row_cases(&shape, Placement::PACKED, random)) {
            let at = odd_stride;
            gather(device, stored_rows, Case { seed, at, ..case });
        }
    }
}

/// Above a million values, each thread of the kernel holds several vectors.
fn large_gathers(device: &Device) {
    for (dtype, granularity) in [(BF16, PerRow), (F16, Group1x128), (F32, PerRow)] {
        let out = Target::new(E4M3, granularity);
        gather(device, 20, Case::new(&[160, 7168], dtype, out));
    }
}

fn random_gathers(device: &Device) {
    for seed in 0..100 {
        let random = &mut Random::new(seed);
        let cols = random_size(random, 3000);
        let shape = [random.size(1..=3), random.size(1..=9), cols];
        let case = random_case(seed, random, &shape, &ROW_GRANULARITIES);
        let planted = random.pick::<&[f32]>(&[&[], &[], &[f32::NAN]]).to_vec();
        gather(device, random.size(1..=12), Case { planted, ..case });
    }
}

fn indices_give_the_leading_axes(device: &Device) -> Result<()> {
    let x = upload(device, &[1.0, 2.0, 4.0, 8.0], F16, [2, 2, 1]);
    let indices = Tensor::from_slice(device, &[3, 0, 4, 2, 2, -1], [2, 3])?;
    let source = Source::gather(&x, &indices);
    assert_eq!(quantize_shape(source, &QuantizeOptions::new())?, [2, 3, 1]);

    let xq = quantize(source, E4M3, PerRow)?;
    assert_eq!(download(xq.codes()), [448.0, 448.0, 0.0, 448.0, 448.0, 0.0]);
    let amax = [8.0f32, 1.0, 1e-12, 4.0, 4.0, 1e-12];
    assert_eq!(download(xq.scales()), amax.map(|amax| 1.0 / (448.0 / amax)));
    Ok(())
}

fn bad_gathers_are_refused(device: &Device) -> Result<()> {
    let x = Tensor::zeros(device, BF16, [6, 40])?;
    let indices = Tensor::zeros(device, I32, [3, 2])?;
    let refused = |result, words: &[&str]| assert_error(result, InvalidArgument, words);
    let per_row = |source| quantize(source, E4M3, PerRow);

    refused(per_row(Source::gather(&x, &x)), &["indices", "i32", "bf16"]);
    let column = indices.view().slice_cols(..1)?;
    refused(per_row(Source::gather(&x, column)), &["indices", "packed"]);
    let codes = Tensor::zeros(device, E4M3.into(), [6, 40])?;
    refused(per_row(Source::gather(&codes, &indices)), &["`x`", "E4M3"]);

    let source = Source::gather(&x, &indices);
    refused(per_row(source.epsilon(0.1)), &["epsilon", "gather"]);
    refused(quantize(source, E4M3, Block128x128), &["gather", "1×128"]);
    let transposing = QuantizeOptions::new().transpose(true);
    let transposed = quantize_with(source, E4M3, PerRow, transposing);
    refused(transposed, &["gather", "transposed"]);

    let mut out = ScaledTensor::zeros(device, E4M3, [6, 40], PerRow, BF16)?;
    let (stream, workspace) = (device.default_stream(), &mut Workspace::new(device, 0)?);
    let written = quantize_into(&stream, source, QuantizeOptions::new(), &mut out, workspace);
    assert_error(written, InvalidArgument, &["`out`", "3×2×40", "6×40"]);
    Ok(())
}

fn a_graph_follows_its_indices(gpu: &Device) -> Result<()> {
    let x = upload(gpu, &Random::new(29).normal(5 * 384), BF16, [5, 384]);
    let mut indices = Tensor::zeros(gpu, I32, [3])?;
    let mut out = ScaledTensor::zeros(gpu, E4M3, [3, 384], Group1x128, BF16)?;
    let workspace = &mut Workspace::new(gpu, 0)?;
    let graph = gpu.capture(|stream| {
        let source = Source::gather(&x, &indices);
        quantize_into(stream, source, QuantizeOptions::new(), &mut out, workspace)
    })?;

    let cpu = Device::cpu();
    for routing in [[4, 0, 2], [1, 5, 1]] {
        indices.copy_from_slice::<i32>(&routing)?;
        graph.launch(&gpu.default_stream())?;
        let (x, indices) = (x.view().to_device(&cpu)?, indices.view().to_device(&cpu)?);
        let expected = quantize(Source::gather(&x, &indices), E4M3, Group1x128)?;
        let what = format!("rows {routing:?}");
        assert_same(&what, &download(out.codes()), &download(expected.codes()));
        assert_same(&what, &download(out.scales()), &download(expected.scales()));
    }
    Ok(())
}
