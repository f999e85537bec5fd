//! The GEMMs: `out = (a · bᵀ) × (scale_a × scale_b) + bias`.
//!
//! Each op's file states its arguments as a [`Matmul`], whose check is that of its
//! [`MatmulProblem`]: shapes, dtypes and granularities. To run, it checks its `memory`. It then
//! computes on the `cpu`, or `dispatch` chooses a `route`: the C API, which takes the call's `raw`
//! form, or a vendor.

mod backend;
mod batch;
mod batched;
mod call;
mod cpu;
mod dispatch;
mod gated;
mod grouped;
mod groups;
mod memory;
mod operand;
mod options;
mod packed;
mod plan;
mod planning;
mod problem;
mod raw;
mod route;
mod run;
mod scaled;
mod settings;
mod weight_only;

pub use backend::Backend;
pub(crate) use batch::Batch;
pub use batched::{batched_mm, batched_mm_into, batched_mm_shape};
pub(crate) use call::{Call, Outputs};
pub use gated::{GatedOutput, gated_mm, gated_mm_into, grouped_gated_mm, grouped_gated_mm_into};
pub use grouped::{grouped_mm, grouped_mm_into, grouped_mm_shape};
pub use groups::Groups;
pub(crate) use operand::Operand;
pub use operand::ScaledBatch;
pub use options::MatmulOptions;
pub use packed::{PackedWeight, WeightParts};
pub use plan::Plan;
pub(crate) use problem::check_weight_only_granularity;
pub(crate) use problem::{Batching, Kind};
pub use problem::{MatmulProblem, check_granularity, check_tensor_core_format};
pub(crate) use route::{Route, is_refusal};
pub use run::Matmul;
pub use scaled::{scaled_mm, scaled_mm_amax_into, scaled_mm_into, scaled_mm_shape};
pub use settings::Accumulation;
pub(crate) use settings::Settings;
pub use weight_only::{weight_only_mm, weight_only_mm_into, weight_only_mm_shape};
