//! Layers for inference.

mod activations;
mod mlp;
mod pass;
mod unquantized;
mod view;

pub use activations::Activations;
use fp8_core::{
    Format, Granularity, Result, ScaledTensor, Stream, Tensor, TensorMut, TensorRef, Workspace,
};
pub use mlp::FrozenMlp;
pub use pass::FrozenPass;
use pass::costliest_input;
pub use view::FrozenRef;

use super::FrozenWeight;
use crate::{IntoSource, MatmulOptions, Scaling, quantize};

const NEW: &str = "FrozenLinear::new";
const FORWARD: &str = "FrozenLinear::forward";

/// A linear layer for inference: a weight of `[N, K]`, a bias, and a way to take the input.
///
/// It changes nothing and saves nothing, so any threads and streams can share it. The weight is a
/// scaled tensor, a view of one, or a sparse weight of `fp8-sparse`. For a layer that stays out of
/// FP8, such as a model's head or a router, it is a plain tensor.
///
/// ```
/// use fp8_ops::linear::{Activations, FrozenLinear};
/// use fp8_ops::{DType, Device, Format, Granularity, MatmulOptions, Tensor, Workspace, quantize};
///
/// let device = Device::cpu(); // or Device::cuda(0)?
/// let zeros = |shape| Tensor::zeros(&device, DType::BF16, shape);
/// let weight = quantize(&zeros([32, 64])?, Format::E4M3, Granularity::PerRow)?;
/// let layer = FrozenLinear::new(weight, None, Activations::Dynamic(Granularity::PerRow))?;
///
/// let x = zeros([8, 64])?;
/// let mut y = layer.forward(&x)?;
///
/// // The same, in a form that a graph can capture.
/// let options = MatmulOptions::new(DType::BF16);
/// let mut workspace = Workspace::new(&device, layer.workspace_size(&x, &options)?)?;
/// layer.forward_into(&device.default_stream(), &x, &options, &mut y, &mut workspace)?;
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct FrozenLinear<W = ScaledTensor> {
    weight: W,
    bias: Option<Tensor>,
    activations: Activations,
    /// That of static activations, on the device.
    input_scale: Option<Tensor>,
}

impl FrozenLinear {
    /// Quantizes a copy of an `[N, K]` weight to E4M3, on the default stream, and copies the bias.
    ///
    /// The weight gets a scale for each row, or for each 128×128 block if the activations have one
    /// for each 1×128 block.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new) and [`quantize`].
    pub fn quantize<'a>(
        weight: impl Into<TensorRef<'a>>,
        bias: Option<TensorRef>,
        activations: Activations,
    ) -> Result<Self> {
        let granularity = match activations {
            Activations::Dynamic(Granularity::Group1x128) => Granularity::Block128x128,
            _ => Granularity::PerRow,
        };
        let weight = quantize(weight.into(), Format::E4M3, granularity)?;
        let bias = bias.map(|bias| bias.to_device(weight.device()));
        Self::new(weight, bias.transpose()?, activations)
    }
}

impl<W: FrozenWeight> FrozenLinear<W> {
    /// Joins the parts.
    ///
    /// Activations in 1×128 blocks go with a weight in 1×128 or 128×128 blocks. All others
    /// go with a weight that is scaled per tensor or per row, and unquantized ones also with a
    /// weight in 128×128 blocks.
    ///
    /// A plain tensor of f32, f16 or bf16 goes with unquantized activations. Its kernel is made for
    /// decoding, and for many rows [`Backend::CublasLt`](crate::Backend::CublasLt) is faster.
    ///
    /// ```
    /// use fp8_ops::linear::{Activations, FrozenLinear};
    /// use fp8_ops::{DType, Device, Source, Tensor};
    ///
    /// let zeros = |shape| Tensor::zeros(&Device::cpu(), DType::BF16, shape);
    /// let head = FrozenLinear::new(zeros([1000, 64])?, None, Activations::Unquantized)?;
    /// assert_eq!(head.forward(Source::rms_norm(&zeros([1, 64])?))?.shape(), [1, 1000]);
    /// # Ok::<(), fp8_ops::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// - The weight is not a matrix, or has an FNUZ format on a GPU.
    /// - The bias is not `[N]` of f32, f16 or bf16 on the same device.
    /// - The activations do not go with the weight, or their scale or cap is not positive.
    pub fn new(weight: W, bias: Option<Tensor>, activations: Activations) -> Result<Self> {
        let input_scale = match activations {
            Activations::Static(scale) => {
                let device = weight.as_weight().storage().device();
                Some(Tensor::from_slice(device, &[scale], [1])?)
            }
            _ => None,
        };
        let layer = Self {
            weight,
            bias,
            activations,
            input_scale,
        };
        layer.view().check(NEW)?;
        Ok(layer)
    }

    /// Hides the weight's type, for a model that mixes dense, sparse and plain layers.
    ///
    /// ```
    /// use fp8_ops::linear::{Activations, FrozenLinear, FrozenWeight};
    /// use fp8_ops::{DType, Device, Granularity, Tensor};
    ///
    /// let weight = Tensor::zeros(&Device::cpu(), DType::BF16, [32, 64])?;
    /// let layers: Vec<FrozenLinear<Box<dyn FrozenWeight>>> = vec![
    ///     FrozenLinear::quantize(&weight, None, Activations::Dynamic(Granularity::PerRow))?.boxed(),
    ///     FrozenLinear::new(weight, None, Activations::Unquantized)?.boxed(),
    /// ];
    /// # Ok::<(), fp8_ops::Error>(())
    /// ```
    pub fn boxed<'a>(self) -> FrozenLinear<Box<dyn FrozenWeight + 'a>>
    where
        W: 'a,
    {
        FrozenLinear {
            weight: Box::new(self.weight),
            bias: self.bias,
            activations: self.activations,
            input_scale: self.input_scale,
        }
    }

    /// The weight.
    pub fn weight(&self) -> &W {
        &self.weight
    }

    /// The bias: `[N]`.
    pub fn bias(&self) -> Option<TensorRef<'_>> {
        self.bias.as_ref().map(Tensor::view)
    }

    /// How the input is quantized.
    pub fn activations(&self) -> Activations {
        self.activations
    }

    /// The granularity and the scaling with which the layer quantizes its input to E4M3, or `None`
    /// if it does not. With these, several layers can share one quantized input.
    pub fn input_scaling(&self) -> Option<(Granularity, Scaling<'_>)> {
        self.view().input_scaling()
    }

    /// Takes `x[…, K]` to a new tensor of `[…, N]` in its dtype, on the default stream.
    ///
    /// `x` is a tensor or a [`Source`](crate::Source). A norm, an activation or a gather is fused
    /// with the layer's own quantization, under its static scale or its cap. `Source::from(&scaled)`
    /// is an input that is already quantized, which the layer multiplies as it is. It must be E4M3,
    /// with the granularity of [`input_scaling`](Self::input_scaling).
    ///
    /// ```
    /// use fp8_ops::linear::{Activations, FrozenLinear};
    /// use fp8_ops::{Device, Format, Source, Tensor, quantize_with};
    ///
    /// let cpu = Device::cpu();
    /// let weight = Tensor::from_slice(&cpu, &[2.0f32, -1.0], [1, 2])?;
    /// let layer = FrozenLinear::quantize(&weight, None, Activations::Static(0.5))?;
    ///
    /// let x = Tensor::from_slice(&cpu, &[3.0f32, -3.0], [1, 2])?;
    /// let fused = layer.forward(Source::rms_norm(&x))?;
    ///
    /// let (granularity, scaling) = layer.input_scaling().expect("it is not weight-only");
    /// let xq = quantize_with(Source::rms_norm(&x), Format::E4M3, granularity, scaling)?;
    /// assert_eq!(layer.forward(Source::from(&xq))?.to_vec::<f32>()?, fused.to_vec::<f32>()?);
    /// # Ok::<(), fp8_ops::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If `x` has another width or device, is not f32, f16 or bf16, or is quantized in another way
    /// than the layer's. Also if the device is out of memory, or during a capture.
    pub fn forward<'a>(&self, x: impl IntoSource<'a>) -> Result<Tensor> {
        let x = x.into_source();
        let options = MatmulOptions::new(x.original_dtype());
        FrozenPass::new(x, &[self.view()], &options).allocate_and_run()
    }

    /// The bytes of workspace that [`forward_into`](Self::forward_into) needs for `x`, or for fewer
    /// of its rows.
    ///
    /// # Errors
    ///
    /// If `x` or `options` do not fit the layer.
    pub fn workspace_size<'a>(
        &self,
        x: impl IntoSource<'a>,
        options: &MatmulOptions,
    ) -> Result<usize> {
        FrozenPass::new(x.into_source(), &[self.view()], options).workspace_size()
    }

    /// The bytes of workspace that serve any input of up to `rows` rows.
    ///
    /// # Errors
    ///
    /// If `options` do not fit the layer.
    pub fn workspace_size_for_rows(&self, rows: usize, options: &MatmulOptions) -> Result<usize> {
        self.workspace_size(costliest_input(&self.view(), rows)?, options)
    }

    /// [`forward`](Self::forward) with no allocation or synchronization, so it can be captured.
    ///
    /// `options` are those of the GEMM. The layer adds its bias and `pad_k`.
    ///
    /// # Errors
    ///
    /// If a shape, a dtype or an option does not fit, both the layer and `options` have a bias, a
    /// tensor is not on the stream's device, `out` overlaps `x`, or the workspace is too small.
    /// `out` is then unchanged.
    pub fn forward_into<'a>(
        &self,
        stream: &Stream,
        x: impl IntoSource<'a>,
        options: &MatmulOptions,
        out: impl Into<TensorMut<'a>>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        FrozenPass::new(x.into_source(), &[self.view()], options).run(stream, out.into(), workspace)
    }

    #[doc(hidden)]
    pub fn view(&self) -> FrozenRef<'_> {
        let input_scale = self.input_scale.as_ref().map(Tensor::view);
        FrozenRef::new(&self.weight, self.bias(), self.activations, input_scale)
    }
}
