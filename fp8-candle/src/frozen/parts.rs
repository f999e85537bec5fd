//! A frozen layer from candle's FP8 tensors, and back.

use candle_core::{DType, Error, Result, Tensor, bail};
use fp8_ops::linear::{self, Activations};
use fp8_ops::{Format, Granularity, ScaledTensor, ScaledTensorRef, TensorRef};

use super::FrozenLinear;
use super::linear::{Inner, either};
use crate::{Bridge, Call};

/// What a weight dequantizes to by default. Nothing here relies on that default.
const ORIGINAL: fp8_ops::DType = fp8_ops::DType::F32;

impl FrozenLinear {
    /// Copies a weight that is already quantized, as `real = code × scale`, and waits for that.
    ///
    /// `codes` is `[N, K]` of `F8E4M3`. `scales` is f32, f16 or bf16, and has the shape
    /// [`Granularity::scales_shape`], or that flattened.
    ///
    /// ```
    /// use candle_core::{DType, Device, Module, Tensor};
    /// use fp8_candle::{Activations, Bridge, FrozenLinear, Granularity};
    ///
    /// let bridge = Bridge::new(&Device::Cpu)?;
    /// let codes = Tensor::new(&[[1f32, 2.0], [4.0, -8.0]], bridge.device())?;
    /// let codes = codes.to_dtype(DType::F8E4M3)?;
    /// let scales = Tensor::new(&[[10f32], [0.5]], bridge.device())?;
    /// let (rows, weight_only) = (Granularity::PerRow, Activations::Unquantized);
    /// let layer = FrozenLinear::from_parts(&bridge, &codes, &scales, rows, None, weight_only)?;
    ///
    /// let y = layer.forward(&Tensor::new(&[1f32, 1.0], bridge.device())?)?;
    /// assert_eq!(y.to_vec1::<f32>()?, [30.0, -2.0]);
    /// assert_eq!(layer.scales()?.to_vec2::<f32>()?, [[10.0], [0.5]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a dtype or a shape is not as above, and as for [`linear::FrozenLinear::new`] and
    /// [`Call::input`].
    pub fn from_parts(
        bridge: &Bridge,
        codes: &Tensor,
        scales: &Tensor,
        granularity: Granularity,
        bias: Option<&Tensor>,
        activations: Activations,
    ) -> Result<Self> {
        let scales = match scales.dtype() {
            DType::F16 | DType::BF16 => &scales.to_dtype(DType::F32)?,
            _ => scales,
        };
        // SAFETY: nothing goes on the call's stream, and `load` waits for the work on ours.
        let call = unsafe { bridge.call("FrozenLinear::from_parts") };
        let (codes, scales) = (call.input("codes", codes)?, call.input("scales", scales)?);
        let bias = bias.map(|bias| call.input("bias", bias)).transpose()?;
        let layer = bridge.load(|device| {
            let given =
                ScaledTensorRef::from_parts(codes.view(), scales.view(), granularity, ORIGINAL)?;
            let mut weight =
                ScaledTensor::zeros(device, given.format(), given.shape(), granularity, ORIGINAL)?;
            given.copy_into(&device.default_stream(), &mut weight)?;
            let bias = bias.as_ref().map(|bias| bias.view().to_device(device));
            linear::FrozenLinear::new(weight, bias.transpose()?, activations)
        })?;
        Ok(Self::new(bridge, Inner::Dense(layer)))
    }

    /// A copy of the weight's codes: `[N, K]` of `F8E4M3`. A sparse weight gets its zeros back.
    ///
    /// # Errors
    ///
    /// If they are E5M2, which candle has no dtype for, or the device is out of memory.
    pub fn codes(&self) -> Result<Tensor> {
        const OP: &str = "FrozenLinear::codes";
        let format = either!(self, |layer| layer.weight().format());
        if format != Format::E4M3 {
            bail!("{OP}: the weight is {format}, but candle's only dtype for codes is E4M3");
        }
        // SAFETY: the ops are on the call's stream and fill `codes`. `self` drops its weight first.
        let call = unsafe { self.bridge.call(OP) };
        let mut codes = call.output(&self.shape()[..], DType::F8E4M3)?;
        self.with_dense_weight(&call, |weight| {
            weight.codes().copy_into(call.stream(), codes.view_mut())
        })?;
        Ok(codes.into_tensor())
    }

    /// A copy of the weight's scales: f32, in the shape [`Granularity::scales_shape`].
    ///
    /// # Errors
    ///
    /// If the device is out of memory.
    pub fn scales(&self) -> Result<Tensor> {
        let scales = either!(self, |layer| layer.weight().scales());
        self.copy("FrozenLinear::scales", scales)
    }

    /// A copy of the bias, if there is one: `[N]`.
    ///
    /// # Errors
    ///
    /// If the device is out of memory.
    pub fn bias(&self) -> Result<Option<Tensor>> {
        let bias = either!(self, |layer| layer.bias());
        (bias.map(|bias| self.copy("FrozenLinear::bias", bias))).transpose()
    }

    /// Which codes of the weight share a scale.
    pub fn granularity(&self) -> Granularity {
        either!(self, |layer| layer.weight().granularity())
    }

    /// How the input is quantized.
    pub fn activations(&self) -> Activations {
        either!(self, |layer| layer.activations())
    }

    /// Lends the weight to `read`. A sparse one is decompressed into candle's memory for that.
    pub(super) fn with_dense_weight(
        &self,
        call: &Call,
        read: impl FnOnce(ScaledTensorRef) -> fp8_ops::Result<()>,
    ) -> Result<()> {
        let weight = match &*self.inner {
            Inner::Dense(layer) => return read(layer.weight().view()).map_err(Error::wrap),
            Inner::Sparse(layer) => layer.weight(),
        };
        let mut bytes = call.output(&self.shape()[..], DType::U8)?;
        let codes = bytes.view_mut().reinterpret(weight.format().into());
        let result = codes.and_then(|mut codes| {
            fp8_sparse::decompress_into(call.stream(), weight, &mut codes)?;
            let (scales, granularity) = (weight.scales(), weight.granularity());
            ScaledTensorRef::from_parts(codes.view(), scales, granularity, ORIGINAL).and_then(read)
        });
        result.map_err(Error::wrap)
    }

    /// Copies the layer's scales or its bias.
    fn copy(&self, op: &str, values: TensorRef) -> Result<Tensor> {
        let dtype = match values.dtype() {
            fp8_ops::DType::F16 => DType::F16,
            fp8_ops::DType::BF16 => DType::BF16,
            _ => DType::F32,
        };
        // SAFETY: the copy is on the call's stream and fills `out`. `self` drops `values` first.
        let call = unsafe { self.bridge.call(op) };
        let mut out = call.output(&values.shape()[..], dtype)?;
        (values.copy_into(call.stream(), out.view_mut())).map_err(Error::wrap)?;
        Ok(out.into_tensor())
    }
}
