//! A call described in the terms of the C API, which can be made through either API.

use fp8_ops::plumbing::{Launch, ffi, raw_dtype};
use fp8_ops::{
    DType, Device, Granularity, Overflow, QuantizeOptions, Result, ScaleRule, ScaledTensorMut,
    ScaledTensorRef, Scaling, Source, TensorMut, TensorRef, Workspace, amax_into, cast_into,
    count_codes_into, dequantize_into, quantize_into,
};
use fp8_sys::*;
use fp8_tests::HIGH_PRECISION;

use crate::quantize::{FORMATS, GRANULARITIES};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Quantize,
    /// From `in_` to `out.codes`.
    Cast,
    /// From `in_` to `amax`, in the blocks of `out.scales`.
    Amax,
    /// From `in_` and `in_scales` to `out.codes`.
    Dequantize,
    /// From `in_` to the memory of `amax`.
    CountCodes,
}

/// Ops other than `Quantize` reuse the fields of its arguments, as [`Op`] describes.
///
/// Each pointer is null or lies in the test's own memory, with room for any size that is accepted.
pub struct Call<'a> {
    pub device: &'a Device,
    pub op: Op,
    pub args: fp8_quantize_args,
}

impl<'a> Call<'a> {
    /// On the CPU the context is null, which the C API notices last.
    pub fn through_c(&self) -> Result<()> {
        let queue = self.device.default_stream();
        let context = Launch::on(&queue).map_or(std::ptr::null_mut(), Launch::context);
        let stream = queue.as_raw();
        let fp8_quantize_args {
            in_,
            in_scales,
            out,
            amax,
            workspace,
            workspace_bytes,
            ..
        } = self.args;
        let cast = fp8_cast_args {
            struct_size: size_of::<fp8_cast_args>(),
            in_,
            out: out.codes,
            overflow: 0,
        };
        let amax_args = fp8_amax_args {
            struct_size: size_of::<fp8_amax_args>(),
            in_,
            out: amax,
            block_rows: out.scales.block_rows,
            block_cols: out.scales.block_cols,
            workspace,
            workspace_bytes,
        };
        let dequantize = fp8_dequantize_args {
            struct_size: size_of::<fp8_dequantize_args>(),
            codes: in_,
            scales: in_scales,
            out: out.codes,
        };
        let count = fp8_count_codes_args {
            struct_size: size_of::<fp8_count_codes_args>(),
            codes: in_,
            counts: amax.data.cast(),
        };
        // SAFETY: see `Call`.
        unsafe {
            match self.op {
                Op::Quantize => ffi!(fp8_quantize(context, &self.args, stream)),
                Op::Cast => ffi!(fp8_cast(context, &cast, stream)),
                Op::Amax => ffi!(fp8_amax(context, &amax_args, stream)),
                Op::Dequantize => ffi!(fp8_dequantize(context, &dequantize, stream)),
                Op::CountCodes => ffi!(fp8_count_codes(context, &count, stream)),
            }
        }
    }

    pub fn through_rust(&self) -> Result<()> {
        let (args, stream) = (&self.args, &self.device.default_stream());
        // SAFETY: see `Call`.
        let workspace = &mut unsafe {
            Workspace::from_raw_parts(self.device, args.workspace, args.workspace_bytes)
        }?;
        let x = self.input(args.in_)?;
        match self.op {
            Op::Quantize => {
                let (out, scaling) = self.target(args.out)?;
                quantize_into(
                    stream,
                    self.source()?,
                    self.options()?.scaling(scaling),
                    out,
                    workspace,
                )
            }
            Op::Cast => cast_into(stream, x, Overflow::Saturate, self.output(args.out.codes)?),
            Op::Amax => amax_into(
                stream,
                x,
                granularity(args.out.scales),
                self.output(args.amax)?,
                workspace,
            ),
            Op::Dequantize => {
                dequantize_into(stream, self.scaled_input()?, self.output(args.out.codes)?)
            }
            Op::CountCodes => {
                // SAFETY: see `Call`.
                let counts = unsafe {
                    TensorMut::from_raw_parts(self.device, args.amax.data, DType::U64, [2], 2)
                };
                count_codes_into(stream, x, counts?)
            }
        }
    }

    fn input(&self, matrix: fp8_matrix) -> Result<TensorRef<'a>> {
        let (dtype, shape, stride) = layout(matrix);
        // SAFETY: see `Call`.
        unsafe { TensorRef::from_raw_parts(self.device, matrix.data, dtype, shape, stride) }
    }

    fn output(&self, matrix: fp8_matrix) -> Result<TensorMut<'a>> {
        let (dtype, shape, stride) = layout(matrix);
        // SAFETY: see `Call`. An op refuses views that overlap before it touches them.
        unsafe { TensorMut::from_raw_parts(self.device, matrix.data, dtype, shape, stride) }
    }

    fn optional(&self, matrix: fp8_matrix) -> Result<Option<TensorRef<'a>>> {
        (matrix.dtype != 0).then(|| self.input(matrix)).transpose()
    }

    fn scaled_input(&self) -> Result<ScaledTensorRef<'a>> {
        let scales = self.args.in_scales;
        ScaledTensorRef::from_parts(
            self.input(self.args.in_)?,
            self.input(as_matrix(scales))?,
            granularity(scales),
            DType::F32,
        )
    }

    fn source(&self) -> Result<Source<'a>> {
        let (args, x) = (&self.args, self.input(self.args.in_)?);
        let mut source = match args.producer {
            FP8_PRODUCER_LAYER_NORM => Source::layer_norm(x),
            FP8_PRODUCER_RMS_NORM => Source::rms_norm(x),
            FP8_PRODUCER_SILU_MUL => Source::silu_mul(x, self.input(args.up)?),
            FP8_PRODUCER_GATHER => {
                let (data, rows) = (args.indices.cast(), args.out.codes.rows as usize);
                // SAFETY: see `Call`.
                let indices = unsafe {
                    TensorRef::from_raw_parts(self.device, data, DType::I32, [rows], rows)
                };
                Source::gather(x, indices?)
            }
            _ if args.in_scales.data.is_null() => x.into(),
            _ => self.scaled_input()?.into(),
        };
        source = nonzero(args.epsilon)
            .into_iter()
            .fold(source, Source::epsilon);
        source = self
            .optional(args.weight)?
            .into_iter()
            .fold(source, Source::weight);
        source = self
            .optional(args.bias)?
            .into_iter()
            .fold(source, Source::bias);
        Ok(self
            .optional(args.residual)?
            .into_iter()
            .fold(source, Source::residual))
    }

    fn options(&self) -> Result<QuantizeOptions<'a>> {
        let (args, mut options) = (&self.args, QuantizeOptions::new());
        if args.amax.dtype != 0 {
            options = options.amax_out(self.output(args.amax)?);
        }
        if args.residual_out.dtype != 0 {
            options = options.residual_out(self.output(args.residual_out)?);
        }
        if args.transposed.codes.dtype != 0 {
            let (out, scaling) = self.target(args.transposed)?;
            options = options.transposed_out(out, scaling);
        }
        Ok(options)
    }

    fn target(&self, output: fp8_quantize_output) -> Result<(ScaledTensorMut<'a>, Scaling<'a>)> {
        let fp8_quantize_output {
            codes,
            scales,
            given,
            rule: raw,
            ..
        } = output;
        let mut rule = ScaleRule::new().margin(raw.margin.cast_unsigned());
        rule = nonzero(raw.max_amax)
            .into_iter()
            .fold(rule, ScaleRule::max_amax);
        rule = nonzero(raw.max_multiplier)
            .into_iter()
            .fold(rule, ScaleRule::max_multiplier);
        let scaling = match output.scaling {
            FP8_SCALING_DYNAMIC => Scaling::Dynamic(rule),
            _ => Scaling::Multiplier(self.input(as_matrix(fp8_scales {
                data: given.cast_mut(),
                ..scales
            }))?),
        };
        let (codes, scales_view) = (self.output(codes)?, self.output(as_matrix(scales))?);
        Ok((
            ScaledTensorMut::from_parts(codes, scales_view, granularity(scales), DType::F32)?,
            scaling,
        ))
    }
}

fn nonzero(value: f32) -> Option<f32> {
    (value != 0.0).then_some(value)
}

fn layout(matrix: fp8_matrix) -> (DType, [usize; 2], usize) {
    let mut dtypes = HIGH_PRECISION.into_iter().chain(FORMATS.map(DType::from));
    let dtype = dtypes
        .find(|&dtype| raw_dtype(dtype) == matrix.dtype)
        .expect("Rust has the dtype");
    (
        dtype,
        [matrix.rows as usize, matrix.cols as usize],
        matrix.stride as usize,
    )
}

fn as_matrix(
    fp8_scales {
        data, rows, cols, ..
    }: fp8_scales,
) -> fp8_matrix {
    fp8_matrix {
        data: data.cast(),
        rows,
        cols,
        stride: cols,
        dtype: FP8_DTYPE_F32,
    }
}

fn granularity(scales: fp8_scales) -> Granularity {
    let block = [scales.block_rows, scales.block_cols]
        .map(|extent| (extent != FP8_WHOLE_AXIS).then_some(extent as usize));
    let known = GRANULARITIES
        .into_iter()
        .find(|granularity| granularity.block_extent() == block);
    known.expect("Rust has the block")
}
