//! The forward pass, over the caller's memory.

use fp8_core::{Device, Result, ScaledTensorRef, Stream, TensorMut, TensorRef, Workspace};

use super::checks::{check_bias, check_matrix, output_shape};
use super::delayed::Role;
use super::pass::Pass;
use super::runner::{Operand, Runner, Target};
use super::saved::{Kept, KeptInput, Layout};
use super::{Cast, DelayedScales, Keep, Recipe};
use crate::quantize::check_high_precision;
use crate::vendor::UnquantizedMm;

/// One forward pass, `out = x · weightᵀ + bias`, over tensors that the caller owns.
///
/// It neither allocates nor synchronizes, so it can be captured in a graph. `x` is `[…, K]` and
/// `weight` is `[N, K]`, at any sizes and row strides. Each tensor is f32, f16 or bf16. They are
/// quantized as they are, so the dtype of `out` is all that autocast has to set.
///
/// ```
/// use fp8_ops::linear::{Backward, Forward, GradientsMut, Keep, Recipe};
/// use fp8_ops::{DType, Device, Tensor, Workspace};
///
/// let device = Device::cpu(); // or Device::cuda(0)?
/// let (stream, recipe) = (device.default_stream(), Recipe::tensorwise());
/// let zeros = |shape| Tensor::zeros(&device, DType::BF16, shape);
/// let (x, weight, mut y) = (zeros([8, 64])?, zeros([32, 64])?, zeros([8, 32])?);
///
/// let pass = Forward::new(recipe, &x, &weight, &mut y);
/// let mut saved = Tensor::zeros(&device, DType::U8, [pass.saved_size(Keep::Input)?])?;
/// let pass = pass.save(Keep::Input, &mut saved);
/// let mut workspace = Workspace::new(&device, pass.workspace_size()?)?;
/// pass.run(&stream, &mut workspace)?;
///
/// let (grad_y, mut grad_weight) = (zeros([8, 32])?, zeros([32, 64])?);
/// let gradients = GradientsMut::new().weight(&mut grad_weight);
/// let pass = Backward::new(recipe, &grad_y, &weight, gradients).saved(Keep::Input, &saved);
/// let mut workspace = Workspace::new(&device, pass.workspace_size()?)?;
/// pass.run(&stream, &mut workspace)?;
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Forward<'a> {
    recipe: Recipe,
    x: TensorRef<'a>,
    weight: TensorRef<'a>,
    bias: Option<TensorRef<'a>>,
    out: TensorMut<'a>,
    saved: Option<(Keep, TensorMut<'a>)>,
    /// Borrowed mutably, since the pass records amaxes in it.
    delayed: &'a DelayedScales,
}

impl<'a> Forward<'a> {
    /// A pass with no bias, which saves nothing.
    pub fn new(
        recipe: Recipe,
        x: impl Into<TensorRef<'a>>,
        weight: impl Into<TensorRef<'a>>,
        out: impl Into<TensorMut<'a>>,
    ) -> Self {
        Self {
            recipe,
            x: x.into(),
            weight: weight.into(),
            bias: None,
            out: out.into(),
            saved: None,
            delayed: DelayedScales::none(),
        }
    }

    /// Adds a vector of N values to each row.
    pub fn bias(mut self, bias: impl Into<TensorRef<'a>>) -> Self {
        self.bias = Some(bias.into());
        self
    }

    /// Fills `saved` for [`Backward::saved`](super::Backward::saved). It is a vector of
    /// [`saved_size`](Self::saved_size) u8, aligned to 16.
    pub fn save(mut self, keep: Keep, saved: impl Into<TensorMut<'a>>) -> Self {
        self.saved = Some((keep, saved.into()));
        self
    }

    /// The layer's state, which a recipe with delayed casts needs.
    pub fn delayed(mut self, scales: &'a mut DelayedScales) -> Self {
        self.delayed = scales;
        self
    }

    /// The bytes that [`save`](Self::save) needs.
    ///
    /// # Errors
    ///
    /// If a shape or a dtype does not fit.
    pub fn saved_size(&self, keep: Keep) -> Result<usize> {
        self.check_tensors()?;
        self.saved_layout().size(self.x.device(), keep)
    }

    /// The bytes of workspace that this pass needs: mostly the codes of `x` and `weight`.
    ///
    /// # Errors
    ///
    /// If a shape or a dtype does not fit, or `saved` or `delayed` does not fit the recipe.
    pub fn workspace_size(&self) -> Result<usize> {
        self.check()?;
        self.dry_run()
    }

    /// Queues the pass on `stream`.
    ///
    /// # Errors
    ///
    /// As for [`workspace_size`](Self::workspace_size). Also if a tensor is not on the stream's
    /// device, an output overlaps another argument, or the workspace is too small.
    pub fn run(self, stream: &Stream, workspace: &mut Workspace) -> Result<()> {
        self.check()?;
        let (out, saved) = (self.out.view(), self.saved().map(|(_, bytes)| bytes));
        let delayed = self.delayed.any_tensor();
        let inputs = [
            ("x", Some(&self.x)),
            ("weight", Some(&self.weight)),
            ("bias", self.bias.as_ref()),
            ("delayed", delayed.as_ref()),
        ];
        let outputs = [("out", Some(&out)), ("saved", saved.as_ref()), ("", None)];
        self.execute(stream, &inputs, outputs, workspace)
    }

    fn check(&self) -> Result<()> {
        self.check_tensors()?;
        self.delayed.check(Self::OP, &self.recipe)
    }

    fn check_tensors(&self) -> Result<()> {
        let (op, weight) = (Self::OP, self.weight.shape());
        output_shape(op, &self.x, weight)?;
        check_high_precision(op, "weight", self.weight.dtype())?;
        check_bias(op, self.bias.as_ref(), weight)?;
        let sizes = [self.x.rows(), self.weight.rows()];
        check_matrix(op, "out", Some(&self.out.view()), sizes)
    }

    fn saved(&self) -> Option<(Keep, TensorRef<'_>)> {
        (self.saved.as_ref()).map(|(keep, bytes)| (*keep, bytes.view()))
    }

    fn saved_layout(&self) -> Layout<'_> {
        Layout {
            op: Self::OP,
            recipe: &self.recipe,
            input: [self.x.rows(), self.x.cols()],
            output_dtype: self.out.dtype(),
        }
    }

    /// The transpose of `x`, if it is saved in FP8.
    fn saved_transpose<'r>(&'r self, kept: &Kept<'r>) -> Option<Target<'r>> {
        let (KeptInput::Transposed(out), [_, cast]) = kept.input.zip(self.recipe.grad_weight)?
        else {
            return None;
        };
        let operand = Operand {
            source: self.x,
            transposed: true,
            cast,
            scaling: self.delayed.scaling(Role::Input, cast, None),
        };
        Some((operand, out))
    }

    /// Quantizes `source` for the product, and writes its amax and its transpose if they are kept.
    fn prepare<'r>(
        &'r self,
        runner: &mut Runner<'r>,
        (role, source, cast): (Role, TensorRef<'r>, Cast),
        kept_amax: Option<TensorRef<'r>>,
        transpose: Option<Target<'r>>,
    ) -> Result<ScaledTensorRef<'r>> {
        // The quantize reports one amax at no cost, unless it needs that amax before it starts.
        let mut reported = self.delayed.amax(role);
        match kept_amax {
            Some(amax) if cast.needs_tensor_amax() || reported.is_some() => {
                runner.tensor_amax(source, amax)?;
            }
            _ => reported = reported.or(kept_amax),
        }
        let operand = Operand {
            source,
            transposed: false,
            cast,
            scaling: self.delayed.scaling(role, cast, kept_amax),
        };
        let target = runner.place(operand, None)?;
        runner.quantize(target, transpose, reported)?;
        Ok(target.1)
    }
}

// SAFETY: it writes `out`, parts of `saved` and the amaxes of `delayed`, all borrowed mutably.
unsafe impl Pass for Forward<'_> {
    const OP: &'static str = "linear forward";

    fn device(&self) -> &Device {
        self.x.device()
    }

    fn steps<'r>(&'r self, runner: &mut Runner<'r>) -> Result<()> {
        let (kept, out) = (self.saved_layout().open(self.saved())?, self.out.view());
        if let Some(KeptInput::Unquantized(copy)) = kept.input {
            runner.convert(self.x, copy)?;
        }
        let Some([input_cast, weight_cast]) = self.recipe.output else {
            let product = UnquantizedMm {
                op: Self::OP,
                a: self.x,
                b: self.weight,
                transposed: [false, true],
                bias: self.bias,
                add_to_output: false,
            };
            return runner.multiply_unquantized(product, out.dtype(), out);
        };

        let input = (Role::Input, self.x, input_cast);
        let x = self.prepare(runner, input, kept.input_amax, self.saved_transpose(&kept))?;
        let weight = (Role::Weight, self.weight, weight_cast);
        let weight = self.prepare(runner, weight, kept.weight_amax, None)?;
        let options = (self.recipe.matmul_options(out.dtype()))
            .accumulation(self.recipe.forward_accumulation);
        let options = self.bias.map_or(options, |bias| options.bias(bias));
        runner.multiply(x, weight, &options, out)
    }
}
