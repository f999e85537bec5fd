//! Where a backward pass puts its results.

use fp8_core::{Tensor, TensorMut};

/// The gradients of a layer's input and parameters. Each has the shape and dtype of its tensor.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// `G·W`.
    pub input: Tensor,
    /// `Gᵀ·X`.
    pub weight: Tensor,
    /// The sum of the rows of the unquantized `G`, if the layer has a bias.
    pub bias: Option<Tensor>,
}

impl Gradients {
    /// All of them, as buffers for a later pass.
    pub fn view_mut(&mut self) -> GradientsMut<'_> {
        GradientsMut {
            input: Some(self.input.view_mut()),
            weight: Some(self.weight.view_mut()),
            bias: self.bias.as_mut().map(Tensor::view_mut),
            ..GradientsMut::new()
        }
    }
}

/// The caller's buffers for gradients, each f32, f16 or bf16. One with no buffer is not computed.
#[derive(Debug, Default)]
#[must_use]
pub struct GradientsMut<'a> {
    pub(crate) input: Option<TensorMut<'a>>,
    pub(crate) weight: Option<TensorMut<'a>>,
    pub(crate) bias: Option<TensorMut<'a>>,
    pub(crate) accumulate: bool,
    pub(crate) accumulate_input: bool,
}

impl<'a> GradientsMut<'a> {
    /// No buffers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Receives the input's gradient: `[…, K]`.
    pub fn input(mut self, out: impl Into<TensorMut<'a>>) -> Self {
        self.input = Some(out.into());
        self
    }

    /// Receives the weight's gradient: `[N, K]`.
    pub fn weight(mut self, out: impl Into<TensorMut<'a>>) -> Self {
        self.weight = Some(out.into());
        self
    }

    /// Receives the bias's gradient: `[N]`.
    pub fn bias(mut self, out: impl Into<TensorMut<'a>>) -> Self {
        self.bias = Some(out.into());
        self
    }

    /// Adds the gradients of the weight and the bias to what their buffers hold, in f32.
    pub fn accumulate(self, accumulate: bool) -> Self {
        Self { accumulate, ..self }
    }

    /// The same for the input's gradient, as where several layers share an input.
    pub fn accumulate_input(self, accumulate_input: bool) -> Self {
        Self {
            accumulate_input,
            ..self
        }
    }
}
