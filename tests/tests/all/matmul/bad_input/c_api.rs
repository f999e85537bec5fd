//! The table of bad inputs, and those that only C can express, run through the C API.

use fp8_core::plumbing::ffi;

use super::*;

on_gpu!(a_checking_context_refuses_each_and_host_memory_too);
on_gpu!(the_check_of_groups_names_the_first_bad_value);

/// The faults that Rust's types rule out.
const C_FAULTS: &[Fault] = &[
    invalid(&["struct_size", "0"], |call| call.struct_size = 0),
    invalid(&["`a`", "negative"], |call| call.a.rows = -1),
    invalid(&["`out`", "dtype", "99"], |call| call.out.dtype = 99),
    invalid(&["`flags`", "unknown"], |call| call.flags = 1 << 30),
    invalid(&["`accumulation`", "5"], |call| call.accumulation = 5),
    invalid(&["`sm_limit`", "-3"], |call| call.sm_limit = -3),
];

const C_BATCH_FAULTS: &[Fault<batch::Call>] = &[
    invalid(&["struct_size", "`batch`"], |call| {
        call.batch.struct_size = 0
    }),
    invalid(&["count", "-1"], |call| call.batch.count = -1),
    invalid(&["stride", "-640"], |call| call.batch.a_stride = -640),
    invalid(&["expected_rows", "-1"], |call| {
        call.batch.expected_rows = -1
    }),
    invalid(&["offsets", "counts"], |call| {
        call.batch.offsets = call.batch.counts
    }),
];

fn call_batch(context: *mut fp8_context, call: &batch::Call, device: &Device) -> Result<()> {
    let args = fp8_gemm_args {
        batch: &call.batch,
        ..call.args
    };
    call_c(context, &args, device)
}

fn call_c(context: *mut fp8_context, args: *const fp8_gemm_args, device: &Device) -> Result<()> {
    // SAFETY: the fixture outlives the call, and the library refuses what breaks a rule.
    unsafe { ffi!(fp8_gemm(context, args, device.default_stream().as_raw())) }
}

/// The arguments are checked before the context is, so this needs no GPU.
#[test]
fn refuses_each_with_no_context() -> Result<()> {
    let cpu = Device::cpu();
    let fixture = Fixture::new(&cpu);
    let call = |args: *const fp8_gemm_args| call_c(ptr::null_mut(), args, &cpu);
    for faults in [FAULTS, C_FAULTS] {
        fixture.assert_all_refused(faults, |args| call(args))?;
    }
    let batched = batch::Fixture::new(&cpu);
    for faults in [batch::FAULTS, C_BATCH_FAULTS] {
        batched.assert_all_refused(faults, |call| call_batch(ptr::null_mut(), call, &cpu))?;
    }
    assert_error(
        call(ptr::null()),
        ErrorKind::InvalidArgument,
        &["fp8_gemm", "`args`", "null"],
    );
    assert_error(
        call(&fixture.good_call()),
        ErrorKind::InvalidArgument,
        &["`context`", "null"],
    );
    Ok(())
}

fn a_checking_context_refuses_each_and_host_memory_too(device: &Device) -> Result<()> {
    static ON_THE_HOST: [f32; 128] = [1.0; 128];
    const NEED_A_CONTEXT: &[Fault] = &[
        invalid(&["`b_scales`", "not device memory"], |call| {
            call.b_scales.data = ON_THE_HOST.as_ptr().cast_mut()
        }),
        invalid(&["`plan`"], |call| call.plan = ON_THE_HOST.as_ptr().cast()),
    ];
    let fixture = Fixture::new(device);
    let mut context = ptr::null_mut();
    // SAFETY: `context` is writable.
    unsafe { ffi!(fp8_context_create(FP8_ABI_VERSION, 0, 0, &mut context)) }?;
    for faults in [FAULTS, C_FAULTS, NEED_A_CONTEXT] {
        fixture.assert_all_refused(faults, |args| call_c(context, args, device))?;
    }
    call_c(context, &fixture.good_call(), device)?;
    let batched = batch::Fixture::new(device);
    let counts_on_the_host = invalid(
        &["counts", "not device memory"],
        |call: &mut batch::Call| call.batch.counts = ON_THE_HOST.as_ptr().cast(),
    );
    for faults in [batch::FAULTS, C_BATCH_FAULTS, &[counts_on_the_host]] {
        batched.assert_all_refused(faults, |call| call_batch(context, call, device))?;
    }
    call_batch(context, &batched.good_call(), device)?;
    // SAFETY: the context is not used again, and its queued work stays valid.
    unsafe { fp8_context_destroy(context) };
    batched.assert_right()?;
    fixture.assert_right()
}

fn the_check_of_groups_names_the_first_bad_value(device: &Device) -> Result<()> {
    let fixture = batch::Fixture::new(device);
    let mut context = ptr::null_mut();
    // SAFETY: `context` is writable.
    unsafe { ffi!(fp8_context_create(FP8_ABI_VERSION, 0, 0, &mut context)) }?;
    let check = |contiguous: bool, values: [i32; 3]| {
        let values = Tensor::from_slice(device, &values, [3])?;
        let batch::Call {
            mut args,
            mut batch,
        } = fixture.good_call();
        batch.counts = values.view().as_ptr().cast();
        if contiguous {
            std::mem::swap(&mut batch.offsets, &mut batch.counts);
            (batch.a_stride, batch.a_scales_stride, batch.out_stride) = (0, 0, 0);
        }
        args.batch = &batch;
        let stream = device.default_stream();
        // SAFETY: the call synchronizes, and all that it points to outlives it.
        unsafe { ffi!(fp8_gemm_check_groups(context, &args, stream.as_raw())) }
    };
    check(false, [20, 0, 7])?;
    check(true, [0, 7, 20])?;
    for (contiguous, values, words) in [
        (false, [3, -1, 21], ["`counts[1]`", "-1"]),
        (false, [3, 0, 21], ["`counts[2]`", "21"]),
        (true, [7, 6, 20], ["`offsets[1]`", "from 7"]),
        (true, [7, 7, 21], ["`offsets[2]`", "M = 20"]),
    ] {
        assert_error(
            check(contiguous, values),
            ErrorKind::InvalidArgument,
            &words,
        );
    }
    // SAFETY: the context is not used again.
    unsafe { fp8_context_destroy(context) };
    Ok(())
}
