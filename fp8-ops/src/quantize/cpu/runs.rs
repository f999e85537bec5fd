//! Arithmetic on runs: short pieces of one row, held as f32 where the cache keeps them.

use std::ops::Range;

use fp8_core::{DType, Element, Overflow, TensorMut, TensorRef, bf16, f16};
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

/// The most values in a run. Runs start at multiples of 128, so no 1×128 block is split.
pub(crate) const RUN: usize = 512;

/// `range` in pieces of `len`, the last of which may be shorter.
pub(crate) fn chunks(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range
        .step_by(len)
        .map(move |start| start..end.min(start + len))
}

/// The row that an index names among `rows`, unless it is out of range.
pub(crate) fn named_row(index: i32, rows: usize) -> Option<usize> {
    usize::try_from(index).ok().filter(|&row| row < rows)
}

/// Fills `run` from one row of `tensor`, starting at `col`.
pub(crate) fn load(tensor: &TensorRef, row: usize, col: usize, run: &mut [f32]) {
    let cols = col..col + run.len();
    match (tensor.dtype(), tensor.dtype().format()) {
        (_, Some(format)) => format.decode_slice(&tensor.host_row(row)[cols], run),
        (DType::F16, _) => widen_f16(&tensor.host_row(row)[cols], run),
        (DType::BF16, _) => widen_bf16(&tensor.host_row(row)[cols], run),
        _ => run.copy_from_slice(&tensor.host_row(row)[cols]),
    }
}

/// `half` converts eight values a call, which would make this the slowest step.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn widen_f16(halves: &[f16], run: &mut [f32]) {
    const SIGN: u32 = 0x8000;
    const EXTRA_MANTISSA_BITS: u32 = 13;
    const REBIAS: u32 = (127 - 15) << 23;
    const SUBNORMAL_STEP: f32 = f16::MIN_POSITIVE_SUBNORMAL.to_f32_const();
    for (value, half) in run.iter_mut().zip(halves) {
        let bits = u32::from(half.to_bits());
        let magnitude = bits & !SIGN;
        let normal = (magnitude << EXTRA_MANTISSA_BITS).wrapping_add(REBIAS);
        let single = if magnitude < f16::MIN_POSITIVE.to_bits().into() {
            (magnitude as f32 * SUBNORMAL_STEP).to_bits()
        } else if magnitude < f16::INFINITY.to_bits().into() {
            normal
        } else {
            normal | f32::INFINITY.to_bits()
        };
        *value = f32::from_bits(single | (bits & SIGN) << 16);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn widen_bf16(halves: &[bf16], run: &mut [f32]) {
    for (value, half) in run.iter_mut().zip(halves) {
        *value = f32::from_bits(u32::from(half.to_bits()) << 16);
    }
}

/// Rounds `run` into one row of `tensor`, starting at `col`.
pub(crate) fn store(
    run: &[f32],
    overflow: Overflow,
    tensor: &mut TensorMut,
    row: usize,
    col: usize,
) {
    let cols = col..col + run.len();
    match (tensor.dtype(), tensor.dtype().format()) {
        (_, Some(format)) => {
            format.encode_slice(run, overflow, &mut tensor.host_row_mut(row)[cols])
        }
        (DType::F16, _) => tensor.host_row_mut::<f16>(row)[cols].convert_from_f32_slice(run),
        (DType::BF16, _) => tensor.host_row_mut::<bf16>(row)[cols].convert_from_f32_slice(run),
        _ => tensor.host_row_mut(row)[cols].copy_from_slice(run),
    }
}

/// Rounds each value to the nearest that `dtype` holds.
pub(super) fn round_to(dtype: DType, run: &mut [f32]) {
    match dtype {
        DType::F16 => run
            .iter_mut()
            .for_each(|value| *value = f16::narrow(*value).into()),
        DType::BF16 => run
            .iter_mut()
            .for_each(|value| *value = bf16::narrow(*value).into()),
        _ => {}
    }
}

/// `run[i] = op(run[i], others[i])`
#[inline]
pub(crate) fn combine(run: &mut [f32], others: &[f32], op: impl Fn(f32, f32) -> f32) {
    run.iter_mut()
        .zip(others)
        .for_each(|(value, &other)| *value = op(*value, other));
}

/// The larger magnitude, or NaN if either is. As integers, magnitudes sort with NaN on top.
#[inline]
pub(super) fn larger_magnitude(a: f32, b: f32) -> f32 {
    f32::from_bits(a.abs().to_bits().max(b.abs().to_bits()))
}

/// The amax of `values`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub(in crate::quantize) fn largest_magnitude(values: &[f32]) -> f32 {
    let bits = values
        .iter()
        .map(|value| value.abs().to_bits().cast_signed());
    f32::from_bits(bits.fold(0, i32::max).cast_unsigned())
}

/// The sum of `term` over `run`, in interleaved partial sums so that it vectorizes.
#[inline]
pub(super) fn sum(run: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    let mut sums = [0.0; 8];
    for values in run.chunks(sums.len()) {
        sums.iter_mut()
            .zip(values)
            .for_each(|(sum, &value)| *sum += term(value.into()));
    }
    sums.iter().sum()
}

/// f32, f16 or bf16.
pub(super) trait HighPrecision: Element + Into<f32> {
    fn narrow(value: f32) -> Self;
}

impl HighPrecision for f32 {
    fn narrow(value: f32) -> Self {
        value
    }
}

impl HighPrecision for f16 {
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl HighPrecision for bf16 {
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}
