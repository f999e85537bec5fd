//! To and from the form that is fit to store: the kept values, and a bitmask.

use fp8_ops::plumbing::{Launch, check_placement, ensure, error, ffi, new_output, sys};
use fp8_ops::{DType, Result, ScaledTensor, ScaledTensorRef, Stream, Tensor, TensorMut, TensorRef};
use rayon::prelude::*;

use crate::checks::report_buffer;
use crate::group::{GROUP_COLS, GroupAt, Pair};
use crate::layout::{self, SPAN_COLS, Span};
use crate::weight::Description;
use crate::{SparseWeight, SparseWeightRef};

/// The values and the bitmask of an N×K weight, which mean the same in every version.
///
/// The values are N×K/2: the two kept codes of each group, in order, with the weight's scales. The
/// bitmask is N×K/8 bytes, with a bit for each column, the lowest first. Each group has two bits
/// set, even if a kept value is zero. This is the `sparse-24-bitmask` form of compressed-tensors.
///
/// ```
/// use fp8_ops::{Device, Format, Tensor};
///
/// let w = Tensor::from_slice(&Device::cpu(), &[0.0f32, 448.0, 0.0, 1.0].repeat(8), [1, 32])?;
/// let (values, bitmask) = fp8_sparse::to_portable(&fp8_sparse::sparsify(&w, Format::E4M3)?)?;
/// assert_eq!(values.codes().to_vec::<u8>()?, [0x7E, 0x38].repeat(8));
/// assert_eq!(bitmask.to_vec::<u8>()?, [0b1010_1010; 4]);
///
/// assert_eq!(fp8_sparse::from_portable(&values, &bitmask)?.shape(), [1, 32]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// If the device is out of memory, or during a capture.
pub fn to_portable<'a>(weight: impl Into<SparseWeightRef<'a>>) -> Result<(ScaledTensor, Tensor)> {
    const OP: &str = "to_portable";
    let weight = weight.into();
    let (device, shape, packed) = (weight.device(), weight.shape(), weight.packed());
    let k = shape[1];
    let mut values = new_output(OP, device, weight.format().into(), shape.with_cols(k / 2))?;
    let mut bitmask = new_output(OP, device, DType::U8, shape.with_cols(k / 8))?;

    let stream = device.default_stream();
    if let Some(gpu) = Launch::on(&stream) {
        let args = raw_args(gpu, &values.view(), &bitmask.view(), &packed);
        // SAFETY: all three are whole views on this GPU, which `gpu` keeps alive.
        unsafe { ffi!(fp8_sparse_to_portable(gpu.context(), &args, gpu.stream())) }?;
    } else if !values.is_empty() {
        export_on_cpu(packed.host_slice(), values.view_mut(), bitmask.view_mut());
    }
    Ok((weight.scale(values)?, bitmask))
}

const FROM: &str = "from_portable";

/// Packs the form that [`to_portable`] describes. It waits for the device's default stream.
///
/// # Errors
///
/// - `bitmask` is not N×K/8 bytes on the device of `values`. The error names both shapes.
/// - A group does not have exactly two bits set. The error names the row and columns of the first.
/// - The weight's shape, format or granularity is one that [`compress`](crate::compress) refuses.
/// - The device is out of memory, or is being captured.
pub fn from_portable<'a>(
    values: impl Into<ScaledTensorRef<'a>>,
    bitmask: impl Into<TensorRef<'a>>,
) -> Result<SparseWeight> {
    let (values, bitmask) = (values.into(), bitmask.into());
    let (codes, shape) = (values.codes(), values.shape());
    ensure!(
        shape.len() == 2 && codes.cols().is_multiple_of(SPAN_COLS / 2),
        FROM, "values" => "must be N×K/2, with K a multiple of {SPAN_COLS}, but it is {shape}"
    );
    let description = Description {
        shape: shape.with_cols(codes.cols().saturating_mul(2)),
        format: values.format(),
        granularity: values.granularity(),
        original: values.original_dtype(),
    }
    .check(FROM, "values")?;
    let expected = shape.with_cols(codes.cols() / 4);
    ensure!(
        (bitmask.shape(), bitmask.dtype()) == (expected, DType::U8),
        FROM, "bitmask" => "must be {expected} of u8, as `values` is {shape}, but it is {} of {}",
        bitmask.shape(),
        bitmask.dtype()
    );
    let stream = values.device().default_stream();
    check_placement(FROM, &stream, &[("bitmask", Some(&bitmask))], &[])?;
    let scales = values.scales().to_device(values.device())?;
    SparseWeight::new(FROM, description, scales, |packed| {
        import(&stream, codes, bitmask, packed)
    })
}

fn import(
    stream: &Stream,
    values: TensorRef,
    bitmask: TensorRef,
    mut packed: TensorMut,
) -> Result<()> {
    if let Some(gpu) = Launch::on(stream) {
        let report = report_buffer(FROM, stream)?;
        let args = sys::fp8_sparse_portable_args {
            workspace: gpu.retained_ptr(&report.view()),
            workspace_bytes: report.len(),
            ..raw_args(gpu, &values, &bitmask, &packed.view())
        };
        // SAFETY: all four are checked views on this GPU, which `gpu` keeps alive.
        return unsafe {
            ffi!(fp8_sparse_from_portable(gpu.context(), &args, gpu.stream()) as FROM)
        };
    }
    if let Some(position) = find_uneven_bits(bitmask) {
        return Err(error!(
            InvalidArgument,
            FROM, "bitmask" => "must have two bits set in each group of four, but it does not \
             for {}",
            GroupAt(position)
        ));
    }
    let sizes = [values.rows(), values.cols() * 2];
    layout::pack(packed.host_row_mut(0), sizes, |row, col| {
        let masks = &bitmask.host_row(row)[col / 8..];
        Span::from_nibbles(&values.host_row(row)[col / 2..], masks, Pair::from_mask)
    });
    Ok(())
}

fn find_uneven_bits(bitmask: TensorRef) -> Option<[usize; 2]> {
    (0..bitmask.rows()).into_par_iter().find_map_first(|row| {
        let bytes = bitmask.host_row::<u8>(row).iter();
        let mut masks = bytes.flat_map(|byte| [byte & 0xF, byte >> 4]);
        Some([
            row,
            masks.position(|mask| mask.count_ones() != 2)? * GROUP_COLS,
        ])
    })
}

fn export_on_cpu(packed: &[u8], mut values: TensorMut, mut bitmask: TensorMut) {
    let k = values.cols() * 2;
    let rows: Vec<(&mut [u8], &mut [u8])> = values
        .host_rows_mut()
        .zip(bitmask.host_rows_mut())
        .collect();
    (rows.into_par_iter().enumerate()).for_each(|(row, (values, masks))| {
        let outputs = values
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(masks.as_chunks_mut().0);
        for ((values, masks), span) in outputs.zip(layout::spans(packed, k, row, 0)) {
            (*values, *masks) = (span.values, span.nibbles(Pair::mask));
        }
    });
}

fn raw_args(
    gpu: Launch,
    values: &TensorRef,
    bitmask: &TensorRef,
    packed: &TensorRef,
) -> sys::fp8_sparse_portable_args {
    let bitmask = gpu.matrix(bitmask);
    sys::fp8_sparse_portable_args {
        struct_size: size_of::<sys::fp8_sparse_portable_args>(),
        values: gpu.matrix(values),
        bitmask: bitmask.data.cast(),
        bitmask_rows: bitmask.rows,
        bitmask_cols: bitmask.cols,
        bitmask_stride: bitmask.stride,
        packed: gpu.retained_ptr(packed),
        packed_bytes: packed.len(),
        ..Default::default()
    }
}
