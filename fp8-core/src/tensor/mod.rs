//! Tensors: owned, borrowed and mutably borrowed.

mod copy;
mod describe;
mod owned;
mod shape;
mod transfer;
mod transpose;
mod view;
mod view_mut;

pub(crate) use copy::{COPY, WRITE_ROWS, upload_indices};
pub use owned::{Tensor, new_output};
pub(crate) use shape::Layout;
pub use shape::{OPERAND_ALIGNMENT, Shape};
pub(crate) use transpose::TRANSPOSE;
pub use view::TensorRef;
pub use view_mut::TensorMut;
