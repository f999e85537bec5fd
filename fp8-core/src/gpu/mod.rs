//! All that touches the CUDA driver. Without the `cuda` feature, a `Gpu` cannot exist.

#[cfg_attr(feature = "cuda", path = "cuda/mod.rs")]
#[cfg_attr(not(feature = "cuda"), path = "absent.rs")]
mod backend;
mod types;

pub use crate::__ffi as ffi;
pub(crate) use backend::{Executable, Gpu};
pub use backend::{check_status, plan_name};
pub use types::DeviceInfo;
pub(crate) use types::{Fill, RawStream, Role, RowCopy, User, lock};
