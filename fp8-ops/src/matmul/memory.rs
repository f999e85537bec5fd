//! The checks of a GEMM's memory: its output, its optional tensors, alignment, devices and
//! overlaps.

use fp8_core::plumbing::{OPERAND_ALIGNMENT, check_placement, ensure, error};
use fp8_core::{DType, Result, Shape, Stream, TensorRef};

use super::{Backend, Batch, Batching, Call, Outputs};
use crate::quantize::check_high_precision;

impl Call<'_> {
    /// `out` is the shape of `outputs.out`, as the caller gave it.
    #[inline]
    pub(super) fn check_memory(
        &self,
        stream: &Stream,
        out: Shape,
        outputs: &Outputs,
    ) -> Result<()> {
        let (op, shape, [m, _, _]) = (self.problem.op(), &self.shape, self.sizes());
        let [_, n, _] = self.problem.sizes;
        let (dtype, out_dtype) = (self.problem.settings.out_dtype, outputs.out.first.dtype());
        let fits = match self.problem.batching {
            Batching::Single => (outputs.out.first.rows(), outputs.out.first.cols()) == (m, n),
            _ => out == *shape,
        };
        ensure!(
            fits,
            op, "out" => "must be {shape}, as the operands are {} and {}, but it is {out}",
            self.a.shape,
            self.b.shape
        );
        ensure!(
            out_dtype == dtype,
            op, "out" => "must be {dtype}, as the options say, but it is {out_dtype}"
        );
        self.check_epilogue(op, outputs)?;
        if self.problem.settings.backend != Backend::Reference {
            self.check_layout(op)?;
            if !stream.device().is_cpu() {
                self.problem.check_tensor_core_dtypes()?;
            }
        }
        self.check_placement(op, stream, outputs)
    }

    #[inline]
    fn check_epilogue(&self, op: &str, outputs: &Outputs) -> Result<()> {
        if let Some(bias) = self.bias {
            let ([_, n, _], count) = (self.sizes(), self.problem.batching.count());
            ensure!(
                bias.cols() == n && (bias.rows() == 1 || Some(bias.rows()) == count),
                op, "bias" => "must be a vector of N = {n} values{}, but it is {}",
                count.map_or(String::new(), |count| format!(", or {count}×{n}")),
                bias.shape()
            );
            check_high_precision(op, "bias", bias.dtype())?;
        }
        if self.problem.gated {
            ensure!(self.multiplier.is_none(), op, "result_multiplier" => "is not for a gated GEMM");
        }
        if let Some(multiplier) = self.multiplier {
            let out_dtype = self.problem.settings.out_dtype;
            ensure!(
                out_dtype.format().is_some(),
                op, "result_multiplier" => "is for FP8 output, but `out` is {out_dtype}"
            );
            check_one_f32(op, "result_multiplier", multiplier)?;
        }
        (outputs.amax.as_ref()).map_or(Ok(()), |amax| check_one_f32(op, "amax", amax))
    }

    /// The rules of TMA. The CPU keeps them too, so that a layout that passes there runs on a GPU.
    #[inline]
    fn check_layout(&self, op: &str) -> Result<()> {
        let [_, _, k] = self.sizes();
        let is_padded = self.problem.settings.pad_k || self.problem.batching.is_along_k();
        if !k.is_multiple_of(OPERAND_ALIGNMENT) && !is_padded {
            let error = error!(
                InvalidArgument,
                op, "a" => "is {}, but K must be a multiple of 16; pad both operands with zeros",
                self.a.shape
            );
            return Err(error.with(|message| message.rust_remedy = ", or set `pad_k`"));
        }
        check_alignment(op, "a", &self.a.storage)?;
        check_alignment(op, "b", &self.b.storage)
    }

    #[inline]
    fn check_placement(&self, op: &str, stream: &Stream, outputs: &Outputs) -> Result<()> {
        let groups = self
            .groups
            .map_or(("", None), |groups| (groups.name(), Some(&groups.values)));
        let check = |[a, b, a_scales, b_scales, out, out_scales]: [Option<&TensorRef>; 6]| {
            let inputs = [
                ("a", a),
                ("b", b),
                ("a.scales", a_scales),
                ("b.scales", b_scales),
                ("bias", self.bias),
                ("result_multiplier", self.multiplier),
                groups,
            ];
            let outputs = [
                ("out", out),
                ("out.scales", out_scales),
                ("amax", outputs.amax.as_ref()),
                ("workspace", outputs.workspace.as_ref()),
            ];
            check_placement(op, stream, &inputs, &outputs)
        };
        let batches = [
            Some(&self.a.storage),
            Some(&self.b.storage),
            self.a.scales.as_ref(),
            self.b.scales.as_ref(),
            Some(&outputs.out),
            outputs.scales.as_ref().map(|(scales, _)| scales),
        ];
        if self.problem.batching == Batching::Single {
            return check(batches.map(|batch| Some(&batch?.first)));
        }
        let hulls = batches.map(|batch| batch.map(Batch::hull));
        check(hulls.each_ref().map(Option::as_ref))
    }
}

#[inline]
fn check_alignment(op: &str, name: &str, batch: &Batch) -> Result<()> {
    let first = &batch.first;
    if first.is_empty() || batch.count == Some(0) {
        return Ok(());
    }
    ensure!(
        first.as_ptr().addr().is_multiple_of(OPERAND_ALIGNMENT),
        op, name => "must be aligned to 16 bytes, but it is at {:p}",
        first.as_ptr()
    );
    let size = first.dtype().size();
    let row_stride = first.row_stride() * usize::from(first.rows() > 1);
    for (axis, stride) in [("row", row_stride), ("batch", batch.stride)] {
        ensure!(
            (stride * size).is_multiple_of(OPERAND_ALIGNMENT),
            op, name => "must have a {axis} stride that is a multiple of {}, but it is {stride}",
            OPERAND_ALIGNMENT / size
        );
    }
    Ok(())
}

fn check_one_f32(op: &str, name: &str, tensor: &TensorRef) -> Result<()> {
    ensure!(
        tensor.len() == 1 && tensor.dtype() == DType::F32,
        op, name => "must be one f32, but it is {} of {}",
        tensor.shape(),
        tensor.dtype()
    );
    Ok(())
}
