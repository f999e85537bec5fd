//! The integration tests, in one binary so that they link once.

mod backends;
mod linear;
mod matmul;
mod quantize;
mod runtime;
mod sparse;
