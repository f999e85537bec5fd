//! What the C API refuses. It checks the arguments before the context, so this needs no GPU.

use std::ffi::c_void;
use std::ptr::{null, null_mut, without_provenance_mut};

use fp8_core::plumbing::check_status;
use fp8_core::{ErrorKind, Result};
use fp8_sys::*;
use fp8_tests::assert_error;

type Function<Args> =
    unsafe extern "C" fn(*mut fp8_context, *const Args, *mut c_void) -> fp8_status;
type Fault<Args> = (&'static [&'static str], fn(&mut Args));

/// Made-up addresses, far apart. No call gets as far as to use one.
pub fn slot<T>(slot: usize) -> *mut T {
    without_provenance_mut((slot + 1) << 24)
}

pub fn matrix(at: usize, rows: i64, cols: i64) -> fp8_matrix {
    fp8_matrix {
        data: slot(at),
        rows,
        cols,
        stride: cols,
        dtype: FP8_DTYPE_BF16,
    }
}

/// `good` must get as far as the null context, and each fault must stop it sooner.
#[track_caller]
pub fn assert_refused<Args: Copy>(function: Function<Args>, good: Args, faults: &[Fault<Args>]) {
    // SAFETY: with no context, the call follows no pointer but `args`.
    let call = |args| unsafe { check_status(function(null_mut(), args, null_mut())) };
    assert_error(call(&good), ErrorKind::InvalidArgument, &["`context`"]);
    assert_error(call(null()), ErrorKind::InvalidArgument, &["`args`"]);
    for (words, spoil) in faults {
        let mut args = good;
        spoil(&mut args);
        assert_error(call(&args), ErrorKind::InvalidArgument, words);
    }
}

fn sums_of(rows: i64, cols: i64) -> fp8_column_sums_args {
    fp8_column_sums_args {
        struct_size: size_of::<fp8_column_sums_args>(),
        in_: matrix(0, rows, cols),
        out: matrix(1, 1, cols),
        add_to_output: 0,
        workspace: slot(2),
        workspace_bytes: 1 << 19,
    }
}

fn workspace_size(rows: i64, cols: i64) -> Result<usize> {
    let mut bytes = 0;
    // SAFETY: the query reads the shape, and writes `bytes`.
    unsafe {
        check_status(fp8_column_sums_workspace_size(
            &sums_of(rows, cols),
            &mut bytes,
        ))
    }?;
    Ok(bytes)
}

#[test]
fn column_sums() {
    #[rustfmt::skip]
    assert_refused(fp8_column_sums, sums_of(4096, 40), &[
        (&["fp8_column_sums", "struct_size"], |args| args.struct_size = 0),
        (&["`in`", "e4m3"], |args| args.in_.dtype = FP8_DTYPE_E4M3),
        (&["`in`", "stride", "39"], |args| args.in_.stride = 39),
        (&["`out`", "1×40", "1×41"], |args| args.out.cols = 41),
        (&["`out`", "overlaps"], |args| args.out.data = slot(0)),
        (&["`workspace`", "16 bytes"], |args| args.workspace_bytes = 16),
        (&["`workspace`", "null"], |args| args.workspace = null_mut()),
    ]);
}

#[test]
fn the_workspace_of_column_sums_is_small_and_serves_fewer_rows() -> Result<()> {
    for cols in [0, 1, 129, 512, 8192, 50257, 1 << 40] {
        let sizes = [0, 511, 512, 16384, 1 << 20].map(|rows| workspace_size(rows, cols));
        let sizes: Vec<usize> = sizes.into_iter().collect::<Result<_>>()?;
        assert!(
            sizes.is_sorted() && sizes[4] <= 512 << 10,
            "{cols}: {sizes:?}"
        );
    }
    assert_error(
        workspace_size(-1, 8),
        ErrorKind::InvalidArgument,
        &["negative"],
    );
    Ok(())
}

#[test]
fn combine_rows() {
    let good = fp8_combine_rows_args {
        struct_size: size_of::<fp8_combine_rows_args>(),
        rows: matrix(0, 9, 40),
        weights: matrix(1, 4, 2),
        indices: slot(2),
        indices_stride: 2,
        out: matrix(3, 4, 40),
        add_to_output: 0,
    };
    #[rustfmt::skip]
    assert_refused(fp8_combine_rows, good, &[
        (&["fp8_combine_rows", "`rows`", "e5m2"], |args| args.rows.dtype = FP8_DTYPE_E5M2),
        (&["`weights`", "negative"], |args| args.weights.cols = -2),
        (&["`indices`", "null"], |args| args.indices = null()),
        (&["`indices`", "aligned"], |args| args.indices = args.indices.wrapping_byte_add(2)),
        (&["`indices`", "stride", "0"], |args| args.indices_stride = 0),
        (&["`out`", "4×40", "5×40"], |args| args.out.rows = 5),
        (&["`out`", "overlaps", "`rows`"], |args| args.out.data = slot(0)),
    ]);
}

#[test]
fn copy_and_transpose() {
    let square = fp8_copy_args {
        struct_size: size_of::<fp8_copy_args>(),
        in_: matrix(0, 6, 6),
        out: matrix(1, 6, 6),
    };
    for function in [fp8_copy, fp8_transpose] {
        #[rustfmt::skip]
        assert_refused(function, square, &[
            (&["`out`", "bf16", "f16"], |args| args.out.dtype = FP8_DTYPE_F16),
            (&["`out`", "6×6", "5×6"], |args| args.out.rows = 5),
            (&["`in`", "overflows"], |args| args.in_.stride = i64::MAX),
            (&["`out`", "overlaps", "`in`"], |args| args.out.data = slot(0)),
        ]);
    }
}

#[test]
fn write_rows() {
    let good = fp8_write_rows_args {
        struct_size: size_of::<fp8_write_rows_args>(),
        in_: matrix(0, 3, 40),
        out: matrix(1, 9, 40),
        indices: slot(2),
        index_count: 3,
    };
    #[rustfmt::skip]
    assert_refused(fp8_write_rows, good, &[
        (&["fp8_write_rows", "`indices`", "null"], |args| args.indices = null()),
        (&["`indices`", "negative"], |args| args.index_count = -3),
        (&["`in`", "4×40", "3×40"], |args| args.index_count = 4),
        (&["`in`", "3×39", "3×40"], |args| args.out.cols = 39),
        (&["`out`", "bf16", "e4m3"], |args| args.out.dtype = FP8_DTYPE_E4M3),
        (&["`out`", "overlaps", "`indices`"], |args| args.indices = slot(1)),
    ]);
}
