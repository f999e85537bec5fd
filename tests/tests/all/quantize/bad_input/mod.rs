//! Bad input is an error that names its cause and writes nothing, in Rust and in C.

mod call;
mod table;

use call::Call;
use fp8_ops::ErrorKind::{InvalidArgument, Unsupported};
use fp8_ops::Format::E4M3;
use fp8_ops::Granularity::{FirstAxis, PerRow, PerTensor};
use fp8_ops::plumbing::ffi;
use fp8_ops::{
    DType, DelayedOptions, DelayedScaling, Device, QuantizeOptions, Result, ScaleRule,
    ScaledTensor, Scaling, Source, Tensor, amax, count_codes_into, dequantize_as, dequantize_into,
    quantize, quantize_with, requantize,
};
use fp8_sys::*;
use fp8_tests::{assert_error, on_each_device, on_gpu};
use table::{C_ONLY, Draft, Fault, MEMORY_BYTES, SHARED, WORKSPACE};

on_each_device!(rust_refuses_each_fault, rust_refuses_what_c_cannot_see);
on_gpu!(
    both_apis_refuse_each_fault_on_a_gpu,
    arguments_stay_on_one_device
);

/// Tries each fault through `api`, and a valid call after it if `can_run`.
fn check_faults(
    device: &Device,
    faults: &[Fault],
    api: fn(&Call) -> Result<()>,
    can_run: bool,
) -> Result<()> {
    let pattern = [0x3C; MEMORY_BYTES];
    let mut memory = Tensor::zeros(device, DType::U8, [MEMORY_BYTES])?;
    for (index, &(op, words, spoil)) in faults.iter().enumerate() {
        memory.copy_from_slice::<u8>(&pattern)?;
        let mut draft = Draft::valid(op, memory.view_mut().as_mut_ptr());
        let valid = Call {
            device,
            op,
            args: draft.args,
        };
        spoil(&mut draft);

        let what = format!("fault {index} of {op:?}, {words:?}");
        let error = api(&Call {
            args: draft.args,
            ..valid
        })
        .expect_err(&what);
        let message = error.to_string().to_lowercase();
        let names_cause =
            words.iter().all(|word| message.contains(word)) && !message.contains("context");
        assert!(
            error.kind() == InvalidArgument && names_cause,
            "{what}: {error:?}"
        );
        device.default_stream().synchronize()?;
        assert!(
            memory.to_vec::<u8>()? == pattern,
            "{what}: memory was written"
        );

        if can_run {
            api(&valid)?;
            device.default_stream().synchronize()?;
            assert!(
                memory.to_vec::<u8>()? != pattern,
                "{what}: the next call wrote nothing"
            );
        } else {
            assert_error(api(&valid), InvalidArgument, &["context"]);
        }
    }
    Ok(())
}

fn rust_refuses_each_fault(device: &Device) -> Result<()> {
    check_faults(device, SHARED, |call| call.through_rust(), true)
}

fn check_c_faults(device: &Device) -> Result<()> {
    let mut tables = [SHARED, WORKSPACE, C_ONLY].into_iter();
    tables.try_for_each(|faults| {
        check_faults(device, faults, |call| call.through_c(), !device.is_cpu())
    })
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the C library")]
fn c_refuses_each_fault_before_it_needs_a_gpu() -> Result<()> {
    check_c_faults(&Device::cpu())
}

fn both_apis_refuse_each_fault_on_a_gpu(gpu: &Device) -> Result<()> {
    // Only C knows the workspace's size, but its errors must name the op that was called.
    let through_rust = |call: &Call| {
        call.through_rust().inspect_err(|error| {
            let op = format!("{:?}: ", call.op).to_lowercase();
            assert!(error.to_string().starts_with(&op), "{error}");
        })
    };
    check_faults(gpu, WORKSPACE, through_rust, true)?;
    check_c_faults(gpu)
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the C library")]
fn c_refuses_a_bad_state_of_delayed_scaling() {
    let mut memory = [0.0f32; 12];
    let floats = memory.as_mut_ptr();
    let history = fp8_matrix {
        data: floats.cast(),
        rows: 2,
        cols: 4,
        stride: 4,
        dtype: FP8_DTYPE_F32,
    };
    let valid = fp8_update_scales_args {
        struct_size: size_of::<fp8_update_scales_args>(),
        history,
        amax: floats.wrapping_add(8),
        multipliers: floats.wrapping_add(10),
        dtype: FP8_DTYPE_E4M3,
        ..Default::default()
    };
    let with_history = |history| fp8_update_scales_args { history, ..valid };
    for (args, words) in [
        (
            with_history(fp8_matrix { cols: 0, ..history }),
            ["history", "2×0"],
        ),
        (
            with_history(fp8_matrix {
                dtype: FP8_DTYPE_F16,
                ..history
            }),
            ["history", "f16"],
        ),
        (
            fp8_update_scales_args {
                dtype: FP8_DTYPE_F32,
                ..valid
            },
            ["dtype", "f32"],
        ),
        (
            fp8_update_scales_args { choice: 7, ..valid },
            ["choice", "7"],
        ),
        (
            fp8_update_scales_args {
                amax: std::ptr::null(),
                ..valid
            },
            ["amax", "null"],
        ),
        (
            fp8_update_scales_args {
                multipliers: floats,
                ..valid
            },
            ["multipliers", "overlaps"],
        ),
        (valid, ["context", "null"]),
    ] {
        let (context, stream) = (
            std::ptr::null_mut::<fp8_context>(),
            std::ptr::null_mut::<std::ffi::c_void>(),
        );
        // SAFETY: with no context, nothing is read through the pointers.
        assert_error(
            unsafe { ffi!(fp8_update_scales(context, &args, stream)) },
            InvalidArgument,
            &words,
        );
    }
}

fn rust_refuses_what_c_cannot_see(device: &Device) -> Result<()> {
    let new = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (x, cube, mut other) = (
        new(DType::F32, &[6, 40])?,
        new(DType::F32, &[3, 5, 7])?,
        new(DType::F32, &[6, 40])?,
    );
    let (five, halves, bytes) = (
        new(DType::F32, &[5])?,
        new(DType::F16, &[6])?,
        new(DType::U8, &[6])?,
    );
    let per_row = |options: QuantizeOptions| quantize_with(&x, E4M3, PerRow, options);
    let refused =
        |result: Result<ScaledTensor>, words: &[&str]| assert_error(result, InvalidArgument, words);

    refused(
        per_row(Scaling::Multiplier(five.view()).into()),
        &["quantize", "multiplier", "6×1", "5"],
    );
    refused(
        per_row(Scaling::Scale(halves.view()).into()),
        &["scale", "f32", "f16"],
    );
    refused(
        per_row(Scaling::FromAmax(x.view().slice_cols(..1)?, ScaleRule::new()).into()),
        &["amax", "packed"],
    );
    refused(
        per_row(ScaleRule::new().max_amax(0.0).into()),
        &["max_amax", "0.0"],
    );
    refused(
        per_row(QuantizeOptions::new().residual_in_place(&mut other)),
        &["residual_in_place", "takes none"],
    );
    refused(quantize(&bytes, E4M3, PerRow), &["`x`", "u8"]);
    refused(
        quantize(Source::rms_norm(&x).epsilon(0.0), E4M3, PerRow),
        &["epsilon", "0.0"],
    );
    let in_place = QuantizeOptions::new().residual_in_place(&mut other);
    refused(
        quantize_with(Source::rms_norm(&x).residual(&x), E4M3, PerRow, in_place),
        &["residual", "not both"],
    );
    let mut transposed = ScaledTensor::zeros(device, E4M3, [40, 6], PerRow, DType::F32)?;
    let twice = QuantizeOptions::new()
        .transpose(true)
        .transposed_out(&mut transposed, Scaling::default());
    refused(per_row(twice), &["transposed_out", "`transpose`"]);

    assert_error(
        dequantize_as(&transposed, DType::E5M2),
        InvalidArgument,
        &["dequantize", "dtype", "E5M2"],
    );
    assert_error(amax(&bytes, PerTensor), InvalidArgument, &["amax", "u8"]);
    let counted = count_codes_into(
        &device.default_stream(),
        transposed.codes(),
        &mut new(DType::U64, &[3])?,
    );
    assert_error(counted, InvalidArgument, &["counts", "2", "3"]);
    assert_error(
        requantize(&quantize(&cube, E4M3, FirstAxis)?, E4M3, PerRow),
        Unsupported,
        &["first axis", "3×5×7"],
    );
    Ok(())
}

fn arguments_stay_on_one_device(gpu: &Device) -> Result<()> {
    let (cpu, words) = (Device::cpu(), ["cuda:0", "cpu"]);
    let (x, mut host) = (
        Tensor::zeros(gpu, DType::F32, [8])?,
        Tensor::zeros(&cpu, DType::F32, [8])?,
    );
    assert_error(
        quantize(Source::rms_norm(&x).weight(&host), E4M3, PerRow),
        InvalidArgument,
        &words,
    );
    assert_error(
        quantize_with(
            &x,
            E4M3,
            PerRow,
            Scaling::Scale(host.view().slice_cols(..1)?),
        ),
        InvalidArgument,
        &words,
    );
    let xq = quantize(&x, E4M3, PerRow)?;
    assert_error(
        dequantize_into(&gpu.default_stream(), &xq, &mut host),
        InvalidArgument,
        &words,
    );
    let mut scaling = DelayedScaling::new(gpu, 1, DelayedOptions::new(E4M3))?;
    assert_error(
        scaling.update(&cpu.default_stream()),
        InvalidArgument,
        &words,
    );
    Ok(())
}
