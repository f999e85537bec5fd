//! The weighted sum of chosen rows.

use fp8_ops::{WriteMode, combine_rows_backward_into, combine_rows_into};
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

#[pyfunction]
pub fn combine_rows_backward(
    grad_rows: Object,
    grad_weights: Object,
    grad_out: Object,
    rows: Object,
    indices: Object,
    weights: Object,
) -> Result<()> {
    const OP: Op = Op("combine_rows_backward");
    let (grad_out, rows) = (OP.tensor("grad_out", grad_out)?, OP.tensor("rows", rows)?);
    let indices = OP.tensor("indices", indices)?;
    let weights = OP.tensor("weights", weights)?;
    let mut grad_rows = OP.tensor("grad_rows", grad_rows)?;
    let mut grad_weights = OP.tensor("grad_weights", grad_weights)?;
    let (g, values) = (grad_out.view()?, rows.view()?);
    let (indices, weights) = (indices.view()?, weights.view()?);
    let (grad_rows, grad_weights) = (Some(grad_rows.view_mut()?), Some(grad_weights.view_mut()?));
    run(&rows, |stream| {
        combine_rows_backward_into(stream, g, values, indices, weights, grad_rows, grad_weights)
    })
}
