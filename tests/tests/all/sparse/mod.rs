//! 2:4 pruning, compression and the sparse GEMM. `matmul::plans` has the sweeps of its plans, and
//! `matmul::accuracy` its error bounds.

mod bad_input;
#[cfg(feature = "cuda")]
mod c_api;
mod gemm;
mod packing;
mod pattern;
mod streams;

use fp8_ops::{DType, Device, Granularity, Result, ScaledTensor, Tensor, TensorRef};
use fp8_sparse::packed_size;
use fp8_tests::matmul::{Data, Spec, with_scales};
use fp8_tests::{download, upload};

/// A byte that no op writes into a whole buffer.
const GUARD: u8 = 0xA5;

fn spec(sizes: [usize; 3], data: Data) -> Spec {
    Spec {
        sparse: true,
        ..Spec::new(sizes, data)
    }
}

/// E4M3 codes of `values`, with a scale of one.
fn unscaled(device: &Device, values: &[f32], shape: [usize; 2]) -> ScaledTensor {
    let codes = upload(device, values, DType::E4M3, shape);
    with_scales(codes, &[1.0], Granularity::PerTensor)
}

/// Guard bytes, as many as a matrix of `shape` takes when it is packed.
fn blank_packed(device: &Device, shape: [usize; 2]) -> Result<Tensor> {
    let size = packed_size(shape)?;
    Tensor::from_slice(device, &vec![GUARD; size], [size])
}

fn is_blank<'a>(bytes: impl Into<TensorRef<'a>>) -> Result<bool> {
    Ok(bytes
        .into()
        .to_vec::<u8>()?
        .iter()
        .all(|&byte| byte == GUARD))
}

/// Pruning by its definition: a value stays unless two others of its group of four outrank it.
fn prune_by_definition(values: &[f32], scores: &[f32]) -> Vec<f32> {
    let beats = |rival: usize, own: usize| match (scores[rival], scores[own]) {
        (a, b) if a == b || (a.is_nan() && b.is_nan()) => rival < own,
        (a, b) => a.is_nan() || a > b,
    };
    let stays = |own: usize| {
        (own / 4 * 4..)
            .take(4)
            .filter(|&rival| beats(rival, own))
            .count()
            < 2
    };
    (0..values.len())
        .map(|index| if stays(index) { values[index] } else { 0.0 })
        .collect()
}

/// What pruning `x` by magnitude must give.
fn largest_of<'a>(x: impl Into<TensorRef<'a>>) -> Vec<f32> {
    let values = download(x);
    let magnitudes: Vec<f32> = values.iter().map(|value| value.abs()).collect();
    prune_by_definition(&values, &magnitudes)
}
