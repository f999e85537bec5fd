//! A Llama model's sizes and weights.

use std::f32::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fp8_checkpoint::{Checkpoint, fuse_linear};
use fp8_ops::linear::{Activations, FrozenLinear};
use fp8_ops::{Device, Source, Tensor};
use serde::Deserialize;
use serde_json::Value;

pub struct Model {
    pub config: Config,
    /// `None` if it is tied to the head.
    pub embedding: Option<Tensor>,
    pub blocks: Vec<Block>,
    pub norm: Tensor,
    pub head: FrozenLinear<Tensor>,
}

pub struct Block {
    pub attention_norm: Tensor,
    pub qkv: FrozenLinear,
    pub out: FrozenLinear,
    pub mlp_norm: Tensor,
    pub gate_up: FrozenLinear,
    pub down: FrozenLinear,
}

impl Model {
    /// Loads a folder that `fp8 quantize` wrote, with any of its schemes.
    pub fn load(folder: &Path, device: &Device) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let config = Config::parse(&checkpoint.config().context("there is no config.json")?)?;
        let weight = |name: &str| checkpoint.tensor(&format!("{name}.weight"), device);

        let block = |index| -> Result<Block> {
            let name = |part: &str| format!("model.layers.{index}.{part}");
            // Layers that read the same input become one GEMM.
            let linear = |parts: &[&str]| {
                let layers = parts.iter().map(|part| checkpoint.layer(&name(part)));
                fuse_linear(&layers.collect::<Result<Vec<_>, _>>()?, device)
            };
            Ok(Block {
                attention_norm: weight(&name("input_layernorm"))?,
                qkv: linear(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"])?,
                out: linear(&["self_attn.o_proj"])?,
                mlp_norm: weight(&name("post_attention_layernorm"))?,
                gate_up: linear(&["mlp.gate_proj", "mlp.up_proj"])?,
                down: linear(&["mlp.down_proj"])?,
            })
        };
        let blocks = (0..config.num_hidden_layers)
            .map(block)
            .collect::<Result<_>>()?;
        let (embedding, head) = match config.tie_word_embeddings {
            true => (None, weight("model.embed_tokens")?),
            false => (Some(weight("model.embed_tokens")?), weight("lm_head")?),
        };
        Ok(Self {
            config,
            embedding,
            blocks,
            norm: weight("model.norm")?,
            head: FrozenLinear::new(head, None, Activations::Unquantized)?,
        })
    }

    pub fn embedding(&self) -> &Tensor {
        self.embedding.as_ref().unwrap_or(self.head.weight())
    }
}

impl Block {
    pub fn layers(&self) -> [&FrozenLinear; 4] {
        [&self.qkv, &self.out, &self.gate_up, &self.down]
    }
}

/// What the decoder reads from `config.json`.
#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: f32,
    rope_theta: Option<f32>,
    /// transformers 5 renamed it, and moved `rope_theta` into it.
    #[serde(default, alias = "rope_parameters")]
    rope_scaling: Value,
    #[serde(default)]
    tie_word_embeddings: bool,
    /// One token, or a list.
    #[serde(default)]
    eos_token_id: Value,
}

impl Config {
    pub fn parse(json: &str) -> Result<Self> {
        let config: Value = serde_json::from_str(json)?;
        for (key, needed) in [("model_type", "llama"), ("hidden_act", "silu")] {
            let found = &config[key];
            ensure!(
                found == needed,
                "`{key}` must be \"{needed}\", but it is {found}"
            );
        }
        serde_json::from_value(config).context("cannot read config.json")
    }

    /// Whether `token` ends a text.
    pub fn is_end(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Value::Array(ends) => ends.contains(&token.into()),
            end => *end == token,
        }
    }

    /// The number of query heads, that of key and value heads, and the size of each.
    pub fn heads(&self) -> [usize; 3] {
        let heads = self.num_attention_heads;
        let size = self.head_dim.unwrap_or(self.hidden_size / heads.max(1));
        [heads, self.num_key_value_heads.unwrap_or(heads), size]
    }

    pub(crate) fn norm<'a>(&self, x: &'a Tensor, weight: &'a Tensor) -> Source<'a> {
        Source::rms_norm(x)
            .weight(weight)
            .epsilon(self.rms_norm_eps)
    }

    /// The angle by which RoPE turns each pair of a head's values, for each position.
    pub(crate) fn frequencies(&self) -> Result<Vec<f32>> {
        let (rope, pairs) = (&self.rope_scaling, self.heads()[2] / 2);
        let number = |key| Some(rope.get(key)?.as_f64()? as f32);
        let theta = number("rope_theta").or(self.rope_theta).unwrap_or(10_000.0);
        let plain = (0..pairs).map(|pair| theta.powf(-(pair as f32) / pairs as f32));
        if rope.is_null() || rope["rope_type"] == "default" {
            return Ok(plain.collect());
        }
        // Llama 3.1 slows the pairs that made few turns within the context that it was trained on.
        let keys = [
            "factor",
            "low_freq_factor",
            "high_freq_factor",
            "original_max_position_embeddings",
        ];
        let [Some(factor), Some(low), Some(high), Some(trained)] = keys.map(number) else {
            bail!("RoPE must be plain or scaled as Llama 3's, but it is {rope}");
        };
        let scaled = plain.map(|frequency| {
            let kept = ((trained * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            frequency * (kept + (1.0 - kept) / factor)
        });
        Ok(scaled.collect())
    }
}
