//! The C functions that a decoder needs beside the FP8 GEMM. None of these calls needs a GPU.

use std::ptr::{null, null_mut};

use fp8_core::plumbing::check_status;
use fp8_core::{ErrorKind, Result};
use fp8_sys::*;
use fp8_tests::assert_error;

use crate::rows::c_api::{assert_refused, matrix, slot};

fn product() -> fp8_gemm_args {
    fp8_gemm_args {
        struct_size: size_of::<fp8_gemm_args>(),
        a: matrix(0, 3, 64),
        b: matrix(1, 40, 64),
        out: matrix(2, 3, 40),
        ..Default::default()
    }
}

#[test]
fn the_unquantized_gemm() {
    #[rustfmt::skip]
    assert_refused(fp8_unquantized_gemm, product(), &[
        (&["fp8_unquantized_gemm", "`b`", "e4m3"], |args| args.b.dtype = FP8_DTYPE_E4M3),
        (&["`a`", "bf16", "f16"], |args| args.a.dtype = FP8_DTYPE_F16),
        (&["3×56", "40×64"], |args| args.a.cols = 56),
        (&["`out`", "3×40", "2×40"], |args| args.out.rows = 2),
        (&["`out`", "overlaps"], |args| args.out.data = slot(1)),
        (&["`bias`", "1×40"], |args| args.bias = matrix(3, 1, 39)),
        (&["`b_scales`"], |args| args.b_scales.data = slot(3)),
        (&["`out_amax`"], |args| args.out_amax = slot(3)),
        (&["`flags`", "16"], |args| args.flags = FP8_GEMM_GATED),
    ]);
}

#[test]
fn the_values_of_heads() {
    unsafe extern "C" fn of_four_heads(
        context: *mut fp8_context,
        args: *const fp8_quantize_args,
        stream: *mut std::ffi::c_void,
    ) -> fp8_status {
        // SAFETY: the arguments are passed on as they came.
        unsafe { fp8_quantize_heads(context, args, 4, stream) }
    }
    let mut good = fp8_quantize_args {
        struct_size: size_of::<fp8_quantize_args>(),
        in_: matrix(0, 3, 64),
        producer: FP8_PRODUCER_RMS_NORM,
        weight: matrix(1, 1, 16),
        ..Default::default()
    };
    good.out.codes = matrix(2, 12, 16);
    #[rustfmt::skip]
    assert_refused(of_four_heads, good, &[
        (&["fp8_quantize_heads", "`heads`", "62"], |args| args.in_.cols = 62),
        (&["`weight`", "1×16", "head"], |args| args.weight = matrix(1, 1, 64)),
        (&["`out.codes`", "12×16", "3×64"], |args| args.out.codes = matrix(2, 3, 64)),
        (&["`out.codes`", "overlaps"], |args| args.out.codes.data = slot(0)),
        (&["heads", "`residual`"], |args| args.residual = matrix(3, 3, 64)),
        (&["`amax`", "FP8"], |args| args.amax = matrix(3, 1, 1)),
        (&["`out.codes`", "FP8", "bf16"], |args| args.out.scales.rows = 12),
    ]);
}

#[test]
fn the_problem_of_a_call() -> Result<()> {
    let empty = fp8_gemm_problem {
        struct_size: size_of::<fp8_gemm_problem>(),
        ..Default::default()
    };
    let problem_of = |args: fp8_gemm_args, gate: *const fp8_gate, packed_bytes| {
        let mut problem = empty;
        // SAFETY: it follows only the pointers to the three structs.
        unsafe { check_status(fp8_gemm_problem_of(&args, gate, packed_bytes, &mut problem)) }
            .map(|()| problem)
    };
    let mut args = product();
    (args.a.dtype, args.b.dtype) = (FP8_DTYPE_E4M3, FP8_DTYPE_E4M3);
    args.a_scales = fp8_scales {
        data: slot(3),
        rows: 1,
        cols: 1,
        ..Default::default()
    };
    args.b_scales = args.a_scales;
    let dense = fp8_gemm_problem {
        m: 3,
        n: 40,
        k: 64,
        a_dtype: FP8_DTYPE_E4M3,
        b_dtype: FP8_DTYPE_E4M3,
        out_dtype: FP8_DTYPE_BF16,
        ..empty
    };
    assert_eq!(problem_of(args, null(), 0)?, dense);

    let mut bytes = 0;
    // SAFETY: it writes `bytes`.
    unsafe { check_status(fp8_sparse_packed_size(40, 64, &mut bytes)) }?;
    assert_eq!(
        problem_of(args, null(), bytes)?,
        fp8_gemm_problem { sparse: 1, ..dense }
    );

    let gate = fp8_gate {
        struct_size: size_of::<fp8_gate>(),
        activation: FP8_ACTIVATION_SILU,
        ..Default::default()
    };
    args.out.cols = 20;
    assert_eq!(
        problem_of(args, &gate, 0)?,
        fp8_gemm_problem {
            flags: FP8_GEMM_GATED,
            ..dense
        }
    );
    let words = ["fp8_gemm_problem_of", "`out`", "3×40"];
    assert_error(
        problem_of(args, null(), 0),
        ErrorKind::InvalidArgument,
        &words,
    );
    // SAFETY: it refuses the null pointer.
    let status = unsafe { check_status(fp8_gemm_problem_of(&args, &gate, 0, null_mut())) };
    assert_error(status, ErrorKind::InvalidArgument, &["`problem`"]);
    Ok(())
}
