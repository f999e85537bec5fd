//! The getters that all three kinds of tensor share.

/// Implements them, and `Debug`, for a type that has a `layout()` and a `device()`.
macro_rules! describe {
    ($type:ty) => {
        impl $type {
            /// The type of the elements.
            #[inline]
            pub fn dtype(&self) -> $crate::DType {
                self.layout().dtype
            }

            /// The size of each axis.
            #[inline]
            pub fn shape(&self) -> $crate::Shape {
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

        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(
                    f,
                    "Tensor({} of {} on {})",
                    self.shape(),
                    self.dtype(),
                    self.device()
                )
            }
        }
    };
}
pub(super) use describe;
