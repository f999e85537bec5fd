//! How fast a frozen layer reads a weight that is not quantized, against a copy and cuBLASLt.

use std::time::Instant;

use cudarc::driver::result as cu;
use fp8_ops::linear::{Activations, FrozenLinear};
use fp8_ops::{
    Backend, DType, Device, MatmulOptions, Overflow, Result, Source, Stream, Tensor, Workspace,
    cast,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// The head of Llama-8B, in bf16.
const SHAPE: [usize; 2] = [128_256, 4096];
const BYTES: usize = 2 * SHAPE[0] * SHAPE[1];
const ROWS: [usize; 8] = [1, 4, 8, 16, 24, 32, 64, 128];
/// The calls in one graph.
const CALLS: usize = 8;
const ROUNDS: usize = 7;

fn main() -> Result<()> {
    let gpu = Device::cuda(0)?;
    let head = FrozenLinear::new(random(&gpu, SHAPE)?, None, Activations::Unquantized)?;
    // A copy moves each byte twice.
    let copy = time_copy(head.weight())? / 2.0;
    println!(
        "{}, {} of bf16: a copy moves {:.0} GB/s",
        gpu.name(),
        head.weight().shape(),
        BYTES as f64 / copy / 1e9
    );
    println!("rows       µs  of a copy  cuBLASLt, µs");
    for rows in ROWS {
        let x = random(&gpu, [rows, SHAPE[1]])?;
        let ours = time_head(&head, &x, Backend::Auto)?;
        let theirs = time_head(&head, &x, Backend::CublasLt)
            .map_or_else(|error| error.to_string(), |it| format!("{:.1}", it * 1e6));
        let share = 100.0 * copy / ours;
        println!("{rows:>4}{:>9.1}{share:>10.1}%{theirs:>14}", ours * 1e6);
    }
    Ok(())
}

/// Each row is one of a few random ones, which spares the host a gigabyte of random numbers.
fn random(gpu: &Device, [rows, cols]: [usize; 2]) -> Result<Tensor> {
    const DISTINCT: usize = 61;
    let mut random = SmallRng::seed_from_u64(0);
    let values = Vec::from_iter((0..DISTINCT * cols).map(|_| random.random_range(-1.0..1.0_f32)));
    let table = Tensor::from_slice(gpu, &values, [DISTINCT, cols])?;
    let indices = Vec::from_iter((0..rows).map(|row| (row % DISTINCT) as i32));
    let indices = Tensor::from_slice(gpu, &indices, [rows])?;
    let source = Source::gather(&table, &indices);
    cast(source, DType::BF16, Overflow::default())
}

fn time_head(head: &FrozenLinear<Tensor>, x: &Tensor, backend: Backend) -> Result<f64> {
    let (gpu, options) = (x.device(), MatmulOptions::new(DType::F32).backend(backend));
    let mut logits = Tensor::zeros(gpu, DType::F32, [x.rows(), SHAPE[0]])?;
    let mut workspace = Workspace::new(gpu, head.workspace_size(x, &options)?)?;
    let mut run = |stream: &Stream| {
        (0..CALLS)
            .try_for_each(|_| head.forward_into(stream, x, &options, &mut logits, &mut workspace))
    };
    // cuBLASLt has to run once before it is captured.
    let stream = gpu.default_stream();
    run(&stream)?;
    let graph = gpu.capture(run)?;
    seconds_a_call(&stream, || graph.launch(&stream))
}

fn time_copy(from: &Tensor) -> Result<f64> {
    let mut to = Tensor::zeros(from.device(), from.dtype(), from.shape())?;
    let stream = from.device().default_stream();
    let (from, to) = (from.view().as_ptr(), to.view_mut().as_mut_ptr());
    seconds_a_call(&stream, || {
        for _ in 0..CALLS {
            // SAFETY: both tensors have that many bytes, and outlive the stream's work.
            unsafe { cu::memcpy_dtod_async(to as u64, from as u64, BYTES, stream.as_raw().cast()) }
                .expect("the driver copies");
        }
        Ok(())
    })
}

/// The median, where `calls` queues [`CALLS`] of them.
fn seconds_a_call(stream: &Stream, calls: impl Fn() -> Result<()>) -> Result<f64> {
    let mut samples = [0.0; ROUNDS];
    for sample in &mut samples {
        stream.synchronize()?;
        let start = Instant::now();
        calls()?;
        stream.synchronize()?;
        *sample = start.elapsed().as_secs_f64() / CALLS as f64;
    }
    samples.sort_by(f64::total_cmp);
    Ok(samples[ROUNDS / 2])
}
