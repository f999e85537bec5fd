//! GEMMs that share N and K, and whose counts of rows are on the device, in one launch.

use std::ops::Range;

use fp8_core::plumbing::{ensure, error};
use fp8_core::{BatchMut, DType, Result, Shape, Stream, Tensor, TensorRef, Workspace};

use super::call::Kind;
use super::checks::check_depth;
use super::{MatmulCall, MatmulOptions, ScaledBatch, batched};

pub(super) const OP: &str = "grouped_mm";

/// Which rows of `a` each expert multiplies.
///
/// The kernel reads the offsets or the counts, so a captured graph stays right when they change.
/// Whatever they hold, it stays within bounds. No other stream may write them while it runs: it
/// reads them several times, and can hang if they differ.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Groups<'a> {
    /// End offsets if `packed`, and otherwise counts.
    pub(super) values: TensorRef<'a>,
    pub(super) packed: bool,
    expected_rows: Option<usize>,
    checked: bool,
}

impl<'a> Groups<'a> {
    /// `a` is `[M, K]`, with the groups one after another. Group `i` ends at row `offsets[i]`.
    ///
    /// `offsets` is a vector of i32. Each is clamped to between the group's start and M, so one
    /// that falls makes its group empty.
    pub fn packed(offsets: impl Into<TensorRef<'a>>) -> Self {
        Self {
            values: offsets.into(),
            packed: true,
            expected_rows: None,
            checked: false,
        }
    }

    /// `a` is `[E, M, K]`, and group `i` is the first `counts[i]` rows of its matrix.
    ///
    /// `counts` is a vector of i32. Each is clamped to between 0 and M.
    pub fn slots(counts: impl Into<TensorRef<'a>>) -> Self {
        Self {
            packed: false,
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
        let full = match self.packed {
            true => m.div_ceil(self.values.len().max(1)),
            false => m,
        };
        self.expected_rows.unwrap_or(full).max(1).min(m)
    }

    /// The rows of each group, given the offsets or the counts.
    pub(super) fn ranges(&self, values: &[i32], m: usize) -> impl Iterator<Item = Range<usize>> {
        let packed = self.packed;
        values.iter().scan(0, move |previous_end, &value| {
            let start = if packed { *previous_end } else { 0 };
            *previous_end = usize::try_from(value).unwrap_or(0).clamp(start, m);
            Some(start..*previous_end)
        })
    }

    pub(super) fn check_operands(&self, a: Shape, b: Shape) -> Result<()> {
        let (name, values) = (self.name(), &self.values);
        let (rank, form) = if self.packed {
            (2, "M×K")
        } else {
            (3, "E×M×K")
        };
        ensure!(
            a.len() == rank,
            "{OP}: with `{name}`, `a` must be {form}, but it is {a}"
        );
        let [experts, ..] = expert_sizes(b)?;
        ensure!(
            values.dtype() == DType::I32 && values.shape() == [experts],
            "{OP}: `{name}` must be a vector of {experts} i32, as `b` is {b}, but it is {} of {}",
            values.shape(),
            values.dtype()
        );
        Ok(())
    }

    /// Does nothing unless the groups are checked.
    pub(super) fn check_values(&self, stream: &Stream, m: usize) -> Result<()> {
        if !self.checked {
            return Ok(());
        }
        if !stream.may_synchronize()? {
            return Err(error!(
                Unsupported,
                "{OP}: checked groups synchronize, which is not allowed during a capture"
            ));
        }
        stream.synchronize()?;
        let (name, values) = (self.name(), self.values.to_vec::<i32>()?);
        for (index, (rows, &value)) in self.ranges(&values, m).zip(&values).enumerate() {
            ensure!(
                usize::try_from(value) == Ok(rows.end),
                "{OP}: `{name}[{index}]` must be from {} to M = {m}, but it is {value}",
                rows.start
            );
        }
        Ok(())
    }

    fn name(&self) -> &'static str {
        if self.packed { "offsets" } else { "counts" }
    }
}

/// Multiplies each group of the rows of `a` by the transpose of its expert in `b[E, N, K]`, into a
/// new tensor of `a`'s rows and N columns. Rows that belong to no group are zero.
///
/// The formula, formats, scales and options are those of [`scaled_mm`](super::scaled_mm). Groups
/// may have any size, zero included. The bias is `[N]`, or `[E, N]`.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// # let (e4m3, per_row) = (Format::E4M3, Granularity::PerRow);
/// let tokens = ScaledTensor::zeros(&device, e4m3, [10, 64], per_row, DType::BF16)?;
/// let experts = ScaledTensor::zeros(&device, e4m3, [3, 32, 64], per_row, DType::BF16)?;
/// let offsets = Tensor::from_slice(&device, &[7, 7, 10], [3])?;
///
/// let options = MatmulOptions::new(DType::BF16);
/// let y = grouped_mm(&tokens, &experts, Groups::packed(&offsets), &options)?;
/// assert_eq!(y.shape(), [10, 32]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`grouped_mm_into`]. Also if the options add to the output, the device is out of memory,
/// or during a capture.
pub fn grouped_mm<'a>(
    a: impl Into<ScaledBatch<'a>>,
    b: impl Into<ScaledBatch<'a>>,
    groups: Groups,
    options: &MatmulOptions,
) -> Result<Tensor> {
    call(a.into(), b.into(), &groups, options).allocate_and_run()
}

/// [`grouped_mm`] on `stream`, into the caller's `out`. It can be captured in a graph.
///
/// Rows of `out` that belong to no group are left as they were.
///
/// # Errors
///
/// As for [`batched_mm_into`](super::batched_mm_into), if `groups` does not have one i32 for each
/// expert, and as [`Groups::checked`] says.
pub fn grouped_mm_into<'a>(
    stream: &Stream,
    a: impl Into<ScaledBatch<'a>>,
    b: impl Into<ScaledBatch<'a>>,
    groups: Groups,
    options: &MatmulOptions,
    out: impl Into<BatchMut<'a>>,
    workspace: &mut Workspace,
) -> Result<()> {
    call(a.into(), b.into(), &groups, options).run(stream, out.into(), None, workspace)
}

/// Against `[E, N, K]`, `[M, K]` gives `[M, N]`, and `[E, M, K]` gives `[E, M, N]`.
///
/// # Errors
///
/// If the shapes are not of that form, or differ in E or in K.
pub fn grouped_mm_shape(a: impl AsRef<[usize]>, b: impl AsRef<[usize]>) -> Result<Shape> {
    product_shape(Shape::new(OP, a.as_ref())?, Shape::new(OP, b.as_ref())?)
}

pub(super) fn product_shape(a: Shape, b: Shape) -> Result<Shape> {
    let [_, n, k] = expert_sizes(b)?;
    if a.len() != 2 {
        return batched::product_shape(OP, a, b);
    }
    check_depth(OP, &a, &b, k)?;
    Ok(a.with_cols(n))
}

fn expert_sizes(b: Shape) -> Result<[usize; 3]> {
    (*b).try_into()
        .map_err(|_| error!(InvalidArgument, "{OP}: `b` must be E×N×K, but it is {b}"))
}

fn call<'a>(
    a: ScaledBatch<'a>,
    b: ScaledBatch<'a>,
    groups: &'a Groups,
    options: &'a MatmulOptions,
) -> MatmulCall<'a> {
    MatmulCall {
        kind: Kind::Grouped(groups),
        ..MatmulCall::single(OP, a.0, b.0, options)
    }
}
