//! Pruning, and the check of the pattern.

use fp8_ops::{DType, Device, Result, Tensor};
use fp8_sparse::{find_violation, prune, prune_by_scores, prune_into};
use fp8_tests::matmul::{Frame, assert_same};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device, on_gpu, upload};

use super::{largest_of, prune_by_definition};

on_each_device!(
    pruning_follows_its_definition_at_any_layout,
    scores_are_signed_and_ties_go_left,
    the_check_knows_every_pattern_of_zeros,
    the_check_finds_the_first_of_many,
    empty_matrices_are_sparse,
);
on_gpu!(a_large_matrix_is_pruned_and_checked_to_its_end);

const DTYPES: [DType; 7] = {
    use DType::*;
    [F32, F16, BF16, E4M3, E5M2, E4M3Fnuz, E5M2Fnuz]
};

/// Normal values, mixed with ties and with each special value.
fn awkward(random: &mut Random, len: usize) -> Vec<f32> {
    const SPECIAL: [f32; 8] = [
        0.0,
        -0.0,
        1.0,
        -1.0,
        1e-40,
        f32::NAN,
        f32::INFINITY,
        -f32::INFINITY,
    ];
    let values = random.normal(len).into_iter();
    values
        .map(|value| {
            if random.coin() {
                value
            } else {
                random.pick(&SPECIAL)
            }
        })
        .collect()
}

fn pruning_follows_its_definition_at_any_layout(device: &Device) -> Result<()> {
    let (mut random, stream) = (Random::new(1), device.default_stream());
    for dtype in DTYPES {
        for (cols, left) in [(4, 0), (20, 1), (64, 16), (1368, 0), (1368, 3)] {
            let rows = random.size(1..=9);
            let [x_frame, scores_frame, out_frame] =
                [4, 1, 8].map(|right| Frame::new([rows, cols], left, right));
            let whole_x = x_frame.upload(device, &awkward(&mut random, rows * cols), dtype);
            let scores_dtype = random.pick(&HIGH_PRECISION);
            let whole_scores =
                scores_frame.upload(device, &awkward(&mut random, rows * cols), scores_dtype);
            let (x, scores) = (x_frame.view(&whole_x), scores_frame.view(&whole_scores));
            let by_scores = prune_by_definition(&download(x), &download(scores));

            for (scores, expected) in [(None, largest_of(x)), (Some(scores), by_scores)] {
                let mut out = out_frame.blank(device, dtype);
                prune_into(&stream, x, scores, out_frame.view_mut(&mut out))?;
                let context = format!("{x:?} from column {left}, by {scores:?}");
                assert_same(
                    &download(&out),
                    &out_frame.around(&expected),
                    out_frame.width,
                    &context,
                );
                assert_eq!(
                    find_violation(&stream, out_frame.view(&out))?,
                    None,
                    "{context}"
                );
            }
        }
    }
    Ok(())
}

fn scores_are_signed_and_ties_go_left(device: &Device) -> Result<()> {
    let tensor = |values: &[f32]| upload(device, values, DType::F32, [2, 1, 4]);
    let x = tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, -5.0, 5.0, -5.0]);
    let scores = tensor(&[-9.0, -0.0, 0.0, 0.0, -1.0, -3.0, -2.0, f32::NAN]);
    assert_eq!(
        download(&prune(&x)?),
        [0.0, 0.0, 3.0, 4.0, 5.0, -5.0, 0.0, 0.0]
    );
    let pruned = prune_by_scores(&x, &scores)?;
    assert_eq!(download(&pruned), [0.0, 2.0, 3.0, 0.0, 5.0, 0.0, 0.0, -5.0]);
    assert_eq!(pruned.shape(), [2, 1, 4]);
    Ok(())
}

fn the_check_knows_every_pattern_of_zeros(device: &Device) -> Result<()> {
    let stream = device.default_stream();
    for (dtype, non_zero) in DTYPES
        .into_iter()
        .flat_map(|dtype| [(dtype, -0.5), (dtype, f32::NAN)])
    {
        // Row `mask` is −0 except in its last group of four, which has a non-zero for each set bit.
        let value = |mask: usize, col: usize| {
            if (mask << 16) >> col & 1 == 1 {
                non_zero
            } else {
                -0.0
            }
        };
        let values: Vec<f32> = (0..16 * 20)
            .map(|index| value(index / 20, index % 20))
            .collect();
        let x = upload(device, &values, dtype, [16, 20]);
        for mask in 0..16usize {
            let found = find_violation(&stream, x.view().slice_rows(mask..=mask)?)?;
            assert_eq!(
                found,
                (mask.count_ones() > 2).then_some([0, 16]),
                "{non_zero} at {mask:04b} in {dtype}"
            );
        }
    }
    Ok(())
}

fn the_check_finds_the_first_of_many(device: &Device) -> Result<()> {
    let mut random = Random::new(2);
    for dtype in DTYPES {
        let [rows, cols] = [random.size(50..=99), 4 * random.size(100..=300)];
        let [row, col] = [random.size(0..=rows - 1), 4 * random.size(0..=cols / 4 - 1)];
        let mut values = vec![1.0; rows * cols];
        random.zero_two_of_four(&mut values[..row * cols + col]);
        let x = upload(device, &values, dtype, [rows, cols]);
        assert_eq!(
            find_violation(&device.default_stream(), &x)?,
            Some([row, col]),
            "{x:?}"
        );
    }
    Ok(())
}

fn empty_matrices_are_sparse(device: &Device) -> Result<()> {
    for shape in [[0, 8], [3, 0]] {
        let x = Tensor::zeros(device, DType::BF16, shape)?;
        assert_eq!(prune_by_scores(&x, &x)?.shape(), shape);
        assert_eq!(find_violation(&device.default_stream(), &x)?, None);
    }
    Ok(())
}

/// It has more than 2³¹ elements, and more chunks than a grid has threads.
fn a_large_matrix_is_pruned_and_checked_to_its_end(device: &Device) -> Result<()> {
    const LAST: usize = 1 << 19;
    const ONE: u8 = 0x38;
    let stream = device.default_stream();
    let mut x = Tensor::zeros(device, DType::E4M3, [LAST + 1, 4096])?;
    x.view_mut()
        .slice_rows(LAST..)?
        .slice_cols(4092..)?
        .copy_from_slice(&[ONE; 4])?;
    assert_eq!(find_violation(&stream, &x)?, Some([LAST, 4092]));

    let pruned = super::with_scales(prune(&x)?, &[1.0], fp8_ops::Granularity::PerTensor);
    fp8_sparse::decompress_into(&stream, &fp8_sparse::compress(&pruned)?, &mut x)?;
    assert_eq!(
        x.view()
            .slice_rows(LAST..)?
            .slice_cols(4092..)?
            .to_vec::<u8>()?,
        [ONE, ONE, 0, 0]
    );
    Ok(())
}
