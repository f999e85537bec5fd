//! Comparing matrices.

use std::fmt;

/// Where two matrices differ.
pub struct Mismatch(String);

impl Mismatch {
    /// Compares row-major matrices of `cols` columns. NaN equals NaN.
    pub fn exact(got: &[f32], expected: &[f32], cols: usize) -> Option<Self> {
        Self::find(got, expected, cols, |_| 0.0)
    }

    /// As [`exact`](Self::exact), with a tolerance for each index.
    pub fn find<T: Copy + Into<f64>>(
        got: &[f32],
        expected: &[T],
        cols: usize,
        tolerance: impl Fn(usize) -> f64,
    ) -> Option<Self> {
        assert_eq!(got.len(), expected.len(), "the sizes differ");
        let pair = |index: usize| (f64::from(got[index]), expected[index].into());
        let is_right = |index: usize| {
            let (got, expected): (f64, f64) = pair(index);
            got == expected
                || (got.is_nan() && expected.is_nan())
                || (got - expected).abs() <= tolerance(index)
        };
        let wrong: Vec<usize> = (0..got.len()).filter(|&index| !is_right(index)).collect();
        let (&first, &last) = (wrong.first()?, wrong.last()?);
        let wrong_cols = || wrong.iter().map(|index| index % cols);
        let (got_first, expected_first) = pair(first);
        Some(Self(format!(
            "{} of {} wrong in rows {}..={}, columns {}..={}; \
             [{}, {}] is {got_first}, expected {expected_first} ± {}",
            wrong.len(),
            got.len(),
            first / cols,
            last / cols,
            wrong_cols().min()?,
            wrong_cols().max()?,
            first / cols,
            first % cols,
            tolerance(first),
        )))
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Asserts that row-major matrices of `cols` columns are equal. NaN equals NaN.
#[track_caller]
pub fn assert_same(got: &[f32], expected: &[f32], cols: usize, context: impl fmt::Display) {
    if let Some(mismatch) = Mismatch::exact(got, expected, cols) {
        panic!("{mismatch}\n{context}");
    }
}
