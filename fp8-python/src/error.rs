//! Turns the library's errors into Python's exceptions.

use fp8_ops::{Error, ErrorKind};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// An exception, which `?` makes from an error of the library or of the interpreter.
pub struct Exception(PyErr);

pub type Result<T> = std::result::Result<T, Exception>;

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        Self(match error.kind() {
            ErrorKind::InvalidArgument => PyValueError::new_err(error.to_string()),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(error.to_string()),
            _ => PyRuntimeError::new_err(error.to_string()),
        })
    }
}

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Exception> for PyErr {
    fn from(exception: Exception) -> Self {
        exception.0
    }
}

/// A `ValueError` with a formatted message.
macro_rules! invalid {
    ($($message:tt)+) => {
        $crate::error::Exception::from(fp8_ops::plumbing::error!(InvalidArgument, $($message)+))
    };
}

pub(crate) use fp8_ops::plumbing::ensure;
pub(crate) use invalid;

/// An error of the library, in the names that Python's `op` has for itself and its arguments.
pub fn restate(op: &str, error: Error) -> Exception {
    let error = error.with(|message| {
        for name in [&mut message.argument, &mut message.other] {
            *name = python_name(op, name).into();
        }
        (message.op, message.rust_remedy) = (op.into(), "");
    });
    error.into()
}

/// The library's second operand is N×K, and so is the transpose of PyTorch's.
fn python_name<'a>(op: &str, name: &'a str) -> &'a str {
    match (op, name) {
        ("bmm_fp8", "a") => "a",
        ("bmm_fp8", "b") => "b.mT",
        ("bmm_fp8", "a.scales") => "a_scale",
        ("bmm_fp8", "b.scales") => "b_scale",
        ("sparse_linear" | "list_sparse_plans", "b") => "weight",
        ("sparse_linear", "a.scales") => "input_scales",
        ("sparse_linear", "b.scales") => "weight.scales",
        ("Float8Linear", "x") | (_, "a") => "input",
        (_, "b") => "mat2.mT",
        (_, "a.scales") => "scale_a",
        (_, "b.scales") => "scale_b",
        (_, "result_multiplier") => "scale_result",
        (_, "offsets") => "offs",
        _ => name,
    }
}

/// Looks up the string that the argument `name` of `op` holds.
pub fn choose<T: Copy>(op: &str, name: &str, choices: &[(&str, T)], given: &str) -> Result<T> {
    let found = choices.iter().find(|(known, _)| *known == given);
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|(known, _)| known));
        invalid!(op, name => "must be one of {names:?}, but it is {given:?}")
    })
}
