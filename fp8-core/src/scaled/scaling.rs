//! What a pair of codes and scales means.

use std::fmt;

use crate::error::{ensure, error};
use crate::{DType, Format, Granularity, Result, Shape, TensorRef};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Scaling {
    pub format: Format,
    pub granularity: Granularity,
    pub original: DType,
}

impl Scaling {
    /// Checks the parts. Also returns the shape that their scales are kept in.
    #[inline]
    pub fn of(
        codes: TensorRef,
        scales: TensorRef,
        granularity: Granularity,
        original: DType,
    ) -> Result<(Self, Shape)> {
        const OP: &str = "from_parts";
        let format = codes.dtype().format().ok_or_else(|| {
            error!(InvalidArgument, OP, "codes" => "must be FP8, but they are {}", codes.dtype())
        })?;
        ensure!(
            scales.dtype() == DType::F32,
            OP, "scales" => "must be f32, but they are {}",
            scales.dtype()
        );
        ensure!(
            original.is_high_precision(),
            OP => "the original dtype must be f32, f16 or bf16, but it is {original}"
        );
        ensure!(
            codes.device() == scales.device(),
            OP => "both parts must be on one device, but `codes` are on {} and `scales` on {}",
            codes.device(),
            scales.device()
        );
        let expected = granularity.scales_shape(codes.shape());
        ensure!(
            is_flattening(scales, expected),
            OP, "scales" => "must be {expected} for codes of {} scaled {granularity}, but they are \
             {}",
            codes.shape(),
            scales.shape()
        );
        ensure!(
            scales.is_packed(),
            OP, "scales" => "must be packed, but they are {} with a row stride of {}",
            scales.shape(),
            scales.row_stride()
        );
        Ok((
            Self {
                format,
                granularity,
                original,
            },
            expected,
        ))
    }
}

impl fmt::Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            format,
            granularity,
            original,
        } = self;
        write!(f, "{format} from {original}, scaled {granularity}")
    }
}

/// Whether `scales` has the shape `expected`, or that as a matrix or as a vector.
#[inline]
fn is_flattening(scales: TensorRef, expected: Shape) -> bool {
    let (rows, cols) = expected.flattened();
    let shape = scales.shape();
    shape == expected
        || shape == [rows, cols]
        || shape == [rows * cols]
        || (rows * cols, scales.len()) == (1, 1)
}

/// Implements the getters that all three kinds of scaled tensor share.
macro_rules! describe {
    ($type:ty) => {
        impl $type {
            /// The format of the codes.
            #[inline]
            pub fn format(&self) -> $crate::Format {
                self.scaling.format
            }

            /// Which codes share a scale.
            #[inline]
            pub fn granularity(&self) -> Granularity {
                self.scaling.granularity
            }

            /// The dtype that the values had before they were quantized.
            #[inline]
            pub fn original_dtype(&self) -> DType {
                self.scaling.original
            }

            /// The shape of the codes.
            #[inline]
            pub fn shape(&self) -> $crate::Shape {
                self.codes.shape()
            }

            /// The device that holds the codes and the scales.
            #[inline]
            pub fn device(&self) -> &$crate::Device {
                self.codes.device()
            }
        }
    };
}
pub(super) use describe;
