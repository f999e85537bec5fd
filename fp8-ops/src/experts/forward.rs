//! The forward pass of the grouped linear layer.

use fp8_core::{Device, Result, Stream, TensorMut, TensorRef, Workspace};

use super::grouped::{Layer, Orientation};
use crate::Groups;
use crate::linear::Recipe;
use crate::linear::pass::Pass;
use crate::linear::runner::Runner;

/// One forward pass of a grouped linear layer: each group of the rows of `x[M, K]`, times the
/// transpose of its expert in `weight[E, N, K]`.
///
/// `offsets` are those of [`Groups::packed`], such as [`route`](crate::route) gives. Rows of `out`
/// that belong to no group are left as they were. The recipe is [`Recipe::rowwise`] or
/// [`Recipe::blockwise`], and each tensor is f32, f16 or bf16, at any sizes. The pass neither
/// allocates nor synchronizes.
///
/// ```
/// use fp8_ops::experts::{GroupedBackward, GroupedForward};
/// use fp8_ops::linear::{GradientsMut, Recipe};
/// use fp8_ops::{DType, Device, Tensor, Workspace};
///
/// let device = Device::cpu(); // or Device::cuda(0)?
/// let (stream, recipe) = (device.default_stream(), Recipe::rowwise());
/// let zeros = |shape: &[usize]| Tensor::zeros(&device, DType::BF16, shape);
/// let (x, weight, mut y) = (zeros(&[10, 64])?, zeros(&[3, 32, 64])?, zeros(&[10, 32])?);
/// let offsets = Tensor::from_slice(&device, &[7, 7, 10], [3])?;
///
/// let pass = GroupedForward::new(recipe, &x, &weight, &offsets, &mut y);
/// let mut saved = Tensor::zeros(&device, DType::U8, [pass.saved_size()?])?;
/// let pass = pass.save(&mut saved);
/// let mut workspace = Workspace::new(&device, pass.workspace_size()?)?;
/// pass.run(&stream, &mut workspace)?;
///
/// let (grad_y, mut grad_weight) = (zeros(&[10, 32])?, zeros(&[3, 32, 64])?);
/// let gradients = GradientsMut::new().weight(&mut grad_weight);
/// let pass = GroupedBackward::new(recipe, &grad_y, &weight, &offsets, gradients).saved(&saved);
/// let mut workspace = Workspace::new(&device, pass.workspace_size()?)?;
/// pass.run(&stream, &mut workspace)?;
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct GroupedForward<'a> {
    recipe: Recipe,
    x: TensorRef<'a>,
    weight: TensorRef<'a>,
    offsets: TensorRef<'a>,
    out: TensorMut<'a>,
    saved: Option<TensorMut<'a>>,
    codes: Option<TensorRef<'a>>,
}

impl<'a> GroupedForward<'a> {
    /// A pass that quantizes the weight, and saves nothing.
    pub fn new(
        recipe: Recipe,
        x: impl Into<TensorRef<'a>>,
        weight: impl Into<TensorRef<'a>>,
        offsets: impl Into<TensorRef<'a>>,
        out: impl Into<TensorMut<'a>>,
    ) -> Self {
        Self {
            recipe,
            x: x.into(),
            weight: weight.into(),
            offsets: offsets.into(),
            out: out.into(),
            saved: None,
            codes: None,
        }
    }

    /// Keeps the input in FP8 for [`GroupedBackward::saved`](super::GroupedBackward::saved), in a
    /// vector of [`saved_size`](Self::saved_size) u8, aligned to 16.
    pub fn save(mut self, saved: impl Into<TensorMut<'a>>) -> Self {
        self.saved = Some(saved.into());
        self
    }

    /// Takes the weight from what [`GroupedWeightCodes`](super::GroupedWeightCodes) wrote under the
    /// same recipe.
    pub fn codes(mut self, codes: impl Into<TensorRef<'a>>) -> Self {
        self.codes = Some(codes.into());
        self
    }

    /// The bytes that [`save`](Self::save) needs.
    ///
    /// # Errors
    ///
    /// If the recipe, a shape or a dtype does not fit.
    pub fn saved_size(&self) -> Result<usize> {
        let layer = self.check()?;
        layer.size(|arena| layer.take_transpose(arena, [self.x.rows(), self.x.cols()]))
    }

    /// The bytes of workspace that this pass needs: mostly the codes of `x` and `weight`.
    ///
    /// # Errors
    ///
    /// If the recipe, a shape or a dtype does not fit.
    pub fn workspace_size(&self) -> Result<usize> {
        self.dry_run()
    }

    /// Queues the pass on `stream`.
    ///
    /// # Errors
    ///
    /// As for [`workspace_size`](Self::workspace_size). Also if a tensor is not on the stream's
    /// device, an output overlaps another argument, or the workspace is too small.
    pub fn run(self, stream: &Stream, workspace: &mut Workspace) -> Result<()> {
        let (out, saved) = (self.out.view(), self.saved.as_ref().map(TensorMut::view));
        let inputs = [
            ("x", Some(&self.x)),
            ("weight", Some(&self.weight)),
            ("offsets", Some(&self.offsets)),
            ("codes", self.codes.as_ref()),
        ];
        let outputs = [("out", Some(&out)), ("saved", saved.as_ref()), ("", None)];
        self.execute(stream, &inputs, outputs, workspace)
    }

    fn check(&self) -> Result<Layer<'_>> {
        let layer = Layer::new(Self::OP, &self.recipe, self.weight)?;
        let ([_, n, k], m) = (layer.sizes, self.x.rows());
        layer.check_offsets(&self.offsets)?;
        layer.check_rows("x", Some(&self.x), [m, k])?;
        layer.check_rows("out", Some(&self.out.view()), [m, n])?;
        Ok(layer)
    }
}

// SAFETY: it writes `out` and parts of `saved`, both borrowed mutably.
unsafe impl Pass for GroupedForward<'_> {
    const OP: &'static str = "grouped linear forward";

    fn device(&self) -> &Device {
        self.x.device()
    }

    fn steps<'r>(&'r self, runner: &mut Runner<'r>) -> Result<()> {
        let (layer, out, sizes) = (
            self.check()?,
            self.out.view(),
            [self.x.rows(), self.x.cols()],
        );
        let saved = self.saved.as_ref().map(|saved| {
            layer.open(("saved", saved.view()), |arena| {
                layer.take_transpose(arena, sizes)
            })
        });
        let x = layer.take_rows(&mut runner.arena, sizes)?;
        layer.quantize_rows(runner, (self.x, self.offsets), Some(x), saved.transpose()?)?;
        let weight = layer.prepare_weight(runner, Orientation::Plain, self.codes)?;
        let options = (self.recipe.matmul_options(out.dtype()))
            .accumulation(self.recipe.forward_accumulation);
        let groups = Groups::packed(self.offsets);
        runner.multiply_groups([x.into(), weight.batch()?], groups, &options, out)
    }
}
