//! The weighted sum of chosen rows.

use fp8_ops::{WriteMode, combine_rows_into};
use pyo3::prelude::*;

use crate::call::run;
use crate::error::Result;
use crate::tensor::{Object, Op};

#[pyfunction]
pub fn combine_rows(
    out: Object,
    rows: Object,
    indices: Object,
    weights: Object,
    add: bool,
) -> Result<()> {
    const OP: Op = Op("combine_rows");
    let (rows, mut out) = (OP.tensor("rows", rows)?, OP.tensor("out", out)?);
    let indices = OP.tensor("indices", indices)?;
    let weights = OP.tensor("weights", weights)?;
    let mode = if add {
        WriteMode::Add
    } else {
        WriteMode::Overwrite
    };
    let (values, indices, weights) = (rows.view()?, indices.view()?, weights.view()?);
    let out = out.view_mut()?;
    run(&rows, |stream| {
        combine_rows_into(stream, values, indices, weights, mode, out)
    })
}
