//! Causal attention over a cache, in candle's own ops.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::{ops, rotary_emb};

use super::config::Config;
use super::layers::{Linear, Loader, Norm};

/// Queries attend in chunks of this many, which skips most of the masked scores.
const CHUNK: usize = 256;

/// What all blocks need to know of the tokens' places in the text.
pub struct Positions {
    /// `[tokens, head_size / 2]`. Both have the fourth root of `1 / head_size` as a factor. Queries
    /// and keys each get it once, so their products need no scaling.
    cos: Tensor,
    sin: Tensor,
    /// `[CHUNK, CHUNK]`, with −∞ where a token would see a later one.
    mask: Tensor,
}

impl Positions {
    pub fn new(config: &Config, tokens: usize, dtype: DType, device: &Device) -> Result<Self> {
        let table = |rows: usize, cols: usize, entry: &dyn Fn(usize, usize) -> f64| {
            let entries = (0..rows * cols).map(|i| entry(i / cols, i % cols) as f32);
            Tensor::from_vec(entries.collect(), (rows, cols), device)?.to_dtype(dtype)
        };
        let frequencies = config.frequencies()?;
        let scale = (config.head_size() as f64).powf(-0.25);
        let wave = |wave: fn(f64) -> f64| {
            let entry = |position, pair: usize| scale * wave(position as f64 * frequencies[pair]);
            table(tokens, frequencies.len(), &entry)
        };
        let hide = |query, key| if key > query { f64::NEG_INFINITY } else { 0.0 };
        Ok(Self {
            cos: wave(f64::cos)?,
            sin: wave(f64::sin)?,
            mask: table(CHUNK, CHUNK, &hide)?,
        })
    }
}

pub struct Attention {
    norm: Norm,
    qkv: Linear,
    head_norms: Option<[Norm; 2]>,
    out: Linear,
    /// Those of the queries, and those of the keys.
    heads: [usize; 2],
    cache: KvCache,
}

impl Attention {
    pub fn load(loader: &Loader, block: &str, config: &Config, capacity: usize) -> Result<Self> {
        let (width, size) = (config.hidden_size, config.head_size());
        let heads = [config.num_attention_heads, config.num_key_value_heads];
        let name = |part: &str| format!("{block}.self_attn.{part}");
        let qkv = [
            ("q_proj", heads[0]),
            ("k_proj", heads[1]),
            ("v_proj", heads[1]),
        ];
        let head_norm = |part| loader.norm(&name(part), size);
        Ok(Self {
            norm: loader.norm(&format!("{block}.input_layernorm"), width)?,
            qkv: loader.joined(&qkv.map(|(part, heads)| (name(part), heads * size)), width)?,
            head_norms: match config.has_head_norms() {
                true => Some([head_norm("q_norm")?, head_norm("k_norm")?]),
                false => None,
            },
            out: loader.linear(&name("o_proj"), heads[0] * size, width)?,
            heads,
            cache: KvCache::new(1, capacity),
        })
    }

    /// Normalizes `x[tokens, width]`, which follows the tokens in the cache, and attends.
    pub fn forward(&mut self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let (tokens, start) = (x.dim(0)?, self.cache.current_seq_len());
        let [heads, key_heads] = self.heads;
        // With the heads first, q, k and v are each contiguous. For one token this copies nothing.
        let qkv = self.qkv.forward_normed(x, &self.norm)?;
        let qkv = qkv.reshape((tokens, heads + 2 * key_heads, ()))?;
        let qkv = qkv.transpose(0, 1)?.contiguous()?;
        let q_and_k =
            |qk: &Tensor| anyhow::Ok((qk.narrow(0, 0, heads)?, qk.narrow(0, heads, key_heads)?));

        let mut qk = qkv.narrow(0, 0, heads + key_heads)?;
        if let Some([q_norm, k_norm]) = &self.head_norms {
            let (q, k) = q_and_k(&qk)?;
            qk = Tensor::cat(&[q_norm.forward(&q)?, k_norm.forward(&k)?], 0)?;
        }
        let [cos, sin] = [&positions.cos, &positions.sin].map(|it| it.narrow(0, start, tokens));
        let (q, k) = q_and_k(&rotary_emb::rope(&qk.unsqueeze(0)?, &cos?, &sin?)?.squeeze(0)?)?;
        let (k, v) = (self.cache).append(&k, &qkv.narrow(0, heads + key_heads, key_heads)?)?;

        let chunks = (0..tokens).step_by(CHUNK).map(|first| {
            let count = CHUNK.min(tokens - first);
            let [k, v] = [&k, &v].map(|it| it.narrow(1, 0, start + first + count));
            attend(&q.narrow(1, first, count)?, &k?, &v?, &positions.mask)
        });
        let mixed = Tensor::cat(&chunks.collect::<Result<Vec<_>>>()?, 0)?;
        self.out.forward(&mixed)
    }

    pub fn forget(&mut self) {
        self.cache.reset();
    }
}

/// Takes `q[heads, count, size]`, which belongs to the last of the keys, to `[count, heads × size]`.
fn attend(q: &Tensor, k: &Tensor, v: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let ((heads, count, size), (key_heads, seen, _)) = (q.dims3()?, k.dims3()?);
    // The query heads that share a key head become more rows of one product.
    let scores = q.reshape((key_heads, (), size))?.matmul(&k.t()?)?;
    if count > 1 {
        let (scores, past) = (scores.reshape((heads, count, seen))?, seen - count);
        let mask = mask.narrow(0, 0, count)?.narrow(1, 0, count)?;
        let masked = scores.narrow(2, past, count)?.broadcast_add(&mask)?;
        scores.slice_set(&masked, 2, past)?;
    }
    let mixed = ops::softmax_last_dim(&scores)?.matmul(v)?;
    let mixed = mixed.reshape((heads, count, size))?.transpose(0, 1)?;
    Ok(mixed.reshape((count, ()))?)
}
