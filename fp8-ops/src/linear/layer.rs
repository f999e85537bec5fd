//! A layer that owns its parameters.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use fp8_core::plumbing::{check_placement, ensure, error, new_output, new_workspace};
use fp8_core::{DType, Device, Result, Shape, Tensor, TensorMut, TensorRef};

use super::checks::{check_bias, output_shape};
use super::{
    Activations, Backward, DelayedScales, Forward, FrozenLinear, Gradients, GradientsMut, Keep,
    Recipe,
};
use crate::quantize::check_high_precision;

const FORWARD: &str = "Linear::forward";
const BACKWARD: &str = "Linear::backward";

/// A trainable linear layer, with explicit forward and backward passes.
///
/// The parameters stay in f32, f16 or bf16, and each pass quantizes them under the [`Recipe`]. Any
/// sizes work. The passes allocate, and run on the device's default stream: for a graph, use
/// [`Forward`] and [`Backward`]. The [module](super) has an example.
#[derive(Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    recipe: Recipe,
    compute_dtype: Option<DType>,
    delayed: DelayedScales,
    /// Unique to this layer.
    id: u64,
    /// How often the weight has been lent for writing.
    version: u64,
}

/// What [`Linear::forward`] leaves for [`Linear::backward`]. The input is in it, so need not be
/// kept.
#[derive(Debug)]
pub struct Saved {
    bytes: Tensor,
    input: (DType, Shape),
    output: (DType, Shape),
    recipe: Recipe,
    id: u64,
    version: u64,
}

impl Linear {
    /// A layer with a `weight` of `[N, K]`, and perhaps a `bias` of `[N]`.
    ///
    /// # Errors
    ///
    /// If they have other shapes, are not f32, f16 or bf16, or are on different devices.
    pub fn new(weight: Tensor, bias: Option<Tensor>, recipe: Recipe) -> Result<Self> {
        const OP: &str = "Linear::new";
        static LAYERS: AtomicU64 = AtomicU64::new(0);
        let (device, bias_view) = (weight.device(), bias.as_ref().map(Tensor::view));
        check_high_precision(OP, "weight", weight.dtype())?;
        check_bias(OP, bias_view.as_ref(), weight.shape())?;
        let stream = device.default_stream();
        check_placement(OP, &stream, &[("bias", bias_view.as_ref())], &[])?;
        Ok(Self {
            delayed: DelayedScales::new(device, recipe)?,
            weight,
            bias,
            recipe,
            compute_dtype: None,
            id: LAYERS.fetch_add(1, Ordering::Relaxed),
            version: 0,
        })
    }

    /// Gives the output this dtype, as autocast does. By default it has the input's.
    ///
    /// # Errors
    ///
    /// If it is not f32, f16 or bf16.
    pub fn compute_dtype(mut self, dtype: DType) -> Result<Self> {
        check_high_precision("Linear::compute_dtype", "dtype", dtype)?;
        self.compute_dtype = Some(dtype);
        Ok(self)
    }

    /// The recipe.
    pub fn recipe(&self) -> Recipe {
        self.recipe
    }

    /// Changes the recipe, and starts any delayed scaling afresh.
    ///
    /// # Errors
    ///
    /// If the state of that scaling cannot be allocated.
    pub fn set_recipe(&mut self, recipe: Recipe) -> Result<()> {
        self.delayed = DelayedScales::new(self.device(), recipe)?;
        self.recipe = recipe;
        Ok(())
    }

    /// The device that holds the parameters.
    pub fn device(&self) -> &Device {
        self.weight.device()
    }

    /// The weight: `[N, K]`.
    pub fn weight(&self) -> TensorRef<'_> {
        self.weight.view()
    }

    /// The weight, for an optimizer. What earlier forward passes saved is then stale.
    pub fn weight_mut(&mut self) -> TensorMut<'_> {
        self.version += 1;
        self.weight.view_mut()
    }

    /// The bias: `[N]`.
    pub fn bias(&self) -> Option<TensorRef<'_>> {
        self.bias.as_ref().map(Tensor::view)
    }

    /// The bias, for an optimizer.
    pub fn bias_mut(&mut self) -> Option<TensorMut<'_>> {
        self.bias.as_mut().map(Tensor::view_mut)
    }

    /// The state of the delayed casts, to [`update`](DelayedScales::update) after each step.
    pub fn delayed_scales(&mut self) -> &mut DelayedScales {
        &mut self.delayed
    }

    /// Takes `x[…, K]` to `[…, N]`, and saves what the backward pass needs.
    ///
    /// # Errors
    ///
    /// If `x` has another width or device, or is not f32, f16 or bf16. Also if the device is out of
    /// memory, or during a capture.
    pub fn forward<'a>(&mut self, x: impl Into<TensorRef<'a>>) -> Result<(Tensor, Saved)> {
        const OP: &str = FORWARD;
        let x = x.into();
        let mut out = self.new_output(OP, &x)?;
        let output = (out.dtype(), out.shape());
        let pass = Forward::new(self.recipe, x, &self.weight, &mut out).delayed(&mut self.delayed);
        let size = [pass.saved_size(Keep::Input)?];
        let mut bytes = new_output(OP, self.weight.device(), DType::U8, size)?;
        let pass = pass.save(Keep::Input, &mut bytes);
        run_forward(self.weight.device(), pass, self.bias.as_ref())?;
        let saved = Saved {
            bytes,
            input: (x.dtype(), x.shape()),
            output,
            recipe: self.recipe,
            id: self.id,
            version: self.version,
        };
        Ok((out, saved))
    }

    /// [`forward`](Self::forward) that saves and records nothing. Delayed casts are dynamic here.
    ///
    /// # Errors
    ///
    /// As for [`forward`](Self::forward).
    pub fn infer<'a>(&self, x: impl Into<TensorRef<'a>>) -> Result<Tensor> {
        let x = x.into();
        let mut out = self.new_output("Linear::infer", &x)?;
        let pass = Forward::new(self.recipe.without_delay(), x, &self.weight, &mut out);
        run_forward(self.device(), pass, self.bias.as_ref())?;
        Ok(out)
    }

    /// All the gradients, given that of the output.
    ///
    /// # Errors
    ///
    /// - `saved` is from another layer, or the recipe or the weight has changed since.
    /// - `grad_output` has not the shape, dtype and device of the output.
    /// - The device is out of memory, or a capture is under way.
    pub fn backward<'a>(
        &mut self,
        saved: &Saved,
        grad_output: impl Into<TensorRef<'a>>,
    ) -> Result<Gradients> {
        let like =
            |(dtype, shape): (DType, Shape)| new_output(BACKWARD, self.device(), dtype, shape);
        let like_tensor = |tensor: &Tensor| like((tensor.dtype(), tensor.shape()));
        let mut gradients = Gradients {
            input: like(saved.input)?,
            weight: like_tensor(&self.weight)?,
            bias: self.bias.as_ref().map(like_tensor).transpose()?,
        };
        self.backward_into(saved, grad_output, gradients.view_mut())?;
        Ok(gradients)
    }

    /// [`backward`](Self::backward) for only the gradients that have buffers, which it can add to.
    ///
    /// # Errors
    ///
    /// As for [`backward`](Self::backward) and [`Backward::run`].
    pub fn backward_into<'a>(
        &mut self,
        saved: &Saved,
        grad_output: impl Into<TensorRef<'a>>,
        gradients: GradientsMut,
    ) -> Result<()> {
        let (grad_output, device) = (grad_output.into(), self.weight.device());
        self.check_saved(saved, &grad_output)?;
        let pass = Backward::new(self.recipe, grad_output, &self.weight, gradients)
            .saved(Keep::Input, &saved.bytes)
            .delayed(&mut self.delayed);
        let mut workspace = new_workspace(BACKWARD, device, pass.workspace_size()?)?;
        pass.run(&device.default_stream(), &mut workspace)
    }

    /// A copy for inference, whose weight is E4M3 with a scale for each row. Against activations
    /// in 1×128 blocks it has one for each 128×128 block instead.
    ///
    /// # Errors
    ///
    /// As for [`FrozenLinear::new`], and if the copy cannot be allocated.
    pub fn freeze(&self, activations: Activations) -> Result<FrozenLinear> {
        FrozenLinear::quantize(&self.weight, self.bias(), activations)
    }

    fn new_output(&self, op: &str, x: &TensorRef) -> Result<Tensor> {
        let stream = self.device().default_stream();
        check_placement(op, &stream, &[("x", Some(x))], &[])?;
        let shape = output_shape(op, x, self.weight.shape())?;
        let dtype = self.compute_dtype.unwrap_or(x.dtype());
        new_output(op, self.device(), dtype, shape)
    }

    fn check_saved(&self, saved: &Saved, grad_output: &TensorRef) -> Result<()> {
        ensure!(
            saved.id == self.id,
            BACKWARD, "saved" => "must come from this layer's forward pass, but it is from another \
             layer"
        );
        if let Some(change) = saved.recipe.difference(&self.recipe) {
            return Err(error!(
                InvalidArgument,
                BACKWARD => "both passes must use one recipe, but since `saved` was made {change}"
            ));
        }
        ensure!(
            saved.version == self.version,
            BACKWARD => "both passes must see one weight, but `weight_mut` was called since \
             `saved` was made"
        );
        let (dtype, shape) = saved.output;
        ensure!(
            (grad_output.dtype(), grad_output.shape()) == saved.output,
            BACKWARD, "grad_output" => "must be {shape} of {dtype} like the output, but it is {} \
             of {}",
            grad_output.shape(),
            grad_output.dtype()
        );
        let stream = self.device().default_stream();
        let inputs = [("grad_output", Some(grad_output))];
        check_placement(BACKWARD, &stream, &inputs, &[])
    }
}

fn run_forward<'a>(device: &Device, mut pass: Forward<'a>, bias: Option<&'a Tensor>) -> Result<()> {
    if let Some(bias) = bias {
        pass = pass.bias(bias);
    }
    let mut workspace = new_workspace(FORWARD, device, pass.workspace_size()?)?;
    pass.run(&device.default_stream(), &mut workspace)
}

/// Like `Linear(16 → 32, bias, i:dyn_ten_e4m3,w:dyn_ten_e4m3,go:dyn_ten_e5m2)`.
impl fmt::Display for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (inputs, outputs) = (self.weight.cols(), self.weight.rows());
        let bias = if self.bias.is_some() { "bias, " } else { "" };
        write!(f, "Linear({inputs} → {outputs}, {bias}{})", self.recipe)
    }
}
