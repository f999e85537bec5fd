//! Benchmarks `FrozenLinear` against candle's bf16 `Linear`, on the four layers of Llama-70B.
//!
//! Both run as a candle model runs them: eagerly, allocating their results. Ours includes the
//! quantization of its input. Prints CSV, then the geometric mean.

mod timing;

use anyhow::{Result, ensure};
use candle_core::cuda::cudarc::driver::sys::CUevent_flags;
use candle_core::{DType, Device, Module, Tensor};
use fp8_candle::{Activations, Bridge, FrozenLinear, Granularity};

use timing::{medians, sqnr_db};

/// N and K of the fused q, k and v, the output, the fused gate and up, and the down projection.
const LAYERS: [(usize, usize); 4] = [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)];
/// Each M, with the calls in one of its rounds.
const BATCHES: [(usize, usize); 2] = [(12, 48), (2048, 8)];
/// Calls rotate through enough weights to fill this, so that none is in L2.
const ROTATED_BYTES: usize = 256 << 20;
const MIN_SQNR_DB: f32 = 25.0;

fn normal(shape: (usize, usize), device: &Device) -> Result<Tensor> {
    Ok(Tensor::randn(0f32, 1.0, shape, device)?.to_dtype(DType::BF16)?)
}

/// The microseconds of one call, by the GPU's clock.
fn time(layers: &[impl Module], x: &Tensor, calls: usize) -> Result<f32> {
    let stream = x.device().as_cuda_device()?.cuda_stream();
    let now = || stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
    let mut turns = layers.iter().cycle();
    let mut run =
        |calls| (turns.by_ref().take(calls)).try_for_each(|layer| layer.forward(x).map(drop));
    // candle's pool gives its memory back at each synchronization, and maps it again on first use.
    run(1)?;
    let start = now()?;
    run(calls)?;
    Ok(start.elapsed_ms(&now()?)? * 1000.0 / calls as f32)
}

fn main() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let bridge = Bridge::new(&device)?;
    let mut speedups = Vec::new();
    println!("m,n,k,bf16_us,fp8_us,speedup,sqnr_db");
    for (n, k) in LAYERS {
        let (mut theirs, mut ours) = (Vec::new(), Vec::new());
        for _ in 0..ROTATED_BYTES.div_ceil(n * k) {
            let layer = candle_nn::Linear::new(normal((n, k), &device)?, None);
            let per_token = Activations::Dynamic(Granularity::PerRow);
            ours.push(FrozenLinear::quantize(&bridge, &layer, per_token)?);
            theirs.push(layer);
        }
        for (m, calls) in BATCHES {
            let x = normal((m, k), &device)?;
            let sqnr = sqnr_db(&theirs[0].forward(&x)?, &ours[0].forward(&x)?)?;
            ensure!(sqnr >= MIN_SQNR_DB, "{m}×{n}×{k} is wrong: {sqnr:.1} dB");
            let [bf16, fp8] = medians(|side| match side {
                0 => time(&theirs, &x, calls),
                _ => time(&ours, &x, calls),
            })?;
            println!("{m},{n},{k},{bf16:.1},{fp8:.1},{:.2},{sqnr:.1}", bf16 / fp8);
            speedups.push(bf16 / fp8);
        }
    }
    let mean = speedups
        .iter()
        .product::<f32>()
        .powf(1.0 / speedups.len() as f32);
    println!("geometric mean: {mean:.2}× candle's bf16 Linear");
    Ok(())
}
