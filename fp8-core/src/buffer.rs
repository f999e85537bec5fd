//! Owned memory, and the streams that its free must wait for.

use std::alloc::{self, Layout};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use crate::capture::refuse_during_capture;
use crate::error::error;
use crate::gpu::{Fill, Gpu, RawStream, Role, User, lock};
use crate::tensor::OPERAND_ALIGNMENT;
use crate::{Device, Result, Stream};

/// One allocation, shared by its tensor and the graphs that use it.
pub(crate) struct Buffer {
    device: Device,
    data: *mut u8,
    /// Only memory on the CPU needs it, to be freed.
    layout: Layout,
    users: Mutex<Vec<User>>,
    /// The address of a stream that is in `users`, or 0. It lets most launches skip the lock.
    latest_user: AtomicUsize,
    tenure: Tenure,
}

/// Whose the memory is.
#[cfg_attr(not(feature = "cudarc-0_19"), expect(dead_code))]
pub(crate) enum Tenure {
    /// The buffer's, which frees it.
    Owned,
    /// The caller's. The flag says whether it is still lent to us.
    Borrowed(RwLock<bool>),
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
        refuse_during_capture(op, device)?;
        let data = match device.gpu() {
            Some(gpu) => gpu.allocator().allocate(layout.size(), fill)?,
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
            tenure: Tenure::Owned,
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

    /// Notes that `stream` is about to use the buffer.
    #[inline]
    pub fn note_use(&self, stream: &Stream) {
        if self.latest_user.load(Ordering::Acquire) != stream.as_raw().addr() {
            self.add_user(stream);
        }
    }

    fn add_user(&self, stream: &Stream) {
        let (Some(own), Some(gpu)) = (self.device.gpu(), stream.device().gpu()) else {
            return;
        };
        let (mut users, mut user) = (lock(&self.users), stream.as_user());
        let is_new = users.iter().all(|earlier| earlier.stream != user.stream);
        let must_follow = |earlier: &&User| {
            (is_new && earlier.is_source) || user.role.is_ordered_with(earlier.role)
        };
        for earlier in users.iter().filter(must_follow) {
            follow(own, earlier.stream, stream.raw());
        }
        if is_new {
            if user.role != Role::Cudarc && !Arc::ptr_eq(own, gpu) {
                user._owner = Some(Arc::clone(gpu) as _);
            }
            users.push(user);
        }
        self.latest_user
            .store(stream.as_raw().addr(), Ordering::Release);
    }

    /// Every stream that has used the buffer.
    pub fn streams(&self) -> Vec<RawStream> {
        lock(&self.users).iter().map(|user| user.stream).collect()
    }

    /// For borrowed memory, whether it is still lent. That cannot change while the result lives.
    pub fn loan(&self) -> Option<RwLockReadGuard<'_, bool>> {
        match &self.tenure {
            Tenure::Owned => None,
            Tenure::Borrowed(lent) => Some(lent.read().unwrap_or_else(PoisonError::into_inner)),
        }
    }
}

#[cfg(feature = "cudarc-0_19")]
impl Buffer {
    /// Memory from cudarc, which is ready once the work that `source` holds now has run.
    ///
    /// # Safety
    ///
    /// `data` is memory of the stream's GPU. If it is owned, nothing else will use or free it. If it
    /// is borrowed, it stays allocated until `end_loan`.
    pub unsafe fn adopt(data: *mut u8, source: &Stream, tenure: Tenure) -> Self {
        let user = User {
            is_source: true,
            ..source.as_user()
        };
        Self {
            device: source.device().clone(),
            data,
            layout: Layout::new::<u8>(),
            users: Mutex::new(vec![user]),
            latest_user: AtomicUsize::new(0),
            tenure,
        }
    }

    /// Refuses later launches of the graphs that hold this memory, and waits for those under way.
    pub fn end_loan(&self) {
        if let Tenure::Borrowed(lent) = &self.tenure {
            *lent.write().unwrap_or_else(PoisonError::into_inner) = false;
        }
    }

    /// Gives up the memory, which the caller must then free.
    pub fn disown(mut self) -> *mut u8 {
        self.tenure = Tenure::Borrowed(RwLock::new(false));
        self.data
    }
}

/// Makes `then` wait for `first`, unless either is being captured.
fn follow(gpu: &Gpu, first: RawStream, then: RawStream) {
    let is_live = |stream| matches!(gpu.primary().is_capturing(stream), Ok(false));
    if first != then && is_live(first) && is_live(then) {
        // If the driver has failed, the launch that follows says so.
        let _ = gpu.primary().order(first, then);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Tenure::Owned = self.tenure else { return };
        let users = std::mem::take(&mut *lock(&self.users));
        match self.device.gpu() {
            // SAFETY: it is ours to free, no view is left, and `users` has every stream it was on.
            Some(gpu) => unsafe { gpu.allocator().free(self.data, users) },
            // SAFETY: it was allocated with this layout, and no view is left.
            None => unsafe { alloc::dealloc(self.data, self.layout) },
        }
    }
}
