//! The autotuner, which `_autotune.py` keeps and hands to each GEMM.

use std::path::PathBuf;

use pyo3::prelude::*;

#[pyclass(frozen)]
pub struct Autotuner(pub fp8_ops::Autotuner);

#[pymethods]
impl Autotuner {
    #[new]
    fn new(cache: Option<PathBuf>) -> Self {
        Self(cache.map_or_else(fp8_ops::Autotuner::new, fp8_ops::Autotuner::with_cache))
    }

    fn racing_vendors(&self) -> Self {
        Self(self.0.racing_vendors())
    }

    fn frozen(&self) -> Self {
        Self(self.0.frozen())
    }
}
