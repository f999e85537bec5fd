//! What a device can do, before there are any tensors.

use fp8_ops::{MatmulOptions, MatmulProblem};
use pyo3::prelude::*;

use crate::error::{Result, restate};
use crate::gemm::parse_backend;
use crate::quantize::parse_granularity;
use crate::tensor::{Object, Op};

#[pyfunction]
pub fn compute_capability(on: Object) -> Result<Option<(u32, u32)>> {
    let on = Op("compute_capability").tensor("device", on)?;
    Ok(on.device.compute_capability())
}

#[pyfunction]
pub fn check_support<'py>(
    on: Object<'py>,
    sizes: [usize; 3],
    dtypes: [Object<'py>; 3],
    granularity: &str,
    backend: &str,
) -> Result<()> {
    const OP: Op = Op("check_support");
    let ([input, weight, out], on) = (dtypes, OP.tensor("device", on)?);
    let operands = [
        OP.dtype("input_dtype", &input)?,
        OP.dtype("weight_dtype", &weight)?,
    ];
    let options = MatmulOptions::new(OP.dtype("out_dtype", &out)?);
    let options = options.backend(parse_backend(OP, backend)?);
    let problem = MatmulProblem::new(sizes, operands, &options);
    let problem = problem.b_granularity(parse_granularity(OP, granularity)?);
    (problem.check_support(on.device)).map_err(|error| restate(OP.0, error))
}
