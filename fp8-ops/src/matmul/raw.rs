//! A call's form in the C API.

use std::ptr;

use fp8_core::plumbing::{Launch, raw_dtype, sys};
use fp8_core::{BatchRef, TensorRef};

use super::call::Outputs;
use super::{MatmulCall, MatmulOperand};

impl MatmulCall<'_> {
    /// The first GEMM, with no `plan` and no `batch`.
    #[inline]
    pub(crate) fn raw_args(&self, gpu: Launch, outputs: &Outputs) -> sys::fp8_gemm_args {
        let Self { a, b, options, .. } = self;
        let settings = &options.settings;
        let bias = options.bias.as_ref().map(|bias| sys::fp8_matrix {
            rows: 1,
            ..gpu.matrix(bias)
        });
        sys::fp8_gemm_args {
            struct_size: size_of::<sys::fp8_gemm_args>(),
            a: a.raw_matrix(gpu),
            b: b.raw_matrix(gpu),
            a_scales: a.raw_scales(gpu),
            b_scales: b.raw_scales(gpu),
            bias: bias.unwrap_or_default(),
            out: gpu.matrix(outputs.out.first()),
            out_multiplier: optional_pointer(gpu, options.result_multiplier.as_ref()),
            out_amax: optional_pointer(gpu, outputs.amax.as_ref()),
            accumulation: settings.raw_accumulation(),
            flags: settings.raw_flags(),
            sm_limit: settings.raw_sm_limit(),
            plan: ptr::null(),
            workspace: optional_pointer(gpu, outputs.workspace.as_ref()),
            workspace_bytes: outputs.workspace.as_ref().map_or(0, TensorRef::len),
            batch: ptr::null(),
        }
    }

    #[inline]
    pub(crate) fn raw_batch(&self, gpu: Launch, outputs: &Outputs) -> Option<sys::fp8_gemm_batch> {
        let count = self.count()?;
        let Self { a, b, options, .. } = self;
        let stride = |batch: Option<&BatchRef>| batch.map_or(0, BatchRef::stride) as i64;
        let own_bias = (options.bias.as_ref()).filter(|bias| bias.rows() > 1 && !bias.is_empty());
        let groups = self.groups();
        let values = |packed: bool| {
            let groups = groups.filter(|groups| groups.packed == packed);
            optional_pointer(gpu, groups.map(|groups| &groups.values))
        };
        Some(sys::fp8_gemm_batch {
            struct_size: size_of::<sys::fp8_gemm_batch>(),
            count: count as i64,
            a_stride: stride(Some(&a.storage)),
            b_stride: stride(Some(&b.storage)),
            a_scales_stride: stride(a.scales.as_ref()),
            b_scales_stride: stride(b.scales.as_ref()),
            bias_stride: own_bias.map_or(0, TensorRef::row_stride) as i64,
            out_stride: stride(Some(&outputs.out)),
            offsets: values(true),
            counts: values(false),
            expected_rows: groups.map_or(0, |groups| groups.average_rows(a.rows())) as i64,
        })
    }
}

impl MatmulOperand<'_> {
    #[inline]
    fn raw_matrix(&self, gpu: Launch) -> sys::fp8_matrix {
        sys::fp8_matrix {
            rows: self.rows() as i64,
            cols: self.cols() as i64,
            dtype: raw_dtype(self.dtype()),
            ..gpu.matrix(self.storage.first())
        }
    }

    #[inline]
    fn raw_scales(&self, gpu: Launch) -> sys::fp8_scales {
        (self.scales.as_ref())
            .map(|scales| gpu.scales(scales.first(), self.granularity))
            .unwrap_or_default()
    }
}

#[inline]
fn optional_pointer<T>(gpu: Launch, view: Option<&TensorRef>) -> *mut T {
    view.map_or(ptr::null_mut(), |view| gpu.pointer(view))
}
