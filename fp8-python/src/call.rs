//! What surrounds every op: its device and stream, the interpreter's lock, and exceptions.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use fp8_ops::{Device, Error, ErrorKind, Result, Stream};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(warm_up, module)?)
}

/// A CUDA ordinal, or `None` for the CPU, and a `CUstream`: see `current_stream` in `_raw.py`.
#[derive(Clone, Copy, FromPyObject)]
pub struct RawStream(Option<usize>, usize);

/// Runs an op on the caller's stream while other Python threads go on, and raises its error.
pub fn run<T: Send>(
    py: Python,
    RawStream(ordinal, handle): RawStream,
    op: impl FnOnce(&Stream) -> Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(|| {
        let handle = ptr::with_exposed_provenance_mut(handle);
        // SAFETY: PyTorch's streams are of the primary context, and last as long as the process.
        op(&unsafe { Stream::from_raw(device(ordinal)?, handle) })
    });
    result.map_err(exception)
}

/// Opens each GPU on first use. Like PyTorch's own contexts, it then stays open.
pub fn device(ordinal: Option<usize>) -> Result<&'static Device> {
    static CPU: Device = Device::cpu();
    static GPUS: Mutex<BTreeMap<usize, &'static Device>> = Mutex::new(BTreeMap::new());

    let Some(ordinal) = ordinal else {
        return Ok(&CPU);
    };
    let mut gpus = GPUS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(gpu) = gpus.get(&ordinal) {
        return Ok(gpu);
    }
    let gpu = Box::leak(Box::new(Device::cuda(ordinal)?));
    Ok(gpus.entry(ordinal).or_insert(gpu))
}

fn exception(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidArgument => PyValueError::new_err(error.to_string()),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

#[pyfunction]
fn warm_up(py: Python, stream: RawStream) -> PyResult<()> {
    run(py, stream, |stream| {
        stream.refuse_if_capturing("warm_up")?;
        stream.device().warm_up()
    })
}
