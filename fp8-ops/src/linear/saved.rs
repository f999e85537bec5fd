//! What a forward pass leaves for the backward one, and how that lies in memory.

use fp8_core::plumbing::ensure;
use fp8_core::{DType, Device, Result, ScaledTensorRef, TensorRef};

use super::Recipe;
use super::arena::{Arena, check_aligned};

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
pub(super) enum KeptInput<'a> {
    Transposed(ScaledTensorRef<'a>),
    Unquantized(TensorRef<'a>),
}

/// Views of the parts of the saved state.
#[derive(Clone, Copy, Default)]
pub(super) struct Kept<'a> {
    pub input_amax: Option<TensorRef<'a>>,
    pub weight_amax: Option<TensorRef<'a>>,
    pub input: Option<KeptInput<'a>>,
}

/// All that the layout of the saved state depends on.
pub(super) struct Layout<'r> {
    pub op: &'static str,
    pub recipe: &'r Recipe,
    /// M and K.
    pub input: [usize; 2],
    pub output_dtype: DType,
}

impl Layout<'_> {
    pub fn size(&self, device: &Device, keep: Keep) -> Result<usize> {
        let mut arena = Arena::imaginary(device);
        self.carve(keep, &mut arena)?;
        Ok(arena.used())
    }

    /// Checks that `saved` has this layout, and finds its parts.
    pub fn open<'a>(&self, saved: Option<(Keep, TensorRef<'a>)>) -> Result<Kept<'a>> {
        let Some((keep, bytes)) = saved else {
            return Ok(Kept::default());
        };
        let (op, size, [m, k]) = (self.op, self.size(bytes.device(), keep)?, self.input);
        ensure!(
            bytes.dtype() == DType::U8 && bytes.shape() == [size],
            "{op}: `saved` must be a vector of {size} u8, for `Keep::{keep:?}` of an input of \
             {m}×{k} under this recipe, but it is {} of {}",
            bytes.shape(),
            bytes.dtype()
        );
        check_aligned(op, "saved", &bytes)?;
        self.carve(keep, &mut Arena::over(bytes))
    }

    fn carve<'a>(&self, keep: Keep, arena: &mut Arena<'a>) -> Result<Kept<'a>> {
        let (op, [m, k]) = (self.op, self.input);
        let [input_cast, weight_cast] =
            [self.recipe.grad_weight, self.recipe.grad_input].map(|casts| Some(casts?[1]));
        let [input_amax, weight_amax] = [(); 2].map(|()| arena.take(op, DType::F32, [1, 1]));
        let input = match (keep, input_cast) {
            (Keep::Amax, _) => None,
            (Keep::Input, None) => Some(KeptInput::Unquantized(arena.take(
                op,
                self.output_dtype,
                [m, k],
            )?)),
            (Keep::Input, Some(cast)) => {
                let codes = arena.take(op, cast.format.into(), [k, m])?;
                let shape = cast.granularity.scales_shape(codes.shape());
                let scales = arena.take(op, DType::F32, [shape[0], shape[1]])?;
                let x = ScaledTensorRef::from_parts(codes, scales, cast.granularity, DType::F32)?;
                Some(KeptInput::Transposed(x))
            }
        };
        let [keeps_input_amax, keeps_weight_amax] =
            [input_cast, weight_cast].map(|cast| cast.is_some_and(|cast| cast.needs_tensor_amax()));
        Ok(Kept {
            input_amax: (keeps_input_amax && input.is_none()).then_some(input_amax?),
            weight_amax: keeps_weight_amax.then_some(weight_amax?),
            input,
        })
    }
}
