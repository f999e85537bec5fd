//! The trainable layer and the straight-through cast, in candle's autograd.

use anyhow::Result;
use candle_core::{DType, Module, Tensor, Var};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, loss};
use fp8_candle::{Bridge, Format, Granularity, Linear, Recipe, fake_quantize};

use crate::data::{HIGH_PRECISION, layer, normal, sqnr, values};

on_each_device!(
    gradients_are_near_candles,
    only_variables_get_gradients,
    a_model_learns_as_it_does_unquantized,
    the_cast_rounds_and_its_gradient_passes_unchanged,
);

/// The output, then the gradients of the input, the weight and the bias.
fn step(
    dtypes: [DType; 2],
    shape: &[usize],
    bridge: &Bridge,
    make: impl Fn(candle_nn::Linear) -> Box<dyn Module>,
) -> Result<Vec<Tensor>> {
    let (original, [compute, master]) = (layer(16, 32, bridge.device())?, dtypes);
    let variable = |tensor: &Tensor, dtype| Var::from_tensor(&tensor.to_dtype(dtype)?);
    let x = variable(&normal(0, shape, bridge.device())?, compute)?;
    let weight = variable(original.weight(), master)?.into_inner();
    let bias = variable(original.bias().expect("it has one"), master)?.into_inner();
    let y = make(candle_nn::Linear::new(weight.clone(), Some(bias.clone()))).forward(&x)?;
    assert_eq!(y.dtype(), compute);
    let gradients = (&y * normal(3, y.shape(), bridge.device())?.to_dtype(compute)?)?.backward()?;
    let gradient = |of| gradients.get(of).expect("it is a variable").clone();
    Ok(vec![y, gradient(&x), gradient(&weight), gradient(&bias)])
}

fn gradients_are_near_candles(bridge: &Bridge) -> Result<()> {
    const MIN_SQNR_DB: [f64; 4] = [18.0, 17.0, 17.0, 40.0];
    let mixed = [DType::BF16, DType::F32];
    for shape in [&[16, 16][..], &[2, 16, 16], &[3, 2, 16, 16]] {
        let expected = step([DType::F32; 2], shape, bridge, |layer| Box::new(layer))?;
        for recipe in ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise"] {
            let parsed: Recipe = recipe.parse()?;
            for dtypes in HIGH_PRECISION
                .map(|dtype| [dtype; 2])
                .into_iter()
                .chain([mixed])
            {
                let got = step(dtypes, shape, bridge, |layer| {
                    Box::new(Linear::new(bridge, layer, parsed))
                })?;
                for (index, bound) in MIN_SQNR_DB.into_iter().enumerate() {
                    let sqnr = sqnr(&expected[index], &got[index])?;
                    assert!(
                        sqnr >= bound,
                        "{recipe} {shape:?} {dtypes:?} #{index}: {sqnr} dB"
                    );
                }
            }
        }
    }
    Ok(())
}

fn only_variables_get_gradients(bridge: &Bridge) -> Result<()> {
    let original = layer(16, 32, bridge.device())?;
    let (weight, x) = (original.weight(), normal(0, (4, 16), bridge.device())?);
    let ours = |bias| {
        Linear::new(
            bridge,
            candle_nn::Linear::new(weight.clone(), bias),
            Recipe::rowwise(),
        )
    };
    assert!(!ours(None).forward(&x)?.track_op());

    let bias = Var::zeros(32, DType::F32, bridge.device())?.into_inner();
    let gradients = ours(Some(bias.clone())).forward(&x)?.backward()?;
    assert_eq!(
        values(gradients.get(&bias).expect("it is a variable"))?,
        [4.0; 32]
    );
    assert!(gradients.get(&x).is_none() && gradients.get(weight).is_none());
    Ok(())
}

/// The losses before and after fitting two layers to a noisy linear map.
fn train(bridge: &Bridge, recipe: Recipe) -> Result<[f32; 2]> {
    let (device, variables) = (bridge.device(), VarMap::new());
    let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
    let first = Linear::load(bridge, 32, 32, true, vb.pp("first"), recipe)?;
    let second = Linear::load(bridge, 32, 16, false, vb.pp("second"), recipe)?;
    // candle's initialization has no seed on the CPU.
    for (name, variable) in &*variables.data().lock().expect("nothing has panicked") {
        variable.set(&(normal(name.len() as u64, variable.shape(), device)? * 0.1)?)?;
    }
    let x = normal(0, (256, 32), device)?;
    let target = (x.matmul(&normal(1, (32, 16), device)?)? * 0.4)?;
    let target = (target + normal(2, (256, 16), device)?)?;
    let loss = || loss::mse(&second.forward(&first.forward(&x)?)?, &target);

    let before = loss()?.to_scalar()?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.02)?;
    for _ in 0..60 {
        optimizer.backward_step(&loss()?)?;
    }
    Ok([before, loss()?.to_scalar()?])
}

fn a_model_learns_as_it_does_unquantized(bridge: &Bridge) -> Result<()> {
    let [before, expected] = train(bridge, Recipe::unquantized())?;
    let [_, got] = train(bridge, Recipe::tensorwise())?;
    assert!(expected < before / 4.0, "{before} became {expected}");
    assert!(
        (got / expected - 1.0).abs() < 0.05,
        "{got} against {expected}"
    );
    Ok(())
}

fn the_cast_rounds_and_its_gradient_passes_unchanged(bridge: &Bridge) -> Result<()> {
    use Granularity::{Block128x128, FirstAxis, Group1x128, PerRow, PerTensor};
    // Each bit of mantissa is worth 6 dB.
    for (format, sqnr_db) in [(Format::E4M3, 30.0..34.0), (Format::E5M2, 24.0..28.0)] {
        for granularity in [PerTensor, PerRow, FirstAxis, Group1x128, Block128x128] {
            for dtype in HIGH_PRECISION {
                let random = |seed| {
                    Ok::<_, anyhow::Error>(
                        normal(seed, (33, 200), bridge.device())?.to_dtype(dtype)?,
                    )
                };
                let (x, grad_y) = (Var::from_tensor(&random(0)?)?, random(1)?);
                let y = fake_quantize(bridge, &x, format, granularity)?;
                let sqnr = sqnr(&x, &y)?;
                assert!(
                    sqnr_db.contains(&sqnr),
                    "{format} {granularity} {dtype:?}: {sqnr} dB"
                );
                let gradients = (y * &grad_y)?.backward()?;
                assert!(values(gradients.get(&x).expect("x is a variable"))? == values(&grad_y)?);
            }
        }
    }
    Ok(())
}
