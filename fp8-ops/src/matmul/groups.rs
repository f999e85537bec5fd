//! The rows of a grouped GEMM, or the values of its K, that belong to each expert.

use std::ops::Range;

use fp8_core::plumbing::{ensure, error};
use fp8_core::{DType, Result, TensorRef};

use super::{Batching, Call, Operand};
use crate::offsets::{GROUP_ALIGNMENT, check_offsets, group_ranges};

/// Which rows of `a` each expert multiplies, or which values of K.
///
/// The kernel reads the offsets or the counts, so a captured graph stays right when they change.
/// Whatever they hold, it stays within bounds. If another stream writes them while it runs, the
/// values in the output are unspecified, and nothing else is harmed.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Groups<'a> {
    /// Counts in the masked layout, and otherwise end offsets.
    pub(super) values: TensorRef<'a>,
    pub(super) layout: Layout,
    expected_rows: Option<usize>,
    pub(super) checked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    Contiguous,
    Masked,
    AlongK,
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
            layout: Layout::Contiguous,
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
            layout: Layout::Masked,
            ..Self::packed(counts)
        }
    }

    /// Groups that divide K, as in the weight gradient of experts: `a[M, P]` and `b[N, P]` give
    /// `[E, M, N]`. An empty group gives the bias, or zeros.
    ///
    /// `offsets` divides T = P − 128 E values, and is clamped as for [`packed`](Self::packed). The
    /// values from `start` to `end` of group `i` lie from column `128 × (start / 128 + i)` on,
    /// followed by zeros up to a multiple of 128. No other column is read.
    /// [`quantize_grouped_into`](crate::quantize_grouped_into) and
    /// [`pad_groups_into`](crate::pad_groups_into) write that layout.
    ///
    /// Scales per tensor or per row may differ between the groups: see
    /// [`ScaledBatch::from_parts`](super::ScaledBatch::from_parts). Otherwise both operands are
    /// scaled per 1×128 block.
    pub fn along_k(offsets: impl Into<TensorRef<'a>>) -> Self {
        Self {
            layout: Layout::AlongK,
            ..Self::packed(offsets)
        }
    }

    /// Tells the planner the rows of an average group, or along K its values of K. By default it
    /// takes all of them to be in use.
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

    pub(super) fn batching(&self) -> Batching {
        match self.layout {
            Layout::AlongK => Batching::AlongK(self.values.len()),
            Layout::Contiguous | Layout::Masked => Batching::Grouped(self.values.len()),
        }
    }

    /// What the offsets or the counts are clamped to, given an `a` that has passed the check.
    pub(super) fn limit(&self, a: &Operand) -> usize {
        match self.layout {
            Layout::AlongK => a.storage.first.cols() - GROUP_ALIGNMENT * self.values.len(),
            Layout::Contiguous | Layout::Masked => a.storage.first.rows(),
        }
    }

    /// The M of the planner's problem, or its K.
    pub(super) fn average_size(&self, limit: usize) -> usize {
        let full = match self.layout {
            Layout::Contiguous | Layout::AlongK => limit.div_ceil(self.values.len().max(1)),
            Layout::Masked => limit,
        };
        self.expected_rows.unwrap_or(full).max(1).min(limit)
    }

    /// Checks the groups against the shapes of the operands.
    pub(super) fn check(&self, op: &str, a: &Operand, b: &Operand) -> Result<()> {
        let (rank, form) = match self.layout {
            Layout::Contiguous => (2, "M×K"),
            Layout::Masked => (3, "E×M×K"),
            Layout::AlongK => {
                check_offsets(op, &self.values)?;
                self.check_along_k(op, "a", a)?;
                return self.check_along_k(op, "b", b);
            }
        };
        let (name, values, a, b) = (self.name(), &self.values, a.shape, b.shape);
        ensure!(a.len() == rank, op, "a" => "must be {form} to go with `{name}`, but it is {a}");
        let [experts, _, _] = *b else {
            return Err(error!(InvalidArgument, op, "b" => "must be E×N×K, but it is {b}"));
        };
        ensure!(
            values.dtype() == DType::I32 && values.shape() == [experts],
            op, name => "must be a vector of {experts} i32, as the experts are {b}, but it is {} \
             of {}",
            values.shape(),
            values.dtype()
        );
        Ok(())
    }

    fn check_along_k(&self, op: &str, name: &str, operand: &Operand) -> Result<()> {
        let (codes, count) = (&operand.storage, self.values.len());
        ensure!(
            codes.count.is_none() && codes.first.shape().len() == 2,
            op, name => "must have one matrix of codes for groups along K, but it is {}",
            operand.shape
        );
        ensure!(
            codes.first.cols() / GROUP_ALIGNMENT >= count,
            op, name => "has {} columns, but each of {count} groups along K adds 128 of padding; \
             lay it out with `quantize_grouped_into` or `pad_groups_into`",
            codes.first.cols()
        );
        let Some(sets) = operand.scales.and_then(|scales| scales.count) else {
            return Ok(());
        };
        let granularity = operand.granularity;
        ensure!(
            granularity.block_extent()[1].is_none(),
            op, name => "is scaled {granularity}, so its scales must be one matrix, but there are \
             {sets}"
        );
        ensure!(sets == count, op, name => "has scales for {sets} groups, but there are {count} offsets");
        Ok(())
    }

    /// For the CPU: the range of each group, clamped as the kernel clamps it. If the groups are
    /// checked, a value that is clamped is an error, as it is to `fp8_gemm_check_groups` on a GPU.
    pub(super) fn ranges(&self, call: &Call) -> Result<Vec<Range<usize>>> {
        let (limit, values) = (self.limit(call.a), self.values.host_slice::<i32>());
        let ranges: Vec<_> = match self.layout {
            Layout::Contiguous | Layout::AlongK => group_ranges(&self.values, limit).collect(),
            Layout::Masked => {
                let clamp = |&count| 0..usize::try_from(count).unwrap_or(0).min(limit);
                values.iter().map(clamp).collect()
            }
        };
        let axis = if self.layout == Layout::AlongK {
            "T"
        } else {
            "M"
        };
        for (index, (range, &value)) in ranges.iter().zip(values).enumerate() {
            ensure!(
                !self.checked || usize::try_from(value) == Ok(range.end),
                call.problem.op() => "`{}[{index}]` must be from {} to {axis} = {limit}, but it is \
                 {value}",
                self.name(),
                range.start
            );
        }
        Ok(ranges)
    }

    /// What errors call `values`.
    pub(super) fn name(&self) -> &'static str {
        match self.layout {
            Layout::Contiguous | Layout::AlongK => "offsets",
            Layout::Masked => "counts",
        }
    }
}
