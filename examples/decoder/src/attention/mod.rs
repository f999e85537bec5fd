//! One token's attention, with RoPE and a KV cache. An engine would bring a faster one.

mod cpu;
#[cfg(feature = "cuda")]
pub mod gpu;

use anyhow::{Result, ensure};
use fp8_ops::{Stream, Tensor, TensorRef};

use crate::Config;

pub trait Attention {
    /// Turns the queries and keys of `qkv` to `position`, adds the keys and values to the layer's
    /// cache, and writes what each query head attends to.
    fn queue(
        &mut self,
        stream: &Stream,
        layer: usize,
        qkv: &Tensor,
        position: TensorRef,
        out: &mut Tensor,
    ) -> Result<()>;
}

pub fn new(stream: &Stream, config: &Config, context: usize) -> Result<Box<dyn Attention>> {
    let [heads, kv_heads, size] = config.heads();
    ensure!(
        heads > 0 && heads.is_multiple_of(kv_heads),
        "{heads} heads cannot share {kv_heads} key heads evenly"
    );
    ensure!(
        (8..=128).contains(&size) && size.is_multiple_of(8),
        "a head's size must be a multiple of 8 up to 128, but it is {size}"
    );
    ensure!(
        i32::try_from(context).is_ok(),
        "a context must have fewer than 2³¹ tokens, but it has {context}"
    );
    match stream.device().is_cpu() {
        #[cfg(feature = "cuda")]
        false => Ok(Box::new(gpu::Kernel::new(stream, config, context)?)),
        _ => Ok(Box::new(cpu::Reference::new(config)?)),
    }
}
