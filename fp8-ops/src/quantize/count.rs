//! Statistics of FP8 codes.

use fp8_core::plumbing::{Launch, check_placement, ensure, error, ffi, new_output, sys};
use fp8_core::{DType, Result, Stream, Tensor, TensorMut, TensorRef};

use super::cpu;

const OP: &str = "count_codes";

/// Counts the codes that are ±0 and those that are ±largest, which show underflow and saturation.
///
/// The result is those two counts, as a vector of u64 on the device of `codes`.
///
/// ```
/// use fp8_ops::{DType, Device, Overflow, Tensor, cast, count_codes};
///
/// let x = Tensor::from_slice(&Device::cpu(), &[1e-9f32, 1.0, 1e9, -1e9], [4])?;
/// let codes = cast(&x, DType::E4M3, Overflow::Saturate)?;
/// assert_eq!(count_codes(&codes)?.to_vec::<u64>()?, [1, 2]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// If `codes` is not FP8, or the result cannot be allocated.
pub fn count_codes<'a>(codes: impl Into<TensorRef<'a>>) -> Result<Tensor> {
    let codes = codes.into();
    let mut counts = new_output(OP, codes.device(), DType::U64, [2])?;
    count_codes_into(&codes.device().default_stream(), codes, &mut counts)?;
    Ok(counts)
}

/// [`count_codes`] with no allocation, synchronization or workspace. It overwrites `counts`.
///
/// # Errors
///
/// If `codes` is not FP8, `counts` is not a vector of two u64, or the two overlap or are on
/// another device.
pub fn count_codes_into<'a, 'b>(
    stream: &Stream,
    codes: impl Into<TensorRef<'a>>,
    counts: impl Into<TensorMut<'b>>,
) -> Result<()> {
    let (codes, mut counts) = (codes.into(), counts.into());
    let dtype = codes.dtype();
    let format = (dtype.format())
        .ok_or_else(|| error!(InvalidArgument, OP, "codes" => "must be FP8, but it is {dtype}"))?;
    ensure!(
        (counts.dtype(), counts.rows(), counts.cols()) == (DType::U64, 1, 2),
        OP, "counts" => "must be a vector of 2 u64, but it is {} of {}",
        counts.shape(),
        counts.dtype()
    );
    let inputs = [("codes", Some(&codes))];
    check_placement(OP, stream, &inputs, &[("counts", Some(&counts.view()))])?;

    let Some(launch) = Launch::on(stream) else {
        return counts.copy_from_slice(&cpu::count_codes(codes, format));
    };
    let args = sys::fp8_count_codes_args {
        struct_size: size_of::<sys::fp8_count_codes_args>(),
        codes: launch.matrix(&codes),
        counts: launch.retained_ptr(&counts.view()),
    };
    // SAFETY: both are whole views on this GPU, which `launch` keeps alive, and `counts` has room.
    unsafe { ffi!(fp8_count_codes(launch.context(), &args, launch.stream()) as OP) }
}
