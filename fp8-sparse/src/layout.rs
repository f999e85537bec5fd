//! The packed layout on the host. `csrc/sparse/layout.h` in `fp8-sys` defines it for the GPU.

use std::array;

use rayon::prelude::*;

use crate::group::{GROUP_COLS, Pair};

/// Packed weights that lie one after another are one weight, if each has a multiple of this many rows.
pub const PANEL_ROWS: usize = 64;
const PANEL_COLS: usize = 128;
const VALUE_BYTES: usize = PANEL_ROWS * PANEL_COLS / 2;
const PANEL_BYTES: usize = VALUE_BYTES + PANEL_ROWS * PANEL_COLS / 8;
const ROW_SPANS: usize = PANEL_COLS / SPAN_COLS;
const SPAN_GROUPS: usize = SPAN_COLS / GROUP_COLS;

pub(crate) const SPAN_COLS: usize = 32;

pub(crate) fn packed_bytes([n, k]: [usize; 2]) -> usize {
    n.div_ceil(PANEL_ROWS) * k.div_ceil(PANEL_COLS) * PANEL_BYTES
}

/// 32 columns of one row: two codes and their positions for each group.
pub(crate) struct Span {
    pub values: [u8; SPAN_COLS / 2],
    pub pairs: [Pair; SPAN_GROUPS],
}

impl Span {
    /// Even zeros need valid metadata.
    const PADDING: Self = Self {
        values: [0; SPAN_COLS / 2],
        pairs: [Pair([0, 1]); SPAN_GROUPS],
    };

    /// Keeps the two largest of each group of the first 32 `codes`, which are E4M3 or E5M2.
    pub fn from_dense(codes: &[u8]) -> Self {
        let code = |group: usize, at: usize| codes[group * GROUP_COLS + at];
        let pairs = array::from_fn(|group| Pair::highest(|at| (code(group, at) & 0x7F).into()));
        let values = array::from_fn(|index| code(index / 2, pairs[index / 2].0[index % 2]));
        Self { values, pairs }
    }

    pub fn to_dense(&self) -> [u8; SPAN_COLS] {
        let mut codes = [0; SPAN_COLS];
        for (index, &value) in self.values.iter().enumerate() {
            codes[index / 2 * GROUP_COLS + self.pairs[index / 2].0[index % 2]] = value;
        }
        codes
    }

    /// A word with a nibble for each group, the first lowest.
    pub fn nibbles(&self, nibble: impl Fn(Pair) -> u32) -> [u8; 4] {
        let push = |word: u32, &pair| word << 4 | nibble(pair);
        self.pairs.iter().rev().fold(0, push).to_le_bytes()
    }

    /// Reads the start of `values`, and of `nibbles` as [`Span::nibbles`] writes them.
    pub fn from_nibbles(values: &[u8], nibbles: &[u8], pair: impl Fn(u32) -> Pair) -> Self {
        Self {
            values: array::from_fn(|index| values[index]),
            pairs: array::from_fn(|group| pair(u32::from(nibbles[group / 2]) >> (group % 2 * 4))),
        }
    }
}

/// Where the values and the metadata of a span lie in their panel.
fn offsets(row: usize, span: usize) -> (usize, usize) {
    let swizzled = span ^ (row / 2 % 4);
    let thread = row / 16 * 32 + row % 8 * 4 + span % 2 * 2 + row / 8 % 2;
    (
        row * PANEL_COLS / 2 + swizzled * SPAN_COLS / 2,
        VALUE_BYTES + thread * 8 + span / 2 * 4,
    )
}

/// Fills `packed` with a matrix of `[n, k]`, given the span that starts at each row and column.
pub(crate) fn pack(
    packed: &mut [u8],
    [n, k]: [usize; 2],
    span_at: impl Fn(usize, usize) -> Span + Sync,
) {
    let panels_in_a_row = k.div_ceil(PANEL_COLS);
    let panels = packed.par_chunks_exact_mut(PANEL_BYTES).enumerate();
    panels.for_each(|(index, panel)| {
        for (row, span) in (0..PANEL_ROWS * ROW_SPANS).map(|i| (i / ROW_SPANS, i % ROW_SPANS)) {
            let (values, metadata) = offsets(row, span);
            let row = index / panels_in_a_row * PANEL_ROWS + row;
            let col = index % panels_in_a_row * PANEL_COLS + span * SPAN_COLS;
            let span = match row < n && col < k {
                true => span_at(row, col),
                false => Span::PADDING,
            };
            panel[values..][..span.values.len()].copy_from_slice(&span.values);
            panel[metadata..][..4].copy_from_slice(&span.nibbles(Pair::nibble));
        }
    });
}

/// The spans of one row of a packed matrix of `k` columns, from column `start` on.
pub(crate) fn spans(
    packed: &[u8],
    k: usize,
    row: usize,
    start: usize,
) -> impl Iterator<Item = Span> {
    debug_assert!(start.is_multiple_of(SPAN_COLS));
    (start / SPAN_COLS..k / SPAN_COLS).map(move |span| {
        let index = row / PANEL_ROWS * k.div_ceil(PANEL_COLS) + span / ROW_SPANS;
        let panel = &packed[index * PANEL_BYTES..];
        let (values, metadata) = offsets(row % PANEL_ROWS, span % ROW_SPANS);
        Span::from_nibbles(&panel[values..], &panel[metadata..], Pair::from_nibble)
    })
}
