//! The layer for inference.

use std::sync::Arc;

use candle_core::{Error, Module, Result, Tensor};
use candle_nn::VarBuilder;
use fp8_checkpoint::{Checkpoint, Layer};
use fp8_ops::MatmulOptions;
use fp8_ops::linear::{self, Activations, Recipe};

use crate::autograd::{self, Gradients};
use crate::parameters::{self, output_dims};
use crate::{Bridge, Input, Linear};

const FORWARD: &str = "FrozenLinear::forward";

/// A linear layer whose weight is FP8. Clones share it.
///
/// On a GPU, the weight and the bias are in this library's memory pool, not in candle's allocator.
///
/// The output has the input's dtype. A gradient passes back to the input as if that were not
/// quantized, so adapters such as LoRA can train around the layer.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// use fp8_candle::{Activations, Bridge, FrozenLinear, Granularity};
///
/// let device = Device::cuda_if_available(0)?;
/// let original = candle_nn::Linear::new(Tensor::randn(0f32, 1.0, (32, 64), &device)?, None);
/// let per_token = Activations::Dynamic(Granularity::PerRow);
/// let layer = FrozenLinear::quantize(&Bridge::new(&device)?, &original, per_token)?;
///
/// let y = layer.forward(&Tensor::randn(0f32, 1.0, (2, 8, 64), &device)?)?;
/// assert_eq!(y.dims(), [2, 8, 32]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FrozenLinear {
    // Dropped before the bridge, since freeing it waits for work on the bridge's stream.
    layer: Arc<linear::FrozenLinear>,
    bridge: Bridge,
}

impl FrozenLinear {
    /// Loads an FP8 layer, such as `model.layers.0.mlp.up_proj`, with its bias if it has one.
    ///
    /// It keeps the file's codes, and takes its input as the checkpoint's config says.
    ///
    /// # Errors
    ///
    /// If there is no such FP8 layer, and as for [`fp8_checkpoint::fuse_linear`].
    pub fn from_checkpoint(bridge: &Bridge, checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        Self::from_layers(bridge, &[checkpoint.layer(name).map_err(Error::wrap)?])
    }

    /// Loads layers that share an input, or shards of them, as one.
    ///
    /// # Errors
    ///
    /// As for [`fp8_checkpoint::fuse_linear`].
    pub fn from_layers(bridge: &Bridge, layers: &[Layer]) -> Result<Self> {
        let layer = fp8_checkpoint::fuse_linear(layers, &bridge.fp8).map_err(Error::wrap)?;
        Ok(Self::new(bridge, layer))
    }

    /// Quantizes the layer that [`candle_nn::linear_b`] would load.
    ///
    /// # Errors
    ///
    /// As for [`Linear::load`] and [`FrozenLinear::quantize`].
    pub fn load(
        bridge: &Bridge,
        in_features: usize,
        out_features: usize,
        bias: bool,
        vb: VarBuilder,
        activations: Activations,
    ) -> Result<Self> {
        let layer = parameters::load("FrozenLinear::load", in_features, out_features, bias, vb)?;
        Self::quantize(bridge, &layer, activations)
    }

    /// Quantizes a copy of `layer` to E4M3, and waits for that.
    ///
    /// The weight gets a scale for each row, or for each 128×128 block if the activations have one
    /// for each 1×128 block.
    ///
    /// # Errors
    ///
    /// If the weight is not a matrix, the bias does not fit it, either is not f32, f16 or bf16, or
    /// no GEMM takes such activations. Also as for [`Call::input`](crate::Call::input).
    pub fn quantize(
        bridge: &Bridge,
        layer: &candle_nn::Linear,
        activations: Activations,
    ) -> Result<Self> {
        // SAFETY: nothing goes on the call's stream, and the work on ours is waited for.
        let call = unsafe { bridge.call("FrozenLinear::quantize") };
        let weight = call.input("weight", layer.weight())?;
        let bias = layer
            .bias()
            .map(|bias| call.input("bias", bias))
            .transpose()?;
        bridge.device().synchronize()?;
        let bias = bias.as_ref().map(Input::view);
        let layer = linear::FrozenLinear::quantize(weight.view(), bias, activations);
        // After this, nothing reads candle's tensors, and the layer is ready for any stream.
        let stream = bridge.fp8.default_stream();
        stream.synchronize().map_err(Error::wrap)?;
        Ok(Self::new(bridge, layer.map_err(Error::wrap)?))
    }

    fn new(bridge: &Bridge, layer: linear::FrozenLinear) -> Self {
        Self {
            layer: Arc::new(layer),
            bridge: bridge.clone(),
        }
    }

    fn backward(&self, x: &Tensor, grad_output: &Tensor) -> Result<Gradients> {
        // SAFETY: the op is on the call's stream and fills `weight`. `self` drops its layer first.
        let call = unsafe { self.bridge.call("FrozenLinear::backward") };
        let mut weight = call.output(&self.layer.weight().shape()[..], x.dtype())?;
        fp8_ops::dequantize_into(call.stream(), self.layer.weight(), weight.view_mut())
            .map_err(Error::wrap)?;
        let parameters = candle_nn::Linear::new(weight.into_tensor(), None);
        Linear::new(&self.bridge, parameters, Recipe::unquantized()).backward(x, grad_output)
    }
}

impl Module for FrozenLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // SAFETY: the op is on the call's stream and fills `out`. `self` drops its layer first.
        let call = unsafe { self.bridge.call(FORWARD) };
        let (input, layer) = (call.input("x", x)?, &*self.layer);
        let options = MatmulOptions::new(input.view().dtype());
        let bytes = layer
            .workspace_size(input.view(), &options)
            .map_err(Error::wrap)?;
        let mut out = call.output(output_dims(x, layer.weight().shape()[0]), x.dtype())?;
        call.with_workspace(bytes, |workspace| {
            layer.forward_into(
                call.stream(),
                input.view(),
                &options,
                out.view_mut(),
                workspace,
            )
        })?;
        drop(input);
        let layer = self.clone();
        autograd::record(FORWARD, out, [x; 3], move |x, gradient| {
            layer.backward(x, gradient)
        })
    }
}
