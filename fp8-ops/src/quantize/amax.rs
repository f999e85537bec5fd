//! The largest magnitude of each block, as a step of its own.

use fp8_core::plumbing::{Launch, check_placement, ffi, new_output, new_workspace, sys};
use fp8_core::{DType, Granularity, Result, Stream, Tensor, TensorMut, TensorRef, Workspace};

use super::checks::{check_high_precision, check_one_per_block};
use super::matrices::Matrices;
use super::{Source, cpu};

const OP: &str = "amax";

/// The largest magnitude in each block of `x`, as f32 in the shape [`Granularity::scales_shape`].
///
/// It is NaN for a block that holds a NaN, and 0 for an empty one. Ranks that each hold a shard of
/// a tensor can take the maximum of their results, then quantize under
/// [`Scaling::FromAmax`](crate::Scaling::FromAmax): the shards' codes are those of the whole.
///
/// ```
/// use fp8_ops::{Device, Granularity, Tensor, amax};
///
/// let x = Tensor::from_slice(&Device::cpu(), &[1.0f32, -2.0, 4.0, 3.0], [2, 2])?;
/// assert_eq!(amax(&x, Granularity::PerRow)?.to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// If `x` is not f32, f16 or bf16, or the result cannot be allocated.
pub fn amax<'a>(x: impl Into<TensorRef<'a>>, granularity: Granularity) -> Result<Tensor> {
    let x = x.into();
    let device = x.device();
    let mut workspace = new_workspace(OP, device, amax_workspace_size(x, granularity)?)?;
    let mut out = new_output(OP, device, DType::F32, granularity.scales_shape(x.shape()))?;
    let stream = device.default_stream();
    amax_into(&stream, x, granularity, &mut out, &mut workspace)?;
    Ok(out)
}

/// The bytes of workspace that [`amax_into`] needs for `x`, or for fewer of its rows.
///
/// # Errors
///
/// If `x` is not f32, f16 or bf16.
pub fn amax_workspace_size<'a>(
    x: impl Into<TensorRef<'a>>,
    granularity: Granularity,
) -> Result<usize> {
    let x = x.into();
    check_high_precision(OP, "x", x.dtype())?;
    let stream = x.device().default_stream();
    let Some(launch) = Launch::on(&stream) else {
        return Ok(0);
    };
    let first = Matrices::of(granularity, &[x]).get(x, 0)?;
    let args = raw_args(launch, &first, granularity);
    let mut bytes = 0;
    // SAFETY: the query reads `args`, follows none of its pointers, and writes `bytes`.
    unsafe { ffi!(fp8_amax_workspace_size(&args, &mut bytes) as OP) }?;
    Ok(bytes)
}

/// [`amax`] with no allocation or synchronization. It overwrites `out`, which may be f32, f16 or
/// bf16, and may be flattened to a matrix or a vector.
///
/// # Errors
///
/// If a dtype is not one of those, `out` is not packed or has not one value for each block, the
/// workspace is too small, or the arguments overlap or are on another device.
pub fn amax_into<'a, 'b>(
    stream: &Stream,
    x: impl Into<TensorRef<'a>>,
    granularity: Granularity,
    out: impl Into<TensorMut<'b>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let (x, out, scratch) = (x.into(), out.into(), workspace.view_mut());
    let scratch = scratch.as_ref().map(TensorMut::view);
    check_high_precision(OP, "x", x.dtype())?;
    check_high_precision(OP, "out", out.dtype())?;
    check_one_per_block(OP, "out", &out.view(), x.shape(), granularity)?;
    let outputs = [("out", Some(&out.view())), ("workspace", scratch.as_ref())];
    check_placement(OP, stream, &[("x", Some(&x))], &outputs)?;

    let out = out.reshape(granularity.scales_shape(x.shape()))?;
    let matrices = Matrices::of(granularity, &[x]);
    (0..)
        .zip(matrices.split(out)?)
        .try_for_each(|(index, out)| {
            let x = matrices.get(x, index)?;
            let Some(launch) = Launch::on(stream) else {
                return cpu::amax(&Source::from(x), granularity, out);
            };
            let mut args = raw_args(launch, &x, granularity);
            args.out = launch.matrix(&out.view());
            (args.workspace, args.workspace_bytes) = launch.workspace(scratch.as_ref());
            // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive.
            unsafe { ffi!(fp8_amax(launch.context(), &args, launch.stream()) as OP) }
        })
}

/// The arguments of the C API, with an output that has a shape but no memory yet.
fn raw_args(launch: Launch, x: &TensorRef, granularity: Granularity) -> sys::fp8_amax_args {
    let sys::fp8_scales {
        block_rows,
        block_cols,
        ..
    } = launch.scales(x, granularity);
    let [rows, cols] =
        cpu::count_blocks(granularity, [x.rows(), x.cols()]).map(|count| count as i64);
    sys::fp8_amax_args {
        struct_size: size_of::<sys::fp8_amax_args>(),
        in_: launch.matrix(x),
        out: sys::fp8_matrix {
            rows,
            cols,
            stride: cols,
            dtype: sys::FP8_DTYPE_F32,
            ..Default::default()
        },
        block_rows,
        block_cols,
        ..Default::default()
    }
}
