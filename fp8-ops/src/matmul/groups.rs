//! The rows of a grouped GEMM that belong to each expert.

use std::ops::Range;

use fp8_core::plumbing::{ensure, error};
use fp8_core::{DType, Result, Shape, TensorRef};

const OP: &str = "grouped_mm";

/// Which rows of `a` each expert multiplies.
///
/// The kernel reads the offsets or the counts, so a captured graph stays right when they change.
/// Whatever they hold, it stays within bounds. No other stream may write them while it runs: it
/// reads them several times, and can hang if they differ.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Groups<'a> {
    /// End offsets in the contiguous layout, and counts in the masked one.
    pub(super) values: TensorRef<'a>,
    pub(super) contiguous: bool,
    expected_rows: Option<usize>,
    pub(super) checked: bool,
}

impl<'a> Groups<'a> {
    /// The contiguous layout: `a` is `[M, K]`, with the groups one after another. Group `i` ends at
    /// row `offsets[i]`.
    ///
    /// `offsets` is a vector of i32. Each is clamped to between the group's start and M, so one
    /// that is less than the offset before it makes its group empty.
    pub fn packed(offsets: impl Into<TensorRef<'a>>) -> Self {
        Self {
            values: offsets.into(),
            contiguous: true,
            expected_rows: None,
            checked: false,
        }
    }

    /// The masked layout: `a` is `[E, M, K]`, and group `i` is the first `counts[i]` rows of its
    /// matrix.
    ///
    /// `counts` is a vector of i32. Each is clamped to between 0 and M.
    pub fn slots(counts: impl Into<TensorRef<'a>>) -> Self {
        Self {
            contiguous: false,
            ..Self::packed(counts)
        }
    }

    /// Tells the planner the rows of an average group. By default it takes every row to be in use.
    pub fn expected_rows(mut self, rows: usize) -> Self {
        self.expected_rows = Some(rows);
        self
    }

    /// Makes an offset or a count that would be clamped an error.
    ///
    /// The GEMM then synchronizes its stream first, and is refused during a capture.
    pub fn checked(mut self, checked: bool) -> Self {
        self.checked = checked;
        self
    }

    /// The M of the planner's problem.
    pub(super) fn average_rows(&self, m: usize) -> usize {
        let full = match self.contiguous {
            true => m.div_ceil(self.values.len().max(1)),
            false => m,
        };
        self.expected_rows.unwrap_or(full).max(1).min(m)
    }

    /// Checks the groups against the shapes of the operands.
    pub(super) fn check(&self, a: &Shape, b: &Shape) -> Result<()> {
        let (name, values) = (self.name(), &self.values);
        let (rank, form) = match self.contiguous {
            true => (2, "M×K"),
            false => (3, "E×M×K"),
        };
        ensure!(a.len() == rank, OP, "a" => "must be {form} to go with `{name}`, but it is {a}");
        let [experts, _, _] = **b else {
            return Err(error!(InvalidArgument, OP, "b" => "must be E×N×K, but it is {b}"));
        };
        ensure!(
            values.dtype() == DType::I32 && values.shape() == [experts],
            OP, name => "must be a vector of {experts} i32, as the experts are {b}, but it is {} \
             of {}",
            values.shape(),
            values.dtype()
        );
        Ok(())
    }

    /// For the CPU: the rows of each group, clamped as the kernel clamps them. If the groups are
    /// checked, a value that is clamped is an error, as it is to `fp8_gemm_check_groups` on a GPU.
    pub(super) fn ranges(&self, m: usize) -> Result<Vec<Range<usize>>> {
        let mut end = 0;
        let range = |(index, &value): (usize, &i32)| {
            let start = if self.contiguous { end } else { 0 };
            end = usize::try_from(value).unwrap_or(0).clamp(start, m);
            ensure!(
                !self.checked || usize::try_from(value) == Ok(end),
                OP => "`{}[{index}]` must be from {start} to M = {m}, but it is {value}",
                self.name()
            );
            Ok(start..end)
        };
        self.values
            .host_slice()
            .iter()
            .enumerate()
            .map(range)
            .collect()
    }

    /// What errors call `values`.
    pub(super) fn name(&self) -> &'static str {
        if self.contiguous { "offsets" } else { "counts" }
    }
}
