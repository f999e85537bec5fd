//! A call's form in the C API.

use std::ptr;

use fp8_core::plumbing::{Launch, ffi, raw_dtype, sys};
use fp8_core::{Granularity, Result};

use super::groups::Layout;
use super::{Batch, Call, Kind, Operand, Outputs, Plan};
use crate::Activation;

impl Call<'_> {
    /// Passes `call_c` the arguments, which may point to a batch on this function's stack.
    #[inline]
    pub(super) fn with_raw_args<T>(
        &self,
        gpu: Launch,
        outputs: &Outputs,
        plan: Option<Plan>,
        call_c: impl FnOnce(&sys::fp8_gemm_args) -> T,
    ) -> T {
        let (settings, [_, n, k]) = (&self.problem.settings, self.sizes());
        let scales = |operand: &Operand| {
            let raw = |scales: &Batch| gpu.scales(&scales.first, operand.granularity);
            operand.scales.as_ref().map(raw).unwrap_or_default()
        };
        let bias = self.bias.map(|bias| sys::fp8_matrix {
            rows: 1,
            ..gpu.matrix(bias)
        });
        let (workspace, workspace_bytes) = gpu.workspace(outputs.workspace.as_ref());
        let batch = self.raw_batch(gpu, outputs);
        call_c(&sys::fp8_gemm_args {
            struct_size: size_of::<sys::fp8_gemm_args>(),
            a: gpu.matrix(&self.a.storage.first),
            // The storage of a packed weight has another shape and dtype than its values.
            b: sys::fp8_matrix {
                rows: n as i64,
                cols: k as i64,
                dtype: raw_dtype(self.b.dtype),
                ..gpu.matrix(&self.b.storage.first)
            },
            a_scales: scales(self.a),
            b_scales: scales(self.b),
            bias: bias.unwrap_or_default(),
            out: gpu.matrix(&outputs.out.first),
            out_multiplier: gpu.optional_ptr(self.multiplier),
            out_amax: gpu.optional_ptr(outputs.amax.as_ref()),
            accumulation: settings.raw_accumulation(),
            flags: self.problem.raw_flags(),
            sm_limit: settings.raw_sm_limit(),
            plan: plan.map_or(ptr::null(), |plan| plan.0),
            workspace,
            workspace_bytes,
            batch: batch.as_ref().map_or(ptr::null(), ptr::from_ref),
        })
    }

    /// Queues one of our kernels.
    ///
    /// # Safety
    ///
    /// The call would pass `check_memory` with `outputs` on `gpu`'s stream.
    #[inline]
    pub(super) unsafe fn launch_kernel(
        &self,
        gpu: Launch,
        outputs: &Outputs,
        plan: Option<Plan>,
    ) -> Result<()> {
        let (context, stream) = (gpu.context(), gpu.stream());
        // SAFETY: every pointer is a checked view on this GPU, which `gpu` keeps alive.
        self.with_raw_args(gpu, outputs, plan, |args| unsafe {
            match (self.activation, self.problem.kind) {
                (Some(activation), _) => {
                    let gate = raw_gate(gpu, activation, outputs);
                    ffi!(fp8_gated_gemm(context, args, &gate, stream))
                }
                (None, Kind::Scaled | Kind::WeightOnly) => ffi!(fp8_gemm(context, args, stream)),
                (None, Kind::Sparse) => {
                    let packed_bytes = self.b.storage.first.len();
                    ffi!(fp8_sparse_gemm(context, args, packed_bytes, stream))
                }
            }
        })
    }

    /// Queues the reference kernel, which takes any dense problem.
    ///
    /// # Safety
    ///
    /// The call would pass `check_memory` with `outputs` on `gpu`'s stream.
    pub(crate) unsafe fn launch_reference(&self, gpu: Launch, outputs: &Outputs) -> Result<()> {
        // SAFETY: every pointer is a checked view on this GPU, which `gpu` keeps alive.
        self.with_raw_args(gpu, outputs, None, |args| unsafe {
            ffi!(fp8_gemm_reference(gpu.context(), args, gpu.stream()))
        })
    }

    #[inline]
    fn raw_batch(&self, gpu: Launch, outputs: &Outputs) -> Option<sys::fp8_gemm_batch> {
        let count = self.problem.batching.count()?;
        let [m, _, k] = self.problem.sizes;
        let average = if self.problem.batching.is_along_k() {
            k
        } else {
            m
        };
        let values = |masked: bool| {
            let groups = self
                .groups
                .filter(|groups| (groups.layout == Layout::Masked) == masked);
            gpu.optional_ptr(groups.map(|groups| &groups.values))
        };
        Some(sys::fp8_gemm_batch {
            struct_size: size_of::<sys::fp8_gemm_batch>(),
            count: count as i64,
            a_stride: self.a.storage.stride as i64,
            b_stride: self.b.storage.stride as i64,
            a_scales_stride: self.a.scales.as_ref().map_or(0, |scales| scales.stride) as i64,
            b_scales_stride: self.b.scales.as_ref().map_or(0, |scales| scales.stride) as i64,
            bias_stride: self.bias_stride() as i64,
            out_stride: outputs.out.stride as i64,
            offsets: values(false),
            counts: values(true),
            expected_rows: self.groups.map_or(0, |_| average) as i64,
        })
    }
}

fn raw_gate(gpu: Launch, activation: Activation, outputs: &Outputs) -> sys::fp8_gate {
    let mut gate = sys::fp8_gate {
        struct_size: size_of::<sys::fp8_gate>(),
        activation: activation.to_raw(),
        ..Default::default()
    };
    if let Some((scales, rule)) = &outputs.scales {
        gate.out_scales = gpu.scales(&scales.first, Granularity::Group1x128);
        gate.out_scales_stride = scales.stride as i64;
        gate.rule = rule.to_raw();
    }
    gate
}
