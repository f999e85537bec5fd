//! What the Rust API refuses, alike on both devices.

use fp8_ops::ErrorKind::{InvalidArgument, Unsupported};
use fp8_ops::Granularity::{Group1x128, PerRow, PerTensor};
use fp8_ops::{Backend, DType, Device, Format, Result, ScaledTensor, Tensor, TensorRef};
use fp8_sparse::{
    SparseWeightRef, compress, compress_into, decompress_into, find_violation, from_portable,
    packed_size, prune, prune_and_compress_into, prune_by_scores, prune_into, sparse_mm,
    sparse_mm_shape, sparsify, to_portable,
};
use fp8_tests::matmul::Data;
use fp8_tests::{assert_error, on_each_device, on_gpu};

use super::{blank_packed, is_blank, spec, unscaled};

on_each_device!(
    a_third_non_zero_is_named_before_anything_is_written,
    matrices_that_cannot_be_pruned,
    matrices_that_cannot_be_packed,
    packed_bytes_of_another_shape,
    a_foreign_bitmask,
    products_that_do_not_fit,
);
on_gpu!(devices_and_plans_do_not_mix);

fn a_third_non_zero_is_named_before_anything_is_written(device: &Device) -> Result<()> {
    let mut packed = blank_packed(device, [70, 160])?;
    for third in [2f32.powi(-9), f32::NAN] {
        let mut values = [1.0, 0.0, -0.0, 1.0].repeat(70 * 40);
        values[66 * 160 + 133] = third;
        values[69 * 160 + 2] = third;
        let weight = unscaled(device, &values, [70, 160]);
        let words = ["compress", "two non-zeros", "row 66, columns 132 to 135"];
        assert_error(compress(&weight), InvalidArgument, &words);
        let refused = compress_into(&device.default_stream(), weight.codes(), &mut packed);
        assert_error(refused, InvalidArgument, &words);
        assert!(is_blank(&packed)?);
    }
    Ok(())
}

fn matrices_that_cannot_be_pruned(device: &Device) -> Result<()> {
    let zeros = |dtype, shape: [usize; 2]| Tensor::zeros(device, dtype, shape);
    let (x, ragged, stream) = (
        zeros(DType::F16, [2, 8])?,
        zeros(DType::F16, [2, 6])?,
        device.default_stream(),
    );
    assert_error(
        prune(&ragged),
        InvalidArgument,
        &["prune", "multiple of 4", "2×6"],
    );
    assert_error(
        find_violation(&stream, &ragged),
        InvalidArgument,
        &["find_violation", "2×6"],
    );
    assert_error(
        prune(&zeros(DType::U8, [2, 8])?),
        InvalidArgument,
        &["`x`", "u8"],
    );
    assert_error(
        prune_by_scores(&x, &ragged),
        InvalidArgument,
        &["`scores`", "2×8", "2×6"],
    );
    assert_error(
        prune_by_scores(&x, &zeros(DType::E4M3, [2, 8])?),
        InvalidArgument,
        &["`scores`", "bf16"],
    );
    assert_error(
        prune_into(&stream, &x, None, &mut zeros(DType::F32, [2, 8])?),
        InvalidArgument,
        &["`out`", "f16", "f32"],
    );
    Ok(())
}

fn matrices_that_cannot_be_packed(device: &Device) -> Result<()> {
    let refused = |format, shape: &[usize], granularity| {
        compress(&ScaledTensor::zeros(
            device,
            format,
            shape,
            granularity,
            DType::F32,
        )?)
    };
    assert_error(
        refused(Format::E4M3, &[4, 48], PerRow),
        InvalidArgument,
        &["compress", "K must be a multiple of 32", "4×48"],
    );
    assert_error(
        refused(Format::E4M3, &[2, 4, 32], PerRow),
        InvalidArgument,
        &["matrix", "2×4×32"],
    );
    assert_error(
        refused(Format::E4M3Fnuz, &[4, 32], PerRow),
        Unsupported,
        &["`weight`", "requantize"],
    );
    assert_error(
        refused(Format::E4M3, &[4, 256], Group1x128),
        Unsupported,
        &["per row", "1×128"],
    );
    assert_error(
        packed_size([usize::MAX, 32]),
        InvalidArgument,
        &["packed_size"],
    );

    let zeros = |dtype, k: usize| Tensor::zeros(device, dtype, [4, k]);
    assert_error(
        sparsify(&zeros(DType::BF16, 40)?, Format::E4M3),
        InvalidArgument,
        &["sparsify", "4×40"],
    );
    assert_error(
        sparsify(&zeros(DType::E5M2, 32)?, Format::E4M3),
        InvalidArgument,
        &["sparsify", "bf16"],
    );
    assert_error(
        sparsify(&zeros(DType::BF16, 32)?, Format::E5M2Fnuz),
        Unsupported,
        &["sparsify", "`format`"],
    );
    let unquantized = compress_into(
        &device.default_stream(),
        &zeros(DType::BF16, 32)?,
        &mut blank_packed(device, [4, 32])?,
    );
    assert_error(unquantized, InvalidArgument, &["`codes`", "bf16"]);
    Ok(())
}

fn packed_bytes_of_another_shape(device: &Device) -> Result<()> {
    let (dense, stream) = (
        unscaled(device, &[0.0; 65 * 32], [65, 32]),
        device.default_stream(),
    );
    let mut storage = blank_packed(device, [192, 32])?;
    let sizes = ["15360 bytes", "65×32", "10240"];
    assert_error(
        compress_into(&stream, dense.codes(), &mut storage),
        InvalidArgument,
        &sizes,
    );
    assert_error(
        prune_and_compress_into(&stream, dense.codes(), &mut storage),
        InvalidArgument,
        &sizes,
    );
    let unaligned = storage.view_mut().slice_cols(8..10248)?;
    assert_error(
        compress_into(&stream, dense.codes(), unaligned),
        InvalidArgument,
        &["`packed`", "aligned"],
    );
    assert!(is_blank(&storage)?);

    let weight = compress(&dense)?;
    let join = |packed: TensorRef, shape, granularity| {
        // SAFETY: the view is dropped unread.
        unsafe {
            SparseWeightRef::from_parts(packed, shape, Format::E4M3, weight.scales(), granularity)
        }
        .map(drop)
    };
    let packed = weight.packed();
    assert_error(
        join(packed, [64, 32], PerTensor),
        InvalidArgument,
        &["10240 bytes", "64×32", "5120"],
    );
    assert_error(
        join(packed.slice_cols(..10224)?, [65, 32], PerTensor),
        InvalidArgument,
        &["10224 bytes", "10240"],
    );
    assert_error(
        join(packed, [65, 32], PerRow),
        InvalidArgument,
        &["`scales`", "65×1", "1×1"],
    );

    let mut narrow = Tensor::zeros(device, DType::E4M3, [64, 32])?;
    assert_error(
        decompress_into(&stream, &weight, &mut narrow),
        InvalidArgument,
        &["decompress", "65×32", "64×32"],
    );
    Ok(())
}

fn a_foreign_bitmask(device: &Device) -> Result<()> {
    let (values, bitmask) = to_portable(&compress(&unscaled(device, &[0.0; 3 * 160], [3, 160]))?)?;
    let whole = bitmask.view();
    for (foreign, shape) in [
        (whole.slice_rows(..2)?, "2×20"),
        (whole.slice_cols(..16)?, "3×16"),
        (whole.reshape([6, 10])?, "6×10"),
    ] {
        assert_error(
            from_portable(&values, foreign),
            InvalidArgument,
            &["from_portable", "`bitmask`", "3×20", shape],
        );
    }
    let odd = unscaled(device, &[0.0; 3 * 24], [3, 24]);
    assert_error(
        from_portable(&odd, &bitmask),
        InvalidArgument,
        &["`values`", "3×24"],
    );

    for bits in [0b0000, 0b0100, 0b1101, 0b1111] {
        let mut bytes = bitmask.to_vec::<u8>()?;
        bytes[20 + 17] = bits << 4 | 0b0110;
        bytes[40] = 0;
        let uneven = Tensor::from_slice(device, &bytes, [3, 20])?;
        assert_error(
            from_portable(&values, &uneven),
            InvalidArgument,
            &["from_portable", "two bits", "row 1, columns 140 to 143"],
        );
    }
    Ok(())
}

fn products_that_do_not_fit(device: &Device) -> Result<()> {
    let case = spec([4, 16, 64], Data::Integers).on(device);
    let (weight, options) = (compress(&case.b)?, case.options(DType::F32));
    let short = unscaled(device, &[0.0; 4 * 32], [4, 32]);
    assert_error(
        sparse_mm(&short, &weight, &options),
        InvalidArgument,
        &["sparse_mm", "4×32", "16×64"],
    );
    assert_error(
        sparse_mm_shape([4, 48], [16, 48]),
        InvalidArgument,
        &["sparse_mm", "multiple of 32"],
    );

    let along_m = Tensor::zeros(device, DType::F32, [4])?;
    for (options, kind, word) in [
        (options.bias(&along_m), InvalidArgument, "N = 16"),
        (
            options.add_to_output(true),
            InvalidArgument,
            "sparse_mm_into",
        ),
        (
            options.backend(Backend::Reference),
            Unsupported,
            "decompress",
        ),
    ] {
        assert_error(
            sparse_mm(&case.a, &weight, &options),
            kind,
            &["sparse_mm", word],
        );
    }
    let mut transposed = Tensor::zeros(device, DType::F32, [16, 4])?;
    assert_error(
        case.run_into(&options, transposed.view_mut()),
        InvalidArgument,
        &["`out`", "4×16", "16×4"],
    );
    case.check(&options);
    Ok(())
}

fn devices_and_plans_do_not_mix(device: &Device) -> Result<()> {
    let case = spec([4, 16, 64], Data::Integers).on(device);
    let (weight, options) = (compress(&case.b)?, case.options(DType::F32));
    let on_the_cpu = weight.to_device(&Device::cpu())?;
    assert_error(
        sparse_mm(&case.a, &on_the_cpu, &options),
        InvalidArgument,
        &["`b`", "device"],
    );
    let (values, bitmask) = (to_portable(&weight)?.0, to_portable(&on_the_cpu)?.1);
    assert_error(
        from_portable(&values, &bitmask),
        InvalidArgument,
        &["`bitmask`", "device"],
    );

    let dense_plan = fp8_ops::MatmulProblem::of(&case.a, &case.b, &options)?.plans(device)?[0];
    assert_error(
        sparse_mm(&case.a, &weight, &options.plan(dense_plan)),
        InvalidArgument,
        &[dense_plan.name()],
    );
    case.assert_right(
        &fp8_tests::download(&sparse_mm(
            &case.a,
            &on_the_cpu.to_device(device)?,
            &options,
        )?),
        &options,
    );
    Ok(())
}
