//! Whether this thread is recording a graph.

use std::cell::Cell;

use crate::error::{Result, error};

thread_local! {
    static CAPTURING: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as inside `Device::capture`, until it is dropped.
pub(crate) struct CapturingThread;

impl CapturingThread {
    pub fn mark() -> Self {
        CAPTURING.set(true);
        Self
    }
}

impl Drop for CapturingThread {
    fn drop(&mut self) {
        CAPTURING.set(false);
    }
}

/// Whether this thread is inside `Device::capture`.
pub(crate) fn thread_is_capturing() -> bool {
    CAPTURING.get()
}

/// Guards what cannot be recorded. It would run at once, and silently be missing from replays.
pub(crate) fn refuse_during_capture(op: &str) -> Result<()> {
    if thread_is_capturing() {
        return Err(error!(
            Unsupported,
            op => "not allowed during capture; allocate and copy first, and record `_into` ops"
        ));
    }
    Ok(())
}
