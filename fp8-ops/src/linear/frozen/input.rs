//! What a frozen layer can read.

use fp8_core::TensorRef;

use crate::Source;

/// The input of a frozen layer: a tensor, a view of one, or a [`Source`].
///
/// A norm, an activation or a gather is fused with the layer's own quantization, under its static
/// scale or its cap. `Source::from(&scaled)` is an input that is already quantized, which the layer
/// multiplies as it is. It must be E4M3, with the granularity of
/// [`input_scaling`](super::FrozenLinear::input_scaling).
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
pub trait FrozenInput<'a>: IntoSource<'a> {}

impl<'a, T: IntoSource<'a>> FrozenInput<'a> for T {}

/// No other crate can name it, which seals [`FrozenInput`]. Unlike `Into<Source>`, it covers a
/// caller's own types that convert to a view.
pub trait IntoSource<'a> {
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
