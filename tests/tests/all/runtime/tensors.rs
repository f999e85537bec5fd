//! Allocation, views and host transfers.

use fp8_ops::{DType, Device, ErrorKind, Format, Result, Tensor, TensorMut, TensorRef, Workspace};
use fp8_tests::{HIGH_PRECISION, Random, assert_error, download, on_each_device, upload};

on_each_device!(
    values_survive_a_round_trip,
    fp8_rows_are_padded_for_the_gemm,
    new_tensors_are_zero_even_in_reused_memory,
    slices_read_and_write_only_their_part,
    reshapes_keep_the_order_or_are_refused,
    bad_shapes_and_types_are_refused,
    running_out_of_memory_is_an_error,
);

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

fn counting(device: &Device, shape: &[usize]) -> Tensor {
    let values: Vec<f32> = (0..shape.iter().product())
        .map(|index: usize| index as f32)
        .collect();
    upload(device, &values, DType::F32, shape)
}

fn values_survive_a_round_trip(device: &Device) -> Result<()> {
    let shapes: [&[usize]; 7] = [
        &[],
        &[1],
        &[0, 5],
        &[5, 0],
        &[15, 3, 13],
        &[2, 1, 3, 2, 17],
        &[300, 1],
    ];
    for shape in shapes {
        let values = Random::new(0).integers(shape.iter().product(), -8..=8);
        for dtype in HIGH_PRECISION
            .into_iter()
            .chain([DType::E4M3, DType::E5M2Fnuz])
        {
            let tensor = upload(device, &values, dtype, shape);
            assert_eq!(
                (&*tensor.shape(), tensor.dtype(), tensor.device()),
                (shape, dtype, device)
            );
            let moved = tensor.to_device(&Device::cpu())?.to_device(device)?;
            assert_eq!(download(&moved), values, "{moved:?}");
        }
    }
    Ok(())
}

fn fp8_rows_are_padded_for_the_gemm(device: &Device) -> Result<()> {
    for (cols, stride) in [(1, 16), (16, 16), (41, 48)] {
        let codes = Tensor::zeros(device, DType::E4M3, [2, 3, cols])?;
        assert_eq!(
            (
                codes.rows(),
                codes.row_stride(),
                codes.view().as_ptr().addr() % 16
            ),
            (6, stride, 0)
        );
        assert_eq!(
            Tensor::zeros(device, DType::U8, [6, cols])?.row_stride(),
            cols
        );
    }
    Ok(())
}

fn new_tensors_are_zero_even_in_reused_memory(device: &Device) -> Result<()> {
    for _ in 0..4 {
        let mut tensor = Tensor::zeros(device, DType::U32, [1000])?;
        assert_eq!(tensor.to_vec::<u32>()?, [0; 1000]);
        tensor.copy_from_slice(&[u32::MAX; 1000])?;
    }
    Ok(())
}

fn slices_read_and_write_only_their_part(device: &Device) -> Result<()> {
    let mut tensor = counting(device, &[2, 2, 3]);
    let columns = tensor.view().slice_cols(1..)?;
    assert_eq!(columns.shape(), [2, 2, 2]);
    assert_eq!(download(columns.slice_rows(1..=2)?), [4.0, 5.0, 7.0, 8.0]);
    assert_error(
        columns.slice_cols(..3),
        INVALID,
        &["slice_cols", "0..2", "0..3"],
    );
    assert_error(columns.slice_rows(5..), INVALID, &["slice_rows", "2×2×2"]);
    assert_error(columns.slice_rows(..=usize::MAX), INVALID, &["slice_rows"]);

    let (left, mut right) = tensor.view_mut().slice_rows(2..)?.split_at_col(2)?;
    right.copy_from_slice(&[-1.0f32, -2.0])?;
    left.slice_cols(..1)?.copy_from_slice(&[-3.0f32, -4.0])?;
    assert_eq!(
        download(&tensor)[5..],
        [5.0, -3.0, 7.0, -1.0, -4.0, 10.0, -2.0]
    );
    Ok(())
}

fn reshapes_keep_the_order_or_are_refused(device: &Device) -> Result<()> {
    let tensor = counting(device, &[3, 5, 7]);
    assert_eq!(download(tensor.view().reshape([3, 35])?), download(&tensor));
    assert_error(tensor.view().reshape([3, 36]), INVALID, &["3×5×7", "3×36"]);

    let with_gaps = tensor.view().slice_cols(..6)?;
    assert_eq!(download(with_gaps.reshape([5, 3, 6])?), download(with_gaps));
    assert_error(with_gaps.reshape([3, 30]), INVALID, &["gaps", "3×30"]);
    Ok(())
}

fn bad_shapes_and_types_are_refused(device: &Device) -> Result<()> {
    assert_error(
        Tensor::from_slice(device, &[0f32; 5], [2, 3]),
        INVALID,
        &["2×3", "6", "5"],
    );
    assert_error(
        Tensor::from_codes(device, &[0; 7], Format::E4M3, [2, 3]),
        INVALID,
        &["7"],
    );
    assert_error(
        Tensor::zeros(device, DType::F32, [1; 9]),
        INVALID,
        &["at most 8 axes"],
    );
    for shape in [
        [usize::MAX, 2, 2],
        [1 << 31, 1 << 31, 1],
        [0, usize::MAX, 4],
        [1, 1, usize::MAX],
    ] {
        assert_error(
            Tensor::zeros(device, DType::F32, shape),
            INVALID,
            &["overflows"],
        );
    }
    assert_error(
        Tensor::zeros(device, DType::E4M3, [1 << 60, 1]),
        INVALID,
        &["overflows"],
    );

    let mut tensor = counting(device, &[4]);
    assert_error(tensor.to_vec::<u32>(), INVALID, &["f32", "u32"]);
    assert_error(tensor.copy_from_slice(&[0u8; 4]), INVALID, &["f32", "u8"]);
    assert_error(tensor.copy_from_slice(&[0f32; 3]), INVALID, &["4", "3"]);
    assert_error(
        tensor.view().reinterpret(DType::F16),
        INVALID,
        &["f32", "f16"],
    );
    assert_eq!(download(&tensor), [0.0, 1.0, 2.0, 3.0]);
    Ok(())
}

fn running_out_of_memory_is_an_error(device: &Device) {
    let exhausted = ErrorKind::OutOfMemory;
    assert_error(
        Tensor::zeros(device, DType::F32, [1 << 30, 1 << 28]),
        exhausted,
        &["out of memory", "bytes"],
    );
    assert_error(
        Workspace::new(device, 1 << 60),
        exhausted,
        &["Workspace::new"],
    );
    assert_eq!(download(&counting(device, &[2])), [0.0, 1.0]);
}

#[test]
fn host_slices_are_viewed_in_place() -> Result<()> {
    let mut bytes = [0x38u8, 0x40, 0x48, 0x50];
    TensorMut::from_slice(&mut bytes, [2, 2])?
        .slice_cols(1..)?
        .copy_from_slice(&[0u8, 0xB8])?;
    let codes = TensorRef::from_slice(&bytes, [4])?.reinterpret(DType::E4M3)?;
    assert_eq!(download(codes), [1.0, 0.0, 4.0, -1.0]);
    assert_error(TensorRef::from_slice(&bytes, [5]), INVALID, &["5", "4"]);
    Ok(())
}

#[test]
#[cfg(not(feature = "cuda"))]
fn a_build_without_cuda_says_so() {
    assert_error(Device::cuda(0), ErrorKind::NoDevice, &["`cuda` feature"]);
}
