//! Owned memory, and the streams that its free must wait for.

use std::alloc::{self, Layout};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::capture::refuse_during_capture;
use crate::error::error;
use crate::gpu::{Fill, Gpu, RawStream, User, lock};
use crate::tensor::OPERAND_ALIGNMENT;
use crate::{Device, Result};

/// One allocation, shared by its tensor and the graphs that use it.
pub(crate) struct Buffer {
    device: Device,
    data: *mut u8,
    layout: Layout,
    users: Mutex<Vec<User>>,
    /// The address of a stream that is in `users`, or 0. It lets most launches skip the lock.
    latest_user: AtomicUsize,
}

// SAFETY: the memory belongs to no thread, and the borrows of views govern access to it.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`; every other field is `Sync`.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Memory that is ready for use on any stream.
    pub fn new(op: &str, device: &Device, bytes: usize, fill: Fill) -> Result<Self> {
        let exhausted = || {
            error!(
                OutOfMemory, op => "out of memory: cannot allocate {bytes} bytes on {device}"
            )
        };
        // An empty tensor takes a byte, so that every buffer has an address to free.
        let layout = Layout::from_size_align(bytes.max(1), OPERAND_ALIGNMENT);
        let layout = layout.map_err(|_| exhausted())?;
        let data = match device.gpu() {
            Some(gpu) => {
                refuse_during_capture(op)?;
                gpu.allocator().allocate(layout.size(), fill)?
            }
            // SAFETY: the size is not zero.
            None => unsafe { alloc::alloc_zeroed(layout) },
        };
        if data.is_null() {
            return Err(exhausted());
        }
        Ok(Self {
            device: device.clone(),
            data,
            layout,
            users: Mutex::default(),
            latest_user: AtomicUsize::new(0),
        })
    }

    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    #[inline]
    pub fn data(&self) -> *mut u8 {
        self.data
    }

    /// Notes that `stream`, which was made through `device`, is about to use the buffer.
    #[inline]
    pub fn note_use(&self, device: &Device, stream: RawStream) {
        if self.latest_user.load(Ordering::Acquire) != stream.as_ptr().addr() {
            self.add_user(device, stream);
        }
    }

    fn add_user(&self, device: &Device, stream: RawStream) {
        let (Some(own), Some(owner)) = (self.device.gpu(), device.gpu()) else {
            return;
        };
        let mut users = lock(&self.users);
        let shared = stream.seen_from_any_thread();
        let is_default = stream == owner.default_stream();
        if is_default {
            follow_other_defaults(own, &users, stream);
        }
        if users.iter().all(|user| user.stream != shared) {
            let _owner = (!Arc::ptr_eq(own, owner)).then(|| Arc::clone(owner) as _);
            users.push(User {
                stream: shared,
                is_default,
                _owner,
            });
        }
        self.latest_user
            .store(stream.as_ptr().addr(), Ordering::Release);
    }

    /// Every stream that has used the buffer.
    pub fn streams(&self) -> Vec<RawStream> {
        lock(&self.users).iter().map(|user| user.stream).collect()
    }
}

/// Makes one default stream wait for the others among `users`.
///
/// Each `Device::cuda` call makes its own. But such devices are equal, and the allocating ops name
/// no stream, so ops that share a tensor must run in order as if there were only one.
fn follow_other_defaults(gpu: &Gpu, users: &[User], stream: RawStream) {
    let is_live = |stream| matches!(gpu.primary().is_capturing(stream), Ok(false));
    for user in users {
        if user.is_default && user.stream != stream && is_live(user.stream) && is_live(stream) {
            // If the driver has failed, the launch that follows says so.
            let _ = gpu.primary().order(user.stream, stream);
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let users = std::mem::take(&mut *lock(&self.users));
        match self.device.gpu() {
            // SAFETY: `gpu` allocated it, no view is left, and `users` has every stream it was on.
            Some(gpu) => unsafe { gpu.allocator().free(self.data, users) },
            // SAFETY: it was allocated with this layout, and no view is left.
            None => unsafe { alloc::dealloc(self.data, self.layout) },
        }
    }
}
