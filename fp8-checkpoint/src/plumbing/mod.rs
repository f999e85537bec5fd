//! What `fp8_torch` needs to load and save the models of transformers, which reads and writes their
//! plain tensors itself. It is not API.

mod read;
mod write;

pub use read::{Contents, Stored, contents, decode, load_layer, load_projection};
pub use write::{Outline, Plan, plan};
