//! Frozen layers, alone or fused.

mod handle;
mod layer;

use fp8_ops::linear::FrozenPass;
use fp8_ops::{Activation, DType, MatmulOptions, Source};
pub use handle::FrozenHandle;
use layer::{Fields, Layer, read_neighbours};
use pyo3::prelude::*;

use crate::autotune::Autotuner;
use crate::call::run_with_workspace;
use crate::error::{Result, ensure, restate};
use crate::tensor::{Object, Op, Tensor, view_optional};

const OP: Op = Op("FrozenLinear");

fn options(dtype: DType, autotuner: &Option<Py<Autotuner>>) -> MatmulOptions<'_> {
    let options = MatmulOptions::new(dtype);
    (autotuner.as_ref()).map_or(options, |tuner| options.autotuner(&tuner.get().0))
}

/// Reads an input of any strides.
fn read_input<'py>(name: &'static str, object: Object<'py>) -> Result<Tensor<'py>> {
    let input = OP.tensor(name, object)?;
    if input.even_rows().is_some() {
        return Ok(input);
    }
    OP.tensor(name, input.object.call_method0("contiguous")?)
}

/// Writes the results of `layers` side by side, for `input` or for its RMSNorm.
///
/// With a `residual`, the layers are a gate, an up and a down projection. The norm is then that of
/// `input + residual`, and `out` is that sum plus the MLP's result.
#[pyfunction(signature = (out, input, layers, autotuner, norm = None, residual = None))]
pub fn frozen_forward<'py>(
    out: Object<'py>,
    input: Object<'py>,
    layers: Vec<Fields<'py>>,
    autotuner: Option<Py<Autotuner>>,
    norm: Option<(Object<'py>, f32)>,
    residual: Option<Object<'py>>,
) -> Result<()> {
    let (input, mut out) = (read_input("input", input)?, OP.tensor("out", out)?);
    let residual = residual.map(|it| read_input("residual", it)).transpose()?;
    let (norm_weight, epsilon) = norm.unzip();
    let norm_weight = OP.optional("norm.weight", norm_weight)?;
    let mut source = Source::from(input.view()?);
    if let Some((weight, epsilon)) = norm_weight.as_ref().zip(epsilon) {
        let norm = Source::rms_norm(input.view()?).weight(weight.view()?);
        source =
            (view_optional(&residual)?.into_iter()).fold(norm.epsilon(epsilon), Source::residual);
    }

    let downs = usize::from(residual.is_some());
    ensure!(layers.len() > downs, OP.0, "layers" => "has only {} entries", layers.len());
    let (neighbours, down) = layers.split_at(layers.len() - downs);
    let mut layers = read_neighbours(neighbours)?;
    layers.extend(down.first().map(Layer::read).transpose()?);
    let weights: Vec<_> = layers.iter().map(Layer::weight).collect::<Result<_>>()?;
    let views = layers
        .iter()
        .zip(&weights)
        .map(|(layer, weight)| layer.view(weight));
    let views: Vec<_> = views.collect::<Result<_>>()?;
    let (neighbours, down) = views.split_at(views.len() - downs);

    let options = options(out.dtype, &autotuner);
    let mut pass = FrozenPass::new(source, neighbours, &options);
    if let [down] = down {
        pass = pass.gated(Activation::Silu, down).residual_block();
    }
    let bytes = pass
        .workspace_size()
        .map_err(|error| restate(OP.0, error))?;
    let out = out.view_mut()?;
    run_with_workspace(&input, bytes, |stream, workspace| {
        pass.run(stream, out, workspace)
    })
}
