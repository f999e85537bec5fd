//! Casts and quantization.

mod case;
pub mod guarded;
pub mod model;

mod bad_input;
mod capture;
mod casts;
mod delayed;
mod experts;
mod fused;
mod gather;
mod index_overflow;
mod layouts;
mod scales;
mod shards;
mod unfused;
mod values;

use fp8_ops::{Format, Granularity};

const FORMATS: [Format; 4] = [
    Format::E4M3,
    Format::E5M2,
    Format::E4M3Fnuz,
    Format::E5M2Fnuz,
];

pub const GRANULARITIES: [Granularity; 6] = [
    Granularity::PerTensor,
    Granularity::PerRow,
    Granularity::FirstAxis,
    Granularity::Group1x128,
    Granularity::Group128x1,
    Granularity::Block128x128,
];

/// The granularities that a norm or an activation can feed.
const ROW_GRANULARITIES: [Granularity; 3] = [
    Granularity::PerTensor,
    Granularity::PerRow,
    Granularity::Group1x128,
];

/// Asserts that `is_right(index)` holds for each index, or lists the first where it does not.
#[track_caller]
pub fn assert_each(
    what: &str,
    len: usize,
    is_right: impl Fn(usize) -> bool,
    describe: impl Fn(usize) -> String,
) {
    let wrong = || (0..len).filter(|&index| !is_right(index));
    let first: Vec<_> = wrong()
        .take(6)
        .map(|index| format!("[{index}] {}", describe(index)))
        .collect();
    assert!(
        first.is_empty(),
        "{what}: {} of {len} are wrong, up to index {:?}: {}",
        wrong().count(),
        wrong().next_back(),
        first.join("; ")
    );
}

/// Asserts equal bits, except that any NaN matches any other.
#[track_caller]
pub fn assert_same(what: &str, got: &[f32], expected: &[f32]) {
    assert_eq!(got.len(), expected.len(), "{what}: the lengths differ");
    assert_each(
        what,
        got.len(),
        |i| got[i].to_bits() == expected[i].to_bits() || (got[i].is_nan() && expected[i].is_nan()),
        |i| format!("got {:?}, expected {:?}", got[i], expected[i]),
    );
}
