//! The types of the GPU's interface, which exist with and without the `cuda` feature.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// What the C API reports about a GPU.
pub struct DeviceInfo {
    /// The properties that the planner takes.
    pub raw: fp8_sys::fp8_device_info,
    /// `major × 10 + minor`, such as 90 for Hopper.
    pub compute_capability: i32,
}

impl DeviceInfo {
    /// Whether the GPU is a Hopper, which has GEMM kernels of its own.
    #[inline]
    pub fn is_hopper(&self) -> bool {
        self.compute_capability / 10 == 9
    }
}

/// What new memory must hold. Host memory is zeroed either way, since Rust may read it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fill {
    Zeros,
    Anything,
}

/// The address of a `CUstream`. It is never 0: null is spelled as the legacy stream's handle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RawStream(usize);

impl RawStream {
    pub const LEGACY: Self = Self(1);
    const PER_THREAD: Self = Self(2);

    #[inline]
    pub fn new(raw: *mut c_void) -> Self {
        if raw.is_null() {
            Self::LEGACY
        } else {
            Self(raw.expose_provenance())
        }
    }

    #[inline]
    pub fn as_ptr(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// A handle through which any thread can wait for this stream. The per-thread handle names a
    /// different stream on each thread, so it becomes the legacy one, which waits for all of those.
    pub fn seen_from_any_thread(self) -> Self {
        if self == Self::PER_THREAD {
            Self::LEGACY
        } else {
            self
        }
    }
}

impl Default for RawStream {
    fn default() -> Self {
        Self::LEGACY
    }
}

/// A stream that has used a buffer.
pub(crate) struct User {
    pub stream: RawStream,
    pub role: Role,
    /// Whether the memory came to us on this stream, for whose work each new user must wait.
    pub is_source: bool,
    /// Keeps the stream alive, if the buffer's own `Device` does not.
    pub _owner: Option<Arc<dyn Send + Sync>>,
}

/// What decides whether two streams that share a buffer are ordered without being asked.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// The default stream of a `Device`.
    Default,
    Cudarc,
    Other,
}

impl Role {
    /// The allocating ops name no stream. So they must run in order on equal devices, although each
    /// `Device::cuda` call makes a default stream of its own, and in order with cudarc's streams,
    /// whose users are not used to ordering work themselves.
    pub fn is_ordered_with(self, other: Self) -> bool {
        let both = [self, other];
        both.contains(&Self::Default) && !both.contains(&Self::Other)
    }
}

/// A copy of `rows` runs of `row_bytes` bytes. Each end is a pointer and a pitch in bytes.
pub(crate) struct RowCopy {
    pub from: (*const u8, usize),
    pub to: (*mut u8, usize),
    pub rows: usize,
    pub row_bytes: usize,
}

impl RowCopy {
    /// The source and the destination of each row.
    pub fn each_row(&self) -> impl Iterator<Item = (*const u8, *mut u8)> {
        let ((from, from_pitch), (to, to_pitch)) = (self.from, self.to);
        (0..self.rows).map(move |i| {
            (
                from.wrapping_add(i * from_pitch),
                to.wrapping_add(i * to_pitch),
            )
        })
    }
}

/// Locks, poisoned or not: no update under our locks can be left half done.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
