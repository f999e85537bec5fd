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

/// Raises a `ValueError` unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::invalid!($($message)+));
        }
    };
}

pub(crate) use {ensure, invalid};

/// Looks up the string that the argument `name` of `op` holds.
pub fn choose<T: Copy>(op: &str, name: &str, choices: &[(&str, T)], given: &str) -> Result<T> {
    let found = choices.iter().find(|(known, _)| *known == given);
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|(known, _)| known));
        invalid!("{op}: `{name}` must be one of {names:?}, but it is {given:?}")
    })
}
