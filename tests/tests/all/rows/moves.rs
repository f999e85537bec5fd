//! Copies, transposes and indexed writes of plain tensors.

use fp8_ops::DType::{BF16, E4M3, F32, U8, U64};
use fp8_ops::{DType, Device, Result, Tensor};
use fp8_tests::{Random, on_each_device};

use super::{PLACEMENTS, indices, normal};
use crate::quantize::assert_same;
use crate::quantize::guarded::Guarded;
use crate::quantize::model::transpose;

on_each_device!(
    any_layout_copies_and_transposes,
    rows_go_where_their_indices_say,
    every_bit_of_an_integer_moves
);

/// One for each size of element.
const DTYPES: [DType; 3] = [E4M3, BF16, F32];

fn any_layout_copies_and_transposes(device: &Device) -> Result<()> {
    let (mut random, stream) = (Random::new(5), device.default_stream());
    let shapes = [
        [0, 5],
        [5, 0],
        [1, 1],
        [1, 70],
        [70, 1],
        [33, 15],
        [9, 1368],
        [144, 272],
    ];
    for (shape @ [rows, cols], dtype) in shapes
        .into_iter()
        .flat_map(|shape| DTYPES.map(|dtype| (shape, dtype)))
    {
        let values = normal(&mut random, dtype, rows * cols);
        for at in PLACEMENTS {
            let out_at = random.pick(&[at, at, PLACEMENTS[0], PLACEMENTS[2]]);
            let what = format!("{shape:?} of {dtype} from {at:?} to {out_at:?}");
            let x = Guarded::input(device, &values, dtype, &shape, at);
            let mut copy = Guarded::output(device, dtype, &shape, out_at);
            let mut turned = Guarded::output(device, dtype, &[cols, rows], out_at);
            x.view().copy_into(&stream, copy.view_mut())?;
            x.view().transpose_into(&stream, turned.view_mut())?;
            assert_same(&what, &copy.read(&what), &values);
            let what = format!("transposed {what}");
            assert_same(&what, &turned.read(&what), &transpose(&values, shape));
        }
    }
    Ok(())
}

fn rows_go_where_their_indices_say(device: &Device) -> Result<()> {
    const TARGETS: [i32; 7] = [5, -1, 0, 6, i32::MAX, 2, i32::MIN];
    let (mut random, stream) = (Random::new(6), device.default_stream());
    for (cols, dtype) in [1, 15, 1368]
        .into_iter()
        .flat_map(|cols| DTYPES.map(|dtype| (cols, dtype)))
    {
        for (count, rows) in [(7, 7), (7, 1), (0, 0), (0, 1)] {
            let (values, before) = (
                normal(&mut random, dtype, rows * cols),
                normal(&mut random, dtype, 6 * cols),
            );
            let [at, out_at] = [(); 2].map(|()| random.pick(&PLACEMENTS));
            let source = Guarded::input(device, &values, dtype, &[rows, cols], at);
            let mut out = Guarded::input(device, &before, dtype, &[2, 3, cols], out_at);
            let targets = indices(device, &TARGETS[..count], [count]);
            (source.view()).write_rows_into(&stream, &targets, out.view_mut())?;

            let mut expected = before;
            for (row, &target) in TARGETS[..count].iter().enumerate() {
                if (0..6).contains(&target) {
                    expected[target as usize * cols..][..cols]
                        .copy_from_slice(&values[row % rows * cols..][..cols]);
                }
            }
            let what = format!("{rows}×{cols} of {dtype} at {at:?}, to {count} at {out_at:?}");
            assert_same(&what, &out.read(&what), &expected);
        }
    }
    Ok(())
}

fn every_bit_of_an_integer_moves(device: &Device) -> Result<()> {
    let bytes = Vec::from_iter(0..=u8::MAX);
    let twice = (Tensor::from_slice(device, &bytes, [8, 32])?.transpose()?).transpose()?;
    assert_eq!((twice.dtype(), twice.to_vec::<u8>()?), (U8, bytes));

    // As f32, the first is a signalling NaN.
    let words = Tensor::from_slice(device, &[0x7F80_0001, -1, 2, 3], [2, 2])?;
    assert_eq!(words.transpose()?.to_vec::<i32>()?, [0x7F80_0001, 2, -1, 3]);

    let counts = Tensor::from_slice(device, &[u64::MAX, 1 << 40, 3, 4], [2, 2])?;
    let mut table = Tensor::zeros(device, U64, [3, 1])?;
    table.write_rows(&[2, 0], counts.view().slice_cols(1..)?)?;
    assert_eq!(table.to_vec::<u64>()?, [4, 0, 1 << 40]);
    Ok(())
}
