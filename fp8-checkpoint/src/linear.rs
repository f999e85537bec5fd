//! From views of layers to layers that run.

use fp8_ops::linear::FrozenLinear;
use fp8_ops::{Device, Format, Granularity, Tensor};
use fp8_sparse::{SparseLinear, compress};

use crate::error::{Context, ensure};
use crate::{Activations, Layer, Result, Weight, fuse};

/// [`fuse`]s layers into one that is ready to run, with their biases and their activation scheme.
///
/// - A layer with no bias, beside one that has, gets zeros.
/// - Of a layer's shards of columns, only the first has the bias, since their outputs are summed.
/// - Weights whose scales vary along a row get activations in dynamic 1×128 blocks, which is the
///   only quantized form that their GEMM takes. A weight-only layer in 128×128 blocks stays so.
///
/// # Errors
///
/// As for [`fuse`] and [`FrozenLinear::new`]. Also if a bias is not a finite vector of its layer's
/// rows, or the codes are FNUZ and have not been [recoded](Layer::recode_fnuz).
pub fn fuse_linear(layers: &[Layer], device: &Device) -> Result<FrozenLinear> {
    let weight = fuse_for_gemm(layers, device)?;
    FrozenLinear::new(
        weight.tensor,
        load_biases(layers, device)?,
        weight.activations,
    )
    .about(format_args!("`{}`", layers[0].name()))
}

/// [`fuse_linear`] for layers that are 2:4 sparse, which it compresses for the sparse GEMM.
///
/// The files may hold the zeros, or compressed-tensors' old bitmask. A weight-only layer gets its
/// input quantized per token, since the sparse GEMM takes FP8 on both sides.
///
/// A pruned model may keep some layers dense. This gives each the kernel that it can have:
///
/// ```
/// use fp8_checkpoint::{Layer, Result, fuse_linear, fuse_sparse};
/// use fp8_ops::Device;
/// use fp8_ops::linear::{FrozenLinear, FrozenWeight};
///
/// fn load(layers: &[Layer], device: &Device) -> Result<FrozenLinear<Box<dyn FrozenWeight>>> {
///     match fuse_sparse(layers, device) {
///         Ok(sparse) => Ok(sparse.boxed()),
///         Err(_) => Ok(fuse_linear(layers, device)?.boxed()),
///     }
/// }
/// ```
///
/// # Errors
///
/// As for [`fuse_linear`], and as for [`compress`], which refuses a weight that is not 2:4.
pub fn fuse_sparse(layers: &[Layer], device: &Device) -> Result<SparseLinear> {
    let (weight, bias) = (fuse_for_gemm(layers, device)?, load_biases(layers, device)?);
    let activations = match weight.activations {
        Activations::Unquantized => Activations::Dynamic(Granularity::PerRow),
        declared => declared,
    };
    compress(&weight.tensor)
        .and_then(|packed| SparseLinear::new(packed, bias, activations))
        .about(format_args!("`{}`", layers[0].name()))
}

pub(crate) fn check_tensor_core_format(layer: &Layer) -> Result<()> {
    let (name, format) = (layer.name(), layer.format());
    ensure!(
        matches!(format, Format::E4M3 | Format::E5M2),
        Unsupported,
        "`{name}` is {format}, which NVIDIA's tensor cores cannot multiply; call `recode_fnuz`"
    );
    Ok(())
}

/// [`fuse`], with the activations that a GEMM takes beside such a weight.
pub(crate) fn fuse_for_gemm(layers: &[Layer], device: &Device) -> Result<Weight> {
    layers.iter().try_for_each(check_tensor_core_format)?;
    let mut weight = fuse(layers, device)?;
    weight.activations = match (weight.tensor.granularity(), weight.activations) {
        (Granularity::PerTensor | Granularity::PerRow, declared)
        | (Granularity::Block128x128, declared @ Activations::Unquantized) => declared,
        _ => Activations::Dynamic(Granularity::Group1x128),
    };
    Ok(weight)
}

fn load_biases(layers: &[Layer], device: &Device) -> Result<Option<Tensor>> {
    let bias =
        fuse_biases(layers)?.map(|values| Tensor::from_slice(device, &values, [values.len()]));
    Ok(bias.transpose()?)
}

/// The biases of layers, one after another, or `None` if none of them has one.
pub(crate) fn fuse_biases(layers: &[Layer]) -> Result<Option<Vec<f32>>> {
    let (mut values, mut any) = (Vec::new(), false);
    for layer in layers {
        let ([rows, cols], stored, start) = (layer.window.clone(), layer.stored, values.len());
        let Some(bias) = stored.part("bias").filter(|_| cols.start == 0) else {
            values.resize(start + rows.len(), 0.0);
            continue;
        };
        let (name, length) = (bias.name, stored.shape[0]);
        let shape: Vec<_> = stored.count.into_iter().chain([length]).collect();
        ensure!(
            bias.shape == shape && bias.is_float() && stored.part("bias_scale").is_none(),
            "`{name}` is {:?} of {}, but it must be {shape:?} of F32, F16, BF16 or unscaled FP8",
            bias.shape,
            bias.dtype
        );
        let first = layer.index * length;
        bias.read_f32(first + rows.start..first + rows.end, &mut values)?;
        ensure!(
            values[start..].iter().all(|value| value.is_finite()),
            "`{name}` holds NaN or an infinity"
        );
        any = true;
    }
    Ok(any.then_some(values))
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

    /// Copies this view of a 2:4 sparse layer to `device`, compressed and ready to run.
    ///
    /// # Errors
    ///
    /// As for [`fuse_sparse`].
    pub fn load_sparse(&self, device: &Device) -> Result<SparseLinear> {
        fuse_sparse(std::slice::from_ref(self), device)
    }

    /// Copies the bias of this view's rows to `device`, as f32. Of a layer's shards of columns, only
    /// the first has it.
    ///
    /// # Errors
    ///
    /// If the bias is not a finite vector of the layer's rows, or the device has no room.
    pub fn bias(&self, device: &Device) -> Result<Option<Tensor>> {
        load_biases(std::slice::from_ref(self), device)
    }
}
