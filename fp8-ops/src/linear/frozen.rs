//! Layers for inference, whose weights are already FP8.

use fp8_core::plumbing::{check_placement, ensure, new_output};
use fp8_core::{
    DType, Device, Format, Granularity, Result, ScaledTensor, Stream, Tensor, TensorMut, TensorRef,
    Workspace,
};

use super::arena::{Arena, has_aligned_rows};
use super::cast::check_pair;
use super::checks::{check_bias, check_matrix, output_shape};
use super::pass::Pass;
use super::runner::{Operand, Runner};
use super::weight::Weight;
use super::{Cast, FrozenWeight};
use crate::matmul::{Matmul, check_tensor_core_format, check_weight_only_granularity};
use crate::{MatmulOptions, ScaleRule, Scaling, quantize};

const NEW: &str = "FrozenLinear::new";
const FORWARD: &str = "FrozenLinear::forward";

/// How a frozen layer quantizes its input, always to E4M3.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activations {
    /// It does not: only the weight is FP8. An input of f32 is rounded to bf16.
    Unquantized,
    /// With this calibrated scale for the whole tensor: `real = code × scale`.
    Static(f32),
    /// With scales from its own amax. `PerRow` is a scale for each token.
    Dynamic(Granularity),
    /// With a scale for each token, from the lesser of its amax and this cap.
    Capped(f32),
}

impl Activations {
    fn cast(self) -> Option<Cast> {
        let cast = |granularity| Cast::dynamic(Format::E4M3, granularity);
        match self {
            Self::Unquantized => None,
            Self::Static(_) => Some(cast(Granularity::PerTensor)),
            Self::Dynamic(granularity) => Some(cast(granularity)),
            Self::Capped(cap) => {
                Some(cast(Granularity::PerRow).rule(ScaleRule::new().max_amax(cap)))
            }
        }
    }

    fn check(self, weight: Weight) -> Result<()> {
        let granularity = weight.parts().granularity;
        if let Self::Static(value) | Self::Capped(value) = self {
            ensure!(
                value.is_normal() && value > 0.0,
                NEW, "activations" => "must hold a finite and positive value, but it is {self:?}"
            );
        }
        let Some(cast) = self.cast() else {
            ensure!(
                matches!(weight, Weight::Dense(_)),
                NEW => "a sparse weight needs quantized `activations`, but they are {self:?}"
            );
            return check_weight_only_granularity(NEW, "weight", granularity);
        };
        let activations = ("activations", cast.granularity);
        check_pair(NEW, activations, ("weight", granularity))
    }
}

/// A linear layer for inference: an FP8 weight of `[N, K]`, a bias, and a way to take the input.
///
/// It changes nothing and saves nothing, so any threads and streams can share it. The weight is a
/// scaled tensor, a view of one, or a sparse weight of `fp8-sparse`.
///
/// ```
/// use fp8_ops::linear::{Activations, FrozenLinear};
/// use fp8_ops::{DType, Device, Format, Granularity, MatmulOptions, Tensor, Workspace, quantize};
///
/// let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
/// let zeros = |shape| Tensor::zeros(&device, DType::BF16, shape);
/// let weight = quantize(&zeros([32, 64])?, Format::E4M3, Granularity::PerRow)?;
/// let layer = FrozenLinear::new(weight, None, Activations::Dynamic(Granularity::PerRow))?;
///
/// let x = zeros([8, 64])?;
/// let mut y = layer.forward(&x)?;
///
/// // The same, in a form that a graph can capture.
/// let options = MatmulOptions::new(DType::BF16);
/// let mut workspace = Workspace::new(&device, layer.workspace_size(&x, &options)?)?;
/// layer.forward_into(&device.default_stream(), &x, &options, &mut y, &mut workspace)?;
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct FrozenLinear<W = ScaledTensor> {
    weight: W,
    bias: Option<Tensor>,
    activations: Activations,
    /// That of static activations, on the device.
    input_scale: Option<Tensor>,
}

impl FrozenLinear {
    /// Quantizes a copy of an `[N, K]` weight to E4M3, on the default stream, and copies the bias.
    ///
    /// The weight gets a scale for each row, or for each 128×128 block if the activations have one
    /// for each 1×128 block.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new) and [`quantize`].
    pub fn quantize<'a>(
        weight: impl Into<TensorRef<'a>>,
        bias: Option<TensorRef>,
        activations: Activations,
    ) -> Result<Self> {
        let granularity = match activations {
            Activations::Dynamic(Granularity::Group1x128) => Granularity::Block128x128,
            _ => Granularity::PerRow,
        };
        let weight = quantize(weight.into(), Format::E4M3, granularity)?;
        let bias = bias.map(|bias| bias.to_device(weight.device()));
        Self::new(weight, bias.transpose()?, activations)
    }
}

impl<W: FrozenWeight> FrozenLinear<W> {
    /// Joins the parts.
    ///
    /// Activations in 1×128 blocks go with a weight in 1×128 or 128×128 blocks. All others
    /// go with a weight that is scaled per tensor or per row, and unquantized ones also with a
    /// weight in 128×128 blocks.
    ///
    /// # Errors
    ///
    /// - The weight is not a matrix, or has an FNUZ format on a GPU.
    /// - The bias is not `[N]` of f32, f16 or bf16 on the same device.
    /// - The activations do not go with the weight, or their scale or cap is not positive.
    pub fn new(weight: W, bias: Option<Tensor>, activations: Activations) -> Result<Self> {
        let (parts, bias_view) = (weight.as_weight().parts(), bias.as_ref().map(Tensor::view));
        let device = parts.scales.device();
        check_bias(NEW, bias_view.as_ref(), parts.shape)?;
        let stream = device.default_stream();
        check_placement(NEW, &stream, &[("bias", bias_view.as_ref())], &[])?;
        if !device.is_cpu() {
            check_tensor_core_format(NEW, "weight", parts.format)?;
        }
        activations.check(weight.as_weight())?;
        let input_scale = match activations {
            Activations::Static(scale) => Some(Tensor::from_slice(device, &[scale], [1])?),
            _ => None,
        };
        Ok(Self {
            weight,
            bias,
            activations,
            input_scale,
        })
    }

    /// The weight, to multiply by an input that a fused op has already quantized.
    pub fn weight(&self) -> &W {
        &self.weight
    }

    /// The bias: `[N]`.
    pub fn bias(&self) -> Option<TensorRef<'_>> {
        self.bias.as_ref().map(Tensor::view)
    }

    /// How the input is quantized.
    pub fn activations(&self) -> Activations {
        self.activations
    }

    /// Takes `x[…, K]` to a new tensor of `[…, N]` in its dtype, on the default stream.
    ///
    /// # Errors
    ///
    /// If `x` has another width or device, or is not f32, f16 or bf16. Also if the device is out of
    /// memory, or during a capture.
    pub fn forward<'a>(&self, x: impl Into<TensorRef<'a>>) -> Result<Tensor> {
        let (x, weight) = (x.into(), self.weight.as_weight().parts());
        let device = weight.scales.device();
        let shape = output_shape(FORWARD, &x, weight.shape)?;
        let options = MatmulOptions::new(x.dtype());
        let mut workspace = Workspace::new(device, self.workspace_size(x, &options)?)?;
        let mut out = new_output(FORWARD, device, x.dtype(), shape)?;
        let stream = device.default_stream();
        self.forward_into(&stream, x, &options, &mut out, &mut workspace)?;
        Ok(out)
    }

    /// The bytes of workspace that [`forward_into`](Self::forward_into) needs for `x`, or for fewer
    /// of its rows.
    ///
    /// # Errors
    ///
    /// If `x` has another width, or is not f32, f16 or bf16.
    pub fn workspace_size<'a>(
        &self,
        x: impl Into<TensorRef<'a>>,
        options: &MatmulOptions,
    ) -> Result<usize> {
        let (x, weight) = (x.into(), self.weight.as_weight().parts().shape);
        output_shape(FORWARD, &x, weight)?;
        let sizes = [x.rows(), weight[0]];
        let out = Arena::unbacked(x.device()).take(FORWARD, options.out_dtype(), sizes)?;
        self.pass(x, options, out).dry_run()
    }

    /// [`forward`](Self::forward) with no allocation or synchronization, so it can be captured.
    ///
    /// `options` are those of the GEMM. The layer adds its bias and `pad_k`.
    ///
    /// # Errors
    ///
    /// If a shape, a dtype or an option does not fit, a tensor is not on the stream's device, `out`
    /// overlaps `x`, or the workspace is too small. `out` is then unchanged.
    pub fn forward_into<'a>(
        &self,
        stream: &Stream,
        x: impl Into<TensorRef<'a>>,
        options: &MatmulOptions,
        out: impl Into<TensorMut<'a>>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (x, out, weight) = (x.into(), out.into(), self.weight.as_weight().parts());
        let out = out.view();
        output_shape(FORWARD, &x, weight.shape)?;
        check_matrix(FORWARD, "out", Some(&out), [x.rows(), weight.shape[0]])?;
        let inputs = [("x", Some(&x)), ("weight", Some(&weight.scales))];
        let outputs = [("out", Some(&out)), ("", None), ("", None)];
        (self.pass(x, options, out)).execute(stream, &inputs, outputs, workspace)
    }

    fn pass<'a>(
        &'a self,
        x: TensorRef<'a>,
        options: &MatmulOptions<'a>,
        out: TensorRef<'a>,
    ) -> Inference<'a, W> {
        let options = options.pad_k(true);
        Inference {
            layer: self,
            x,
            options: self.bias().map_or(options, |bias| options.bias(bias)),
            out,
        }
    }
}

struct Inference<'a, W> {
    layer: &'a FrozenLinear<W>,
    x: TensorRef<'a>,
    options: MatmulOptions<'a>,
    /// Borrowed mutably, except in a dry run.
    out: TensorRef<'a>,
}

// SAFETY: it writes only `out`.
unsafe impl<W: FrozenWeight> Pass for Inference<'_, W> {
    const OP: &'static str = FORWARD;

    fn device(&self) -> &Device {
        self.x.device()
    }

    fn steps<'r>(&'r self, runner: &mut Runner<'r>) -> Result<()> {
        let (layer, x) = (self.layer, self.x);
        let Some(cast) = layer.activations.cast() else {
            let x = match x.dtype() {
                DType::F32 => runner.copy_as(x, DType::BF16)?,
                _ if has_aligned_rows(&x) => x,
                dtype => runner.copy_as(x, dtype)?,
            };
            let Weight::Dense(weight) = layer.weight.as_weight() else {
                unreachable!("`new` has checked it")
            };
            return runner.run(&Matmul::weight_only(x, weight, &self.options), self.out);
        };
        let operand = Operand {
            source: x,
            transposed: false,
            cast,
            scaling: (layer.input_scale.as_ref()).map_or(Scaling::Dynamic(cast.rule), |scale| {
                Scaling::Scale(scale.view())
            }),
        };
        let x = runner.prepare(operand, None)?;
        runner.multiply(x, &layer.weight, &self.options, self.out)
    }
}
