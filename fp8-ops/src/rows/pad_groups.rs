//! The move of codes into the padded layout of groups along K.

use fp8_core::plumbing::{Launch, check_placement, ensure, ffi, sys};
use fp8_core::{Result, Stream, TensorMut, TensorRef};

use crate::offsets::{check_offsets, check_padded_cols, group_ranges, padded_range};

const OP: &str = "pad_groups";

/// Copies FP8 `codes[C, R]`, whose columns `offsets` divides into groups, into the layout of
/// [`Groups::along_k`](crate::Groups::along_k). It neither allocates nor synchronizes.
///
/// `out` has C rows and [`padded_group_cols`](crate::padded_group_cols) columns. Those that belong
/// to no group are left as they were. Scales per tensor or per row serve the result unchanged.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// let codes = Tensor::from_codes(&device, &[1, 2, 3], Format::E4M3, [1, 3])?;
/// let offsets = Tensor::from_slice(&device, &[1, 3], [2])?;
/// let mut out = Tensor::zeros(&device, DType::E4M3, [1, padded_group_cols(3, 2)])?;
/// pad_groups_into(&device.default_stream(), &codes, &offsets, &mut out)?;
/// let padded = out.to_vec::<u8>()?;
/// assert_eq!((&padded[..2], &padded[128..131]), (&[1, 0][..], &[2, 3, 0][..]));
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// If `codes` is not FP8, `offsets` is not a vector of i32, or `out` has another shape or dtype,
/// overlaps an input or is on another device.
pub fn pad_groups_into<'a, 'b>(
    stream: &Stream,
    codes: impl Into<TensorRef<'a>>,
    offsets: impl Into<TensorRef<'a>>,
    out: impl Into<TensorMut<'b>>,
) -> Result<()> {
    let (codes, offsets, mut out) = (codes.into(), offsets.into(), out.into());
    let (dtype, len) = (codes.dtype(), codes.cols());
    ensure!(dtype.format().is_some(), OP, "codes" => "must be FP8, but it is {dtype}");
    check_offsets(OP, &offsets)?;
    ensure!(
        (out.dtype(), out.rows()) == (dtype, codes.rows()),
        OP, "out" => "must be {} rows of {dtype} like `codes`, but it is {} of {}",
        codes.rows(),
        out.shape(),
        out.dtype()
    );
    let limit = check_padded_cols(OP, "out", out.cols(), [len, offsets.len()])?;
    let inputs = [("codes", Some(&codes)), ("offsets", Some(&offsets))];
    check_placement(OP, stream, &inputs, &[("out", Some(&out.view()))])?;

    let Some(launch) = Launch::on(stream) else {
        for (index, group) in group_ranges(&offsets, limit).enumerate() {
            let stored = group.start.min(len)..group.end.min(len);
            for row in 0..codes.rows() {
                let padded = &mut out.host_row_mut::<u8>(row)[padded_range(index, &group)];
                let (values, zeros) = padded.split_at_mut(stored.len());
                values.copy_from_slice(&codes.host_row(row)[stored.clone()]);
                zeros.fill(0);
            }
        }
        return Ok(());
    };
    let args = sys::fp8_pad_groups_args {
        struct_size: size_of::<sys::fp8_pad_groups_args>(),
        in_: launch.matrix(&codes),
        count: offsets.len() as i64,
        offsets: launch.retained_ptr(&offsets),
        out: launch.matrix(&out.view()),
    };
    // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive. The kernel
    // clamps the offsets.
    unsafe { ffi!(fp8_pad_groups(launch.context(), &args, launch.stream()) as OP) }
}
