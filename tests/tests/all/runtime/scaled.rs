//! Codes joined with their scales.

use fp8_ops::{
    DType, Device, ErrorKind, Format, Granularity, Result, ScaledTensor, ScaledTensorRef, Tensor,
};
use fp8_tests::{assert_error, on_each_device, on_gpu};

on_each_device!(
    each_granularity_has_its_shape_of_scales,
    parts_must_fit_together
);
on_gpu!(parts_must_share_a_device);

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

fn each_granularity_has_its_shape_of_scales(device: &Device) -> Result<()> {
    let cases: [(Granularity, &[usize]); 6] = [
        (Granularity::PerTensor, &[1, 1, 1]),
        (Granularity::PerRow, &[3, 50, 1]),
        (Granularity::FirstAxis, &[1, 50, 257]),
        (Granularity::Group1x128, &[3, 50, 3]),
        (Granularity::Group128x1, &[2, 257]),
        (Granularity::Block128x128, &[2, 3]),
    ];
    for (granularity, expected) in cases {
        let tensor =
            ScaledTensor::zeros(device, Format::E5M2, [3, 50, 257], granularity, DType::F16)?;
        assert_eq!(*tensor.scales().shape(), *expected, "{granularity}");

        let (codes, scales) = tensor.into_parts();
        let flat = scales.reshape([expected.iter().product()])?;
        let joined = ScaledTensor::from_parts(codes, flat, granularity, DType::F16)?;
        assert_eq!(*joined.scales().shape(), *expected, "{granularity}");
        assert_eq!(
            (joined.format(), joined.original_dtype()),
            (Format::E5M2, DType::F16)
        );
    }
    Ok(())
}

fn parts_must_fit_together(device: &Device) -> Result<()> {
    let (codes, floats) = (
        Tensor::zeros(device, DType::E4M3, [4, 4])?,
        Tensor::zeros(device, DType::F32, [4, 4])?,
    );
    let join = |codes, scales, original| {
        ScaledTensorRef::from_parts(codes, scales, Granularity::PerRow, original)
    };
    let (codes, floats) = (codes.view(), floats.view());
    let (row, column) = (floats.slice_rows(..1)?, floats.slice_cols(..1)?);
    let good = row.reshape([4, 1])?;
    assert_error(
        join(codes, row, DType::F32),
        INVALID,
        &["4×4", "per row", "4×1", "1×4"],
    );
    assert_error(
        join(codes, column, DType::F32),
        INVALID,
        &["packed", "stride of 4"],
    );
    assert_error(
        join(floats, good, DType::F32),
        INVALID,
        &["`codes`", "FP8", "f32"],
    );
    assert_error(
        join(codes, good.reinterpret(DType::U32)?, DType::F32),
        INVALID,
        &["`scales`", "u32"],
    );
    assert_error(
        join(codes, good, DType::E4M3),
        INVALID,
        &["original dtype", "E4M3"],
    );
    Ok(())
}

fn parts_must_share_a_device(device: &Device) -> Result<()> {
    let codes = Tensor::zeros(device, DType::E4M3, [4, 4])?;
    let scale = Tensor::zeros(&Device::cpu(), DType::F32, [1])?;
    let joined = ScaledTensor::from_parts(codes, scale, Granularity::PerTensor, DType::F32);
    assert_error(joined, INVALID, &["cuda:0", "cpu"]);
    Ok(())
}
