//! What the C functions for experts refuse. Like those of `c_api`, these tests need no GPU.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use fp8_core::plumbing::check_status;
use fp8_core::{ErrorKind, Result};
use fp8_sys::*;
use fp8_tests::assert_error;

use super::c_api::{assert_refused, matrix, slot};

fn codes(at: usize, rows: i64, cols: i64) -> fp8_matrix {
    fp8_matrix {
        dtype: FP8_DTYPE_E4M3,
        ..matrix(at, rows, cols)
    }
}

/// One scale for each row.
fn scales(at: usize, rows: i64) -> fp8_scales {
    fp8_scales {
        data: slot(at),
        rows,
        cols: 1,
        block_rows: 1,
        block_cols: FP8_WHOLE_AXIS,
    }
}

#[test]
fn route() {
    let good = fp8_route_args {
        struct_size: size_of::<fp8_route_args>(),
        choices: slot(0),
        tokens: 5,
        choices_per_token: 2,
        choices_stride: 2,
        choice_bytes: 8,
        first_expert: 4,
        count: 3,
        offsets: slot(1),
        rows: slot(2),
        row_tokens: slot(3),
    };
    #[rustfmt::skip]
    assert_refused(fp8_route, good, &[
        (&["fp8_route", "`choice_bytes`", "2"], |args| args.choice_bytes = 2),
        (&["`choices`", "-5×2"], |args| args.tokens = -5),
        (&["`choices`", "2147483647"], |args| args.tokens = 1 << 30),
        (&["`choices`", "stride", "1"], |args| args.choices_stride = 1),
        (&["`choices`", "aligned to 8"], |args| args.choices = args.choices.wrapping_byte_add(4)),
        (&["`count`", "-1"], |args| args.count = -1),
        (&["`first_expert`", "3 experts"], |args| args.first_expert = i32::MAX.into()),
        (&["`offsets`", "null"], |args| args.offsets = null_mut()),
        (&["`rows`", "null"], |args| args.rows = null_mut()),
        (&["`rows`", "overlaps", "`choices`"], |args| args.rows = slot::<i32>(0).wrapping_add(19)),
        (&["`row_tokens`", "overlaps", "`rows`"], |args| args.row_tokens = args.rows),
    ]);
}

#[test]
fn quantize_scatter() {
    let good = fp8_quantize_scatter_args {
        struct_size: size_of::<fp8_quantize_scatter_args>(),
        in_: matrix(0, 5, 40),
        indices: slot(1),
        indices_per_row: 2,
        codes: codes(2, 10, 40),
        scales: scales(3, 10),
        ..Default::default()
    };
    #[rustfmt::skip]
    assert_refused(fp8_quantize_scatter, good, &[
        (&["fp8_quantize_scatter", "`in`", "e4m3"], |args| args.in_.dtype = FP8_DTYPE_E4M3),
        (&["`indices`", "null"], |args| args.indices = null()),
        (&["`indices`", "negative"], |args| args.indices_per_row = -2),
        (&["`codes`", "10×40", "10×32"], |args| args.codes.cols = 32),
        (&["`scales`", "10×1", "5×1"], |args| args.scales.rows = 5),
        (&["`scales`", "a row or 1×128"], |args| args.scales.block_rows = FP8_WHOLE_AXIS),
        (&["`rule.margin`", "65"], |args| args.rule.margin = 65),
        (&["`codes`", "overlaps", "`in`"], |args| args.codes.data = slot(0)),
    ]);
}

fn grouped_workspace_size(rows: i64, cols: i64, count: i64) -> Result<usize> {
    let mut bytes = 0;
    // SAFETY: the query only writes `bytes`.
    unsafe {
        check_status(fp8_quantize_grouped_workspace_size(
            rows, cols, count, &mut bytes,
        ))
    }?;
    Ok(bytes)
}

#[test]
fn quantize_grouped() -> Result<()> {
    let groups = fp8_quantize_grouped_args {
        struct_size: size_of::<fp8_quantize_grouped_args>(),
        in_: matrix(0, 12, 40),
        count: 3,
        offsets: slot(1),
        codes: codes(2, 12, 40),
        scales: scales(3, 12),
        transposed_codes: codes(4, 40, 512),
        transposed_scales: scales(5, 120),
        workspace: slot(6),
        workspace_bytes: grouped_workspace_size(12, 40, 3)?,
        ..Default::default()
    };
    #[rustfmt::skip]
    assert_refused(fp8_quantize_grouped, groups, &[
        (&["fp8_quantize_grouped", "`in`", "e4m3"], |args| args.in_.dtype = FP8_DTYPE_E4M3),
        (&["-3 groups", "negative"], |args| args.count = -3),
        (&["`indices`", "null"], |args| args.index_count = 12),
        (&["`codes`", "7×40", "12×40"], |args| (args.indices, args.index_count) = (slot(7), 7)),
        (&["neither"], |args| (args.codes, args.transposed_codes) = Default::default()),
        (&["`transposed_codes`", "12 + 128 * 3", "395"], |args| args.transposed_codes.cols = 395),
        (&["`transposed_codes`", "511 more"], |args| args.transposed_codes = codes(4, 40, 1024)),
        (&["`transposed_scales`", "120×1", "40×1"], |args| args.transposed_scales.rows = 40),
        (&["`scales`", "128×128", "`offsets`"], |args| (args.scales.block_rows, args.scales.block_cols) = (128, 128)),
        (&["`scales`", "null"], |args| args.scales.data = null_mut()),
        (&["`workspace`", "needed"], |args| args.workspace_bytes -= 1),
        (&["`transposed_scales`", "overlaps", "`offsets`"], |args| args.transposed_scales.data = slot(1)),
    ]);
    let stack = fp8_quantize_grouped_args {
        offsets: null(),
        transposed_codes: codes(4, 120, 4),
        ..groups
    };
    #[rustfmt::skip]
    assert_refused(fp8_quantize_grouped, stack, &[
        (&["`count` = 5", "12 rows"], |args| args.count = 5),
        (&["`transposed_codes`", "120×4", "40×12"], |args| args.transposed_codes = codes(4, 40, 12)),
    ]);
    assert!(grouped_workspace_size(11, 40, 3)? <= groups.workspace_bytes);
    for sizes in [[i64::MAX, 8, 1], [8, i64::MAX, 1], [8, 8, i64::MAX]] {
        assert_error(
            grouped_workspace_size(sizes[0], sizes[1], sizes[2]),
            ErrorKind::Unsupported,
            &["too many"],
        );
    }
    Ok(())
}

#[test]
fn pad_groups() {
    let good = fp8_pad_groups_args {
        struct_size: size_of::<fp8_pad_groups_args>(),
        in_: codes(0, 4, 9),
        count: 3,
        offsets: slot(1),
        out: codes(2, 4, 512),
    };
    #[rustfmt::skip]
    assert_refused(fp8_pad_groups, good, &[
        (&["fp8_pad_groups", "`in`", "bf16"], |args| args.in_.dtype = FP8_DTYPE_BF16),
        (&["`offsets`", "null"], |args| args.offsets = null()),
        (&["`out`", "e4m3", "e5m2"], |args| args.out.dtype = FP8_DTYPE_E5M2),
        (&["`out`", "9 + 128 * 4", "512"], |args| args.count = 4),
        (&["`out`", "4×512", "5×512"], |args| args.out.rows = 5),
        (&["`out`", "overlaps", "`in`"], |args| args.out.data = slot(0)),
    ]);
}

#[test]
fn combine_rows_backward() {
    let good = fp8_combine_rows_backward_args {
        struct_size: size_of::<fp8_combine_rows_backward_args>(),
        rows: matrix(0, 9, 40),
        weights: matrix(1, 4, 2),
        indices: slot(2),
        indices_stride: 2,
        grad_out: matrix(3, 4, 40),
        grad_rows: matrix(4, 9, 40),
        grad_weights: matrix(5, 4, 2),
    };
    #[rustfmt::skip]
    assert_refused(fp8_combine_rows_backward, good, &[
        (&["fp8_combine_rows_backward", "`indices`", "null"], |args| args.indices = null()),
        (&["`grad_out`", "4×40", "9×40"], |args| args.grad_out.rows = 9),
        (&["`grad_out`", "bf16", "f32"], |args| args.grad_out.dtype = FP8_DTYPE_F32),
        (&["`grad_rows`", "bf16", "f16"], |args| args.grad_rows.dtype = FP8_DTYPE_F16),
        (&["`grad_weights`", "dtype"], |args| args.grad_weights.dtype = 0),
        (&["`grad_rows`", "overlaps", "`rows`"], |args| args.grad_rows.data = slot(0)),
    ]);
}

/// The arguments of a grouped GEMM, with the structs that they point to held by value.
#[derive(Clone, Copy)]
struct Gemm {
    args: fp8_gemm_args,
    batch: fp8_gemm_batch,
    gate: Option<fp8_gate>,
}

impl Gemm {
    fn new(k: i64, out: fp8_matrix) -> Self {
        let args = fp8_gemm_args {
            struct_size: size_of::<fp8_gemm_args>(),
            a: codes(0, 8, k),
            b: codes(1, 64, k),
            a_scales: scales(2, 8),
            b_scales: scales(3, 64),
            out,
            ..Default::default()
        };
        let batch = fp8_gemm_batch {
            struct_size: size_of::<fp8_gemm_batch>(),
            count: 3,
            offsets: slot(5),
            ..Default::default()
        };
        Self {
            args,
            batch,
            gate: None,
        }
    }

    fn gate(&mut self) -> &mut fp8_gate {
        self.gate.as_mut().expect("it is gated")
    }

    /// # Safety
    ///
    /// `gemm` is null or valid, and `context` is null.
    unsafe extern "C" fn call(
        context: *mut fp8_context,
        gemm: *const Self,
        stream: *mut c_void,
    ) -> fp8_status {
        // SAFETY: with no context, the calls follow no pointer to the device.
        unsafe {
            let Some(gemm) = gemm.as_ref() else {
                return fp8_gemm(context, null(), stream);
            };
            let args = fp8_gemm_args {
                batch: &gemm.batch,
                ..gemm.args
            };
            match &gemm.gate {
                Some(gate) => fp8_gated_gemm(context, &args, gate, stream),
                None => fp8_gemm(context, &args, stream),
            }
        }
    }
}

#[test]
fn gated_gemm() {
    let gate = Some(fp8_gate {
        struct_size: size_of::<fp8_gate>(),
        activation: FP8_ACTIVATION_SILU,
        out_scales: fp8_scales {
            block_cols: 128,
            ..scales(6, 8)
        },
        ..Default::default()
    });
    #[rustfmt::skip]
    assert_refused(Gemm::call, Gemm { gate, ..Gemm::new(128, codes(4, 8, 32)) }, &[
        (&["fp8_gated_gemm", "struct_size", "`gate`"], |gemm| gemm.gate().struct_size = 0),
        (&["`activation`", "0"], |gemm| gemm.gate().activation = 0),
        (&["`out`", "8×32", "8×64"], |gemm| gemm.args.out = codes(4, 8, 64)),
        (&["even", "65"], |gemm| (gemm.args.b.rows, gemm.args.b_scales.rows) = (65, 65)),
        (&["`out_scales`", "1×128"], |gemm| gemm.gate().out_scales.block_cols = FP8_WHOLE_AXIS),
        (&["`out_scales`", "bf16"], |gemm| gemm.args.out.dtype = FP8_DTYPE_BF16),
        (&["`out_scales`", "overlaps"], |gemm| gemm.gate().out_scales.data = slot(2)),
        (&["`out_scales_stride`"], |gemm| gemm.gate().out_scales_stride = 8),
        (&["`out_amax`"], |gemm| gemm.args.out_amax = slot(7)),
    ]);
}

#[test]
fn groups_along_k() {
    let mut good = Gemm::new(512, matrix(4, 8, 64));
    (good.args.flags, good.batch.out_stride) = (FP8_GEMM_GROUPS_ALONG_K, 8 * 64);
    #[rustfmt::skip]
    assert_refused(Gemm::call, good, &[
        (&["along K", "`offsets`"], |gemm| gemm.batch.offsets = null()),
        (&["5 groups", "640", "512"], |gemm| gemm.batch.count = 5),
        (&["strides", "4096"], |gemm| gemm.batch.a_stride = 4096),
        (&["overlap"], |gemm| gemm.batch.out_stride = 0),
    ]);
}
