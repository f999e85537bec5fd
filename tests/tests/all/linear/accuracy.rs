//! The layer against the unquantized arithmetic.

use fp8_ops::DType::{BF16, F16, F32};
use fp8_ops::linear::{Linear, Recipe};
use fp8_ops::{Accumulation, Backend, Device, Result};
use fp8_tests::{HIGH_PRECISION, download, on_each_device, sqnr, upload};

use super::{RECIPES, Step, assert_same_bits, assert_same_gradients, filled, recipe};

on_each_device!(
    tensorwise_follows_the_oracle,
    rowwise_follows_the_oracle,
    rowwise_with_gw_hp_follows_the_oracle,
    blockwise_follows_the_oracle,
    any_shape_works,
    the_unquantized_products_lose_only_their_rounding,
    recomputing_the_forward_pass_gives_the_same_gradients,
    the_output_has_the_compute_dtype,
    an_f16_gradient_can_come_from_operands_beyond_its_range,
    fast_accumulation_leaves_the_gradients_alone,
    no_rows_give_zero_gradients,
    a_nan_in_the_gradient_reaches_every_result,
    a_row_of_zeros_gives_the_bias,
);

const RESULTS: [&str; 4] = ["output", "grad_input", "grad_weight", "grad_bias"];

/// The least SQNR of each result. The bias's gradient loses only two roundings to bf16.
const FP8_FLOORS: [f64; 4] = [18.0, 17.0, 17.0, 45.0];

/// Runs two steps that accumulate, and compares the results with the oracle's.
fn check_two_steps(step: &Step, recipe: Recipe, with_bias: bool, floors: [f64; 4]) -> Result<()> {
    let mut layer = step.layer(recipe, with_bias)?;
    let (_, saved) = layer.forward(&step.x)?;
    let mut gradients = layer.backward(&saved, &step.grad_output)?;
    let (y, saved) = layer.forward(&step.x)?;
    let buffers = gradients.view_mut().accumulate(true).accumulate_input(true);
    layer.backward_into(&saved, &step.grad_output, buffers)?;

    assert_eq!(y.shape(), step.grad_output.shape());
    assert_eq!(gradients.input.shape(), step.x.shape());
    assert_eq!(gradients.bias.is_some(), with_bias);
    let results = [y, gradients.input, gradients.weight].into_iter();
    let results = results.chain(gradients.bias).zip(step.oracle(with_bias));
    for (index, (got, once)) in results.enumerate() {
        let steps = if index == 0 { 1.0 } else { 2.0 };
        let expected: Vec<f64> = once.iter().map(|value| value * steps).collect();
        let (name, decibels) = (RESULTS[index], sqnr(&expected, &download(&got)));
        assert_eq!(got.dtype(), step.x.dtype());
        assert!(
            decibels >= floors[index],
            "{name} has {decibels:.1} dB for {:?} through {layer} ({recipe:?})",
            step.x
        );
    }
    Ok(())
}

fn follows_the_oracle(device: &Device, recipe: Recipe) -> Result<()> {
    for leading in [&[16][..], &[2, 16], &[3, 2, 16]] {
        for dtype in HIGH_PRECISION {
            let random = Step::new(device, dtype, leading, [32, 16]);
            let ones = Step {
                grad_output: filled(&random.grad_output, 1.0),
                ..Step::new(device, dtype, leading, [32, 16])
            };
            for recipe in [recipe, recipe.backend(Backend::Reference)] {
                for (step, with_bias) in [&random, &ones].into_iter().flat_map(both_ways) {
                    check_two_steps(step, recipe, with_bias, FP8_FLOORS)?;
                }
            }
        }
    }
    Ok(())
}

fn both_ways(step: &Step) -> [(&Step, bool); 2] {
    [(step, false), (step, true)]
}

fn tensorwise_follows_the_oracle(device: &Device) -> Result<()> {
    follows_the_oracle(device, Recipe::tensorwise())
}

fn rowwise_follows_the_oracle(device: &Device) -> Result<()> {
    follows_the_oracle(device, Recipe::rowwise())
}

fn rowwise_with_gw_hp_follows_the_oracle(device: &Device) -> Result<()> {
    follows_the_oracle(device, Recipe::rowwise_with_gw_hp())
}

fn blockwise_follows_the_oracle(device: &Device) -> Result<()> {
    follows_the_oracle(device, Recipe::blockwise())
}

fn any_shape_works(device: &Device) -> Result<()> {
    for name in RECIPES {
        for (leading, sizes) in [
            (&[5][..], [3, 3]),
            (&[], [17, 41]),
            (&[3, 47], [131, 15]),
            (&[15], [33, 259]),
        ] {
            let step = Step::new(device, BF16, leading, sizes);
            check_two_steps(&step, recipe(name), true, FP8_FLOORS)?;
        }
    }
    Ok(())
}

fn the_unquantized_products_lose_only_their_rounding(device: &Device) -> Result<()> {
    for dtype in HIGH_PRECISION {
        let step = Step::new(device, dtype, &[2, 19], [23, 41]);
        check_two_steps(&step, Recipe::unquantized(), true, [45.0; 4])?;
        let floors = [18.0, 17.0, 45.0, 45.0];
        check_two_steps(&step, Recipe::rowwise_with_gw_hp(), true, floors)?;
    }
    Ok(())
}

fn recomputing_the_forward_pass_gives_the_same_gradients(device: &Device) -> Result<()> {
    let step = Step::new(device, BF16, &[2, 16], [32, 16]);
    for name in RECIPES {
        let mut layer = step.layer(recipe(name), true)?;
        let (y, saved) = layer.forward(&step.x)?;
        let direct = layer.backward(&saved, &step.grad_output)?;

        assert_same_bits(&layer.infer(&step.x)?, &y, name);
        let (_, recomputed) = layer.forward(&step.x)?;
        assert_same_gradients(
            &layer.backward(&recomputed, &step.grad_output)?,
            &direct,
            name,
        );
        assert_same_gradients(&layer.backward(&saved, &step.grad_output)?, &direct, name);
    }
    Ok(())
}

fn the_output_has_the_compute_dtype(device: &Device) -> Result<()> {
    for name in RECIPES.into_iter().chain(["unquantized"]) {
        for (stored, compute) in [(F32, BF16), (F32, F16), (BF16, F16), (F16, F32)] {
            let step = Step::new(device, stored, &[2, 9], [32, 20]);
            let mut layer = step.layer(recipe(name), true)?.compute_dtype(compute)?;
            let (y, saved) = layer.forward(&step.x)?;
            let grad_output = upload(device, &download(&step.grad_output), compute, y.shape());
            let gradients = layer.backward(&saved, &grad_output)?;

            let results = [&y, &gradients.input, &gradients.weight];
            assert_eq!(results.map(|got| got.dtype()), [compute, stored, stored]);
            for (index, (got, expected)) in results.into_iter().zip(step.oracle(true)).enumerate() {
                let decibels = sqnr(&expected, &download(got));
                assert!(
                    decibels >= FP8_FLOORS[index],
                    "{} has {decibels:.1} dB under {name}, from {stored} in {compute}",
                    RESULTS[index]
                );
            }
        }
    }
    Ok(())
}

fn fast_accumulation_leaves_the_gradients_alone(device: &Device) -> Result<()> {
    let step = Step::new(device, F32, &[300], [272, 16]);
    let gradients = |recipe| {
        let mut layer = step.layer(recipe, false)?;
        let (_, saved) = layer.forward(&step.x)?;
        layer.backward(&saved, &step.grad_output)
    };
    let fast = Recipe::tensorwise().forward_accumulation(Accumulation::Fast);
    assert_same_gradients(&gradients(fast)?, &gradients(Recipe::tensorwise())?, "fast");
    check_two_steps(&step, fast, true, FP8_FLOORS)
}

fn no_rows_give_zero_gradients(device: &Device) -> Result<()> {
    let step = Step::new(device, BF16, &[2, 0], [32, 16]);
    for name in RECIPES.into_iter().chain(["unquantized"]) {
        let mut layer = step.layer(recipe(name), true)?;
        let (y, saved) = layer.forward(&step.x)?;
        assert_eq!(y.shape(), [2, 0, 32]);
        let mut gradients = layer.backward(&saved, &step.grad_output)?;
        assert_eq!(gradients.input.shape(), [2, 0, 16]);

        for (accumulate, expected) in [(false, 0.0), (true, 3.0)] {
            gradients.weight = filled(&step.weight, 3.0);
            gradients.bias = Some(filled(&step.bias, 3.0));
            let buffers = gradients.view_mut().accumulate(accumulate);
            layer.backward_into(&saved, &step.grad_output, buffers)?;
            let bias = gradients.bias.as_ref().expect("it was set");
            assert_eq!(download(&gradients.weight), [expected; 32 * 16], "{name}");
            assert_eq!(download(bias), [expected; 32], "{name}");
        }
    }
    Ok(())
}

fn a_nan_in_the_gradient_reaches_every_result(device: &Device) -> Result<()> {
    let ([m, n, k], [row, col]) = ([20, 32, 16], [7, 11]);
    let step = Step::new(device, BF16, &[m], [n, k]);
    for (name, poison) in RECIPES
        .into_iter()
        .flat_map(|name| [(name, f32::NAN), (name, f32::INFINITY)])
    {
        let mut values = download(&step.grad_output);
        values[row * n + col] = poison;
        let mut layer = step.layer(recipe(name), true)?;
        let (_, saved) = layer.forward(&step.x)?;
        let gradients = layer.backward(&saved, &upload(device, &values, BF16, [m, n]))?;

        let bias = download(&gradients.bias.expect("the layer has a bias"));
        let [input, weight] = [&gradients.input, &gradients.weight].map(download);
        for reached in [
            &input[row * k..][..k],
            &weight[col * k..][..k],
            &bias[col..=col],
        ] {
            let shows = |value: &f32| value.is_nan() || *value == poison || *value == -poison;
            assert!(reached.iter().all(shows), "{name}, {poison}: {reached:?}");
        }
    }
    Ok(())
}

fn a_row_of_zeros_gives_the_bias(device: &Device) -> Result<()> {
    let step = Step::new(device, BF16, &[1], [32, 16]);
    for name in RECIPES {
        let mut layer = step.layer(recipe(name), true)?;
        let (y, saved) = layer.forward(&filled(&step.x, 0.0))?;
        assert_eq!(download(&y), download(&step.bias), "{name}");
        let gradients = layer.backward(&saved, &filled(&y, 0.0))?;
        assert_eq!(download(&gradients.input), [0.0; 16], "{name}");
        assert_eq!(download(&gradients.weight), [0.0; 32 * 16], "{name}");
    }
    Ok(())
}

fn an_f16_gradient_can_come_from_operands_beyond_its_range(device: &Device) -> Result<()> {
    let constant = |value: f32, dtype| upload(device, &[value; 16 * 16], dtype, [16, 16]);
    for compute in [F32, BF16] {
        // Exponents of two. f16 ends below 2^16, and rounds 2^-26 to zero.
        for (g, x, expected) in [(17, -11, 10), (-26, 10, -12)] {
            let [g, x, expected] = [g, x, expected].map(|exponent| 2f32.powi(exponent));
            let mut layer = Linear::new(constant(1.0, F16), None, Recipe::rowwise_with_gw_hp())?
                .compute_dtype(compute)?;
            let (_, saved) = layer.forward(&constant(x, F16))?;
            let gradients = layer.backward(&saved, &constant(g, compute))?;
            assert_eq!(
                download(&gradients.weight),
                [expected; 16 * 16],
                "{compute}"
            );
        }
    }
    Ok(())
}
