//! A tensor as it lies in a file.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use fp8_ops::{DType, Device, Element, Format, Tensor, bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;

use crate::Result;
use crate::error::{Context, bail, ensure};

/// A tensor's bytes as a safetensors file holds them: row-major, little-endian and at any alignment.
///
/// It carries every dtype of that format, also those that a [`Tensor`] has not, such as `F64`.
#[derive(Clone, Copy)]
pub struct RawTensor<'a> {
    pub(crate) name: &'a str,
    pub(crate) dtype: Dtype,
    pub(crate) shape: &'a [usize],
    pub(crate) bytes: &'a [u8],
}

impl<'a> RawTensor<'a> {
    /// Describes bytes for a [`Writer`](crate::Writer). `dtype` is a name such as `BF16` or `I64`.
    ///
    /// # Errors
    ///
    /// If safetensors has no such dtype, or the bytes are not as many as the shape needs.
    pub fn new(name: &'a str, dtype: &str, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self> {
        let Ok(dtype) = serde_json::from_value::<Dtype>(dtype.into()) else {
            bail!(
                InvalidArgument,
                "`{name}`: `dtype` is {dtype:?}, but it must be one of safetensors' names, such as BF16"
            );
        };
        let bits = shape
            .iter()
            .try_fold(dtype.bitsize(), |bits, &side| bits.checked_mul(side));
        ensure!(
            bits == Some(bytes.len() * 8),
            InvalidArgument,
            "`{name}`: {} bytes do not make {shape:?} of {dtype}",
            bytes.len()
        );
        Ok(Self {
            name,
            dtype,
            shape,
            bytes,
        })
    }

    /// safetensors' name for the type of the elements, such as `BF16` or `F8_E4M3`.
    pub fn dtype(&self) -> String {
        self.dtype.to_string()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The elements.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    pub(crate) fn format(&self) -> Option<Format> {
        match self.dtype {
            Dtype::F8_E4M3 => Some(Format::E4M3),
            Dtype::F8_E5M2 => Some(Format::E5M2),
            Dtype::F8_E4M3FNUZ => Some(Format::E4M3Fnuz),
            Dtype::F8_E5M2FNUZ => Some(Format::E5M2Fnuz),
            _ => None,
        }
    }

    /// The dtype, if it is f32, f16 or bf16.
    pub(crate) fn high_precision(&self) -> Option<DType> {
        match self.dtype {
            Dtype::F32 => Some(DType::F32),
            Dtype::F16 => Some(DType::F16),
            Dtype::BF16 => Some(DType::BF16),
            _ => None,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() * 8 / self.dtype.bitsize()
    }

    /// Appends the elements in `range` to `values`. Bytes are taken for UE8M0 exponents.
    pub(crate) fn read_f32(&self, range: Range<usize>, values: &mut Vec<f32>) -> Result<()> {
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
            other => {
                let Some(format) = self.format() else {
                    bail!(
                        "`{}` is {other}, but it must be F32, F16 or BF16",
                        self.name
                    );
                };
                values.extend(each(bytes, range, |[code]| format.decode(code)));
            }
        }
        Ok(())
    }

    /// Whether the elements are floating-point values that `read_f32` reads.
    pub(crate) fn is_float(&self) -> bool {
        self.high_precision().is_some() || self.format().is_some()
    }

    /// Copies the tensor to `device`. FP8 becomes f32, and `I64` and the short integers become i32.
    pub(crate) fn upload(&self, device: &Device) -> Result<Tensor> {
        match self.dtype {
            Dtype::F32 => self.upload_as::<f32>(device),
            Dtype::F16 => self.upload_as::<f16>(device),
            Dtype::BF16 => self.upload_as::<bf16>(device),
            Dtype::U8 | Dtype::BOOL => self.upload_as::<u8>(device),
            Dtype::U32 => self.upload_as::<u32>(device),
            Dtype::U64 => self.upload_as::<u64>(device),
            Dtype::I32 => self.upload_as::<i32>(device),
            Dtype::I8 => self.upload_i32::<i8>(device),
            Dtype::I16 => self.upload_i32::<i16>(device),
            Dtype::U16 => self.upload_i32::<u16>(device),
            Dtype::I64 => self.upload_i32::<i64>(device),
            other => {
                ensure!(
                    self.is_float(),
                    Unsupported,
                    "`{}` is {other}, which a `Tensor` cannot hold: use `Checkpoint::raw`",
                    self.name
                );
                let mut values = Vec::new();
                self.read_f32(0..self.len(), &mut values)?;
                self.upload_values(&values, device)
            }
        }
    }

    fn upload_as<T: Element + Pod>(&self, device: &Device) -> Result<Tensor> {
        self.upload_values(&self.elements::<T>(), device)
    }

    fn upload_i32<T: Pod + TryInto<i32>>(&self, device: &Device) -> Result<Tensor> {
        let elements = self.elements::<T>();
        let values = elements.iter().map(|&value| value.try_into().ok());
        let Some(values) = values.collect::<Option<Vec<i32>>>() else {
            bail!(
                Unsupported,
                "`{}` has values that do not fit i32: use `Checkpoint::raw`",
                self.name
            );
        };
        self.upload_values(&values, device)
    }

    fn upload_values<T: Element>(&self, values: &[T], device: &Device) -> Result<Tensor> {
        Tensor::from_slice(device, values, self.shape).about(format_args!("`{}`", self.name))
    }

    /// The elements in place, or a copy if the file leaves them unaligned.
    pub(crate) fn elements<T: Pod>(&self) -> Cow<'a, [T]> {
        bytemuck::try_cast_slice(self.bytes).map_or_else(
            |_| bytemuck::pod_collect_to_vec(self.bytes).into(),
            Cow::Borrowed,
        )
    }
}

impl fmt::Debug for RawTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "RawTensor({:?}, {}, {:?})",
            self.name, self.dtype, self.shape
        )
    }
}

/// Appends a window of the transpose of `matrix`, whose rows have `width` elements.
pub(crate) fn append_transposed<T: Pod + Send + Sync>(
    matrix: &[T],
    width: usize,
    [rows, cols]: [Range<usize>; 2],
    out: &mut Vec<T>,
) {
    // A tile goes through a buffer, since rows that lie a power of two apart evict each other.
    const TILE: usize = 64;
    let start = out.len();
    out.resize(start + rows.len() * cols.len(), T::zeroed());
    let bands = out[start..].par_chunks_mut(TILE * cols.len()).enumerate();
    bands.for_each(|(number, band)| {
        let (top, height) = (rows.start + number * TILE, band.len() / cols.len());
        let mut tile = [[T::zeroed(); TILE]; TILE];
        for left in cols.clone().step_by(TILE) {
            for (line, col) in tile.iter_mut().zip(left..cols.end) {
                line[..height].copy_from_slice(&matrix[col * width + top..][..height]);
            }
            for (row, out) in (0..TILE).zip(band.chunks_mut(cols.len())) {
                let out = &mut out[left - cols.start..];
                match out.first_chunk_mut::<TILE>() {
                    // With a fixed length, the loop is unrolled.
                    Some(whole) => *whole = std::array::from_fn(|col| tile[col][row]),
                    None => (out.iter_mut().zip(&tile)).for_each(|(to, line)| *to = line[row]),
                }
            }
        }
    });
}

/// 2^(byte − 127). The largest byte means NaN.
fn power_of_two([byte]: [u8; 1]) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << (f32::MANTISSA_DIGITS - 1)),
    }
}
