//! The integration tests, in one binary so that they link once.

mod backends;
mod experts;
mod families;
mod frozen;
mod linear;
mod matmul;
mod quantize;
mod rows;
mod runtime;
mod scaled;
mod sparse;
