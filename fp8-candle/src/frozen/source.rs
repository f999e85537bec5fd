//! A norm or an activation that is fused with a layer's quantization of its input.

use candle_core::{Result, Tensor};
use fp8_ops::{Activation, MatmulOptions};

use crate::Call;

/// A norm or an activation that is yet to be computed, as the input of a
/// [`FrozenLinear`](crate::FrozenLinear) or a [`FrozenMlp`](crate::FrozenMlp).
///
/// The layer computes it in f32 and quantizes it in one kernel, which saves a launch and a trip
/// through memory.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use fp8_candle::{Activations, Bridge, FrozenLinear, Granularity, Source};
///
/// let device = Device::Cpu;
/// let identity = candle_nn::Linear::new(Tensor::new(&[[1f32, 0.0], [0.0, 1.0]], &device)?, None);
/// let per_token = Activations::Dynamic(Granularity::PerRow);
/// let layer = FrozenLinear::quantize(&Bridge::new(&device)?, &identity, per_token)?;
///
/// let x = Tensor::new(&[3f32, -3.0], &device)?;
/// let weight = Tensor::new(&[2f32, 1.0], &device)?;
/// let y = layer.forward_fused(Source::rms_norm(&x, &weight, 1e-6))?;
/// assert_eq!(y.round_to(3)?.to_vec1::<f32>()?, [2.0, -1.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Source<'a> {
    pub(super) x: &'a Tensor,
    producer: Producer<'a>,
}

#[derive(Clone, Copy, Debug)]
enum Producer<'a> {
    None,
    RmsNorm {
        weight: &'a Tensor,
        epsilon: f32,
    },
    LayerNorm {
        weight: &'a Tensor,
        bias: &'a Tensor,
        epsilon: f32,
    },
    Gated {
        up: &'a Tensor,
        activation: Activation,
    },
}

impl<'a> Source<'a> {
    /// What [`candle_nn::ops::rms_norm`] computes.
    pub fn rms_norm(x: &'a Tensor, weight: &'a Tensor, epsilon: f32) -> Self {
        let producer = Producer::RmsNorm { weight, epsilon };
        Self { x, producer }
    }

    /// What [`candle_nn::ops::layer_norm`] computes.
    pub fn layer_norm(x: &'a Tensor, weight: &'a Tensor, bias: &'a Tensor, epsilon: f32) -> Self {
        let producer = Producer::LayerNorm {
            weight,
            bias,
            epsilon,
        };
        Self { x, producer }
    }

    /// `activation(x) × up`. The two have one shape and dtype, and may be halves of one tensor.
    pub fn gated(x: &'a Tensor, up: &'a Tensor, activation: Activation) -> Self {
        let producer = Producer::Gated { up, activation };
        Self { x, producer }
    }

    pub(super) fn plain(x: &'a Tensor) -> Self {
        let producer = Producer::None;
        Self { x, producer }
    }

    /// The tensors that it reads, with `x` repeated to make three.
    pub(super) fn tensors(&self) -> [&'a Tensor; 3] {
        let x = self.x;
        match self.producer {
            Producer::None => [x; 3],
            Producer::RmsNorm { weight, .. } => [x, weight, x],
            Producer::LayerNorm { weight, bias, .. } => [x, weight, bias],
            Producer::Gated { up, .. } => [x, up, x],
        }
    }

    /// Lends the tensors to `read`, with options that give a result in the dtype of `x`.
    pub(super) fn with_view<T>(
        &self,
        call: &Call,
        read: impl FnOnce(fp8_ops::Source, &MatmulOptions) -> Result<T>,
    ) -> Result<T> {
        let input = call.input("x", self.x)?;
        let x = input.view();
        let read = |source: fp8_ops::Source| read(source, &MatmulOptions::new(x.dtype()));
        match self.producer {
            Producer::None => read(x.into()),
            Producer::RmsNorm { weight, epsilon } => {
                let weight = call.input("weight", weight)?;
                let norm = fp8_ops::Source::rms_norm(x).epsilon(epsilon);
                read(norm.weight(weight.view()))
            }
            Producer::LayerNorm {
                weight,
                bias,
                epsilon,
            } => {
                let (weight, bias) = (call.input("weight", weight)?, call.input("bias", bias)?);
                let norm = fp8_ops::Source::layer_norm(x).epsilon(epsilon);
                read(norm.weight(weight.view()).bias(bias.view()))
            }
            Producer::Gated { up, activation } => {
                let up = call.input("up", up)?;
                read(fp8_ops::Source::gated(x, up.view(), activation))
            }
        }
    }
}
