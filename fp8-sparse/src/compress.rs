//! To and from the packed layout.

use fp8_ops::plumbing::{Launch, check_placement, ensure, error, ffi, new_output, sys};
use fp8_ops::{
    Format, Granularity, Result, ScaledTensor, ScaledTensorRef, Shape, Stream, TensorMut,
    TensorRef, quantize,
};
use rayon::prelude::*;

use crate::checks::{check_format, check_packable, check_packed};
use crate::group::GroupAt;
use crate::layout::{self, SPAN_COLS, Span};
use crate::pattern::first_violation;
use crate::weight::Description;
use crate::{SparseWeight, SparseWeightRef, prune};

const COMPRESS: &str = "compress";
const DECOMPRESS: &str = "decompress";

/// Takes an N×K weight of f32, f16 or bf16 to one that is ready to run.
///
/// It [prunes](prune) by magnitude, which leaves a weight that is already 2:4 sparse as it is,
/// quantizes with a scale for each row, and compresses. The work goes on the default stream.
///
/// # Errors
///
/// If `weight` is not such a matrix, K is no multiple of 32, `format` is neither E4M3 nor E5M2,
/// the device is out of memory, or during a capture.
pub fn sparsify<'a>(weight: impl Into<TensorRef<'a>>, format: Format) -> Result<SparseWeight> {
    const OP: &str = "sparsify";
    let weight = weight.into();
    let (granularity, original) = (Granularity::PerRow, weight.dtype());
    ensure!(
        original.is_high_precision(),
        OP, "weight" => "must be f32, f16 or bf16, but it is {original}"
    );
    check_format(OP, "format", format.into())?;
    let description = Description {
        shape: weight.shape(),
        format,
        granularity,
        original,
    }
    .check(OP, "weight")?;
    let (codes, scales) = quantize(&prune(weight)?, format, granularity)?.into_parts();
    SparseWeight::new(OP, description, scales, |packed| {
        prune_and_compress_into(&weight.device().default_stream(), &codes, packed)
    })
}

/// Packs a quantized N×K weight that is already 2:4 sparse, and copies its scales.
///
/// It never drops a value. To be sure of that, it waits for the device's default stream.
///
/// ```
/// use fp8_ops::{Device, Format, Granularity, Tensor, quantize};
///
/// let dense = Tensor::from_slice(&Device::cpu(), &[1.0f32; 64], [2, 32])?;
/// let quantized = |w| quantize(w, Format::E4M3, Granularity::PerRow);
///
/// let refused = fp8_sparse::compress(&quantized(&dense)?).unwrap_err();
/// assert!(refused.to_string().contains("row 0, columns 0 to 3"));
///
/// let pruned = fp8_sparse::prune(&dense)?;
/// assert_eq!(fp8_sparse::compress(&quantized(&pruned)?)?.shape(), [2, 32]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// - A group has more than two non-zeros. The error names the row and columns of the first.
/// - `weight` is not a matrix of E4M3 or E5M2, scaled per tensor or per row.
/// - K is not a multiple of 32.
/// - The device is out of memory, or is being captured.
pub fn compress<'a>(weight: impl Into<ScaledTensorRef<'a>>) -> Result<SparseWeight> {
    let weight = weight.into();
    let description = Description {
        shape: weight.shape(),
        format: weight.format(),
        granularity: weight.granularity(),
        original: weight.original_dtype(),
    }
    .check(COMPRESS, "weight")?;
    let stream = weight.device().default_stream();
    let scales = weight.scales().to_device(weight.device())?;
    SparseWeight::new(COMPRESS, description, scales, |packed| {
        compress_into(&stream, weight.codes(), packed)
    })
}

/// The bytes that a matrix of `[N, K]` takes when it is packed.
///
/// That is 5/8 of N×K, once N is padded to a multiple of 64 and K to one of 128.
///
/// # Errors
///
/// Unless `shape` is a matrix whose K is a multiple of 32, with N and K below 2³¹.
pub fn packed_size(shape: impl AsRef<[usize]>) -> Result<usize> {
    const OP: &str = "packed_size";
    check_packable(OP, "shape", Shape::new(OP, shape.as_ref())?).map(layout::packed_bytes)
}

/// [`compress`] for codes alone, into the caller's vector of [`packed_size`] bytes.
///
/// It waits for `stream` to check the pattern, and then queues the packing.
///
/// # Errors
///
/// As for [`compress`], and if `packed` has another size, is not aligned to 16 bytes, or overlaps
/// `codes`, or either is not on the stream's device. Nothing is written then.
pub fn compress_into<'a>(
    stream: &Stream,
    codes: impl Into<TensorRef<'a>>,
    packed: impl Into<TensorMut<'a>>,
) -> Result<()> {
    let (codes, packed) = (codes.into(), packed.into());
    check_packing(COMPRESS, stream, &codes, &packed.view())?;
    match first_violation(COMPRESS, stream, codes)? {
        None => pack(stream, codes, packed),
        Some(position) => Err(error!(
            InvalidArgument,
            COMPRESS => "the codes must have at most two non-zeros in each group of four, \
             but they have more in {}; prune them first",
            GroupAt(position)
        )),
    }
}

/// [`prune`] by magnitude, then [`compress_into`], in one pass.
///
/// On a GPU it neither allocates nor synchronizes, so it can be captured in a graph. Codes that
/// are already 2:4 sparse give the same bytes as from [`compress_into`].
///
/// # Errors
///
/// As for [`compress_into`], except that any pattern is accepted, and so is a capture.
pub fn prune_and_compress_into<'a>(
    stream: &Stream,
    codes: impl Into<TensorRef<'a>>,
    packed: impl Into<TensorMut<'a>>,
) -> Result<()> {
    let (codes, packed) = (codes.into(), packed.into());
    check_packing("prune_and_compress", stream, &codes, &packed.view())?;
    pack(stream, codes, packed)
}

/// The weight as a dense matrix, with a copy of its scales. A −0 may come back as 0.
///
/// # Errors
///
/// If the device is out of memory, or during a capture.
pub fn decompress<'a>(weight: impl Into<SparseWeightRef<'a>>) -> Result<ScaledTensor> {
    let weight = weight.into();
    let device = weight.device();
    let mut codes = new_output(DECOMPRESS, device, weight.format().into(), weight.shape())?;
    decompress_into(&device.default_stream(), weight, &mut codes)?;
    weight.scale(codes)
}

/// [`decompress`] for the codes alone. On a GPU it neither allocates nor synchronizes.
///
/// # Errors
///
/// If `codes` differs from the weight in shape or format, or overlaps it, or either is not on the
/// stream's device.
pub fn decompress_into<'a>(
    stream: &Stream,
    weight: impl Into<SparseWeightRef<'a>>,
    codes: impl Into<TensorMut<'a>>,
) -> Result<()> {
    let (weight, mut codes) = (weight.into(), codes.into());
    let (shape, format, packed) = (weight.shape(), weight.format(), weight.packed());
    ensure!(
        (codes.shape(), codes.dtype()) == (shape, format.into()),
        DECOMPRESS, "codes" => "must be {shape} of {format}, as `weight` is, but it is {} of {}",
        codes.shape(),
        codes.dtype()
    );
    let inputs = [("weight", Some(&packed))];
    check_placement(
        DECOMPRESS,
        stream,
        &inputs,
        &[("codes", Some(&codes.view()))],
    )?;
    if codes.is_empty() {
        return Ok(());
    }

    if let Some(gpu) = Launch::on(stream) {
        let args = raw_args(gpu, &codes.view(), &packed);
        // SAFETY: both are checked views on this GPU, which `gpu` keeps alive.
        return unsafe { ffi!(fp8_sparse_decompress(gpu.context(), &args, gpu.stream())) };
    }
    let rows: Vec<&mut [u8]> = codes.host_rows_mut().collect();
    rows.into_par_iter().enumerate().for_each(|(row, codes)| {
        let spans = layout::spans(packed.host_slice(), shape[1], row, 0);
        for (codes, span) in codes.chunks_exact_mut(SPAN_COLS).zip(spans) {
            codes.copy_from_slice(&span.to_dense());
        }
    });
    Ok(())
}

fn check_packing(op: &str, stream: &Stream, codes: &TensorRef, packed: &TensorRef) -> Result<()> {
    check_format(op, "codes", codes.dtype())?;
    check_packed(op, packed, check_packable(op, "codes", codes.shape())?)?;
    let inputs = [("codes", Some(codes))];
    check_placement(op, stream, &inputs, &[("packed", Some(packed))])
}

/// Keeps the two largest of each group. The arguments have passed [`check_packing`].
fn pack(stream: &Stream, codes: TensorRef, mut packed: TensorMut) -> Result<()> {
    let Some(gpu) = Launch::on(stream) else {
        let sizes = [codes.rows(), codes.cols()];
        layout::pack(packed.host_row_mut(0), sizes, |row, col| {
            Span::from_dense(&codes.host_row(row)[col..])
        });
        return Ok(());
    };
    let args = raw_args(gpu, &codes, &packed.view());
    // SAFETY: both are checked views on this GPU, which `gpu` keeps alive.
    unsafe {
        ffi!(fp8_sparse_prune_and_compress(
            gpu.context(),
            &args,
            gpu.stream()
        ))
    }
}

fn raw_args(gpu: Launch, codes: &TensorRef, packed: &TensorRef) -> sys::fp8_sparse_packing_args {
    sys::fp8_sparse_packing_args {
        struct_size: size_of::<sys::fp8_sparse_packing_args>(),
        dense: gpu.matrix(codes),
        packed: gpu.retained_ptr(packed),
        packed_bytes: packed.len(),
        ..Default::default()
    }
}
