//! Turns one matrix into E4M3 codes, and measures what that loses.

use bytemuck::Pod;
use fp8_ops::{
    DType, Device, Element, Format, Granularity, QuantizeOptions, ScaledTensorMut, TensorMut,
    TensorRef, Workspace, quantize_into, quantize_workspace_size,
};
use rayon::prelude::*;

use crate::error::ensure;
use crate::output::ShardWriter;
use crate::quantized::scale_grid;
use crate::{RawTensor, Result};

/// How many values are converted to f32 at a time, which keeps them in the L1 cache.
const CHUNK: usize = 4096;

/// Quantizes a matrix, and writes its codes. Returns its scales, and the sums of the squares of its
/// values and of their errors. `codes` is a buffer to reuse.
pub fn encode<T: Element + Pod>(
    matrix: RawTensor,
    granularity: Granularity,
    codes: &mut Vec<u8>,
    shard: &mut ShardWriter,
) -> Result<(Vec<f32>, [f64; 2])> {
    let (shape, values, cpu) = (
        [matrix.shape[0], matrix.shape[1]],
        matrix.elements::<T>(),
        Device::cpu(),
    );
    let grid = scale_grid(shape, granularity.block_extent());
    let mut scales = vec![0.0_f32; grid[0] * grid[1]];
    codes.resize(values.len(), 0);
    let (values, options) = (
        TensorRef::from_slice(&values, shape)?,
        QuantizeOptions::new(),
    );
    let out = ScaledTensorMut::from_parts(
        TensorMut::from_slice(codes, shape)?.reinterpret(DType::E4M3)?,
        TensorMut::from_slice(&mut scales, grid)?,
        granularity,
        values.dtype(),
    )?;
    let mut workspace =
        Workspace::new(&cpu, quantize_workspace_size(values, &options, out.view())?)?;
    quantize_into(&cpu.default_stream(), values, options, out, &mut workspace)?;
    let (written, energies) = rayon::join(
        || shard.write(codes),
        || energies(matrix, granularity, codes, &scales),
    );
    written?;
    Ok((scales, energies?))
}

/// Infinities pass, because attention masks hold them.
pub fn check_no_nan(tensor: RawTensor) -> Result<()> {
    if tensor.high_precision().is_none() {
        return Ok(());
    }
    let starts = (0..tensor.len()).into_par_iter().step_by(CHUNK);
    starts.try_for_each_init(Vec::new, |values, start| {
        values.clear();
        tensor.read_f32(start..tensor.len().min(start + CHUNK), values)?;
        let has_nan = values
            .iter()
            .fold(false, |seen, value| seen | value.is_nan());
        ensure!(!has_nan, "`{}` holds NaN", tensor.name);
        Ok(())
    })
}

fn energies(
    original: RawTensor,
    granularity: Granularity,
    codes: &[u8],
    scales: &[f32],
) -> Result<[f64; 2]> {
    let (rows, cols) = (original.shape[0], original.shape[1]);
    let [down, across] = granularity.block_extent();
    let (down, across) = (down.unwrap_or(rows), across.unwrap_or(cols));
    let buffers = || (Vec::new(), vec![0.0; cols]);
    let energies = (0..rows)
        .into_par_iter()
        .map_init(buffers, |(values, decoded), row| {
            values.clear();
            original.read_f32(row * cols..(row + 1) * cols, values)?;
            Format::E4M3.decode_slice(&codes[row * cols..][..cols], decoded);
            let scales = &scales[row / down * cols.div_ceil(across)..];
            let blocks = values
                .chunks(across)
                .zip(decoded.chunks(across))
                .zip(scales);
            Ok(blocks
                .map(|((values, codes), &scale)| energy(values, codes, scale))
                .fold([0.0; 2], add))
        });
    Ok(energies
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .fold([0.0; 2], add))
}

pub fn add(a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
    [a[0] + b[0], a[1] + b[1]]
}

/// The sums of squares of the values and of their errors.
fn energy(values: &[f32], codes: &[f32], scale: f32) -> [f64; 2] {
    // Separate accumulators let the loop vectorize. They are in units of the scale, so f32 has the range.
    const ACCUMULATORS: usize = 32;
    let (mut signal, mut noise, multiplier) =
        ([0.0; ACCUMULATORS], [0.0; ACCUMULATORS], scale.recip());
    for (values, codes) in values.chunks(ACCUMULATORS).zip(codes.chunks(ACCUMULATORS)) {
        let accumulators = signal.iter_mut().zip(&mut noise);
        for ((signal, noise), (value, code)) in accumulators.zip(values.iter().zip(codes)) {
            let exact = value * multiplier;
            *signal += exact * exact;
            *noise += (exact - code) * (exact - code);
        }
    }
    [signal, noise].map(|sums| f64::from(sums.iter().sum::<f32>()) * f64::from(scale).powi(2))
}
