//! What a GEMM costs the CPU: the emulation against a plain f32 product, and one launch on a GPU.

use std::ffi::CStr;
use std::time::Instant;

use cudarc::driver::{CudaContext, result as cu};
use fp8_ops::{
    Autotuner, DType, Device, Format, Granularity, MatmulOptions, Result, ScaledTensor, Stream,
    Tensor, Workspace, scaled_mm_into,
};
use gemm_common::Parallelism;

fn main() -> Result<()> {
    compare_with_f32([512, 4096, 4096])?;
    match Device::cuda(0) {
        Ok(gpu) => {
            for tuner in [None, Some(Autotuner::new())] {
                time_launches(&gpu, [16, 256, 256], tuner)?;
            }
            time_moving_launches(&gpu, [16, 256, 256])?;
            time_empty_launches(&gpu)
        }
        Err(reason) => {
            println!("the host's cost of a launch was not measured: {reason}");
            Ok(())
        }
    }
}

/// The tensors of one GEMM.
struct Layer {
    a: ScaledTensor,
    b: ScaledTensor,
    out: Tensor,
    workspace: Workspace,
    tuner: Option<Autotuner>,
}

impl Layer {
    fn new(device: &Device, [m, n, k]: [usize; 3]) -> Result<Self> {
        let operand = |rows: usize| {
            let finite: Vec<u8> = (0..rows * k).map(|index| (index % 113) as u8).collect();
            let codes = Tensor::from_codes(device, &finite, Format::E4M3, [rows, k])?;
            let scales = Tensor::from_slice(device, &vec![0.5f32; rows], [rows])?;
            ScaledTensor::from_parts(codes, scales, Granularity::PerRow, DType::BF16)
        };
        Ok(Self {
            a: operand(m)?,
            b: operand(n)?,
            out: Tensor::zeros(device, DType::BF16, [m, n])?,
            workspace: Workspace::default(),
            tuner: None,
        })
    }

    fn run(&mut self, stream: &Stream) -> Result<()> {
        let options = MatmulOptions::new(DType::BF16);
        let options = self.tuner.iter().fold(options, MatmulOptions::autotuner);
        scaled_mm_into(
            stream,
            &self.a,
            &self.b,
            &options,
            &mut self.out,
            &mut self.workspace,
        )
    }
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The two take turns, each on every core, so that a busy machine slows both alike.
fn compare_with_f32(sizes: [usize; 3]) -> Result<()> {
    const ROUNDS: usize = 11;
    let [m, n, k] = sizes;
    let cpu = Device::cpu();
    let (mut layer, stream) = (Layer::new(&cpu, sizes)?, cpu.default_stream());
    let (a, b, mut out) = (vec![0.5f32; m * k], vec![0.25f32; n * k], vec![0f32; m * n]);
    let (mut ours, mut plain) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(seconds(|| layer.run(&stream))?);
        plain.push(seconds(|| {
            let gemm = gemm_f32::gemm::f32::get_gemm_fn();
            #[rustfmt::skip]
            // SAFETY: this is b · aᵀ into the transpose of `out`, and the vectors have those sizes.
            unsafe {
                gemm(
                    n, m, k,
                    out.as_mut_ptr(), n as isize, 1, false,
                    b.as_ptr(), 1, k as isize,
                    a.as_ptr(), k as isize, 1,
                    0.0, 1.0, false, false, false, Parallelism::Rayon(0),
                )
            };
            Ok(())
        })?);
    }
    let (ours, plain) = (median(ours) * 1e3, median(plain) * 1e3);
    println!(
        "CPU, {m}×{n}×{k}, {} threads: {ours:.1} ms, {:.2}× the {plain:.1} ms of an f32 product",
        rayon::current_num_threads(),
        ours / plain
    );
    Ok(())
}

/// The median of the host's microseconds for one launch on `stream`.
fn host_cost(stream: &Stream, mut launch: impl FnMut() -> Result<()>) -> Result<f64> {
    const ROUNDS: usize = 1001;
    /// Few enough that the launch queue never fills, which would time the GPU instead.
    const CALLS: usize = 64;
    let mut samples = Vec::new();
    for _ in 0..ROUNDS {
        samples.push(seconds(|| (0..CALLS).try_for_each(|_| launch()))? / CALLS as f64);
        stream.synchronize()?;
    }
    Ok(median(samples) * 1e6)
}

/// The driver's own share of a call, which differs a lot between machines.
fn time_empty_launches(gpu: &Device) -> Result<()> {
    const PTX: &CStr =
        c".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }";
    let _current = CudaContext::new(0).expect("the GPU is open already");
    // SAFETY: the text is terminated, and the module is never unloaded.
    let kernel = unsafe {
        cu::module::load_data(PTX.as_ptr().cast())
            .and_then(|module| cu::module::get_function(module, c"empty".into()))
    }
    .expect("the driver compiles an empty kernel");
    let stream = Stream::new(gpu)?;
    let cost = host_cost(&stream, || {
        // SAFETY: the kernel takes no arguments and touches no memory.
        unsafe {
            cu::launch_kernel(
                kernel,
                (1, 1, 1),
                (32, 1, 1),
                0,
                stream.as_raw().cast(),
                &mut [],
            )
        }
        .expect("the driver launches an empty kernel");
        Ok(())
    })?;
    println!(
        "{}: an empty kernel costs the host {cost:.2} µs",
        gpu.name()
    );
    Ok(())
}

fn time_launches(gpu: &Device, sizes: [usize; 3], tuner: Option<Autotuner>) -> Result<()> {
    let [m, n, k] = sizes;
    let kind = if tuner.is_some() { "tuned" } else { "planned" };
    let mut layer = Layer {
        tuner,
        ..Layer::new(gpu, sizes)?
    };
    let stream = Stream::new(gpu)?;
    gpu.warm_up()?;
    let first = seconds(|| layer.run(&stream))?;
    let cost = host_cost(&stream, || layer.run(&stream))?;
    println!(
        "{}, {m}×{n}×{k}: a {kind} call costs the host {:.2} µs, and the first {:.2} ms",
        gpu.name(),
        cost,
        first * 1e3
    );
    Ok(())
}

/// The library remembers its recent launches. Here none recurs, since the output moves each time.
fn time_moving_launches(gpu: &Device, sizes: [usize; 3]) -> Result<()> {
    const PLACES: usize = 1 << 17;
    let [m, n, k] = sizes;
    let mut layer = Layer::new(gpu, sizes)?;
    let mut outputs = Tensor::zeros(gpu, DType::BF16, [PLACES + m, n])?;
    let (stream, options) = (Stream::new(gpu)?, MatmulOptions::new(DType::BF16));
    let mut row = 0;
    let cost = host_cost(&stream, || {
        row = (row + 1) % PLACES;
        let out = outputs.view_mut().slice_rows(row..row + m)?;
        scaled_mm_into(
            &stream,
            &layer.a,
            &layer.b,
            &options,
            out,
            &mut layer.workspace,
        )
    })?;
    println!(
        "{}, {m}×{n}×{k}: a call on buffers that are new to it costs the host {cost:.2} µs",
        gpu.name()
    );
    Ok(())
}
