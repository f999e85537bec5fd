//! What the two layers have in common.

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;

/// The tensors that only a quantized layer has.
const SCALES: [&str; 2] = ["weight_scale", "weight_scale_inv"];

/// An unquantized layer. Given FP8 codes, a `VarBuilder` would upcast them and ignore their scales.
pub fn load(
    op: &str,
    in_features: usize,
    out_features: usize,
    bias: bool,
    vb: VarBuilder,
) -> Result<candle_nn::Linear> {
    if let Some(scale) = SCALES.iter().find(|scale| vb.contains_tensor(scale)) {
        bail!(
            "{op}: `{}` has a `{scale}`, so it is already quantized; use \
             `FrozenLinear::from_checkpoint`",
            vb.prefix()
        );
    }
    candle_nn::linear_b(in_features, out_features, bias, vb)
}

/// The axes of `x`, with `out_features` in place of the last.
pub fn output_dims(x: &Tensor, out_features: usize) -> Vec<usize> {
    let leading = x
        .dims()
        .split_last()
        .map_or(&[][..], |(_, leading)| leading);
    [leading, &[out_features]].concat()
}
