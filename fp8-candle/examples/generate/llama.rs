//! A Llama model in candle. Its linear layers are FP8 wherever the folder's are.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Module, Tensor};
use candle_nn::kv_cache::ConcatKvCache;
use candle_nn::{Embedding, RmsNorm, VarBuilder, ops, rotary_emb};
use fp8_candle::{Bridge, Checkpoint, FrozenLinear};
use serde::Deserialize;

type Layer = Box<dyn Module>;

#[derive(Deserialize)]
struct Config {
    model_type: String,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f64,
    rope_theta: f32,
    rope_scaling: Option<serde_json::Value>,
    tie_word_embeddings: bool,
}

impl Config {
    fn read(folder: &Path) -> Result<Self> {
        let config: Self = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
        ensure!(
            config.model_type == "llama" && config.rope_scaling.is_none(),
            "this example runs Llama models with no `rope_scaling`"
        );
        Ok(config)
    }

    fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }
}

/// Makes a model's layers. This is the only part that knows of FP8.
struct Loader<'a> {
    bridge: Bridge,
    checkpoint: Checkpoint,
    tensors: VarBuilder<'a>,
}

impl Loader<'_> {
    fn open(folder: &Path, device: &Device, dtype: DType) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let mut files = Vec::new();
        for entry in fs::read_dir(folder)? {
            files.push(entry?.path());
        }
        files.retain(|file| file.extension().is_some_and(|end| end == "safetensors"));
        Ok(Self {
            bridge: Bridge::new(device)?,
            checkpoint,
            // SAFETY: nothing changes the files while the model loads.
            tensors: unsafe { VarBuilder::from_mmaped_safetensors(&files, dtype, device) }?,
        })
    }

    fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Layer> {
        if self
            .checkpoint
            .layer_names()
            .any(|quantized| quantized == name)
        {
            let layer = FrozenLinear::from_checkpoint(&self.bridge, &self.checkpoint, name)?;
            return Ok(Box::new(layer));
        }
        let tensors = self.tensors.pp(name);
        let has_bias = tensors.contains_tensor("bias");
        Ok(Box::new(candle_nn::linear_b(
            inputs, outputs, has_bias, tensors,
        )?))
    }

    fn norm(&self, name: &str, config: &Config) -> Result<RmsNorm> {
        let tensors = self.tensors.pp(name);
        Ok(candle_nn::rms_norm(
            config.hidden_size,
            config.rms_norm_eps,
            tensors,
        )?)
    }
}

/// What attention needs to know of the new tokens' places in the text.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// −∞ where a token would see a later one.
    mask: Tensor,
}

impl Positions {
    fn new(config: &Config, start: usize, x: &Tensor) -> Result<Self> {
        let (count, pairs) = (x.dim(0)?, config.head_size() / 2);
        let table = |cols: usize, entry: &dyn Fn(usize, usize) -> f32| {
            let entries = (0..count * cols).map(|i| entry(start + i / cols, i % cols));
            Tensor::from_vec(entries.collect(), (count, cols), x.device())?.to_dtype(x.dtype())
        };
        let angle = |position: usize, pair: usize| {
            position as f32 / config.rope_theta.powf(pair as f32 / pairs as f32)
        };
        let hide = |query, key| if key > query { f32::NEG_INFINITY } else { 0.0 };
        Ok(Self {
            cos: table(pairs, &|position, pair| angle(position, pair).cos())?,
            sin: table(pairs, &|position, pair| angle(position, pair).sin())?,
            mask: table(start + count, &hide)?,
        })
    }
}

struct Attention {
    q: Layer,
    k: Layer,
    v: Layer,
    out: Layer,
    head_size: usize,
    cache: ConcatKvCache,
}

impl Attention {
    fn load(loader: &Loader, name: &str, config: &Config) -> Result<Self> {
        let (width, head_size) = (config.hidden_size, config.head_size());
        let linear = |part, outputs| loader.linear(&format!("{name}.{part}_proj"), width, outputs);
        Ok(Self {
            q: linear("q", width)?,
            k: linear("k", config.num_key_value_heads * head_size)?,
            v: linear("v", config.num_key_value_heads * head_size)?,
            out: linear("o", width)?,
            head_size,
            cache: ConcatKvCache::new(2),
        })
    }

    fn forward(&mut self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let (tokens, size) = (x.dim(0)?, self.head_size);
        let heads = |layer: &Layer| {
            let projected = layer.forward(x)?.reshape((1, tokens, (), size))?;
            projected.transpose(1, 2)?.contiguous()
        };
        let rotate = |heads| rotary_emb::rope(&heads, &positions.cos, &positions.sin);
        let (q, k) = (rotate(heads(&self.q)?)?, rotate(heads(&self.k)?)?);
        let (k, v) = self.cache.append(&k, &heads(&self.v)?)?;

        // The query heads that share a key head become more rows of one product.
        let (_, key_heads, seen, _) = k.dims4()?;
        let scores = q.reshape((1, key_heads, (), size))?.matmul(&k.t()?)?;
        let scores = (scores.reshape(((), tokens, seen))? / (size as f64).sqrt())?;
        let weights = ops::softmax_last_dim(&scores.broadcast_add(&positions.mask)?)?;
        let mixed = weights.reshape((1, key_heads, (), seen))?.matmul(&v)?;
        let mixed = mixed.reshape(((), tokens, size))?.transpose(0, 1)?;
        Ok(self.out.forward(&mixed.reshape(x.shape())?)?)
    }
}

struct Block {
    attention_norm: RmsNorm,
    attention: Attention,
    mlp_norm: RmsNorm,
    gate: Layer,
    up: Layer,
    down: Layer,
}

impl Block {
    fn load(loader: &Loader, index: usize, config: &Config) -> Result<Self> {
        let name = |part| format!("model.layers.{index}.{part}");
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            attention_norm: loader.norm(&name("input_layernorm"), config)?,
            attention: Attention::load(loader, &name("self_attn"), config)?,
            mlp_norm: loader.norm(&name("post_attention_layernorm"), config)?,
            gate: loader.linear(&name("mlp.gate_proj"), width, inner)?,
            up: loader.linear(&name("mlp.up_proj"), width, inner)?,
            down: loader.linear(&name("mlp.down_proj"), inner, width)?,
        })
    }

    fn forward(&mut self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let normed = self.attention_norm.forward(x)?;
        let x = (x + self.attention.forward(&normed, positions)?)?;
        let normed = self.mlp_norm.forward(&x)?;
        let inner = (self.gate.forward(&normed)?.silu()? * self.up.forward(&normed)?)?;
        Ok((x + self.down.forward(&inner)?)?)
    }
}

/// A model, and the one text that it has read so far.
pub struct Llama {
    config: Config,
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Layer,
    tokens_read: usize,
}

impl Llama {
    /// Loads a folder, quantized or not. All that is not FP8 is computed in `dtype`.
    pub fn load(folder: &Path, device: &Device, dtype: DType) -> Result<Self> {
        let config = Config::read(folder);
        let config = config.with_context(|| format!("in the config of {}", folder.display()))?;
        let loader = Loader::open(folder, device, dtype)?;
        let (vocabulary, width) = (config.vocab_size, config.hidden_size);
        let embedding = loader.tensors.pp("model.embed_tokens");
        let embedding = candle_nn::embedding(vocabulary, width, embedding)?;
        Ok(Self {
            blocks: (0..config.num_hidden_layers)
                .map(|index| Block::load(&loader, index, &config))
                .collect::<Result<_>>()?,
            norm: loader.norm("model.norm", &config)?,
            head: match config.tie_word_embeddings {
                true => Box::new(candle_nn::Linear::new(embedding.embeddings().clone(), None)),
                false => loader.linear("lm_head", width, vocabulary)?,
            },
            embedding,
            config,
            tokens_read: 0,
        })
    }

    /// Reads more tokens, and returns the f32 logits of what follows each.
    pub fn read(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let tokens = Tensor::new(tokens, self.embedding.embeddings().device())?;
        let mut x = self.embedding.forward(&tokens)?;
        let positions = Positions::new(&self.config, self.tokens_read, &x)?;
        for block in &mut self.blocks {
            x = block.forward(&x, &positions)?;
        }
        self.tokens_read += x.dim(D::Minus2)?;
        let logits = self.head.forward(&self.norm.forward(&x)?)?;
        Ok(logits.to_dtype(DType::F32)?)
    }
}
