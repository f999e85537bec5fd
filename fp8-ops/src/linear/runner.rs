//! Runs the steps of a pass, or only finds the memory that they need.

use std::ops::Range;

use fp8_core::plumbing::Launch;
use fp8_core::{
    DType, Granularity, Overflow, Result, ScaledTensorMut, ScaledTensorRef, Stream, TensorMut,
    TensorRef, Workspace,
};

use super::Cast;
use super::arena::{Arena, bytes_of};
use crate::matmul::Matmul;
use crate::vendor::UnquantizedMm;
use crate::{
    MatmulOptions, QuantizeOptions, Scaling, WriteMode, amax_into, amax_workspace_size, cast_into,
    column_sums_into, column_sums_workspace_size, quantize_into, quantize_workspace_size,
};

/// The most scratch memory that an unquantized product asks for. It is enough to split K where the
/// output is small, and cuBLASLt's advised 32 MiB would outweigh the codes of many a layer.
const UNQUANTIZED_SCRATCH: usize = 4 << 20;

/// A tensor or its transpose, to be quantized for one product.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub source: TensorRef<'a>,
    pub transposed: bool,
    pub cast: Cast,
    pub scaling: Scaling<'a>,
}

impl Operand<'_> {
    pub fn sizes(&self) -> [usize; 2] {
        let (rows, cols) = (self.source.rows(), self.source.cols());
        if self.transposed {
            [cols, rows]
        } else {
            [rows, cols]
        }
    }

    /// Some rows of an operand that is transposed.
    pub fn rows(self, rows: Range<usize>) -> Result<Self> {
        let source = self.source.slice_cols(rows)?;
        Ok(Self { source, ..self })
    }

    pub fn code_bytes(&self) -> usize {
        bytes_of(self.cast.format.into(), self.sizes())
    }
}

/// An operand, and the memory that it is quantized into.
pub(crate) type Target<'a> = (Operand<'a>, ScaledTensorRef<'a>);

pub(crate) struct Runner<'a> {
    pub op: &'static str,
    pub arena: Arena<'a>,
    /// `None` in a dry run.
    pub stream: Option<&'a Stream>,
    /// The most of the arena that has been in use, with the scratch memory of ops.
    pub peak: usize,
}

impl<'a> Runner<'a> {
    pub fn new(op: &'static str, arena: Arena<'a>, stream: Option<&'a Stream>) -> Self {
        Self {
            op,
            arena,
            stream,
            peak: 0,
        }
    }

    /// Runs `steps`, then frees the matrices that they took.
    pub fn scope(&mut self, steps: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let before = self.arena;
        steps(self)?;
        self.arena = before;
        Ok(())
    }

    pub fn take(&mut self, dtype: DType, sizes: [usize; 2]) -> Result<TensorRef<'a>> {
        let matrix = self.arena.take(self.op, dtype, sizes)?;
        self.peak = self.peak.max(self.arena.used());
        Ok(matrix)
    }

    /// Allocates for `operand`. Its codes go in `spare`, if that has room.
    pub fn place(
        &mut self,
        operand: Operand<'a>,
        spare: Option<&mut Arena<'a>>,
    ) -> Result<Target<'a>> {
        let (dtype, sizes) = (operand.cast.format.into(), operand.sizes());
        let codes = match spare.filter(|spare| operand.code_bytes() <= spare.left()) {
            Some(spare) => spare.take(self.op, dtype, sizes)?,
            None => self.take(dtype, sizes)?,
        };
        let granularity = operand.cast.granularity;
        let shape = granularity.scales_shape(codes.shape());
        let scales = self.take(DType::F32, [shape[0], shape[1]])?;
        let tensor = ScaledTensorRef::from_parts(codes, scales, granularity, DType::F32)?;
        Ok((operand, tensor))
    }

    /// Quantizes one tensor, in one pass, for one target or for two of opposite orientations.
    pub fn quantize(
        &mut self,
        target: Target<'a>,
        other: Option<Target<'a>>,
        amax_out: Option<TensorRef<'a>>,
    ) -> Result<()> {
        let ((operand, out), transposed) = match other {
            Some(other) if target.0.transposed => (other, Some(target)),
            _ => (target, other),
        };
        let mut options = QuantizeOptions::from(operand.scaling).transpose(operand.transposed);
        if let Some((operand, out)) = transposed {
            options = options.transposed_out(self.writable_scaled(out)?, operand.scaling);
        }
        if let Some(amax) = amax_out {
            options = options.amax_out(self.writable(amax)?);
        }
        let (x, out) = (operand.source.slice_rows(..)?, self.writable_scaled(out)?);
        match self.live()? {
            Some((stream, ref mut scratch)) => quantize_into(stream, x, options, out, scratch),
            None => self.needs(quantize_workspace_size(x, &options, &out)?),
        }
    }

    /// Places `operand`, and quantizes it.
    pub fn prepare(
        &mut self,
        operand: Operand<'a>,
        spare: Option<&mut Arena<'a>>,
    ) -> Result<ScaledTensorRef<'a>> {
        let target = self.place(operand, spare)?;
        self.quantize(target, None, None)?;
        Ok(target.1)
    }

    pub fn tensor_amax(&mut self, x: TensorRef, out: TensorRef<'a>) -> Result<()> {
        let out = self.writable(out)?;
        match self.live()? {
            Some((stream, ref mut scratch)) => {
                amax_into(stream, x, Granularity::PerTensor, out, scratch)
            }
            None => self.needs(amax_workspace_size(x, Granularity::PerTensor)?),
        }
    }

    pub fn multiply(
        &mut self,
        a: ScaledTensorRef,
        b: ScaledTensorRef,
        options: &MatmulOptions,
        out: TensorRef<'a>,
    ) -> Result<()> {
        self.run(&Matmul::scaled(a, b, options), out)
    }

    pub fn run(&mut self, matmul: &Matmul, out: TensorRef<'a>) -> Result<()> {
        let (matmul, out) = (matmul.check()?, self.writable(out)?);
        match self.live()? {
            Some((stream, ref mut scratch)) => matmul.run(stream, out, scratch),
            None => self.needs(matmul.workspace_size()?),
        }
    }

    /// Runs an unquantized product in `dtype`, after converting the operands that need it.
    pub fn multiply_unquantized(
        &mut self,
        product: UnquantizedMm<'a>,
        dtype: DType,
        out: TensorRef<'a>,
    ) -> Result<()> {
        // Operands may lie beyond f16's range though their product does not.
        if out.dtype() == DType::F16 && dtype != DType::F16 {
            return self.scope(|runner| {
                let out = out.slice_rows(..)?;
                let in_f32 = match product.add_to_output {
                    true => runner.copy_as(out, DType::F32)?,
                    false => runner.take(DType::F32, [out.rows(), out.cols()])?,
                };
                runner.multiply_unquantized(product, dtype, in_f32)?;
                runner.convert(in_f32, out)
            });
        }
        let dtype = match out.dtype() {
            DType::F32 => dtype,
            narrower => narrower,
        };
        self.scope(|runner| {
            let bias = product.bias.map(|bias| runner.converted(bias, out.dtype()));
            let product = UnquantizedMm {
                a: runner.converted(product.a, dtype)?,
                b: runner.converted(product.b, dtype)?,
                bias: bias.transpose()?,
                ..product
            };
            let out = runner.writable(out)?;
            match runner.live()? {
                Some((stream, ref mut scratch)) => product.run(stream, out, scratch),
                None if out.device().is_cpu() => Ok(()),
                None => runner.needs(UNQUANTIZED_SCRATCH),
            }
        })
    }

    pub fn converted(&mut self, x: TensorRef<'a>, dtype: DType) -> Result<TensorRef<'a>> {
        if x.dtype() == dtype {
            return Ok(x);
        }
        self.copy_as(x, dtype)
    }

    /// A copy of `x` in the workspace, as a matrix of `dtype`.
    pub fn copy_as(&mut self, x: TensorRef, dtype: DType) -> Result<TensorRef<'a>> {
        let out = self.take(dtype, [x.rows(), x.cols()])?;
        self.convert(x, out)?;
        Ok(out)
    }

    /// Copies `x` to the matrix `out`, rounding to its dtype.
    pub fn convert(&mut self, x: TensorRef, out: TensorRef<'a>) -> Result<()> {
        let (x, out) = (x.slice_rows(..)?, self.writable(out)?);
        match self.stream {
            Some(stream) => cast_into(stream, x, Overflow::default(), out),
            None => Ok(()),
        }
    }

    pub fn column_sums(&mut self, x: TensorRef, add: bool, out: TensorRef<'a>) -> Result<()> {
        let mode = if add {
            WriteMode::Add
        } else {
            WriteMode::Overwrite
        };
        let out = self.writable(out)?;
        match self.live()? {
            Some((stream, ref mut scratch)) => column_sums_into(stream, x, mode, out, scratch),
            None => self.needs(column_sums_workspace_size(x)?),
        }
    }

    /// The stream, and the free end of the arena as one op's scratch memory. `None` in a dry run.
    pub fn live(&self) -> Result<Option<(&'a Stream, Workspace)>> {
        let Some(stream) = self.stream else {
            return Ok(None);
        };
        let (data, bytes) = (self.arena.next().cast_mut().cast(), self.arena.left());
        // SAFETY: the arena is real and borrowed mutably, and no matrix lies in this part of it.
        let scratch = unsafe { Workspace::from_raw_parts(stream.device(), data, bytes) }?;
        Ok(Some((stream, scratch)))
    }

    pub fn needs(&mut self, scratch_size: usize) -> Result<()> {
        self.peak = self.peak.max(self.arena.used() + scratch_size);
        Ok(())
    }

    pub fn writable(&self, view: TensorRef<'a>) -> Result<TensorMut<'a>> {
        if let Some(gpu) = self.stream.and_then(Launch::on) {
            gpu.retain(&view);
        }
        let (data, shape, stride) = (view.as_ptr().cast_mut(), view.shape(), view.row_stride());
        // SAFETY: a `Pass` names only memory that it may write, and a dry run writes none. Each
        // op checks that its outputs overlap no other argument.
        unsafe { TensorMut::from_raw_parts(view.device(), data, view.dtype(), shape, stride) }
    }

    pub fn writable_scaled(&self, view: ScaledTensorRef<'a>) -> Result<ScaledTensorMut<'a>> {
        let (codes, scales) = (self.writable(view.codes())?, self.writable(view.scales())?);
        ScaledTensorMut::from_parts(codes, scales, view.granularity(), view.original_dtype())
    }
}
