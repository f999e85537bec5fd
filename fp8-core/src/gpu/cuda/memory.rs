//! Stream-ordered allocation, and copies to and from the host.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Mutex;

use cudarc::driver::result::{self as cu, DriverError};
use cudarc::driver::sys;

use super::primary::{OwnedStream, Primary, failed, handle};
use crate::error::Result;
use crate::gpu::{Fill, RowCopy, User, lock};

/// Freed memory that the pool keeps, so that a loop of allocating ops does not map pages anew.
const CACHED_BYTES: u64 = 256 << 20;

/// The widest pitch that a 2-D copy takes.
const MAX_PITCH: usize = i32::MAX as usize;

const EXHAUSTED: DriverError = DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY);

pub struct Allocator {
    primary: Primary,
    /// Our own, since the settings of the default pool belong to the whole process.
    pool: sys::CUmemoryPool,
    capacity: usize,
    /// Allocations and host copies. It holds no kernels, so to wait for it is quick.
    transfers: OwnedStream,
    /// Frees. Before each, it waits for the streams that used the memory.
    frees: OwnedStream,
    /// Frees that must wait for a capture to end, since an event would be recorded into its graph.
    postponed: Mutex<Vec<(sys::CUdeviceptr, Vec<User>)>>,
}

impl Allocator {
    pub fn new(primary: Primary, ordinal: i32) -> Result<Self> {
        let _current = primary.enter()?;
        // SAFETY: the driver has just given us `device`.
        let capacity =
            cu::device::get(ordinal).and_then(|device| unsafe { cu::device::total_mem(device) });
        Ok(Self {
            primary,
            capacity: capacity.map_err(failed("query the size of memory"))?,
            transfers: OwnedStream::new(primary)?,
            frees: OwnedStream::new(primary)?,
            postponed: Mutex::default(),
            pool: create_pool(ordinal).map_err(failed("create a memory pool"))?,
        })
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        let _current = self.primary.enter();
        // SAFETY: the pool is ours. The driver keeps it until its queued frees have run.
        let _ = unsafe { cu::mem_pool::destroy(self.pool) };
    }
}

fn create_pool(ordinal: i32) -> Result<sys::CUmemoryPool, DriverError> {
    let mut zeroed = MaybeUninit::<sys::CUmemPoolProps>::zeroed();
    let props = zeroed.as_mut_ptr();
    let location = [
        sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32,
        ordinal,
    ];
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut cached = CACHED_BYTES;
    // SAFETY: zero is the default of the other properties. A location is two ints in every version
    // of CUDA, though the name of the second varies. The threshold is a u64.
    unsafe {
        (&raw mut (*props).allocType)
            .write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
        (&raw mut (*props).location)
            .cast::<[i32; 2]>()
            .write(location);
        let pool = cu::mem_pool::create(props)?;
        cu::mem_pool::set_attribute(pool, threshold, (&raw mut cached).cast())?;
        Ok(pool)
    }
}

impl Allocator {
    /// Memory that is ready for use on any stream, or null if there is too little.
    pub fn allocate(&self, bytes: usize, fill: Fill) -> Result<*mut u8> {
        let (pool, transfers) = (self.pool, self.transfers.raw);
        if bytes > self.capacity {
            return Ok(ptr::null_mut());
        }
        let _current = self.primary.enter()?;
        self.free_postponed();
        let stream = handle(transfers);
        // SAFETY: the pool and the stream are live.
        let attempt = || unsafe { cu::mem_pool::alloc_async(pool, bytes, stream) };
        let mut address = attempt();
        if address == Err(EXHAUSTED) {
            self.primary.synchronize(self.frees.raw)?;
            address = attempt();
        }
        if address == Err(EXHAUSTED) {
            return Ok(ptr::null_mut());
        }
        let address = address.map_err(failed("allocate"))?;
        if fill == Fill::Zeros {
            // SAFETY: this stream has just allocated those bytes.
            unsafe { cu::memset_d8_async(address, 0, bytes, stream) }
                .map_err(failed("zero memory"))?;
        }
        self.primary.synchronize(transfers)?;
        Ok(ptr::without_provenance_mut(address as usize))
    }

    /// Frees memory once the work that `users` hold now has run. It does not block.
    ///
    /// # Safety
    ///
    /// `data` is from `allocate` or from cudarc, no other stream has used it, and none will use it
    /// again.
    pub unsafe fn free(&self, data: *mut u8, users: Vec<User>) {
        lock(&self.postponed).push((data.addr() as sys::CUdeviceptr, users));
        self.free_postponed();
    }

    pub(super) fn free_postponed(&self) {
        let mut waiting = std::mem::take(&mut *lock(&self.postponed));
        // After a driver error the memory is leaked, which is safe where an early free is not.
        waiting.retain(|(address, users)| matches!(self.try_free(*address, users), Ok(false)));
        lock(&self.postponed).append(&mut waiting);
    }

    /// Queues a free and returns true, unless one of `users` is being captured.
    fn try_free(&self, address: sys::CUdeviceptr, users: &[User]) -> Result<bool> {
        let _current = self.primary.enter()?;
        let frees = self.frees.raw;
        for user in users {
            if self.primary.is_capturing(user.stream)? {
                return Ok(false);
            }
            self.primary.order(user.stream, frees)?;
        }
        // SAFETY: the caller of `free` gave the memory up, and `frees` now waits for all its users.
        unsafe { cu::free_async(address, handle(frees)) }.map_err(failed("free memory"))?;
        Ok(true)
    }

    /// Copies to, from or within the GPU, and waits for the copy.
    ///
    /// # Safety
    ///
    /// Both ends are valid for every row, and do not overlap.
    pub unsafe fn copy(&self, copy: &RowCopy) -> Result<()> {
        let _current = self.primary.enter()?;
        let stream = handle(self.transfers.raw);
        let (from_pitch, to_pitch) = (copy.from.1, copy.to.1);
        // SAFETY: the caller vouches for both ends, and the copy ends before this function does.
        let queued = unsafe {
            if copy.rows > 1 && from_pitch.max(to_pitch) <= MAX_PITCH {
                sys::cuMemcpy2DAsync_v2(&describe(copy), stream).result()
            } else {
                copy.each_row().try_for_each(|(from, to)| {
                    sys::cuMemcpyAsync(to as _, from as _, copy.row_bytes, stream).result()
                })
            }
        };
        self.primary.synchronize(self.transfers.raw)?;
        queued.map_err(failed("copy memory"))
    }
}

/// With unified addresses, the driver tells by itself which end is on the host.
fn describe(copy: &RowCopy) -> sys::CUDA_MEMCPY2D {
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: ptr::null(),
        srcDevice: copy.from.0 as _,
        srcArray: ptr::null_mut(),
        srcPitch: copy.from.1,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: ptr::null_mut(),
        dstDevice: copy.to.0 as _,
        dstArray: ptr::null_mut(),
        dstPitch: copy.to.1,
        WidthInBytes: copy.row_bytes,
        Height: copy.rows,
    }
}
