//! Whether this thread is recording a graph, or checking on the CPU that it could.

use std::cell::Cell;

use crate::Device;
use crate::error::{Result, error};

#[derive(Clone, Copy, PartialEq)]
enum Capturing {
    Nothing,
    /// Any GPU. Work on the CPU is then free of the rules.
    Gpu,
    Cpu,
}

thread_local! {
    static CAPTURING: Cell<Capturing> = const { Cell::new(Capturing::Nothing) };
}

/// Restores the thread's earlier state when it is dropped.
struct Restore(Capturing);

impl Drop for Restore {
    fn drop(&mut self) {
        CAPTURING.set(self.0);
    }
}

/// Marks this thread as inside a capture on `device`, until the result is dropped.
pub(crate) fn mark_thread(device: &Device) -> impl Sized + use<> {
    Restore(CAPTURING.replace(match device.is_cpu() {
        true => Capturing::Cpu,
        false => Capturing::Gpu,
    }))
}

/// Lets the CPU path of an op allocate tensors where its kernel needs none, until the result is
/// dropped. `Stream::check_capture` would otherwise blame the caller for them.
#[must_use]
pub fn emulating() -> impl Sized {
    let earlier = CAPTURING.get();
    if earlier == Capturing::Cpu {
        CAPTURING.set(Capturing::Nothing);
    }
    Restore(earlier)
}

/// Whether this thread is inside a capture whose rules hold for `device`.
pub(crate) fn thread_is_capturing(device: &Device) -> bool {
    match CAPTURING.get() {
        Capturing::Nothing => false,
        Capturing::Gpu => !device.is_cpu(),
        Capturing::Cpu => true,
    }
}

/// Guards what cannot be recorded. It would run at once, and silently be missing from replays.
pub(crate) fn refuse_during_capture(op: &str, device: &Device) -> Result<()> {
    if thread_is_capturing(device) {
        return Err(error!(
            Unsupported,
            op => "not allowed during capture; allocate and copy first, and record `_into` ops"
        ));
    }
    Ok(())
}
