//! Linear layers, `y = x · weightᵀ + bias`, for training and inference in FP8.
//!
//! | to | use |
//! |---|---|
//! | train with no framework | [`Linear`], under a [`Recipe`] |
//! | change the recipe of a model's layers | [`Model`] and [`convert`] |
//! | train on a framework's memory, or in a graph | [`Forward`] and [`Backward`] |
//! | run a layer, with FP8 weights or plain ones | [`FrozenLinear`] |
//! | run a gated MLP | [`FrozenMlp`] |
//!
//! ```
//! use fp8_ops::linear::{Linear, Recipe};
//! use fp8_ops::{Device, Tensor};
//!
//! let device = Device::cpu(); // or Device::cuda(0)?
//! let weight = Tensor::from_slice(&device, &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
//! let mut layer = Linear::new(weight, None, Recipe::rowwise())?;
//!
//! let x = Tensor::from_slice(&device, &[1.0f32, 0.0, -1.0], [1, 3])?;
//! let (y, saved) = layer.forward(&x)?;
//! assert_eq!(y.to_vec::<f32>()?, [-2.0, -2.0]);
//!
//! let grad_y = Tensor::from_slice(&device, &[1.0f32, 2.0], [1, 2])?;
//! let gradients = layer.backward(&saved, &grad_y)?;
//! assert_eq!(gradients.input.to_vec::<f32>()?, [9.0, 12.0, 15.0]);
//! # Ok::<(), fp8_ops::Error>(())
//! ```

pub(crate) mod arena;
mod backward;
mod builder;
pub(crate) mod cast;
pub(crate) mod checks;
mod convert;
mod delayed;
mod forward;
mod frozen;
mod gradients;
mod layer;
pub(crate) mod pass;
mod presets;
pub(crate) mod product;
pub(crate) mod recipe;
pub(crate) mod runner;
pub(crate) mod saved;
pub(crate) mod weight;

pub use backward::Backward;
pub use builder::RecipeBuilder;
pub use cast::Cast;
pub use convert::{Model, Visitor, convert};
pub use delayed::DelayedScales;
pub use forward::Forward;
pub use frozen::*;
pub use gradients::{Gradients, GradientsMut};
pub use layer::{Linear, Saved};
pub use recipe::Recipe;
pub use saved::Keep;
pub use weight::FrozenWeight;
