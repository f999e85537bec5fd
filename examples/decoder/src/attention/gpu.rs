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
    frequencies: Tensor,
    /// For each layer: `[position, key head, key or value, size]`.
    caches: Vec<Tensor>,
}

impl Kernel {
    pub fn new(stream: &Stream, config: &Config, context: usize) -> Result<Self> {
        let (device, [_, kv_heads, size]) = (stream.device(), config.heads());
        let cudarc = stream.as_cudarc().context("the stream must be cudarc's")?;
        let module = cudarc
            .context()
            .load_module(Ptx::from_binary(IMAGE.into()))?;
        let cache = |_| Tensor::zeros(device, DType::F32, [context, kv_heads, 2, size]);
        Ok(Self {
            function: module.load_function("attend")?,
            heads: config.heads().map(|count| count as u32),
            frequencies: Tensor::from_slice(device, &config.frequencies()?, [size / 2])?,
            caches: (0..config.num_hidden_layers)
                .map(cache)
                .collect::<Result<_, _>>()?,
        })
    }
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
        let frequencies = self.frequencies.view().as_cudarc::<f32>(stream)?;
        let mut cache = self.caches[layer].view_mut().as_cudarc_mut::<f32>(stream)?;
        let mut out = out.view_mut().as_cudarc_mut::<f32>(stream)?;

        let [heads, kv_heads, size] = self.heads;
        let cudarc = stream.as_cudarc().context("the stream must be cudarc's")?;
        let mut launch = cudarc.launch_builder(&self.function);
        launch.arg(&qkv).arg(&position).arg(&frequencies);
        launch
            .arg(&mut cache)
            .arg(&mut out)
            .arg(&kv_heads)
            .arg(&size);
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
