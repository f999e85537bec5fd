//! Replays the launches of a pass that keeps coming back with the same arguments.
//!
//! A pass of a small layer is five launches or so, which cost the host more than they cost the GPU.
//! PyTorch's allocator gives each step of a training loop the same addresses, so after a few steps
//! the pass is captured, and from then on costs one launch of a CUDA graph.
//!
//! A pass may alternate between a few workspaces, since autograd's thread frees the last step's
//! tensors while the next step already allocates. So each workspace has a history of its own.
//!
//! A replay is right because a pass's launches are a function of its [`Key`] and of its workspace's
//! address. A pass reads no values on the host, takes no autotuner, and has no memory but its
//! arguments. So it does not matter which tensors have those addresses now.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use fp8_ops::{Backend, Graph, Stream, Workspace};
use pyo3::pyfunction;

use crate::call::{run_with_scratch, run_with_workspace};
use crate::error::{Result, restate};
use crate::tensor::Tensor;

/// A capture costs about as much as this many replays save.
const REPEATS: usize = 8;
/// Enough for the passes of the largest models. A full table is emptied.
const CAPACITY: usize = 2048;
/// The largest M × N × K whose launches the GPU may have to wait for.
const MOST_PRODUCTS: usize = 1 << 36;

static REPLAYS: AtomicUsize = AtomicUsize::new(0);

/// How many passes have been replayed. Tests need it, since a replay has the same results.
#[pyfunction]
pub fn count_replays() -> usize {
    REPLAYS.load(Ordering::Relaxed)
}

/// All that a pass's launches depend on, but for the address of its workspace.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(Vec<usize>);

impl Key {
    /// `None` if the pass of `rows` against `weight` gains nothing from a graph. `words` tell which
    /// pass it is, and `others` are the rest of its tensors.
    pub fn new(
        words: &[&str],
        [rows, weight]: [&Tensor; 2],
        others: &[Option<&Tensor>],
    ) -> Option<Self> {
        let leading = rows.shape.split_last()?.1;
        let mut sizes = leading.iter().chain(&weight.shape);
        let products = sizes.try_fold(1, |product: usize, &size| product.checked_mul(size))?;
        if rows.ordinal.is_none() || !(1..=MOST_PRODUCTS).contains(&products) {
            return None;
        }
        let mut key = Vec::with_capacity(96);
        for word in words {
            key.push(word.len());
            let pack = |bytes: &[u8]| bytes.iter().fold(0, |n, &byte| n << 8 | usize::from(byte));
            key.extend(word.as_bytes().chunks(size_of::<usize>()).map(pack));
        }
        for tensor in [Some(rows), Some(weight)].iter().chain(others) {
            key.push(tensor.map_or(0, |tensor| 1 + tensor.shape.len()));
            if let Some(tensor) = tensor {
                key.extend([tensor.address, tensor.ordinal?, tensor.dtype as usize]);
                key.extend(tensor.shape.iter().chain(&tensor.strides));
            }
        }
        Some(Self(key))
    }
}

/// The calls with one key and one workspace, all of which succeeded.
#[derive(Clone, Default)]
struct History {
    repeats: usize,
    graph: Option<Arc<Graph>>,
    backend: Option<Backend>,
}

#[derive(Default)]
struct Table {
    workspace_sizes: HashMap<Key, usize>,
    histories: HashMap<(Key, usize), History>,
}

fn table() -> MutexGuard<'static, Table> {
    static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `pass` on the device of `on`, with a workspace from PyTorch's allocator, or replays it.
pub fn run_pass<P: Send>(
    on: &Tensor,
    key: Option<Key>,
    pass: P,
    workspace_size: fn(&P) -> fp8_ops::Result<usize>,
    run: fn(P, &Stream, &mut Workspace) -> fp8_ops::Result<()>,
) -> Result<()> {
    let known = (key.as_ref()).and_then(|key| table().workspace_sizes.get(key).copied());
    let bytes = match known {
        Some(bytes) => bytes,
        None => workspace_size(&pass).map_err(|error| restate(on.op, error))?,
    };
    let Some(key) = key else {
        return run_with_workspace(on, bytes, |stream, workspace| run(pass, stream, workspace));
    };
    run_with_scratch(on, bytes, |stream, address, workspace| {
        // A replay cannot join a capture of PyTorch's, and dropping an old graph would spoil one.
        if !stream.may_synchronize()? {
            return run(pass, stream, workspace);
        }
        let key = (key, address);
        let mut history = table().histories.get(&key).cloned().unwrap_or_default();
        // A replay cannot update `last_backend`.
        if history.repeats < REPEATS || history.backend != Backend::last_used() {
            run(pass, stream, workspace)?;
        } else if let Some(graph) = &history.graph {
            REPLAYS.fetch_add(1, Ordering::Relaxed);
            return graph.launch(stream);
        } else {
            let captured = stream.device().capture(|own| run(pass, own, workspace))?;
            captured.launch(stream)?;
            history.graph = Some(Arc::new(captured));
        }
        (history.repeats, history.backend) = (history.repeats + 1, Backend::last_used());
        let mut table = table();
        if table.histories.len() >= CAPACITY && !table.histories.contains_key(&key) {
            *table = Table::default();
        }
        table.workspace_sizes.insert(key.0.clone(), bytes);
        table.histories.insert(key, history);
        Ok(())
    })
}
