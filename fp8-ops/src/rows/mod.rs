//! Sums over unquantized rows, which a layer needs beside its GEMMs.

mod column_sums;
mod combine;
mod write_mode;

pub use column_sums::{column_sums, column_sums_into, column_sums_workspace_size};
pub use combine::{combine_rows, combine_rows_into};
pub use write_mode::WriteMode;
