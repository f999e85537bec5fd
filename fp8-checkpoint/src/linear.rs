//! From views of layers to layers that run.

use fp8_ops::linear::FrozenLinear;
use fp8_ops::{Device, Format, Granularity, Tensor};

use crate::error::{Context, ensure};
use crate::{Activations, Layer, Result, fuse};

/// [`fuse`]s layers into one that is ready to run, with their biases and their activation scheme.
///
/// - A layer with no bias, beside one that has, gets zeros.
/// - Of a layer's shards of columns, only the first has the bias, since their outputs are summed.
/// - Weights whose scales vary along a row always get activations in dynamic 1×128 blocks, which
///   is the only form that their GEMM takes.
///
/// # Errors
///
/// As for [`fuse`] and [`FrozenLinear::new`]. Also if a bias is not a finite vector of its layer's
/// rows, or the codes are FNUZ and have not been [recoded](Layer::recode_fnuz).
pub fn fuse_linear(layers: &[Layer], device: &Device) -> Result<FrozenLinear> {
    for layer in layers {
        let (name, format) = (layer.name(), layer.format());
        ensure!(
            matches!(format, Format::E4M3 | Format::E5M2),
            "`{name}` is {format}, which NVIDIA's tensor cores cannot multiply; call `recode_fnuz`"
        );
    }
    let weight = fuse(layers, device)?;
    let activations = match weight.tensor.granularity() {
        Granularity::PerTensor | Granularity::PerRow => weight.activations,
        _ => Activations::Dynamic(Granularity::Group1x128),
    };
    FrozenLinear::new(weight.tensor, fuse_biases(layers, device)?, activations)
        .about(format_args!("`{}`", layers[0].name()))
}

fn fuse_biases(layers: &[Layer], device: &Device) -> Result<Option<Tensor>> {
    let (mut values, mut any) = (Vec::new(), false);
    for layer in layers {
        let ([rows, cols], start) = (layer.window.clone(), values.len());
        let Some(bias) = layer.bias.filter(|_| cols.start == 0) else {
            values.resize(start + rows.len(), 0.0);
            continue;
        };
        let (name, length) = (bias.name, layer.whole[0]);
        ensure!(
            bias.shape == [length] && bias.high_precision().is_some(),
            "`{name}` is {:?} of {}, but it must be [{length}] of F32, F16 or BF16",
            bias.shape,
            bias.dtype
        );
        bias.read_f32(rows, &mut values)?;
        ensure!(
            values[start..].iter().all(|value| value.is_finite()),
            "`{name}` holds NaN or an infinity"
        );
        any = true;
    }
    let bias = any.then(|| Tensor::from_slice(device, &values, [values.len()]));
    Ok(bias.transpose()?)
}

impl Layer<'_> {
    /// Copies this view to `device`, as a layer that is ready to run.
    ///
    /// # Errors
    ///
    /// As for [`fuse_linear`].
    pub fn load_linear(&self, device: &Device) -> Result<FrozenLinear> {
        fuse_linear(std::slice::from_ref(self), device)
    }
}
