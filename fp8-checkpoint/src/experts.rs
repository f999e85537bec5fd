//! From views of experts to the operand of a grouped GEMM, and to a layer that runs.

use fp8_ops::experts::{FrozenExperts, Projection};
use fp8_ops::{Activation, Device, Granularity, ScaledBatch, Tensor};

use crate::error::{Context, bail, ensure};
use crate::linear::{check_tensor_core_format, fuse_biases};
use crate::load::{Fused, shared_activations};
use crate::quantized::scale_grid;
use crate::{Activations, Layer, Result};

/// One projection of all of a layer's experts, loaded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Experts {
    /// `[E, N, K]`.
    pub codes: Tensor,
    /// f32, with one grid for each expert, as [`ScaledBatch::from_parts`] takes them.
    pub scales: Tensor,
    /// Which codes of one expert share a scale.
    pub granularity: Granularity,
    /// `[E, N]` of f32, if any expert has a bias.
    pub bias: Option<Tensor>,
    /// How the input is meant to be quantized. A static scale is the largest of the experts'.
    pub activations: Activations,
}

impl Experts {
    /// The second operand of [`grouped_mm`](fp8_ops::grouped_mm).
    ///
    /// # Errors
    ///
    /// If the fields have been changed, and no longer fit each other.
    pub fn batch(&self) -> Result<ScaledBatch<'_>> {
        Ok(ScaledBatch::from_parts(
            &self.codes,
            &self.scales,
            self.granularity,
        )?)
    }
}

/// Loads a layer of experts that is ready to run. `gate_up` has the views of the gates and of the up
/// projections, or of one whole stack whose rows have each expert's gate first. To shard the rows of
/// such a stack, [slice](Layer::slice_rows) it into its gate and its up projection, and shard both.
///
/// The layer always quantizes its activations dynamically, whatever the config declares.
///
/// ```no_run
/// use fp8_checkpoint::{Checkpoint, load_experts};
/// use fp8_ops::{Activation, Device};
///
/// let model = Checkpoint::open("my-moe-fp8")?;
/// let views = |name| model.experts(&format!("model.layers.0.mlp.experts.*.{name}"));
/// let (gate, up, down) = (views("gate_proj")?, views("up_proj")?, views("down_proj")?);
/// // This rank holds the experts from the eighth on.
/// let layer = load_experts(&[&gate[8..], &up[8..]], &down[8..], Activation::Silu, &Device::cpu())?
///     .shard(8, down.len())?;
/// # Ok::<(), fp8_checkpoint::Error>(())
/// ```
///
/// # Errors
///
/// As for [`fuse_experts`] and [`FrozenExperts::new`]. Also if `gate_up` is neither of those two,
/// or the codes are FNUZ and have not been [recoded](Layer::recode_fnuz).
pub fn load_experts(
    gate_up: &[&[Layer]],
    down: &[Layer],
    activation: Activation,
    device: &Device,
) -> Result<FrozenExperts> {
    check_halves(gate_up)?;
    let load = |projections: &[&[Layer]]| {
        (projections.iter().copied().flatten()).try_for_each(check_tensor_core_format)?;
        let found = fuse_experts(projections, device)?;
        Projection::new(found.codes, found.scales, found.granularity, found.bias)
            .about(format_args!("`{}`", projections[0][0].name()))
    };
    FrozenExperts::new(load(gate_up)?, load(&[down])?, activation)
        .about(format_args!("`{}`", down[0].name()))
}

/// The layer takes the first half of each expert's rows for its gate. A rank's share of a stack, which
/// may hold only gates, would fit the shapes too.
fn check_halves(gate_up: &[&[Layer]]) -> Result<()> {
    match *gate_up {
        [stack] => stack.iter().try_for_each(|view| {
            let (rows, whole) = (&view.window[0], view.stored.shape[0]);
            ensure!(
                rows.len() == whole,
                InvalidArgument,
                "load_experts: `gate_up` has only the rows {rows:?} of the {whole} of `{}`; slice it \
                 into its gate and its up projection, and shard both",
                view.name()
            );
            Ok(())
        }),
        [gates, ups] => gates.iter().zip(ups).try_for_each(|(gate, up)| {
            ensure!(
                gate.shape() == up.shape(),
                InvalidArgument,
                "load_experts: the gate `{}` is {:?}, but its up projection is {:?}",
                gate.name(),
                gate.shape(),
                up.shape()
            );
            Ok(())
        }),
        _ => bail!(
            InvalidArgument,
            "load_experts: `gate_up` has {} projections, but it must have a gate and an up \
             projection, or one stack of both",
            gate_up.len()
        ),
    }
}

/// Loads experts as one operand. Each of `projections` has a view for every expert, and each expert's
/// views are [fused](crate::fuse) in that order.
///
/// ```no_run
/// use fp8_checkpoint::{Checkpoint, fuse_experts};
///
/// let model = Checkpoint::open("my-moe-fp8")?;
/// let gate = model.experts("model.layers.0.mlp.experts.*.gate_proj")?;
/// let up = model.experts("model.layers.0.mlp.experts.*.up_proj")?;
/// // This rank holds the first eight experts.
/// let gate_up = fuse_experts(&[&gate[..8], &up[..8]], &fp8_ops::Device::cpu())?;
/// println!("{}", gate_up.batch()?.shape());
/// # Ok::<(), fp8_checkpoint::Error>(())
/// ```
///
/// # Errors
///
/// If there are no experts, the projections have different numbers of them, or they differ in
/// shape or scheme; and as for [`fuse`](crate::fuse) and [`Layer::bias`].
pub fn fuse_experts(projections: &[&[Layer]], device: &Device) -> Result<Experts> {
    let counts: Vec<_> = projections.iter().map(|views| views.len()).collect();
    let Some(&count) = counts
        .first()
        .filter(|&&first| first > 0 && counts.iter().all(|&n| n == first))
    else {
        bail!(
            InvalidArgument,
            "fuse_experts: `projections` have {counts:?} experts, but they must have the same number, and at least one"
        );
    };
    let first = &projections[0][0];
    let (mut fused, mut biases, mut form) = (Fused::default(), Vec::new(), None);
    let mut activations = first.activations();
    for index in 0..count {
        let views: Vec<_> = projections
            .iter()
            .map(|views| views[index].clone())
            .collect();
        let (shape, granularity, own) = fused.append(&views)?;
        let (name, found) = (views[0].name(), (shape, views[0].format(), granularity));
        let expected = *form.get_or_insert(found);
        ensure!(
            found == expected,
            InvalidArgument,
            "fuse_experts: expert {index}, `{name}`, is {found:?}, but the first is {expected:?}"
        );
        activations = shared_activations(activations, own, name)?;
        if let Some(bias) = fuse_biases(&views)? {
            biases.resize(count * shape[0], 0.0);
            biases[index * shape[0]..][..shape[0]].copy_from_slice(&bias);
        }
    }
    let ([rows, cols], format, granularity) = form.expect("there is an expert");
    let [down, across] = scale_grid([rows, cols], granularity.block_extent());
    let bias = (!biases.is_empty()).then(|| Tensor::from_slice(device, &biases, [count, rows]));
    Ok(Experts {
        codes: Tensor::from_codes(device, &fused.codes, format, [count, rows, cols])?,
        scales: Tensor::from_slice(device, &fused.scales, [count, down, across])?,
        granularity,
        bias: bias.transpose()?,
        activations,
    })
}
