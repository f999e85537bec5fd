//! The layers for inference, whose weights are FP8.

mod experts;
mod linear;
mod mlp;
mod parts;
mod source;

pub use experts::FrozenExperts;
pub use linear::FrozenLinear;
pub use mlp::FrozenMlp;
pub use source::Source;
