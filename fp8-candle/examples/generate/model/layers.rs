//! The layers that may be FP8, and how they load. The rest of the model does not know of FP8.

use std::collections::HashSet;

use anyhow::Result;
use candle_core::{Module, Tensor};
use candle_nn::{VarBuilder, ops};
use fp8_candle::Activation::Silu;
use fp8_candle::{
    Activations, Bridge, Checkpoint, FrozenExperts, FrozenLinear, FrozenMlp, Granularity, Source,
};

pub struct Norm {
    weight: Tensor,
    epsilon: f32,
}

impl Norm {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(ops::rms_norm(x, &self.weight, self.epsilon)?)
    }

    fn source<'a>(&'a self, x: &'a Tensor) -> Source<'a> {
        Source::rms_norm(x, &self.weight, self.epsilon)
    }
}

pub enum Linear {
    Fp8(FrozenLinear),
    Plain(candle_nn::Linear),
}

impl Linear {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Fp8(layer) => layer.forward(x)?,
            Self::Plain(layer) => layer.forward(x)?,
        })
    }

    pub fn forward_normed(&self, x: &Tensor, norm: &Norm) -> Result<Tensor> {
        match self {
            Self::Fp8(layer) => Ok(layer.forward_fused(norm.source(x))?),
            Self::Plain(_) => self.forward(&norm.forward(x)?),
        }
    }
}

pub enum Mlp {
    Fp8(FrozenMlp),
    /// The gate, the up and the down projection.
    Separate([Linear; 3]),
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Fp8(mlp) => Ok(mlp.forward(x)?),
            Self::Separate([gate, up, down]) => {
                down.forward(&(gate.forward(x)?.silu()? * up.forward(x)?)?)
            }
        }
    }

    /// `sum + mlp(norm(sum))`, where `sum = x + residual`.
    pub fn forward_residual(&self, x: &Tensor, residual: &Tensor, norm: &Norm) -> Result<Tensor> {
        if let Self::Fp8(mlp) = self {
            return Ok(mlp.forward_residual(norm.source(x), residual)?);
        }
        let sum = (x + residual)?;
        Ok((self.forward(&norm.forward(&sum)?)? + sum)?)
    }
}

pub enum Experts {
    Fp8(FrozenExperts),
    Separate(Vec<Mlp>),
}

impl Experts {
    /// The sum of the experts in each token's row of `choices`, times their `weights`.
    pub fn forward(&self, x: &Tensor, choices: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let mlps = match self {
            Self::Fp8(experts) => return Ok(experts.forward(x, choices, weights)?),
            Self::Separate(mlps) => mlps,
        };
        let mut routes = vec![(Vec::new(), Vec::new()); mlps.len()];
        let (choices, weights) = (choices.to_vec2::<u32>()?, weights.to_vec2::<f32>()?);
        for (token, (choices, weights)) in (0u32..).zip(choices.into_iter().zip(weights)) {
            for (expert, weight) in choices.into_iter().zip(weights) {
                routes[expert as usize].0.push(token);
                routes[expert as usize].1.push(weight);
            }
        }
        let mut sum = x.zeros_like()?;
        for (mlp, (tokens, weights)) in mlps.iter().zip(routes) {
            if tokens.is_empty() {
                continue;
            }
            let tokens = Tensor::new(tokens, x.device())?;
            let weights = Tensor::new(weights, x.device())?.to_dtype(x.dtype())?;
            let results = mlp.forward(&x.index_select(&tokens, 0)?)?;
            sum = sum.index_add(&tokens, &results.broadcast_mul(&weights.unsqueeze(1)?)?, 0)?;
        }
        Ok(sum)
    }
}

/// Which of the blocks' layers are FP8.
pub enum Fp8Layers {
    /// Those that are FP8 in these files.
    Stored(Box<Checkpoint>),
    /// All, quantized as they load, with a scale for each row and each token.
    All,
    None,
}

pub struct Loader<'a> {
    bridge: Bridge,
    tensors: VarBuilder<'a>,
    fp8: Fp8Layers,
    /// The layers that are FP8 in the files.
    stored: HashSet<String>,
    /// That of every norm.
    epsilon: f32,
}

impl<'a> Loader<'a> {
    pub fn new(tensors: VarBuilder<'a>, fp8: Fp8Layers, epsilon: f32) -> Result<Self> {
        Ok(Self {
            bridge: Bridge::new(tensors.device())?,
            stored: match &fp8 {
                Fp8Layers::Stored(files) => files.layer_names().map(str::to_owned).collect(),
                _ => HashSet::new(),
            },
            tensors,
            fp8,
            epsilon,
        })
    }

    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        Ok(self.tensors.pp(name).get(shape, "weight")?)
    }

    pub fn norm(&self, name: &str, size: usize) -> Result<Norm> {
        let (weight, epsilon) = (self.weight(name, &[size])?, self.epsilon);
        Ok(Norm { weight, epsilon })
    }

    pub fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        self.joined(&[(name.to_owned(), outputs)], inputs)
    }

    /// A router or a head, which is FP8 only if the files have it so.
    pub fn sensitive(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        let parts = [(name.to_owned(), outputs)];
        Ok(match self.stored.contains(name) {
            true => Linear::Fp8(self.frozen(&parts, inputs)?),
            false => Linear::Plain(self.plain(&parts, inputs)?),
        })
    }

    /// Layers that share an input, as one. Each part is a name and a number of outputs.
    pub fn joined(&self, parts: &[(String, usize)], inputs: usize) -> Result<Linear> {
        Ok(match parts.iter().any(|(name, _)| self.is_fp8(name)) {
            true => Linear::Fp8(self.frozen(parts, inputs)?),
            false => Linear::Plain(self.plain(parts, inputs)?),
        })
    }

    pub fn mlp(&self, name: &str, width: usize, inner: usize) -> Result<Mlp> {
        let [gate, up, down] = projections(name);
        if ![&gate, &up, &down].iter().all(|name| self.is_fp8(name)) {
            let gate = self.linear(&gate, width, inner)?;
            let up = self.linear(&up, width, inner)?;
            return Ok(Mlp::Separate([gate, up, self.linear(&down, inner, width)?]));
        }
        let gate_up = self.frozen(&[(gate, inner), (up, inner)], width)?;
        let down = self.frozen(&[(down, width)], inner)?;
        Ok(Mlp::Fp8(FrozenMlp::new(gate_up, Silu, down)?))
    }

    pub fn experts(&self, name: &str, count: usize, width: usize, inner: usize) -> Result<Experts> {
        let names = Vec::from_iter((0..count).map(|expert| format!("{name}.{expert}")));
        let parts = Vec::from_iter(names.iter().map(|name| projections(name)));
        if !parts.iter().flatten().all(|name| self.is_fp8(name)) {
            let mlps = names.iter().map(|name| self.mlp(name, width, inner));
            return Ok(Experts::Separate(mlps.collect::<Result<_>>()?));
        }
        if let Fp8Layers::Stored(checkpoint) = &self.fp8 {
            let [gate, up, down] =
                projections(&format!("{name}.*")).map(|it| checkpoint.experts(&it));
            let layer = FrozenExperts::from_layers(&self.bridge, &[&gate?, &up?], &down?, Silu, ..);
            return Ok(Experts::Fp8(layer?));
        }
        let (mut gate_ups, mut downs) = (Vec::new(), Vec::new());
        for [gate, up, down] in parts {
            let both = self.plain(&[(gate, inner), (up, inner)], width)?;
            gate_ups.push(both.weight().clone());
            downs.push(self.weight(&down, &[width, inner])?);
        }
        let (gate_up, down) = (Tensor::stack(&gate_ups, 0)?, Tensor::stack(&downs, 0)?);
        let layer =
            FrozenExperts::quantize(&self.bridge, &gate_up, &down, Granularity::PerRow, Silu);
        Ok(Experts::Fp8(layer?))
    }

    fn is_fp8(&self, name: &str) -> bool {
        matches!(self.fp8, Fp8Layers::All) || self.stored.contains(name)
    }

    fn frozen(&self, parts: &[(String, usize)], inputs: usize) -> Result<FrozenLinear> {
        if let Fp8Layers::Stored(checkpoint) = &self.fp8 {
            let layers = parts.iter().map(|(name, _)| checkpoint.layer(name));
            let layers = layers.collect::<Result<Vec<_>, _>>()?;
            return Ok(FrozenLinear::from_layers(&self.bridge, &layers)?);
        }
        let per_token = Activations::Dynamic(Granularity::PerRow);
        let original = self.plain(parts, inputs)?;
        Ok(FrozenLinear::quantize(&self.bridge, &original, per_token)?)
    }

    fn plain(&self, parts: &[(String, usize)], inputs: usize) -> Result<candle_nn::Linear> {
        let has_bias = self.tensors.pp(&parts[0].0).contains_tensor("bias");
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for (name, outputs) in parts {
            let layer = candle_nn::linear_b(inputs, *outputs, has_bias, self.tensors.pp(name))?;
            weights.push(layer.weight().clone());
            biases.extend(layer.bias().cloned());
        }
        let bias = has_bias.then(|| Tensor::cat(&biases, 0)).transpose()?;
        Ok(candle_nn::Linear::new(Tensor::cat(&weights, 0)?, bias))
    }
}

fn projections(mlp: &str) -> [String; 3] {
    ["gate", "up", "down"].map(|part| format!("{mlp}.{part}_proj"))
}
