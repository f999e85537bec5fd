//! The released Rust API still compiles, and what releases stored still opens.

mod api;
mod stored;
