//! The gradients of `combine_rows`.

use fp8_ops::DType::{BF16, F32};
use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::{DType, Device, Result, Tensor, combine_rows_backward_into};
use fp8_tests::matmul::{Mismatch, assert_same};
use fp8_tests::{HIGH_PRECISION, Random, assert_error, download, on_each_device, oracle, upload};

use super::{indices, normal};
use crate::quantize::model::round_to;

on_each_device!(both_gradients_are_right, each_fault_is_named);

/// Rows that no index names hold NaN, and so do the weights of dropped choices.
fn both_gradients_are_right(device: &Device) -> Result<()> {
    const UNTOUCHED: f32 = 7.0;
    let (tokens, terms, count, random) = (13, 3, 41, &mut Random::new(0));
    let picks = Vec::from_iter((0..tokens * terms).map(|choice| match choice % 7 {
        2 => -1,
        5 => count as i32,
        _ => (choice * 5 % count) as i32,
    }));
    let choice_of = |row: usize| picks.iter().position(|&pick| pick == row as i32);
    let row_of = |choice: usize| (0..count).find(|&row| picks[choice] == row as i32);
    let mut weights = normal(random, BF16, picks.len());
    (0..picks.len())
        .filter(|&choice| row_of(choice).is_none())
        .for_each(|choice| weights[choice] = f32::NAN);

    for (dtype, cols) in HIGH_PRECISION
        .into_iter()
        .flat_map(|dtype| [1, 15, 256, 1368].map(|cols| (dtype, cols)))
    {
        let grad_out = normal(random, dtype, tokens * cols);
        let mut rows = normal(random, dtype, count * cols);
        let mut grad_rows = vec![UNTOUCHED; rows.len()];
        for (index, gradient) in grad_rows.iter_mut().enumerate() {
            match choice_of(index / cols) {
                Some(choice) => {
                    *gradient = weights[choice] * grad_out[choice / terms * cols + index % cols]
                }
                None => rows[index] = f32::NAN,
            }
        }
        let dot = |choice: usize| {
            let of_row = |row: usize| {
                oracle::dot(
                    &grad_out[choice / terms * cols..][..cols],
                    &rows[row * cols..][..cols],
                )
            };
            row_of(choice).map_or((0.0, 0.0), of_row)
        };
        let (dots, magnitudes): (Vec<f64>, Vec<f64>) = (0..picks.len()).map(dot).unzip();

        for (wants_rows, wants_weights) in [(true, true), (true, false), (false, true)] {
            let mut got_rows = upload(device, &vec![UNTOUCHED; rows.len()], dtype, [count, cols]);
            let mut got_weights =
                upload(device, &vec![UNTOUCHED; picks.len()], F32, [tokens, terms]);
            combine_rows_backward_into(
                &device.default_stream(),
                &upload(device, &grad_out, dtype, [tokens, cols]),
                &upload(device, &rows, dtype, [count, cols]),
                &indices(device, &picks, [tokens, terms]),
                &upload(device, &weights, BF16, [tokens, terms]),
                wants_rows.then(|| got_rows.view_mut()),
                wants_weights.then(|| got_weights.view_mut()),
            )?;
            if wants_rows {
                assert_same(
                    &download(&got_rows),
                    &round_to(dtype, &grad_rows),
                    cols,
                    dtype,
                );
            }
            let mismatch = Mismatch::find(&download(&got_weights), &dots, terms, |index| {
                1e-6 * magnitudes[index]
            });
            if let Some(mismatch) = mismatch.filter(|_| wants_weights) {
                panic!("{mismatch}, for {cols} columns of {dtype}");
            }
        }
    }
    Ok(())
}

fn each_fault_is_named(device: &Device) -> Result<()> {
    type Argument = (DType, [usize; 2]);
    let zeros = |(dtype, shape): Argument| Tensor::zeros(device, dtype, shape).expect("it fits");
    let good = [(BF16, [4, 6]), (BF16, [9, 6]), (F32, [4, 2])];
    let (rows, picks, weights) = (
        zeros(good[1]),
        indices(device, &[-1; 8], [4, 2]),
        zeros(good[2]),
    );
    let faults: [(usize, Argument, &[&str]); 5] = [
        (
            0,
            (F32, [4, 6]),
            &["combine_rows_backward", "`grad_out`", "bf16", "f32"],
        ),
        (0, (BF16, [5, 6]), &["`grad_out`", "4×6", "5×6"]),
        (1, (BF16, [8, 6]), &["`grad_rows`", "9×6", "8×6"]),
        (2, (F32, [4, 3]), &["`grad_weights`", "4×2", "4×3"]),
        (2, (DType::I32, [4, 2]), &["`grad_weights`", "i32"]),
    ];
    for (index, argument, words) in faults {
        let mut arguments = good;
        arguments[index] = argument;
        let [grad_out, mut grad_rows, mut grad_weights] = arguments.map(zeros);
        let outputs = (Some(grad_rows.view_mut()), Some(grad_weights.view_mut()));
        let stream = device.default_stream();
        let result = combine_rows_backward_into(
            &stream, &grad_out, &rows, &picks, &weights, outputs.0, outputs.1,
        );
        assert_error(result, InvalidArgument, words);
    }
    Ok(())
}
