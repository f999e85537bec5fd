//! A layer of experts for inference, whose weights are already FP8.

use fp8_core::plumbing::{
    DeviceInfo, check_placement, device_info, ensure, new_output, new_workspace,
};
use fp8_core::{
    DType, Device, Format, Granularity, Result, ScaledTensorRef, Stream, Tensor, TensorMut,
    TensorRef, Workspace,
};

use super::steps::take_rows;
use super::{Projection, Storage};
use crate::linear::Cast;
use crate::linear::arena::Arena;
use crate::linear::checks::check_matrix;
use crate::linear::pass::Pass;
use crate::linear::runner::Runner;
use crate::matmul::Matmul;
use crate::quantize::check_high_precision;
use crate::{
    Accumulation, Activation, GatedOutput, Groups, MatmulOptions, QuantizeOptions, ScaleRule,
    Source, WriteMode, combine_rows_into, quantize_batched, quantize_into, quantize_scatter_into,
    quantize_workspace_size, route_into,
};

const NEW: &str = "FrozenExperts::new";
const FORWARD: &str = "FrozenExperts::forward";

/// That of the results of both GEMMs, whatever the tokens' is: f16 could overflow between them.
const INNER_DTYPE: DType = DType::BF16;

/// With fewer rows for an average expert, the plain GEMM's small tiles read the weights faster than
/// the gated GEMM's. On an H100 the plain one wins at 8 rows, and the gated one at 32.
const GATED_ROWS: usize = 16;

/// A mixture-of-experts layer for inference, from the router's choices to their weighted sum:
///
/// `out[t] = Σⱼ weights[t, j] × down(activation(gate(x[t])) × up(x[t]))`, by expert `choices[t, j]`.
///
/// Activations are quantized to E4M3 as they come: per token against weights that are scaled per
/// tensor or row, and otherwise in 1×128 blocks. The layer changes nothing, so any threads and
/// streams can share it.
///
/// ```
/// use fp8_ops::experts::FrozenExperts;
/// use fp8_ops::{Activation, DType, Device, Granularity, Tensor};
///
/// let device = Device::cpu(); // or Device::cuda(0)?
/// let zeros = |shape: &[usize]| Tensor::zeros(&device, DType::BF16, shape);
/// let (gate_up, down) = (zeros(&[4, 2 * 48, 64])?, zeros(&[4, 64, 48])?);
/// let layer = FrozenExperts::quantize(&gate_up, &down, Granularity::PerRow, Activation::Silu)?;
///
/// let choices = Tensor::from_slice(&device, &[0, 3, 1, 3, 2, 0], [3, 2])?;
/// let weights = Tensor::from_slice(&device, &[0.5f32; 6], [3, 2])?;
/// assert_eq!(layer.forward(&zeros(&[3, 64])?, &choices, &weights)?.shape(), [3, 64]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct FrozenExperts<T = Tensor> {
    gate_up: Projection<T>,
    down: Projection<T>,
    activation: Activation,
    accumulation: Accumulation,
    first_expert: usize,
    total_experts: usize,
}

impl FrozenExperts {
    /// Quantizes copies of `gate_up[E, 2H, K]` and `down[E, K, H]` to E4M3, on the default stream.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new) and [`quantize_batched`].
    pub fn quantize<'a>(
        gate_up: impl Into<TensorRef<'a>>,
        down: impl Into<TensorRef<'a>>,
        granularity: Granularity,
        activation: Activation,
    ) -> Result<Self> {
        let quantize = |weight: TensorRef| {
            let (codes, scales) = quantize_batched(weight, Format::E4M3, granularity)?;
            Projection::new(codes, scales, granularity, None)
        };
        Self::new(
            quantize(gate_up.into())?,
            quantize(down.into())?,
            activation,
        )
    }
}

impl<T: Storage> FrozenExperts<T> {
    /// Joins `gate_up` of `[E, 2H, K]`, with each expert's gate before its up projection, and
    /// `down` of `[E, K, H]`.
    ///
    /// # Errors
    ///
    /// If their shapes do not fit each other, or they are on different devices.
    pub fn new(
        gate_up: Projection<T>,
        down: Projection<T>,
        activation: Activation,
    ) -> Result<Self> {
        let [experts, k, h] = down.sizes();
        ensure!(
            gate_up.sizes() == [experts, 2 * h, k],
            NEW, "gate_up" => "must be {experts}×{}×{k}, as the down projection is {}, but it is {}",
            2 * h,
            down.codes().shape(),
            gate_up.codes().shape()
        );
        let stream = gate_up.codes().device().default_stream();
        check_placement(NEW, &stream, &[("down", Some(&down.codes()))], &[])?;
        Ok(Self {
            gate_up,
            down,
            activation,
            accumulation: Accumulation::default(),
            first_expert: 0,
            total_experts: experts,
        })
    }

    /// Says that these are the experts from `first_expert` on, of the `total_experts` that the
    /// router chooses among. The outputs of all the shards add up to the whole layer's.
    ///
    /// # Errors
    ///
    /// If the experts would end after `total_experts`.
    pub fn shard(self, first_expert: usize, total_experts: usize) -> Result<Self> {
        let experts = self.down.sizes()[0];
        ensure!(
            first_expert.saturating_add(experts) <= total_experts,
            "FrozenExperts::shard", "total_experts" => "must cover the {experts} experts from \
             {first_expert} on, but it is {total_experts}"
        );
        Ok(Self {
            first_expert,
            total_experts,
            ..self
        })
    }

    /// How both GEMMs accumulate. The default is [`Accumulation::Precise`].
    #[must_use]
    pub fn accumulation(self, accumulation: Accumulation) -> Self {
        Self {
            accumulation,
            ..self
        }
    }

    /// The gate and up projections: `[E, 2H, K]`.
    pub fn gate_up(&self) -> &Projection<T> {
        &self.gate_up
    }

    /// The down projection: `[E, K, H]`.
    pub fn down(&self) -> &Projection<T> {
        &self.down
    }

    /// Takes `x[…, K]` to a new tensor of its shape and dtype, on the default stream.
    ///
    /// `choices[…, J]` holds the ids of each token's experts, as i32, u32, i64 or u64, and `weights`
    /// has its shape. An expert that is chosen twice counts twice. An id that the layer does not
    /// hold, such as −1, adds nothing.
    ///
    /// # Errors
    ///
    /// If a shape or a dtype does not fit, or a tensor is on another device. Also if the device is
    /// out of memory, or during a capture.
    pub fn forward<'a>(
        &self,
        x: impl Into<TensorRef<'a>>,
        choices: impl Into<TensorRef<'a>>,
        weights: impl Into<TensorRef<'a>>,
    ) -> Result<Tensor> {
        let (x, choices, device) = (x.into(), choices.into(), self.device());
        let bytes = self.workspace_size(x.rows(), choices.cols())?;
        let mut workspace = new_workspace(FORWARD, device, bytes)?;
        let mut out = new_output(FORWARD, device, x.dtype(), x.shape())?;
        let stream = device.default_stream();
        self.forward_into(&stream, x, choices, weights, &mut out, &mut workspace)?;
        Ok(out)
    }

    /// The bytes of workspace that [`forward_into`](Self::forward_into) needs for this many tokens,
    /// or for fewer, with `choices` experts each.
    ///
    /// # Errors
    ///
    /// If the device cannot run the layer, or the size overflows.
    pub fn workspace_size(&self, tokens: usize, choices: usize) -> Result<usize> {
        // Without the gated GEMM, each token takes more.
        let most_ungated = (GATED_ROWS - 1).saturating_mul(self.total_experts) / choices.max(1);
        let size = self.exact_workspace_size(tokens, choices)?;
        match most_ungated < tokens {
            true => Ok(size.max(self.exact_workspace_size(most_ungated, choices)?)),
            false => Ok(size),
        }
    }

    fn exact_workspace_size(&self, tokens: usize, choices: usize) -> Result<usize> {
        let mut arena = Arena::unbacked(self.device());
        let x = arena.take(FORWARD, INNER_DTYPE, [tokens, self.down.sizes()[1]])?;
        let choices = arena.take(FORWARD, DType::I32, [tokens, choices])?;
        let pass = Inference {
            layer: self,
            x,
            choices,
            weights: choices,
            out: x,
        };
        pass.dry_run()
    }

    /// [`forward`](Self::forward) with no allocation or synchronization, so it can be captured.
    /// `out` may have another dtype than `x`.
    ///
    /// # Errors
    ///
    /// If a shape or a dtype does not fit, a tensor is not on the stream's device, `out` overlaps an
    /// input, or the workspace is too small. `out` is then unchanged.
    pub fn forward_into<'a, 'b>(
        &self,
        stream: &Stream,
        x: impl Into<TensorRef<'a>>,
        choices: impl Into<TensorRef<'a>>,
        weights: impl Into<TensorRef<'a>>,
        out: impl Into<TensorMut<'b>>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (x, choices, weights, out) = (x.into(), choices.into(), weights.into(), out.into());
        let out = out.view();
        self.check(&x, &choices, &weights)?;
        check_matrix(FORWARD, "out", Some(&out), [x.rows(), x.cols()])?;
        let pass = Inference {
            layer: self,
            x: x.slice_rows(..)?,
            choices: choices.slice_rows(..)?,
            weights: weights.slice_rows(..)?,
            out: out.slice_rows(..)?,
        };
        let inputs = [
            ("x", Some(&x)),
            ("choices", Some(&choices)),
            ("weights", Some(&weights)),
            ("gate_up", Some(&self.gate_up.codes())),
            ("down", Some(&self.down.codes())),
        ];
        let outputs = [("out", Some(&out)), ("", None), ("", None)];
        pass.execute(stream, &inputs, outputs, workspace)
    }

    fn device(&self) -> &Device {
        self.down.codes().device()
    }

    fn check(&self, x: &TensorRef, choices: &TensorRef, weights: &TensorRef) -> Result<()> {
        let (k, shape) = (self.down.sizes()[1], choices.shape());
        check_high_precision(FORWARD, "x", x.dtype())?;
        ensure!(
            x.shape().last() == Some(&k),
            FORWARD, "x" => "must have the {k} columns that the experts take, but it is {}",
            x.shape()
        );
        ensure!(
            matches!(choices.dtype(), DType::I32 | DType::U32 | DType::I64 | DType::U64),
            FORWARD, "choices" => "must be i32, u32, i64 or u64, but it is {}",
            choices.dtype()
        );
        ensure!(
            choices.rows() == x.rows(),
            FORWARD, "choices" => "must have a row for each of the {} tokens, but it is {shape}",
            x.rows()
        );
        check_matrix(
            FORWARD,
            "weights",
            Some(weights),
            [x.rows(), choices.cols()],
        )
    }

    /// Whether the gated GEMM takes these weights, on their device.
    fn can_fuse_gate(&self) -> bool {
        let has_whole_blocks = match self.gate_up.granularity() {
            Granularity::Group1x128 => false,
            Granularity::Block128x128 => self.down.sizes()[2].is_multiple_of(128),
            _ => true,
        };
        has_whole_blocks
            && self.gate_up.codes().dtype() == DType::E4M3
            && device_info(self.device()).is_none_or(DeviceInfo::is_hopper)
    }
}

/// Its tensors are matrices.
struct Inference<'a, T> {
    layer: &'a FrozenExperts<T>,
    x: TensorRef<'a>,
    choices: TensorRef<'a>,
    weights: TensorRef<'a>,
    /// Borrowed mutably, except in a dry run.
    out: TensorRef<'a>,
}

impl<T: Storage> Inference<'_, T> {
    /// Each choice is one row of both GEMMs.
    fn rows(&self) -> usize {
        self.choices.len()
    }

    fn average_rows(&self) -> usize {
        self.rows().div_ceil(self.layer.total_experts)
    }

    fn options<'r>(&self, projection: &'r Projection<T>, dtype: DType) -> MatmulOptions<'r> {
        let options = MatmulOptions::new(dtype).accumulation(self.layer.accumulation);
        projection.with_bias(options.pad_k(true))
    }

    fn take_input<'r>(
        &self,
        runner: &mut Runner<'r>,
        projection: &Projection<T>,
    ) -> Result<ScaledTensorRef<'r>> {
        let cast = Cast::dynamic(Format::E4M3, projection.input_granularity());
        let sizes = [self.rows(), projection.sizes()[2]];
        take_rows(FORWARD, &mut runner.arena, cast, sizes)
    }

    /// Takes the sorted tokens through the gate and up projections, to `activated`.
    fn activate<'r>(
        &'r self,
        runner: &mut Runner<'r>,
        tokens: ScaledTensorRef,
        groups: Groups,
        activated: ScaledTensorRef<'r>,
    ) -> Result<()> {
        let (layer, width) = (self.layer, activated.codes().cols());
        let (a, b) = (tokens.into(), layer.gate_up.batch()?);
        let gated = |runner: &mut Runner<'r>, dtype, out: GatedOutput| {
            let options = self.options(&layer.gate_up, dtype);
            let matmul = Matmul::batched(a, b, Some(&groups), &options).gated(layer.activation);
            let matmul = matmul.check()?;
            match runner.live()? {
                Some((stream, ref mut scratch)) => matmul.run_gated(stream, out, scratch),
                None => runner.needs(matmul.workspace_size()?),
            }
        };
        let out = runner.writable_scaled(activated)?;
        let values = if self.average_rows() < GATED_ROWS || !layer.can_fuse_gate() {
            let both = runner.take(INNER_DTYPE, [self.rows(), 2 * width])?;
            let options = self.options(&layer.gate_up, INNER_DTYPE);
            runner.multiply_groups([a, b], groups, &options, both)?;
            let (gate, up) = (both.slice_cols(..width)?, both.slice_cols(width..)?);
            Source::gated(gate, up, layer.activation)
        } else if activated.granularity() == Granularity::Group1x128 {
            return gated(runner, DType::E4M3, out.into());
        } else {
            // A row's scale needs the whole row, which no one tile has.
            let product = runner.take(INNER_DTYPE, [self.rows(), width])?;
            gated(runner, INNER_DTYPE, runner.writable(product)?.into())?;
            product.into()
        };
        let options = QuantizeOptions::new();
        match runner.live()? {
            Some((stream, ref mut scratch)) => quantize_into(stream, values, options, out, scratch),
            None => runner.needs(quantize_workspace_size(values, &options, &out)?),
        }
    }
}

// SAFETY: it writes only `out`.
unsafe impl<T: Storage> Pass for Inference<'_, T> {
    const OP: &'static str = FORWARD;

    fn device(&self) -> &Device {
        self.x.device()
    }

    fn steps<'r>(&'r self, runner: &mut Runner<'r>) -> Result<()> {
        let (layer, [experts, k, _]) = (self.layer, self.layer.down.sizes());
        let offsets = runner.take(DType::I32, [1, experts])?.reshape([experts])?;
        let rows = (runner.take(DType::I32, [1, self.rows()])?).reshape(self.choices.shape())?;
        if let Some(stream) = runner.stream {
            let (offsets, rows) = (runner.writable(offsets)?, runner.writable(rows)?);
            route_into(
                stream,
                self.choices,
                layer.first_expert,
                offsets,
                rows,
                None,
            )?;
        }
        let groups = Groups::packed(offsets).expected_rows(self.average_rows());

        let activated = self.take_input(runner, &layer.down)?;
        runner.scope(|runner| {
            let tokens = self.take_input(runner, &layer.gate_up)?;
            if let Some(stream) = runner.stream {
                let out = runner.writable_scaled(tokens)?;
                quantize_scatter_into(stream, self.x, rows, ScaleRule::new(), out)?;
            }
            self.activate(runner, tokens, groups, activated)
        })?;

        let results = runner.take(INNER_DTYPE, [self.rows(), k])?;
        let operands = [activated.into(), layer.down.batch()?];
        let options = self.options(&layer.down, INNER_DTYPE);
        runner.multiply_groups(operands, groups, &options, results)?;
        let Some(stream) = runner.stream else {
            return Ok(());
        };
        let out = runner.writable(self.out)?;
        combine_rows_into(
            stream,
            results,
            rows,
            self.weights,
            WriteMode::Overwrite,
            out,
        )
    }
}
