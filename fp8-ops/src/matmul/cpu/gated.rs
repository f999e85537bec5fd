//! The gated GEMMs on the CPU: the plain GEMM into f32, then the gate as a quantization's source.

use std::ops::Range;

use fp8_core::plumbing::emulating;
use fp8_core::{DType, Overflow, Result, ScaledTensorMut, Tensor};

use crate::matmul::groups::Layout;
use crate::matmul::{Batching, Call, GatedOutput};
use crate::quantize::{convert_on_cpu, quantize_on_cpu};
use crate::{Activation, Source};

impl Call<'_> {
    /// [`emulate`](Self::emulate) for a gated call.
    pub(in crate::matmul) fn emulate_gated(
        &self,
        activation: Activation,
        mut out: GatedOutput,
    ) -> Result<()> {
        let ([m, n, _], h) = (self.sizes(), out.values.cols());
        let _emulating = emulating();
        let mut y = Tensor::zeros(
            out.values.device(),
            DType::F32,
            out.values.shape().with_cols(n),
        )?;
        let products = match self.problem.batching {
            Batching::Single => y.view_mut().slice_rows(..)?,
            _ => y.view_mut(),
        };
        self.emulate(products.into(), None)?;

        let written = match self.groups {
            Some(groups) => {
                let stride = if groups.layout == Layout::Masked {
                    m
                } else {
                    0
                };
                let flatten = |(index, rows): (usize, Range<usize>)| {
                    index * stride + rows.start..index * stride + rows.end
                };
                groups
                    .ranges(self)?
                    .into_iter()
                    .enumerate()
                    .map(flatten)
                    .collect()
            }
            None => Vec::from_iter(std::iter::once(0..y.rows())),
        };
        for rows in written {
            let y = y.view().slice_rows(rows.clone())?;
            let source = Source::gated(y.slice_cols(..h)?, y.slice_cols(h..)?, activation);
            let values = out.values.view_mut().slice_rows(rows.clone())?;
            let Some((scales, granularity, rule)) = &mut out.scales else {
                convert_on_cpu(&source, Overflow::default(), values)?;
                continue;
            };
            let scales = scales.view_mut().slice_rows(rows)?;
            let out = ScaledTensorMut::from_parts(values, scales, *granularity, DType::F32)?;
            quantize_on_cpu(source, (*rule).into(), out)?;
        }
        Ok(())
    }
}
