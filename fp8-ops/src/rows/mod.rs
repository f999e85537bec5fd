//! Sums over unquantized rows, which a layer needs beside its GEMMs.

mod column_sums;
mod combine;

pub use column_sums::{column_sums, column_sums_into, column_sums_workspace_size};
pub use combine::{combine_rows, combine_rows_into};

/// What an op does with the values that its output holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WriteMode {
    /// Replaces them, without reading them.
    #[default]
    Overwrite,
    /// Adds to them in f32, and rounds once.
    Add,
}
