//! What one pass leaves for a later one, and how that lies in memory.

use std::fmt;

use fp8_core::plumbing::ensure;
use fp8_core::{DType, Device, Granularity, Result, ScaledTensorRef, TensorRef};

use super::Recipe;
use super::arena::{Arena, PIECE_ALIGNMENT, check_aligned, row_multiple};

/// What a forward pass saves for the backward one. The gradients have the same bits either way,
/// and if nothing is saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Keep {
    /// Only the amax of each tensor that has one scale. The caller keeps the input.
    Amax,
    /// Also the input, as the weight's gradient takes it: in FP8, unless that product is not
    /// quantized. The caller need not keep the input, and it is read less often.
    Input,
}

/// The input, as [`Keep::Input`] holds it.
#[derive(Clone, Copy)]
pub(crate) enum KeptInput<'a> {
    Transposed(ScaledTensorRef<'a>),
    Unquantized(TensorRef<'a>),
}

/// Views of the parts of the saved state.
#[derive(Clone, Copy, Default)]
pub(crate) struct Kept<'a> {
    pub input_amax: Option<TensorRef<'a>>,
    pub weight_amax: Option<TensorRef<'a>>,
    pub input: Option<KeptInput<'a>>,
}

/// One matrix of the saved state, for an input of any M×K. The parts lie one after another.
///
/// It is data so that Python can work out the state's size where M and K are symbols.
#[derive(Clone, Copy)]
pub struct SavedPart {
    /// The type of its elements.
    pub dtype: DType,
    /// Whether it follows the input's transpose, K×M.
    pub transposed: bool,
    /// The rows and columns of that which one element stands for. `None` spans the whole axis.
    pub block: [Option<usize>; 2],
}

impl SavedPart {
    /// Each part is padded to a multiple of this many bytes.
    pub const ALIGNMENT: usize = PIECE_ALIGNMENT;

    /// The amaxes of the input and the weight, then the input's values or codes, then their scales.
    pub fn all(recipe: &Recipe, keep: Keep, output_dtype: DType) -> [Option<Self>; 4] {
        let part = |dtype, transposed, block| {
            Some(Self {
                dtype,
                transposed,
                block,
            })
        };
        let amax = part(DType::F32, false, Granularity::PerTensor.block_extent());
        let [values, scales] = match (keep, recipe.grad_weight) {
            (Keep::Amax, _) => [None, None],
            (Keep::Input, None) => [part(output_dtype, false, [Some(1); 2]), None],
            (Keep::Input, Some([_, cast])) => [
                part(cast.format.into(), true, [Some(1); 2]),
                part(DType::F32, true, cast.granularity.block_extent()),
            ],
        };
        [amax, amax, values, scales]
    }

    /// Each row is padded to a multiple of this many elements.
    pub fn row_multiple(&self) -> usize {
        row_multiple(self.dtype)
    }

    fn sizes(&self, [m, k]: [usize; 2]) -> [usize; 2] {
        let sizes = if self.transposed { [k, m] } else { [m, k] };
        [0, 1].map(|axis| self.block[axis].map_or(1, |block| sizes[axis].div_ceil(block)))
    }
}

/// All that the layout of the saved state depends on.
pub(crate) struct Layout<'r> {
    pub op: &'static str,
    pub recipe: &'r Recipe,
    /// M and K.
    pub input: [usize; 2],
    pub output_dtype: DType,
}

impl Layout<'_> {
    pub fn size(&self, device: &Device, keep: Keep) -> Result<usize> {
        size(device, |arena| self.carve(keep, arena))
    }

    /// Checks that `saved` has this layout, and finds its parts.
    pub fn open<'a>(&self, saved: Option<(Keep, TensorRef<'a>)>) -> Result<Kept<'a>> {
        let Some((keep, bytes)) = saved else {
            return Ok(Kept::default());
        };
        let [m, k] = self.input;
        let purpose = format_args!("`Keep::{keep:?}` of an input of {m}×{k}");
        open(self.op, ("saved", bytes), purpose, |arena| {
            self.carve(keep, arena)
        })
    }

    fn carve<'a>(&self, keep: Keep, arena: &mut Arena<'a>) -> Result<Kept<'a>> {
        let [input_cast, weight_cast] =
            [self.recipe.grad_weight, self.recipe.grad_input].map(|casts| Some(casts?[1]));
        let mut take = |part: SavedPart| arena.take(self.op, part.dtype, part.sizes(self.input));
        let parts = SavedPart::all(self.recipe, keep, self.output_dtype);
        let [input_amax, weight_amax, values, scales] =
            parts.map(|part| part.map(&mut take).transpose());
        let input = match (values?, scales?.zip(input_cast)) {
            (Some(codes), Some((scales, cast))) => {
                let input =
                    ScaledTensorRef::from_parts(codes, scales, cast.granularity, DType::F32);
                Some(KeptInput::Transposed(input?))
            }
            (values, _) => values.map(KeptInput::Unquantized),
        };
        let [keeps_input_amax, keeps_weight_amax] =
            [input_cast, weight_cast].map(|cast| cast.is_some_and(|cast| cast.needs_tensor_amax()));
        Ok(Kept {
            input_amax: input_amax?.filter(|_| keeps_input_amax && input.is_none()),
            weight_amax: weight_amax?.filter(|_| keeps_weight_amax),
            input,
        })
    }
}

/// What a suspended backward pass leaves for the input's gradient.
#[derive(Clone, Copy)]
pub(crate) struct Rest<'a> {
    pub gradient: ScaledTensorRef<'a>,
    pub weight_amax: Option<TensorRef<'a>>,
}

impl<'a> Rest<'a> {
    pub fn size(op: &str, recipe: &Recipe, grad_output: TensorRef<'a>) -> Result<usize> {
        size(grad_output.device(), |arena| {
            Self::carve(op, recipe, grad_output, arena)
        })
    }

    /// Checks `bytes`, and finds its parts. There are none if the product is not quantized.
    pub fn open(
        op: &str,
        recipe: &Recipe,
        grad_output: TensorRef,
        bytes: TensorRef<'a>,
    ) -> Result<Option<Self>> {
        let shape = grad_output.shape();
        open(
            op,
            ("rest", bytes),
            format_args!("a gradient of {shape}"),
            |arena| Self::carve(op, recipe, grad_output, arena),
        )
    }

    fn carve(
        op: &str,
        recipe: &Recipe,
        grad_output: TensorRef,
        arena: &mut Arena<'a>,
    ) -> Result<Option<Self>> {
        let Some([cast, weight_cast]) = recipe.grad_input else {
            return Ok(None);
        };
        let amax = arena.take(op, DType::F32, [1, 1])?;
        let sizes = [grad_output.rows(), grad_output.cols()];
        let codes = arena.take(op, cast.format.into(), sizes)?;
        let shape = cast.granularity.scales_shape(codes.shape());
        let scales = arena.take(op, DType::F32, [shape[0], shape[1]])?;
        Ok(Some(Self {
            gradient: ScaledTensorRef::from_parts(codes, scales, cast.granularity, DType::F32)?,
            weight_amax: weight_cast.needs_tensor_amax().then_some(amax),
        }))
    }
}

fn size<'a, T>(device: &'a Device, carve: impl Fn(&mut Arena<'a>) -> Result<T>) -> Result<usize> {
    let mut arena = Arena::unbacked(device);
    carve(&mut arena)?;
    Ok(arena.used())
}

fn open<'a, T>(
    op: &str,
    (name, bytes): (&str, TensorRef<'a>),
    purpose: fmt::Arguments,
    carve: impl Fn(&mut Arena<'a>) -> Result<T>,
) -> Result<T> {
    let size = size(bytes.device(), &carve)?;
    ensure!(
        bytes.dtype() == DType::U8 && bytes.shape() == [size],
        op, name => "must be a vector of {size} u8, for {purpose} under this recipe, but it \
         is {} of {}",
        bytes.shape(),
        bytes.dtype()
    );
    check_aligned(op, name, &bytes)?;
    carve(&mut Arena::over(bytes))
}
