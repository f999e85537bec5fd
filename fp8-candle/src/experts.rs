//! The layer of experts for inference.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Error, Result, Tensor, bail};
use fp8_checkpoint::Layer;
use fp8_ops::{Activation, Granularity, experts};

use crate::{Bridge, autograd};

const FORWARD: &str = "FrozenExperts::forward";

/// A mixture of gated MLPs whose weights are FP8. Clones share them.
///
/// One call routes the tokens, runs both GEMMs and sums each token's results, and copies nothing to
/// the host. On a GPU, the weights are in this library's memory pool, not in candle's allocator.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use fp8_candle::{Activation, Bridge, FrozenExperts, Granularity};
///
/// let device = Device::cuda_if_available(0)?;
/// let gate_up = Tensor::randn(0f32, 0.1, (4, 2 * 48, 64), &device)?;
/// let down = Tensor::randn(0f32, 0.1, (4, 64, 48), &device)?;
/// let (bridge, rows) = (Bridge::new(&device)?, Granularity::PerRow);
/// let layer = FrozenExperts::quantize(&bridge, &gate_up, &down, rows, Activation::Silu)?;
///
/// let x = Tensor::randn(0f32, 1.0, (2, 64), &device)?;
/// let choices = Tensor::new(&[[0u32, 3], [2, 0]], &device)?;
/// let weights = Tensor::new(&[[0.7f32, 0.3], [0.5, 0.5]], &device)?;
/// assert_eq!(layer.forward(&x, &choices, &weights)?.dims(), [2, 64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FrozenExperts {
    // Dropped before the bridge, since freeing it waits for work on the bridge's stream.
    layer: Arc<experts::FrozenExperts>,
    bridge: Bridge,
}

impl FrozenExperts {
    /// Loads the range `experts` from views of all of a layer's experts, which
    /// [`Checkpoint::experts`](crate::Checkpoint::experts) gives.
    ///
    /// `gate_up` has the gates and the up projections, or one stack that holds both.
    ///
    /// # Errors
    ///
    /// If a projection lacks that range, and as for [`fp8_checkpoint::load_experts`].
    pub fn from_layers(
        bridge: &Bridge,
        gate_up: &[&[Layer]],
        down: &[Layer],
        activation: Activation,
        experts: Range<usize>,
    ) -> Result<Self> {
        let all = gate_up.iter().copied().chain([down]);
        let held: Option<Vec<_>> = all.clone().map(|it| it.get(experts.clone())).collect();
        let Some([gate_up @ .., held_down]) = held.as_deref() else {
            bail!(
                "FrozenExperts::from_layers: `experts` is {experts:?}, but the projections have \
                 {:?} experts",
                Vec::from_iter(all.map(<[_]>::len))
            );
        };
        let layer = fp8_checkpoint::load_experts(gate_up, held_down, activation, &bridge.fp8);
        let layer = layer.map_err(Error::wrap)?;
        Self::new(bridge, layer.shard(experts.start, down.len()))
    }

    /// Quantizes copies of `gate_up[E, 2H, K]` and `down[E, K, H]` to E4M3, and waits for that.
    ///
    /// # Errors
    ///
    /// As for [`experts::FrozenExperts::quantize`] and [`Call::input`](crate::Call::input).
    pub fn quantize(
        bridge: &Bridge,
        gate_up: &Tensor,
        down: &Tensor,
        granularity: Granularity,
        activation: Activation,
    ) -> Result<Self> {
        // SAFETY: nothing goes on the call's stream, and the work on ours is waited for.
        let call = unsafe { bridge.call("FrozenExperts::quantize") };
        let (gate_up, down) = (call.input("gate_up", gate_up)?, call.input("down", down)?);
        bridge.device().synchronize()?;
        let layer =
            experts::FrozenExperts::quantize(gate_up.view(), down.view(), granularity, activation);
        // After this, nothing reads candle's tensors, and the layer is ready for any stream.
        let stream = bridge.fp8.default_stream();
        stream.synchronize().map_err(Error::wrap)?;
        Self::new(bridge, layer)
    }

    /// The weighted sum of each token's experts, in the shape and the dtype of `x[…, K]`.
    ///
    /// `choices[…, J]` holds the ids of each token's experts, as u32, i32 or i64, and `weights` has
    /// its shape. An id that the layer does not hold adds nothing. A backward pass that reaches the
    /// result fails, since the layer has no gradient.
    ///
    /// # Errors
    ///
    /// If a shape or a dtype does not fit, and as for [`Call::input`](crate::Call::input).
    pub fn forward(&self, x: &Tensor, choices: &Tensor, weights: &Tensor) -> Result<Tensor> {
        // SAFETY: the op is on the call's stream and fills `out`. `self` drops its layer first.
        let call = unsafe { self.bridge.call(FORWARD) };
        let inputs = [
            call.input("x", x)?,
            call.input("choices", choices)?,
            call.input("weights", weights)?,
        ];
        let [tokens, ids, shares] = inputs.each_ref().map(|input| input.view());
        let bytes = self.layer.workspace_size(tokens.rows(), ids.cols());
        let mut out = call.output(x.shape(), x.dtype())?;
        call.with_workspace(bytes.map_err(Error::wrap)?, |workspace| {
            let out = out.view_mut();
            (self.layer).forward_into(call.stream(), tokens, ids, shares, out, workspace)
        })?;
        drop(inputs);
        autograd::record(FORWARD, out, [x, weights, x], |_, _| {
            bail!("{FORWARD}: the layer has no gradient; `detach` its inputs or its result")
        })
    }

    fn new(bridge: &Bridge, layer: fp8_ops::Result<experts::FrozenExperts>) -> Result<Self> {
        Ok(Self {
            layer: Arc::new(layer.map_err(Error::wrap)?),
            bridge: bridge.clone(),
        })
    }
}
