//! The choice of a kernel family for each GPU.
