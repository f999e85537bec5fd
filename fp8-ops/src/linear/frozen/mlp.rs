//! The gated MLP of two frozen layers.

use fp8_core::plumbing::{DeviceInfo, check_placement, device_info, ensure};
use fp8_core::{
    DType, Format, Granularity, Result, ScaledTensor, ScaledTensorRef, Shape, Stream, Tensor,
    TensorMut, TensorRef, Workspace,
};

use super::pass::costliest_input;
use super::view::{Prepared, matrix_of};
use super::{FORWARD, FrozenLinear, FrozenPass, FrozenRef};
use crate::linear::FrozenWeight;
use crate::linear::runner::Runner;
use crate::linear::weight::Weight;
use crate::matmul::Matmul;
use crate::{Activation, GatedOutput, IntoSource, MatmulOptions, MatmulProblem, Source};

/// A gated MLP for inference: `down(activation(gate(x)) × up(x))`.
///
/// The activation never takes a pass of its own. With many rows and a dense weight it is the first
/// GEMM's epilogue, and otherwise it is fused with the quantization or the rounding of the second
/// GEMM's input.
///
/// ```
/// use fp8_ops::linear::{Activations, FrozenLinear, FrozenMlp};
/// use fp8_ops::{Activation, DType, Device, Granularity, Source, Tensor};
///
/// let zeros = |shape| Tensor::zeros(&Device::cpu(), DType::BF16, shape);
/// let per_token = Activations::Dynamic(Granularity::PerRow);
/// let layer = |shape| FrozenLinear::quantize(&zeros(shape)?, None, per_token);
/// let mlp = FrozenMlp::new(layer([2 * 96, 64])?, Activation::Silu, layer([64, 96])?)?;
/// assert_eq!(mlp.forward(Source::rms_norm(&zeros([8, 64])?))?.shape(), [8, 64]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct FrozenMlp<W = ScaledTensor> {
    gate_up: FrozenLinear<W>,
    activation: Activation,
    down: FrozenLinear<W>,
}

impl<W: FrozenWeight> FrozenMlp<W> {
    /// `gate_up` has the rows of the gate, then those of the up projection.
    ///
    /// # Errors
    ///
    /// If `gate_up` does not have two rows for each column of `down`, or is on another device.
    pub fn new(
        gate_up: FrozenLinear<W>,
        activation: Activation,
        down: FrozenLinear<W>,
    ) -> Result<Self> {
        const OP: &str = "FrozenMlp::new";
        let (first, second) = (gate_up.view(), down.view());
        check(OP, first.sizes()[0], &second)?;
        let (stream, weight) = (first.device().default_stream(), second.weight.storage());
        check_placement(OP, &stream, &[("down", Some(&weight))], &[])?;
        Ok(Self {
            gate_up,
            activation,
            down,
        })
    }

    /// [`FrozenLinear::forward`], for the whole MLP.
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn forward<'a>(&self, x: impl IntoSource<'a>) -> Result<Tensor> {
        let x = x.into_source();
        let options = MatmulOptions::new(x.original_dtype());
        self.with_pass(x, &options, |pass| pass.allocate_and_run())
    }

    /// The bytes of workspace that serve any input of up to `rows` rows.
    ///
    /// # Errors
    ///
    /// If `options` do not fit the layers.
    pub fn workspace_size_for_rows(&self, rows: usize, options: &MatmulOptions) -> Result<usize> {
        let first = self.gate_up.view();
        let size = |rows| {
            self.with_pass(costliest_input(&first, rows)?, options, |pass| {
                pass.workspace_size()
            })
        };
        // Without the gated GEMM, each row takes more.
        Ok(size(rows)?.max(size(rows.min(gated_rows(&self.down.view()) - 1))?))
    }

    /// [`FrozenLinear::forward_into`], for the whole MLP.
    ///
    /// A bias, a forced plan and adding to the output apply to the second GEMM alone. The values
    /// between the two have the dtype of the output.
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn forward_into<'a>(
        &self,
        stream: &Stream,
        x: impl IntoSource<'a>,
        options: &MatmulOptions,
        out: impl Into<TensorMut<'a>>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        self.with_pass(x.into_source(), options, |pass| {
            pass.run(stream, out.into(), workspace)
        })
    }

    fn with_pass<T>(
        &self,
        x: Source,
        options: &MatmulOptions,
        then: impl FnOnce(FrozenPass) -> T,
    ) -> T {
        then(
            FrozenPass::new(x, &[self.gate_up.view()], options)
                .gated(self.activation, &self.down.view()),
        )
    }
}

/// Checks that `down` can read the activation of a gate and an up with `rows` rows in all.
pub(super) fn check(op: &str, rows: usize, down: &FrozenRef) -> Result<()> {
    let [_, width] = down.sizes();
    ensure!(
        rows == 2 * width,
        op, "gate_up" => "must have {} rows, as `down` has {width} columns, but it has {rows}",
        2 * width
    );
    Ok(())
}

/// The steps up to the input of `down`.
pub(super) fn activate<'r>(
    runner: &mut Runner<'r>,
    pass: &FrozenPass<'r>,
    sum: Option<TensorRef<'r>>,
    (activation, down): (Activation, &FrozenRef<'r>),
) -> Result<Prepared<'r>> {
    let mut options = pass.options.add_to_output(false);
    (options.bias, options.settings.plan) = (None, None);
    let ([rows, _], [_, width]) = (matrix_of(pass.x.shape(FORWARD)?), down.sizes());
    let mut gated = options;
    if takes_codes(down) {
        gated.settings.out_dtype = DType::E4M3;
    }
    let chosen = (rows >= gated_rows(down)).then(|| gated_weight(pass.layers, rows, &gated));
    let Some((layer, weight)) = chosen.flatten() else {
        let both = runner.take(options.out_dtype(), [rows, 2 * width])?;
        pass.side_by_side(runner, &options, sum, both)?;
        let (gate, up) = (both.slice_cols(..width)?, both.slice_cols(width..)?);
        return down.prepare(runner, Source::gated(gate, up, activation), None);
    };

    let Prepared::Quantized(x) = layer.prepare(runner, pass.x, sum)? else {
        unreachable!("`gated_weight` refuses a weight-only layer")
    };
    let (hidden, out): (Source, GatedOutput) = if takes_codes(down) {
        let codes = runner.take_scaled(
            Shape::new(FORWARD, &[rows, width])?,
            Granularity::Group1x128,
        )?;
        (codes.into(), runner.writable_scaled(codes)?.into())
    } else {
        let values = runner.take(gated.out_dtype(), [rows, width])?;
        (values.into(), runner.writable(values)?.into())
    };
    let gated = layer.options(&gated)?;
    let matmul = Matmul::scaled(x, weight, &gated).gated(activation);
    let matmul = matmul.check()?;
    match runner.live()? {
        Some((stream, ref mut scratch)) => matmul.run_gated(stream, out, scratch),
        None => runner.needs(matmul.workspace_size()?),
    }?;
    down.prepare(runner, hidden, None)
}

/// Whether the gated GEMM can quantize for `down`. A tile holds whole blocks, but not whole rows.
fn takes_codes(down: &FrozenRef) -> bool {
    matches!(down.input_scaling(), Some((Granularity::Group1x128, _)))
}

/// The fewest rows at which the gated GEMM's large tiles pay. It saves less if a quantize follows.
fn gated_rows(down: &FrozenRef) -> usize {
    if takes_codes(down) { 512 } else { 1024 }
}

/// The one layer and its weight, if the gated GEMM suits them.
fn gated_weight<'r>(
    layers: &'r [FrozenRef<'r>],
    rows: usize,
    options: &MatmulOptions,
) -> Option<(&'r FrozenRef<'r>, ScaledTensorRef<'r>)> {
    let [layer] = layers else { return None };
    let Weight::Dense(weight) = layer.weight else {
        return None;
    };
    let ([n, k], device) = (layer.sizes(), layer.device());
    let problem = MatmulProblem::new([rows, n / 2, k], [Format::E4M3, weight.format()], options);
    let problem = problem.b_granularity(weight.granularity()).gated();
    // The two ways round differently, so a choice by M would break batch invariance.
    let is_chosen = !options.settings.batch_invariant
        && layer.input_scaling().is_some()
        && device_info(device).is_none_or(DeviceInfo::is_hopper)
        && problem.workspace_size(device).is_ok();
    is_chosen.then_some((layer, weight))
}
