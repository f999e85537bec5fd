//! The values of the sparse GEMM.

use fp8_ops::{
    Autotuner, DType, Device, Format, Granularity, MatmulOptions, Result, ScaledTensorRef, Tensor,
    quantize,
};
use fp8_sparse::{compress, sparse_mm, sparse_mm_problem, sparse_mm_shape, sparsify};
use fp8_tests::matmul::{
    Data, FORMAT_PAIRS, Frame, GRANULARITY_PAIRS, MODES, Mismatch, Spec, assert_same, with_scales,
};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device, on_gpu, oracle, upload};

use super::{spec, unscaled};

on_each_device!(
    quantized_layers_match_the_product_of_their_codes,
    any_problem_on_small_integers_is_exact,
    precise_accumulation_keeps_ones_beside_a_huge_term,
    an_infinity_in_the_last_panel_stays_infinite,
    a_negative_zero_takes_no_place,
    scales_and_bias_reach_their_own_axes,
    empty_work_gives_nothing_or_the_bias,
    a_row_of_zeros_gives_the_bias,
    the_options_of_the_dense_gemm_apply,
    a_rows_bits_are_the_same_in_a_large_batch,
);
on_gpu!(large_tuning_picks_a_sparse_plan);

fn quantized_layers_match_the_product_of_their_codes(device: &Device) -> Result<()> {
    const SIZES: [[usize; 3]; 6] = [
        [2, 128, 256],
        [3, 128, 256],
        [13, 128, 256],
        [27, 128, 128],
        [33, 128, 64],
        [65, 128, 32],
    ];
    let mut random = Random::new(6);
    for ([m, n, k], batch) in SIZES.into_iter().flat_map(|sizes| [(sizes, 1), (sizes, 4)]) {
        let x = upload(
            device,
            &random.normal(batch * m * k),
            DType::BF16,
            [batch, m, k],
        );
        let mut w = random.uniform(n * k, 1.0, 2.0);
        w.chunks_exact_mut(2)
            .for_each(|pair| pair[random.size(0..=1)] = 0.0);
        let w = upload(device, &w, DType::BF16, [n, k]);
        let bias = upload(device, &random.uniform(n, 0.0, 1.0), DType::BF16, [n]);
        for [x_format, w_format] in FORMAT_PAIRS {
            let xq = quantize(&x, x_format, Granularity::PerRow)?;
            let wq = quantize(&w, w_format, Granularity::PerRow)?;
            let weight = compress(&wq)?;
            let [a, b, a_scales, b_scales, offsets] = [
                xq.codes(),
                wq.codes(),
                xq.scales(),
                wq.scales(),
                bias.view(),
            ]
            .map(download);
            let sums = oracle::product(&a, &b, [batch * m, n, k]);
            for (out, with_bias) in HIGH_PRECISION
                .into_iter()
                .flat_map(|out| [(out, false), (out, true)])
            {
                let options = MatmulOptions::new(out);
                let options = if with_bias {
                    options.bias(&bias)
                } else {
                    options
                };
                let y = sparse_mm(&xq, &weight, &options)?;
                assert_eq!(
                    (y.shape(), y.dtype()),
                    (sparse_mm_shape([batch, m, k], [n, k])?, options.out_dtype())
                );
                assert_eq!(y.shape(), [batch, m, n]);

                let expected: Vec<f64> = (sums.iter().enumerate())
                    .map(|(index, (sum, _))| {
                        let offset = if with_bias { offsets[index % n] } else { 0.0 };
                        sum * f64::from(a_scales[index / n] * b_scales[index % n])
                            + f64::from(offset)
                    })
                    .collect();
                let tolerance = |index: usize| 5e-3 + 1e-2 * expected[index].abs();
                if let Some(mismatch) = Mismatch::find(&download(&y), &expected, n, tolerance) {
                    panic!("{mismatch}\n{x:?} in {x_format} by {w_format}, to {out}");
                }
            }
        }
    }
    Ok(())
}

fn any_problem_on_small_integers_is_exact(device: &Device) -> Result<()> {
    let mut random = Random::new(7);
    for seed in 0..60 {
        let sizes @ [m, n, _] = [
            random.size(1..=150),
            random.size(1..=300),
            32 * random.size(1..=20),
        ];
        let case = Spec {
            formats: random.pick(&FORMAT_PAIRS),
            granularities: random.pick(&GRANULARITY_PAIRS),
            bias: random.pick(&[None, Some(DType::F32), Some(DType::F16), Some(DType::BF16)]),
            seed,
            ..spec(sizes, Data::Integers)
        }
        .on(device);
        let out = random.pick(&HIGH_PRECISION);
        let options = case.options(out).accumulation(random.pick(&MODES));
        let frame = Frame::new([m, n], random.pick(&[0, 1, 8]), random.size(0..=8));
        let mut whole = frame.blank(device, out);
        case.run_into(&options, frame.view_mut(&mut whole))?;
        assert_same(
            &download(&whole),
            &frame.around(&case.rounded(out)),
            frame.width,
            case.describe(&options),
        );
    }
    Ok(())
}

fn precise_accumulation_keeps_ones_beside_a_huge_term(device: &Device) -> Result<()> {
    const K: usize = 16384;
    let mut row = [1.0, 0.0].repeat(K / 2);
    row[..256].fill(0.0);
    row[0] = 256.0;
    let x = unscaled(device, &row, [1, K]);
    let y = sparse_mm(
        &x,
        &compress(&x)?,
        &MatmulOptions::new(DType::F32).batch_invariant(true),
    )?;
    assert_eq!(download(&y), [65536.0 + (K - 256) as f32 / 2.0]);
    Ok(())
}

/// Precise mode takes panels of 128 columns in pairs. If it made up the partner of an odd one by
/// multiplying the same values by zero, an infinity would become NaN.
fn an_infinity_in_the_last_panel_stays_infinite(device: &Device) -> Result<()> {
    const PLAN_STEP: usize = 29;
    const ONE: u8 = 0x3C;
    const INFINITY: u8 = 0x7C;
    let ([m, n], format) = ([40, 72], Format::E5M2);
    for k in [32, 384, 512, 1888] {
        // Row 1 has its infinity in the panel's first group of four, and row 2 in its last.
        let operand = |rows: usize, group: [u8; 4]| -> Result<_> {
            let mut codes = group.repeat(rows * k / 4);
            (codes[k + (k - 1) / 128 * 128], codes[3 * k - 4]) = (INFINITY, INFINITY);
            let codes = Tensor::from_codes(device, &codes, format, [rows, k])?;
            Ok(with_scales(codes, &[1.0], Granularity::PerTensor))
        };
        let x = operand(m, [ONE; 4])?;
        let weight = compress(&operand(n, [ONE, ONE, 0, 0])?)?;
        let expected = Vec::from_iter((0..m * n).map(|index| match (index / n, index % n) {
            (1 | 2, _) | (_, 1 | 2) => f32::INFINITY,
            _ => k as f32 / 2.0,
        }));
        let options = MatmulOptions::new(DType::F32);
        let plans = sparse_mm_problem([m, n, k], [format; 2], &options).plans(device)?;
        let forced = plans.into_iter().step_by(PLAN_STEP);
        for options in forced.map(|plan| options.plan(plan)).chain([options]) {
            let y = download(&sparse_mm(&x, &weight, &options)?);
            assert_same(&y, &expected, n, format_args!("K = {k}, {options:?}"));
        }
    }
    Ok(())
}

fn a_negative_zero_takes_no_place(device: &Device) -> Result<()> {
    let row = |group: [f32; 4]| unscaled(device, &[&group[..], &[0.0; 28]].concat(), [1, 32]);
    let (x, options) = (row([1.0, 2.0, 4.0, 8.0]), MatmulOptions::new(DType::F32));
    let product = |group| sparse_mm(&x, &compress(&row(group))?, &options).map(|y| download(&y)[0]);
    assert_eq!(product([-0.0, 1.0, -0.0, 2.0])?, 18.0);
    assert_eq!(product([-0.0, -0.0, -0.0, 2.0])?, 16.0);
    assert_eq!(product([-0.0; 4])?, 0.0);
    assert!(product([0.0, 0.0, f32::NAN, 1.0])?.is_nan());
    Ok(())
}

fn scales_and_bias_reach_their_own_axes(device: &Device) {
    for side in [32, 128] {
        let case = spec([side; 3], Data::Integers).on(device);
        for mode in MODES {
            case.check(&case.options(DType::F32).accumulation(mode));
        }
    }
}

fn empty_work_gives_nothing_or_the_bias(device: &Device) {
    for sizes in [[0, 16, 32], [4, 0, 32], [4, 16, 0]] {
        let case = spec(sizes, Data::Integers).on(device);
        case.check(&case.options(DType::F32));
    }
}

fn a_row_of_zeros_gives_the_bias(device: &Device) -> Result<()> {
    let rows = upload(
        device,
        &[[0.0; 32], [448.0; 32]].concat(),
        DType::BF16,
        [2, 32],
    );
    let x = quantize(&rows, Format::E4M3, Granularity::PerRow)?;
    let bias = upload(device, &[3.0, 5.0], DType::F32, [2]);
    let y = sparse_mm(
        &x,
        &sparsify(&rows, Format::E4M3)?,
        &MatmulOptions::new(DType::F32).bias(&bias),
    )?;
    assert_eq!(download(&y), [3.0, 5.0, 3.0, 16.0 * 448.0 * 448.0 + 5.0]);
    Ok(())
}

fn the_options_of_the_dense_gemm_apply(device: &Device) -> Result<()> {
    let case = spec([9, 40, 64], Data::Integers).on(device);
    let mut sums = upload(device, &[1.0; 9 * 40], DType::F32, [9, 40]);
    case.run_into(
        &case.options(DType::F32).add_to_output(true),
        sums.view_mut(),
    )?;
    let expected: Vec<f32> = case
        .rounded(DType::F32)
        .iter()
        .map(|value| value + 1.0)
        .collect();
    assert_same(&download(&sums), &expected, 40, "adding to the output");

    let ones = unscaled(device, &[1.0, 0.0].repeat(16), [1, 32]);
    let half = Tensor::from_slice(device, &[0.5f32], [1])?;
    let y = sparse_mm(
        &ones,
        &compress(&ones)?,
        &MatmulOptions::new(DType::E4M3).result_multiplier(&half),
    )?;
    assert_eq!(y.to_vec::<u8>()?, [0x50]);

    let frame = Frame::new([9, 64], 16, 32);
    let padded = frame.upload(device, &download(case.a.codes()), DType::E4M3);
    let a = ScaledTensorRef::from_parts(
        frame.view(&padded),
        case.a.scales(),
        Granularity::PerRow,
        DType::F32,
    )?;
    let options = case.options(DType::F32).overlap(false);
    case.assert_right(
        &download(&sparse_mm(a, &compress(&case.b)?, &options)?),
        &options,
    );
    Ok(())
}

fn a_rows_bits_are_the_same_in_a_large_batch(device: &Device) -> Result<()> {
    const N: usize = 136;
    let case = spec([4096, N, 512], Data::Normal).on(device);
    let weight = compress(&case.b)?;
    for mode in MODES {
        let options = case
            .options(DType::F32)
            .accumulation(mode)
            .batch_invariant(true);
        let among = |rows: usize| -> Result<Vec<f32>> {
            let y = sparse_mm(case.a.view().slice_rows(4096 - rows..)?, &weight, &options)?;
            Ok(download(y.view().slice_rows(rows - 1..)?))
        };
        for rows in [16, 257, 4096] {
            assert_same(
                &among(rows)?,
                &among(1)?,
                N,
                format_args!("among {rows} rows, {mode:?}"),
            );
        }
    }
    Ok(())
}

fn large_tuning_picks_a_sparse_plan(device: &Device) -> Result<()> {
    let (case, tuner) = (
        spec([24, 520, 1056], Data::Integers).on(device),
        Autotuner::new(),
    );
    let options = case.options(DType::BF16).autotuner(&tuner);
    case.check(&options);
    let problem = case.problem(case.spec.sizes, &options);
    let tuned = tuner.plan(device, &problem)?.expect("a GPU has plans");
    assert!(problem.plans(device)?.contains(&tuned), "{tuned}");

    // The sparse choice would be refused for the dense GEMM of the same sizes.
    let dense = fp8_ops::scaled_mm(&case.a, &case.b, &options)?;
    case.assert_right(&download(&dense), &options);
    Ok(())
}
