//! Packed 2:4 codes, together with their scales and shape.

use std::ops::Range;

use fp8_ops::plumbing::{PackedWeight, WeightParts, check_granularity, ensure, new_output};
use fp8_ops::{
    DType, Device, Format, Granularity, Result, ScaledTensor, Shape, Tensor, TensorMut, TensorRef,
};

use crate::checks::{check_format, check_packable, check_packed};
use crate::layout::{SPAN_COLS, packed_bytes, spans};

/// What a weight's packed bytes and scales mean. It has been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Description {
    pub shape: Shape,
    pub format: Format,
    pub granularity: Granularity,
    pub original: DType,
}

impl Description {
    pub fn check(self, op: &str, name: &str) -> Result<Self> {
        check_packable(op, name, self.shape)?;
        check_format(op, name, self.format.into())?;
        check_granularity(op, name, self.granularity)?;
        Ok(self)
    }

    pub fn sizes(&self) -> [usize; 2] {
        [self.shape[0], self.shape[1]]
    }
}

/// A 2:4 sparse N×K weight, packed for the tensor cores, with its scales.
///
/// [`sparsify`](crate::sparsify), [`compress`](crate::compress) and
/// [`from_portable`](crate::from_portable) make one.
#[derive(Debug)]
pub struct SparseWeight {
    packed: Tensor,
    scales: Tensor,
    description: Description,
}

impl SparseWeight {
    /// A weight whose packed bytes `pack` writes.
    pub(crate) fn new(
        op: &str,
        description: Description,
        scales: Tensor,
        pack: impl FnOnce(TensorMut) -> Result<()>,
    ) -> Result<Self> {
        let shape = [packed_bytes(description.sizes())];
        let mut packed = new_output(op, scales.device(), DType::U8, shape)?;
        pack(packed.view_mut())?;
        Ok(Self {
            packed,
            scales,
            description,
        })
    }

    /// Borrows the weight.
    #[inline]
    pub fn view(&self) -> SparseWeightRef<'_> {
        SparseWeightRef {
            packed: self.packed.view(),
            scales: self.scales.view(),
            description: self.description,
        }
    }

    /// As [`SparseWeightRef::packed`].
    pub fn packed(&self) -> TensorRef<'_> {
        self.packed.view()
    }

    /// As [`SparseWeightRef::scales`].
    pub fn scales(&self) -> TensorRef<'_> {
        self.scales.view()
    }

    /// Copies the weight to `device`. The packed bytes are the same on every device.
    ///
    /// # Errors
    ///
    /// As for [`TensorRef::to_device`].
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(Self {
            packed: self.packed.to_device(device)?,
            scales: self.scales.to_device(device)?,
            description: self.description,
        })
    }
}

/// A read-only view of a [`SparseWeight`], or of one in the caller's memory.
#[derive(Clone, Copy, Debug)]
pub struct SparseWeightRef<'a> {
    packed: TensorRef<'a>,
    scales: TensorRef<'a>,
    pub(crate) description: Description,
}

impl<'a> SparseWeightRef<'a> {
    /// Joins the packed bytes of a matrix of `[N, K]` with its one scale, or its N.
    ///
    /// It decompresses to a tensor whose original dtype is f32.
    ///
    /// # Errors
    ///
    /// If `packed` is not the [`packed_size`](crate::packed_size) of that shape in bytes, aligned
    /// to 16, the scales are not packed f32 that fit `granularity`, or the two are on different
    /// devices. Also for a shape, format or granularity that [`compress`](crate::compress) refuses.
    ///
    /// # Safety
    ///
    /// Whenever an op reads `packed`, it holds what this version of the library wrote there. The
    /// tensor cores' behaviour is undefined on other metadata.
    #[inline]
    pub unsafe fn from_parts(
        packed: impl Into<TensorRef<'a>>,
        shape: [usize; 2],
        format: Format,
        scales: impl Into<TensorRef<'a>>,
        granularity: Granularity,
    ) -> Result<Self> {
        const OP: &str = "SparseWeightRef::from_parts";
        let (packed, scales) = (packed.into(), scales.into());
        let description = Description {
            shape: Shape::new(OP, &shape)?,
            format,
            granularity,
            original: DType::F32,
        }
        .check(OP, "weight")?;
        check_packed(OP, &packed, shape)?;
        let expected = granularity.scales_shape(description.shape);
        ensure!(
            scales.dtype() == DType::F32 && scales.is_packed() && scales.len() == expected[0],
            OP => "a weight of {} scaled {granularity} needs packed f32 scales of {expected}, \
             but `scales` is {} of {} with a row stride of {}",
            description.shape,
            scales.shape(),
            scales.dtype(),
            scales.row_stride()
        );
        ensure!(
            packed.device() == scales.device(),
            OP => "both parts must be on one device, but `packed` is on {} and `scales` on {}",
            packed.device(),
            scales.device()
        );
        Ok(Self {
            packed,
            scales: scales.reshape(expected)?,
            description,
        })
    }

    /// The values and their metadata, as a vector of bytes.
    ///
    /// The layout is private to one version of the library. Store the
    /// [portable form](crate::to_portable) instead.
    #[inline]
    pub fn packed(&self) -> TensorRef<'a> {
        self.packed
    }

    /// The scales: N×1, or 1×1.
    #[inline]
    pub fn scales(&self) -> TensorRef<'a> {
        self.scales
    }

    /// Joins `codes` with a copy of the weight's scales.
    pub(crate) fn scale(&self, codes: Tensor) -> Result<ScaledTensor> {
        let scales = self.scales.to_device(self.device())?;
        ScaledTensor::from_parts(codes, scales, self.granularity(), self.description.original)
    }
}

/// Implements the getters that both kinds of weight share, and what the GEMM needs of them.
macro_rules! describe {
    ($($type:ty),+) => {$(
        impl $type {
            /// N×K: the shape of the matrix that was packed.
            #[inline]
            pub fn shape(&self) -> Shape {
                self.description.shape
            }

            /// The format of the codes.
            #[inline]
            pub fn format(&self) -> Format {
                self.description.format
            }

            /// Which codes share a scale: a row, or all.
            #[inline]
            pub fn granularity(&self) -> Granularity {
                self.description.granularity
            }

            /// The device that holds the weight.
            #[inline]
            pub fn device(&self) -> &Device {
                self.packed.device()
            }
        }

        // SAFETY: every constructor has checked the parts, or has its caller's promise.
        unsafe impl PackedWeight for $type {
            #[inline]
            fn parts(&self) -> WeightParts<'_> {
                let Description { shape, format, granularity, .. } = self.description;
                let (storage, scales) = (self.packed(), self.scales());
                WeightParts { storage, scales, shape, format, granularity }
            }

            fn decode(&self, row: usize, cols: Range<usize>, values: &mut [f32]) {
                let spans = spans(self.packed().host_slice(), self.shape()[1], row, cols.start);
                for (values, span) in values.chunks_exact_mut(SPAN_COLS).zip(spans) {
                    self.format().decode_slice(&span.to_dense(), values);
                }
            }
        }
    )+};
}

describe!(SparseWeight, SparseWeightRef<'_>);

impl<'a> From<&'a SparseWeight> for SparseWeightRef<'a> {
    #[inline]
    fn from(weight: &'a SparseWeight) -> Self {
        weight.view()
    }
}

impl<'a> From<&SparseWeightRef<'a>> for SparseWeightRef<'a> {
    #[inline]
    fn from(view: &SparseWeightRef<'a>) -> Self {
        *view
    }
}
