//! Mixture-of-experts layers, for serving and for training.
//!
//! | to | use |
//! |---|---|
//! | run a layer of FP8 experts, from routing to the weighted sum | [`FrozenExperts`] |
//! | train one projection of the experts | [`GroupedForward`] and [`GroupedBackward`] |
//! | quantize its weight once for several passes | [`GroupedWeightCodes`] |
//!
//! All of them read the routing on the device, so a captured graph stays right when it changes.

mod backward;
mod forward;
mod frozen;
mod grouped;
mod projection;
mod steps;
mod weight_codes;

pub use backward::GroupedBackward;
pub use forward::GroupedForward;
pub use frozen::FrozenExperts;
pub use projection::{Projection, Storage};
pub use weight_codes::GroupedWeightCodes;
