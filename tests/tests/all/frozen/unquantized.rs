//! Frozen layers that do not quantize their input: weight-only ones, and those with a plain weight.

use fp8_ops::DType::F16;
use fp8_ops::linear::FrozenPass;
use fp8_ops::{Backend, ErrorKind, Overflow, cast};
use fp8_tests::{HIGH_PRECISION, on_gpu};

use super::*;

on_each_device!(
    a_plain_weight_gives_the_exact_product,
    a_row_of_a_plain_layer_does_not_depend_on_its_batch,
    a_fused_source_is_rounded_for_the_weight,
    an_mlp_need_not_quantize,
    a_residual_block_starts_from_the_sum,
    parts_that_do_not_fit_a_plain_weight_are_refused,
);
on_gpu!(a_head_runs_in_a_graph, a_vendor_drops_no_option);

fn integers(device: &Device, dtype: DType, shape: [usize; 2]) -> Tensor {
    let values = Random::new(shape[0] as u64).integers(shape[0] * shape[1], -4..=4);
    upload(device, &values, dtype, shape)
}

fn run(
    layer: &FrozenLinear<impl FrozenWeight>,
    x: Source,
    options: &MatmulOptions,
    out: TensorMut,
) -> Result<()> {
    let device = out.device().clone();
    let bytes = layer.workspace_size_for_rows(out.rows(), options)?;
    let workspace = &mut Workspace::new(&device, bytes)?;
    layer.forward_into(&device.default_stream(), x, options, out, workspace)
}

/// The sizes reach each tile, several of them along each side, and K that warps share unevenly.
fn a_plain_weight_gives_the_exact_product(device: &Device) -> Result<()> {
    #[rustfmt::skip]
    let sizes = [
        [1, 1, 8], [1, 70, 576], [8, 33, 2088], [9, 70, 1096], [16, 5, 64], [17, 130, 2088],
        [70, 64, 40], [5, 9, 1301], [3, 4, 0], [0, 4, 8], [3, 0, 8],
    ];
    let added = MatmulOptions::new(F32).add_to_output(true);
    for (dtype, [m, n, k]) in HIGH_PRECISION
        .into_iter()
        .flat_map(|it| sizes.map(|sizes| (it, sizes)))
    {
        // The columns beside the weight would change the result, were they read.
        let (x, stored) = (
            integers(device, F16, [m, k]),
            integers(device, dtype, [n, k + 8]),
        );
        let (weight, bias) = (
            stored.view().slice_cols(..k)?,
            integers(device, BF16, [1, n]),
        );
        let products = oracle::product(&download(&x), &download(weight), [m, n, k]);
        let biases = download(&bias);
        let layer = FrozenLinear::new(weight, Some(bias), Unquantized)?;
        for options in [added, added.sm_limit(2), added.backend(Backend::CublasLt)] {
            let mut frame = full(device, 0.5, &[m, n + 1]);
            run(
                &layer,
                (&x).into(),
                &options,
                frame.view_mut().slice_cols(..n)?,
            )?;
            let expected = (0..m * (n + 1)).map(|at| match (at / (n + 1), at % (n + 1)) {
                (row, col) if col < n => products[row * n + col].0 as f32 + biases[col] + 0.5,
                _ => 0.5,
            });
            let what = format!("{m}×{n}×{k} in {dtype}, {options:?}");
            assert_eq!(download(&frame), Vec::from_iter(expected), "{what}");
        }
    }
    Ok(())
}

fn a_row_of_a_plain_layer_does_not_depend_on_its_batch(device: &Device) -> Result<()> {
    let x = cast(&normal(device, 1.0, &[40, 2200]), F32, Overflow::default())?;
    let layer = FrozenLinear::new(normal(device, 1.0, &[50, 2200]), None, Unquantized)?;
    let all = download(&layer.forward(&x)?);
    for rows in [39..40, 3..12, 5..30] {
        let some = download(&layer.forward(x.view().slice_rows(rows.clone())?)?);
        assert_eq!(some, all[rows.start * 50..rows.end * 50]);
    }
    Ok(())
}

fn a_fused_source_is_rounded_for_the_weight(device: &Device) -> Result<()> {
    fn check(layer: &FrozenLinear<impl FrozenWeight>, x: &Tensor, dtype: DType) -> Result<()> {
        let indices = Tensor::from_slice(x.device(), &[2, 0, 2], [3])?;
        let (norm, options) = (Source::rms_norm(x).residual(x), MatmulOptions::new(F32));
        for source in [norm, Source::silu_mul(x, x), Source::gather(x, &indices)] {
            let [mut fused, mut apart] = [0; 2].map(|_| full(x.device(), 0.0, &[3, 24]));
            run(layer, source, &options, fused.view_mut())?;
            let values = cast(source, dtype, Overflow::default())?;
            run(layer, (&values).into(), &options, apart.view_mut())?;
            assert_eq!(download(&fused), download(&apart), "{source:?}");
        }
        Ok(())
    }
    let convert = |x: &Tensor, dtype| cast(x, dtype, Overflow::default());
    let (x, weight) = (
        normal(device, 2.0, &[3, 160]),
        normal(device, 1.0, &[24, 160]),
    );
    for (dtype, weight_only_dtype) in [(F32, BF16), (F16, F16), (BF16, BF16)] {
        let weight_only = FrozenLinear::quantize(&weight, None, Unquantized)?;
        check(&weight_only, &convert(&x, dtype)?, weight_only_dtype)?;
        check(
            &FrozenLinear::new(convert(&weight, dtype)?, None, Unquantized)?,
            &x,
            dtype,
        )?;
    }
    Ok(())
}

fn an_mlp_need_not_quantize(device: &Device) -> Result<()> {
    let weights = [[256, 32], [32, 128]].map(|shape| normal(device, 0.14, &shape));
    let (x, bias) = (normal(device, 1.0, &[1030, 32]), || {
        normal(device, 0.5, &[256])
    });
    let expected = mlp_oracle(&x, &weights, &bias());
    let plain = |index: usize, bias| FrozenLinear::new(weights[index].view(), bias, Unquantized);
    let mlp = FrozenMlp::new(plain(0, Some(bias()))?, Activation::Silu, plain(1, None)?)?;
    let decibels = sqnr(&expected, &download(&mlp.forward(&x)?));
    assert!(decibels > 44.0, "{decibels} dB");

    for first in [Unquantized, Dynamic(PerRow)] {
        let gate_up = FrozenLinear::quantize(&weights[0], Some(bias().view()), first)?;
        let down = FrozenLinear::quantize(&weights[1], None, Unquantized)?;
        let mlp = FrozenMlp::new(gate_up, Activation::Silu, down)?;
        for rows in [3, 1030] {
            let y = added_to_one(&mlp, x.view().slice_rows(..rows)?, BF16, 1030)?;
            let decibels = sqnr(&expected[..rows * 32], &y);
            assert!(decibels > 21.0, "{first:?}, {rows} rows: {decibels} dB");
        }
    }
    Ok(())
}

fn a_residual_block_starts_from_the_sum(device: &Device) -> Result<()> {
    let (x, residual) = (full(device, 1.0, &[2, 32]), full(device, 2.0, &[2, 32]));
    let (weight, options) = (full(device, 1.0, &[16, 32]), MatmulOptions::new(F32));
    let halves = [Unquantized, Dynamic(PerRow)].map(|it| FrozenLinear::quantize(&weight, None, it));
    let halves = halves.map(|layer| layer.expect("the parts fit"));
    let layers = halves.each_ref().map(FrozenLinear::view);
    let block = |x| FrozenPass::new(x, &layers, &options).residual_block();
    let (pass, mut out) = (
        block(Source::rms_norm(&x).residual(&residual)),
        full(device, 9.0, &[2, 32]),
    );
    let workspace = &mut Workspace::new(device, pass.workspace_size()?)?;
    pass.run(&device.default_stream(), out.view_mut(), workspace)?;
    let y = download(&out);
    assert!(y.iter().all(|y| (y - 35.0).abs() < 1e-3), "{y:?}");
    let words = ["residual block", "with a residual"];
    assert_error(
        block(Source::rms_norm(&x)).workspace_size(),
        InvalidArgument,
        &words,
    );
    Ok(())
}

fn parts_that_do_not_fit_a_plain_weight_are_refused(device: &Device) -> Result<()> {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    for (weight, activations, words) in [
        (
            zeros(BF16, &[4, 32])?,
            Dynamic(PerRow),
            ["`activations`", "no scales"],
        ),
        (
            zeros(E4M3.into(), &[4, 32])?,
            Unquantized,
            ["`weight`", "have scales"],
        ),
        (
            zeros(BF16, &[2, 4, 32])?,
            Unquantized,
            ["`weight`", "2×4×32"],
        ),
    ] {
        assert_error(
            FrozenLinear::new(weight, None, activations),
            InvalidArgument,
            &words,
        );
    }
    let layer = FrozenLinear::new(zeros(BF16, &[4, 32])?, None, Unquantized)?;
    let (x, mut out) = (zeros(BF16, &[2, 32])?, full(device, 7.0, &[2, 4]));
    let (codes, options) = (quantize(&x, E4M3, PerRow)?, MatmulOptions::new(F32));
    for (source, options, words) in [
        (Source::from(&codes), options, ["`x`", "not quantized"]),
        (Source::from(&x).heads(2), options, ["32 columns", "2×2×16"]),
        (Source::from(&x), options.bias(&x), ["`bias`", "1×4"]),
        (
            Source::from(&x),
            options.result_multiplier(&x),
            ["`result_multiplier`", "FP8"],
        ),
        (
            Source::from(&x),
            MatmulOptions::new(BF16),
            ["`out`", "bf16"],
        ),
    ] {
        assert_error(
            run(&layer, source, &options, out.view_mut()),
            InvalidArgument,
            &words,
        );
    }
    assert_eq!(download(&out), [7.0; 8]);
    Ok(())
}

fn a_vendor_drops_no_option(gpu: &Device) -> Result<()> {
    let layer = FrozenLinear::new(normal(gpu, 1.0, &[8, 32]), None, Unquantized)?;
    let cublaslt = |dtype| MatmulOptions::new(dtype).backend(Backend::CublasLt);
    for (options, cause) in [
        (cublaslt(F32).backend(Backend::Cudnn), "not quantized"),
        (cublaslt(F32).batch_invariant(true), "batch invariant"),
        (cublaslt(F32).sm_limit(2), "`sm_limit`"),
        (cublaslt(F16), "`out` is f16"),
    ] {
        let result = layer.workspace_size_for_rows(2, &options);
        assert_error(result, ErrorKind::Unsupported, &[cause, "`auto`"]);
    }
    Ok(())
}

fn a_head_runs_in_a_graph(gpu: &Device) -> Result<()> {
    let head = FrozenLinear::new(normal(gpu, 1.0, &[300, 576]), None, Unquantized)?;
    let (mut token, options) = (Tensor::from_slice(gpu, &[0], [1])?, MatmulOptions::new(F32));
    let (mut x, mut logits) = (full(gpu, 0.0, &[1, 576]), full(gpu, 0.0, &[1, 300]));
    let workspace = &mut Workspace::new(gpu, head.workspace_size_for_rows(1, &options)?)?;
    let graph = gpu.capture(|stream| {
        let embedding = Source::gather(head.weight(), &token);
        fp8_ops::cast_into(stream, embedding, Overflow::default(), &mut x)?;
        head.forward_into(
            stream,
            Source::rms_norm(&x),
            &options,
            &mut logits,
            workspace,
        )
    })?;
    // A tied head finds the token whose embedding it is given.
    for id in [299, 17] {
        token.copy_from_slice::<i32>(&[id])?;
        graph.launch(&gpu.default_stream())?;
        let logits = download(&logits);
        let best = (0..300).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
        assert_eq!(best, Some(id as usize));
    }
    Ok(())
}
