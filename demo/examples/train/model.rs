//! A perceptron that predicts a byte from the embeddings of those before it.
//!
//! The linear layers run on the device, as under autocast: their parameters are f32, and what
//! passes between them is bf16. The rest is plain code on the host.

use anyhow::Result;
use fastrand::Rng;
use fp8_ops::linear::{Gradients, Linear, Model, Recipe, Visitor};
use fp8_ops::{Device, Tensor, bf16};

use crate::adam::Parameter;
use crate::text::{CONTEXT, Sample};

const BYTES: usize = 256;
const EMBEDDING: usize = 32;
/// The width of the input, and of each layer's output. A ReLU lies between each two layers.
const WIDTHS: [usize; 4] = [CONTEXT * EMBEDDING, 512, 512, BYTES];

pub struct LanguageModel {
    device: Device,
    embeddings: Parameter,
    layers: Vec<Layer>,
}

/// A linear layer, and the optimizer's copy of its parameters.
struct Layer {
    linear: Linear,
    weight: Parameter,
    bias: Parameter,
}

impl Model for LanguageModel {
    fn visit(&mut self, visitor: &mut Visitor) -> fp8_ops::Result<()> {
        visitor.child("layers", &mut self.layers)
    }
}

impl Model for Layer {
    fn visit(&mut self, visitor: &mut Visitor) -> fp8_ops::Result<()> {
        self.linear.visit(visitor)
    }
}

impl LanguageModel {
    pub fn new(device: &Device, random: &mut Rng) -> Result<Self> {
        let layer = |widths: &[usize]| Layer::new(device, [widths[1], widths[0]], random);
        Ok(Self {
            layers: WIDTHS.windows(2).map(layer).collect::<Result<_>>()?,
            embeddings: Parameter::new(uniform(BYTES * EMBEDDING, 1.0, random)),
            device: device.clone(),
        })
    }

    /// Takes one step, and gives the batch's loss before it.
    pub fn train(&mut self, batch: &[Sample], learning_rate: f32) -> Result<f32> {
        let upload = |values: &[bf16]| upload(&self.device, values, batch.len());
        let (mut x, mut tape) = (self.embed(batch), Vec::new());
        for (depth, layer) in self.layers.iter_mut().enumerate() {
            let (y, saved) = layer.linear.forward(&upload(&x)?)?;
            tape.push((saved, std::mem::replace(&mut x, activate(&y, depth)?)));
        }

        let (loss, mut gradient) = cross_entropy(&x, batch);
        for (depth, (saved, x)) in tape.into_iter().enumerate().rev() {
            let layer = &mut self.layers[depth];
            let gradients = layer.linear.backward(&saved, &upload(&gradient)?)?;
            layer.update(&gradients, learning_rate)?;
            gradient = gradients.input.to_vec()?;
            if depth > 0 {
                for (gradient, x) in gradient.iter_mut().zip(x) {
                    *gradient = if x.to_bits() == 0 { x } else { *gradient };
                }
            }
        }
        self.update_embeddings(batch, &gradient, learning_rate);
        Ok(loss)
    }

    pub fn evaluate(&self, batch: &[Sample]) -> Result<f32> {
        let mut x = self.embed(batch);
        for (depth, layer) in self.layers.iter().enumerate() {
            let y = layer
                .linear
                .infer(&upload(&self.device, &x, batch.len())?)?;
            x = activate(&y, depth)?;
        }
        Ok(cross_entropy(&x, batch).0)
    }

    fn embed(&self, batch: &[Sample]) -> Vec<bf16> {
        let table = self.embeddings.values.as_chunks::<EMBEDDING>().0;
        (contexts(batch).flat_map(|byte| table[byte].map(bf16::from_f32))).collect()
    }

    fn update_embeddings(&mut self, batch: &[Sample], gradient: &[bf16], learning_rate: f32) {
        let mut sums = vec![[0.0; EMBEDDING]; BYTES];
        for (byte, row) in contexts(batch).zip(gradient.chunks(EMBEDDING)) {
            (sums[byte].iter_mut().zip(row)).for_each(|(sum, part)| *sum += part.to_f32());
        }
        self.embeddings.update(sums.as_flattened(), learning_rate);
    }
}

impl Layer {
    fn new(device: &Device, [n, k]: [usize; 2], random: &mut Rng) -> Result<Self> {
        let (weight, bias) = (uniform(n * k, 1.0 / k as f32, random), vec![0.0; n]);
        let linear = Linear::new(
            Tensor::from_slice(device, &weight, [n, k])?,
            Some(Tensor::from_slice(device, &bias, [n])?),
            Recipe::unquantized(),
        )?;
        Ok(Self {
            linear,
            weight: Parameter::new(weight),
            bias: Parameter::new(bias),
        })
    }

    fn update(&mut self, gradients: &Gradients, learning_rate: f32) -> Result<()> {
        let weight = self
            .weight
            .update(&gradients.weight.to_vec()?, learning_rate);
        self.linear.weight_mut().copy_from_slice(weight)?;
        if let (Some(mut bias), Some(gradient)) = (self.linear.bias_mut(), &gradients.bias) {
            bias.copy_from_slice(self.bias.update(&gradient.to_vec()?, learning_rate))?;
        }
        Ok(())
    }
}

fn uniform(len: usize, variance: f32, random: &mut Rng) -> Vec<f32> {
    let bound = (3.0 * variance).sqrt();
    (0..len)
        .map(|_| (2.0 * random.f32() - 1.0) * bound)
        .collect()
}

fn contexts(batch: &[Sample]) -> impl Iterator<Item = usize> {
    (batch.iter().flat_map(|sample| &sample[..CONTEXT])).map(|&byte| usize::from(byte))
}

fn upload(device: &Device, values: &[bf16], rows: usize) -> fp8_ops::Result<Tensor> {
    Tensor::from_slice(device, values, [rows, values.len() / rows])
}

/// The output of the layer at `depth`, after the ReLU unless it is the last.
fn activate(y: &Tensor, depth: usize) -> Result<Vec<bf16>> {
    let mut values = y.to_vec::<bf16>()?;
    if depth + 2 < WIDTHS.len() {
        for value in &mut values {
            *value = if value.to_f32() < 0.0 {
                bf16::ZERO
            } else {
                *value
            };
        }
    }
    Ok(values)
}

/// The mean loss, and its gradient with respect to the logits.
fn cross_entropy(logits: &[bf16], batch: &[Sample]) -> (f32, Vec<bf16>) {
    let share = 1.0 / batch.len() as f32;
    let (mut loss, mut gradient) = (0.0, Vec::with_capacity(logits.len()));
    for (logits, sample) in logits.as_chunks::<BYTES>().0.iter().zip(batch) {
        let (logits, target) = (logits.map(bf16::to_f32), usize::from(sample[CONTEXT]));
        let largest = logits.into_iter().fold(f32::MIN, f32::max);
        let weights = logits.map(|logit| (logit - largest).exp());
        let total: f32 = weights.iter().sum();
        loss += (total.ln() + largest - logits[target]) * share;

        let mut errors = weights.map(|weight| weight / total);
        errors[target] -= 1.0;
        gradient.extend(errors.map(|error| bf16::from_f32(error * share)));
    }
    (loss, gradient)
}
