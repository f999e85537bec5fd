//! The CPU's casts and quantization. Arguments are checked already, and nothing is allocated.
//!
//! Every op splits a [`Window`] of values in half, recursively, to share it among threads. Each
//! thread then reads its piece in runs: short pieces of one row.

mod grid;
mod producer;
mod runs;
mod window;

use fp8_core::{
    DType, Format, Granularity, Overflow, Result, ScaledTensorMut, TensorMut, TensorRef, bf16, f16,
};
pub(super) use grid::count_blocks;
use rayon::join;
use rayon::prelude::*;
pub(super) use runs::largest_magnitude;
use runs::{HighPrecision, larger_magnitude};
pub(crate) use runs::{RUN, chunks, combine, load, named_row, store};
use window::Window;

use super::{QuantizeOptions, Scaling, Source};

/// Rounds the values of `source` into `out`: a cast, a dequantization or a fused op.
pub(crate) fn convert(source: &Source, overflow: Overflow, out: TensorMut) -> Result<()> {
    write(Window::whole(source, false), out, &|run, place| {
        place.store(run, overflow)
    })
    .map(drop)
}

pub(super) fn amax(source: &Source, granularity: Granularity, out: TensorMut) -> Result<()> {
    let (window, len) = (Window::whole(source, false), out.len());
    let mut out = out.reshape([len])?;
    match out.dtype() {
        DType::F16 => block_amax::<f16>(window, granularity, out.host_row_mut(0)),
        DType::BF16 => block_amax::<bf16>(window, granularity, out.host_row_mut(0)),
        _ => block_amax::<f32>(window, granularity, out.host_row_mut(0)),
    }
    Ok(())
}

pub(crate) fn quantize(
    source: Source,
    mut options: QuantizeOptions,
    out: ScaledTensorMut,
) -> Result<()> {
    let source = add_residual(source, options.residual_out.as_mut())?;
    let amax = quantize_window(
        Window::whole(&source, options.transpose),
        options.scaling,
        out,
    )?;
    if let Some((out, scaling)) = options.transposed_out {
        quantize_window(Window::whole(&source, true), scaling, out)?;
    }
    if let Some(mut out) = options.amax_out {
        store(&[amax], Overflow::default(), &mut out, 0, 0);
    }
    Ok(())
}

/// The codes that are ±0, and those that are ±largest.
pub(super) fn count_codes(codes: TensorRef, format: Format) -> [u64; 2] {
    let count_row = |row| {
        let magnitudes = codes
            .host_row::<u8>(row)
            .iter()
            .map(|&code| format.decode(code).abs());
        [0.0, format.largest()]
            .map(|end| magnitudes.clone().filter(|&value| value == end).count() as u64)
    };
    let rows = if codes.is_empty() { 0 } else { codes.rows() };
    (0..rows)
        .into_par_iter()
        .map(count_row)
        .reduce(|| [0, 0], |a, b| [a[0] + b[0], a[1] + b[1]])
}

/// Writes `x + residual` to `sum`, if that is given, and gives a source of the same values that
/// reads it. If the source has no residual, `sum` holds it.
pub(super) fn add_residual<'a>(
    mut source: Source<'a>,
    sum: Option<&'a mut TensorMut>,
) -> Result<Source<'a>> {
    let Some(sum) = sum else { return Ok(source) };
    let add = |run: &mut [f32], place: Place| {
        let residual = &mut [0.0; RUN][..run.len()];
        match &source.residual {
            Some(tensor) => load(tensor, place.row, place.col, residual),
            None => load(
                &place.piece.view(),
                place.within[0],
                place.within[1],
                residual,
            ),
        }
        combine(run, residual, |value, residual| value + residual);
        place.store(run, Overflow::default());
    };
    write(Window::whole(&source.x.into(), false), sum.view_mut(), &add)?;
    (source.x, source.residual) = (sum.view(), None);
    Ok(source)
}

/// Quantizes one orientation, and returns the amax of all its values.
fn quantize_window(window: Window, scaling: Scaling, out: ScaledTensorMut) -> Result<f32> {
    let (format, granularity) = (out.format(), out.granularity());
    let len = out.view().scales().len();
    let (codes, scales) = out.into_parts();
    let mut scales = scales.reshape([len])?;
    let scales = scales.host_row_mut(0);
    if let (_, Some(given)) = scaling.given() {
        scales.copy_from_slice(given.host_slice());
    }
    Quantizer {
        format,
        granularity,
        scaling,
    }
    .run(window, codes, scales)
}

struct Quantizer<'a> {
    format: Format,
    granularity: Granularity,
    scaling: Scaling<'a>,
}

impl Quantizer<'_> {
    /// `factors` is the memory of the window's scales, and starts with any given values. In place,
    /// it becomes the amaxes, then the multipliers, and at last the scales.
    fn run(&self, window: Window, codes: TensorMut, factors: &mut [f32]) -> Result<f32> {
        let grid = window.grid(self.granularity);
        let [height, _] = self.granularity.block_extent();
        if let Some([top, bottom]) = height.and_then(|height| window.split_rows(height)) {
            let codes = codes.split_at_row(top.rows.len())?;
            let factors = factors.split_at_mut(grid.index(bottom.rows.start, bottom.cols.start));
            let amax = join(
                || self.run(top, codes.0, factors.0),
                || self.run(bottom, codes.1, factors.1),
            );
            return Ok(larger_magnitude(amax.0?, amax.1?));
        }

        if let Scaling::Dynamic(_) = self.scaling {
            block_amax(window.clone(), self.granularity, factors);
        }
        if let Some(rule) = self.scaling.rule() {
            factors
                .iter_mut()
                .for_each(|factor| *factor = rule.multiplier(*factor, self.format));
        }
        let divides = matches!(self.scaling, Scaling::Scale(_));
        let amax = write(window, codes, &|run, place| {
            match divides {
                true => grid.apply(factors, place.row, place.col, run, |value, scale| {
                    value / scale
                }),
                false => grid.apply(factors, place.row, place.col, run, |value, multiplier| {
                    value * multiplier
                }),
            }
            place.store(run, Overflow::Saturate);
        });
        if !divides {
            factors
                .iter_mut()
                .for_each(|factor| *factor = factor.recip());
        }
        amax
    }
}

/// Overwrites `amax` with that of each block of the window.
fn block_amax<T: HighPrecision>(window: Window, granularity: Granularity, amax: &mut [T]) {
    if let [only] = amax {
        *only = T::narrow(whole_amax(window));
        return;
    }
    let grid = window.grid(granularity);
    let [height, width] = granularity.block_extent();
    let [rows_of_blocks, _] = count_blocks(granularity, [window.rows.len(), window.cols.len()]);
    let halves = height.and_then(|height| window.split_rows(height));
    let halves = halves.or_else(|| {
        window
            .split_cols()
            .filter(|_| width.is_some() && rows_of_blocks == 1)
    });
    if let Some([first, second]) = halves {
        let amax = amax.split_at_mut(grid.index(second.rows.start, second.cols.start));
        join(
            || block_amax(first, granularity, amax.0),
            || block_amax(second, granularity, amax.1),
        );
    } else {
        amax.fill(T::narrow(0.0));
        window.for_each_run(&mut |row, col, run| grid.raise(amax, row, col, run));
    }
}

fn whole_amax(window: Window) -> f32 {
    if let Some([first, second]) = window.split_rows(1).or_else(|| window.split_cols()) {
        let amax = join(|| whole_amax(first), || whole_amax(second));
        return larger_magnitude(amax.0, amax.1);
    }
    let mut amax = 0.0;
    window.for_each_run(&mut |_, _, run| amax = larger_magnitude(amax, largest_magnitude(run)));
    amax
}

/// Where a run belongs: in the whole output, and within one thread's piece of it.
struct Place<'a, 'b> {
    row: usize,
    col: usize,
    piece: &'a mut TensorMut<'b>,
    within: [usize; 2],
}

impl Place<'_, '_> {
    fn store(self, run: &[f32], overflow: Overflow) {
        store(run, overflow, self.piece, self.within[0], self.within[1]);
    }
}

/// Hands `finish` each run of the window with its place in `out`. Returns the window's amax.
fn write(
    window: Window,
    mut out: TensorMut,
    finish: &(dyn Fn(&mut [f32], Place) + Sync),
) -> Result<f32> {
    let ([first, second], out) = if let Some(halves) = window.split_rows(1) {
        let out = out.split_at_row(halves[0].rows.len())?;
        (halves, out)
    } else if let Some(halves) = window.split_cols() {
        let out = out.split_at_col(halves[0].cols.len())?;
        (halves, out)
    } else {
        let mut amax = 0.0;
        window.for_each_run(&mut |row, col, run| {
            amax = larger_magnitude(amax, largest_magnitude(run));
            let within = [row - window.rows.start, col - window.cols.start];
            finish(
                run,
                Place {
                    row,
                    col,
                    piece: &mut out,
                    within,
                },
            );
        });
        return Ok(amax);
    };
    let amax = join(
        || write(first, out.0, finish),
        || write(second, out.1, finish),
    );
    Ok(larger_magnitude(amax.0?, amax.1?))
}
