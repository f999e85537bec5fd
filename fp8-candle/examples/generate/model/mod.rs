//! Llama, Qwen3 and Qwen3-MoE in candle, for one text at a time.

mod attention;
mod config;
mod layers;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use candle_nn::{VarBuilder, ops};
use fp8_candle::Checkpoint;

use attention::{Attention, Positions};
pub use config::Config;
pub use layers::Fp8Layers;
use layers::{Experts, Linear, Loader, Mlp, Norm};

struct Router {
    scores: Linear,
    choices: usize,
    normalizes: bool,
}

impl Router {
    /// The ids of each token's best experts, and their f32 weights.
    fn choose(&self, x: &Tensor) -> Result<(Tensor, Tensor)> {
        let shares = ops::softmax_last_dim(&self.scores.forward(x)?.to_dtype(DType::F32)?)?;
        let ranking = shares.arg_sort_last_dim(false)?;
        let choices = ranking.narrow(1, 0, self.choices)?.contiguous()?;
        let mut weights = shares.gather(&choices, 1)?;
        if self.normalizes {
            weights = weights.broadcast_div(&weights.sum_keepdim(1)?)?;
        }
        Ok((choices, weights))
    }
}

enum FeedForward {
    Dense(Mlp),
    Routed(Router, Experts),
}

struct Block {
    attention: Attention,
    norm: Norm,
    feed_forward: FeedForward,
}

impl Block {
    fn load(loader: &Loader, index: usize, config: &Config, capacity: usize) -> Result<Self> {
        let (block, width) = (format!("model.layers.{index}"), config.hidden_size);
        let name = |part| format!("{block}.{part}");
        let feed_forward = match config.experts(index) {
            None => {
                FeedForward::Dense(loader.mlp(&name("mlp"), width, config.intermediate_size)?)
            }
            Some(experts) => {
                let (count, inner) = (experts.num_experts, experts.moe_intermediate_size);
                let router = Router {
                    scores: loader.sensitive(&name("mlp.gate"), width, count)?,
                    choices: experts.num_experts_per_tok,
                    normalizes: experts.norm_topk_prob,
                };
                let experts = loader.experts(&name("mlp.experts"), count, width, inner)?;
                FeedForward::Routed(router, experts)
            }
        };
        Ok(Self {
            attention: Attention::load(loader, &block, config, capacity)?,
            norm: loader.norm(&name("post_attention_layernorm"), width)?,
            feed_forward,
        })
    }

    fn forward(&mut self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let attended = self.attention.forward(x, positions)?;
        match &self.feed_forward {
            FeedForward::Dense(mlp) => mlp.forward_residual(&attended, x, &self.norm),
            FeedForward::Routed(router, experts) => {
                let sum = (attended + x)?;
                let normed = self.norm.forward(&sum)?;
                let (choices, weights) = router.choose(&normed)?;
                Ok((experts.forward(&normed, &choices, &weights)? + sum)?)
            }
        }
    }
}

/// Where and how a model runs.
#[derive(Clone)]
pub struct Options {
    pub device: Device,
    /// That of everything that is not FP8.
    pub dtype: DType,
    /// The most tokens that the model will read.
    pub capacity: usize,
    /// Whether to quantize an unquantized model as it loads.
    pub quantize: bool,
}

/// A model, and the text that it has read so far.
pub struct Model {
    embedding: Tensor,
    positions: Positions,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
}

impl Model {
    /// Loads a folder, quantized or not.
    pub fn open(folder: &Path, options: &Options) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let config = Config::parse(&checkpoint.config().context("there is no config.json")?);
        let config = config.with_context(|| format!("in the config of {}", folder.display()))?;
        let fp8 = match (checkpoint.layer_names().count(), options.quantize) {
            (0, true) => Fp8Layers::All,
            (0, false) => Fp8Layers::None,
            _ => Fp8Layers::Stored(Box::new(checkpoint)),
        };
        let mut files = Vec::new();
        for entry in fs::read_dir(folder)? {
            files.push(entry?.path());
        }
        files.retain(|file| file.extension().is_some_and(|end| end == "safetensors"));
        // SAFETY: nothing changes the files while the model loads.
        let tensors =
            unsafe { VarBuilder::from_mmaped_safetensors(&files, options.dtype, &options.device) }?;
        Self::load(&config, tensors, fp8, options.capacity)
    }

    pub fn load(
        config: &Config,
        tensors: VarBuilder,
        fp8: Fp8Layers,
        capacity: usize,
    ) -> Result<Self> {
        let positions = Positions::new(config, capacity, tensors.dtype(), tensors.device())?;
        let loader = Loader::new(tensors, fp8, config.rms_norm_eps)?;
        let (vocabulary, width) = (config.vocab_size, config.hidden_size);
        let embedding = loader.weight("model.embed_tokens", &[vocabulary, width])?;
        Ok(Self {
            positions,
            blocks: (0..config.num_hidden_layers)
                .map(|index| Block::load(&loader, index, config, capacity))
                .collect::<Result<_>>()?,
            norm: loader.norm("model.norm", width)?,
            head: match config.tie_word_embeddings {
                true => Linear::Plain(candle_nn::Linear::new(embedding.clone(), None)),
                false => loader.sensitive("lm_head", width, vocabulary)?,
            },
            embedding,
        })
    }

    pub fn device(&self) -> &Device {
        self.embedding.device()
    }

    /// Reads more tokens, and returns the f32 logits of what follows each of the last `keep`.
    pub fn read(&mut self, tokens: &[u32], keep: usize) -> Result<Tensor> {
        let (count, vocabulary) = (tokens.len(), self.embedding.dim(0)?);
        ensure!(
            count >= keep.max(1),
            "there are only {count} tokens to read"
        );
        // On a GPU, candle would fail an assertion in its kernel.
        ensure!(
            tokens.iter().all(|&token| (token as usize) < vocabulary),
            "the tokenizer gives ids beyond the model's {vocabulary}"
        );
        let tokens = Tensor::new(tokens, self.device())?;
        let mut x = self.embedding.embedding(&tokens)?;
        for block in &mut self.blocks {
            x = block.forward(&x, &self.positions)?;
        }
        let last = x.narrow(0, count - keep, keep)?;
        let logits = self.head.forward_normed(&last, &self.norm)?;
        Ok(logits.to_dtype(DType::F32)?)
    }

    /// Reads more tokens, and returns the most likely one to follow them.
    pub fn predict(&mut self, tokens: &[u32]) -> Result<u32> {
        Ok(self.read(tokens, 1)?.argmax(D::Minus1)?.to_vec1()?[0])
    }

    /// Starts a new text.
    pub fn forget(&mut self) {
        for block in &mut self.blocks {
            block.attention.forget();
        }
    }
}
