//! Copies, indexed writes and transposes, under which every code keeps its scale.

use crate::error::{ensure, error};
use crate::placement::check_placement;
use crate::tensor::{COPY, TRANSPOSE, WRITE_ROWS, upload_indices};
use crate::{
    Granularity, Result, ScaledTensor, ScaledTensorMut, ScaledTensorRef, Stream, TensorRef,
};

impl ScaledTensorRef<'_> {
    /// Copies the values to `out`, which has their shape, format and granularity.
    ///
    /// Scales per tensor or along the first axis may also cover rows outside `out`, so they are not
    /// written, and must be equal already. To compare them synchronizes. All others are copied.
    ///
    /// The copy to a plain tensor is `dequantize_into`. There is none from a plain tensor:
    ///
    /// ```compile_fail,E0277
    /// # use fp8_core::*;
    /// fn copy(stream: &Stream, plain: TensorRef, out: &mut ScaledTensor) -> Result<()> {
    ///     plain.copy_into(stream, out)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If `out` differs in any of that, overlaps this tensor, or either is on another device, and
    /// if scales must be compared during a capture.
    pub fn copy_into<'b>(
        &self,
        stream: &Stream,
        out: impl Into<ScaledTensorMut<'b>>,
    ) -> Result<()> {
        let out = out.into();
        self.check_granularity(COPY, &out.view(), self.granularity())?;
        (self.codes).check_copy(&out.codes.view(), self.shape(), COPY)?;
        let writes_scales = self.check_scales_of(COPY, stream, None, &out.view())?;
        self.codes.copy_into(stream, out.codes)?;
        if writes_scales {
            self.scales.copy_into(stream, out.scales)?;
        }
        Ok(())
    }

    /// Copies row `i` to row `indices[i]` of `out`, as [`TensorRef::write_rows_into`] does.
    ///
    /// Scales per row or per 1×128 block move with their rows, with no synchronization. Scales per
    /// tensor, or for each column of a matrix, must be equal already, and to compare them
    /// synchronizes. Where they are known to be, write the [`codes`](Self::codes) alone.
    ///
    /// Scaled and plain tensors do not mix:
    ///
    /// ```compile_fail,E0277
    /// # use fp8_core::*;
    /// fn write(plain: &Tensor, cache: &mut ScaledTensor) -> Result<()> {
    ///     cache.write_rows(&[0], plain)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`TensorRef::write_rows_into`], if the formats, granularities or shared scales
    /// differ, the granularity is another, or scales must be compared during a capture.
    pub fn write_rows_into<'b, 'c>(
        &self,
        stream: &Stream,
        indices: impl Into<TensorRef<'b>>,
        out: impl Into<ScaledTensorMut<'c>>,
    ) -> Result<()> {
        let (indices, out) = (indices.into(), out.into());
        self.check_granularity(WRITE_ROWS, &out.view(), self.granularity())?;
        self.codes.check_write(&indices, &out.codes.view())?;
        for tensor in [self, &out.view()] {
            let (granularity, shape) = (tensor.granularity(), tensor.shape());
            if tensor.rows_per_scale(WRITE_ROWS)? > Some(1) {
                return Err(error!(
                    Unsupported,
                    WRITE_ROWS => "a row must have its own scales or share them with all, but \
                     {shape} is scaled {granularity}"
                ));
            }
        }
        let writes_scales =
            self.check_scales_of(WRITE_ROWS, stream, Some(&indices), &out.view())?;
        self.codes.write_rows_into(stream, indices, out.codes)?;
        if writes_scales {
            self.scales.write_rows_into(stream, indices, out.scales)?;
        }
        Ok(())
    }

    /// A new matrix whose rows are the columns of this one. The scaled axis moves with the data:
    /// rows swap with the first axis, and 1×128 blocks with 128×1.
    ///
    /// ```
    /// use fp8_core::{DType, Device, Format, Granularity, ScaledTensor};
    ///
    /// let (cpu, by_column) = (Device::cpu(), Granularity::FirstAxis);
    /// let weight = ScaledTensor::zeros(&cpu, Format::E4M3, [64, 48], by_column, DType::BF16)?;
    /// let operand = weight.transpose()?;
    /// assert_eq!(operand.shape(), [48, 64]);
    /// assert_eq!(operand.granularity(), Granularity::PerRow);
    /// # Ok::<(), fp8_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If this is not a matrix, or the result cannot be allocated.
    pub fn transpose(&self) -> Result<ScaledTensor> {
        let (codes, scales) = (self.codes.transpose()?, self.scales.transpose()?);
        let granularity = self.granularity().transposed();
        ScaledTensor::from_parts(codes, scales, granularity, self.original_dtype())
    }

    /// [`transpose`](Self::transpose) with no allocation or synchronization. It writes every scale.
    ///
    /// # Errors
    ///
    /// If this is not a matrix, `out` has not the shape, format and granularity of its transpose,
    /// or the two overlap or are on another device.
    pub fn transpose_into<'b>(
        &self,
        stream: &Stream,
        out: impl Into<ScaledTensorMut<'b>>,
    ) -> Result<()> {
        let (out, shape) = (out.into(), self.codes.transposed_shape()?);
        self.check_granularity(TRANSPOSE, &out.view(), self.granularity().transposed())?;
        self.codes.check_copy(&out.codes.view(), shape, TRANSPOSE)?;
        self.check_placement(TRANSPOSE, stream, None, &out.view(), true)?;
        self.codes.transpose_into(stream, out.codes)?;
        self.scales.transpose_into(stream, out.scales)
    }

    fn check_granularity(
        &self,
        op: &str,
        out: &ScaledTensorRef,
        needed: Granularity,
    ) -> Result<()> {
        ensure!(
            out.granularity() == needed,
            op, "out" => "must be scaled {needed}, as `source` is scaled {}, but it is scaled {}",
            self.granularity(),
            out.granularity()
        );
        Ok(())
    }

    /// The last checks before a write to `out`. Returns whether its scales are written too.
    fn check_scales_of(
        &self,
        op: &str,
        stream: &Stream,
        indices: Option<&TensorRef>,
        out: &ScaledTensorRef,
    ) -> Result<bool> {
        let [rows_in_a_block, _] = self.granularity().block_extent();
        let writes_scales = rows_in_a_block.is_some();
        self.check_placement(op, stream, indices, out, writes_scales)?;
        if !writes_scales {
            check_equal_scales(op, stream, ("source", &self.scales), ("out", &out.scales))?;
        }
        Ok(writes_scales)
    }

    fn check_placement(
        &self,
        op: &str,
        stream: &Stream,
        indices: Option<&TensorRef>,
        out: &ScaledTensorRef,
        writes_scales: bool,
    ) -> Result<()> {
        let inputs = [
            ("source", Some(&self.codes)),
            ("source.scales", Some(&self.scales)),
            ("indices", indices),
        ];
        let outputs = [
            ("out", Some(&out.codes)),
            ("out.scales", writes_scales.then_some(&out.scales)),
        ];
        check_placement(op, stream, &inputs, &outputs)
    }
}

impl ScaledTensor {
    /// Copies row `i` of `source` to row `indices[i]`, on the default stream.
    ///
    /// # Errors
    ///
    /// As for [`ScaledTensorRef::write_rows_into`], if an index is out of range or is repeated, and
    /// during a capture.
    pub fn write_rows<'a>(
        &mut self,
        indices: &[usize],
        source: impl Into<ScaledTensorRef<'a>>,
    ) -> Result<()> {
        let indices = upload_indices(self.device(), indices, self.codes.rows())?;
        let stream = self.device().default_stream();
        source.into().write_rows_into(&stream, &indices, self)
    }

    /// A new matrix whose rows are the columns of this one.
    ///
    /// # Errors
    ///
    /// As for [`ScaledTensorRef::transpose`].
    pub fn transpose(&self) -> Result<Self> {
        self.view().transpose()
    }
}

/// Compares the scales of two named tensors, bit for bit. Unless they are the same memory, it
/// synchronizes.
pub(super) fn check_equal_scales(
    op: &str,
    stream: &Stream,
    (name, scales): (&str, &TensorRef),
    (other_name, other): (&str, &TensorRef),
) -> Result<()> {
    if scales.as_ptr() == other.as_ptr() {
        return Ok(());
    }
    if !stream.may_synchronize()? {
        return Err(error!(
            Unsupported,
            op => "to compare the scales of `{name}` and `{other_name}` synchronizes, which is not \
             allowed during capture; if they are equal, move the codes alone"
        ));
    }
    stream.synchronize()?;
    let pairs = scales
        .to_vec::<f32>()?
        .into_iter()
        .zip(other.to_vec::<f32>()?);
    for (index, (scale, other)) in pairs.enumerate() {
        ensure!(
            scale.to_bits() == other.to_bits(),
            op => "`{name}` and `{other_name}` must have equal scales, but scale {index} is \
             {scale:?} in one and {other:?} in the other; quantize both with one scale"
        );
    }
    Ok(())
}
