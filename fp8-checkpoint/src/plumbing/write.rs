//! The config and the names that a [`Writer`] would give a model, for another program to write.

use std::collections::BTreeMap;

use fp8_ops::Granularity;
use safetensors::Dtype;

use crate::declare::Scheme;
use crate::error::{bail, ensure};
use crate::output::Planned;
use crate::{Activations, ErrorKind, Layout, Result, Writer, json};

/// An FP8 layer, without its values.
pub struct Outline {
    /// Its name in the files, without `.weight`.
    pub name: String,
    /// `[N, K]`.
    pub shape: [usize; 2],
    pub granularity: Granularity,
    pub activations: Activations,
    /// Whether its plain weight is `[K, N]`, as a `Conv1D`'s is.
    pub transposed: bool,
}

#[derive(Default)]
pub struct Plan {
    /// The layers that transformers would misread, with the reasons. If there are any, the other
    /// fields are empty: make those layers plain, and plan again.
    pub refused: BTreeMap<String, String>,
    /// The `quantization_config`, as JSON text.
    pub config: String,
    /// For each layer, the names and shapes of its codes, its scales and any static input scale.
    pub tensors: Vec<Vec<(String, Vec<usize>)>>,
    pub warnings: Vec<String>,
}

/// Plans a model in compressed-tensors, or in the `fp8` layout if that can hold more of its layers,
/// as it can experts with block scales. `config` is JSON text, and `plain` has the other tensors' shapes.
pub fn plan(
    config: &str,
    layers: &[Outline],
    plain: &BTreeMap<String, Vec<usize>>,
) -> Result<Plan> {
    let standard = plan_in(Layout::CompressedTensors, config, layers, plain);
    let refused = standard
        .as_ref()
        .map_or(layers.len(), |plan| plan.refused.len());
    if refused == 0 {
        return standard;
    }
    match plan_in(Layout::Fp8, config, layers, plain) {
        Ok(other) if other.refused.len() < refused => Ok(other),
        _ => standard,
    }
}

fn plan_in(
    layout: Layout,
    config: &str,
    layers: &[Outline],
    plain: &BTreeMap<String, Vec<usize>>,
) -> Result<Plan> {
    let (mut writer, mut plan) = (Writer::new(layout, config)?, Plan::default());
    let has_stacks =
        (plain.iter()).any(|(name, shape)| shape.len() == 3 && name.contains(".experts."));
    let loses_stacks = has_stacks && writer.architecture.unstacks(layout);
    for layer in layers {
        match add(&mut writer, layout, layer, loses_stacks) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                plan.refused.insert(layer.name.clone(), error.to_string());
            }
            added => added?,
        }
    }
    if !plan.refused.is_empty() {
        return Ok(plan);
    }
    let describe = |tensor: &Planned| (tensor.name.clone(), tensor.shape.clone());
    plan.tensors = (writer.planned())
        .map(|tensors| tensors.iter().map(describe).collect())
        .collect();
    for (name, shape) in plain {
        writer.plain(Planned::new(name, Dtype::BF16, shape), |_| Ok(()))?;
    }
    plan.warnings = writer.declare()?;
    plan.config = json::print(&writer.config.unwrap_or_default()["quantization_config"]);
    Ok(plan)
}

fn add(writer: &mut Writer, layout: Layout, layer: &Outline, loses_stacks: bool) -> Result<()> {
    let name = &layer.name;
    ensure!(
        !loses_stacks,
        Unsupported,
        "`{name}`: with any layer in {layout}, transformers would not find this model's stacks of experts"
    );
    ensure!(
        !layer.transposed || (layout != Layout::Fp8 && writer.architecture.is_conv1d(name)),
        Unsupported,
        "`{name}` is a Conv1D, which transformers does not decode in this model"
    );
    let destination = writer.architecture.destination(&format!("{name}.weight"));
    if let Some(obstacle) = writer.architecture.obstacle(&destination, layout, false) {
        bail!(Unsupported, "`{name}` is {obstacle}");
    }
    let scheme = Scheme {
        weights: layer.granularity,
        activations: layer.activations,
    };
    writer.quantized(name, None, layer.shape, scheme, |_| Ok(Vec::new()))
}
