//! Tensors: owned, borrowed and mutably borrowed.

mod copy;
mod owned;
mod shape;
mod transfer;
mod transpose;
mod view;
mod view_mut;

use std::fmt;

pub(crate) use copy::{COPY, WRITE_ROWS, upload_indices};
pub use owned::Tensor;
pub(crate) use shape::Layout;
pub use shape::Shape;
pub(crate) use transpose::TRANSPOSE;
pub use view::TensorRef;
pub use view_mut::TensorMut;

use crate::DType;

/// What all three kinds of tensor tell about themselves, given a `layout()` and a `device()`.
macro_rules! describe {
    ($($type:ty),+) => {$(
        impl $type {
            /// The type of the elements.
            #[inline]
            pub fn dtype(&self) -> DType {
                self.layout().dtype
            }

            /// The size of each axis.
            #[inline]
            pub fn shape(&self) -> Shape {
                self.layout().shape
            }

            /// The product of all axes but the last.
            #[inline]
            pub fn rows(&self) -> usize {
                self.layout().rows
            }

            /// The size of the last axis, whose elements are adjacent in memory.
            #[inline]
            pub fn cols(&self) -> usize {
                self.layout().cols
            }

            /// The elements from the start of one row to the start of the next.
            #[inline]
            pub fn row_stride(&self) -> usize {
                self.layout().stride
            }

            /// The number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.layout().len()
            }

            /// Whether there are no elements.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Whether there are no gaps between the rows.
            #[inline]
            pub fn is_packed(&self) -> bool {
                self.layout().is_packed()
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "Tensor({} of {} on {})", self.shape(), self.dtype(), self.device())
            }
        }
    )+};
}

describe!(Tensor, TensorRef<'_>, TensorMut<'_>);
