//! What a launch does to its thread's CUDA context.

use std::thread;

use cudarc::driver::result as cu;
use fp8_ops::{Device, Result};
use fp8_tests::on_gpu;

use super::Job;

on_gpu!(a_thread_with_no_context_keeps_that_of_gpu_0);

fn a_thread_with_no_context_keeps_that_of_gpu_0(device: &Device) -> Result<()> {
    let mut job = Job::new(device)?;
    let launch = || {
        assert_eq!(cu::ctx::get_current(), Ok(None));
        job.queue(&device.default_stream()).expect("it launches");
        // SAFETY: the driver has just given us the device.
        let primary = cu::device::get(0).and_then(|gpu| unsafe { cu::primary_ctx::retain(gpu) });
        assert_eq!(cu::ctx::get_current(), primary.map(Some));
    };
    thread::scope(|scope| drop(scope.spawn(launch)));
    job.assert_done();
    Ok(())
}
