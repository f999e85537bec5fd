//! The rules that a GEMM's arguments obey on every device.

use fp8_core::plumbing::{OPERAND_ALIGNMENT, check_placement, ensure, error};
use fp8_core::{BatchRef, DType, Format, Granularity, Result, Shape, Stream, TensorRef};

use super::call::{Kind, Outputs};
use super::options::Settings;
use super::{MatmulCall, MatmulOperand, batched, grouped};

impl MatmulCall<'_> {
    /// It synchronizes only for [checked](super::Groups::checked) groups.
    #[inline]
    pub(super) fn check(&self, stream: &Stream, outputs: &Outputs) -> Result<()> {
        let Self { op, a, b, .. } = self;
        self.check_output(&outputs.out)?;
        self.check_scales()?;
        self.check_epilogue(outputs)?;
        if self.options.uses_tensor_cores() {
            self.check_layout()?;
            if !stream.device().is_cpu() {
                check_tensor_core_dtypes(op, [a.dtype(), b.dtype()])?;
            }
        }
        self.check_placement(stream, outputs)?;
        self.groups()
            .map_or(Ok(()), |groups| groups.check_values(stream, a.rows()))
    }

    /// The shape of the output.
    pub(super) fn shape(&self) -> Result<Shape> {
        let (op, a, b) = (self.op, self.a.shape(), self.b.shape());
        match self.kind {
            Kind::Single => product_shape(op, a, b),
            Kind::Batched => batched::product_shape(op, a, b),
            Kind::Grouped(groups) => {
                groups.check_operands(a, b)?;
                grouped::product_shape(a, b)
            }
        }
    }

    #[inline]
    fn check_output(&self, out: &BatchRef) -> Result<()> {
        let Self { op, a, b, .. } = self;
        let (shape, first) = (self.shape()?, out.first());
        let fits = match self.kind {
            Kind::Single => (first.rows(), first.cols()) == (a.rows(), b.rows()),
            Kind::Batched | Kind::Grouped(_) => out.shape() == shape,
        };
        ensure!(
            fits,
            "{op}: `out` must be {shape}, as `a` is {} and `b` is {}, but it is {}",
            a.shape(),
            b.shape(),
            out.shape()
        );
        let settings = &self.options.settings;
        ensure!(
            first.dtype() == settings.out_dtype,
            "{op}: `out` must be {}, as the options say, but it is {}",
            settings.out_dtype,
            first.dtype()
        );
        check_output_dtype(op, settings)
    }

    #[inline]
    pub(super) fn check_scales(&self) -> Result<()> {
        let Self { op, a, b, .. } = self;
        if a.scales.is_none() {
            ensure!(
                a.dtype().is_high_precision(),
                "{op}: `a` must be f32, f16 or bf16, but it is {}",
                a.dtype()
            );
            return check_granularity(op, "b", b.granularity);
        }
        if b.sparse.is_some() {
            return check_granularity(op, "a", a.granularity);
        }
        check_granularities(op, a.granularity, b.granularity)?;
        if matches!(self.kind, Kind::Single) {
            return Ok(());
        }
        for (name, operand) in [("a", a), ("b", b)] {
            ensure!(
                operand.scales_fit(),
                "{op}: a block of scales must not span two matrices, but `{name}` is {} and scaled \
                 {}; quantize each by itself, and join them with `ScaledBatch::from_parts`",
                operand.shape(),
                operand.granularity
            );
        }
        Ok(())
    }

    #[inline]
    fn check_epilogue(&self, outputs: &Outputs) -> Result<()> {
        let (op, out_dtype) = (self.op, self.options.out_dtype());
        if let Some(bias) = &self.options.bias {
            let n = self.b.rows();
            ensure!(
                bias.cols() == n && (bias.rows() == 1 || Some(bias.rows()) == self.count()),
                "{op}: `bias` must be a vector of N = {n} values{}, but it is {}",
                (self.count()).map_or(String::new(), |count| format!(", or {count}×{n}")),
                bias.shape()
            );
            ensure!(
                bias.dtype().is_high_precision(),
                "{op}: `bias` must be f32, f16 or bf16, but it is {}",
                bias.dtype()
            );
        }
        if let Some(multiplier) = &self.options.result_multiplier {
            ensure!(
                out_dtype.format().is_some(),
                "{op}: `result_multiplier` is for FP8 output, but `out` is {out_dtype}"
            );
            check_one_f32(op, "result_multiplier", multiplier)?;
        }
        (outputs.amax.as_ref()).map_or(Ok(()), |amax| check_one_f32(op, "amax", amax))
    }

    /// The rules of TMA. The CPU keeps them too, so that what passes there runs on a GPU.
    #[inline]
    fn check_layout(&self) -> Result<()> {
        let Self { op, a, b, .. } = self;
        ensure!(
            a.cols().is_multiple_of(OPERAND_ALIGNMENT) || self.options.settings.pad_k,
            "{op}: K must be a multiple of 16, but `a` is {}; set `pad_k` to pad it with zeros",
            a.shape()
        );
        check_alignment(op, "a", a)?;
        check_alignment(op, "b", b)
    }

    #[inline]
    fn check_placement(&self, stream: &Stream, outputs: &Outputs) -> Result<()> {
        let Self { a, b, options, .. } = self;
        let check = |[a, b, a_scales, b_scales, out]: [Option<&TensorRef>; 5]| {
            let inputs = [
                ("a", a),
                ("b", b),
                ("a.scales", a_scales),
                ("b.scales", b_scales),
                ("bias", options.bias.as_ref()),
                ("result_multiplier", options.result_multiplier.as_ref()),
                ("groups", self.groups().map(|groups| &groups.values)),
            ];
            let outputs = [
                ("out", out),
                ("amax", outputs.amax.as_ref()),
                ("workspace", outputs.workspace.as_ref()),
            ];
            check_placement(self.op, stream, &inputs, &outputs)
        };
        let batches = [
            Some(&a.storage),
            Some(&b.storage),
            a.scales.as_ref(),
            b.scales.as_ref(),
            Some(&outputs.out),
        ];
        if matches!(self.kind, Kind::Single) {
            return check(batches.map(|batch| batch.map(BatchRef::first)));
        }
        let hulls = batches.map(|batch| batch.map(BatchRef::hull));
        check(hulls.each_ref().map(Option::as_ref))
    }
}

#[inline]
fn check_alignment(op: &str, name: &str, operand: &MatmulOperand) -> Result<()> {
    let (batch, first) = (&operand.storage, operand.storage.first());
    if first.is_empty() || batch.count() == Some(0) {
        return Ok(());
    }
    ensure!(
        first.as_ptr().addr().is_multiple_of(OPERAND_ALIGNMENT),
        "{op}: `{name}` must be aligned to 16 bytes, but it is at {:p}",
        first.as_ptr()
    );
    let size = first.dtype().size();
    let row_stride = first.row_stride() * usize::from(first.rows() > 1);
    for (axis, stride) in [("row", row_stride), ("batch", batch.stride())] {
        ensure!(
            (stride * size).is_multiple_of(OPERAND_ALIGNMENT),
            "{op}: the {axis} stride of `{name}` must be a multiple of {}, but it is {stride}",
            OPERAND_ALIGNMENT / size
        );
    }
    Ok(())
}

#[doc(hidden)]
#[inline]
pub fn product_shape(op: &str, a: Shape, b: Shape) -> Result<Shape> {
    let [n, k] = *b else {
        return Err(error!(
            InvalidArgument,
            "{op}: `b` must be a matrix of N×K, but it is {b}"
        ));
    };
    check_depth(op, &a, &b, k)?;
    Ok(a.with_cols(n))
}

/// `k` is the last axis of `b`.
#[inline]
pub(super) fn check_depth(op: &str, a: &Shape, b: &Shape, k: usize) -> Result<()> {
    ensure!(
        a.last() == Some(&k),
        "{op}: `a` and `b` must both have K columns, but `a` is {a} and `b` is {b}"
    );
    Ok(())
}

#[inline]
pub(super) fn check_output_dtype(op: &str, settings: &Settings) -> Result<()> {
    let dtype = settings.out_dtype;
    ensure!(
        dtype.is_high_precision() || matches!(dtype, DType::E4M3 | DType::E5M2),
        "{op}: `out` must be f32, f16, bf16, E4M3 or E5M2, but it is {dtype}"
    );
    ensure!(
        dtype.is_high_precision() || !settings.add_to_output,
        "{op}: adding to the output needs an `out` of f32, f16 or bf16, but it is {dtype}"
    );
    Ok(())
}

#[inline]
pub(super) fn check_tensor_core_dtypes(op: &str, dtypes: [DType; 2]) -> Result<()> {
    if dtypes[0] == DType::F32 {
        return Err(error!(
            Unsupported,
            "{op}: `a` is f32, but the tensor cores take f16 or bf16; \
             cast it, or use the `Reference` back end"
        ));
    }
    for (name, dtype) in ["a", "b"].into_iter().zip(dtypes) {
        if let Some(format) = dtype.format() {
            check_tensor_core_format(op, name, format)?;
        }
    }
    Ok(())
}

#[doc(hidden)]
#[inline]
pub fn check_tensor_core_format(op: &str, name: &str, format: Format) -> Result<()> {
    match format {
        Format::E4M3 | Format::E5M2 => Ok(()),
        _ => Err(error!(
            Unsupported,
            "{op}: `{name}` is {format}, which NVIDIA's tensor cores cannot multiply; \
             requantize it to E4M3 or E5M2"
        )),
    }
}

#[inline]
pub(super) fn check_granularities(op: &str, a: Granularity, b: Granularity) -> Result<()> {
    use Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
    match (a, b) {
        (PerTensor | PerRow, PerTensor | PerRow) | (Group1x128, Group1x128 | Block128x128) => {
            Ok(())
        }
        _ => Err(error!(
            Unsupported,
            "{op}: `a` is scaled {a} and `b` {b}, but each must be scaled per tensor or per row, \
             or else `a` per 1×128 group and `b` per 1×128 group or 128×128 block"
        )),
    }
}

#[doc(hidden)]
pub fn check_granularity(op: &str, name: &str, granularity: Granularity) -> Result<()> {
    match granularity {
        Granularity::PerTensor | Granularity::PerRow => Ok(()),
        _ => Err(error!(
            Unsupported,
            "{op}: `{name}` must be scaled per tensor or per row, but it is scaled {granularity}"
        )),
    }
}

fn check_one_f32(op: &str, name: &str, tensor: &TensorRef) -> Result<()> {
    ensure!(
        tensor.len() == 1 && tensor.dtype() == DType::F32,
        "{op}: `{name}` must be one f32, but it is {} of {}",
        tensor.shape(),
        tensor.dtype()
    );
    Ok(())
}
