//! The CPU and a GPU agree on which ops a capture may hold, though their paths have other needs.

use fp8_ops::DType::{E4M3, F32};
use fp8_ops::Granularity::{Group1x128, PerRow, PerTensor};
use fp8_ops::{
    Activation, DelayedOptions, DelayedScaling, Device, ErrorKind, Format, Groups, MatmulOptions,
    Result, ScaleRule, ScaledBatchMut, ScaledTensor, Tensor, Workspace, gated_mm_into,
    grouped_mm_into, padded_group_cols, quantize_grouped_into, quantize_grouped_workspace_size,
    quantize_scatter_into, quantize_with,
};
use fp8_tests::{assert_error, on_each_device};

on_each_device!(
    the_cpus_own_scratch_is_no_allocation,
    a_check_of_the_devices_data_is_refused,
);

fn zeros(device: &Device, shape: &[usize]) -> Result<ScaledTensor> {
    ScaledTensor::zeros(device, Format::E4M3, shape, PerRow, F32)
}

fn the_cpus_own_scratch_is_no_allocation(device: &Device) -> Result<()> {
    let x = Tensor::from_slice(device, &[f32::INFINITY; 128], [1, 128])?;
    let mut scaling = DelayedScaling::new(device, 1, DelayedOptions::new(Format::E4M3))?;
    quantize_with(&x, Format::E4M3, PerTensor, scaling.options(0)?)?;
    device
        .default_stream()
        .check_capture(|stream| scaling.update(stream))?;
    assert!(scaling.take_non_finite()?);

    let x = Tensor::from_slice(device, &[448.0f32; 128], [1, 128])?;
    let (one, rule) = (Tensor::from_slice(device, &[1], [1])?, ScaleRule::new());
    let (mut rows, cols) = (zeros(device, &[2, 128])?, padded_group_cols(1, 1));
    let mut codes = Tensor::zeros(device, E4M3, [128, cols])?;
    let mut scales = Tensor::zeros(device, F32, [128, cols / 128])?;
    let bytes = quantize_grouped_workspace_size(device, [1, 128], 1)?;
    let mut workspace = Workspace::new(device, bytes)?;
    device.default_stream().check_capture(|stream| {
        quantize_scatter_into(stream, &x, &one, rule, &mut rows)?;
        let out = ScaledBatchMut::from_parts(&mut codes, &mut scales, Group1x128)?;
        quantize_grouped_into(stream, &x, &one, rule, None, out, &mut workspace)
    })?;
    assert_eq!(rows.codes().to_vec::<u8>()?[127..129], [0, 0x7E]);
    assert_eq!(codes.to_vec::<u8>()?[..2], [0x7E, 0]);

    // Of the GPUs, only Hopper has a gated GEMM.
    if device.compute_capability().is_none_or(|it| it == (9, 0)) {
        let (weight, options) = (zeros(device, &[256, 128])?, MatmulOptions::new(F32));
        let (mut out, silu) = (
            Tensor::from_slice(device, &[1.0f32; 256], [2, 128])?,
            Activation::Silu,
        );
        device.default_stream().check_capture(|stream| {
            gated_mm_into(
                stream,
                &rows,
                &weight,
                silu,
                &options,
                &mut out,
                &mut workspace,
            )
        })?;
        assert_eq!(out.to_vec::<f32>()?, [0.0; 256]);
    }
    Ok(())
}

fn a_check_of_the_devices_data_is_refused(device: &Device) -> Result<()> {
    let (stream, options) = (device.default_stream(), MatmulOptions::new(F32));
    let (a, b) = (zeros(device, &[2, 32])?, zeros(device, &[1, 16, 32])?);
    let offsets = Tensor::from_slice(device, &[2], [1])?;
    let (mut out, workspace) = (
        Tensor::zeros(device, F32, [2, 16])?,
        &mut Workspace::default(),
    );
    let groups = Groups::packed(&offsets).checked(true);
    let checked = stream.check_capture(|stream| {
        grouped_mm_into(stream, &a, &b, groups, &options, &mut out, workspace)
    });
    assert_error(checked, ErrorKind::Unsupported, &["checked", "capture"]);

    let found =
        stream.check_capture(|stream| fp8_sparse::find_violation(stream, a.codes()).map(drop));
    assert_error(
        found,
        ErrorKind::Unsupported,
        &["find_violation", "capture"],
    );
    Ok(())
}
