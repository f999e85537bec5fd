//! The state of a layer's delayed casts.

use fp8_core::plumbing::ensure;
use fp8_core::{Device, Result, Stream, TensorRef};

use super::{Cast, Recipe};
use crate::{DelayedOptions, DelayedScaling, Scaling};

/// The three tensors that a layer quantizes, in the order of [`Recipe::leading_casts`].
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Input,
    Weight,
    GradOutput,
}

/// One layer's amax histories and multipliers, for those of its casts that are
/// [delayed](Cast::delayed). For a recipe with none, it is empty and costs nothing.
///
/// Each pass overwrites the amax that the one before recorded, so [`update`](Self::update) after
/// each backward pass.
#[derive(Debug, Default)]
pub struct DelayedScales([Option<(Cast, DelayedScaling)>; 3]);

impl DelayedScales {
    /// The state before the first step.
    ///
    /// # Errors
    ///
    /// If it cannot be allocated.
    pub fn new(device: &Device, recipe: Recipe) -> Result<Self> {
        let mut scales = Self::default();
        for (state, cast) in scales.0.iter_mut().zip(delayed_casts(&recipe)) {
            if let Some(cast) = cast {
                let options = DelayedOptions::new(cast.format)
                    .history_len(cast.history_len.unwrap_or_default())
                    .rule(cast.rule);
                *state = Some((cast, DelayedScaling::new(device, 1, options)?));
            }
        }
        Ok(scales)
    }

    /// Ends a step, with [`DelayedScaling::update`] on each state. It can be captured.
    ///
    /// # Errors
    ///
    /// If `stream` is on another device.
    pub fn update(&mut self, stream: &Stream) -> Result<()> {
        self.states().try_for_each(|state| state.update(stream))
    }

    /// The states of the input, the weight and the output's gradient, leaving out those that are
    /// not delayed: to save, restore or all-reduce them, or to read their non-finite flags.
    pub fn states(&mut self) -> impl Iterator<Item = &mut DelayedScaling> {
        self.0.iter_mut().flatten().map(|(_, state)| state)
    }

    pub(crate) fn check(&self, op: &str, recipe: &Recipe) -> Result<()> {
        let own = self.0.each_ref().map(|state| Some(state.as_ref()?.0));
        ensure!(
            own == delayed_casts(recipe),
            op, "delayed" => "must be given, and made for the recipe, whose casts are {recipe}"
        );
        Ok(())
    }

    /// Where the multipliers of a tensor under `cast` come from. `amax` is its own, if known.
    pub(crate) fn scaling<'a>(
        &'a self,
        role: Role,
        cast: Cast,
        amax: Option<TensorRef<'a>>,
    ) -> Scaling<'a> {
        match (&self.0[role as usize], amax) {
            (Some((_, state)), _) if cast.is_delayed() => Scaling::Multiplier(state.multipliers()),
            (_, Some(amax)) if cast.needs_tensor_amax() => Scaling::FromAmax(amax, cast.rule),
            _ => Scaling::Dynamic(cast.rule),
        }
    }

    /// Where to record this step's amax of a tensor, if it has a history.
    pub(crate) fn amax(&self, role: Role) -> Option<TensorRef<'_>> {
        self.0[role as usize]
            .as_ref()
            .map(|(_, state)| state.amax())
    }

    /// Any one of its tensors, so that a pass can check the device before anything is written.
    pub(crate) fn any_tensor(&self) -> Option<TensorRef<'_>> {
        let (_, state) = self.0.iter().flatten().next()?;
        Some(state.multipliers())
    }

    /// What a pass uses when it is given no state.
    pub(crate) fn none() -> &'static Self {
        static NONE: DelayedScales = DelayedScales([None, None, None]);
        &NONE
    }
}

fn delayed_casts(recipe: &Recipe) -> [Option<Cast>; 3] {
    let delayed = |cast: Cast| cast.is_delayed().then_some(cast);
    (recipe.leading_casts()).map_or([None; 3], |casts| casts.map(delayed))
}
