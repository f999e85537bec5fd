//! The four FP8 formats, and casts of single values and slices.

mod codec;

use std::fmt;

use codec::{Encoder, Encoding};

/// An 8-bit floating-point format.
///
/// ```
/// use fp8_core::{Format, Overflow};
///
/// let code = Format::E4M3.encode(0.3, Overflow::Saturate);
/// assert_eq!(Format::E4M3.decode(code), 0.3125);
/// assert_eq!(Format::E4M3.largest(), 448.0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// NVIDIA's format for weights and activations (`float8_e4m3fn`): up to 448, no infinity.
    E4M3,
    /// NVIDIA's format for gradients: up to 57344, with infinities.
    E5M2,
    /// AMD's E4M3: up to 240, with one NaN, no infinity and no −0.
    E4M3Fnuz,
    /// AMD's E5M2: up to 57344, with one NaN, no infinity and no −0.
    E5M2Fnuz,
}

/// What a cast does with a value that rounds to more than [`Format::largest`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overflow {
    /// Clamps it, infinities too. NaN stays NaN.
    #[default]
    Saturate,
    /// Gives infinity in E5M2, and NaN in the formats that have none.
    NonSaturating,
}

impl Format {
    /// The largest finite value.
    #[inline]
    pub const fn largest(self) -> f32 {
        self.encoding().largest()
    }

    /// The code nearest to `value`, with ties to even.
    #[inline]
    pub const fn encode(self, value: f32, overflow: Overflow) -> u8 {
        self.encoder(overflow).encode(value)
    }

    /// The value of `code`, exactly.
    #[inline]
    pub const fn decode(self, code: u8) -> f32 {
        self.values()[code as usize]
    }

    /// [`encode`](Self::encode) for each value, with the CPU's widest vectors.
    ///
    /// # Panics
    ///
    /// If the slices differ in length, as [`slice::copy_from_slice`] does.
    pub fn encode_slice(self, values: &[f32], overflow: Overflow, codes: &mut [u8]) {
        assert_eq!(values.len(), codes.len(), "encode_slice: lengths differ");
        codec::encode_slice(self.encoder(overflow), values, codes);
    }

    /// [`decode`](Self::decode) for each code.
    ///
    /// # Panics
    ///
    /// If the slices differ in length, as [`slice::copy_from_slice`] does.
    pub fn decode_slice(self, codes: &[u8], values: &mut [f32]) {
        assert_eq!(codes.len(), values.len(), "decode_slice: lengths differ");
        let table = self.values();
        for (value, &code) in values.iter_mut().zip(codes) {
            *value = table[usize::from(code)];
        }
    }

    #[inline]
    const fn encoder(self, overflow: Overflow) -> Encoder {
        self.encoding()
            .encoder(matches!(overflow, Overflow::Saturate))
    }

    #[inline]
    const fn encoding(self) -> Encoding {
        match self {
            Self::E4M3 => Encoding::E4M3,
            Self::E5M2 => Encoding::E5M2,
            Self::E4M3Fnuz => Encoding::E4M3_FNUZ,
            Self::E5M2Fnuz => Encoding::E5M2_FNUZ,
        }
    }

    #[inline]
    const fn values(self) -> &'static [f32; 256] {
        match self {
            Self::E4M3 => &const { Encoding::E4M3.values() },
            Self::E5M2 => &const { Encoding::E5M2.values() },
            Self::E4M3Fnuz => &const { Encoding::E4M3_FNUZ.values() },
            Self::E5M2Fnuz => &const { Encoding::E5M2_FNUZ.values() },
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::E4M3 => "E4M3",
            Self::E5M2 => "E5M2",
            Self::E4M3Fnuz => "E4M3FNUZ",
            Self::E5M2Fnuz => "E5M2FNUZ",
        })
    }
}
