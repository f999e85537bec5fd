//! The integration tests, in one binary so that they link once.

mod linear;
mod matmul;
mod quantize;
mod runtime;
mod sparse;
