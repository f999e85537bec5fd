//! Tensors of more than 2³¹ elements.

use fp8_ops::DType::{BF16, F16, F32};
use fp8_ops::{Device, Overflow, Result, Tensor, cast, column_sums, combine_rows};
use fp8_tests::{Random, download, on_gpu, upload};

use super::indices;

on_gpu!(large_tensors_exceed_32_bit_indices);

fn large_tensors_exceed_32_bit_indices(device: &Device) -> Result<()> {
    const LAST: usize = 524288;
    const COLS: usize = 4096;
    let row = Random::new(7).integers(COLS, 1..=100);
    let mut x = Tensor::zeros(device, F16, [LAST + 1, COLS])?;
    x.write_rows(&[LAST], &upload(device, &row, F16, [COLS]))?;
    assert_eq!(download(x.view().slice_rows(LAST..)?), row);
    assert_eq!(download(&column_sums(&x)?), row);

    let (last, one) = (
        indices(device, &[LAST as i32], [1]),
        upload(device, &[1.0], F32, [1]),
    );
    assert_eq!(download(&combine_rows(&x, &last, &one)?), row);
    assert_eq!(download(x.transpose()?.view().slice_cols(LAST..)?), row);

    let mut copy = cast(&x, BF16, Overflow::default())?;
    assert_eq!(download(copy.view().slice_rows(LAST..)?), row);
    let stream = device.default_stream();
    (x.view()).copy_into(&stream, copy.view_mut().reinterpret(F16)?)?;
    assert_eq!(
        download(copy.view().reinterpret(F16)?.slice_rows(LAST..)?),
        row
    );
    Ok(())
}
