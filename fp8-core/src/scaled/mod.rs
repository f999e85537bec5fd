//! FP8 codes together with their scales.

mod copy;
mod granularity;
mod owned;
mod reshape;
mod scaling;
mod split;
mod view;

pub use granularity::Granularity;
pub use owned::ScaledTensor;
pub use view::{ScaledTensorMut, ScaledTensorRef};
