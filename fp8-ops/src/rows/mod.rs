//! The sums, sorts and moves of rows that a layer needs beside its GEMMs.

mod column_sums;
mod combine;
mod combine_backward;
mod pad_groups;
mod route;
mod write_mode;

pub use column_sums::{column_sums, column_sums_into, column_sums_workspace_size};
pub use combine::{combine_rows, combine_rows_into};
pub use combine_backward::combine_rows_backward_into;
pub use pad_groups::pad_groups_into;
pub use route::{Routing, route, route_into};
pub use write_mode::WriteMode;
