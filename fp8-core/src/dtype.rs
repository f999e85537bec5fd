//! The types of a tensor's elements.

use std::fmt;

use half::{bf16, f16};

use crate::Format;

/// The type of a tensor's elements, as a run-time value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// Codes of [`Format::E4M3`].
    E4M3,
    /// Codes of [`Format::E5M2`].
    E5M2,
    /// Codes of [`Format::E4M3Fnuz`].
    E4M3Fnuz,
    /// Codes of [`Format::E5M2Fnuz`].
    E5M2Fnuz,
    /// Plain bytes, which no op takes for numbers.
    U8,
    /// 32-bit flags and indices.
    U32,
    /// 64-bit counts.
    U64,
    /// Offsets, counts and indices.
    I32,
    /// 64-bit indices.
    I64,
}

impl DType {
    /// The bytes in one element, which is also its alignment.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::U64 | Self::I64 => 8,
            Self::F32 | Self::U32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::E4M3 | Self::E5M2 | Self::E4M3Fnuz | Self::E5M2Fnuz | Self::U8 => 1,
        }
    }

    /// The FP8 format, if this is one.
    pub const fn format(self) -> Option<Format> {
        match self {
            Self::E4M3 => Some(Format::E4M3),
            Self::E5M2 => Some(Format::E5M2),
            Self::E4M3Fnuz => Some(Format::E4M3Fnuz),
            Self::E5M2Fnuz => Some(Format::E5M2Fnuz),
            _ => None,
        }
    }

    /// Whether this is f32, f16 or bf16: a type of values that are not quantized.
    pub const fn is_high_precision(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }
}

impl From<Format> for DType {
    fn from(format: Format) -> Self {
        match format {
            Format::E4M3 => Self::E4M3,
            Format::E5M2 => Self::E5M2,
            Format::E4M3Fnuz => Self::E4M3Fnuz,
            Format::E5M2Fnuz => Self::E5M2Fnuz,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.format()) {
            (_, Some(format)) => format.fmt(f),
            (Self::F32, _) => f.pad("f32"),
            (Self::F16, _) => f.pad("f16"),
            (Self::BF16, _) => f.pad("bf16"),
            (Self::U32, _) => f.pad("u32"),
            (Self::U64, _) => f.pad("u64"),
            (Self::I32, _) => f.pad("i32"),
            (Self::I64, _) => f.pad("i64"),
            _ => f.pad("u8"),
        }
    }
}

/// A Rust type that holds tensor elements on the host: `f32`, [`f16`](struct@f16), [`bf16`],
/// `i32`, `i64`, `u32`, `u64`, or `u8` for bytes and FP8 codes. It cannot be implemented elsewhere.
///
/// With the `float8` feature, that crate's `F8E4M3` and `F8E5M2` are elements too. Only their bits
/// are used: [`Format`] says what a code means.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The dtype of a tensor made from a slice of this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16);
elements!(u8 => U8, u32 => U32, u64 => U64, i32 => I32, i64 => I64);

#[cfg(feature = "float8")]
elements!(float8::F8E4M3 => E4M3, float8::F8E5M2 => E5M2);

#[cfg(all(test, feature = "float8"))]
mod tests {
    use float8::{F8E4M3, F8E5M2};

    use crate::{Device, Element, Format, Tensor, TensorRef};

    /// 256 codes in rows of 8, which a tensor pads to 16.
    fn every_code_keeps_its_bits<T: Element>(format: Format, from_bits: fn(u8) -> T) {
        let (cpu, codes) = (Device::cpu(), Vec::from_iter(0..=u8::MAX));
        let values = Vec::from_iter(codes.iter().copied().map(from_bits));

        let uploaded = Tensor::from_slice(&cpu, &values, [32, 8]).unwrap();
        assert_eq!(uploaded.dtype(), format.into());
        assert_eq!(uploaded.to_vec::<u8>().unwrap(), codes);
        let borrowed = TensorRef::from_slice(&values, [32, 8]).unwrap();
        assert_eq!(borrowed.to_vec::<u8>().unwrap(), codes);

        let tensor = Tensor::from_codes(&cpu, &codes, format, [32, 8]).unwrap();
        let downloaded = tensor.to_vec::<T>().unwrap();
        assert_eq!(bytemuck::cast_slice::<T, u8>(&downloaded), codes);
    }

    #[test]
    fn float8_types_go_in_and_out_by_their_bits() {
        every_code_keeps_its_bits(Format::E4M3, F8E4M3::from_bits);
        every_code_keeps_its_bits(Format::E5M2, F8E5M2::from_bits);
    }

    #[test]
    fn a_float8_type_does_not_read_another_format() {
        for format in [Format::E5M2, Format::E4M3Fnuz] {
            let tensor = Tensor::from_codes(&Device::cpu(), &[0x38], format, [1]).unwrap();
            let message = tensor.to_vec::<F8E4M3>().unwrap_err().to_string();
            assert!(message.contains(&format!("tensor's {format}, but they are E4M3")));
        }
    }
}
