//! Splitting and concatenating along any axis.

use std::ops::Range;

use super::copy::check_equal_scales;
use crate::error::{ensure, error};
use crate::placement::check_placement;
use crate::tensor::new_output;
use crate::{DType, Granularity, Result, ScaledTensor, ScaledTensorRef, Shape, Stream};

impl ScaledTensorRef<'_> {
    /// Copies consecutive ranges of `axis`, of the given `sizes`, to new tensors.
    ///
    /// Each part has the scales of its values. To borrow rows instead, use
    /// [`slice_rows`](Self::slice_rows).
    ///
    /// ```
    /// use fp8_core::{DType, Device, Format, Granularity, ScaledTensor};
    ///
    /// let (cpu, per_row) = (Device::cpu(), Granularity::PerRow);
    /// let qkv = ScaledTensor::zeros(&cpu, Format::E4M3, [96, 64], per_row, DType::BF16)?;
    /// let parts = qkv.split(0, &[64, 16, 16])?;
    /// assert_eq!(parts[1].scales().shape(), [16, 1]);
    /// assert_eq!(ScaledTensor::concat(&parts, 0)?.shape(), [96, 64]);
    /// # Ok::<(), fp8_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is no such axis, `sizes` do not add up to it, a cut falls inside a block
    /// of 128, or the parts cannot be allocated.
    pub fn split(&self, axis: usize, sizes: &[usize]) -> Result<Vec<ScaledTensor>> {
        let cuts = Cuts::new("split", self.granularity(), self.shape(), axis)?;
        let stream = self.device().default_stream();
        let part_of = |range: Range<usize>| {
            let mut part = cuts.allocate(self, range.len())?;
            cuts.copy(&stream, (self, range), (&mut part, 0))?;
            Ok(part)
        };
        cuts.ranges(sizes)?.into_iter().map(part_of).collect()
    }
}

impl ScaledTensor {
    /// Copies consecutive ranges of `axis` to new tensors.
    ///
    /// # Errors
    ///
    /// As for [`ScaledTensorRef::split`].
    pub fn split(&self, axis: usize, sizes: &[usize]) -> Result<Vec<Self>> {
        self.view().split(axis, sizes)
    }

    /// Joins `parts` along `axis`, in a new tensor. It undoes [`split`](Self::split).
    ///
    /// Scales that span the axis, such as those per tensor, must be equal in every part. To compare
    /// them synchronizes.
    ///
    /// # Errors
    ///
    /// If there are no parts, they differ in device, format, granularity, original dtype, another
    /// axis or such scales, a joint falls inside a block of 128, or the result cannot be
    /// allocated.
    pub fn concat<'a>(
        parts: impl IntoIterator<Item = impl Into<ScaledTensorRef<'a>>>,
        axis: usize,
    ) -> Result<Self> {
        const OP: &str = "concat";
        let parts: Vec<ScaledTensorRef> = parts.into_iter().map(Into::into).collect();
        let first = (parts.first())
            .ok_or_else(|| error!(InvalidArgument, OP, "parts" => "must not be empty"))?;
        let mut cuts = Cuts::new(OP, first.granularity(), first.shape(), axis)?;
        let stream = first.device().default_stream();
        for (index, part) in parts.iter().enumerate().skip(1) {
            cuts.check_joinable(&stream, first, (index, part))?;
        }
        let sizes = Vec::from_iter(parts.iter().map(|part| part.shape()[axis]));
        let total = total_of(&sizes);
        cuts.shape = cuts.shape.with_axis(axis, total);

        let mut whole = cuts.allocate(first, total)?;
        for (part, range) in parts.iter().zip(cuts.ranges(&sizes)?) {
            cuts.copy(&stream, (part, 0..range.len()), (&mut whole, range.start))?;
        }
        Ok(whole)
    }
}

fn total_of(sizes: &[usize]) -> usize {
    sizes.iter().copied().fold(0, usize::saturating_add)
}

/// How one axis of a whole tensor divides, and its scales with it.
struct Cuts {
    op: &'static str,
    granularity: Granularity,
    shape: Shape,
    axis: usize,
    /// `None` if each scale spans the axis, so that every part has them all.
    scales: Option<ScaleAxis>,
}

/// The axis of the scales that follows one of the codes.
#[derive(Clone, Copy)]
struct ScaleAxis {
    axis: usize,
    /// The rows or columns in one step along the codes' axis, and in one along this one.
    step: usize,
    block: usize,
}

impl Cuts {
    fn new(op: &'static str, granularity: Granularity, shape: Shape, axis: usize) -> Result<Self> {
        ensure!(
            axis < shape.len(),
            op, "axis" => "must be under {} for {shape}, but it is {axis}",
            shape.len()
        );
        let last = shape.len() - 1;
        let along = |axis, step, block| ScaleAxis { axis, step, block };
        let scales = match granularity.block_extent() {
            _ if granularity == Granularity::FirstAxis => (axis > 0).then(|| along(axis, 1, 1)),
            [_, cols] if axis == last => {
                let last = granularity.scales_shape(shape).len() - 1;
                cols.map(|block| along(last, 1, block))
            }
            [None, _] => None,
            [Some(1), _] => Some(along(axis, 1, 1)),
            [Some(rows), _] if axis == 0 => Some(along(0, shape[1..last].iter().product(), rows)),
            _ => {
                return Err(error!(
                    Unsupported,
                    op => "scales {granularity} cover flattened rows, so `axis` must be the first \
                     or the last of {shape}, but it is {axis}"
                ));
            }
        };
        Ok(Self {
            op,
            granularity,
            shape,
            axis,
            scales,
        })
    }

    /// Where the parts of these sizes lie.
    fn ranges(&self, sizes: &[usize]) -> Result<Vec<Range<usize>>> {
        let Self {
            op,
            granularity,
            shape,
            axis,
            ..
        } = *self;
        ensure!(
            total_of(sizes) == shape[axis],
            op, "sizes" => "must add up to axis {axis} of {shape}, but they are {sizes:?}"
        );
        let mut end = 0;
        let next = |&size| {
            let start = end;
            end += size;
            ensure!(
                end == shape[axis]
                    || (self.scales).is_none_or(|it| (end * it.step).is_multiple_of(it.block)),
                op => "parts must meet between scales, but {shape} is scaled {granularity}, and a \
                 part ends at {end} on axis {axis}"
            );
            Ok(start..end)
        };
        sizes.iter().map(next).collect()
    }

    fn check_joinable(
        &self,
        stream: &Stream,
        first: &ScaledTensorRef,
        (index, part): (usize, &ScaledTensorRef),
    ) -> Result<()> {
        let (op, axis, name) = (self.op, self.axis, format!("parts[{index}]"));
        let (shape, expected) = (part.shape(), first.shape());
        ensure!(
            shape.len() == expected.len() && shape.with_axis(axis, expected[axis]) == expected,
            op => "parts may differ only on axis {axis}, but the first is {expected} and `{name}` \
             is {shape}"
        );
        ensure!(
            part.scaling == first.scaling,
            op => "parts must be quantized alike, but the first is {} and `{name}` is {}",
            first.scaling,
            part.scaling
        );
        check_placement(op, stream, &[("parts", Some(&part.codes))], &[])?;
        if self.scales.is_some() {
            return Ok(());
        }
        let (first, part) = (("parts[0]", &first.scales), (&*name, &part.scales));
        check_equal_scales(op, stream, first, part)
    }

    /// A tensor like `model`, with `size` on the axis.
    fn allocate(&self, model: &ScaledTensorRef, size: usize) -> Result<ScaledTensor> {
        let (device, shape) = (model.device(), self.shape.with_axis(self.axis, size));
        let codes = new_output(self.op, device, model.codes.dtype(), shape)?;
        let scales_shape = self.granularity.scales_shape(shape);
        let scales = new_output(self.op, device, DType::F32, scales_shape)?;
        ScaledTensor::from_parts(codes, scales, self.granularity, model.original_dtype())
    }

    /// Copies a range of the axis, with its scales, to `out` from `start` on.
    fn copy(
        &self,
        stream: &Stream,
        (source, range): (&ScaledTensorRef, Range<usize>),
        (out, start): (&mut ScaledTensor, usize),
    ) -> Result<()> {
        (source.codes).copy_range(stream, (self.axis, range.clone()), (&mut out.codes, start))?;
        let Some(ScaleAxis { axis, step, block }) = self.scales else {
            return source.scales.copy_into(stream, &mut out.scales);
        };
        let [first, end, start] =
            [range.start, range.end, start].map(|at| (at * step).div_ceil(block));
        (source.scales).copy_range(stream, (axis, first..end), (&mut out.scales, start))
    }
}
