//! A tensor as it lies in a file.

use std::ops::Range;

use fp8_ops::{DType, Device, Element, Format, Tensor, bf16, f16};
use safetensors::Dtype;

use crate::Result;
use crate::error::{Context, bail};

/// Borrowed bytes, which may have any alignment.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub name: &'a str,
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub shard: usize,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

impl Stored<'_> {
    pub fn format(&self) -> Option<Format> {
        match self.dtype {
            Dtype::F8_E4M3 => Some(Format::E4M3),
            Dtype::F8_E5M2 => Some(Format::E5M2),
            Dtype::F8_E4M3FNUZ => Some(Format::E4M3Fnuz),
            Dtype::F8_E5M2FNUZ => Some(Format::E5M2Fnuz),
            _ => None,
        }
    }

    /// The dtype, if it is f32, f16 or bf16.
    pub fn high_precision(&self) -> Option<DType> {
        match self.dtype {
            Dtype::F32 => Some(DType::F32),
            Dtype::F16 => Some(DType::F16),
            Dtype::BF16 => Some(DType::BF16),
            _ => None,
        }
    }

    pub fn len(&self) -> usize {
        self.bytes.len() * 8 / self.dtype.bitsize()
    }

    /// Appends the elements in `range` to `values`. Bytes are taken for UE8M0 exponents.
    pub fn read_f32(&self, range: Range<usize>, values: &mut Vec<f32>) -> Result<()> {
        fn each<const N: usize>(
            bytes: &[u8],
            range: Range<usize>,
            value: impl Fn([u8; N]) -> f32,
        ) -> impl Iterator<Item = f32> {
            bytes.as_chunks().0[range].iter().copied().map(value)
        }
        let bytes = self.bytes;
        match self.dtype {
            Dtype::F32 => values.extend(each(bytes, range, f32::from_le_bytes)),
            Dtype::F16 => values.extend(each(bytes, range, |b| f16::from_le_bytes(b).to_f32())),
            Dtype::BF16 => values.extend(each(bytes, range, |[low, high]| {
                f32::from_le_bytes([0, 0, low, high])
            })),
            Dtype::U8 | Dtype::F8_E8M0 => values.extend(each(bytes, range, power_of_two)),
            other => bail!(
                "`{}` is {other}, but it must be F32, F16 or BF16",
                self.name
            ),
        }
        Ok(())
    }

    /// Copies an f32, f16 or bf16 tensor to `device`.
    pub fn upload(&self, device: &Device) -> Result<Tensor> {
        match self.high_precision() {
            Some(DType::F32) => self.upload_as::<f32>(device),
            Some(DType::F16) => self.upload_as::<f16>(device),
            Some(_) => self.upload_as::<bf16>(device),
            None => bail!("`{}` is {}, not F32, F16 or BF16", self.name, self.dtype),
        }
    }

    fn upload_as<T: Element + bytemuck::Pod>(&self, device: &Device) -> Result<Tensor> {
        match bytemuck::try_cast_slice::<u8, T>(self.bytes) {
            Ok(values) => Tensor::from_slice(device, values, self.shape),
            Err(_) => {
                let aligned = bytemuck::pod_collect_to_vec::<u8, T>(self.bytes);
                Tensor::from_slice(device, &aligned, self.shape)
            }
        }
        .about(format_args!("`{}`", self.name))
    }
}

/// 2^(byte − 127). The largest byte means NaN.
fn power_of_two([byte]: [u8; 1]) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << (f32::MANTISSA_DIGITS - 1)),
    }
}
