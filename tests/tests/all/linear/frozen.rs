//! Layers for inference.

use fp8_ops::DType::{BF16, F32};
use fp8_ops::ErrorKind::{InvalidArgument, Unsupported};
use fp8_ops::Format::{E4M3, E4M3Fnuz};
use fp8_ops::Granularity::{Block128x128, FirstAxis, Group1x128, PerRow, PerTensor};
use fp8_ops::linear::Activations::{self, Capped, Dynamic, Static, Unquantized};
use fp8_ops::linear::{FrozenLinear, Recipe};
use fp8_ops::{Device, MatmulOptions, Result, Tensor, Workspace, quantize};
use fp8_sparse::{SparseLinear, prune, sparsify};
use fp8_tests::{HIGH_PRECISION, assert_error, download, on_each_device, on_gpu, sqnr, upload};

use super::{Step, assert_same_bits, filled};

on_each_device!(
    quantized_activations_follow_the_oracle,
    block_scales_follow_the_oracle,
    weight_only_follows_the_oracle,
    weight_only_takes_a_weight_in_blocks,
    a_static_scale_and_a_cap_saturate,
    a_sparse_layer_follows_the_oracle,
    the_options_reach_the_gemm,
    parts_that_do_not_fit_are_errors,
);
on_gpu!(an_fnuz_weight_is_refused);

/// A static scale under which standard normal values do not saturate.
pub(super) const CALIBRATED: Activations = Static(5.0 / 448.0);

fn follows_the_oracle(device: &Device, activations: Activations, floor: f64) -> Result<()> {
    for dtype in HIGH_PRECISION {
        for (leading, sizes) in [
            (&[2, 8][..], [32, 16]),
            (&[1], [130, 272]),
            (&[37], [17, 41]),
        ] {
            let step = Step::new(device, dtype, leading, sizes);
            let layer = step.layer(Recipe::default(), true)?.freeze(activations)?;
            let (weight, y) = (layer.weight(), layer.forward(&step.x)?);
            let blocks = activations == Dynamic(Group1x128);
            let granularity = if blocks { Block128x128 } else { PerRow };
            assert_eq!((weight.format(), weight.granularity()), (E4M3, granularity));
            assert_eq!((y.dtype(), y.shape()), (dtype, step.grad_output.shape()));
            let decibels = sqnr(&step.oracle(true)[0], &download(&y));
            assert!(
                decibels >= floor,
                "{decibels:.1} dB, {activations:?}, {:?}",
                step.x
            );
        }
    }
    Ok(())
}

fn quantized_activations_follow_the_oracle(device: &Device) -> Result<()> {
    [
        Dynamic(PerRow),
        Dynamic(PerTensor),
        CALIBRATED,
        Capped(1200.0),
    ]
    .into_iter()
    .try_for_each(|activations| follows_the_oracle(device, activations, 25.0))
}

fn block_scales_follow_the_oracle(device: &Device) -> Result<()> {
    follows_the_oracle(device, Dynamic(Group1x128), 25.0)
}

/// With one operand rounded instead of two, there is half the noise.
fn weight_only_follows_the_oracle(device: &Device) -> Result<()> {
    follows_the_oracle(device, Unquantized, 28.0)
}

fn weight_only_takes_a_weight_in_blocks(device: &Device) -> Result<()> {
    for dtype in HIGH_PRECISION {
        for sizes in [[300, 272], [130, 141]] {
            let step = Step::new(device, dtype, &[2, 9], sizes);
            let weight = quantize(&step.weight, E4M3, Block128x128)?;
            let layer = FrozenLinear::new(weight, Some(step.bias.to_device(device)?), Unquantized)?;
            let decibels = sqnr(&step.oracle(true)[0], &download(&layer.forward(&step.x)?));
            assert!(decibels >= 28.0, "{decibels:.1} dB, {:?}", step.x);
        }
    }
    Ok(())
}

fn a_static_scale_and_a_cap_saturate(device: &Device) -> Result<()> {
    let weight = quantize(&upload(device, &[448.0, 448.0], F32, [1, 2]), E4M3, PerRow)?;
    let x = upload(device, &[1000.0, 1.0], F32, [2]);
    for activations in [Static(0.25), Capped(112.0)] {
        let layer = FrozenLinear::new(weight.view(), None, activations)?;
        assert_eq!(download(&layer.forward(&x)?), [448.0 * (112.0 + 1.0)]);
    }
    Ok(())
}

fn a_sparse_layer_follows_the_oracle(device: &Device) -> Result<()> {
    let mut step = Step::new(device, BF16, &[3, 11], [40, 96]);
    step.weight = prune(&step.weight)?;
    for activations in [Dynamic(PerRow), Dynamic(PerTensor), CALIBRATED] {
        let (weight, bias) = (sparsify(&step.weight, E4M3)?, step.bias.to_device(device)?);
        let y = SparseLinear::new(weight, Some(bias), activations)?.forward(&step.x)?;
        let decibels = sqnr(&step.oracle(true)[0], &download(&y));
        assert!(decibels >= 25.0, "{decibels:.1} dB, {activations:?}");
    }
    let weight_only = SparseLinear::new(sparsify(&step.weight, E4M3)?, None, Unquantized);
    assert_error(weight_only, InvalidArgument, &["sparse", "Unquantized"]);
    Ok(())
}

fn the_options_reach_the_gemm(device: &Device) -> Result<()> {
    let step = Step::new(device, F32, &[24], [32, 48]);
    let layer = step
        .layer(Recipe::default(), true)?
        .freeze(Dynamic(PerRow))?;
    let options = MatmulOptions::new(F32).add_to_output(true);
    let mut workspace = Workspace::new(device, layer.workspace_size(&step.x, &options)?)?;

    // Fewer rows than the workspace was sized for.
    let (stream, x) = (device.default_stream(), step.x.view().slice_rows(..5)?);
    let y = layer.forward(x)?;
    let mut out = filled(&y, 1.0);
    layer.forward_into(&stream, x, &options, &mut out, &mut workspace)?;
    let sums: Vec<f32> = download(&y).iter().map(|y| y + 1.0).collect();
    assert_same_bits(&out, &upload(device, &sums, F32, y.shape()), "the sum");
    Ok(())
}

fn parts_that_do_not_fit_are_errors(device: &Device) -> Result<()> {
    let step = Step::new(device, BF16, &[4], [32, 16]);
    let new = |granularity, bias, activations| {
        FrozenLinear::new(
            quantize(&step.weight, E4M3, granularity)?,
            bias,
            activations,
        )
    };
    let short_bias = Some(Tensor::zeros(device, F32, [16])?);
    for (result, words) in [
        (new(PerRow, short_bias, Unquantized), ["`bias`", "1×32"]),
        (new(PerRow, None, Static(0.0)), ["positive", "Static(0.0)"]),
        (new(PerRow, None, Capped(f32::NAN)), ["finite", "NaN"]),
        (
            new(PerRow, None, Dynamic(FirstAxis)),
            ["`activations`", "first axis"],
        ),
        (
            new(Block128x128, None, Dynamic(PerRow)),
            ["per row", "128×128"],
        ),
    ] {
        assert_error(result, InvalidArgument, &words);
    }
    assert_error(
        new(Group1x128, None, Unquantized),
        Unsupported,
        &["`weight`", "128×128", "1×128"],
    );

    let layer = new(PerRow, None, Dynamic(PerRow))?;
    assert_error(
        layer.forward(&step.grad_output),
        InvalidArgument,
        &["`x`", "4×32"],
    );
    let (options, mut out) = (MatmulOptions::new(BF16), filled(&step.grad_output, 7.0));
    let (stream, none) = (device.default_stream(), &mut Workspace::default());
    let result = layer.forward_into(&stream, &step.x, &options, &mut out, none);
    assert_error(result, InvalidArgument, &["`workspace`", "it has 0"]);
    assert_eq!(download(&out), [7.0; 4 * 32]);
    Ok(())
}

fn an_fnuz_weight_is_refused(device: &Device) -> Result<()> {
    let weight = quantize(&Tensor::zeros(device, F32, [16, 16])?, E4M3Fnuz, PerRow)?;
    let layer = FrozenLinear::new(weight, None, Dynamic(PerRow));
    assert_error(layer, Unsupported, &["E4M3FNUZ", "requantize"]);
    Ok(())
}
