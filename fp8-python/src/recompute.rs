//! The GPU's kernel for the backward passes of RMSNorm and SiLU-multiply.

use fp8_ops::plumbing::{Launch, check_placement, error, ffi, sys};
use fp8_ops::{DType, TensorRef};
use pyo3::prelude::*;

use crate::call::run_with_workspace;
use crate::error::{Result, ensure};
use crate::quantize::parse_granularity;
use crate::tensor::{Object, Op, Tensor, view_optional};

const OP: Op = Op("quantize_backward");

/// `fp8_quantize_backward`, which checks the shapes. `outputs` has the codes and the scales of each
/// result in turn. With one result, `first` and `second` are a norm's inverse RMS and its weight.
/// With five, they are `up` and the gradient.
#[pyfunction]
pub fn quantize_backward<'py>(
    outputs: Vec<Object<'py>>,
    x: Object<'py>,
    first: Object<'py>,
    second: Option<Object<'py>>,
    granularity: &str,
    power_of_two: bool,
) -> Result<()> {
    let granularity = parse_granularity(OP, granularity)?;
    let (x, first) = (OP.tensor("x", x)?, OP.tensor("first", first)?);
    let second = OP.optional("second", second)?;
    let outputs = outputs.into_iter().map(|out| OP.tensor("out", out));
    let outputs: Vec<Tensor> = outputs.collect::<Result<_>>()?;
    let outputs: Vec<TensorRef> = outputs.iter().map(Tensor::view).collect::<Result<_>>()?;
    let (values, first, second) = (x.view()?, first.view()?, view_optional(&second)?);
    let scales = outputs.iter().skip(1).step_by(2);
    let bytes = scales.map(|scales| scales.len() * size_of::<f32>()).sum();

    run_with_workspace(&x, bytes, |stream, workspace| {
        let inputs = [("first", Some(&first)), ("second", second.as_ref())];
        let written = Vec::from_iter(outputs.iter().map(|out| ("out", Some(out))));
        check_placement(OP.0, stream, &inputs, &written)?;
        let gpu =
            Launch::on(stream).ok_or_else(|| error!(Unsupported, OP.0 => "it needs a GPU"))?;
        let output = |index: usize| match outputs.get(2 * index..2 * index + 2) {
            Some([codes, scales]) => sys::fp8_quantize_output {
                codes: gpu.matrix(codes),
                scales: gpu.scales(scales, granularity),
                rule: sys::fp8_scale_rule {
                    power_of_two: power_of_two.into(),
                    ..Default::default()
                },
                ..Default::default()
            },
            _ => Default::default(),
        };
        let memory = workspace.view_mut();
        let memory = memory.as_ref().map(|memory| memory.view());
        let (workspace, workspace_bytes) = gpu.workspace(memory.as_ref());
        let second = second.map(|view| gpu.matrix(&view)).unwrap_or_default();
        let mut args = sys::fp8_quantize_backward_args {
            struct_size: size_of::<sys::fp8_quantize_backward_args>(),
            in_: gpu.matrix(&values),
            transposed: output(0),
            grads: [output(1), output(3)],
            transposed_grads: [output(2), output(4)],
            workspace,
            workspace_bytes,
            ..Default::default()
        };
        if outputs.len() == 2 {
            let is_f32 = first.dtype() == DType::F32 && first.is_packed();
            ensure!(
                is_f32 && first.len() == values.rows(),
                OP.0, "inverse_rms" => "must have one f32 for each row of `x`, but it is {} of {}",
                first.shape(),
                first.dtype()
            );
            (args.inverse_rms, args.weight) = (gpu.retained_ptr(&first), second);
            args.producer = sys::FP8_PRODUCER_RMS_NORM;
        } else {
            (args.up, args.grad) = (gpu.matrix(&first), second);
            args.producer = sys::FP8_PRODUCER_SILU_MUL;
        }
        // SAFETY: every pointer is of a whole tensor on this GPU, which PyTorch keeps alive.
        unsafe { ffi!(fp8_quantize_backward(gpu.context(), &args, gpu.stream()) as OP.0) }
    })
}
