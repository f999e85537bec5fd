//! Launches `kernel.cu` with cudarc, on the library's tensors.

use anyhow::{Context, Result};
use cudarc::driver::{CudaContext, CudaFunction, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use fp8_ops::{DType, Device, Stream, Tensor, TensorRef};

use super::Attention;
use crate::Config;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/attention.fatbin"));

/// A new stream of cudarc on this GPU, which the library's ops share.
pub fn open_stream(ordinal: usize) -> Result<Stream> {
    // This comes first: it reports a missing driver, on which cudarc would panic.
    let device = Device::cuda(ordinal)?;
    let stream = CudaContext::new(ordinal)?.new_stream()?;
    Ok(Stream::from_cudarc(&device, &stream)?)
}

pub struct Kernel {
    function: CudaFunction,
    heads: [u32; 3],
    /// For each layer, the keys and values at each position.
    caches: Vec<Tensor>,
    rotations: Tensor,
}

impl Kernel {
    pub fn new(stream: &Stream, config: &Config, context: usize) -> Result<Self> {
        let (device, [_, kv_heads, size]) = (stream.device(), config.heads());
        let cudarc = stream.as_cudarc().context("the stream must be cudarc's")?;
        let image = Ptx::from_binary(IMAGE.into());
        let cache = |_| Tensor::zeros(device, DType::F32, [context, kv_heads, 2 * size]);
        let caches = (0..config.num_hidden_layers).map(cache);
        Ok(Self {
            function: cudarc
                .context()
                .load_module(image)?
                .load_function("attend")?,
            heads: config.heads().map(|count| count as u32),
            caches: caches.collect::<Result<_, _>>()?,
            rotations: rotations(device, &config.frequencies()?, context)?,
        })
    }
}

/// For each position, RoPE's factor on each value of a head, and then that on its partner.
fn rotations(device: &Device, frequencies: &[f32], context: usize) -> Result<Tensor> {
    let mut table = Vec::new();
    for position in 0..context {
        for factor in [f32::cos, f32::cos, |angle: f32| -angle.sin(), f32::sin] {
            table.extend(frequencies.iter().map(|it| factor(position as f32 * it)));
        }
    }
    Ok(Tensor::from_slice(device, &table, [table.len()])?)
}

impl Attention for Kernel {
    fn queue(
        &mut self,
        stream: &Stream,
        layer: usize,
        qkv: &Tensor,
        position: TensorRef,
        out: &mut Tensor,
    ) -> Result<()> {
        // These copy nothing. They tell the graph which tensors to keep alive.
        let qkv = qkv.view().as_cudarc::<f32>(stream)?;
        let position = position.as_cudarc::<i32>(stream)?;
        let rotations = self.rotations.view().as_cudarc::<f32>(stream)?;
        let mut cache = self.caches[layer].view_mut().as_cudarc_mut::<f32>(stream)?;
        let mut out = out.view_mut().as_cudarc_mut::<f32>(stream)?;

        let [heads, kv_heads, size] = self.heads;
        let cudarc = stream.as_cudarc().context("the stream must be cudarc's")?;
        let mut launch = cudarc.launch_builder(&self.function);
        launch.arg(&qkv).arg(&position).arg(&rotations);
        launch.arg(&mut cache).arg(&mut out);
        launch.arg(&kv_heads).arg(&size);
        let grid = LaunchConfig {
            grid_dim: (heads, 1, 1),
            block_dim: (32, 32, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: these are the kernel's parameters, sized from one config. `Decoder` keeps the
        // position within the cache, and drops its graph before this function's module.
        unsafe { launch.launch(grid) }?;
        Ok(())
    }
}
