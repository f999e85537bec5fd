//! The GEMM on the CPU: each thread decodes panels to f32, multiplies them, and finishes a tile.

use std::ops::Range;

use fp8_core::{DType, Overflow, ScaledTensorRef, TensorMut, TensorRef, bf16, f16};
use gemm_common::Parallelism;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;
use rayon::prelude::*;

use super::MatmulCall;

// A tile is large enough that decoding is a small part of its work. Its size does not depend on
// the number of threads, so neither do the bits of the result.
const TILE_ROWS: usize = 512;
const TILE_COLS: usize = 256;

/// The values of K in one panel. The `gemm` crate splits only deeper products, by their shape.
const PANEL_DEPTH: usize = 512;

/// The `gemm` crate adds in another order for a vector, or for at most 16×16 results.
const INVARIANT_SIDE: usize = 17;

/// Writes the values of an operand's row, in a range of K.
pub trait RowDecoder: Fn(usize, Range<usize>, &mut [f32]) + Sync {}

impl<F: Fn(usize, Range<usize>, &mut [f32]) + Sync> RowDecoder for F {}

pub(super) fn row_decoder(operand: ScaledTensorRef) -> impl RowDecoder {
    let (format, codes) = (operand.format(), operand.codes());
    move |row, depth: Range<usize>, values: &mut [f32]| {
        format.decode_slice(&codes.host_row(row)[depth], values)
    }
}

impl MatmulCall<'_> {
    /// Runs a checked call on the CPU. `decode_b` writes a row of `b` over a range of K.
    pub fn emulate(self, decode_b: impl RowDecoder) {
        let Self {
            a,
            b,
            options,
            out,
            amax,
            ..
        } = self;
        let product = Product {
            decode_a: &row_decoder(a),
            decode_b: &decode_b,
            k: a.codes().cols(),
            min_side: if options.settings.batch_invariant {
                INVARIANT_SIDE
            } else {
                0
            },
        };
        let epilogue = Epilogue {
            a_scales: a.scales().host_slice(),
            b_scales: b.scales.host_slice(),
            bias: options.bias,
            multiplier: options
                .result_multiplier
                .map_or(1.0, |one| one.host_slice()[0]),
            add_to_output: options.settings.add_to_output,
        };
        let largest = (split_into_tiles(out).into_par_iter())
            .map(|mut tile| epilogue.finish(&mut product.of(&tile), &mut tile))
            .max();
        if let Some(mut amax) = amax {
            amax.host_slice_mut()[0] = f32::from_bits(largest.unwrap_or(0));
        }
    }
}

/// One task's part of the output, and where it lies in the whole.
struct Tile<'a> {
    out: TensorMut<'a>,
    rows: Range<usize>,
    cols: Range<usize>,
}

fn split_into_tiles(out: TensorMut) -> Vec<Tile> {
    const IN_BOUNDS: &str = "a tile lies within the output";
    let (m, n) = (out.rows(), out.cols());
    let mut tiles = Vec::new();
    if out.is_empty() {
        return tiles;
    }
    let mut below = out;
    for rows in chunks(m, TILE_ROWS) {
        let mut right;
        (right, below) = below.split_at_row(rows.len()).expect(IN_BOUNDS);
        for cols in chunks(n, TILE_COLS) {
            let out;
            (out, right) = right.split_at_col(cols.len()).expect(IN_BOUNDS);
            tiles.push(Tile {
                out,
                rows: rows.clone(),
                cols,
            });
        }
    }
    tiles
}

fn chunks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(size)
        .map(move |start| start..len.min(start + size))
}

/// A row-major f32 matrix.
struct Panel {
    values: Vec<f32>,
    rows: usize,
    cols: usize,
}

impl Panel {
    fn zeros(rows: usize, cols: usize) -> Self {
        Self {
            values: vec![0.0; rows * cols],
            rows,
            cols,
        }
    }

    fn rows_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.chunks_exact_mut(self.cols)
    }

    fn fill(&mut self, decode: &dyn RowDecoder, rows: &Range<usize>, depth: &Range<usize>) {
        for (row, values) in rows.clone().zip(self.rows_mut()) {
            decode(row, depth.clone(), &mut values[..depth.len()]);
        }
    }

    /// `self += a · bᵀ`, over the first `depth` columns of both.
    fn add_product(&mut self, a: &Self, b: &Self, depth: usize) {
        assert!((a.rows, b.rows) == (self.rows, self.cols) && depth <= a.cols.min(b.cols));
        let gemm = gemm_f32::gemm::f32::get_gemm_fn();
        // Its kernels want a column-major result, so it computes the transpose, b · aᵀ. Each matrix
        // is a pointer, a column stride and a row stride.
        #[rustfmt::skip]
        // SAFETY: by the assertion, the sizes and strides stay within the three vectors.
        unsafe {
            gemm(
                self.cols, self.rows, depth,
                self.values.as_mut_ptr(), self.cols as isize, 1, true,
                b.values.as_ptr(), 1, b.cols as isize,
                a.values.as_ptr(), a.cols as isize, 1,
                1.0, 1.0, false, false, false, Parallelism::None,
            )
        };
    }
}

struct Product<'a> {
    decode_a: &'a dyn RowDecoder,
    decode_b: &'a dyn RowDecoder,
    k: usize,
    /// Smaller tiles are padded with zeros to this many rows and columns.
    min_side: usize,
}

impl Product<'_> {
    /// Σ a·b for each element of the tile, before the scales.
    fn of(&self, tile: &Tile) -> Panel {
        let [rows, cols] = [&tile.rows, &tile.cols].map(|side| side.len().max(self.min_side));
        let [mut a, mut b] = [rows, cols].map(|side| Panel::zeros(side, self.k.min(PANEL_DEPTH)));
        let mut sums = Panel::zeros(rows, cols);
        for depth in chunks(self.k, PANEL_DEPTH) {
            a.fill(self.decode_a, &tile.rows, &depth);
            b.fill(self.decode_b, &tile.cols, &depth);
            sums.add_product(&a, &b, depth.len());
        }
        sums
    }
}

struct Epilogue<'a> {
    /// One scale, or one for each row of the operand.
    a_scales: &'a [f32],
    b_scales: &'a [f32],
    bias: Option<TensorRef<'a>>,
    multiplier: f32,
    add_to_output: bool,
}

impl Epilogue<'_> {
    /// Writes the tile. Returns the bits of its largest magnitude, in whose order NaN is greatest.
    fn finish(&self, sums: &mut Panel, tile: &mut Tile) -> u32 {
        let width = tile.cols.len();
        let b_scales: Vec<f32> = tile
            .cols
            .clone()
            .map(|col| scale_of(self.b_scales, col))
            .collect();
        let (mut bias, mut earlier) = (vec![0.0; width], vec![0.0; width]);
        if let Some(whole) = self.bias {
            load(whole, 0, tile.cols.clone(), &mut bias);
        }
        let mut largest = 0;
        for (index, (row, sums)) in tile.rows.clone().zip(sums.rows_mut()).enumerate() {
            let results = &mut sums[..width];
            scale_and_shift(results, scale_of(self.a_scales, row), &b_scales, &bias);
            if self.add_to_output {
                load(tile.out.view(), index, 0..width, &mut earlier);
                results
                    .iter_mut()
                    .zip(&earlier)
                    .for_each(|(result, earlier)| *result += earlier);
            }
            largest = results
                .iter()
                .map(|result| result.abs().to_bits())
                .fold(largest, u32::max);
            self.store(results, &mut tile.out, index);
        }
        largest
    }

    fn store(&self, results: &mut [f32], out: &mut TensorMut, row: usize) {
        match (out.dtype(), out.dtype().format()) {
            (_, Some(format)) => {
                results
                    .iter_mut()
                    .for_each(|result| *result *= self.multiplier);
                format.encode_slice(results, Overflow::default(), out.host_row_mut(row));
            }
            (DType::F16, _) => out.host_row_mut::<f16>(row).convert_from_f32_slice(results),
            (DType::BF16, _) => out
                .host_row_mut::<bf16>(row)
                .convert_from_f32_slice(results),
            _ => out.host_row_mut(row).copy_from_slice(results),
        }
    }
}

fn scale_of(scales: &[f32], row: usize) -> f32 {
    if let [only] = scales {
        *only
    } else {
        scales[row]
    }
}

/// Built for each kind of CPU, since a fused multiply-add is otherwise a call into libm.
#[multiversion(targets = "simd")]
fn scale_and_shift(sums: &mut [f32], a_scale: f32, b_scales: &[f32], bias: &[f32]) {
    for ((sum, b_scale), bias) in sums.iter_mut().zip(b_scales).zip(bias) {
        *sum = sum.mul_add(a_scale * b_scale, *bias);
    }
}

fn load(tensor: TensorRef, row: usize, cols: Range<usize>, values: &mut [f32]) {
    match tensor.dtype() {
        DType::F16 => tensor.host_row::<f16>(row)[cols].convert_to_f32_slice(values),
        DType::BF16 => tensor.host_row::<bf16>(row)[cols].convert_to_f32_slice(values),
        _ => values.copy_from_slice(&tensor.host_row(row)[cols]),
    }
}
