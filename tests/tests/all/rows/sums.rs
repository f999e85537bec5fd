//! Column sums and the weighted combine.

use fp8_ops::DType::{BF16, F32};
use fp8_ops::WriteMode::{Add, Overwrite};
use fp8_ops::{
    Device, Result, Workspace, column_sums, column_sums_into, column_sums_workspace_size,
    combine_rows, combine_rows_into,
};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device, upload};

use super::{PLACEMENTS, indices, normal};
use crate::quantize::guarded::{Guarded, Placement};
use crate::quantize::model::round_to;
use crate::quantize::{assert_each, assert_same};

on_each_device!(
    sums_of_integers_are_exact,
    sums_are_accurate_and_do_not_depend_on_the_layout,
    a_value_that_is_not_finite_spoils_its_own_column,
    a_combine_adds_in_order,
    an_index_out_of_range_adds_nothing
);

fn sum_columns(values: &[f32], cols: usize, term: fn(f32) -> f32) -> Vec<f64> {
    let column = |col| values.iter().skip(col).step_by(cols);
    Vec::from_iter((0..cols).map(|col| column(col).fold(0.0, |sum, &x| sum + f64::from(term(x)))))
}

fn sums_of_integers_are_exact(device: &Device) -> Result<()> {
    let (mut random, stream) = (Random::new(2), device.default_stream());
    let shapes = [
        [0, 24],
        [7, 0],
        [1, 1],
        [17, 15],
        [129, 1368],
        [777, 136],
        [9001, 3],
    ];
    for shape @ [rows, cols] in shapes {
        let values = random.integers(rows * cols, -3..=3);
        let before = random.integers(cols, -9..=9);
        let sums = sum_columns(&values, cols, |x| x);
        for (dtype, at) in HIGH_PRECISION
            .into_iter()
            .flat_map(|dtype| PLACEMENTS.map(|at| (dtype, at)))
        {
            let (mode, to) = (random.pick(&[Overwrite, Add]), random.pick(&HIGH_PRECISION));
            let what = format!("{shape:?} of {dtype} at {at:?}, {mode:?} {to}");
            let x = Guarded::input(device, &values, dtype, &shape, at);
            let mut out = Guarded::input(device, &before, to, &[cols], random.pick(&PLACEMENTS));
            let mut workspace = Workspace::new(device, column_sums_workspace_size(x.view())?)?;
            column_sums_into(&stream, x.view(), mode, out.view_mut(), &mut workspace)?;
            let total = |col: usize| sums[col] as f32 + if mode == Add { before[col] } else { 0.0 };
            let expected = round_to(to, &Vec::from_iter((0..cols).map(total)));
            assert_same(&what, &out.read(&what), &expected);
        }
    }
    Ok(())
}

fn sums_are_accurate_and_do_not_depend_on_the_layout(device: &Device) -> Result<()> {
    let (shape, cols) = ([4, 1025, 40], 40);
    let values = normal(&mut Random::new(3), BF16, shape.iter().product());
    let [exact, magnitude] = [|x| x, f32::abs].map(|term| sum_columns(&values, cols, term));
    let first = download(&column_sums(&upload(device, &values, BF16, shape))?);
    assert_each(
        "sums",
        cols,
        |col| (f64::from(first[col]) - exact[col]).abs() <= 1e-6 * magnitude[col],
        |col| format!("got {}, expected {}", first[col], exact[col]),
    );
    for (dtype, at) in [(BF16, Placement::MISALIGNED), (F32, Placement::STRIDED)] {
        let x = Guarded::input(device, &values, dtype, &shape, at);
        let what = format!("{dtype} at {at:?}");
        assert_same(&what, &download(&column_sums(x.view())?), &first);
    }
    Ok(())
}

fn a_value_that_is_not_finite_spoils_its_own_column(device: &Device) -> Result<()> {
    let mut values = vec![1.0; 600 * 8];
    (values[2], values[599 * 8 + 5]) = (f32::NAN, f32::INFINITY);
    let sums = column_sums(&upload(device, &values, BF16, [600, 8]))?;
    let mut expected = [600.0; 8];
    (expected[2], expected[5]) = (f32::NAN, f32::INFINITY);
    assert_same("sums", &download(&sums), &expected);
    Ok(())
}

fn a_combine_adds_in_order(device: &Device) -> Result<()> {
    let (mut random, stream) = (Random::new(4), device.default_stream());
    let sizes = [
        [0, 2, 5, 8],
        [3, 0, 5, 8],
        [3, 2, 0, 8],
        [3, 2, 5, 0],
        [1, 1, 1, 1],
    ];
    let more = [[7, 3, 9, 15], [14, 8, 40, 1368], [70, 9, 33, 16]];
    for [tokens, terms, count, cols] in sizes.into_iter().chain(more) {
        for (dtype, at) in HIGH_PRECISION
            .into_iter()
            .flat_map(|dtype| PLACEMENTS.map(|at| (dtype, at)))
        {
            let [weights_dtype, to] = [(); 2].map(|()| random.pick(&HIGH_PRECISION));
            let mode = random.pick(&[Overwrite, Add]);
            let values = normal(&mut random, dtype, count * cols);
            let factors = normal(&mut random, weights_dtype, tokens * terms);
            let before = normal(&mut random, to, tokens * cols);
            // A spare column gives the indices a stride.
            let picks = random.integers(tokens * (terms + 1), -1..=count as i32);
            let picks = Vec::from_iter(picks.into_iter().map(|pick| pick as i32));

            let element = |index: usize| {
                let (token, col) = (index / cols, index % cols);
                let start = if mode == Add { before[index] } else { 0.0 };
                (0..terms).fold(start, |sum, term| {
                    let row = usize::try_from(picks[token * (terms + 1) + term]);
                    let value = row.ok().and_then(|row| values.get(row * cols + col));
                    value.map_or(sum, |&x| factors[token * terms + term].mul_add(x, sum))
                })
            };
            let expected = round_to(to, &Vec::from_iter((0..tokens * cols).map(element)));

            let rows = Guarded::input(device, &values, dtype, &[count, cols], at);
            let at_random = random.pick(&PLACEMENTS);
            let weights = Guarded::input(device, &factors, weights_dtype, &[tokens, terms], at);
            let mut out = Guarded::input(device, &before, to, &[tokens, cols], at_random);
            let picks = indices(device, &picks, [tokens, terms + 1]);
            let (rows, picks) = (rows.view(), picks.view().slice_cols(..terms)?);
            combine_rows_into(&stream, rows, picks, weights.view(), mode, out.view_mut())?;
            let what = format!(
                "{tokens}×{terms} {weights_dtype} weights of {count}×{cols} {dtype} at {at:?}, \
                 {mode:?} {to} at {at_random:?}"
            );
            assert_same(&what, &out.read(&what), &expected);
        }
    }
    Ok(())
}

fn an_index_out_of_range_adds_nothing(device: &Device) -> Result<()> {
    let rows = upload(device, &[1.0, 2.0, f32::NAN, f32::NAN], BF16, [2, 2]);
    let picks = indices(device, &[i32::MIN, 0, 2, i32::MAX, -1, 2], [2, 1, 3]);
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    let weights = upload(device, &[nan, 3.0, infinity, nan, nan, nan], F32, [2, 1, 3]);
    let out = combine_rows(&rows, &picks, &weights)?;
    assert_eq!((out.dtype(), &*out.shape()), (BF16, &[2, 1, 2][..]));
    assert_eq!(download(&out), [3.0, 6.0, 0.0, 0.0]);
    Ok(())
}
