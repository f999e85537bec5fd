//! The straight-through cast.

use candle_core::{DType, Error, Result, Tensor};
use fp8_ops::{Format, Granularity, QuantizeOptions, ScaledTensorMut};

use crate::{Bridge, autograd};

const OP: &str = "fake_quantize";

/// Quantizes `x` and dequantizes it again. The gradient passes through unchanged.
///
/// ```
/// use candle_core::{Device, Var};
/// use fp8_candle::{Bridge, Format, Granularity, fake_quantize};
///
/// let bridge = Bridge::new(&Device::Cpu)?;
/// let x = Var::new(&[1.1f32, 448.0], bridge.device())?;
/// let y = fake_quantize(&bridge, &x, Format::E4M3, Granularity::PerTensor)?;
/// assert_eq!(y.to_vec1::<f32>()?, [1.125, 448.0]);
/// assert_eq!(y.backward()?.get(&x).unwrap().to_vec1::<f32>()?, [1.0, 1.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
///
/// If `x` is not f32, f16 or bf16, and as for [`Call::input`](crate::Call::input).
pub fn fake_quantize(
    bridge: &Bridge,
    x: &Tensor,
    format: Format,
    granularity: Granularity,
) -> Result<Tensor> {
    // SAFETY: every op is on the call's stream and uses candle's memory alone. The last fills `out`.
    let call = unsafe { bridge.call(OP) };
    let input = call.input("x", x)?;
    let (values, options) = (input.view(), QuantizeOptions::new());
    let shape = fp8_ops::quantize_shape(values, &options).map_err(Error::wrap)?;

    // candle has a dtype for E4M3 alone.
    let mut bytes = call.output(x.shape(), DType::U8)?;
    let mut scales = call.output(&granularity.scales_shape(shape)[..], DType::F32)?;
    let mut quantized = (bytes.view_mut().reinterpret(format.into()))
        .and_then(|codes| {
            ScaledTensorMut::from_parts(codes, scales.view_mut(), granularity, values.dtype())
        })
        .map_err(Error::wrap)?;
    let mut out = call.output(x.shape(), x.dtype())?;
    let size = fp8_ops::quantize_workspace_size(values, &options, &quantized);
    call.with_workspace(size.map_err(Error::wrap)?, |workspace| {
        fp8_ops::quantize_into(call.stream(), values, options, &mut quantized, workspace)?;
        fp8_ops::dequantize_into(call.stream(), &quantized, out.view_mut())
    })?;

    drop(input);
    autograd::record(OP, out, [x; 3], |_, gradient| {
        Ok((Some(gradient.clone()), None, None))
    })
}
