//! The trainable layer.

use std::fmt;

use candle_core::{Error, Module, Result, Tensor};
use candle_nn::VarBuilder;
use fp8_ops::linear::{Backward, Forward, GradientsMut, Recipe};

use crate::autograd::{self, Gradients};
use crate::parameters::{self, output_dims};
use crate::{Bridge, Input, Output};

const FORWARD: &str = "Linear::forward";
const BACKWARD: &str = "Linear::backward";

/// A linear layer that keeps candle's own parameters, and multiplies in FP8 in both passes.
///
/// The output has the input's dtype, and each gradient that of its own tensor. So f32 parameters can
/// serve a bf16 model.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
/// use fp8_candle::{Bridge, Linear, Recipe};
///
/// let device = Device::Cpu;
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &device);
/// let layer = Linear::load(&Bridge::new(&device)?, 64, 32, true, vb, Recipe::rowwise())?;
///
/// let x = Tensor::randn(0f32, 1.0, (16, 64), &device)?;
/// let loss = || layer.forward(&x)?.sqr()?.mean_all();
/// let before = loss()?;
/// SGD::new(variables.all_vars(), 0.5)?.backward_step(&before)?;
/// assert!(loss()?.to_scalar::<f32>()? < before.to_scalar::<f32>()?);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    bridge: Bridge,
    parameters: candle_nn::Linear,
    recipe: Recipe,
}

impl Linear {
    /// Shares the weight and the bias of `parameters`, so optimizers and `VarMap`s work as before.
    ///
    /// They are checked by each forward pass, which also refuses a recipe with delayed scaling.
    pub fn new(bridge: &Bridge, parameters: candle_nn::Linear, recipe: Recipe) -> Self {
        Self {
            bridge: bridge.clone(),
            parameters,
            recipe,
        }
    }

    /// Finds or initializes the parameters as [`candle_nn::linear_b`] does.
    ///
    /// # Errors
    ///
    /// If `vb` lacks a parameter, has it in another shape, or holds a layer that is quantized.
    pub fn load(
        bridge: &Bridge,
        in_features: usize,
        out_features: usize,
        bias: bool,
        vb: VarBuilder,
        recipe: Recipe,
    ) -> Result<Self> {
        let parameters = parameters::load("Linear::load", in_features, out_features, bias, vb)?;
        Ok(Self::new(bridge, parameters, recipe))
    }

    /// The weight and the bias, which [`FrozenLinear::quantize`](crate::FrozenLinear::quantize) takes.
    pub fn parameters(&self) -> &candle_nn::Linear {
        &self.parameters
    }

    pub(crate) fn backward(&self, x: &Tensor, grad_output: &Tensor) -> Result<Gradients> {
        let (weight, grad_output) = (self.parameters.weight(), grad_output.contiguous()?);
        // SAFETY: the pass is on the call's stream, uses candle's memory alone and fills its outputs.
        let call = unsafe { self.bridge.call(BACKWARD) };
        let [mut grad_x, mut grad_weight, mut grad_bias] = [None, None, None];
        let mut wanted = GradientsMut::new();
        let like = |tensor: &Tensor| call.output(tensor.shape(), tensor.dtype());
        if x.track_op() {
            wanted = wanted.input(grad_x.insert(like(x)?).view_mut());
        }
        if weight.track_op() {
            wanted = wanted.weight(grad_weight.insert(like(weight)?).view_mut());
        }
        if let Some(bias) = self.parameters.bias().filter(|bias| bias.track_op()) {
            wanted = wanted.bias(grad_bias.insert(like(bias)?).view_mut());
        }

        let (x, weight) = (call.input("x", x)?, call.input("weight", weight)?);
        let grad_output = call.input("grad_output", &grad_output)?;
        let pass =
            Backward::new(self.recipe, grad_output.view(), weight.view(), wanted).input(x.view());
        let bytes = pass.workspace_size().map_err(Error::wrap)?;
        call.with_workspace(bytes, |workspace| pass.run(call.stream(), workspace))?;
        Ok([grad_x, grad_weight, grad_bias]
            .map(|gradient| gradient.map(Output::into_tensor))
            .into())
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (self.parameters.weight(), self.parameters.bias());
        // SAFETY: the pass is on the call's stream, uses candle's memory alone and fills `out`.
        let call = unsafe { self.bridge.call(FORWARD) };
        let out = {
            let (input, weight) = (call.input("x", x)?, call.input("weight", weight)?);
            let bias = bias.map(|bias| call.input("bias", bias)).transpose()?;
            let mut out = call.output(output_dims(x, weight.view().rows()), x.dtype())?;
            let mut pass = Forward::new(self.recipe, input.view(), weight.view(), out.view_mut());
            if let Some(bias) = bias.as_ref().map(Input::view) {
                pass = pass.bias(bias);
            }
            let bytes = pass.workspace_size().map_err(Error::wrap)?;
            call.with_workspace(bytes, |workspace| pass.run(call.stream(), workspace))?;
            out
        };
        let layer = self.clone();
        let inputs = [x, weight, bias.unwrap_or(weight)];
        autograd::record(FORWARD, out, inputs, move |x, gradient| {
            layer.backward(x, gradient)
        })
    }
}

impl fmt::Display for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weight = self.parameters.weight().dims();
        write!(f, "Linear({weight:?}, {})", self.recipe)
    }
}
