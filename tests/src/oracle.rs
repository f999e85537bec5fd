//! Slow, plain arithmetic in f64. It shares no code with the product, only the names of formats.

use std::f64::consts::{FRAC_2_SQRT_PI, PI, SQRT_2};

use fp8_ops::{Activation, Format};
use rayon::prelude::*;

/// The value of a code, from the format's definition.
pub fn decode(format: Format, code: u8) -> f64 {
    let magnitude = code & 0x7F;
    let sign = if code & 0x80 == 0 { 1.0 } else { -1.0 };
    let (mantissa_bits, bias) = match format {
        Format::E4M3 if magnitude == 0x7F => return f64::NAN,
        Format::E5M2 if magnitude == 0x7C => return sign * f64::INFINITY,
        Format::E5M2 if magnitude > 0x7C => return f64::NAN,
        Format::E4M3Fnuz | Format::E5M2Fnuz if code == 0x80 => return f64::NAN,
        Format::E4M3 => (3, 7),
        Format::E5M2 => (2, 15),
        Format::E4M3Fnuz => (3, 8),
        Format::E5M2Fnuz => (2, 16),
        _ => panic!("the oracle does not know {format}"),
    };
    let steps = 1u8 << mantissa_bits;
    let fraction = f64::from(magnitude % steps) / f64::from(steps);
    match i32::from(magnitude / steps) {
        0 => sign * fraction * 2f64.powi(1 - bias),
        exponent => sign * (1.0 + fraction) * 2f64.powi(exponent - bias),
    }
}

/// The value of every code.
pub fn values(format: Format) -> [f32; 256] {
    std::array::from_fn(|code| decode(format, code as u8) as f32)
}

/// The nearest code to each value, found by search. Ties go to the even code; overflow saturates.
pub fn encode(format: Format, inputs: &[f32]) -> Vec<u8> {
    let table = values(format);
    let nan = table
        .iter()
        .position(|value| value.is_nan())
        .expect("each format has a NaN") as u8;
    let finite = table[..128]
        .iter()
        .take_while(|value| value.is_finite())
        .count();
    let midpoints: Vec<f32> = table[..finite]
        .windows(2)
        .map(|pair| (pair[0] + pair[1]) / 2.0)
        .collect();
    let nearest = |&value: &f32| {
        let below = midpoints.partition_point(|&midpoint| midpoint < value.abs());
        let tie = midpoints.get(below) == Some(&value.abs());
        let magnitude = (below + usize::from(tie && below % 2 == 1)) as u8;
        match magnitude | 0x80 {
            _ if value.is_nan() => nan,
            negated if value.is_sign_negative() && negated != nan => negated,
            _ => magnitude,
        }
    };
    inputs
        .par_iter()
        .with_min_len(1 << 14)
        .map(nearest)
        .collect()
}

/// Σ a·b and Σ |a·b|.
pub fn dot(a: &[f32], b: &[f32]) -> (f64, f64) {
    assert_eq!(a.len(), b.len());
    let products = a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b));
    products.fold((0.0, 0.0), |(sum, magnitude), product| {
        (sum + product, magnitude + product.abs())
    })
}

/// The [`dot`] of each row of `a[m, k]` with each row of `b[n, k]`, row-major.
pub fn product(a: &[f32], b: &[f32], [m, n, k]: [usize; 3]) -> Vec<(f64, f64)> {
    let element = |index: usize| dot(&a[index / n * k..][..k], &b[index % n * k..][..k]);
    (0..m * n)
        .into_par_iter()
        .with_min_len(256)
        .map(element)
        .collect()
}

/// An activation, from its definition.
pub fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => x * (1.0 + erf(x / SQRT_2)) / 2.0,
        Activation::GeluTanh => {
            x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
        }
        _ => panic!("the oracle does not know {activation:?}"),
    }
}

/// By a series whose terms share a sign. Beyond 6 it is ±1 in f64.
fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let terms = (1..150).scan(x, |term, n| {
        *term *= 2.0 * x * x / f64::from(2 * n + 1);
        Some(*term)
    });
    FRAC_2_SQRT_PI * (-x * x).exp() * (x + terms.sum::<f64>())
}

/// The cosine of the angle between two vectors.
pub fn cosine(reference: &[f64], got: &[f32]) -> f64 {
    let got = || got.iter().map(|&value| f64::from(value));
    let dot: f64 = reference.iter().zip(got()).map(|(x, y)| x * y).sum();
    let squares: f64 = reference.iter().map(|x| x * x).sum();
    dot / (squares * got().map(|y| y * y).sum::<f64>()).sqrt()
}

/// ‖reference − got‖ / ‖reference‖, in the Frobenius norm.
pub fn relative_error<R: Copy + Into<f64>, G: Copy + Into<f64>>(reference: &[R], got: &[G]) -> f64 {
    assert_eq!(reference.len(), got.len());
    let (mut signal, mut noise) = (0.0, 0.0);
    for (&reference, &got) in reference.iter().zip(got) {
        signal += reference.into().powi(2);
        noise += (reference.into() - got.into()).powi(2);
    }
    (noise / signal).sqrt()
}

/// The ratio of signal to quantization noise, in dB.
pub fn sqnr<R: Copy + Into<f64>, G: Copy + Into<f64>>(reference: &[R], got: &[G]) -> f64 {
    -20.0 * relative_error(reference, got).log10()
}
