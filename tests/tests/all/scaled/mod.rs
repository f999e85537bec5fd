//! Rearranging scaled tensors, with every value kept under its scale.

mod reshape;
mod split;
mod transpose;
mod write;

use fp8_ops::{DType, Device, Format, Granularity, ScaledTensor, ScaledTensorRef, Tensor};
use fp8_tests::{Random, download, upload};

use crate::quantize::model::Blocks;

/// Normal codes, with a different scale in each block.
fn sample(device: &Device, granularity: Granularity, shape: &[usize], seed: u64) -> ScaledTensor {
    let (mut random, format) = (Random::new(seed), Format::E4M3);
    let codes = upload(
        device,
        &random.normal(shape.iter().product()),
        format.into(),
        shape,
    );
    let shape = granularity.scales_shape(codes.shape());
    let scales = random.uniform(shape.iter().product(), 0.5, 2.0);
    let scales = Tensor::from_slice(device, &scales, shape).expect("the upload works");
    ScaledTensor::from_parts(codes, scales, granularity, DType::F32).expect("the parts fit")
}

/// Each code with the scale that covers it, in row-major order.
fn pairs<'a>(tensor: impl Into<ScaledTensorRef<'a>>) -> Vec<[f32; 2]> {
    let tensor = tensor.into();
    let blocks = Blocks::new(tensor.granularity(), &tensor.shape());
    let (codes, scales) = (download(tensor.codes()), download(tensor.scales()));
    let pair = |(index, code)| [code, scales[blocks.of(index)]];
    codes.into_iter().enumerate().map(pair).collect()
}
