//! The passes over the caller's memory, against the ops that each recipe stands for.

use fp8_ops::DType::{BF16, F32, U8};
use fp8_ops::Format::{E4M3, E5M2};
use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
use fp8_ops::linear::{Backward, Cast, Forward, GradientsMut, Keep, Recipe};
use fp8_ops::{
    Backend, Device, Format, Granularity, MatmulOptions, QuantizeOptions, Result, ScaleRule,
    Tensor, quantize_with, scaled_mm,
};
use fp8_tests::{download, on_each_device, upload};

use super::{RECIPES, Step, assert_same_bits, recipe, run_backward, run_forward};

on_each_device!(
    tensorwise_gives_the_bits_of_its_ops,
    rowwise_gives_the_bits_of_its_ops,
    blockwise_gives_the_bits_of_its_ops,
    a_custom_recipe_gives_the_bits_of_its_ops,
    large_products_in_halves_give_the_same_bits,
    a_suspended_pass_resumes_to_the_same_bits,
    each_gradient_can_be_asked_for_alone,
    column_slices_work_and_their_padding_is_untouched,
    unwritten_gradients_serve_as_scratch_memory,
    large_operands_need_workspace_for_only_half_their_codes,
    the_saved_input_takes_a_byte_for_each_value,
);

/// M, N and K. The backward pass keeps quantized operands in the gradient that it has not written
/// yet. Across these shapes, each product runs first, with both, one or neither operand kept there.
const SHAPES: [[usize; 3]; 6] = [
    [256, 48, 144],
    [48, 256, 144],
    [144, 256, 32],
    [256, 144, 96],
    [17, 19, 300],
    [131, 5, 3],
];

/// A cast, spelled out: the format, the granularity, and whether scales are powers of two.
type Plain = (Format, Granularity, bool);

/// The output and the two gradients, from separate calls. `casts` are of X, W, G, Wᵀ, Gᵀ and Xᵀ.
fn by_hand(step: &Step, casts: [Plain; 6]) -> Result<[Tensor; 3]> {
    let operand = |x: &Tensor, cast: usize, transpose| {
        let (format, granularity, power_of_two) = casts[cast];
        let options = QuantizeOptions::from(ScaleRule::new().power_of_two(power_of_two));
        quantize_with(x, format, granularity, options.transpose(transpose))
    };
    let (x, w, g) = (&step.x, &step.weight, &step.grad_output);
    let options = MatmulOptions::new(x.dtype()).pad_k(true);
    let with_bias = options.bias(&step.bias);
    Ok([
        scaled_mm(&operand(x, 0, false)?, &operand(w, 1, false)?, &with_bias)?,
        scaled_mm(&operand(g, 2, false)?, &operand(w, 3, true)?, &options)?,
        scaled_mm(&operand(g, 4, true)?, &operand(x, 5, true)?, &options)?,
    ])
}

/// The output and the three gradients. The input is withheld if it was saved.
fn by_passes(step: &Step, recipe: Recipe, keep: Option<Keep>) -> Result<[Tensor; 4]> {
    let stream = step.x.device().default_stream();
    let mut results = step.blank_results();
    let [y, input, weight, bias] = &mut results;
    let forward = Forward::new(recipe, &step.x, &step.weight, y).bias(&step.bias);
    let saved = run_forward(&stream, forward, keep)?;

    let gradients = GradientsMut::new().input(input).weight(weight).bias(bias);
    let backward = Backward::new(recipe, &step.grad_output, &step.weight, gradients);
    let backward = match keep {
        Some(Keep::Input) => backward.saved(Keep::Input, &saved),
        Some(keep) => backward.saved(keep, &saved).input(&step.x),
        None => backward.input(&step.x),
    };
    run_backward(&stream, backward)?;
    Ok(results)
}

/// Compares the first `products` of the three products, under each choice of what is saved.
fn check_bits(device: &Device, recipe: Recipe, casts: [Plain; 6], products: usize) -> Result<()> {
    for [m, n, k] in SHAPES {
        let step = Step::new(device, BF16, &[m], [n, k]);
        let expected = by_hand(&step, casts)?;
        for keep in [None, Some(Keep::Amax), Some(Keep::Input)] {
            let results = by_passes(&step, recipe, keep)?;
            for index in 0..products {
                let what = format!("product {index} of {m}×{n}×{k} under {recipe} with {keep:?}");
                assert_same_bits(&results[index], &expected[index], &what);
            }
        }
    }
    Ok(())
}

fn tensorwise_gives_the_bits_of_its_ops(device: &Device) -> Result<()> {
    let casts = [E4M3, E4M3, E5M2, E4M3, E5M2, E4M3].map(|format| (format, PerTensor, false));
    check_bits(device, Recipe::tensorwise(), casts, 3)
}

fn rowwise_gives_the_bits_of_its_ops(device: &Device) -> Result<()> {
    let mut casts = [(E4M3, PerRow, true); 6];
    check_bits(device, Recipe::rowwise(), casts, 3)?;
    casts[3] = (E4M3, PerTensor, true);
    check_bits(device, Recipe::rowwise_with_gw_hp(), casts, 2)
}

fn blockwise_gives_the_bits_of_its_ops(device: &Device) -> Result<()> {
    let (rows_1x128, blocks) = ((E4M3, Group1x128, false), (E4M3, Block128x128, false));
    let casts = [
        rows_1x128, blocks, rows_1x128, blocks, rows_1x128, rows_1x128,
    ];
    check_bits(device, Recipe::blockwise(), casts, 3)
}

fn a_custom_recipe_gives_the_bits_of_its_ops(device: &Device) -> Result<()> {
    let casts = [
        (E4M3, PerRow, false),
        (E5M2, PerTensor, true),
        (E5M2, PerRow, true),
        (E4M3, PerRow, false),
        (E4M3, PerTensor, false),
        (E5M2, PerTensor, true),
    ];
    let [x, w, g, wt, gt, xt] = casts.map(|(format, granularity, power_of_two)| {
        Cast::dynamic(format, granularity).rule(ScaleRule::new().power_of_two(power_of_two))
    });
    let recipe = (Recipe::builder().input(x).weight(w).grad_output(g))
        .weight_for_grad_input(wt)
        .grad_output_for_grad_weight(gt)
        .input_for_grad_weight(xt);
    check_bits(device, recipe.build()?, casts, 3)
}

/// To save memory, a large operand is quantized in two halves. These shapes split Wᵀ, Gᵀ and Xᵀ in
/// turn, into halves of unequal size.
fn large_products_in_halves_give_the_same_bits(device: &Device) -> Result<()> {
    let (rows_1x128, blocks) = ((E4M3, Group1x128, false), (E4M3, Block128x128, false));
    let tensors = [E4M3, E4M3, E5M2, E4M3, E5M2, E4M3].map(|format| (format, PerTensor, false));
    let blockwise = [
        rows_1x128, blocks, rows_1x128, blocks, rows_1x128, rows_1x128,
    ];
    for ([m, n, k], name, casts) in [
        ([8200, 16, 1100], "tensorwise", tensors),
        ([8200, 16, 1100], "blockwise", blockwise),
        ([16, 8200, 1100], "rowwise", [(E4M3, PerRow, true); 6]),
        ([16, 8200, 1100], "tensorwise", tensors),
    ] {
        let (stream, step) = (
            device.default_stream(),
            Step::new(device, BF16, &[m], [n, k]),
        );
        let ([mut y, mut input, mut weight, _], expected) =
            (step.blank_results(), by_hand(&step, casts)?);
        let forward = Forward::new(recipe(name), &step.x, &step.weight, &mut y);
        let saved = run_forward(&stream, forward, Some(Keep::Amax))?;
        // With only one gradient asked for, there is no other to use as scratch memory.
        for buffers in [
            GradientsMut::new().input(&mut input),
            GradientsMut::new().weight(&mut weight),
        ] {
            let pass = Backward::new(recipe(name), &step.grad_output, &step.weight, buffers);
            run_backward(&stream, pass.input(&step.x).saved(Keep::Amax, &saved))?;
        }
        let [_, both_input, both_weight, _] = by_passes(&step, recipe(name), Some(Keep::Input))?;
        for (got, index) in [(input, 1), (weight, 2), (both_input, 1), (both_weight, 2)] {
            let what = format!("product {index} of {m}×{n}×{k} under {name}");
            assert_same_bits(&got, &expected[index], &what);
        }
    }
    Ok(())
}

fn a_suspended_pass_resumes_to_the_same_bits(device: &Device) -> Result<()> {
    let (stream, step) = (
        device.default_stream(),
        Step::new(device, BF16, &[3, 47], [131, 40]),
    );
    for name in RECIPES.into_iter().chain(["unquantized"]) {
        for keep in [None, Some(Keep::Input)] {
            let mut results = step.blank_results();
            let [y, input, weight, bias] = &mut results;
            let forward = Forward::new(recipe(name), &step.x, &step.weight, y).bias(&step.bias);
            let saved = run_forward(&stream, forward, keep)?;

            let (g, w) = (&step.grad_output, &step.weight);
            let first = Backward::new(
                recipe(name),
                g,
                w,
                GradientsMut::new().weight(weight).bias(bias),
            );
            let mut rest = Tensor::zeros(device, U8, [first.rest_size()?])?;
            let first = match keep {
                Some(keep) => first.saved(keep, &saved),
                None => first.input(&step.x),
            };
            run_backward(&stream, first.suspend(&mut rest))?;
            drop(saved);
            let second = Backward::new(recipe(name), g, w, GradientsMut::new().input(input));
            run_backward(&stream, second.resume(&rest))?;
            for (got, expected) in results.iter().zip(by_passes(&step, recipe(name), keep)?) {
                assert_same_bits(got, &expected, &format!("{name} with {keep:?}"));
            }
        }
    }
    Ok(())
}

fn each_gradient_can_be_asked_for_alone(device: &Device) -> Result<()> {
    let (stream, step) = (
        device.default_stream(),
        Step::new(device, BF16, &[40], [48, 32]),
    );
    for name in RECIPES {
        let together = by_passes(&step, recipe(name), None)?;
        let mut alone = step.blank_results();
        let [_, input, weight, bias] = &mut alone;
        let pass = |buffers| Backward::new(recipe(name), &step.grad_output, &step.weight, buffers);
        run_backward(&stream, pass(GradientsMut::new().input(input)))?;
        run_backward(
            &stream,
            pass(GradientsMut::new().weight(weight)).input(&step.x),
        )?;
        run_backward(&stream, pass(GradientsMut::new().bias(bias)))?;
        assert_eq!(pass(GradientsMut::new()).workspace_size()?, 0);
        for index in 1..4 {
            assert_same_bits(&alone[index], &together[index], &format!("{name}: {index}"));
        }
    }
    Ok(())
}

fn column_slices_work_and_their_padding_is_untouched(device: &Device) -> Result<()> {
    const LEFT: usize = 3;
    let padded = |tensor: &Tensor| {
        let (values, padding) = (download(tensor), [f32::NAN; LEFT]);
        let rows = values.chunks(tensor.cols());
        let values: Vec<f32> = rows.flat_map(|row| [&padding, row].concat()).collect();
        upload(device, &values, F32, [tensor.rows(), LEFT + tensor.cols()])
    };
    let (stream, step) = (
        device.default_stream(),
        Step::new(device, F32, &[40], [48, 32]),
    );
    for name in ["tensorwise", "rowwise", "blockwise"] {
        // Off Hopper, a vendor would take the packed operands, and give other bits.
        let recipe = recipe(name).backend(Backend::Cutlass);
        let inputs = [&step.x, &step.weight, &step.grad_output].map(padded);
        let [x, w, g] = inputs
            .each_ref()
            .map(|whole| whole.view().slice_cols(LEFT..));
        let (x, w, g) = (x?, w?, g?);
        let mut results = step.blank_results().each_ref().map(padded);
        let [y, input, weight, bias] =
            (results.each_mut()).map(|whole| whole.view_mut().slice_cols(LEFT..));

        let forward = Forward::new(recipe, x, w, y?).bias(&step.bias);
        run_forward(&stream, forward, None)?;
        let gradients = GradientsMut::new()
            .input(input?)
            .weight(weight?)
            .bias(bias?);
        run_backward(&stream, Backward::new(recipe, g, w, gradients).input(x))?;
        for (got, packed) in results.iter().zip(by_passes(&step, recipe, None)?) {
            assert_same_bits(got, &padded(&packed), name);
        }
    }
    Ok(())
}

fn unwritten_gradients_serve_as_scratch_memory(device: &Device) -> Result<()> {
    let [m, n, k] = [512, 256, 256];
    let step = Step::new(device, BF16, &[m], [n, k]);
    let [_, mut input, mut weight, _] = step.blank_results();
    let mut size = |accumulate| {
        let gradients = GradientsMut::new().input(&mut input).weight(&mut weight);
        let gradients = gradients
            .accumulate(accumulate)
            .accumulate_input(accumulate);
        Backward::new(
            // A vendor would ask for scratch memory of its own.
            Recipe::tensorwise().backend(Backend::Cutlass),
            &step.grad_output,
            &step.weight,
            gradients,
        )
        .input(&step.x)
        .workspace_size()
    };
    // Beside the codes there are only scales, and the partial amaxes of a quantize.
    let holds = |codes: usize| codes..codes + 8192;
    assert!(
        holds(m * n + n * k).contains(&size(false)?),
        "{:?}",
        size(false)
    );
    assert!(
        holds(2 * m * n + n * k).contains(&size(true)?),
        "{:?}",
        size(true)
    );
    Ok(())
}

fn large_operands_need_workspace_for_only_half_their_codes(device: &Device) -> Result<()> {
    let zeros = |shape| Tensor::zeros(device, BF16, shape);
    // In the first shape, the workspace holds all of G and half of the other operand. In the
    // second, G lies in the unwritten gradient, and the workspace holds half of Gᵀ and all of Xᵀ.
    for ([m, n, k], codes) in [
        ([2048, 2048, 4096], 2048 * 2048 + 2048 * 4096 / 2),
        ([1024, 8192, 1024], 8192 * 1024 / 2 + 1024 * 1024),
    ] {
        let (x, w, g) = (zeros([m, k])?, zeros([n, k])?, zeros([m, n])?);
        let (mut input, mut weight) = (zeros([m, k])?, zeros([n, k])?);
        let gradients = GradientsMut::new().input(&mut input).weight(&mut weight);
        let recipe = Recipe::rowwise().backend(Backend::Cutlass);
        let pass = Backward::new(recipe, &g, &w, gradients).input(&x);
        let size = pass.workspace_size()?;
        assert!(
            (codes..codes + codes / 8).contains(&size),
            "{size} for {m}×{n}×{k}"
        );
    }
    Ok(())
}

fn the_saved_input_takes_a_byte_for_each_value(device: &Device) -> Result<()> {
    let step = Step::new(device, BF16, &[64], [16, 96]);
    let [mut y, ..] = step.blank_results();
    let pass = Forward::new(Recipe::tensorwise(), &step.x, &step.weight, &mut y);
    assert!(pass.saved_size(Keep::Amax)? <= 256);
    assert!((64 * 96..64 * 96 + 512).contains(&pass.saved_size(Keep::Input)?));
    Ok(())
}
