//! The batched GEMM.

use fp8_ops::{
    Backend, BatchMut, BatchRef, DType, Device, ErrorKind, Format, Granularity, MatmulOptions,
    Result, ScaledBatch, ScaledTensor, Tensor, Workspace, batched_mm, batched_mm_into,
    batched_mm_shape, quantize,
};
use fp8_tests::matmul::{
    Answers, BLOCK_PAIRS, BatchCase, BatchSpec, Data, FORMAT_PAIRS, Frame, GRANULARITY_PAIRS,
    MODES, Routing, SCALINGS, Spec, Values, assert_same,
};
use fp8_tests::{HIGH_PRECISION, Random, assert_error, download, on_each_device, oracle, upload};

on_each_device!(
    each_matrix_has_its_own_scales,
    an_operand_or_the_bias_can_be_shared,
    large_quantized_batches_match_the_unquantized_product,
    scaled_tensors_convert_to_batches,
    matrices_can_be_interleaved,
    matrices_can_lie_at_any_stride,
    the_options_apply_to_every_product,
    empty_work_is_no_error,
    a_large_batch_exceeds_the_limits_of_a_grid,
    batches_must_fit_together,
);

fn batch(count: usize, sizes: [usize; 3]) -> BatchSpec {
    Spec::new(sizes, Data::Integers).routed(Routing::Batched(count))
}

fn each_matrix_has_its_own_scales(device: &Device) -> Result<()> {
    for granularities in GRANULARITY_PAIRS.into_iter().chain(BLOCK_PAIRS) {
        // With M = N = K, a scale applied to the wrong axis gives a wrong result, not an error.
        for sizes in [[1, 17, 16], [48, 48, 48], [70, 136, 272]] {
            let mut spec = batch(3, sizes);
            spec.spec.granularities = granularities;
            let case = spec.on(device);
            case.check(&case.options(DType::F32).backend(Backend::Reference));
            case.check(&case.options(DType::BF16));
            let options = case.options(DType::F32);
            let out = batched_mm(case.a.view(), case.b.view(), &options)?;
            assert_eq!(out.shape(), [3, sizes[0], sizes[1]]);
            case.assert_right(&download(&out), &options);
        }
    }
    Ok(())
}

fn an_operand_or_the_bias_can_be_shared(device: &Device) {
    for granularities in SCALINGS {
        for shared in [
            [true, false, false],
            [false, true, false],
            [false, false, true],
        ] {
            let mut spec = batch(4, [9, 136, 144]);
            (spec.spec.granularities, spec.shared) = (granularities, shared);
            let case = spec.on(device);
            case.check(&case.options(DType::F16));
            case.check(&case.options(DType::F16).backend(Backend::Reference));
        }
    }
}

/// The products of stacked operands.
fn products(a: &Values, b: &Values, count: usize, [m, n]: [usize; 2]) -> Answers {
    Answers::new(Data::Normal, [count * m, n], |row, col| {
        a.dot(row, b, row / m * n + col)
    })
}

fn large_quantized_batches_match_the_unquantized_product(device: &Device) -> Result<()> {
    let random = &mut Random::new(0);
    for corner in 0..16 {
        let choices = [[1, 16], [48, 128], [64, 80], [64, 256]];
        let [count, m, n, k] = std::array::from_fn(|axis| choices[axis][corner >> axis & 1]);
        let [x, w] = [m, n].map(|rows| {
            upload(
                device,
                &random.normal(count * rows * k),
                DType::BF16,
                [count, rows, k],
            )
        });
        let unquantized = products(&Values::plain(&x), &Values::plain(&w), count, [m, n]).exact();
        for formats in FORMAT_PAIRS {
            let a = quantize(&x, formats[0], Granularity::PerTensor)?;
            let b = quantize(&w, formats[1], Granularity::PerTensor)?;
            let answers = products(&Values::scaled(&a), &Values::scaled(&b), count, [m, n]);
            for out in [DType::F16, DType::BF16] {
                let got = download(&batched_mm(&a, &b, &MatmulOptions::new(out))?);
                let context = format!("{count}×{m}×{n}×{k}, {formats:?} to {out}");
                if let Some(mismatch) = answers.mismatch(&got, out) {
                    panic!("{mismatch}\n{context}");
                }
                let cosine = oracle::cosine(&unquantized, &got);
                assert!(cosine > 0.99, "a cosine of {cosine}\n{context}");
            }
        }
    }
    Ok(())
}

fn scaled_tensors_convert_to_batches(device: &Device) -> Result<()> {
    let (random, options) = (&mut Random::new(0), MatmulOptions::new(DType::F32));
    let mut operand = |shape: [usize; 3], granularity| {
        let values = upload(
            device,
            &random.normal(shape.iter().product()),
            DType::F32,
            shape,
        );
        quantize(&values, Format::E4M3, granularity)
    };
    // Blocks may be ragged in a batch of one, and one block may cover several small matrices.
    for (count, n) in [(3, 128), (1, 130), (3, 40)] {
        for [a, b] in SCALINGS {
            let (a, b) = (operand([count, 5, 144], a)?, operand([count, n, 144], b)?);
            let answers = products(&Values::scaled(&a), &Values::scaled(&b), count, [5, n]);
            let got = download(&batched_mm(&a, &b, &options)?);
            if let Some(mismatch) = answers.mismatch(&got, DType::F32) {
                panic!("{mismatch}\n{a:?}\n{b:?}");
            }
        }
    }
    let a = operand([3, 5, 144], Granularity::Group1x128)?;
    let b = operand([3, 130, 144], Granularity::Block128x128)?;
    let words = ["batched_mm", "`b`", "3×130×144", "ScaledBatch::from_parts"];
    assert_error(
        batched_mm(&a, &b, &options),
        ErrorKind::InvalidArgument,
        &words,
    );
    Ok(())
}

/// Turns the values of `[outer, inner, cols]` into those of `[inner, outer, cols]`.
fn swap_axes(values: &[f32], [outer, inner, cols]: [usize; 3]) -> Vec<f32> {
    let row = |index: usize| &values[(index % outer * inner + index / outer) * cols..][..cols];
    (0..outer * inner).flat_map(row).copied().collect()
}

fn multiply_into(
    case: &BatchCase,
    [a, b]: [BatchRef; 2],
    options: &MatmulOptions,
    out: BatchMut,
) -> Result<()> {
    let a = ScaledBatch::from_parts(a, &case.a.scales, case.a.granularity)?;
    let b = ScaledBatch::from_parts(b, &case.b.scales, case.b.granularity)?;
    let stream = case.values.device().default_stream();
    batched_mm_into(&stream, a, b, options, out, &mut Workspace::default())?;
    stream.synchronize()
}

fn matrices_can_be_interleaved(device: &Device) -> Result<()> {
    for [m, n, k] in [[1, 72, 48], [70, 72, 48], [70, 33, 144]] {
        let case = batch(5, [m, n, k]).on(device);
        let [a, b] = [(&case.a, m), (&case.b, n)].map(|(stack, rows)| {
            let codes = swap_axes(&download(&stack.codes), [5, rows, k]);
            upload(device, &codes, DType::E4M3, [rows, 5, k])
        });
        let operands = [BatchRef::interleaved(&a)?, BatchRef::interleaved(&b)?];
        for backend in [Backend::Cutlass, Backend::Reference] {
            let options = case.options(DType::BF16).backend(backend);
            let mut out = Tensor::zeros(device, DType::BF16, [m, 5, n])?;
            multiply_into(&case, operands, &options, BatchMut::interleaved(&mut out)?)?;
            case.assert_right(&swap_axes(&download(&out), [m, 5, n]), &options);
        }
    }
    Ok(())
}

/// Each matrix in a frame of its own, with `gap` more NaN after it. Also returns the batch stride.
fn spread(values: &[f32], count: usize, frame: Frame, gap: usize) -> (Vec<f32>, usize) {
    let framed = |matrix| [frame.around(matrix), vec![f32::NAN; gap]].concat();
    let whole: Vec<f32> = values
        .chunks(values.len() / count)
        .flat_map(framed)
        .collect();
    let stride = whole.len() / count;
    (whole, stride)
}

fn matrices_can_lie_at_any_stride(device: &Device) -> Result<()> {
    const COUNT: usize = 3;
    let ([m, n, k], out_dtype) = ([21, 40, 48], DType::BF16);
    let case = batch(COUNT, [m, n, k]).on(device);
    let inputs = [(&case.a, m), (&case.b, n)].map(|(stack, rows)| {
        let frame = Frame::new([rows, k], 0, 32);
        let (whole, stride) = spread(&download(&stack.codes), COUNT, frame, 16);
        (
            upload(device, &whole, DType::E4M3, [whole.len()]),
            rows,
            frame,
            stride,
        )
    });
    let [a, b] = inputs.each_ref().map(|(whole, rows, frame, stride)| {
        let first = whole.view().slice_cols(..rows * frame.width)?;
        let first = first.reshape([*rows, frame.width])?.slice_cols(..k)?;
        // SAFETY: `whole` holds all the matrices.
        unsafe { BatchRef::from_raw_parts(first, COUNT, *stride) }
    });
    let operands = [a?, b?];
    // TMA stores can take the first of these strides, but not the second.
    for gap in [8, 3] {
        let frame = Frame::new([m, n], 0, 8);
        let (expected, stride) = spread(&case.answers().rounded(out_dtype), COUNT, frame, gap);
        let len = expected.len();
        let mut whole = upload(device, &vec![f32::NAN; len], out_dtype, [len]);
        let first = whole.view_mut().slice_cols(..m * frame.width)?;
        let first = first.reshape([m, frame.width])?.slice_cols(..n)?;
        // SAFETY: `whole` holds all the matrices, and is borrowed mutably.
        let out = unsafe { BatchMut::from_raw_parts(first, COUNT, stride) }?;
        multiply_into(&case, operands, &case.options(out_dtype), out)?;
        assert_same(
            &download(&whole),
            &expected,
            stride,
            format_args!("a gap of {gap}"),
        );
    }
    Ok(())
}

fn the_options_apply_to_every_product(device: &Device) -> Result<()> {
    let case = batch(5, [19, 72, 41]).on(device);
    for mode in MODES {
        for out in HIGH_PRECISION.into_iter().chain([DType::E4M3]) {
            let options = case.options(out).accumulation(mode).pad_k(true);
            case.check(&options);
            case.check(&options.sm_limit(2).batch_invariant(true));
        }
    }
    let options = case.options(DType::F32).pad_k(true).add_to_output(true);
    let once = case.answers().rounded(DType::F32);
    let mut out = upload(device, &once, DType::F32, case.out_sizes());
    case.run_into(&options, out.view_mut())?;
    let twice = Vec::from_iter(once.iter().map(|value| 2.0 * value));
    assert_same(&download(&out), &twice, 72, case.describe(&options));
    Ok(())
}

fn empty_work_is_no_error(device: &Device) -> Result<()> {
    for (count, sizes) in [
        (0, [4, 8, 16]),
        (3, [0, 8, 16]),
        (3, [4, 0, 16]),
        (3, [4, 8, 0]),
    ] {
        for granularities in SCALINGS {
            let mut spec = batch(count, sizes);
            spec.spec.granularities = granularities;
            let case = spec.on(device);
            let options = case.options(DType::F32);
            case.check(&options);
            let out = batched_mm(case.a.view(), case.b.view(), &options)?;
            assert_eq!(out.shape(), [count, sizes[0], sizes[1]]);
        }
    }
    Ok(())
}

fn a_large_batch_exceeds_the_limits_of_a_grid(device: &Device) {
    let case = batch(70_000, [1, 2, 16]).on(device);
    case.check(&case.options(DType::F32));
    if !device.is_cpu() {
        case.check(&case.options(DType::F32).backend(Backend::Reference));
    }
}

/// The faults that the C API's structs cannot express.
fn batches_must_fit_together(device: &Device) -> Result<()> {
    let (invalid, options) = (ErrorKind::InvalidArgument, MatmulOptions::new(DType::F32));
    let zeros = |shape: &[usize]| {
        ScaledTensor::zeros(device, Format::E4M3, shape, Granularity::PerRow, DType::F32)
    };
    let a = zeros(&[3, 4, 16])?;
    for (b, word) in [
        (&[2, 8, 16][..], "as many matrices"),
        (&[1, 8, 16], "as many matrices"),
        (&[3, 8, 32], "K columns"),
        (&[1, 3, 8, 16], "three axes"),
    ] {
        let b = zeros(b)?;
        let words = ["batched_mm", "3×4×16", &b.shape().to_string(), word];
        assert_error(batched_mm(&a, &b, &options), invalid, &words);
    }
    assert_error(batched_mm_shape([4, 16], [8, 16]), invalid, &["three axes"]);

    let floats = |shape: &[usize]| Tensor::zeros(device, DType::F32, shape);
    let bias = floats(&[2, 4])?;
    assert_error(
        batched_mm(&a, &a, &options.bias(&bias)),
        invalid,
        &["`bias`", "3×4", "2×4"],
    );
    for shape in [&[2, 4, 4][..], &[12, 4], &[4, 4]] {
        let (out, workspace) = (&mut floats(shape)?, &mut Workspace::default());
        let refused = batched_mm_into(&device.default_stream(), &a, &a, &options, out, workspace);
        assert_error(refused, invalid, &["`out`", "3×4×4"]);
    }
    for shape in [[2, 4, 1], [3, 1, 1], [3, 1, 4]] {
        let scales = floats(&shape)?;
        let refused = ScaledBatch::from_parts(a.codes(), &scales, Granularity::PerRow);
        assert_error(
            refused,
            invalid,
            &["3×4×16", "4×1", &scales.shape().to_string()],
        );
    }
    assert_error(
        BatchRef::interleaved(&bias),
        invalid,
        &["three axes", "2×4"],
    );
    Ok(())
}
