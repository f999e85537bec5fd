//! The layer of experts for inference.

use std::fmt::Debug;
use std::ops::RangeBounds;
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
/// let device = Device::Cpu;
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
    /// [`Checkpoint::experts`](crate::Checkpoint::experts) gives. The range is `..` unless ranks
    /// share the layer, and then their results add up to the whole layer's.
    ///
    /// `gate_up` has the gates and the up projections, or one stack that holds both.
    ///
    /// # Errors
    ///
    /// If the projections differ in their number of experts or lack that range, and as for
    /// [`fp8_checkpoint::load_experts`].
    pub fn from_layers(
        bridge: &Bridge,
        gate_up: &[&[Layer]],
        down: &[Layer],
        activation: Activation,
        experts: impl RangeBounds<usize> + Debug,
    ) -> Result<Self> {
        const OP: &str = "FrozenExperts::from_layers";
        let total = down.len();
        if let Some(other) = gate_up.iter().find(|views| views.len() != total) {
            bail!(
                "{OP}: `gate_up` must have {total} experts like `down`, but it has {}",
                other.len()
            );
        }
        let range = (experts.start_bound().cloned(), experts.end_bound().cloned());
        let ids = Vec::from_iter(0..total);
        let Some(&[first, ..]) = ids.get(range) else {
            bail!("{OP}: `experts` must be some of the {total} in `down`, but it is {experts:?}");
        };
        let gate_up = Vec::from_iter(gate_up.iter().map(|views| &views[range]));
        let layer = bridge.load(|device| {
            fp8_checkpoint::load_experts(&gate_up, &down[range], activation, device)
        })?;
        let layer = layer.shard(first, total).map_err(Error::wrap)?;
        Ok(Self::new(bridge, layer))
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
        // SAFETY: nothing goes on the call's stream, and `load` waits for the work on ours.
        let call = unsafe { bridge.call("FrozenExperts::quantize") };
        let (gate_up, down) = (call.input("gate_up", gate_up)?, call.input("down", down)?);
        let layer = bridge.load(|_| {
            experts::FrozenExperts::quantize(gate_up.view(), down.view(), granularity, activation)
        })?;
        Ok(Self::new(bridge, layer))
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
        autograd::refuse(FORWARD, out, [x, weights, x])
    }

    fn new(bridge: &Bridge, layer: experts::FrozenExperts) -> Self {
        Self {
            layer: Arc::new(layer),
            bridge: bridge.clone(),
        }
    }
}
