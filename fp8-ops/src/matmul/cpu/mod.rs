//! The GEMMs on the CPU: each thread decodes panels to f32, multiplies them, and finishes a tile.

mod epilogue;
mod gated;
mod product;
mod tile;

use fp8_core::{BatchMut, Result, TensorMut};
use rayon::prelude::*;

use super::{Backend, Call};

impl Call<'_> {
    /// Runs a checked call on the CPU. It fails only for checked groups, before it writes.
    pub(super) fn emulate(&self, out: BatchMut, amax: Option<TensorMut>) -> Result<()> {
        let largest = (tile::split(self, out)?.into_par_iter())
            .map(|mut tile| epilogue::finish(self, &mut product::of(self, &tile), &mut tile))
            .max();
        if let Some(mut amax) = amax {
            amax.host_row_mut(0)[0] = f32::from_bits(largest.unwrap_or(0));
        }
        Backend::Reference.note_use();
        Ok(())
    }
}
