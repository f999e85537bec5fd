//! Turns the library's errors into Python's exceptions.

use fp8_ops::{Error, ErrorKind};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyType;

/// An exception, which `?` makes from an error of the library or of the interpreter.
pub struct Exception(PyErr);

pub type Result<T> = std::result::Result<T, Exception>;

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        Self(match error.kind() {
            ErrorKind::InvalidArgument => PyValueError::new_err(error.to_string()),
            ErrorKind::OutOfMemory => Python::attach(|py| out_of_memory(py, error.to_string())),
            _ => PyRuntimeError::new_err(error.to_string()),
        })
    }
}

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self(Python::attach(|py| {
            let full = py
                .import("torch")
                .and_then(|torch| torch.getattr("OutOfMemoryError"));
            match full.is_ok_and(|class| error.is_instance(py, &class)) {
                true => out_of_memory(py, error.value(py).to_string()),
                false => error,
            }
        }))
    }
}

/// An exception that is both a `torch.OutOfMemoryError` and a `MemoryError`.
fn out_of_memory(py: Python, message: String) -> PyErr {
    let class = py
        .import("fp8_torch._errors")
        .and_then(|module| Ok(module.getattr("OutOfMemoryError")?.cast_into::<PyType>()?));
    class.map_or_else(|error| error, |class| PyErr::from_type(class, message))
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
        message.op = op.into();
        // Python's GEMMs have this one option under the same name.
        if !message.rust_remedy.contains("`pad_k`") {
            message.rust_remedy = "";
        }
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
        ("check_support", "a") => "input_dtype",
        ("check_support", "b") => "weight_dtype",
        ("check_support", "b.scales") => "weight_granularity",
        ("FrozenLinear", "b") => "weight",
        ("FrozenLinear", "b.scales") => "weight_scale",
        ("FrozenLinear", "scale") => "input_scale",
        ("FrozenExperts", "x") => "hidden_states",
        ("FrozenExperts" | "route", "choices") => "top_k_index",
        ("FrozenExperts", "weights") => "top_k_weights",
        ("FrozenExperts", "gate_up") => "gate_up_proj",
        ("FrozenExperts", "down") => "down_proj",
        ("Float8Linear" | "FrozenLinear" | "grouped_linear", "x") | (_, "a") => "input",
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
