//! What surrounds every op: its device, its stream, its scratch memory and the interpreter's lock.

use std::sync::OnceLock;
use std::{mem, process, ptr};

use fp8_ops::{Stream, Workspace};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};

use crate::error::{Result, restate};
use crate::tensor::{Object, Op, Tensor};
use crate::torch;

/// Runs `op` on PyTorch's current stream of the device of `on`, while other Python threads go on.
pub fn run<T: Send>(
    on: &Tensor,
    op: impl FnOnce(&Stream) -> fp8_ops::Result<T> + Send,
) -> Result<T> {
    let py = on.object.py();
    let handle = match on.ordinal {
        Some(ordinal) => torch::current_stream(py, ordinal)?,
        None => {
            replace_pool_after_fork();
            0
        }
    };
    // SAFETY: PyTorch's streams are of the primary context, and last as long as the process.
    let stream = unsafe { Stream::from_raw(on.device, ptr::with_exposed_provenance_mut(handle)) };
    py.detach(|| op(&stream))
        .map_err(|error| restate(on.op, error))
}

/// The child of a fork, such as a `DataLoader`'s worker, lacks the threads of rayon's pool, and
/// work given to them would wait for ever. So in a child, each calling thread becomes a pool of
/// one.
fn replace_pool_after_fork() {
    static FIRST_USER: OnceLock<u32> = OnceLock::new();
    let is_forked = *FIRST_USER.get_or_init(process::id) != process::id();
    if is_forked && rayon::current_thread_index().is_none() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1);
        mem::forget(pool.use_current_thread().build());
    }
}

/// `like.new_empty(shape, dtype=dtype)`. On the current GPU it goes around the dispatcher, as
/// compiled code does, which takes a third of the time.
#[pyfunction]
pub fn empty<'py>(
    like: &Object<'py>,
    shape: Object<'py>,
    dtype: &Object<'py>,
) -> Result<Object<'py>> {
    let py = like.py();
    if !torch::is_plain_on_current_gpu(like)? {
        let keywords = [(intern!(py, "dtype"), dtype)].into_py_dict(py)?;
        return Ok(like.call_method(intern!(py, "new_empty"), (shape,), Some(&keywords))?);
    }
    let sizes: Vec<usize> = shape.extract()?;
    let (mut strides, mut stride) = (sizes.clone(), 1usize);
    for entry in strides.iter_mut().rev() {
        (*entry, stride) = (stride, stride.saturating_mul((*entry).max(1)));
    }
    let (sizes, strides) = (PyTuple::new(py, sizes)?, PyTuple::new(py, strides)?);
    Ok(torch::empty_strided(py)?.call1((sizes, strides, dtype))?)
}

/// A vector of `bytes` u8 from PyTorch's allocator, on the device of `on`.
pub fn new_bytes<'py>(on: &Tensor<'py>, bytes: usize) -> Result<Object<'py>> {
    let py = on.object.py();
    empty(
        &on.object,
        PyTuple::new(py, [bytes])?.into_any(),
        torch::byte_dtype(py)?,
    )
}

/// As [`run`], with a workspace of `bytes` from PyTorch's allocator.
pub fn run_with_workspace(
    on: &Tensor,
    bytes: usize,
    op: impl FnOnce(&Stream, &mut Workspace) -> fp8_ops::Result<()> + Send,
) -> Result<()> {
    run_with_scratch(on, bytes, |stream, _, workspace| op(stream, workspace))
}

/// As [`run_with_workspace`], for an `op` that also takes the workspace's address.
pub fn run_with_scratch(
    on: &Tensor,
    bytes: usize,
    op: impl FnOnce(&Stream, usize, &mut Workspace) -> fp8_ops::Result<()> + Send,
) -> Result<()> {
    if bytes == 0 {
        return run(on, |stream| op(stream, 0, &mut Workspace::default()));
    }
    let py = on.object.py();
    let run_at = |address| {
        let data = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the memory is ours alone and outlives the call. After that, PyTorch reuses it
        // only for later work on the same stream.
        let mut workspace = unsafe { Workspace::from_raw_parts(on.device, data, bytes) }?;
        run(on, |stream| op(stream, address, &mut workspace))
    };
    match on.ordinal {
        // A tensor costs the host more than a launch, but bare memory is only for the current GPU.
        Some(ordinal) if torch::current_gpu(py)? == ordinal => {
            let address = torch::allocate(py, ordinal, bytes)?;
            let outcome = run_at(address);
            torch::free(py, address)?;
            outcome
        }
        _ => {
            let memory = new_bytes(on, bytes)?;
            run_at(memory.call_method0(intern!(py, "data_ptr"))?.extract()?)
        }
    }
}

#[pyfunction]
pub fn warm_up(on: Object) -> Result<()> {
    run(&Op("warm_up").tensor("device", on)?, |stream| {
        // This refuses a capture of PyTorch's, which the device would not know of.
        stream.synchronize()?;
        stream.device().warm_up()
    })
}
