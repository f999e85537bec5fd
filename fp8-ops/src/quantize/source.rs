//! The values that a quantization, a cast or a frozen layer reads.

use std::fmt;
use std::ops::Range;

use fp8_core::plumbing::{Argument, Launch, ensure, ffi, sys};
use fp8_core::{DType, Result, ScaledTensor, ScaledTensorRef, Shape, Tensor, TensorMut, TensorRef};

use super::checks::{check_high_precision, check_indices, check_shape};
use crate::Activation;

const DEFAULT_EPSILON: f32 = 1e-5;

/// The values that an op reads: a tensor's, a scaled tensor's, or a norm's, an activation's or a
/// gather's.
///
/// Tensors and scaled tensors convert into it. The other three are fused: their values stay in f32
/// and never reach memory. [`quantize`](crate::quantize) scales them per tensor, per row or per
/// 1×128 block, and [`cast`](crate::cast) rounds them to f32, f16 or bf16.
///
/// ```
/// use fp8_ops::{Device, Format, Granularity, Source, Tensor, quantize};
///
/// let cpu = Device::cpu();
/// let x = Tensor::from_slice(&cpu, &[3.0f32, -3.0], [1, 2])?;
/// let weight = Tensor::from_slice(&cpu, &[2.0f32, 1.0], [2])?;
/// let normed = Source::rms_norm(&x).weight(&weight).epsilon(1e-6);
/// let xq = quantize(normed, Format::E4M3, Granularity::PerRow)?;
/// assert_eq!(xq.codes().to_vec::<u8>()?, [0x7E, 0xF6]); // 448 and −224
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Source<'a> {
    pub(crate) x: TensorRef<'a>,
    /// `x` with its scales, if it is to be requantized.
    pub(crate) scaled: Option<ScaledTensorRef<'a>>,
    pub(crate) producer: Producer,
    epsilon: Option<f32>,
    pub(super) weight: Option<TensorRef<'a>>,
    pub(super) bias: Option<TensorRef<'a>>,
    pub(crate) residual: Option<TensorRef<'a>>,
    pub(super) up: Option<TensorRef<'a>>,
    pub(super) indices: Option<TensorRef<'a>>,
    pub(super) heads: Option<usize>,
}

/// A [`Source`], or anything that converts to a [`TensorRef`], a caller's own types included.
pub trait IntoSource<'a> {
    /// Converts it.
    fn into_source(self) -> Source<'a>;
}

impl<'a, T: Into<TensorRef<'a>>> IntoSource<'a> for T {
    fn into_source(self) -> Source<'a> {
        self.into().into()
    }
}

impl<'a> IntoSource<'a> for Source<'a> {
    fn into_source(self) -> Self {
        self
    }
}

/// What turns a row of the input into values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Producer {
    None,
    LayerNorm,
    RmsNorm,
    Gated(Activation),
    Gather,
}

impl Producer {
    pub fn is_norm(self) -> bool {
        matches!(self, Self::LayerNorm | Self::RmsNorm)
    }

    fn to_raw(self) -> sys::fp8_producer {
        match self {
            Self::None => sys::FP8_PRODUCER_NONE,
            Self::LayerNorm => sys::FP8_PRODUCER_LAYER_NORM,
            Self::RmsNorm => sys::FP8_PRODUCER_RMS_NORM,
            Self::Gated(Activation::Silu) => sys::FP8_PRODUCER_SILU_MUL,
            Self::Gated(Activation::Gelu) => sys::FP8_PRODUCER_GELU_MUL,
            Self::Gated(Activation::GeluTanh) => sys::FP8_PRODUCER_GELU_TANH_MUL,
            Self::Gather => sys::FP8_PRODUCER_GATHER,
        }
    }
}

impl fmt::Display for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "a plain tensor",
            Self::LayerNorm => "LayerNorm",
            Self::RmsNorm => "RMSNorm",
            Self::Gated(Activation::Silu) => "SiLU-multiply",
            Self::Gated(_) => "GELU-multiply",
            Self::Gather => "a gather",
        })
    }
}

impl<'a> Source<'a> {
    /// `(x − mean(x)) / √(variance(x) + epsilon) × weight + bias`, over the last axis.
    pub fn layer_norm(x: impl Into<TensorRef<'a>>) -> Self {
        Self::new(x.into(), Producer::LayerNorm)
    }

    /// `x / √(mean(x²) + epsilon) × weight`, over the last axis.
    pub fn rms_norm(x: impl Into<TensorRef<'a>>) -> Self {
        Self::new(x.into(), Producer::RmsNorm)
    }

    /// `x / (1 + exp(−x)) × up`. The two have one shape and dtype, and may be halves of one tensor.
    pub fn silu_mul(x: impl Into<TensorRef<'a>>, up: impl Into<TensorRef<'a>>) -> Self {
        Self::gated(x, up, Activation::Silu)
    }

    /// `activation(x) × up`, with `x` and `up` as for [`silu_mul`](Self::silu_mul).
    pub fn gated(
        x: impl Into<TensorRef<'a>>,
        up: impl Into<TensorRef<'a>>,
        activation: Activation,
    ) -> Self {
        Self {
            up: Some(up.into()),
            ..Self::new(x.into(), Producer::Gated(activation))
        }
    }

    /// Row `indices[i]` of `x` for each `i`, or zeros where `x` has no such row.
    ///
    /// The leading axes of `x` flatten into rows. `indices` is packed i32, and is read on the
    /// device. Its axes become the leading axes of the result.
    ///
    /// ```
    /// use fp8_ops::{Device, Format, Granularity, Source, Tensor, dequantize, quantize};
    ///
    /// let cpu = Device::cpu();
    /// let x = Tensor::from_slice(&cpu, &[7.0f32, 1.0, 14.0, -2.0], [2, 2])?;
    /// let indices = Tensor::from_slice(&cpu, &[1i32, -1, 0], [3])?;
    /// let xq = quantize(Source::gather(&x, &indices), Format::E4M3, Granularity::PerRow)?;
    /// assert_eq!(dequantize(&xq)?.to_vec::<f32>()?, [14.0, -2.0, 0.0, 0.0, 7.0, 1.0]);
    /// # Ok::<(), fp8_ops::Error>(())
    /// ```
    pub fn gather(x: impl Into<TensorRef<'a>>, indices: impl Into<TensorRef<'a>>) -> Self {
        Self {
            indices: Some(indices.into()),
            ..Self::new(x.into(), Producer::Gather)
        }
    }

    /// A norm's epsilon, which is finite and positive. The default is 1e-5.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self {
            epsilon: Some(epsilon),
            ..self
        }
    }

    /// A norm's weight: f32, f16 or bf16, one for each column.
    pub fn weight(self, weight: impl Into<TensorRef<'a>>) -> Self {
        Self {
            weight: Some(weight.into()),
            ..self
        }
    }

    /// LayerNorm's bias: f32, f16 or bf16, one for each column.
    pub fn bias(self, bias: impl Into<TensorRef<'a>>) -> Self {
        Self {
            bias: Some(bias.into()),
            ..self
        }
    }

    /// Makes RMSNorm normalize `x + residual`, rounded to the dtype that the two share.
    ///
    /// [`QuantizeOptions::residual_out`](crate::QuantizeOptions::residual_out) keeps that sum.
    pub fn residual(self, residual: impl Into<TensorRef<'a>>) -> Self {
        Self {
            residual: Some(residual.into()),
            ..self
        }
    }

    /// Splits the last axis, so that `[…, count × D]` gives values of `[…, count, D]`. A norm, or a
    /// scale for each row, then covers one head.
    ///
    /// Unlike a reshape, it works on a slice of columns, such as the keys of a fused projection.
    /// It does not go with a scaled tensor, a gather or a residual.
    ///
    /// ```
    /// use fp8_ops::{DType, Device, Format, Granularity, Source, Tensor, quantize};
    ///
    /// let qkv = Tensor::zeros(&Device::cpu(), DType::BF16, [5, 576 + 192 + 192])?;
    /// let keys = Source::from(qkv.view().slice_cols(576..768)?).heads(3);
    /// let keys = quantize(keys, Format::E4M3, Granularity::PerRow)?;
    /// assert_eq!(keys.shape(), [5, 3, 64]);
    /// assert_eq!(keys.scales().shape(), [5, 3, 1]);
    /// # Ok::<(), fp8_ops::Error>(())
    /// ```
    pub fn heads(self, count: usize) -> Self {
        Self {
            heads: Some(count),
            ..self
        }
    }

    fn new(x: TensorRef<'a>, producer: Producer) -> Self {
        Self {
            x,
            scaled: None,
            producer,
            epsilon: None,
            weight: None,
            bias: None,
            residual: None,
            up: None,
            indices: None,
            heads: None,
        }
    }

    /// Whether the values are those of `x`, in its shape.
    pub(crate) fn is_plain(&self) -> bool {
        self.producer == Producer::None && self.heads.is_none()
    }

    /// What errors call a source that is not plain.
    pub(super) fn description(&self) -> impl fmt::Display {
        match self.producer {
            Producer::None => "a split into heads".into(),
            producer => producer.to_string(),
        }
    }

    pub(super) fn head_count(&self) -> usize {
        self.heads.unwrap_or(1)
    }

    /// The rows of the values, with their leading axes flattened.
    pub(super) fn rows(&self) -> usize {
        self.indices
            .map_or(self.x.rows() * self.head_count(), |indices| indices.len())
    }

    pub(super) fn cols(&self) -> usize {
        self.x.cols() / self.head_count()
    }

    /// Some rows of the values of a plain tensor or a gather.
    pub(super) fn slice_rows(mut self, rows: Range<usize>) -> Result<Self> {
        match &mut self.indices {
            Some(indices) => *indices = indices.reshape([indices.len()])?.slice_cols(rows)?,
            None => self.x = self.x.slice_rows(rows)?,
        }
        Ok(self)
    }

    /// The shape of the values.
    pub(crate) fn shape(&self, op: &str) -> Result<Shape> {
        let leading = match (self.indices, self.heads) {
            (Some(indices), _) => indices.shape(),
            (_, Some(heads)) => self.x.shape().with_cols(heads),
            _ => return Ok(self.x.shape()),
        };
        Shape::new(op, &[&leading[..], &[self.cols()]].concat())
    }

    pub(super) fn epsilon_or_default(&self) -> f32 {
        self.epsilon.unwrap_or(DEFAULT_EPSILON)
    }

    pub(crate) fn original_dtype(&self) -> DType {
        self.scaled
            .map_or(self.x.dtype(), |scaled| scaled.original_dtype())
    }

    pub(crate) fn check(&self, op: &str) -> Result<()> {
        check_high_precision(op, "x", self.original_dtype())?;
        self.check_options(op)
    }

    /// Checks all but the dtype of `x`.
    pub(super) fn check_options(&self, op: &str) -> Result<()> {
        let producer = self.producer;
        for (name, is_given, is_used) in [
            ("epsilon", self.epsilon.is_some(), producer.is_norm()),
            ("weight", self.weight.is_some(), producer.is_norm()),
            ("bias", self.bias.is_some(), producer == Producer::LayerNorm),
            (
                "residual",
                self.residual.is_some(),
                producer == Producer::RmsNorm,
            ),
        ] {
            ensure!(is_used || !is_given, op, name => "is given, but {producer} takes none");
        }
        let epsilon = self.epsilon_or_default();
        ensure!(
            epsilon.is_finite() && epsilon > 0.0,
            op, "epsilon" => "must be finite and positive, but it is {epsilon:?}"
        );
        self.check_heads(op)?;
        self.check_per_column(op, "weight", self.weight.as_ref())?;
        self.check_per_column(op, "bias", self.bias.as_ref())?;
        self.check_like_x(op, "residual", self.residual.as_ref())?;
        self.check_like_x(op, "up", self.up.as_ref())?;
        (self.indices.as_ref()).map_or(Ok(()), |indices| check_indices(op, "indices", indices))
    }

    fn check_heads(&self, op: &str) -> Result<()> {
        let Some(heads) = self.heads else {
            return Ok(());
        };
        let cols = self.x.cols();
        ensure!(
            (1..=cols).contains(&heads) && cols.is_multiple_of(heads),
            op, "heads" => "must be positive and divide the {cols} columns of `x`, but it is {heads}"
        );
        ensure!(
            self.scaled.is_none() && self.indices.is_none() && self.residual.is_none(),
            op, "heads" => "is given, but does not go with a scaled tensor, a gather or a residual"
        );
        Ok(())
    }

    fn check_per_column(&self, op: &str, name: &str, vector: Option<&TensorRef>) -> Result<()> {
        let Some(vector) = vector else { return Ok(()) };
        ensure!(
            (vector.rows(), vector.cols()) == (1, self.cols()),
            op, name => "must be a vector of {}, since `x` is {}, but it is {}",
            self.cols(),
            self.shape(op)?,
            vector.shape()
        );
        check_high_precision(op, name, vector.dtype())
    }

    pub(super) fn check_like_x(
        &self,
        op: &str,
        name: &str,
        tensor: Option<&TensorRef>,
    ) -> Result<()> {
        let Some(tensor) = tensor else { return Ok(()) };
        let (actual, expected) = (tensor.dtype(), self.x.dtype());
        ensure!(actual == expected, op, name => "must be {expected} like `x`, but it is {actual}");
        check_shape(op, name, tensor.shape(), self.x.shape())
    }

    /// The tensors that it reads, but for the scales of a scaled tensor.
    pub(crate) fn inputs(&self) -> [Argument<'_>; 6] {
        [
            ("x", Some(&self.x)),
            ("weight", self.weight.as_ref()),
            ("bias", self.bias.as_ref()),
            ("residual", self.residual.as_ref()),
            ("up", self.up.as_ref()),
            ("indices", self.indices.as_ref()),
        ]
    }

    /// The arguments of the C API, less the outputs and the workspace.
    pub(super) fn to_raw(self, launch: Launch) -> sys::fp8_quantize_args {
        let matrix =
            |view: Option<TensorRef>| view.map(|view| launch.matrix(&view)).unwrap_or_default();
        let scales = self
            .scaled
            .map(|x| launch.scales(&x.scales(), x.granularity()));
        sys::fp8_quantize_args {
            struct_size: size_of::<sys::fp8_quantize_args>(),
            in_: launch.matrix(&self.x),
            in_scales: scales.unwrap_or_default(),
            producer: self.producer.to_raw(),
            epsilon: if self.producer.is_norm() {
                self.epsilon_or_default()
            } else {
                0.0
            },
            weight: matrix(self.weight),
            bias: matrix(self.bias),
            residual: matrix(self.residual),
            up: matrix(self.up),
            indices: launch.optional_ptr(self.indices.as_ref()),
            ..Default::default()
        }
    }

    /// Queues the kernels.
    ///
    /// # Safety
    ///
    /// `args` are [`to_raw`](Self::to_raw)'s with outputs, all of whole views on `launch`'s GPU.
    /// There is a given value for each block and an index for each row.
    pub(super) unsafe fn launch(
        &self,
        op: &str,
        launch: Launch,
        args: &sys::fp8_quantize_args,
    ) -> Result<()> {
        let (context, stream) = (launch.context(), launch.stream());
        // SAFETY: the caller's promise, and `launch` keeps the views alive.
        unsafe {
            match self.heads {
                Some(heads) => ffi!(fp8_quantize_heads(context, args, heads as i64, stream) as op),
                None => ffi!(fp8_quantize(context, args, stream) as op),
            }
        }
    }
}

impl<'a> From<TensorRef<'a>> for Source<'a> {
    fn from(x: TensorRef<'a>) -> Self {
        Self::new(x, Producer::None)
    }
}

impl<'a> From<&TensorRef<'a>> for Source<'a> {
    fn from(x: &TensorRef<'a>) -> Self {
        (*x).into()
    }
}

impl<'a> From<&'a Tensor> for Source<'a> {
    fn from(x: &'a Tensor) -> Self {
        x.view().into()
    }
}

impl<'a> From<&'a TensorMut<'_>> for Source<'a> {
    fn from(x: &'a TensorMut<'_>) -> Self {
        x.view().into()
    }
}

impl<'a> From<ScaledTensorRef<'a>> for Source<'a> {
    fn from(x: ScaledTensorRef<'a>) -> Self {
        Self {
            scaled: Some(x),
            ..x.codes().into()
        }
    }
}

impl<'a> From<&'a ScaledTensor> for Source<'a> {
    fn from(x: &'a ScaledTensor) -> Self {
        x.view().into()
    }
}
