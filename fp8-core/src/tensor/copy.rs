//! Copies within a device, which are queued on a stream and keep every bit.

use std::collections::HashSet;
use std::ops::Range;
use std::ptr;

use fp8_sys as sys;

use super::Layout;
use crate::error::{ensure, error};
use crate::gpu::ffi;
use crate::launch::Launch;
use crate::placement::check_placement;
use crate::{DType, Device, Result, Shape, Stream, Tensor, TensorMut, TensorRef};

pub(crate) const COPY: &str = "copy";
pub(crate) const WRITE_ROWS: &str = "write_rows";

impl TensorRef<'_> {
    /// Copies the elements to `out`, at any strides, with no allocation or synchronization.
    ///
    /// # Errors
    ///
    /// If `out` has another dtype or shape, overlaps this tensor, or either is on another device.
    pub fn copy_into<'b>(&self, stream: &Stream, out: impl Into<TensorMut<'b>>) -> Result<()> {
        let out = out.into();
        self.check_copy(&out.view(), self.shape(), COPY)?;
        self.check_apart(COPY, stream, &out.view())?;

        let Some(launch) = Launch::on(stream) else {
            self.write_on_cpu(out, 0..self.rows());
            return Ok(());
        };
        let args = self.copy_args(launch, &out);
        // SAFETY: both matrices are whole views on this GPU, which `launch` keeps alive.
        unsafe { ffi!(fp8_copy(launch.context(), &args, launch.stream())) }
    }

    /// Copies row `i` to row `indices[i]` of `out`, with no allocation or synchronization.
    ///
    /// Leading axes flatten into rows, and a single row goes to every index. `indices` is packed
    /// i32, and is read on the device. One that is out of range, such as −1 for padding, is
    /// skipped. A row that is named twice receives a mix of the two. [`Tensor::write_rows`] refuses
    /// both.
    ///
    /// # Errors
    ///
    /// If `out` has another dtype or other columns, `indices` is not packed i32 with one for each
    /// row, or the arguments overlap or are on another device.
    pub fn write_rows_into<'b, 'c>(
        &self,
        stream: &Stream,
        indices: impl Into<TensorRef<'b>>,
        out: impl Into<TensorMut<'c>>,
    ) -> Result<()> {
        let (indices, out) = (indices.into(), out.into());
        self.check_write(&indices, &out.view())?;
        let inputs = [("source", Some(self)), ("indices", Some(&indices))];
        check_placement(WRITE_ROWS, stream, &inputs, &[("out", Some(&out.view()))])?;

        let Some(launch) = Launch::on(stream) else {
            let row_of = |&index| usize::try_from(index).unwrap_or(usize::MAX);
            self.write_on_cpu(out, indices.host_slice::<i32>().iter().map(row_of));
            return Ok(());
        };
        let args = sys::fp8_write_rows_args {
            struct_size: size_of::<sys::fp8_write_rows_args>(),
            in_: self.raw_bits(launch),
            out: out.view().raw_bits(launch),
            indices: launch.retained_ptr(&indices),
            index_count: indices.len() as i64,
        };
        // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive. The
        // kernel follows no index that is out of range.
        unsafe { ffi!(fp8_write_rows(launch.context(), &args, launch.stream())) }
    }

    /// Checks that `out` has this dtype and `shape`.
    pub(crate) fn check_copy(&self, out: &TensorRef, shape: Shape, op: &str) -> Result<()> {
        ensure!(
            (out.dtype(), out.shape()) == (self.dtype(), shape),
            op, "out" => "must be {shape} of {}, but it is {} of {}",
            self.dtype(),
            out.shape(),
            out.dtype()
        );
        Ok(())
    }

    pub(super) fn check_apart(&self, op: &str, stream: &Stream, out: &TensorRef) -> Result<()> {
        check_placement(op, stream, &[("source", Some(self))], &[("out", Some(out))])
    }

    pub(crate) fn check_write(&self, indices: &TensorRef, out: &TensorRef) -> Result<()> {
        ensure!(
            indices.dtype() == DType::I32 && indices.is_packed(),
            WRITE_ROWS, "indices" => "must be packed i32, but they are {} of {} with a row stride \
             of {}",
            indices.shape(),
            indices.dtype(),
            indices.row_stride()
        );
        ensure!(
            self.dtype() == out.dtype(),
            WRITE_ROWS, "source" => "must be {} like the rows that it replaces, but it is {}",
            out.dtype(),
            self.dtype()
        );
        ensure!(
            self.cols() == out.cols() && (self.rows() == indices.len() || self.rows() == 1),
            WRITE_ROWS, "source" => "must be {} or one such row, but it is {}",
            Shape::of([indices.len(), out.cols()]),
            self.shape()
        );
        Ok(())
    }

    /// Copies each row, or the only one, to the next of `targets` if `out` has such a row.
    fn write_on_cpu(&self, out: TensorMut, targets: impl Iterator<Item = usize>) {
        if out.is_empty() {
            return;
        }
        for (row, target) in targets.enumerate().filter(|&(_, to)| to < out.rows()) {
            let from = self
                .data
                .wrapping_add(row % self.rows() * self.layout.pitch());
            let to = out.0.data.wrapping_add(target * out.0.layout.pitch());
            // SAFETY: both rows are in bounds, on the host, of one size, and do not overlap.
            unsafe { ptr::copy_nonoverlapping(from, to, self.layout.row_bytes()) };
        }
    }

    pub(super) fn copy_args(&self, launch: Launch, out: &TensorMut) -> sys::fp8_copy_args {
        sys::fp8_copy_args {
            struct_size: size_of::<sys::fp8_copy_args>(),
            in_: self.raw_bits(launch),
            out: out.view().raw_bits(launch),
        }
    }

    /// The matrix in a dtype that the C API knows, which has no integers.
    fn raw_bits(&self, launch: Launch) -> sys::fp8_matrix {
        let matrix = launch.matrix(self);
        let (dtype, each) = match self.dtype() {
            DType::U8 => (sys::FP8_DTYPE_E4M3, 1),
            DType::U32 | DType::I32 => (sys::FP8_DTYPE_F32, 1),
            DType::U64 | DType::I64 => (sys::FP8_DTYPE_F32, 2),
            _ => return matrix,
        };
        sys::fp8_matrix {
            cols: matrix.cols * each,
            stride: matrix.stride * each,
            dtype,
            ..matrix
        }
    }

    /// Copies a range of one axis to `out`, from `start` on. The two agree in every other axis.
    pub(crate) fn copy_range(
        &self,
        stream: &Stream,
        (axis, range): (usize, Range<usize>),
        (out, start): (&mut Tensor, usize),
    ) -> Result<()> {
        // An empty tensor's other axes may be too long to list their matrices.
        if self.is_empty() {
            return Ok(());
        }
        let targets = out.view().matrices(axis, start..start + range.len())?;
        let mut pairs = self.matrices(axis, range)?.into_iter().zip(targets);
        pairs.try_for_each(|(from, to)| from.copy_into(stream, TensorMut(to)))
    }

    /// The fewest matrices that make up a range of one axis.
    fn matrices(self, axis: usize, range: Range<usize>) -> Result<Vec<Self>> {
        let shape = self.shape();
        assert!(range.end <= shape[axis]);
        if axis == shape.len() - 1 {
            return Ok(vec![self.slice_cols(range)?]);
        }
        let outer: usize = shape[..axis].iter().product();
        let inner: usize = shape[axis + 1..shape.len() - 1].iter().product();
        let (period, rows) = (shape[axis] * inner, range.start * inner..range.end * inner);
        if outer <= rows.len() {
            let run = |index| self.slice_rows(index * period..)?.slice_rows(rows.clone());
            return (0..outer).map(run).collect();
        }
        let (shape, stride) = (Shape::of([outer, self.cols()]), period * self.row_stride());
        let strided = |row| {
            Ok(Self {
                layout: Layout::strided(COPY, self.dtype(), shape, stride)?,
                ..self.slice_rows(row..)?
            })
        };
        rows.map(strided).collect()
    }
}

impl Tensor {
    /// Copies row `i` of `source` to row `indices[i]`, on the default stream.
    ///
    /// ```
    /// use fp8_core::{DType, Device, Tensor};
    ///
    /// let mut table = Tensor::zeros(&Device::cpu(), DType::F32, [3, 2])?;
    /// let row = Tensor::from_slice(&Device::cpu(), &[1.0f32, 2.0], [2])?;
    /// table.write_rows(&[2, 0], &row)?;
    /// assert_eq!(table.to_vec::<f32>()?, [1.0, 2.0, 0.0, 0.0, 1.0, 2.0]);
    /// # Ok::<(), fp8_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`TensorRef::write_rows_into`], if an index is out of range or is repeated, and
    /// during a capture.
    pub fn write_rows<'a>(
        &mut self,
        indices: &[usize],
        source: impl Into<TensorRef<'a>>,
    ) -> Result<()> {
        let indices = upload_indices(self.device(), indices, self.rows())?;
        let stream = self.device().default_stream();
        source.into().write_rows_into(&stream, &indices, self)
    }
}

/// Checks that the indices are distinct and under `rows`, and copies them to the device.
pub(crate) fn upload_indices(device: &Device, indices: &[usize], rows: usize) -> Result<Tensor> {
    let mut seen = HashSet::new();
    let narrow = |(position, &index): (usize, &usize)| {
        ensure!(
            index < rows,
            WRITE_ROWS => "`indices[{position}]` must be under the {rows} rows, but it is {index}"
        );
        ensure!(
            seen.insert(index),
            WRITE_ROWS => "a row must be named once, but `indices[{position}]` repeats {index}"
        );
        i32::try_from(index).map_err(|_| {
            error!(
                Unsupported,
                WRITE_ROWS => "`indices[{position}]` must fit in an i32, but it is {index}"
            )
        })
    };
    let narrowed: Vec<i32> = (indices.iter().enumerate().map(narrow)).collect::<Result<_>>()?;
    Tensor::upload(WRITE_ROWS, device, &narrowed, DType::I32, &[indices.len()])
}
