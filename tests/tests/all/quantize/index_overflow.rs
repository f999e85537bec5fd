//! Tensors of more than 2³¹ elements.

use fp8_ops::DType::F16;
use fp8_ops::Format::E4M3;
use fp8_ops::Granularity::{FirstAxis, PerRow};
use fp8_ops::{
    Device, QuantizeOptions, Result, Tensor, count_codes, dequantize, f16, quantize, quantize_with,
};
use fp8_tests::{Random, download, on_each_device};

use super::model::{self, Blocks, Rule};
use super::{GRANULARITIES, assert_same};

on_each_device!(large_tensors_exceed_32_bit_indices);

/// All rows but the last are zeros, which cost the host no memory.
fn large_tensors_exceed_32_bit_indices(device: &Device) -> Result<()> {
    const ROWS: usize = 524289;
    const COLS: usize = 4096;
    let last_row = model::round_to(F16, &Random::new(18).normal(COLS));
    let mut x = Tensor::zeros(device, F16, [ROWS, COLS])?;
    let halves = Vec::from_iter(last_row.iter().copied().map(f16::from_f32));
    x.view_mut()
        .slice_rows(ROWS - 1..)?
        .copy_from_slice(&halves)?;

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
