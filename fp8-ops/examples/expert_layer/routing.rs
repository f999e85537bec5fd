//! Which experts each token goes to. An engine's router kernel would write these four tensors.

use fp8_ops::{DType, Device, Result, Tensor};
use rand::Rng;
use rand::seq::index::sample;

use crate::{CHOICES, EXPERTS, TOKENS};

/// One of a token's experts. `None` if it was dropped.
#[derive(Clone, Copy)]
pub struct Choice {
    pub expert: Option<usize>,
    pub weight: f32,
}

/// Each token's choices among the first `experts`, of which a share is dropped.
pub fn route(random: &mut impl Rng, experts: usize, dropped: f64) -> Vec<Choice> {
    let mut choices = Vec::new();
    for _ in 0..TOKENS {
        for expert in sample(random, experts, CHOICES) {
            choices.push(Choice {
                expert: (!random.random_bool(dropped)).then_some(expert),
                weight: random.random_range(0.1..1.0),
            });
        }
    }
    choices
}

/// The choices, sorted by expert into the rows of the GEMMs. −1 marks what was dropped.
pub struct DeviceRouting {
    pub token_of_row: Tensor,
    /// The row at which each expert ends.
    pub offsets: Tensor,
    pub row_of_choice: Tensor,
    pub weights: Tensor,
}

impl DeviceRouting {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            token_of_row: Tensor::zeros(device, DType::I32, [TOKENS * CHOICES])?,
            offsets: Tensor::zeros(device, DType::I32, [EXPERTS])?,
            row_of_choice: Tensor::zeros(device, DType::I32, [TOKENS, CHOICES])?,
            weights: Tensor::zeros(device, DType::F32, [TOKENS, CHOICES])?,
        })
    }

    /// Overwrites the tensors in place, where a graph will see them.
    pub fn set(&mut self, choices: &[Choice]) -> Result<()> {
        let (mut token_of_row, mut offsets) = (Vec::new(), Vec::new());
        let mut row_of_choice = vec![-1; choices.len()];
        for expert in 0..EXPERTS {
            for index in (0..choices.len()).filter(|&index| choices[index].expert == Some(expert)) {
                row_of_choice[index] = token_of_row.len() as i32;
                token_of_row.push((index / CHOICES) as i32);
            }
            offsets.push(token_of_row.len() as i32);
        }
        token_of_row.resize(choices.len(), -1);
        let weights = Vec::from_iter(choices.iter().map(|choice| choice.weight));

        self.token_of_row.copy_from_slice(&token_of_row)?;
        self.offsets.copy_from_slice(&offsets)?;
        self.row_of_choice.copy_from_slice(&row_of_choice)?;
        self.weights.copy_from_slice(&weights)
    }
}
