//! The calls on an engine's hot path allocate nothing on Rust's heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use fp8_ops::{
    Autotuner, DType, Device, Granularity, Result, ScaledTensorRef, Stream, TensorRef, Workspace,
    scaled_mm_into,
};
use fp8_tests::{on_each_device, on_gpu};

use super::Job;

on_each_device!(wrapping_memory_allocates_nothing);
on_gpu!(
    a_repeated_launch_allocates_nothing,
    large_tuning_allocates_only_once
);

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(data, layout) }
    }
}

fn allocations_in(work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let before = ALLOCATIONS.get();
    work()?;
    Ok(ALLOCATIONS.get() - before)
}

fn wrapping_memory_allocates_nothing(device: &Device) -> Result<()> {
    let (job, own) = (Job::new(device)?, device.default_stream());
    let a = &job.case.a;
    let count = allocations_in(|| {
        // SAFETY: the stream and the codes are ours, and outlive their wrappers.
        let (_stream, codes) = unsafe {
            let codes = TensorRef::from_raw_parts(
                device,
                a.codes().as_ptr(),
                DType::E4M3,
                [2, 3, 4, 160],
                160,
            )?;
            (Stream::from_raw(device, own.as_raw()), codes)
        };
        ScaledTensorRef::from_parts(codes, a.scales(), Granularity::PerRow, DType::F32)?
            .slice_rows(3..)
            .map(drop)
    })?;
    assert_eq!(count, 0);
    Ok(())
}

fn a_repeated_launch_allocates_nothing(device: &Device) -> Result<()> {
    let (mut job, stream) = (Job::new(device)?, Stream::new(device)?);
    job.queue(&stream)?;
    assert_eq!(allocations_in(|| job.queue(&stream))?, 0);
    job.assert_done();
    Ok(())
}

fn large_tuning_allocates_only_once(device: &Device) -> Result<()> {
    let (Job { case, mut out }, stream) = (Job::new(device)?, Stream::new(device)?);
    let (tuner, idle) = (Autotuner::new(), Autotuner::new().frozen());
    for tuner in [&tuner, &idle] {
        let (options, mut workspace) = (
            case.options(DType::F32).autotuner(tuner),
            Workspace::default(),
        );
        let mut queue = || {
            scaled_mm_into(
                &stream,
                &case.a,
                &case.b,
                &options,
                &mut out,
                &mut workspace,
            )
        };
        queue()?;
        assert_eq!(allocations_in(queue)?, 0);
    }
    Ok(())
}
