// Generated from include/fp8.h by `cargo xtask bindgen`. Do not edit.

pub const FP8_ABI_VERSION: i32 = 1;
pub const FP8_WHOLE_AXIS: i64 = 0;
pub const FP8_SPARSE_WORKSPACE_BYTES: i32 = 16;
pub type fp8_status = i32;
pub const FP8_SUCCESS: fp8_status = 0;
/// A shape, dtype, scale, stride, pointer or option breaks a rule.
pub const FP8_ERROR_INVALID_ARGUMENT: fp8_status = 1;
/// The request is well formed, but this GPU or library cannot serve it.
pub const FP8_ERROR_UNSUPPORTED: fp8_status = 2;
/// There is no driver, it is too old, or it has no such GPU.
pub const FP8_ERROR_NO_DEVICE: fp8_status = 3;
pub const FP8_ERROR_OUT_OF_MEMORY: fp8_status = 4;
/// CUDA reported some other failure.
pub const FP8_ERROR_CUDA: fp8_status = 5;
/// The library's state for one GPU. It holds no device memory of its own.
#[repr(C)]
#[derive(Debug)]
pub struct fp8_context {
    _unused: [u8; 0],
}
/// Do not ask the driver whether each pointer lies in memory that this GPU can reach.
pub const FP8_CONTEXT_TRUST_POINTERS: u32 = 1;
/// What the planner knows about a GPU.
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_device_info {
    pub struct_size: usize,
    pub name: [::core::ffi::c_char; 64usize],
    pub sm_count: i32,
    pub sm_clock_khz: i32,
    /// The most shared memory that one block can have.
    pub shared_memory_bytes: i64,
    pub l2_bytes: i64,
    /// The peak bandwidth of device memory, in bytes a second.
    pub memory_bandwidth: i64,
    /// Entry i: how many clusters of i + 1 blocks run at once, at one block to an SM.
    pub resident_clusters: [i32; 8usize],
}
impl Default for fp8_device_info {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type fp8_dtype = i32;
pub const FP8_DTYPE_F32: fp8_dtype = 1;
pub const FP8_DTYPE_F16: fp8_dtype = 2;
pub const FP8_DTYPE_BF16: fp8_dtype = 3;
pub const FP8_DTYPE_E4M3: fp8_dtype = 4;
pub const FP8_DTYPE_E5M2: fp8_dtype = 5;
pub const FP8_DTYPE_E4M3FNUZ: fp8_dtype = 6;
pub const FP8_DTYPE_E5M2FNUZ: fp8_dtype = 7;
/// A row-major matrix. A vector is a matrix of one row. `data` may be NULL if it is empty.
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_matrix {
    pub data: *mut ::core::ffi::c_void,
    pub rows: i64,
    pub cols: i64,
    /// Elements from the start of one row to the next: at least `cols`.
    pub stride: i64,
    pub dtype: fp8_dtype,
}
impl Default for fp8_matrix {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
/** Packed row-major f32 scales, one for each block of a matrix.

 The block is stated, and `rows` and `cols` must agree with it: ceil(size / extent), or 1 along
 a whole axis. Per tensor is {WHOLE, WHOLE}, per row {1, WHOLE}, per column {WHOLE, 1}.*/
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_scales {
    pub data: *mut f32,
    pub rows: i64,
    pub cols: i64,
    pub block_rows: i64,
    pub block_cols: i64,
}
impl Default for fp8_scales {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type fp8_overflow = i32;
/// Magnitudes beyond the largest, infinities too, become the largest. NaN stays NaN.
pub const FP8_OVERFLOW_SATURATE: fp8_overflow = 0;
/// What rounds to beyond the largest becomes an infinity in E5M2, and NaN in the others.
pub const FP8_OVERFLOW_NON_FINITE: fp8_overflow = 1;
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_cast_args {
    pub struct_size: usize,
    /// Of one shape. At most one is FP8.
    pub in_: fp8_matrix,
    pub out: fp8_matrix,
    /// For a cast to FP8. A cast to f16 or bf16 overflows to infinity.
    pub overflow: fp8_overflow,
}
impl Default for fp8_cast_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_amax_args {
    pub struct_size: usize,
    /// f32, f16 or bf16.
    pub in_: fp8_matrix,
    /// f32, f16 or bf16, packed, and shaped like the scales of such blocks. It is overwritten.
    pub out: fp8_matrix,
    pub block_rows: i64,
    pub block_cols: i64,
    /// Scratch memory of fp8_amax_workspace_size() bytes.
    pub workspace: *mut ::core::ffi::c_void,
    pub workspace_bytes: usize,
}
impl Default for fp8_amax_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
/** How an amax becomes a multiplier. With `largest` the format's largest finite value:

 ```text
     m = largest / max(min(amax, max_amax), 1e-12f)
     m = max(min(m * 2^-margin, max_multiplier), FLT_MIN)
     m = m rounded down to a power of two, if `power_of_two`
 ```

 An amax that is NaN or infinite gives NaN, whatever the limits.*/
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct fp8_scale_rule {
    /// Optional limits: finite, and at least FLT_MIN.
    pub max_amax: f32,
    pub max_multiplier: f32,
    /// Powers of two of headroom, from 0 to 64.
    pub margin: i32,
    pub power_of_two: i32,
}
pub type fp8_scaling = i32;
/** m = rule(the block's amax); code = saturate(value \* m); scale = 1 / m. So a NaN or an
 infinity makes the scale and every code of its own block NaN.*/
pub const FP8_SCALING_DYNAMIC: fp8_scaling = 0;
/// The same, with m = rule(given).
pub const FP8_SCALING_GIVEN_AMAX: fp8_scaling = 1;
/// code = saturate(value \* given); scale = 1 / given.
pub const FP8_SCALING_GIVEN_MULTIPLIER: fp8_scaling = 2;
/// code = saturate(value / given); scale = given.
pub const FP8_SCALING_GIVEN_SCALE: fp8_scaling = 3;
/// One quantized result, and how to scale it.
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_quantize_output {
    /// Any FP8 format. fp8_quantize() says when it may be f32, f16 or bf16.
    pub codes: fp8_matrix,
    /** The blocks of `codes`, and where their scales go. `data` may be NULL if a multiplier or a
 scale is given.*/
    pub scales: fp8_scales,
    pub scaling: fp8_scaling,
    /// One f32 for each block, laid out like `scales`. NULL under FP8_SCALING_DYNAMIC.
    pub given: *const f32,
    /// Ignored if a multiplier or a scale is given.
    pub rule: fp8_scale_rule,
}
impl Default for fp8_quantize_output {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
/** What turns a row x of the input into the values to quantize. They stay in f32.

 The norms sum in a fixed but unspecified order, and they and the activations use fast
 approximations, so their values are good to about 1e-5 and not to the bit.*/
pub type fp8_producer = i32;
/// x, or x \* in_scale if the input is FP8.
pub const FP8_PRODUCER_NONE: fp8_producer = 0;
/// (x - mean(x)) / sqrt(variance(x) + epsilon) \* weight + bias
pub const FP8_PRODUCER_LAYER_NORM: fp8_producer = 1;
/// x / sqrt(mean(x^2) + epsilon) \* weight
pub const FP8_PRODUCER_RMS_NORM: fp8_producer = 2;
/// x / (1 + exp(-x)) \* up
pub const FP8_PRODUCER_SILU_MUL: fp8_producer = 3;
/// Row i of the values is row indices\[i\] of the input, or zeros if there is no such row.
pub const FP8_PRODUCER_GATHER: fp8_producer = 4;
/// activation(x) \* up, with FP8_ACTIVATION_GELU and with FP8_ACTIVATION_GELU_TANH.
pub const FP8_PRODUCER_GELU_MUL: fp8_producer = 5;
pub const FP8_PRODUCER_GELU_TANH_MUL: fp8_producer = 6;
/** A field that the producer does not use must be absent. A producer other than NONE needs an
 input that is not FP8, no `transposed`, and scales for the tensor, rows or {1, 128} blocks.*/
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_quantize_args {
    pub struct_size: usize,
    /// f32, f16 or bf16; or any FP8 format with `in_scales`, to requantize.
    pub in_: fp8_matrix,
    pub in_scales: fp8_scales,
    /** At least one of these has codes. Those of `out` have the input's shape, or for a gather any
 number of rows. Those of `transposed` are cols x rows, and its blocks and scales are stated for
 that shape.*/
    pub out: fp8_quantize_output,
    pub transposed: fp8_quantize_output,
    /** Optional: 1 x 1, in f32, f16 or bf16. Overwritten with the amax of all the values, taken
 after the producer and before any multiplier.*/
    pub amax: fp8_matrix,
    pub producer: fp8_producer,
    /// For the norms: finite and positive, or 0 for 1e-5.
    pub epsilon: f32,
    /// Optional, for the norms (`bias` for LayerNorm alone): 1 x cols, in f32, f16 or bf16.
    pub weight: fp8_matrix,
    pub bias: fp8_matrix,
    /** Optional, for RMSNorm, with the input's shape and dtype: x = in + residual, rounded to that
 dtype. `residual_out`, also optional, receives that x, and may be `residual` itself.*/
    pub residual: fp8_matrix,
    pub residual_out: fp8_matrix,
    /// For SiLU-multiply and GELU-multiply, with the input's shape and dtype.
    pub up: fp8_matrix,
    /// For a gather: one for each row of `out.codes`, read on the device.
    pub indices: *const i32,
    /** Scratch memory of fp8_quantize_workspace_size() bytes. It takes none unless `amax` is
 present or a dynamic scale spans the tensor, a column, or a row beside `transposed`.*/
    pub workspace: *mut ::core::ffi::c_void,
    pub workspace_bytes: usize,
}
impl Default for fp8_quantize_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_dequantize_args {
    pub struct_size: usize,
    /// Any FP8 format.
    pub codes: fp8_matrix,
    pub scales: fp8_scales,
    /// f32, f16 or bf16, of the same shape.
    pub out: fp8_matrix,
}
impl Default for fp8_dequantize_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_count_codes_args {
    pub struct_size: usize,
    /// Any FP8 format.
    pub codes: fp8_matrix,
    /// Two counts, overwritten: the codes that are +-0, then those that are +-largest.
    pub counts: *mut u64,
}
impl Default for fp8_count_codes_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type fp8_amax_choice = i32;
pub const FP8_AMAX_CHOICE_MAX: fp8_amax_choice = 0;
pub const FP8_AMAX_CHOICE_MOST_RECENT: fp8_amax_choice = 1;
/// The delayed-scaling state of any number of tensors. Each vector has one f32 for each.
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_update_scales_args {
    pub struct_size: usize,
    /// f32, a row for each tensor, newest first, at least one column. Start it at zero.
    pub history: fp8_matrix,
    /// This step's amax, as fp8_quantize() wrote it.
    pub amax: *const f32,
    /// What to give to the next fp8_quantize(). Start it at one.
    pub multipliers: *mut f32,
    /// Optional: set to 1 / multiplier whenever the multiplier is set.
    pub scales: *mut f32,
    /// Optional: one flag, set to 1 if any amax is NaN or infinite. Only the caller clears it.
    pub non_finite: *mut u32,
    /// The FP8 format that the multipliers are for.
    pub dtype: fp8_dtype,
    pub choice: fp8_amax_choice,
    pub rule: fp8_scale_rule,
}
impl Default for fp8_update_scales_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
/** The forward pass fuses a producer with its cast, so the backward pass computes its values again.

 Every input is M x N, not empty, and in the same dtype: f16 or bf16. N and the strides are
 multiples of 8, and data is aligned to 16 bytes, or 8 for `grads`. Outputs are E4M3 or E5M2,
 under FP8_SCALING_DYNAMIC, with scales for the tensor, for rows or for blocks of {1, 128}.*/
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_quantize_backward_args {
    pub struct_size: usize,
    /// FP8_PRODUCER_RMS_NORM or FP8_PRODUCER_SILU_MUL. Fields that it does not use are absent.
    pub producer: fp8_producer,
    pub in_: fp8_matrix,
    /** For RMSNorm: the values are in \* inverse_rms\[row\] \* weight. `weight` is optional, and 1 x N in
 f32, f16 or bf16.*/
    pub inverse_rms: *const f32,
    pub weight: fp8_matrix,
    /// For SiLU-multiply: `grad` is the gradient of the values.
    pub up: fp8_matrix,
    pub grad: fp8_matrix,
    /// N x M: the transpose of the values.
    pub transposed: fp8_quantize_output,
    /// For SiLU-multiply: the gradients of `in` and of `up`, and their transposes.
    pub grads: [fp8_quantize_output; 2usize],
    pub transposed_grads: [fp8_quantize_output; 2usize],
    /// Scratch memory of as many bytes as the scales of all outputs together.
    pub workspace: *mut ::core::ffi::c_void,
    pub workspace_bytes: usize,
}
impl Default for fp8_quantize_backward_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_column_sums_args {
    pub struct_size: usize,
    /// f32, f16 or bf16.
    pub in_: fp8_matrix,
    /// 1 x cols, in f32, f16 or bf16.
    pub out: fp8_matrix,
    /// Non-zero to add the sums to what `out` holds, in f32, and round once.
    pub add_to_output: i32,
    /// Scratch memory of fp8_column_sums_workspace_size() bytes, aligned to 16.
    pub workspace: *mut ::core::ffi::c_void,
    pub workspace_bytes: usize,
}
impl Default for fp8_column_sums_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_combine_rows_args {
    pub struct_size: usize,
    /// R x N, in f32, f16 or bf16.
    pub rows: fp8_matrix,
    /// T x J, in f32, f16 or bf16.
    pub weights: fp8_matrix,
    /// T x J, with `indices_stride` elements from the start of one row to the next.
    pub indices: *const i32,
    pub indices_stride: i64,
    /// T x N, in f32, f16 or bf16.
    pub out: fp8_matrix,
    /// Non-zero to start each sum from what `out` holds.
    pub add_to_output: i32,
}
impl Default for fp8_combine_rows_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_copy_args {
    pub struct_size: usize,
    /// Of one dtype, which may be any.
    pub in_: fp8_matrix,
    pub out: fp8_matrix,
}
impl Default for fp8_copy_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_write_rows_args {
    pub struct_size: usize,
    /// Any dtype. It has a row for each index, or a single row for them all.
    pub in_: fp8_matrix,
    /// The dtype and the columns of `in`.
    pub out: fp8_matrix,
    /// The row of `out` that each row goes to. One that is named twice receives a mix of the two.
    pub indices: *const i32,
    pub index_count: i64,
}
impl Default for fp8_write_rows_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_route_args {
    pub struct_size: usize,
    /** The ids of the experts that each token has chosen: `tokens` x `choices_per_token` integers,
 signed or not, of `choice_bytes` = 4 or 8. Rows start `choices_stride` elements apart.*/
    pub choices: *const ::core::ffi::c_void,
    pub tokens: i64,
    pub choices_per_token: i64,
    pub choices_stride: i64,
    pub choice_bytes: i32,
    /** Group i is the expert with id `first_expert` + i. Choices of any other id are dropped. The
 sum of these two, like the number of choices, is less than 2^31.*/
    pub first_expert: i64,
    pub count: i64,
    /// `count` values: the row at which each group ends.
    pub offsets: *mut i32,
    /// Packed, with one for each choice: its row, or -1 if it was dropped.
    pub rows: *mut i32,
    /// Optional, with as many: the token of each row, or -1 from the last offset on.
    pub row_tokens: *mut i32,
}
impl Default for fp8_route_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_quantize_scatter_args {
    pub struct_size: usize,
    /// T x N, in f32, f16 or bf16.
    pub in_: fp8_matrix,
    /** Packed, T x `indices_per_row`: the rows of `codes` that each row of `in` goes to. A row that
 is named twice receives a mix of the two. One that is not named is left as it was.*/
    pub indices: *const i32,
    pub indices_per_row: i64,
    /// R x N, in any FP8 format, with scales for rows or for blocks of {1, 128}.
    pub codes: fp8_matrix,
    pub scales: fp8_scales,
    pub rule: fp8_scale_rule,
}
impl Default for fp8_quantize_scatter_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
/** The values are R x C, and each of their `count` groups of rows is quantized by itself.

 With `offsets`     `transposed_codes` has C rows, in the padded layout. Its scales are
                    (count \* C) x 1, for the rows of each group in turn, or are for its blocks of
                    {1, 128}. Rows from the last offset on are neither read nor written.
 Without            The values are a stack of matrices of N = R / count rows. `transposed_codes`
                    is the stack of their transposes, (count \* C) x N. Both outputs may also have
                    blocks of {128, 128}. The scales of each are a stack of those of its matrices.*/
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_quantize_grouped_args {
    pub struct_size: usize,
    /// f32, f16 or bf16.
    pub in_: fp8_matrix,
    /// Optional: makes the values `index_count` rows of `in`, as FP8_PRODUCER_GATHER does.
    pub indices: *const i32,
    pub index_count: i64,
    pub count: i64,
    pub offsets: *const i32,
    /** At least one output has codes, in any FP8 format. `codes` is R x C. Scales are for rows, or
 for blocks of {1, 128}.*/
    pub codes: fp8_matrix,
    pub scales: fp8_scales,
    pub transposed_codes: fp8_matrix,
    pub transposed_scales: fp8_scales,
    pub rule: fp8_scale_rule,
    /// Scratch memory of fp8_quantize_grouped_workspace_size() bytes.
    pub workspace: *mut ::core::ffi::c_void,
    pub workspace_bytes: usize,
}
impl Default for fp8_quantize_grouped_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_pad_groups_args {
    pub struct_size: usize,
    /// C x R, in any FP8 format. `offsets` divides its columns.
    pub in_: fp8_matrix,
    pub count: i64,
    pub offsets: *const i32,
    /// C rows of that format, in the padded layout.
    pub out: fp8_matrix,
}
impl Default for fp8_pad_groups_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_combine_rows_backward_args {
    pub struct_size: usize,
    /// As they were given to fp8_combine_rows().
    pub rows: fp8_matrix,
    pub weights: fp8_matrix,
    pub indices: *const i32,
    pub indices_stride: i64,
    /// T x N, in the dtype of `rows`.
    pub grad_out: fp8_matrix,
    /** Optional, like `rows`: grad_rows\[indices\[t\]\[j\]\] = weights\[t\]\[j\] \* grad_out\[t\]. A row that is
 named twice receives a mix of the two. One that is not named is left as it was.*/
    pub grad_rows: fp8_matrix,
    /** Optional, T x J, in f32, f16 or bf16: the dot product of grad_out\[t\] and rows\[indices\[t\]\[j\]\],
 summed in f32 in a fixed order. It is 0 for an index that is out of range.*/
    pub grad_weights: fp8_matrix,
}
impl Default for fp8_combine_rows_backward_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type fp8_accumulation = i32;
/// The tensor cores' accumulators are promoted to f32 after at most 128 products.
pub const FP8_ACCUMULATION_PRECISE: fp8_accumulation = 0;
/// The tensor cores accumulate over all of K, in fewer bits than f32. The error grows with K.
pub const FP8_ACCUMULATION_FAST: fp8_accumulation = 1;
/// Accept a K that is not a multiple of 16, as if it were padded with zeros.
pub const FP8_GEMM_PAD_K: u32 = 1;
/// Add the result to what `out` holds, in f32, and round once. Not for FP8 output.
pub const FP8_GEMM_ADD_TO_OUTPUT: u32 = 2;
/// Use only plans under which a row's bits depend neither on M nor on its position.
pub const FP8_GEMM_BATCH_INVARIANT: u32 = 4;
/// Turn programmatic dependent launch (PDL) off. Results are the same.
pub const FP8_GEMM_NO_OVERLAP: u32 = 8;
/// Marks the fp8_gemm_problem of an fp8_gated_gemm(), whose `n` is still the rows of `b`.
pub const FP8_GEMM_GATED: u32 = 16;
/// The `offsets` of the batch divide K, as in the weight gradient of experts.
pub const FP8_GEMM_GROUPS_ALONG_K: u32 = 32;
/** A kernel and a way to spread it over the GPU.

 Plans are constants of the library: they are never freed, and belong to no context. A plan
 serves every shape, given the dtypes, scales, accumulation and sparsity that it was made for.
 Hopper, Ampere and the other GPUs each have plans of their own.*/
#[repr(C)]
#[derive(Debug)]
pub struct fp8_gemm_plan {
    _unused: [u8; 0],
}
/** Many GEMMs in one launch. The matrices of fp8_gemm_args describe the first.

 Batched    Neither `offsets` nor `counts` is given. Every GEMM has M rows.
 Masked     GEMM i computes only its first counts\[i\] rows, clamped to between 0 and M.
 Contiguous `a`, `a_scales` and `out` hold the rows of all the GEMMs, and their strides here are
            0. GEMM i ends at row offsets\[i\], and starts where the one before it ends. An offset
            is clamped to between that start and M, so one that is less than the offset before
            it makes its GEMM empty.

 Along K    With FP8_GEMM_GROUPS_ALONG_K, `offsets` divides T values of K among the GEMMs, and is
            clamped in the same way, to T. `a` and `b` have T + 128 \* count columns, and their
            strides here are 0. The values from `start` to `end` of GEMM i lie from column
            128 \* (start / 128 + i) on, followed by zeros up to a multiple of 128. No other
            column is read. Each GEMM has an output of its own, which for an empty one is the
            bias or zeros. The scales are per tensor or per row, with a stride here, or in blocks
            of {1, 128} on both sides, with none.

 Rows of `out` that belong to no GEMM are left as they were. If another stream writes `offsets` or
 `counts` while the kernel runs, the values in `out` are unspecified, and nothing else is harmed.*/
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_gemm_batch {
    pub struct_size: usize,
    pub count: i64,
    /** Elements from one GEMM's matrix to the next one's. An input with a stride of 0 is shared.
 Those of `a` and `b` span a multiple of 16 bytes. No two outputs overlap.*/
    pub a_stride: i64,
    pub b_stride: i64,
    pub a_scales_stride: i64,
    pub b_scales_stride: i64,
    pub bias_stride: i64,
    pub out_stride: i64,
    /// At most one of these: `count` values, which the kernel reads on the device.
    pub offsets: *const i32,
    pub counts: *const i32,
    /// Optional, beside either: the rows of an average GEMM. It only guides the planner.
    pub expected_rows: i64,
}
impl Default for fp8_gemm_batch {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
/// out\[M,N\] = (a\[M,K\] \* b\[N,K\]^T) \* (a_scale \* b_scale) + bias
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_gemm_args {
    pub struct_size: usize,
    /** E4M3 or E5M2. Each row starts at a multiple of 16 bytes. For a weight-only GEMM, `a` is f16
 or bf16 and `a_scales` is all zeros; `b` is then decoded in registers, and accumulated in f32.*/
    pub a: fp8_matrix,
    pub b: fp8_matrix,
    /** Per tensor or per row, independently. Or `a` in blocks of {1, 128}, and `b` in blocks of
 {1, 128} or {128, 128}, and in a weight-only GEMM `b` alone in blocks of {128, 128}. Each 128
 values of K are then scaled as they are promoted to f32, whatever `accumulation` says. Block
 scales are fastest if they are aligned to 16 bytes and K is a multiple of 512.*/
    pub a_scales: fp8_scales,
    pub b_scales: fp8_scales,
    /// Optional: 1 x N, in f32, f16 or bf16.
    pub bias: fp8_matrix,
    /// f32, f16, bf16, E4M3 or E5M2, at any stride. It overlaps no input.
    pub out: fp8_matrix,
    /// Optional, for FP8 output: one f32 that multiplies the result before it saturates.
    pub out_multiplier: *const f32,
    /// Optional: receives the largest magnitude of the result, before the multiplier.
    pub out_amax: *mut f32,
    pub accumulation: fp8_accumulation,
    /// FP8_GEMM_\* flags.
    pub flags: u32,
    /// Optional: the most SMs to occupy. A limit also turns PDL off.
    pub sm_limit: i32,
    /// Optional: overrides the planner's choice.
    pub plan: *const fp8_gemm_plan,
    /// Scratch memory of fp8_gemm_workspace_size() bytes.
    pub workspace: *mut ::core::ffi::c_void,
    pub workspace_bytes: usize,
    /// Optional: makes this a batched or a grouped GEMM.
    pub batch: *const fp8_gemm_batch,
}
impl Default for fp8_gemm_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type fp8_activation = i32;
/// x / (1 + exp(-x))
pub const FP8_ACTIVATION_SILU: fp8_activation = 1;
/// x \* (1 + erf(x / sqrt(2))) / 2
pub const FP8_ACTIVATION_GELU: fp8_activation = 2;
/// x \* (1 + tanh(sqrt(2 / pi) \* (x + 0.044715 \* x^3))) / 2
pub const FP8_ACTIVATION_GELU_TANH: fp8_activation = 3;
/// The epilogue of a gated GEMM. The activations use fast approximations, good to about 1e-5.
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_gate {
    pub struct_size: usize,
    pub activation: fp8_activation,
    /** For FP8 output, and otherwise all zeros: where its scales go, in blocks of {1, 128}. They are
 found as under FP8_SCALING_DYNAMIC, with `rule`.*/
    pub out_scales: fp8_scales,
    /// In a batch, the elements from one GEMM's scales to the next one's. It is 0 with `offsets`.
    pub out_scales_stride: i64,
    pub rule: fp8_scale_rule,
}
impl Default for fp8_gate {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
/// Which scales a GEMM has.
pub type fp8_gemm_scaling = i32;
/// Each operand has one for the tensor, one for each row, or none.
pub const FP8_GEMM_SCALING_ROWS: fp8_gemm_scaling = 0;
/// `b` in blocks of {128, 128}, and `a` in blocks of {1, 128} or with none.
pub const FP8_GEMM_SCALING_BLOCKS: fp8_gemm_scaling = 1;
/// Both in blocks of {1, 128}.
pub const FP8_GEMM_SCALING_GROUPS: fp8_gemm_scaling = 2;
/// All that the choice of a plan depends on. The fields mean what they do in fp8_gemm_args.
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct fp8_gemm_problem {
    pub struct_size: usize,
    pub m: i64,
    pub n: i64,
    pub k: i64,
    pub a_dtype: fp8_dtype,
    pub b_dtype: fp8_dtype,
    pub out_dtype: fp8_dtype,
    pub accumulation: fp8_accumulation,
    pub flags: u32,
    pub sm_limit: i32,
    /// Non-zero for fp8_sparse_gemm().
    pub sparse: i32,
    pub scaling: fp8_gemm_scaling,
    /// The `count` of a batch, or 0 without one.
    pub batches: i64,
    /** Non-zero for a batch with `offsets` or `counts`. `m` is then the rows of an average GEMM, or
 with groups along K, `k` is an average GEMM's.*/
    pub grouped: i32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_sparse_prune_args {
    pub struct_size: usize,
    /// Any dtype. The columns are a multiple of 4.
    pub in_: fp8_matrix,
    /// Optional: f32, f16 or bf16, shaped like `in`. By default, the magnitudes of `in`.
    pub scores: fp8_matrix,
    /// The shape and dtype of `in`. It overlaps no input.
    pub out: fp8_matrix,
}
impl Default for fp8_sparse_prune_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_sparse_check_args {
    pub struct_size: usize,
    /// Any dtype. The columns are a multiple of 4.
    pub in_: fp8_matrix,
    pub workspace: *mut ::core::ffi::c_void,
    pub workspace_bytes: usize,
}
impl Default for fp8_sparse_check_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_sparse_packing_args {
    pub struct_size: usize,
    /// The codes, at any stride.
    pub dense: fp8_matrix,
    /// Exactly fp8_sparse_packed_size() bytes, aligned to 16.
    pub packed: *mut ::core::ffi::c_void,
    pub packed_bytes: usize,
    /// Only fp8_sparse_compress() needs one.
    pub workspace: *mut ::core::ffi::c_void,
    pub workspace_bytes: usize,
}
impl Default for fp8_sparse_packing_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
/// An N x K matrix in the packed layout and in the portable form.
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct fp8_sparse_portable_args {
    pub struct_size: usize,
    /// N x K/2: the two kept codes of each group, in order.
    pub values: fp8_matrix,
    /// N x K/8 bytes: a bit for each column, the lowest first. Each group has two set.
    pub bitmask: *mut u8,
    pub bitmask_rows: i64,
    pub bitmask_cols: i64,
    pub bitmask_stride: i64,
    /// Exactly fp8_sparse_packed_size() bytes, aligned to 16.
    pub packed: *mut ::core::ffi::c_void,
    pub packed_bytes: usize,
    /// Only fp8_sparse_from_portable() needs one.
    pub workspace: *mut ::core::ffi::c_void,
    pub workspace_bytes: usize,
}
impl Default for fp8_sparse_portable_args {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[cfg(feature = "cuda")]
unsafe extern "C" {
    /// The library's version, as "major.minor.patch".
    pub fn fp8_version() -> *const ::core::ffi::c_char;
    /// The FP8_ABI_VERSION that the library was built with.
    pub fn fp8_abi_version() -> i32;
    /// The message of this thread's latest failure, valid until its next one. Never NULL.
    pub fn fp8_last_error() -> *const ::core::ffi::c_char;
    /** Opens the GPU with ordinal `device`, which fails if it is older than Ampere or this build has no
 code for it. `flags` are FP8_CONTEXT_\*.

 Pass FP8_ABI_VERSION as `abi_version`. A library of another version answers
 FP8_ERROR_UNSUPPORTED and names both, so this signature is the same in every version.*/
    pub fn fp8_context_create(
        abi_version: i32,
        device: i32,
        flags: u32,
        context: *mut *mut fp8_context,
    ) -> fp8_status;
    /** Frees a context that no other thread is using, or does nothing given NULL. Work and graphs made
 with it stay valid.*/
    pub fn fp8_context_destroy(context: *mut fp8_context);
    /// Loads every kernel now, so that no later call or capture pays for it. May synchronize.
    pub fn fp8_context_warm_up(context: *mut fp8_context) -> fp8_status;
    /// The GPU's compute capability as major \* 10 + minor, such as 90 for Hopper. 0 given NULL.
    pub fn fp8_context_compute_capability(context: *const fp8_context) -> i32;
    /// Fills `info`, whose `struct_size` the caller has set.
    pub fn fp8_context_device_info(
        context: *const fp8_context,
        info: *mut fp8_device_info,
    ) -> fp8_status;
    /// Converts to or from FP8 with no scale, or between f32, f16 and bf16, rounding once.
    pub fn fp8_cast(
        context: *mut fp8_context,
        args: *const fp8_cast_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Finds the amax of each block. FP8_SCALING_GIVEN_AMAX takes it from there.
    pub fn fp8_amax(
        context: *mut fp8_context,
        args: *const fp8_amax_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// The scratch memory that fp8_amax() needs for these arguments.
    pub fn fp8_amax_workspace_size(
        args: *const fp8_amax_args,
        bytes: *mut usize,
    ) -> fp8_status;
    /** Produces values, scales them and casts them to FP8, in one orientation or both.

 The scales of an empty matrix are still written, where it has any.

 To get the values themselves, as an embedding or a weight-only GEMM needs them, give `out.codes`
 the dtype f32, f16 or bf16, and leave the rest of `out` zero. They are rounded once. The input is
 then not FP8, and there is no `transposed` and no `amax`.*/
    pub fn fp8_quantize(
        context: *mut fp8_context,
        args: *const fp8_quantize_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// The scratch memory that fp8_quantize() needs for these arguments.
    pub fn fp8_quantize_workspace_size(
        args: *const fp8_quantize_args,
        bytes: *mut usize,
    ) -> fp8_status;
    /** fp8_quantize() of an input whose rows each hold `heads` heads of D values, such as the keys
 among the columns of a fused projection. A norm, or a scale for each row, then covers one head.

 `in` and `up` are T x (heads \* D), and not FP8. The other arguments, and the size of the
 workspace, are those for an input of (T \* heads) x D. There is no gather, no `residual` and no
 `transposed`, and scales are for the tensor, rows or {1, 128} blocks.*/
    pub fn fp8_quantize_heads(
        context: *mut fp8_context,
        args: *const fp8_quantize_args,
        heads: i64,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// out = code \* scale in f32, then rounded to the output's dtype.
    pub fn fp8_dequantize(
        context: *mut fp8_context,
        args: *const fp8_dequantize_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Counts the codes at each end of the format's range, to show underflow and saturation.
    pub fn fp8_count_codes(
        context: *mut fp8_context,
        args: *const fp8_count_codes_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /** Ends a step of delayed scaling.

 Each history moves one place to the right and takes |amax| at the front. The multiplier becomes
 rule(the history's amax), or rule(|amax|) for MOST_RECENT. An amax that is zero, NaN or infinite
 leaves its tensor's history, multiplier and scale as they were.*/
    pub fn fp8_update_scales(
        context: *mut fp8_context,
        args: *const fp8_update_scales_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Quantizes what the backward pass of a norm or an activation hands to its GEMMs.
    pub fn fp8_quantize_backward(
        context: *mut fp8_context,
        args: *const fp8_quantize_backward_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Sums the rows in f32, in an order that depends on the shape alone. No rows give zeros.
    pub fn fp8_column_sums(
        context: *mut fp8_context,
        args: *const fp8_column_sums_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// At most 512 KiB. It reads only the shape of `in`, needs no GPU, and also serves fewer rows.
    pub fn fp8_column_sums_workspace_size(
        args: *const fp8_column_sums_args,
        bytes: *mut usize,
    ) -> fp8_status;
    /** out\[t\] = the sum over j of weights\[t\]\[j\] \* rows\[indices\[t\]\[j\]\].

 Each term is one fused multiply-add in f32, in the order of j.*/
    pub fn fp8_combine_rows(
        context: *mut fp8_context,
        args: *const fp8_combine_rows_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Copies bit for bit, between matrices of one shape.
    pub fn fp8_copy(
        context: *mut fp8_context,
        args: *const fp8_copy_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Transposes bit for bit. For a scaled matrix, transpose the scales too, and swap their block.
    pub fn fp8_transpose(
        context: *mut fp8_context,
        args: *const fp8_copy_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// out\[indices\[i\]\] = in\[i\], bit for bit, such as new keys into their slots of a cache.
    pub fn fp8_write_rows(
        context: *mut fp8_context,
        args: *const fp8_write_rows_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Sorts the choices by expert, and gives each one a row. The sort is stable.
    pub fn fp8_route(
        context: *mut fp8_context,
        args: *const fp8_route_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Quantizes each row once, and writes its codes and scales to several rows.
    pub fn fp8_quantize_scatter(
        context: *mut fp8_context,
        args: *const fp8_quantize_scatter_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Quantizes groups of rows, or a stack of matrices, in one orientation or both.
    pub fn fp8_quantize_grouped(
        context: *mut fp8_context,
        args: *const fp8_quantize_grouped_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /** The scratch memory that fp8_quantize_grouped() needs for `count` groups in values of
 `rows` x `cols`, or of fewer rows. Needs no GPU.*/
    pub fn fp8_quantize_grouped_workspace_size(
        rows: i64,
        cols: i64,
        count: i64,
        bytes: *mut usize,
    ) -> fp8_status;
    /// Copies groups of columns into the padded layout, bit for bit.
    pub fn fp8_pad_groups(
        context: *mut fp8_context,
        args: *const fp8_pad_groups_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// The gradients of fp8_combine_rows(), for indices that are distinct, as fp8_route()'s are.
    pub fn fp8_combine_rows_backward(
        context: *mut fp8_context,
        args: *const fp8_combine_rows_backward_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Multiplies on the tensor cores.
    pub fn fp8_gemm(
        context: *mut fp8_context,
        args: *const fp8_gemm_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /** out\[M,H\] = activation(y\[:, :H\]) \* y\[:, H:\], where y\[M,2H\] is what fp8_gemm() would give in f32.

 So `b`, its scales and `bias` hold the H rows of a gate projection, then those of an up
 projection. With blocks of {128, 128}, H is a multiple of 128. Both operands are E4M3, and `b` is
 not in blocks of {1, 128}. There is no `out_multiplier`, no `out_amax` and no adding to the
 output. A batch is allowed, unless its groups lie along K.

 Its tiles are large. With few rows and a narrow `b`, fp8_gemm() and fp8_quantize() are faster.*/
    pub fn fp8_gated_gemm(
        context: *mut fp8_context,
        args: *const fp8_gemm_args,
        gate: *const fp8_gate,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /** Fails, naming the value, if fp8_gemm() would clamp any of the `offsets` or `counts` of
 `args->batch`. Multiplies nothing. Synchronizes, and is refused during a capture.*/
    pub fn fp8_gemm_check_groups(
        context: *mut fp8_context,
        args: *const fp8_gemm_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /** Decodes, then multiplies in f32, slowly. It takes any K, alignment and FP8 operand format,
 and ignores `accumulation`, `sm_limit` and `plan`.*/
    pub fn fp8_gemm_reference(
        context: *mut fp8_context,
        args: *const fp8_gemm_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /** out = a \* b^T + bias, for a layer that stays out of FP8, such as a model's head or a router.

 `a` and `b` have one dtype, which like that of `out` is f32, f16 or bf16. There are no scales,
 no `out_multiplier`, no `out_amax` and no `batch`. It accumulates in f32, is always batch
 invariant, needs no workspace, and ignores `accumulation` and `plan`.

 It takes any K and alignment, and is made for few rows: it uses the tensor cores for f16 and bf16
 if K and the strides are multiples of 8, and `a` and `b` are aligned to 16 bytes.*/
    pub fn fp8_unquantized_gemm(
        context: *mut fp8_context,
        args: *const fp8_gemm_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /** Checks a call's arguments as the call would, and fills `problem`, whose `struct_size` the caller
 has set. Needs no GPU, and reads no data.

 For fp8_gemm(), `gate` is NULL and `packed_bytes` is 0. For fp8_gated_gemm() or
 fp8_sparse_gemm(), give the one that it takes.*/
    pub fn fp8_gemm_problem_of(
        args: *const fp8_gemm_args,
        gate: *const fp8_gate,
        packed_bytes: usize,
        problem: *mut fp8_gemm_problem,
    ) -> fp8_status;
    /** A workspace size that serves every plan and every M up to `problem->m`: at most 32 MiB.

 Today's kernels need none, so it is 0.*/
    pub fn fp8_gemm_workspace_size(
        problem: *const fp8_gemm_problem,
        bytes: *mut usize,
    ) -> fp8_status;
    /** Lists the plans that serve a problem, by rising estimated time. Needs no GPU.

 The first is the one that a GEMM uses by default. Writes the first `capacity` to `plans`, and
 how many there are in all to `count`. It fails, and says why, if the problem is not supported.
 The plans are those of the GPU that fp8_context_device_info() described. Any other `device` is
 taken for a Hopper.*/
    pub fn fp8_gemm_list_plans(
        device: *const fp8_device_info,
        problem: *const fp8_gemm_problem,
        plans: *mut *const fp8_gemm_plan,
        capacity: usize,
        count: *mut usize,
    ) -> fp8_status;
    /// A plan's unique name, or "" given NULL. Names may change between versions of the library.
    pub fn fp8_gemm_plan_name(plan: *const fp8_gemm_plan) -> *const ::core::ffi::c_char;
    /// The plan with this name.
    pub fn fp8_gemm_find_plan(
        name: *const ::core::ffi::c_char,
        plan: *mut *const fp8_gemm_plan,
    ) -> fp8_status;
    /** Keeps the two values of each group that score highest, and zeroes the others.

 NaN scores above everything. A tie goes to the lower column.*/
    pub fn fp8_sparse_prune(
        context: *mut fp8_context,
        args: *const fp8_sparse_prune_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /** Finds the first group that has more than two non-zeros. Synchronizes.

 `row` and `col` are on the host. They receive where the group starts, or -1 if there is none.*/
    pub fn fp8_sparse_check(
        context: *mut fp8_context,
        args: *const fp8_sparse_check_args,
        row: *mut i64,
        col: *mut i64,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// The bytes that a rows x cols matrix takes in the packed layout. Needs no GPU.
    pub fn fp8_sparse_packed_size(rows: i64, cols: i64, bytes: *mut usize) -> fp8_status;
    /// Packs `dense`. A group with more than two non-zeros is an error that names it. Synchronizes.
    pub fn fp8_sparse_compress(
        context: *mut fp8_context,
        args: *const fp8_sparse_packing_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// fp8_sparse_prune() by magnitude, then fp8_sparse_compress(), in one pass that can be captured.
    pub fn fp8_sparse_prune_and_compress(
        context: *mut fp8_context,
        args: *const fp8_sparse_packing_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Unpacks into `dense`.
    pub fn fp8_sparse_decompress(
        context: *mut fp8_context,
        args: *const fp8_sparse_packing_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Writes `packed`. A group without exactly two bits is an error that names it. Synchronizes.
    pub fn fp8_sparse_from_portable(
        context: *mut fp8_context,
        args: *const fp8_sparse_portable_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /// Writes `values` and `bitmask`.
    pub fn fp8_sparse_to_portable(
        context: *mut fp8_context,
        args: *const fp8_sparse_portable_args,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
    /** fp8_gemm() with a packed 2:4 sparse `b`. K is a multiple of 32, `a` is FP8, the scales are per
 tensor or per row, and there is no `batch`.

 `args->b.data` points to packed bytes that this library wrote, and `packed_bytes` is their
 count. The other fields of `b` describe the matrix that was packed, and its stride is ignored.*/
    pub fn fp8_sparse_gemm(
        context: *mut fp8_context,
        args: *const fp8_gemm_args,
        packed_bytes: usize,
        stream: *mut ::core::ffi::c_void,
    ) -> fp8_status;
}
