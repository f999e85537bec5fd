//! Streams, threads, and the order of frees.

use std::thread;

use fp8_ops::{DType, Device, ErrorKind, Result, Stream, Tensor, Workspace, scaled_mm_into};
use fp8_tests::matmul::assert_same;
use fp8_tests::{assert_error, download, on_each_device, on_gpu};

use super::{Job, scribble, stall};

on_each_device!(
    the_first_call_can_come_from_another_thread,
    threads_share_weights,
    a_wrapped_stream_runs_work
);
on_gpu!(
    a_free_waits_for_a_large_backlog_on_any_stream,
    one_stream_waits_for_anothers_large_backlog,
    two_handles_to_a_gpu_share_tensors,
    two_handles_keep_their_order_behind_a_large_backlog,
    streams_of_two_devices_cannot_be_ordered,
);

fn the_first_call_can_come_from_another_thread(device: &Device) -> Result<()> {
    let (device, mut job) = (device.clone(), Job::new(device)?);
    let worker = thread::spawn(move || {
        job.queue(&device.default_stream())
            .map(|()| job.assert_done())
    });
    worker.join().expect("the worker does not panic")
}

fn threads_share_weights(device: &Device) -> Result<()> {
    let Job { case, .. } = &Job::new(device)?;
    let work = || -> Result<()> {
        let (stream, options) = (Stream::new(device)?, case.options(DType::F32));
        for _ in 0..10 {
            let mut out = Tensor::zeros(device, DType::F32, &case.spec.sizes[..2])?;
            scaled_mm_into(
                &stream,
                &case.a,
                &case.b,
                &options,
                &mut out,
                &mut Workspace::default(),
            )?;
            case.assert_right(&download(&out), &options);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers = [(); 4].map(|()| scope.spawn(work));
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().expect("no worker panics"))
    })
}

fn a_wrapped_stream_runs_work(device: &Device) -> Result<()> {
    const PER_THREAD_STREAM: usize = 2;
    let own = Stream::new(device)?;
    for raw in [
        own.as_raw(),
        std::ptr::null_mut(),
        std::ptr::without_provenance_mut(PER_THREAD_STREAM),
    ] {
        let mut job = Job::new(device)?;
        // SAFETY: each is a stream of the primary context that outlives `job`.
        job.queue(&unsafe { Stream::from_raw(device, raw) })?;
        job.assert_done();
    }
    Ok(())
}

fn a_free_waits_for_a_large_backlog_on_any_stream(device: &Device) -> Result<()> {
    let (idle, busy) = (Stream::new(device)?, Stream::new(device)?);
    let mut job = Job::new(device)?;
    let expected = job.case.rounded(DType::F32);
    let mut spare = Tensor::zeros(device, DType::F32, job.out.shape())?;
    stall(&busy)?;
    job.queue(&busy)?;
    // The busy stream is not the last to use the operands.
    std::mem::swap(&mut job.out, &mut spare);
    job.queue(&idle)?;
    drop((job, idle, busy));
    let _scribbles = scribble(device)?;
    assert_same(
        &download(&spare),
        &expected,
        spare.cols(),
        "the operands were dropped early",
    );
    Ok(())
}

fn one_stream_waits_for_anothers_large_backlog(device: &Device) -> Result<()> {
    let (first, second) = (Stream::new(device)?, Stream::new(device)?);
    let mut job = Job::new(device)?;
    let doubled: Vec<f32> = (job.case.rounded(DType::F32).iter())
        .map(|value| 2.0 * value)
        .collect();
    stall(&first)?;
    job.queue(&first)?;
    second.wait_for(&first)?;
    let adding = job.case.options(DType::F32).add_to_output(true);
    scaled_mm_into(
        &second,
        &job.case.a,
        &job.case.b,
        &adding,
        &mut job.out,
        &mut Workspace::default(),
    )?;
    assert_same(
        &download(&job.out),
        &doubled,
        job.out.cols(),
        "write, wait, then add",
    );
    Ok(())
}

fn two_handles_to_a_gpu_share_tensors(device: &Device) -> Result<()> {
    let mut job = Job::new(device)?;
    let again = Device::cuda(0)?;
    assert_eq!(*device, again);
    job.queue(&Stream::new(&again)?)?;
    drop(again);
    job.assert_done();
    Ok(())
}

fn two_handles_keep_their_order_behind_a_large_backlog(device: &Device) -> Result<()> {
    let (mut job, again) = (Job::new(device)?, Device::cuda(0)?);
    let once = job.case.rounded(DType::F32);
    let twice: Vec<f32> = once.iter().map(|value| 2.0 * value).collect();
    device.warm_up()?;
    again.warm_up()?;
    for (first, second) in [(device, &again), (&again, device), (device, &again)] {
        stall(&first.default_stream())?;
        job.queue(&first.default_stream())?;
        let (case, stream) = (&job.case, second.default_stream());
        let adding = case.options(DType::F32).add_to_output(true);
        scaled_mm_into(
            &stream,
            &case.a,
            &case.b,
            &adding,
            &mut job.out,
            &mut Workspace::default(),
        )?;
        assert_same(
            &download(&job.out),
            &twice,
            job.out.cols(),
            "set, then added",
        );
    }
    Ok(())
}

fn streams_of_two_devices_cannot_be_ordered(device: &Device) {
    let ordered = device
        .default_stream()
        .wait_for(&Device::cpu().default_stream());
    assert_error(ordered, ErrorKind::InvalidArgument, &["cuda:0", "cpu"]);
}
