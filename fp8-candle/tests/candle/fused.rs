//! Fused sources, and the gated MLP.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::ops;
use fp8_candle::Activation::Silu;
use fp8_candle::{Activations, Bridge, FrozenLinear, FrozenMlp, Granularity, Source};

use crate::data::{HIGH_PRECISION, PER_TOKEN, assert_error, layer, normal, sqnr};

on_each_device!(
    each_source_gives_what_candle_computes,
    the_mlp_is_near_candles,
    a_backward_pass_is_refused,
    bad_input_is_refused,
);

const SCHEMES: [Activations; 3] = [
    PER_TOKEN,
    Activations::Dynamic(Granularity::Group1x128),
    Activations::Unquantized,
];
const WIDTH: usize = 256;
/// As large as the inputs' mean square, so that it shows.
const EPSILON: f32 = 1.0;

fn each_source_gives_what_candle_computes(bridge: &Bridge) -> Result<()> {
    let device = bridge.device();
    let original = layer(WIDTH, 72, device)?;
    let (weight, bias) = (normal(3, WIDTH, device)?, normal(4, WIDTH, device)?);
    let both = (normal(5, (2, 5, 2 * WIDTH), device)? + 0.5)?;
    let halves =
        |both: &Tensor| anyhow::Ok([both.narrow(2, 0, WIDTH)?, both.narrow(2, WIDTH, WIDTH)?]);
    let [x, up] = halves(&both)?;
    let values = [
        ops::rms_norm(&x.contiguous()?, &weight, EPSILON)?,
        ops::layer_norm(&x.contiguous()?, &weight, &bias, EPSILON)?,
        (x.silu()? * up)?,
    ];
    for activations in SCHEMES {
        let frozen = FrozenLinear::quantize(bridge, &original, activations)?;
        for dtype in HIGH_PRECISION {
            let [x, up] = halves(&both.to_dtype(dtype)?)?;
            let sources = [
                Source::rms_norm(&x, &weight, EPSILON),
                Source::layer_norm(&x, &weight, &bias, EPSILON),
                Source::gated(&x, &up, Silu),
            ];
            for (source, values) in sources.into_iter().zip(&values) {
                let y = frozen.forward_fused(source)?;
                let sqnr = sqnr(&original.forward(values)?, &y)?;
                assert!(
                    y.dtype() == dtype && sqnr >= 25.0,
                    "{activations:?} {source:?}: {sqnr} dB"
                );
            }
        }
    }
    Ok(())
}

/// The gate and up projections and the down projection, which keep their input's variance.
fn mlp_layers(device: &Device) -> Result<[candle_nn::Linear; 2]> {
    let layer = |seed, n, k| {
        let bias = (normal(seed + 1, n, device)? / 4.0)?;
        anyhow::Ok(candle_nn::Linear::new(
            (normal(seed, (n, k), device)? / (k as f64).sqrt())?,
            Some(bias),
        ))
    };
    Ok([layer(1, 2 * 128, WIDTH)?, layer(3, WIDTH, 128)?])
}

fn mlp(bridge: &Bridge, activations: Activations) -> Result<FrozenMlp> {
    let [gate_up, down] =
        mlp_layers(bridge.device())?.map(|it| FrozenLinear::quantize(bridge, &it, activations));
    Ok(FrozenMlp::new(gate_up?, Silu, down?)?)
}

fn the_mlp_is_near_candles(bridge: &Bridge) -> Result<()> {
    let device = bridge.device();
    let ([gate_up, down], weight) = (mlp_layers(device)?, normal(5, WIDTH, device)?);
    let expected = |x: &Tensor| down.forward(&ops::swiglu(&gate_up.forward(x)?)?);
    let normed = |x: &Tensor| ops::rms_norm(x, &weight, EPSILON);
    // With 1024 rows, the activation is the first GEMM's epilogue.
    let most_rows = if device.is_cpu() { 9 } else { 1024 };
    for activations in SCHEMES {
        let mlp = mlp(bridge, activations)?;
        for rows in [1, most_rows] {
            let (x, residual) = (
                normal(6, (1, rows, WIDTH), device)?,
                normal(7, (1, rows, WIDTH), device)?,
            );
            let (norm, sum) = (Source::rms_norm(&x, &weight, EPSILON), (&x + &residual)?);
            for (expected, got) in [
                (expected(&x)?, mlp.forward(&x)?),
                (expected(&normed(&x)?)?, mlp.forward_fused(norm)?),
                (
                    expected(&normed(&sum)?)?,
                    (mlp.forward_residual(norm, &residual)? - &sum)?,
                ),
            ] {
                let sqnr = sqnr(&expected, &got)?;
                assert!(sqnr >= 22.0, "{activations:?}, {rows} rows: {sqnr} dB");
            }
        }
    }
    Ok(())
}

fn a_backward_pass_is_refused(bridge: &Bridge) -> Result<()> {
    let (device, mlp) = (bridge.device(), mlp(bridge, PER_TOKEN)?);
    let frozen = FrozenLinear::quantize(bridge, &layer(WIDTH, 16, device)?, PER_TOKEN)?;
    let plain = &normal(0, WIDTH, device)?;
    let trained = &Var::from_tensor(plain)?;
    for result in [
        frozen.forward_fused(Source::rms_norm(trained, plain, EPSILON)),
        frozen.forward_fused(Source::rms_norm(plain, trained, EPSILON)),
        frozen.forward_fused(Source::layer_norm(plain, plain, trained, EPSILON)),
        frozen.forward_fused(Source::gated(plain, trained, Silu)),
        mlp.forward(trained),
        mlp.forward_residual(Source::rms_norm(plain, plain, EPSILON), trained),
    ] {
        assert_error(result?.backward(), &["no gradient", "`detach`"]);
    }
    Ok(())
}

fn bad_input_is_refused(bridge: &Bridge) -> Result<()> {
    let (device, mlp) = (bridge.device(), mlp(bridge, PER_TOKEN)?);
    let frozen = |inputs, outputs| {
        anyhow::Ok(FrozenLinear::quantize(
            bridge,
            &layer(inputs, outputs, device)?,
            PER_TOKEN,
        )?)
    };
    let (x, weight) = (normal(0, (4, WIDTH), device)?, normal(1, WIDTH, device)?);
    let (norm, short) = (
        Source::rms_norm(&x, &weight, EPSILON),
        weight.narrow(0, 0, 16)?,
    );

    assert_error(
        mlp.forward_fused(Source::rms_norm(&x, &short, EPSILON)),
        &["`weight`", "16"],
    );
    assert_error(
        mlp.forward_fused(Source::rms_norm(&x, &weight, 0.0)),
        &["`epsilon`"],
    );
    assert_error(
        mlp.forward_residual(norm, &weight),
        &["`residual`", "4×256"],
    );
    assert_error(
        mlp.forward_residual(norm, &x.to_dtype(DType::F16)?),
        &["`residual`", "f16"],
    );
    assert_error(
        mlp.forward_residual(Source::gated(&x, &x, Silu), &x),
        &["`residual`"],
    );
    assert_error(
        FrozenMlp::new(frozen(WIDTH, 48)?, Silu, frozen(32, 16)?),
        &["`gate_up`", "64", "48"],
    );
    let narrowing = FrozenMlp::new(frozen(WIDTH, 64)?, Silu, frozen(32, 16)?)?;
    assert_error(
        narrowing.forward_residual(norm, &x),
        &["`residual`", "256 columns to 16"],
    );
    assert_eq!(narrowing.forward_fused(norm)?.dims(), [4, 16]);
    Ok(())
}
