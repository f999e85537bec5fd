//! The gated MLP for inference.

use candle_core::{Module, Result, Tensor, bail};
use fp8_ops::Activation;
use fp8_ops::linear::FrozenPass;

use super::{FrozenLinear, Source};
use crate::autograd;

const NEW: &str = "FrozenMlp::new";
const FORWARD: &str = "FrozenMlp::forward";

/// A gated MLP whose weights are FP8: `down(activation(gate(x)) × up(x))`. Clones share them.
///
/// The activation takes no kernel of its own. A backward pass that reaches a result fails: to train
/// around an MLP, call its layers one by one.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// use fp8_candle::{Activation, Activations, Bridge, FrozenLinear, FrozenMlp, Granularity};
///
/// let bridge = Bridge::new(&Device::Cpu)?;
/// let random = |shape| Tensor::randn(0f32, 0.1, shape, bridge.device());
/// let layer = |shape| {
///     let original = candle_nn::Linear::new(random(shape)?, None);
///     FrozenLinear::quantize(&bridge, &original, Activations::Dynamic(Granularity::PerRow))
/// };
/// let mlp = FrozenMlp::new(layer((2 * 96, 64))?, Activation::Silu, layer((64, 96))?)?;
/// assert_eq!(mlp.forward(&random((8, 64))?)?.dims(), [8, 64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FrozenMlp {
    gate_up: FrozenLinear,
    activation: Activation,
    down: FrozenLinear,
}

impl FrozenMlp {
    /// `gate_up` has the rows of the gate, then those of the up projection. Either layer may be sparse.
    ///
    /// # Errors
    ///
    /// If `gate_up` does not have two rows for each column of `down`, or they are on different devices.
    pub fn new(gate_up: FrozenLinear, activation: Activation, down: FrozenLinear) -> Result<Self> {
        let ([rows, _], [_, width]) = (gate_up.shape(), down.shape());
        if rows != 2 * width {
            bail!(
                "{NEW}: `gate_up` must have {} rows, as `down` has {width} columns, but it has {rows}",
                2 * width
            );
        }
        let (device, other) = (gate_up.bridge.device(), down.bridge.device());
        if !device.same_device(other) {
            bail!("{NEW}: `down` must be on {device:?} like `gate_up`, but it is on {other:?}");
        }
        Ok(Self {
            gate_up,
            activation,
            down,
        })
    }

    /// [`forward`](Module::forward) of a norm, which is fused with the first quantization.
    ///
    /// # Errors
    ///
    /// As for [`FrozenLinear::forward_fused`].
    pub fn forward_fused(&self, x: Source) -> Result<Tensor> {
        self.run(x, None)
    }

    /// The second half of a decoder's block: `sum + mlp(rms_norm(sum))`, where `sum = x + residual`.
    ///
    /// `norm` is the [`Source::rms_norm`] of `x`, which is usually the output of attention. Neither
    /// addition takes a kernel of its own.
    ///
    /// # Errors
    ///
    /// If `norm` is another kind of source, `residual` differs from `x` in shape or dtype, or the MLP
    /// changes the width. Also as for [`FrozenLinear::forward_fused`].
    pub fn forward_residual(&self, norm: Source, residual: &Tensor) -> Result<Tensor> {
        let ([_, inputs], [outputs, _]) = (self.gate_up.shape(), self.down.shape());
        if inputs != outputs {
            bail!(
                "{FORWARD}: `residual` cannot be added, since the MLP takes {inputs} columns to \
                 {outputs}; use `forward_fused`"
            );
        }
        self.run(norm, Some(residual))
    }

    fn run(&self, x: Source, residual: Option<&Tensor>) -> Result<Tensor> {
        // SAFETY: the pass is on the call's stream and fills `out`. A layer drops its weight first.
        let call = unsafe { self.gate_up.bridge.call(FORWARD) };
        let out = x.with_view(&call, |source, options| {
            let residual = residual.map(|it| call.input("residual", it)).transpose()?;
            let (gate_up, down) = ([self.gate_up.view()], self.down.view());
            let pass = |source| FrozenPass::new(source, &gate_up, options);
            let pass = match &residual {
                Some(residual) => pass(source.residual(residual.view())).residual_block(),
                None => pass(source),
            };
            let pass = pass.gated(self.activation, &down);
            self.down.run(&call, pass, x.x)
        })?;
        // An RMSNorm, which alone takes a residual, leaves the third place free.
        let [x, second, third] = x.tensors();
        autograd::refuse(FORWARD, out, [x, second, residual.unwrap_or(third)])
    }
}

impl Module for FrozenMlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.run(Source::plain(x), None)
    }
}
