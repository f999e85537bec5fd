//! The packed layout and the portable form.

use fp8_ops::{
    DType, Device, Format, Granularity, Result, ScaledTensorRef, Tensor, dequantize, quantize,
};
use fp8_sparse::{
    SparseWeightRef, compress, compress_into, decompress, decompress_into, from_portable,
    packed_size, prune, prune_and_compress_into, sparsify, to_portable,
};
use fp8_tests::matmul::{Frame, assert_same, with_scales};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device, sqnr, upload};

use super::{blank_packed, is_blank, largest_of, unscaled};

on_each_device!(
    any_sparse_matrix_round_trips_and_packs_as_on_the_cpu,
    one_pass_prunes_and_compresses_at_any_layout,
    padding_is_zero_with_valid_metadata,
    the_portable_form_has_known_bytes,
    one_call_prunes_quantizes_and_compresses,
);

const SHAPES: [[usize; 2]; 8] = [
    [0, 32],
    [5, 0],
    [1, 32],
    [63, 96],
    [64, 128],
    [65, 160],
    [130, 416],
    [257, 64],
];

/// Any codes, NaN included, in groups with two non-zeros, one or none. Some zeros are −0.
fn sparse_codes(random: &mut Random, len: usize) -> Vec<u8> {
    let mut kept = vec![1.0; len];
    random.zero_two_of_four(&mut kept);
    let code = |kept: f32| match kept != 0.0 && random.size(0..=3) > 0 {
        true => random.size(0..=255) as u8,
        false => random.pick(&[0x00, 0x80]),
    };
    kept.into_iter().map(code).collect()
}

fn any_sparse_matrix_round_trips_and_packs_as_on_the_cpu(device: &Device) -> Result<()> {
    let mut random = Random::new(3);
    let unsigned_zeros = |codes: Vec<u8>| {
        Vec::from_iter(
            codes
                .into_iter()
                .map(|code| if code == 0x80 { 0 } else { code }),
        )
    };
    for (shape @ [n, k], format) in SHAPES
        .into_iter()
        .flat_map(|shape| [(shape, Format::E4M3), (shape, Format::E5M2)])
    {
        let (codes, scales) = (
            sparse_codes(&mut random, n * k),
            random.uniform(n, 0.5, 2.0),
        );
        let dense = with_scales(
            Tensor::from_codes(device, &codes, format, shape)?,
            &scales,
            Granularity::PerRow,
        );
        let weight = compress(&dense)?;
        let bytes = weight.packed().to_vec::<u8>()?;
        let on_the_cpu = compress(&dense.to_device(&Device::cpu())?)?;
        assert_eq!(bytes.len(), packed_size(shape)?);
        assert!(bytes == on_the_cpu.packed().to_vec::<u8>()?, "{shape:?}");

        let back = decompress(&weight)?;
        assert_eq!((back.shape(), back.format()), (dense.shape(), format));
        assert!(
            unsigned_zeros(back.codes().to_vec()?) == unsigned_zeros(codes),
            "{shape:?}"
        );
        assert_eq!(download(back.scales()), scales);

        let (values, bitmask) = to_portable(&weight)?;
        let (cpu_values, cpu_bitmask) = to_portable(&on_the_cpu)?;
        assert!(
            values.codes().to_vec::<u8>()? == cpu_values.codes().to_vec::<u8>()?,
            "{shape:?}"
        );
        assert!(
            bitmask.to_vec::<u8>()? == cpu_bitmask.to_vec::<u8>()?,
            "{shape:?}"
        );
        let imported = from_portable(&values, &bitmask)?;
        assert!(imported.packed().to_vec::<u8>()? == bytes, "{shape:?}");
        assert_eq!(download(imported.scales()), scales);
    }
    Ok(())
}

fn one_pass_prunes_and_compresses_at_any_layout(device: &Device) -> Result<()> {
    let (mut random, stream) = (Random::new(4), device.default_stream());
    let one = upload(device, &[1.0], DType::F32, [1]);
    for (shape @ [n, k], left) in SHAPES.into_iter().zip([0, 3, 16].into_iter().cycle()) {
        let frame = Frame::new(shape, left, 5);
        let whole = frame.upload(device, &random.normal(n * k), DType::E5M2);
        let size = packed_size(shape)?;
        let mut storage = blank_packed(device, [n + 64, k + 128])?;
        prune_and_compress_into(
            &stream,
            frame.view(&whole),
            storage.view_mut().slice_cols(..size)?,
        )?;
        let packed = storage.view().slice_cols(..size)?;
        assert!(is_blank(storage.view().slice_cols(size..)?)?, "{shape:?}");

        let mut in_two_steps = blank_packed(device, shape)?;
        compress_into(&stream, &prune(frame.view(&whole))?, &mut in_two_steps)?;
        assert!(
            packed.to_vec::<u8>()? == in_two_steps.to_vec::<u8>()?,
            "{shape:?}"
        );

        // SAFETY: the library has just written these bytes.
        let weight = unsafe {
            SparseWeightRef::from_parts(packed, shape, Format::E5M2, &one, Granularity::PerTensor)
        }?;
        let mut back = frame.blank(device, DType::E5M2);
        decompress_into(&stream, weight, frame.view_mut(&mut back))?;
        let expected = frame.around(&largest_of(frame.view(&whole)));
        assert_same(
            &download(&back),
            &expected,
            frame.width,
            format_args!("{shape:?} from column {left}"),
        );
    }
    Ok(())
}

fn padding_is_zero_with_valid_metadata(device: &Device) -> Result<()> {
    let mut packed = blank_packed(device, [1, 32])?;
    let row = unscaled(device, &[0.0, 1.0, 0.0, 2.0].repeat(8), [1, 32]);
    compress_into(&device.default_stream(), row.codes(), &mut packed)?;
    let positions = |low: u8, high: u8| (low | high << 2) * 0x11;
    let expected = [
        [0x38, 0x40].repeat(8),
        vec![0; 4096 - 16],
        vec![positions(1, 3); 4],
        vec![positions(0, 1); 1024 - 4],
    ];
    assert!(packed.to_vec::<u8>()? == expected.concat());
    assert_eq!(packed_size([4096, 4096])?, 4096 * 4096 * 5 / 8);
    Ok(())
}

fn the_portable_form_has_known_bytes(device: &Device) -> Result<()> {
    #[rustfmt::skip]
    let dense = [
        1., 2., 0., 0.,  3., 0., 4., 0.,  5., 0., 0., 6.,  0., 7., 8., 0.,
        0., 9., 0., 10.,  0., 0., 11., 12.,  0., 0., 0., 13.,  0., 0., 0., 0.,
    ].repeat(2);
    let kept = [
        1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 0., 13., 0., 0.,
    ]
    .repeat(2);
    let masks = [0b0101_0011u8, 0b0110_1001, 0b1100_1010, 0b0011_1001];

    let (values, bitmask) = to_portable(&compress(&unscaled(device, &dense, [2, 32]))?)?;
    assert_eq!(download(values.codes()), kept);
    assert_eq!(bitmask.to_vec::<u8>()?, masks.repeat(2));
    assert_eq!(
        (&*values.shape(), &*bitmask.shape()),
        (&[2, 16][..], &[2, 4][..])
    );

    // Another writer may keep other zeros, and its buffers may lie anywhere.
    let foreign_row = [0xFF, masks[0], masks[1], masks[2], 0b1100_1100, 0xFF, 0xFF];
    let foreign_masks = Tensor::from_slice(device, &foreign_row.repeat(2), [2, 7])?;
    let frame = Frame::new([2, 16], 1, 2);
    let whole = frame.upload(device, &kept, DType::E4M3);
    let foreign = ScaledTensorRef::from_parts(
        frame.view(&whole),
        values.scales(),
        Granularity::PerTensor,
        DType::F32,
    )?;
    let weight = from_portable(foreign, foreign_masks.view().slice_cols(1..5)?)?;
    assert_eq!(download(decompress(&weight)?.codes()), dense);
    Ok(())
}

fn one_call_prunes_quantizes_and_compresses(device: &Device) -> Result<()> {
    let values = Random::new(5).normal(70 * 96);
    for dtype in HIGH_PRECISION {
        let w = upload(device, &values, dtype, [70, 96]);
        let weight = sparsify(&w, Format::E4M3)?;
        let in_steps = compress(&quantize(&prune(&w)?, Format::E4M3, Granularity::PerRow)?)?;
        assert!(weight.packed().to_vec::<u8>()? == in_steps.packed().to_vec::<u8>()?);

        let back = dequantize(&decompress(&weight.to_device(&Device::cpu())?)?)?;
        assert_eq!(back.dtype(), dtype);
        assert!(sqnr(&largest_of(&w), &download(&back)) >= 25.0);
    }
    Ok(())
}
