//! What the C API refuses. It checks arguments before the context, so most of this needs no GPU.

use std::ffi::c_void;
use std::ptr::null_mut;

use fp8_core::plumbing::{Launch, ffi};
use fp8_ops::ErrorKind::{InvalidArgument, Unsupported};
use fp8_ops::{Device, Result, Stream, Tensor};
use fp8_sys::*;
use fp8_tests::{assert_error, on_gpu};

use super::{blank_packed, is_blank, unscaled};

on_gpu!(compress_checks_the_pattern_and_refuses_a_capture);

type Fault<Args> = (&'static [&'static str], fn(&mut Args));
type Op<Args> = unsafe extern "C" fn(*mut fp8_context, *const Args, *mut c_void) -> fp8_status;

/// The address of a buffer that is never touched, since no call has a context.
fn buffer<T>(index: usize) -> *mut T {
    std::ptr::without_provenance_mut((index + 1) << 20)
}

fn matrix(index: usize, rows: i64, cols: i64) -> fp8_matrix {
    fp8_matrix {
        data: buffer(index),
        rows,
        cols,
        stride: cols,
        dtype: FP8_DTYPE_E4M3,
    }
}

/// Each fault must be refused with its own message, and `good` only for the lack of a context.
fn assert_refused<Args: Copy>(op: Op<Args>, good: Args, faults: &[Fault<Args>]) {
    // SAFETY: with no context, the library stops before it touches any buffer.
    let call = |args: *const Args| unsafe {
        fp8_core::plumbing::check_status(op(null_mut(), args, null_mut()))
    };
    assert_error(call(&good), InvalidArgument, &["fp8_sparse_", "`context`"]);
    assert_error(call(std::ptr::null()), InvalidArgument, &["`args`", "null"]);
    for (words, spoil) in faults {
        let mut args = good;
        spoil(&mut args);
        assert_error(call(&args), InvalidArgument, words);
    }
}

#[test]
fn pruning_refuses_each_fault() {
    let good = fp8_sparse_prune_args {
        struct_size: size_of::<fp8_sparse_prune_args>(),
        in_: matrix(0, 3, 8),
        scores: fp8_matrix {
            dtype: FP8_DTYPE_F32,
            ..matrix(1, 3, 8)
        },
        out: matrix(2, 3, 8),
    };
    assert_refused(
        fp8_sparse_prune,
        good,
        &[
            (&["struct_size"], |args| args.struct_size = 0),
            (&["multiple of 4", "3×6"], |args| args.in_.cols = 6),
            (&["`out`", "3×8", "2×8"], |args| args.out.rows = 2),
            (&["`out`", "e4m3", "f16"], |args| {
                args.out.dtype = FP8_DTYPE_F16
            }),
            (&["`scores`", "3×8", "3×4"], |args| args.scores.cols = 4),
            (&["`scores`", "e5m2"], |args| {
                args.scores.dtype = FP8_DTYPE_E5M2
            }),
            (&["`scores`", "null"], |args| args.scores.data = null_mut()),
            (&["`out` overlaps `in`"], |args| args.out = args.in_),
        ],
    );
}

#[test]
fn the_check_refuses_each_fault() {
    unsafe extern "C" fn check(
        context: *mut fp8_context,
        args: *const fp8_sparse_check_args,
        stream: *mut c_void,
    ) -> fp8_status {
        // SAFETY: the position is writable, and the caller vouches for the rest.
        unsafe { fp8_sparse_check(context, args, &mut 0, &mut 0, stream) }
    }
    let good = fp8_sparse_check_args {
        struct_size: size_of::<fp8_sparse_check_args>(),
        in_: matrix(0, 3, 8),
        workspace: buffer(1),
        workspace_bytes: 16,
    };
    assert_refused(
        check,
        good,
        &[
            (&["multiple of 4", "3×6"], |args| args.in_.cols = 6),
            (&["`workspace`", "8", "16"], |args| args.workspace_bytes = 8),
            (&["`workspace` overlaps `in`"], |args| {
                args.workspace = args.in_.data
            }),
        ],
    );
    // SAFETY: as in `assert_refused`.
    let nowhere = unsafe {
        ffi!(fp8_sparse_check(
            null_mut(),
            &good,
            &mut 0,
            null_mut(),
            null_mut()
        ))
    };
    assert_error(nowhere, InvalidArgument, &["`col`", "null"]);
}

#[test]
fn packing_refuses_each_fault() {
    let good = fp8_sparse_packing_args {
        struct_size: size_of::<fp8_sparse_packing_args>(),
        dense: matrix(0, 65, 64),
        packed: buffer(1),
        packed_bytes: 10240,
        workspace: buffer(2),
        workspace_bytes: 16,
    };
    for op in [
        fp8_sparse_compress as Op<_>,
        fp8_sparse_prune_and_compress,
        fp8_sparse_decompress,
    ] {
        assert_refused(
            op,
            good,
            &[
                (&["multiple of 32", "65×48"], |args| args.dense.cols = 48),
                (&["`dense`", "negative"], |args| args.dense.rows = -1),
                (&["`dense`", "bf16"], |args| {
                    args.dense.dtype = FP8_DTYPE_BF16
                }),
                (&["10240 bytes", "64×64", "5120"], |args| {
                    args.dense.rows = 64
                }),
                (&["10239 bytes", "10240"], |args| args.packed_bytes -= 1),
                (&["`packed`", "null"], |args| args.packed = null_mut()),
                (&["`packed`", "aligned"], |args| {
                    args.packed = args.packed.wrapping_byte_add(8)
                }),
                (&["overlaps"], |args| args.packed = args.dense.data),
            ],
        );
    }
    assert_refused(
        fp8_sparse_compress,
        good,
        &[(&["`workspace`"], |args| args.workspace_bytes = 0)],
    );
}

#[test]
fn the_portable_form_refuses_each_fault() {
    let good = fp8_sparse_portable_args {
        struct_size: size_of::<fp8_sparse_portable_args>(),
        values: matrix(0, 3, 32),
        bitmask: buffer(1),
        bitmask_rows: 3,
        bitmask_cols: 8,
        bitmask_stride: 8,
        packed: buffer(2),
        packed_bytes: 5120,
        workspace: buffer(3),
        workspace_bytes: 16,
    };
    for op in [fp8_sparse_from_portable as Op<_>, fp8_sparse_to_portable] {
        assert_refused(
            op,
            good,
            &[
                (&["multiple of 32", "3×48"], |args| args.values.cols = 24),
                (&["`bitmask`", "3×8", "2×8"], |args| args.bitmask_rows = 2),
                (&["`bitmask`", "3×8", "3×4"], |args| args.bitmask_cols = 4),
                (&["`bitmask`", "stride"], |args| args.bitmask_stride = 7),
                (&["`bitmask`", "null"], |args| args.bitmask = null_mut()),
                (&["4096 bytes", "5120"], |args| args.packed_bytes = 4096),
                (&["overlaps"], |args| args.packed = args.values.data),
            ],
        );
    }
}

#[test]
fn the_gemm_refuses_packed_bytes_of_another_shape() {
    unsafe extern "C" fn gemm(
        context: *mut fp8_context,
        args: *const fp8_gemm_args,
        stream: *mut c_void,
    ) -> fp8_status {
        // SAFETY: the caller vouches for all of it.
        unsafe { fp8_sparse_gemm(context, args, 5120, stream) }
    }
    let scale = fp8_scales {
        data: buffer(3),
        rows: 1,
        cols: 1,
        ..Default::default()
    };
    let good = fp8_gemm_args {
        struct_size: size_of::<fp8_gemm_args>(),
        a: matrix(0, 4, 64),
        b: matrix(1, 64, 64),
        out: matrix(2, 4, 64),
        a_scales: scale,
        b_scales: scale,
        ..Default::default()
    };
    assert_refused(
        gemm,
        good,
        &[
            (&["5120", "65×64", "10240"], |args| {
                (args.b.rows, args.out) = (65, matrix(2, 4, 65))
            }),
            (&["multiple of 32", "64×48"], |args| {
                (args.a.cols, args.b.cols) = (48, 48)
            }),
            (&["`b`", "null"], |args| args.b.data = null_mut()),
        ],
    );
}

#[test]
fn the_packed_size_is_the_same_in_c_and_in_rust() -> Result<()> {
    let size = |rows, cols| {
        let mut bytes = 0;
        // SAFETY: `bytes` is writable.
        unsafe { ffi!(fp8_sparse_packed_size(rows, cols, &mut bytes)) }.map(|()| bytes)
    };
    for shape @ [n, k] in [
        [0, 32],
        [1, 0],
        [1, 32],
        [64, 128],
        [65, 160],
        [50257, 4096],
    ] {
        assert_eq!(size(n as i64, k as i64)?, fp8_sparse::packed_size(shape)?);
    }
    assert_error(size(-1, 32), InvalidArgument, &["-1×32"]);
    assert_error(size(1, 48), InvalidArgument, &["multiple of 32"]);
    Ok(())
}

fn compress_checks_the_pattern_and_refuses_a_capture(device: &Device) -> Result<()> {
    let mut values = [0.0, 1.0].repeat(3 * 32);
    let sparse = unscaled(device, &values, [3, 64]);
    values[2 * 64 + 42] = 1.0;
    let crowded = unscaled(device, &values, [3, 64]);
    let (packed, workspace) = (
        blank_packed(device, [3, 64])?,
        Tensor::from_slice(device, &[0u8; 16], [16])?,
    );
    let compress = |stream: &Stream, dense: &fp8_ops::ScaledTensor| {
        let gpu = Launch::on(stream).expect("this is a GPU");
        let args = fp8_sparse_packing_args {
            struct_size: size_of::<fp8_sparse_packing_args>(),
            dense: gpu.matrix(&dense.codes()),
            packed: gpu.retained_ptr(&packed.view()),
            packed_bytes: packed.len(),
            workspace: gpu.retained_ptr(&workspace.view()),
            workspace_bytes: workspace.len(),
        };
        // SAFETY: every buffer is on this GPU, and nothing else uses it meanwhile.
        unsafe { ffi!(fp8_sparse_compress(gpu.context(), &args, gpu.stream())) }
    };

    let stream = device.default_stream();
    assert_error(
        compress(&stream, &crowded),
        InvalidArgument,
        &["fp8_sparse_compress", "row 2, columns 40 to 43"],
    );
    device.capture(|stream| {
        assert_error(compress(stream, &sparse), Unsupported, &["capture"]);
        Ok(())
    })?;
    assert!(is_blank(&packed)?);
    compress(&stream, &sparse)?;
    assert!(packed.to_vec::<u8>()? == fp8_sparse::compress(&sparse)?.packed().to_vec::<u8>()?);
    Ok(())
}
