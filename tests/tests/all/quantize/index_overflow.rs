//! Tensors of more than 2³¹ elements.

use fp8_ops::DType::F16;
use fp8_ops::Format::E4M3;
use fp8_ops::Granularity::{FirstAxis, Group1x128, PerRow};
use fp8_ops::{
    Device, QuantizeOptions, Result, ScaleRule, ScaledTensor, Tensor, Workspace, count_codes,
    dequantize, f16, padded_group_cols, quantize, quantize_grouped_into,
    quantize_grouped_workspace_size, quantize_scatter_into, quantize_with,
};
use fp8_tests::{Random, download, on_each_device, on_gpu};

use super::model::{self, Blocks, Rule};
use super::{GRANULARITIES, assert_same};

on_each_device!(large_tensors_exceed_32_bit_indices);
on_gpu!(large_groups_exceed_32_bit_indices);

const ROWS: usize = 524289;
const COLS: usize = 4096;

/// All rows but the last are zeros, which cost the host no memory. Also returns that last row.
fn input(device: &Device) -> Result<(Tensor, Vec<f32>)> {
    let last_row = model::round_to(F16, &Random::new(18).normal(COLS));
    let mut x = Tensor::zeros(device, F16, [ROWS, COLS])?;
    let halves = Vec::from_iter(last_row.iter().copied().map(f16::from_f32));
    x.view_mut()
        .slice_rows(ROWS - 1..)?
        .copy_from_slice(&halves)?;
    Ok((x, last_row))
}

fn large_tensors_exceed_32_bit_indices(device: &Device) -> Result<()> {
    let (x, last_row) = input(device)?;
    let granularities = if device.is_cpu() {
        &[PerRow][..]
    } else {
        &GRANULARITIES
    };
    for &granularity in granularities {
        let blocks = Blocks::new(granularity, &[1, COLS]);
        let multipliers = Rule::default().multipliers(&blocks.amax(&last_row), E4M3);
        let expected = model::round_to(
            E4M3.into(),
            &blocks.apply(&last_row, &multipliers, |value, by| value * by),
        );

        let xq = quantize(&x, E4M3, granularity)?;
        let scales = download(xq.scales().slice_rows(xq.scales().rows() - 1..)?);
        assert_same(
            &format!("last row {granularity}"),
            &download(xq.codes().slice_rows(ROWS - 1..)?),
            &expected,
        );
        assert_same(
            &format!("last scales {granularity}"),
            &scales,
            &Vec::from_iter(multipliers.iter().map(|by| 1.0 / by)),
        );
        if granularity == FirstAxis {
            let zeros = ((ROWS - 1) * COLS) as u64;
            assert_eq!(
                count_codes(xq.codes())?.to_vec::<u64>()?,
                [zeros, COLS as u64]
            );
            let transposing = QuantizeOptions::new().transpose(true);
            let transposed = quantize_with(&x, E4M3, PerRow, transposing)?;
            assert_same(
                "last column",
                &download(transposed.codes().slice_cols(ROWS - 1..)?),
                &expected,
            );
            let back = dequantize(&xq)?;
            assert_same(
                "dequantized",
                &download(back.view().slice_rows(ROWS - 1..)?),
                &last_row,
            );
        }
    }
    Ok(())
}

/// The last row is a group by itself, so each of its values has its own scale once transposed.
fn large_groups_exceed_32_bit_indices(device: &Device) -> Result<()> {
    let ((x, last_row), stream, rule) = (input(device)?, device.default_stream(), ScaleRule::new());
    let last = x.view().slice_rows(ROWS - 1..)?;
    let expected = download(quantize(last, E4M3, PerRow)?.codes());
    let mut out = ScaledTensor::zeros(device, E4M3, [ROWS, COLS], PerRow, F16)?;
    let destination = Tensor::from_slice(device, &[ROWS as i32 - 1], [1, 1])?;
    quantize_scatter_into(&stream, last, &destination, rule, &mut out)?;
    assert_same(
        "scattered",
        &download(out.codes().slice_rows(ROWS - 1..)?),
        &expected,
    );

    let offsets = Tensor::from_slice(device, &[ROWS as i32 - 1, ROWS as i32], [2])?;
    let mut out = ScaledTensor::zeros(device, E4M3, [ROWS, COLS], PerRow, F16)?;
    let mut transposed = ScaledTensor::zeros(
        device,
        E4M3,
        [COLS, padded_group_cols(ROWS, 2)],
        Group1x128,
        F16,
    )?;
    let workspace = &mut Workspace::new(
        device,
        quantize_grouped_workspace_size(device, [ROWS, COLS], 2)?,
    )?;
    quantize_grouped_into(
        &stream,
        &x,
        &offsets,
        rule,
        Some(out.view_mut()),
        &mut transposed,
        workspace,
    )?;
    assert_same(
        "last row",
        &download(out.codes().slice_rows(ROWS - 1..)?),
        &expected,
    );
    let first = ROWS - 1 + 128;
    let largest = Vec::from_iter(last_row.iter().map(|&value| {
        if value == 0.0 {
            value
        } else {
            448f32.copysign(value)
        }
    }));
    assert_same(
        "last group",
        &download(transposed.codes().slice_cols(first..=first)?),
        &largest,
    );
    Ok(())
}
