//! The layers of experts, against f64 products of the values that their codes stand for.

mod frozen;
mod grouped;

use fp8_ops::Tensor;
use fp8_tests::download;

fn bits(tensor: &Tensor) -> Vec<u32> {
    download(tensor).into_iter().map(f32::to_bits).collect()
}
