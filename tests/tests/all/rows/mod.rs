//! The ops that convert, move, sort and sum unquantized rows.

mod bad_input;
#[cfg(feature = "cuda")]
pub mod c_api;
#[cfg(feature = "cuda")]
mod c_api_of_experts;
mod capture;
mod combine_backward;
mod convert;
mod index_overflow;
mod moves;
mod route;
mod sums;

use fp8_ops::{DType, Device, Tensor};
use fp8_tests::Random;

use crate::quantize::guarded::Placement;
use crate::quantize::model::round_to;

const PLACEMENTS: [Placement; 3] = [Placement::PACKED, Placement::STRIDED, Placement::MISALIGNED];

/// Normal values that `dtype` holds exactly.
fn normal(random: &mut Random, dtype: DType, len: usize) -> Vec<f32> {
    round_to(dtype, &random.normal(len))
}

fn indices(device: &Device, values: &[i32], shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::from_slice(device, values, shape).expect("the upload works")
}
