//! The bit arithmetic of casts.

use multiversion::multiversion;

const SIGN: u32 = 0x80;
const F32_MANTISSA_BITS: u32 = 23;
const F32_BIAS: u32 = 127;
/// From the sign bit of a code to that of an f32.
const SIGN_SHIFT: u32 = 24;

/// Which codes a format reserves for infinity and NaN.
#[derive(Clone, Copy)]
enum Specials {
    /// The top exponent is infinity, then NaNs.
    Ieee,
    /// The top code of each sign is NaN.
    NanOnly,
    /// The code that would be −0 is the one NaN.
    NanForNegativeZero,
}

/// The layout of a format's codes: a sign, an exponent, and `mantissa_bits` of fraction.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    mantissa_bits: u32,
    bias: u32,
    specials: Specials,
}

impl Encoding {
    pub const E4M3: Self = Self::new(3, 7, Specials::NanOnly);
    pub const E5M2: Self = Self::new(2, 15, Specials::Ieee);
    pub const E4M3_FNUZ: Self = Self::new(3, 8, Specials::NanForNegativeZero);
    pub const E5M2_FNUZ: Self = Self::new(2, 16, Specials::NanForNegativeZero);

    const fn new(mantissa_bits: u32, bias: u32, specials: Specials) -> Self {
        Self {
            mantissa_bits,
            bias,
            specials,
        }
    }

    /// The code of the largest finite value. In every format, the next code is that of an overflow.
    const fn largest_code(self) -> u32 {
        match self.specials {
            Specials::Ieee => SIGN - (1 << self.mantissa_bits) - 1,
            Specials::NanOnly => SIGN - 2,
            Specials::NanForNegativeZero => SIGN - 1,
        }
    }

    pub const fn largest(self) -> f32 {
        self.decode(self.largest_code())
    }

    const fn has_negative_zero(self) -> bool {
        !matches!(self.specials, Specials::NanForNegativeZero)
    }

    /// Two to the power `exponent - bias`.
    const fn power(self, exponent: u32) -> f32 {
        f32::from_bits((exponent + F32_BIAS - self.bias) << F32_MANTISSA_BITS)
    }

    const fn decode(self, code: u32) -> f32 {
        let magnitude = code & !SIGN;
        let steps = 1 << self.mantissa_bits;
        let (exponent, fraction) = (magnitude / steps, (magnitude % steps) as f32 / steps as f32);
        let value = match self.specials {
            Specials::NanForNegativeZero if code == SIGN => return f32::NAN,
            Specials::Ieee if magnitude == self.largest_code() + 1 => f32::INFINITY,
            _ if magnitude > self.largest_code() => return f32::NAN,
            _ if exponent == 0 => fraction * self.power(1),
            _ => (1.0 + fraction) * self.power(exponent),
        };
        if code & SIGN == 0 { value } else { -value }
    }

    /// The value of each code.
    pub const fn values(self) -> [f32; 256] {
        let mut values = [0.0; 256];
        let mut code = 0;
        while code < values.len() {
            values[code] = self.decode(code as u32);
            code += 1;
        }
        values
    }

    #[inline]
    pub const fn encoder(self, saturate: bool) -> Encoder {
        let dropped_bits = F32_MANTISSA_BITS - self.mantissa_bits;
        Encoder {
            dropped_bits,
            almost_half: (1 << (dropped_bits - 1)) - 1,
            rebias: self.power(0).to_bits(),
            smallest_normal: self.power(1),
            subnormal_anchor: self.power(1 + dropped_bits),
            limit: self.largest_code() + !saturate as u32,
            sign_of_zero: if self.has_negative_zero() { SIGN } else { 0 },
            nan: if self.has_negative_zero() {
                SIGN - 1
            } else {
                SIGN
            },
        }
    }
}

/// The constants of a cast to one format, so that a loop of casts has no branch and vectorizes.
#[derive(Clone, Copy)]
pub(super) struct Encoder {
    /// How many more bits of mantissa an f32 has.
    dropped_bits: u32,
    /// Just under half a ULP of the format, in ULPs of f32. Adding it rounds to nearest.
    almost_half: u32,
    /// Subtracting this from the bits of an f32 changes its exponent bias to the format's.
    rebias: u32,
    smallest_normal: f32,
    /// The power of two whose last place, in f32, is one subnormal step of the format. Adding it
    /// to a small value rounds that to nearest even, and leaves the code in the low bits.
    subnormal_anchor: f32,
    /// The code that overflow gives.
    limit: u32,
    /// The sign bit that a zero may keep.
    sign_of_zero: u32,
    /// Like the GPU's conversion, a cast gives one NaN whatever the input's sign and payload.
    nan: u32,
}

impl Encoder {
    /// The code of a non-negative value, as if the exponent had no upper limit.
    ///
    /// The arithmetic wraps because a debug build's overflow checks would be branches.
    #[inline(always)]
    const fn round(self, magnitude: f32) -> u32 {
        let bits = magnitude.to_bits();
        let odd = bits.wrapping_shr(self.dropped_bits) & 1;
        let rounded = bits.wrapping_add(self.almost_half).wrapping_add(odd);
        let normal = rounded
            .wrapping_sub(self.rebias)
            .wrapping_shr(self.dropped_bits);

        let anchor = self.subnormal_anchor;
        let subnormal = (magnitude + anchor)
            .to_bits()
            .wrapping_sub(anchor.to_bits());
        if magnitude < self.smallest_normal {
            subnormal
        } else {
            normal
        }
    }

    #[inline(always)]
    pub const fn encode(self, value: f32) -> u8 {
        let rounded = self.round(value.abs());
        let magnitude = if rounded < self.limit {
            rounded
        } else {
            self.limit
        };
        let sign_mask = if magnitude == 0 {
            self.sign_of_zero
        } else {
            SIGN
        };
        let code = magnitude | ((value.to_bits() >> SIGN_SHIFT) & sign_mask);
        (if value.is_nan() { self.nan } else { code }) as u8
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub(super) fn encode_slice(encoder: Encoder, values: &[f32], codes: &mut [u8]) {
    for (code, &value) in codes.iter_mut().zip(values) {
        *code = encoder.encode(value);
    }
}
