//! cudarc's streams and slices.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, sys};
use fp8_ops::{
    DType, Device, ErrorKind, Format, Granularity, MatmulOptions, Overflow, ScaledTensorRef,
    Stream, Tensor, bf16, cast, scaled_mm,
};
use fp8_tests::{assert_error, on_gpu};

use super::{Job, scribble, stall};

on_gpu!(
    memory_changes_owners_with_no_copy_behind_a_large_backlog,
    borrowed_slices_keep_their_order_behind_a_large_backlog,
    a_slice_may_be_dropped_behind_a_large_backlog,
    allocating_ops_keep_their_order_behind_a_large_backlog,
    a_graph_of_both_libraries_survives_drops_behind_a_large_backlog,
    a_graph_cannot_outlive_a_borrow,
    bad_slices_and_streams_are_refused,
    cudarcs_own_capture_is_refused,
    a_capture_of_cudarcs_own_slices_fails,
);

const VALUES: [f32; 4] = [1.0, -2.0, 3.0, 0.5];
const INVALID: ErrorKind = ErrorKind::InvalidArgument;

/// A new stream, as each library knows it.
fn streams(device: &Device) -> Result<(Arc<CudaStream>, Stream)> {
    let context = CudaContext::new(0)?;
    // `new_stream` would synchronize the whole GPU, which breaks the captures of other tests.
    let theirs = context.per_thread_stream().fork()?;
    let ours = Stream::from_cudarc(device, &theirs)?;
    Ok((theirs, ours))
}

fn memory_changes_owners_with_no_copy_behind_a_large_backlog(device: &Device) -> Result<()> {
    let (theirs, ours) = streams(device)?;
    let slice = theirs.clone_htod(&VALUES)?;
    let address = slice.device_ptr(&theirs).0;
    let tensor = Tensor::from_cudarc(device, slice, DType::F32, [2, 2])?;
    assert_eq!(tensor.view().as_ptr().addr() as u64, address);
    assert_eq!(tensor.to_vec::<f32>()?, VALUES);
    let slice = tensor.into_cudarc::<f32>(&ours)?;
    assert_eq!(slice.device_ptr(&theirs).0, address);
    assert_eq!(theirs.clone_dtoh(&slice)?, VALUES);

    let bytes = theirs.clone_htod(&[0x80u8, 0x3F, 0x00, 0xC0])?;
    let tensor = Tensor::from_cudarc(device, bytes, DType::BF16, [2])?;
    assert_eq!(tensor.to_vec::<bf16>()?, [1.0, -2.0].map(bf16::from_f32));

    // The slice outlives the device whose pool it came from.
    let brief = Stream::from_cudarc(&Device::cuda(0)?, &theirs)?;
    let slice = Tensor::from_slice(brief.device(), &VALUES, [4])?.into_cudarc::<f32>(&brief)?;
    drop(brief);
    assert_eq!(theirs.clone_dtoh(&slice)?, VALUES);
    drop(slice);
    theirs.synchronize()?;

    // A tensor of ours, which a third stream has yet to write, read on a fourth.
    let (mut job, busy) = (Job::new(device)?, Stream::new(device)?);
    let other = theirs.fork()?;
    stall(&busy)?;
    job.queue(&busy)?;
    let (shape, slice) = (job.out.shape(), job.out.into_cudarc::<f32>(&ours)?);
    job.out = Tensor::from_slice(device, &other.clone_dtoh(&slice)?, shape)?;
    job.assert_done();
    Ok(())
}

fn copy(stream: &Stream, from: &CudaSlice<f32>, to: &mut CudaSlice<f32>) -> fp8_ops::Result<()> {
    stream.borrow_cudarc(|slices| {
        let to = slices.view_mut(to, [4])?;
        slices.view(from, [4])?.copy_into(stream, to)
    })
}

fn borrowed_slices_keep_their_order_behind_a_large_backlog(device: &Device) -> Result<()> {
    // With one context cudarc's events order the two streams. Another context may track none.
    let (theirs, ours) = streams(device)?;
    let untracked = CudaContext::new(0)?.per_thread_stream();
    for home in [theirs.fork()?, untracked] {
        let values = home.clone_htod(&VALUES)?;
        let (mut x, mut y) = (home.alloc_zeros::<f32>(4)?, home.alloc_zeros::<f32>(4)?);
        stall(&Stream::from_cudarc(device, &home)?)?;
        home.memcpy_dtod(&values, &mut x)?;
        copy(&ours, &x, &mut y)?;
        assert_eq!(home.clone_dtoh(&y)?, VALUES);

        home.memset_zeros(&mut y)?;
        stall(&ours)?;
        copy(&ours, &x, &mut y)?;
        assert_eq!(home.clone_dtoh(&y)?, VALUES);
    }
    Ok(())
}

fn a_slice_may_be_dropped_behind_a_large_backlog(device: &Device) -> Result<()> {
    let ((theirs, ours), busy) = (streams(device)?, Stream::new(device)?);
    let mut outs = [(); 2].map(|()| Tensor::zeros(device, DType::F32, [4]).unwrap());
    let borrowed = theirs.clone_htod(&VALUES)?;
    let owned = Tensor::from_cudarc(device, theirs.clone_htod(&VALUES)?, DType::F32, [4])?;
    stall(&busy)?;
    ours.borrow_cudarc(|slices| slices.view(&borrowed, [4])?.copy_into(&busy, &mut outs[0]))?;
    owned.view().copy_into(&busy, &mut outs[1])?;
    drop((borrowed, owned, ours));

    // These would take over the memory if it were freed too soon.
    let _zeros = [theirs.alloc_zeros::<f32>(4)?, theirs.alloc_zeros(4)?];
    for out in outs {
        assert_eq!(out.to_vec::<f32>()?, VALUES);
    }
    Ok(())
}

fn allocating_ops_keep_their_order_behind_a_large_backlog(device: &Device) -> Result<()> {
    let (theirs, ours) = streams(device)?;
    let (values, mut x) = (theirs.clone_htod(&VALUES)?, theirs.alloc_zeros::<f32>(4)?);
    let widen = |x: fp8_ops::TensorRef| {
        let narrow = cast(x, DType::E4M3, Overflow::default())?;
        stall(&device.default_stream())?;
        cast(&narrow, DType::F32, Overflow::default())
    };
    stall(&ours)?;
    theirs.memcpy_dtod(&values, &mut x)?;
    let y = ours.borrow_cudarc(|slices| widen(slices.view(&x, [4])?))?;
    assert_eq!(
        theirs.clone_dtoh(&y.view().as_cudarc::<f32>(&ours)?)?,
        VALUES
    );

    // A view also serves a stream that it was not made for.
    let other = theirs.fork()?;
    let z = widen(y.view())?;
    assert_eq!(
        other.clone_dtoh(&z.view().as_cudarc::<f32>(&ours)?)?,
        VALUES
    );
    Ok(())
}

fn a_graph_of_both_libraries_survives_drops_behind_a_large_backlog(device: &Device) -> Result<()> {
    for first in 0..3 {
        let ((theirs, ours), mut job) = (streams(device)?, Job::new(device)?);
        let zeros = theirs.alloc_zeros::<f32>(job.out.len())?;
        let mut copy = Tensor::from_cudarc(device, zeros, DType::F32, job.out.shape())?;
        let graph = ours.capture(|stream| {
            job.queue(stream)?;
            let from = job.out.view().as_cudarc::<f32>(stream)?;
            let mut to = copy.view_mut().as_cudarc_mut(stream)?;
            anyhow::Ok(theirs.memcpy_dtod(&from, &mut to)?)
        })?;
        assert!(copy.to_vec::<f32>()?.iter().all(|&value| value == 0.0));

        let between = std::mem::replace(&mut job.out, copy);
        stall(&ours)?;
        graph.launch(&ours)?;
        let mut parts: [Box<dyn Send>; 3] =
            [Box::new(graph), Box::new(between), Box::new((theirs, ours))];
        parts.rotate_left(first);
        drop(parts);
        let _scribbled = scribble(device)?;
        job.assert_done();
    }
    Ok(())
}

fn a_graph_cannot_outlive_a_borrow(device: &Device) -> Result<()> {
    let (theirs, ours) = streams(device)?;
    let (x, mut y) = (theirs.clone_htod(&VALUES)?, theirs.alloc_zeros::<f32>(4)?);
    let refused = ours.capture(|stream| copy(stream, &x, &mut y));
    assert_error(refused, ErrorKind::Unsupported, &["capture", "from_cudarc"]);

    let mut out = Tensor::zeros(device, DType::F32, [4])?;
    let graph = ours.borrow_cudarc(|slices| {
        let x = slices.view(&x, [4])?;
        let graph = ours.capture(|stream| x.copy_into(stream, &mut out))?;
        graph.launch(&ours).map(|()| graph)
    })?;
    drop(x);
    assert_error(
        graph.launch(&ours),
        INVALID,
        &["borrow_cudarc", "from_cudarc"],
    );
    assert_eq!(out.to_vec::<f32>()?, VALUES);
    assert_error(out.into_cudarc::<f32>(&ours), INVALID, &["used by a graph"]);
    Ok(())
}

fn bad_slices_and_streams_are_refused(device: &Device) -> Result<()> {
    let ((theirs, ours), cpu) = (streams(device)?, Device::cpu());
    let bytes = || theirs.alloc_zeros::<u8>(80);
    let elsewhere = ["must be on cpu", "cuda:0"];
    assert_error(Stream::from_cudarc(&cpu, &theirs), INVALID, &elsewhere);
    assert_error(
        Tensor::from_cudarc(&cpu, bytes()?, DType::E4M3, [80]),
        INVALID,
        &elsewhere,
    );
    assert_error(
        Tensor::from_cudarc(device, bytes()?, DType::E4M3, [81]),
        INVALID,
        &["81", "80"],
    );

    let (codes, scale) = (bytes()?, Tensor::from_slice(device, &[1.0f32], [1])?);
    let shifted = codes.slice(1..);
    ours.borrow_cudarc(|slices| {
        assert_error(
            slices.view(&codes, [3, 32]),
            INVALID,
            &["at least 96", "has 80"],
        );
        let codes = slices
            .view(&shifted, [2, 32])?
            .reinterpret(Format::E4M3.into())?;
        let a =
            ScaledTensorRef::from_parts(codes, scale.view(), Granularity::PerTensor, DType::F32)?;
        assert_error(
            scaled_mm(a, a, &MatmulOptions::new(DType::F32)),
            INVALID,
            &["16"],
        );
        anyhow::Ok(())
    })?;

    let x = Tensor::zeros(device, DType::F32, [2, 4])?;
    assert_error(x.view().as_cudarc::<i32>(&ours), INVALID, &["f32", "i32"]);
    assert_error(
        x.view().slice_cols(1..)?.as_cudarc::<f32>(&ours),
        INVALID,
        &["gaps"],
    );
    assert_error(
        x.to_device(&cpu)?.view().as_cudarc::<f32>(&ours),
        INVALID,
        &["cpu"],
    );
    assert_error(
        x.view().as_cudarc::<f32>(&device.default_stream()),
        INVALID,
        &["from_cudarc"],
    );

    let legacy = Stream::from_cudarc(device, &theirs.context().default_stream())?;
    assert_error(legacy.capture(|_| Ok(())), INVALID, &["new_stream"]);
    Ok(())
}

fn cudarcs_own_capture_is_refused(device: &Device) -> Result<()> {
    let ((theirs, ours), mut job) = (streams(device)?, Job::new(device)?);
    theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    assert_error(
        job.queue(&ours),
        ErrorKind::Unsupported,
        &["Stream::capture"],
    );
    assert_error(
        ours.capture(|_| Ok(())),
        ErrorKind::Unsupported,
        &["during its capture"],
    );
    theirs.end_capture(sys::CUgraphInstantiate_flags(0))?;
    job.queue(&ours)?;
    job.assert_done();
    Ok(())
}

/// Its graph could outlive them. cudarc waits for their events, which CUDA does not allow there.
fn a_capture_of_cudarcs_own_slices_fails(device: &Device) -> Result<()> {
    let ((theirs, ours), mut job) = (streams(device)?, Job::new(device)?);
    let mut slice = theirs.clone_htod(&VALUES)?;
    let failed = ours.capture(|_| {
        // cudarc keeps some errors for its next call.
        let _ = (
            theirs.memset_zeros(&mut slice),
            theirs.context().check_err(),
        );
        Ok(())
    });
    assert_error(failed, ErrorKind::Cuda, &["Stream::capture"]);
    job.queue(&ours)?;
    job.assert_done();
    Ok(())
}
