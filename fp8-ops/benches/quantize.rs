//! How fast the CPU quantizes, in bytes of input a second, on one core and on all.

use std::time::Instant;

use fp8_ops::{
    DType, Device, Format, Granularity, QuantizeOptions, Result, ScaledTensor, Tensor, Workspace,
    bf16, f16, quantize_into,
};
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Larger than the caches, at 64 MB in a half type.
const SHAPE: [usize; 2] = [8192, 4096];
const ROUNDS: usize = 7;

fn main() -> Result<()> {
    let cpu = Device::cpu();
    let values: Vec<f32> = (0..SHAPE[0] * SHAPE[1])
        .map(|index| (index % 1021) as f32 / 7.0 - 70.0)
        .collect();
    let inputs = [
        Tensor::from_slice(&cpu, &values, SHAPE)?,
        Tensor::from_slice(
            &cpu,
            &Vec::from_iter(values.iter().copied().map(bf16::from_f32)),
            SHAPE,
        )?,
        Tensor::from_slice(
            &cpu,
            &Vec::from_iter(values.iter().copied().map(f16::from_f32)),
            SHAPE,
        )?,
    ];
    // Zero threads is one for each core.
    let pools = [1, 0].map(|threads| {
        ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .expect("threads start")
    });

    println!("quantize {} to E4M3, in GB/s of input", inputs[0].shape());
    println!(
        "{:<28}{:>10}{:>4} threads",
        "",
        "1 thread",
        pools[1].current_num_threads()
    );
    for x in &inputs {
        for granularity in [
            Granularity::PerRow,
            Granularity::PerTensor,
            Granularity::Group1x128,
        ] {
            let (one, all) = (
                speed(&pools[0], x, granularity)?,
                speed(&pools[1], x, granularity)?,
            );
            println!("{:<6}{granularity:<22}{one:>10.2}{all:>12.2}", x.dtype());
        }
    }
    Ok(())
}

/// The median speed, in GB/s.
fn speed(pool: &ThreadPool, x: &Tensor, granularity: Granularity) -> Result<f64> {
    let stream = x.device().default_stream();
    let mut out = ScaledTensor::zeros(x.device(), Format::E4M3, SHAPE, granularity, DType::F32)?;
    let mut seconds = [0.0; ROUNDS];
    for seconds in &mut seconds {
        let start = Instant::now();
        pool.install(|| {
            quantize_into(
                &stream,
                x,
                QuantizeOptions::new(),
                &mut out,
                &mut Workspace::default(),
            )
        })?;
        *seconds = start.elapsed().as_secs_f64();
    }
    seconds.sort_by(f64::total_cmp);
    Ok((x.len() * x.dtype().size()) as f64 / seconds[ROUNDS / 2] / 1e9)
}
