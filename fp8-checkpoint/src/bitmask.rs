//! The 2:4 sparse weights of older compressed-tensors models.

use safetensors::Dtype;

use crate::RawTensor;
use crate::Result;
use crate::error::{bail, ensure};

/// Checks the three tensors that stand for one weight, and returns that weight's shape.
pub fn dense_shape(kept: RawTensor, mask: RawTensor, shape: RawTensor) -> Result<[usize; 2]> {
    let (Dtype::I64, ([rows, cols], [])) = (shape.dtype, shape.bytes.as_chunks()) else {
        bail!("`{}` must hold two I64 values", shape.name);
    };
    let [rows, cols] = [rows, cols].map(|bytes| u64::from_le_bytes(*bytes) as usize);
    ensure!(
        cols.is_multiple_of(4) && kept.shape == [rows, cols / 2],
        "`{}` is {:?}, which is not half of a 2:4 weight of [{rows}, {cols}]",
        kept.name,
        kept.shape
    );
    let expected = [rows, cols.div_ceil(8)];
    ensure!(
        mask.dtype == Dtype::U8 && mask.shape == expected,
        "`{}` is {} {:?}, but it must be U8 {expected:?}",
        mask.name,
        mask.dtype,
        mask.shape
    );
    Ok([rows, cols])
}

/// One row with its zeros put back. A mask's lowest bit comes first.
pub fn expand_row(kept: RawTensor, mask: RawTensor, row: usize) -> Result<Vec<u8>> {
    let (half, mask_width) = (kept.shape[1], mask.shape[1]);
    let bits = &mask.bytes[row * mask_width..][..mask_width];
    let places = (0..2 * half).filter(|col| bits[col / 8] >> (col % 8) & 1 == 1);
    let marked = places.clone().count();
    ensure!(
        marked == half,
        "`{}` marks {marked} values in row {row}, but {half} are stored",
        mask.name
    );
    let mut dense = vec![0; 2 * half];
    for (col, &code) in places.zip(&kept.bytes[row * half..]) {
        dense[col] = code;
    }
    Ok(dense)
}
