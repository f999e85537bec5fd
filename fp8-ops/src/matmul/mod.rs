//! The GEMMs: `out = (a · bᵀ) × (scale_a × scale_b) + bias`.
//!
//! Each op's file turns its arguments into one [`MatmulCall`]. That passes `checks`, and then goes
//! to the C API in its `raw` form, or to `cpu`.

mod backend;
mod batched;
mod call;
mod checks;
mod cpu;
mod dispatch;
mod grouped;
mod operand;
mod options;
mod plan;
mod problem;
mod raw;
mod scaled;
mod weight_only;

pub use backend::Backend;
pub use batched::{batched_mm, batched_mm_into, batched_mm_shape};
pub(crate) use call::Outputs;
pub(crate) use dispatch::{Route, is_refusal};
pub use grouped::{Groups, grouped_mm, grouped_mm_into, grouped_mm_shape};
pub use operand::ScaledBatch;
pub(crate) use options::Settings;
pub use options::{Accumulation, MatmulOptions};
pub use plan::Plan;
pub(crate) use problem::Batching;
pub use problem::MatmulProblem;
pub use scaled::{scaled_mm, scaled_mm_amax_into, scaled_mm_into, scaled_mm_shape};
pub use weight_only::{weight_only_mm, weight_only_mm_into, weight_only_mm_shape};

#[doc(hidden)]
pub use self::{
    call::MatmulCall,
    checks::{check_granularity, check_tensor_core_format, product_shape},
    operand::{MatmulOperand, SparseLayout},
};
