//! The rules that a layer's tensors obey.

use fp8_core::plumbing::ensure;
use fp8_core::{Result, Shape, TensorRef};

use crate::quantize::check_high_precision;

/// N and K.
pub(crate) fn weight_sizes(op: &str, weight: Shape) -> Result<[usize; 2]> {
    ensure!(weight.len() == 2, op, "weight" => "must be a matrix of N×K, but it is {weight}");
    Ok([weight[0], weight[1]])
}

/// Checks the input of a layer with such a weight, and gives the shape of the output.
pub(crate) fn output_shape(op: &str, x: &TensorRef, weight: Shape) -> Result<Shape> {
    let [n, k] = weight_sizes(op, weight)?;
    check_high_precision(op, "x", x.dtype())?;
    ensure!(
        x.shape().last() == Some(&k),
        op, "x" => "must have {k} columns, as `weight` is {weight}, but it is {}",
        x.shape()
    );
    Ok(x.shape().with_cols(n))
}

/// Checks that `tensor` is not quantized, and has these flattened rows and columns.
pub(crate) fn check_matrix(
    op: &str,
    name: &str,
    tensor: Option<&TensorRef>,
    [rows, cols]: [usize; 2],
) -> Result<()> {
    let Some(tensor) = tensor else { return Ok(()) };
    ensure!(
        (tensor.rows(), tensor.cols()) == (rows, cols),
        op, name => "must be {rows}×{cols} with its leading axes flattened, but it is {}",
        tensor.shape()
    );
    check_high_precision(op, name, tensor.dtype())
}

/// Checks the shape of a weight, and that a bias fits it.
pub(crate) fn check_bias(op: &str, bias: Option<&TensorRef>, weight: Shape) -> Result<()> {
    let [n, _] = weight_sizes(op, weight)?;
    check_matrix(op, "bias", bias, [1, n])
}
