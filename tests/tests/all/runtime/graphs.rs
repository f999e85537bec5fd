//! Capture and replay.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use fp8_ops::{
    DType, Device, ErrorKind, MatmulOptions, Result, Stream, Tensor, Workspace, scaled_mm,
    scaled_mm_into,
};
use fp8_tests::matmul::{assert_same, constant};
use fp8_tests::{assert_error, download, on_each_device, on_gpu};

use super::{Job, scribble, stall};

on_gpu!(
    capture_records_and_a_launch_runs,
    a_replay_reads_the_scale_anew,
    a_replay_survives_a_far_larger_gemm,
    a_graph_outlives_its_tensors,
    a_graph_may_be_dropped_behind_a_large_backlog,
    anything_may_be_dropped_first,
    a_failed_capture_leaves_the_device_usable,
    drops_and_other_threads_do_not_disturb_a_capture,
);

on_each_device!(
    what_cannot_be_recorded_is_refused,
    a_capture_carries_the_callers_error,
);

#[test]
fn the_cpu_has_no_graphs() {
    assert_error(
        Device::cpu().capture(|_| Ok(())),
        ErrorKind::Unsupported,
        &["capture", "GPU"],
    );
}

fn capture_records_and_a_launch_runs(device: &Device) -> Result<()> {
    for warm in [false, true] {
        if warm {
            device.warm_up()?;
        }
        let mut job = Job::new(device)?;
        let graph = device.capture(|stream| job.queue(stream))?;
        assert!(download(&job.out).iter().all(|&value| value == 0.0));
        graph.launch(&Stream::new(device)?)?;
        job.assert_done();
        assert_error(
            graph.launch(&Device::cpu().default_stream()),
            ErrorKind::InvalidArgument,
            &["cpu"],
        );
    }
    Ok(())
}

fn a_replay_reads_the_scale_anew(device: &Device) -> Result<()> {
    let (mut a, b) = (
        constant(device, 1.0, 1.0, [4, 32]),
        constant(device, 1.0, 1.0, [8, 32]),
    );
    let (mut out, options) = (
        Tensor::zeros(device, DType::BF16, [4, 8])?,
        MatmulOptions::new(DType::BF16),
    );
    let graph = device.capture(|stream| {
        scaled_mm_into(
            stream,
            &a,
            &b,
            &options,
            &mut out,
            &mut Workspace::default(),
        )
    })?;
    let side = Stream::new(device)?;
    for scale in [1.0f32, 2.0, 4.0] {
        a.view_mut().into_parts().1.copy_from_slice(&[scale])?;
        graph.launch(&side)?;
        assert_eq!(download(&out), [32.0 * scale; 32]);
    }
    Ok(())
}

fn a_replay_survives_a_far_larger_gemm(device: &Device) -> Result<()> {
    let (mut small, mut big) = (
        Job::of_size(device, [4, 64, 4096])?,
        Job::of_size(device, [64, 512, 8192])?,
    );
    let stream = device.default_stream();
    let graph = device.capture(|stream| small.queue(stream))?;
    big.queue(&stream)?;
    graph.launch(&stream)?;
    small.assert_done();
    big.assert_done();
    Ok(())
}

fn a_graph_outlives_its_tensors(device: &Device) -> Result<()> {
    let mut job = Job::new(device)?;
    let expected = job.case.rounded(DType::F32);
    let graph = device.capture(|stream| job.queue(stream))?;
    drop(job.case);
    let _scribbles = scribble(device)?;
    graph.launch(&device.default_stream())?;
    assert_same(
        &download(&job.out),
        &expected,
        job.out.cols(),
        "replayed without its operands",
    );
    Ok(())
}

fn a_graph_may_be_dropped_behind_a_large_backlog(device: &Device) -> Result<()> {
    let (mut job, busy) = (Job::new(device)?, Stream::new(device)?);
    let expected = job.case.rounded(DType::F32);
    let graph = device.capture(|stream| job.queue(stream))?;
    stall(&busy)?;
    graph.launch(&busy)?;
    drop((graph, job.case));
    let _scribbles = scribble(device)?;
    assert_same(
        &download(&job.out),
        &expected,
        job.out.cols(),
        "dropped before it ran",
    );
    Ok(())
}

fn anything_may_be_dropped_first(_: &Device) -> Result<()> {
    for order in [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ] {
        let device = Device::cuda(0)?;
        let mut job = Job::new(&device)?;
        let expected = job.case.rounded(DType::F32);
        let graph = device.capture(|stream| job.queue(stream))?;
        graph.launch(&device.default_stream())?;
        let mut owners: [Option<Box<dyn Send>>; 3] = [
            Some(Box::new(device)),
            Some(Box::new(graph)),
            Some(Box::new(job.case)),
        ];
        order.into_iter().for_each(|index| owners[index] = None);
        assert_same(
            &download(&job.out),
            &expected,
            job.out.cols(),
            format_args!("{order:?}"),
        );
    }
    Ok(())
}

fn what_cannot_be_recorded_is_refused(device: &Device) -> Result<()> {
    fn assert_refused<T>(result: Result<T>, op: &str) {
        assert_error(result, ErrorKind::Unsupported, &[op, "capture"]);
    }
    let (mut job, outside) = (Job::new(device)?, device.default_stream());
    let earlier = (!device.is_cpu()).then(|| device.capture(|stream| job.queue(stream)));
    let earlier = earlier.transpose()?;
    outside.check_capture(|stream| {
        assert_refused(Tensor::zeros(device, DType::F32, [4]), "Tensor::zeros");
        assert_refused(
            scaled_mm(&job.case.a, &job.case.b, &MatmulOptions::new(DType::F32)),
            "scaled_mm",
        );
        assert_refused(job.out.to_vec::<f32>(), "to_vec");
        assert_refused(stream.synchronize(), "synchronize");
        assert_refused(outside.wait_for(stream), "wait_for");
        if let Some(earlier) = &earlier {
            assert_refused(earlier.launch(stream), "launch");
        }
        assert_refused(device.warm_up(), "warm_up");
        assert_refused(device.capture(|_| Ok(())), "Device::capture");
        assert_refused(stream.check_capture(|_| Ok(())), "check_capture");
        job.queue(stream)
    })?;
    job.assert_done();
    Ok(())
}

fn a_capture_carries_the_callers_error(device: &Device) -> Result<()> {
    let (mut job, stream) = (Job::new(device)?, Stream::new(device)?);
    let own = stream.check_capture(|_| Err(anyhow::Error::new(std::fmt::Error)));
    assert!(own.is_err_and(|error| error.is::<std::fmt::Error>()));
    let ours = stream.check_capture(|stream| anyhow::Ok(stream.synchronize()?));
    assert!(ours.is_err_and(|error| error.is::<fp8_ops::Error>()));

    // The rules have ended with the capture.
    job.queue(&stream)?;
    stream.synchronize()?;
    job.assert_done();
    Ok(())
}

fn a_failed_capture_leaves_the_device_usable(device: &Device) -> Result<()> {
    let mut job = Job::new(device)?;
    let failed = device.capture(|stream| job.queue(stream).and_then(|()| stream.synchronize()));
    assert_error(failed, ErrorKind::Unsupported, &["synchronize"]);
    let unwind = |_: &Stream| std::panic::resume_unwind(Box::new("on purpose"));
    assert!(catch_unwind(AssertUnwindSafe(|| device.capture(unwind))).is_err());

    device
        .capture(|stream| job.queue(stream))?
        .launch(&device.default_stream())?;
    job.assert_done();
    Ok(())
}

fn drops_and_other_threads_do_not_disturb_a_capture(device: &Device) -> Result<()> {
    let (mut job, mut doomed) = (Job::new(device)?, Job::new(device)?);
    doomed.queue(&device.default_stream())?;
    let neighbour = || -> Result<()> {
        let mut job = Job::new(device)?;
        job.queue(&device.default_stream())
            .map(|()| job.assert_done())
    };
    let graph = device.capture(|stream| {
        job.queue(stream)?;
        drop(doomed);
        thread::scope(|scope| {
            scope
                .spawn(neighbour)
                .join()
                .expect("the neighbour does not panic")
        })?;
        job.queue(stream)
    })?;
    graph.launch(&device.default_stream())?;
    job.assert_done();
    Ok(())
}
