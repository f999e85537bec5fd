//! An engine that captures its own stream with the driver's API.

use std::ptr;

use cudarc::driver::result::{self as cu, DriverError};
use cudarc::driver::sys;
use fp8_ops::{Device, ErrorKind, Result, Stream};
use fp8_tests::{assert_error, on_gpu};

use super::Job;

on_gpu!(a_drop_during_the_callers_capture_does_not_break_it);

/// A stream that is never destroyed, so it outlives the tensors that are used on it.
fn foreign_stream(device: &Device) -> Result<Stream, DriverError> {
    // SAFETY: the stream belongs to the primary context, and both are leaked.
    unsafe {
        cu::ctx::set_current(cu::primary_ctx::retain(cu::device::get(0)?)?)?;
        let raw = cu::stream::create(cu::stream::StreamKind::NonBlocking)?;
        Ok(Stream::from_raw(device, raw.cast()))
    }
}

/// Captures what `record` queues on `stream`, and replays it once.
fn capture_and_replay(stream: &Stream, record: impl FnOnce()) -> Result<(), DriverError> {
    // The strictest mode that leaves the tests on other threads alone.
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    let (raw, mut executable) = (stream.as_raw().cast(), ptr::null_mut());
    // SAFETY: each handle is used after the call that makes it, and before the one that frees it.
    unsafe {
        cu::stream::begin_capture(raw, mode)?;
        record();
        let graph = cu::stream::end_capture(raw)?;
        sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
        cu::graph::launch(executable, raw)?;
        cu::graph::exec_destroy(executable)?;
        cu::graph::destroy(graph)
    }
}

fn a_drop_during_the_callers_capture_does_not_break_it(device: &Device) -> Result<()> {
    device.warm_up()?;
    let stream = foreign_stream(device).expect("the driver makes a stream");
    let (mut job, mut doomed) = (Job::new(device)?, Job::new(device)?);
    doomed.queue(&stream)?;
    let replayed = capture_and_replay(&stream, || {
        job.queue(&stream).expect("a GEMM can be captured");
        drop((
            doomed,
            Job::new(device).expect("allocation is no part of the capture"),
        ));
        assert_error(
            job.out.to_vec::<f32>(),
            ErrorKind::Unsupported,
            &["capture"],
        );
    });
    replayed.expect("the capture survives");
    job.assert_done();
    Ok(())
}
