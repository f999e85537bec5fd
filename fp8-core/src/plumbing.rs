//! What the ops in our other crates are built from. It is not part of the public API.

pub use fp8_sys as sys;

pub use crate::capture::emulating;
pub use crate::device::device_info;
pub use crate::error::{Message, ensure, error, in_op};
pub use crate::gpu::{DeviceInfo, check_status, ffi, plan_name};
pub use crate::launch::{Launch, raw_dtype};
pub use crate::placement::{Argument, check_placement};
pub use crate::tensor::{OPERAND_ALIGNMENT, new_output};
pub use crate::workspace::new_workspace;
