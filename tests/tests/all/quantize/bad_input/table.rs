//! Valid calls, and the faults that spoil them.

use std::ffi::c_void;
use std::ptr::null_mut;

use fp8_sys::*;

use super::call::Op;

/// The bytes that each argument has to itself.
const SLOT: usize = 4096;
pub const MEMORY_BYTES: usize = 8 * SLOT;

const F32: fp8_dtype = FP8_DTYPE_F32;
const BF16: fp8_dtype = FP8_DTYPE_BF16;
const E4M3: fp8_dtype = FP8_DTYPE_E4M3;

/// The arguments of a call on a 6×40 input, and the memory that they lie in.
pub struct Draft {
    pub args: fp8_quantize_args,
    memory: *mut c_void,
}

impl Draft {
    pub fn valid(op: Op, memory: *mut c_void) -> Self {
        let mut draft = Self {
            args: Default::default(),
            memory,
        };
        let (values, codes, scales) = (
            draft.matrix(0, BF16, 6, 40),
            draft.matrix(1, E4M3, 6, 40),
            draft.row_scales(2, 6),
        );
        let (amax, workspace) = (draft.matrix(3, F32, 6, 1), draft.slot(4));
        let args = &mut draft.args;
        (args.struct_size, args.workspace, args.workspace_bytes) =
            (size_of_val(args), workspace, SLOT);
        match op {
            Op::Quantize | Op::Cast => {
                (args.in_, args.out.codes, args.out.scales) = (values, codes, scales)
            }
            Op::Amax => (args.in_, args.amax, args.out.scales) = (values, amax, scales),
            Op::Dequantize => (args.in_, args.in_scales, args.out.codes) = (codes, scales, values),
            Op::CountCodes => (args.in_, args.amax) = (codes, amax),
        }
        draft
    }

    fn slot(&self, slot: usize) -> *mut c_void {
        self.memory.wrapping_byte_add(slot * SLOT)
    }

    fn matrix(&self, slot: usize, dtype: fp8_dtype, rows: i64, cols: i64) -> fp8_matrix {
        fp8_matrix {
            data: self.slot(slot),
            rows,
            cols,
            stride: cols,
            dtype,
        }
    }

    fn row_scales(&self, slot: usize, rows: i64) -> fp8_scales {
        fp8_scales {
            data: self.slot(slot).cast(),
            rows,
            cols: 1,
            block_rows: 1,
            block_cols: FP8_WHOLE_AXIS,
        }
    }

    /// A matrix in memory that no valid call uses.
    fn spare(&self, dtype: fp8_dtype, rows: i64, cols: i64) -> fp8_matrix {
        self.matrix(5, dtype, rows, cols)
    }

    fn produce(&mut self, producer: fp8_producer) -> &mut fp8_quantize_args {
        self.args.producer = producer;
        &mut self.args
    }

    fn layer_norm(&mut self) -> &mut fp8_quantize_args {
        self.produce(FP8_PRODUCER_LAYER_NORM)
    }

    fn rms_norm(&mut self) -> &mut fp8_quantize_args {
        self.produce(FP8_PRODUCER_RMS_NORM)
    }

    fn silu(&mut self) -> &mut fp8_quantize_args {
        self.produce(FP8_PRODUCER_SILU_MUL)
    }

    fn gather(&mut self, indices: *mut c_void) -> &mut fp8_quantize_args {
        self.args.indices = indices.cast();
        self.produce(FP8_PRODUCER_GATHER)
    }

    fn transposed(&mut self, rows: i64, cols: i64) -> &mut Self {
        (self.args.transposed.codes, self.args.transposed.scales) =
            (self.matrix(6, E4M3, rows, cols), self.row_scales(7, rows));
        self
    }

    fn column_scales(&mut self) -> &mut Self {
        let scales = &mut self.args.out.scales;
        (
            scales.rows,
            scales.cols,
            scales.block_rows,
            scales.block_cols,
        ) = (1, 40, FP8_WHOLE_AXIS, 1);
        self
    }

    fn multiplier(&mut self, data: *mut c_void) {
        (self.args.out.scaling, self.args.out.given) = (FP8_SCALING_GIVEN_MULTIPLIER, data.cast());
    }
}

/// An op, words that its error has in upper or lower case, and what causes that error.
pub type Fault = (Op, &'static [&'static str], fn(&mut Draft));

/// The faults that both APIs can express, and must refuse.
#[rustfmt::skip]
pub const SHARED: &[Fault] = &[
    (Op::Quantize, &["null"], |d| d.args.in_.data = null_mut()),
    (Op::Quantize, &["null"], |d| d.args.out.codes.data = null_mut()),
    (Op::Quantize, &["null"], |d| d.args.out.scales.data = null_mut()),
    (Op::Quantize, &["null"], |d| d.multiplier(null_mut())),
    (Op::Quantize, &["aligned", "2 bytes"], |d| d.args.in_.data = d.slot(0).wrapping_byte_add(1)),
    (Op::Quantize, &["aligned", "4 bytes"], |d| d.multiplier(d.slot(5).wrapping_byte_add(2))),
    (Op::Quantize, &["stride", "39", "40"], |d| d.args.in_.stride = 39),
    (Op::Quantize, &["overflows"], |d| d.args.in_.stride = i64::MAX / 4),
    (Op::Quantize, &["`out", "6×40", "6×39"], |d| d.args.out.codes.cols = 39),
    (Op::Quantize, &["fp8", "f32"], |d| d.args.out.codes.dtype = F32),
    (Op::Quantize, &["scales", "6×1", "5×1"], |d| d.args.out.scales.rows = 5),
    (Op::Quantize, &["overlap"], |d| d.args.out.codes.data = d.slot(0).wrapping_byte_add(400)),
    (Op::Quantize, &["overlap", "scales"], |d| d.args.out.scales.data = d.slot(1).cast()),
    (Op::Quantize, &["overlap", "scales"], |d| d.multiplier(d.slot(2))),
    (Op::Quantize, &["overlap", "amax"], |d| d.args.amax = d.matrix(0, F32, 1, 1)),
    (Op::Quantize, &["overlap", "workspace"], |d| d.args.amax = d.matrix(4, F32, 1, 1)),
    (Op::Quantize, &["amax", "1×2"], |d| d.args.amax = d.spare(F32, 1, 2)),
    (Op::Quantize, &["amax", "e4m3"], |d| d.args.amax = d.spare(E4M3, 1, 1)),
    (Op::Quantize, &["margin", "64", "65"], |d| d.args.out.rule.margin = 65),
    (Op::Quantize, &["max_amax", "-1"], |d| d.args.out.rule.max_amax = -1.0),
    (Op::Quantize, &["max_amax", "nan"], |d| d.args.out.rule.max_amax = f32::NAN),
    (Op::Quantize, &["max_multiplier", "inf"], |d| d.args.out.rule.max_multiplier = f32::INFINITY),
    (Op::Quantize, &["transposed", "40×6", "6×40"], |d| _ = d.transposed(6, 40)),
    (Op::Quantize, &["transposed"], |d| _ = d.transposed(40, 6).rms_norm()),
    (Op::Quantize, &["tensor", "1×128"], |d| _ = d.column_scales().layer_norm()),
    (Op::Quantize, &["bf16", "e4m3"], |d| d.layer_norm().in_.dtype = E4M3),
    (Op::Quantize, &["epsilon", "-1"], |d| d.layer_norm().epsilon = -1.0),
    (Op::Quantize, &["epsilon", "nan"], |d| d.rms_norm().epsilon = f32::NAN),
    (Op::Quantize, &["weight", "40", "39"], |d| d.layer_norm().weight = d.spare(F32, 1, 39)),
    (Op::Quantize, &["weight", "40", "2×20"], |d| d.rms_norm().weight = d.spare(F32, 2, 20)),
    (Op::Quantize, &["weight", "e4m3"], |d| d.rms_norm().weight = d.spare(E4M3, 1, 40)),
    (Op::Quantize, &["weight", "take"], |d| d.args.weight = d.spare(F32, 1, 40)),
    (Op::Quantize, &["bias", "40", "41"], |d| d.layer_norm().bias = d.spare(F32, 1, 41)),
    (Op::Quantize, &["bias", "take"], |d| d.rms_norm().bias = d.spare(F32, 1, 40)),
    (Op::Quantize, &["residual", "6×40", "5×40"], |d| d.rms_norm().residual = d.spare(BF16, 5, 40)),
    (Op::Quantize, &["residual", "bf16", "f32"], |d| d.rms_norm().residual = d.spare(F32, 6, 40)),
    (Op::Quantize, &["residual", "take"], |d| d.layer_norm().residual = d.spare(BF16, 6, 40)),
    (Op::Quantize, &["no `residual`"], |d| d.rms_norm().residual_out = d.spare(BF16, 6, 40)),
    (Op::Quantize, &["residual_out", "overlap"], |d| {
        (d.rms_norm().residual, d.args.residual_out) = (d.spare(BF16, 6, 40), d.args.in_);
    }),
    (Op::Quantize, &["`up`", "6×40", "6×20"], |d| d.silu().up = d.spare(BF16, 6, 20)),
    (Op::Quantize, &["scales", "6×1", "7×1"], |d| {
        (d.args.in_.dtype, d.args.in_scales) = (E4M3, d.row_scales(5, 7));
    }),
    (Op::Quantize, &["null"], |d| _ = d.gather(null_mut())),
    (Op::Quantize, &["aligned", "4 bytes"], |d| _ = d.gather(d.slot(5).wrapping_byte_add(2))),
    (Op::Quantize, &["overlap", "indices"], |d| _ = d.gather(d.slot(1))),
    (Op::Quantize, &["`out", "6×40", "6×39"], |d| d.gather(d.slot(5)).out.codes.cols = 39),
    (Op::Cast, &["e5m2", "e4m3", "requantize"], |d| d.args.in_.dtype = FP8_DTYPE_E5M2),
    (Op::Cast, &["`out`", "6×40", "5×40"], |d| d.args.out.codes.rows = 5),
    (Op::Cast, &["overlap"], |d| d.args.out.codes.data = d.slot(0)),
    (Op::Amax, &["bf16", "e4m3"], |d| d.args.in_.dtype = E4M3),
    (Op::Amax, &["`out`", "e4m3"], |d| d.args.amax.dtype = E4M3),
    (Op::Amax, &["`out`", "6×1", "5×1"], |d| d.args.amax.rows = 5),
    (Op::Amax, &["`out`", "6×1", "1×6"], |d| d.args.amax = d.spare(F32, 1, 6)),
    (Op::Amax, &["`out`", "packed"], |d| d.args.amax.stride = 2),
    (Op::Amax, &["overlap"], |d| d.args.amax.data = d.slot(0)),
    (Op::Dequantize, &["fp8", "bf16"], |d| d.args.in_.dtype = BF16),
    (Op::Dequantize, &["scales", "6×1", "40×1"], |d| d.args.in_scales.rows = 40),
    (Op::Dequantize, &["`out`", "e4m3"], |d| d.args.out.codes.dtype = E4M3),
    (Op::Dequantize, &["`out`", "6×40", "6×8"], |d| d.args.out.codes.cols = 8),
    (Op::Dequantize, &["overlap", "scales"], |d| d.args.out.codes.data = d.slot(2)),
    (Op::CountCodes, &["fp8", "f32"], |d| d.args.in_.dtype = F32),
    (Op::CountCodes, &["aligned", "8 bytes"], |d| d.args.amax.data = d.slot(3).wrapping_byte_add(4)),
    (Op::CountCodes, &["overlap", "counts"], |d| d.args.amax.data = d.slot(1)),
];

/// The CPU needs no workspace, so there Rust accepts these.
#[rustfmt::skip]
pub const WORKSPACE: &[Fault] = &[
    (Op::Quantize, &["workspace", "3 bytes"], |d| {
        (d.args.amax, d.args.workspace_bytes) = (d.spare(F32, 1, 1), 3);
    }),
    (Op::Amax, &["workspace", "0 bytes"], |d| {
        (d.args.amax.rows, d.args.out.scales.block_rows) = (1, FP8_WHOLE_AXIS);
        d.args.workspace_bytes = 0;
    }),
];

/// What Rust's types rule out.
#[rustfmt::skip]
pub const C_ONLY: &[Fault] = &[
    (Op::Quantize, &["struct_size", "0"], |d| d.args.struct_size = 0),
    (Op::Quantize, &["dtype", "99"], |d| d.args.in_.dtype = 99),
    (Op::Quantize, &["negative", "-6×40"], |d| d.args.in_.rows = -6),
    (Op::Quantize, &["producer", "9"], |d| d.args.producer = 9),
    (Op::Quantize, &["scaling", "-1"], |d| d.args.out.scaling = -1),
    (Op::Quantize, &["block", "1×32"], |d| d.args.out.scales.block_cols = 32),
    (Op::Quantize, &["margin", "-1"], |d| d.args.out.rule.margin = -1),
    (Op::Quantize, &["given", "dynamic"], |d| d.args.out.given = d.slot(5).cast()),
    (Op::Quantize, &["`out`", "`transposed`"], |d| d.args.out = Default::default()),
    (Op::Quantize, &["`up`"], |d| _ = d.silu()),
    (Op::Quantize, &["in_scales", "bf16"], |d| d.args.in_scales = d.row_scales(5, 6)),
    (Op::Quantize, &["indices", "take"], |d| d.args.indices = d.slot(5).cast()),
    (Op::Quantize, &["negative", "-6×40"], |d| d.gather(d.slot(5)).out.codes.rows = -6),
    (Op::Amax, &["block", "2×0"], |d| d.args.out.scales.block_rows = 2),
];
