//! Attention on the CPU, written for clarity.

use anyhow::Result;
use fp8_ops::{Stream, Tensor, TensorMut, TensorRef};

use super::Attention;
use crate::Config;

pub struct Reference {
    heads: [usize; 3],
    frequencies: Vec<f32>,
    /// For each layer and each position, the `qkv` of that token.
    caches: Vec<Vec<Vec<f32>>>,
}

impl Reference {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            heads: config.heads(),
            frequencies: config.frequencies()?,
            caches: vec![Vec::new(); config.num_hidden_layers],
        })
    }
}

impl Attention for Reference {
    fn queue(
        &mut self,
        stream: &Stream,
        layer: usize,
        qkv: &Tensor,
        position: TensorRef,
        out: &mut Tensor,
    ) -> Result<()> {
        let [heads, kv_heads, size] = self.heads;
        // This stands in for a kernel, so it reads with ops on the stream. A capture refuses `to_vec`.
        let (mut now, mut new) = ([0i32], vec![0.0f32; qkv.len()]);
        position.copy_into(stream, TensorMut::from_slice(&mut now, [1])?)?;
        qkv.view()
            .copy_into(stream, TensorMut::from_slice(&mut new, qkv.shape())?)?;
        let now = now[0] as usize;

        for head in new.chunks_mut(size).take(heads + kv_heads) {
            let (firsts, seconds) = head.split_at_mut(size / 2);
            for ((a, b), frequency) in firsts.iter_mut().zip(seconds).zip(&self.frequencies) {
                let (sin, cos) = (now as f32 * frequency).sin_cos();
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
        let seen = &mut self.caches[layer];
        seen.truncate(now);
        seen.push(new);
        let head_at = |position: usize, head: usize| &seen[position][head * size..][..size];

        let mut attended = vec![0.0f32; heads * size];
        for (head, sums) in attended.chunks_mut(size).enumerate() {
            let key_head = heads + head / (heads / kv_heads);
            let score = |position| {
                let pairs = head_at(now, head).iter().zip(head_at(position, key_head));
                pairs.map(|(q, k)| q * k).sum::<f32>() / (size as f32).sqrt()
            };
            let scores = Vec::from_iter((0..=now).map(score));
            let top = scores.iter().copied().fold(f32::MIN, f32::max);
            let total: f32 = scores.iter().map(|score| (score - top).exp()).sum();
            for (position, score) in scores.iter().enumerate() {
                let weight = (score - top).exp() / total;
                for (sum, value) in sums.iter_mut().zip(head_at(position, key_head + kv_heads)) {
                    *sum += weight * value;
                }
            }
        }
        Ok(TensorRef::from_slice(&attended, out.shape())?.copy_into(stream, out)?)
    }
}
