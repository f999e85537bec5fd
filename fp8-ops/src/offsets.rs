//! Groups that are given by their end offsets, and the padded layout of groups along K.

use std::ops::Range;

use fp8_core::plumbing::ensure;
use fp8_core::{DType, Result, TensorRef};

/// In the padded layout each group starts at a multiple of this, as a block of scales does.
pub(crate) const GROUP_ALIGNMENT: usize = 128;

/// Block scales are fastest if K is a multiple of this.
const FAST_MULTIPLE: usize = 512;

/// The columns of an operand of [`Groups::along_k`](crate::Groups::along_k), for `len` values of K
/// that are divided into `groups`.
///
/// That is `len + 128 × groups`, rounded up to a multiple of 512, at which block scales are
/// fastest.
pub fn padded_group_cols(len: usize, groups: usize) -> usize {
    let least = len.saturating_add(groups.saturating_mul(GROUP_ALIGNMENT));
    least
        .checked_next_multiple_of(FAST_MULTIPLE)
        .unwrap_or(least)
}

/// Checks the columns of `name`, which receives the padded layout. Returns the largest offset that
/// they have room for.
pub(crate) fn check_padded_cols(
    op: &str,
    name: &str,
    cols: usize,
    [len, groups]: [usize; 2],
) -> Result<usize> {
    let limit = cols.checked_sub(groups.saturating_mul(GROUP_ALIGNMENT));
    let limit = limit.filter(|&limit| limit >= len && limit - len < FAST_MULTIPLE);
    ensure!(
        limit.is_some(),
        op, name => "must have `padded_group_cols({len}, {groups})` = {} columns, but it has {cols}",
        padded_group_cols(len, groups)
    );
    Ok(limit.unwrap_or(len))
}

/// Checks that the argument `offsets` is a vector of i32.
pub(crate) fn check_offsets(op: &str, offsets: &TensorRef) -> Result<()> {
    ensure!(
        offsets.dtype() == DType::I32 && offsets.shape().len() == 1,
        op, "offsets" => "must be a vector of i32, but it is {} of {}",
        offsets.shape(),
        offsets.dtype()
    );
    Ok(())
}

/// For the CPU: each group's range, with its offset clamped to between its start and `limit`.
pub(crate) fn group_ranges<'a>(
    offsets: &TensorRef<'a>,
    limit: usize,
) -> impl Iterator<Item = Range<usize>> + use<'a> {
    offsets
        .host_slice()
        .iter()
        .scan(0, move |end, &offset: &i32| {
            let start = *end;
            *end = usize::try_from(offset).unwrap_or(0).clamp(start, limit);
            Some(start..*end)
        })
}

/// The columns of group `index` in the padded layout, with its zeros.
pub(crate) fn padded_range(index: usize, group: &Range<usize>) -> Range<usize> {
    let first = (group.start / GROUP_ALIGNMENT + index) * GROUP_ALIGNMENT;
    first..first + group.len().next_multiple_of(GROUP_ALIGNMENT)
}
