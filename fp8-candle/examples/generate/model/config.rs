//! A model's `config.json`.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

const FAMILIES: [&str; 3] = ["llama", "qwen3", "qwen3_moe"];

#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    hidden_act: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    head_dim: Option<usize>,
    pub rms_norm_eps: f32,
    pub tie_word_embeddings: bool,
    #[serde(default)]
    use_sliding_window: bool,
    rope_theta: Option<f64>,
    /// transformers 5 renamed it, and moved `rope_theta` into it.
    #[serde(alias = "rope_scaling")]
    rope_parameters: Option<Rope>,
    #[serde(flatten)]
    experts: Option<Experts>,
}

#[derive(Deserialize)]
struct Rope {
    #[serde(alias = "type")]
    rope_type: String,
    rope_theta: Option<f64>,
    #[serde(flatten)]
    llama3: Option<Llama3Scaling>,
}

#[derive(Deserialize)]
struct Llama3Scaling {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

#[derive(Deserialize)]
pub struct Experts {
    #[serde(alias = "num_local_experts")]
    pub num_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: usize,
    pub norm_topk_prob: bool,
    decoder_sparse_step: usize,
    #[serde(default)]
    mlp_only_layers: Vec<usize>,
}

impl Config {
    pub fn parse(json: &str) -> Result<Self> {
        // Another family lacks some of the fields, which is not the error to report.
        let family = &serde_json::from_str::<serde_json::Value>(json)?["model_type"];
        ensure!(
            FAMILIES.iter().any(|known| family == known),
            "`model_type` is {family}, but this example runs {FAMILIES:?}"
        );
        let config: Self = serde_json::from_str(json)?;
        ensure!(
            config.hidden_act == "silu" && !config.use_sliding_window,
            "this example needs `hidden_act` to be silu, and has no sliding window"
        );
        Ok(config)
    }

    pub fn head_size(&self) -> usize {
        (self.head_dim).unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// Whether each head of the queries and the keys is normalized.
    pub fn has_head_norms(&self) -> bool {
        self.model_type.starts_with("qwen3")
    }

    /// The experts of a block, if it has them in place of one MLP.
    pub fn experts(&self, block: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| {
            (block + 1).is_multiple_of(experts.decoder_sparse_step)
                && !experts.mlp_only_layers.contains(&block)
        })
    }

    /// The radians by which RoPE turns each pair of a head's values, from one position to the next.
    pub fn frequencies(&self) -> Result<Vec<f64>> {
        let (rope, pairs) = (self.rope_parameters.as_ref(), self.head_size() / 2);
        let theta = rope.and_then(|rope| rope.rope_theta).or(self.rope_theta);
        let theta = theta.context("the config has no `rope_theta`")?;
        let plain = (0..pairs).map(|pair| theta.powf(-(pair as f64) / pairs as f64));
        Ok(match rope.map(|rope| (&*rope.rope_type, &rope.llama3)) {
            None | Some(("default", _)) => plain.collect(),
            Some(("llama3", Some(scaling))) => plain.map(|it| scaling.apply(it)).collect(),
            Some((other, _)) => bail!("this example cannot scale RoPE as `{other}`"),
        })
    }
}

impl Llama3Scaling {
    /// Slows the pairs that turned only a few times within the context of pretraining.
    fn apply(&self, frequency: f64) -> f64 {
        let turns = self.original_max_position_embeddings * frequency / TAU;
        let kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor);
        let kept = kept.clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}
