//! The dense GEMMs.

mod accuracy;
mod along_k;
mod autotune;
mod bad_input;
mod batched;
mod blocks;
mod changing_offsets;
mod gated;
mod grouped;
mod launch_cache;
mod layout;
mod options;
mod pdl;
#[cfg(feature = "cuda")]
mod planner;
mod plans;
mod unaligned;
mod values;
mod weight_only;

use fp8_ops::{MatmulOptions, Result, ScaledTensorRef, TensorMut, Workspace, scaled_mm_into};

/// `scaled_mm_into` on the default stream, with the workspace that it asks for.
fn multiply_into<'a>(
    a: impl Into<ScaledTensorRef<'a>>,
    b: impl Into<ScaledTensorRef<'a>>,
    options: &MatmulOptions,
    out: impl Into<TensorMut<'a>>,
) -> Result<()> {
    let (a, b, out) = (a.into(), b.into(), out.into());
    let device = out.device();
    let size = fp8_ops::MatmulProblem::of(a, b, options)?.workspace_size(device)?;
    let stream = device.default_stream();
    scaled_mm_into(
        &stream,
        a,
        b,
        options,
        out,
        &mut Workspace::new(device, size)?,
    )?;
    stream.synchronize()
}
