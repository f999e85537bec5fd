//! How one operand of one product is quantized.

use std::fmt;

use fp8_core::plumbing::ensure;
use fp8_core::{Format, Granularity, Result};

use crate::ScaleRule;

/// How one operand of one product is quantized.
///
/// The granularity describes the operand as its GEMM takes it, with the contracted axis last. So
/// `PerRow` always means that a scale spans the contracted axis, whichever axis of the tensor it
/// is.
///
/// It prints as torchao's do: `dyn_ten_e4m3` is dynamic, per tensor, and E4M3. The other words are
/// `del` for delayed, `axs` for axiswise (per row), `grp` for 1×128 and `blk` for 128×128 blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Cast {
    pub(crate) format: Format,
    pub(crate) granularity: Granularity,
    pub(crate) rule: ScaleRule,
    /// Set if the scaling is delayed.
    pub(crate) history_len: Option<usize>,
}

impl Cast {
    /// Scales that come from the operand's own amax.
    pub fn dynamic(format: Format, granularity: Granularity) -> Self {
        Self {
            format,
            granularity,
            rule: ScaleRule::new(),
            history_len: None,
        }
    }

    /// One scale, from the largest amax of the last `history_len` steps. The first step's is 1.
    pub fn delayed(format: Format, history_len: usize) -> Self {
        Self {
            history_len: Some(history_len),
            ..Self::dynamic(format, Granularity::PerTensor)
        }
    }

    /// How an amax becomes a multiplier.
    pub fn rule(self, rule: ScaleRule) -> Self {
        Self { rule, ..self }
    }

    pub(crate) fn is_delayed(&self) -> bool {
        self.history_len.is_some()
    }

    /// Whether the scale comes from the amax of the whole tensor, which takes a pass of its own.
    pub(crate) fn needs_tensor_amax(&self) -> bool {
        self.granularity == Granularity::PerTensor && !self.is_delayed()
    }

    pub(crate) fn check(&self, op: &str, name: &str) -> Result<()> {
        let Self {
            format,
            granularity,
            ..
        } = *self;
        ensure!(
            matches!(format, Format::E4M3 | Format::E5M2),
            op, name => "must be E4M3 or E5M2, which the tensor cores take, but it is {format}"
        );
        ensure!(
            granularity.block_extent()[1] != Some(1),
            op => "the scales of `{name}` must run along the contracted axis, but {granularity} \
             they lie across it; a cast describes its operand with that axis last"
        );
        ensure!(
            self.history_len != Some(0),
            op => "the history of `{name}` must hold at least 1 step, but it holds 0"
        );
        self.rule.check(&format!("{op}: `{name}`"))
    }
}

impl fmt::Display for Cast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scaling = if self.is_delayed() { "del" } else { "dyn" };
        let blocks = match self.granularity {
            Granularity::PerTensor => "ten",
            Granularity::PerRow | Granularity::FirstAxis => "axs",
            Granularity::Block128x128 => "blk",
            _ => "grp",
        };
        let format = self.format.to_string().to_lowercase();
        write!(f, "{scaling}_{blocks}_{format}")
    }
}

/// Checks that a GEMM takes operands with these scales. Each has the name that errors call it.
pub(crate) fn check_pair(op: &str, a: (&str, Granularity), b: (&str, Granularity)) -> Result<()> {
    use Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
    ensure!(
        matches!(
            (a.1, b.1),
            (PerTensor | PerRow, PerTensor | PerRow) | (Group1x128, Group1x128 | Block128x128)
        ),
        op => "`{}` is scaled {} and `{}` {}, but both must be per tensor or row, or else the \
         first per 1×128 block and the second per 1×128 or 128×128 block",
        a.0,
        a.1,
        b.0,
        b.1
    );
    Ok(())
}
