//! Queues of work.

use std::collections::HashMap;
use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, Mutex};

use crate::buffer::Buffer;
use crate::capture::{refuse_during_capture, thread_is_capturing};
use crate::error::{ensure, error};
use crate::gpu::{RawStream, Role, User, lock};
use crate::{Device, Result};

/// A queue of work on one device.
///
/// Work on one stream runs in order. Work on two is unordered until [`Stream::wait_for`] orders
/// it. On the CPU every op has finished when it returns, so streams have no effect there.
pub struct Stream {
    device: Device,
    raw: RawStream,
    origin: Origin,
    /// The `CudaStream` that owns `raw`, if it comes from cudarc.
    pub(crate) cudarc: Option<CudarcStream>,
}

#[cfg(feature = "cudarc-0_19")]
type CudarcStream = Arc<cudarc::driver::CudaStream>;
#[cfg(not(feature = "cudarc-0_19"))]
type CudarcStream = Arc<std::convert::Infallible>;

enum Origin {
    /// The device's default stream, or the caller's.
    Borrowed,
    /// From the device's pool, to which it returns when it is dropped.
    Pooled,
    /// Lent to the closure of a capture. `Stream` is not `Clone`, so it cannot escape.
    /// It holds the buffers that the capture has used so far, by address.
    Capture(Mutex<HashMap<usize, Arc<Buffer>>>),
}

impl Device {
    /// The stream that the allocating form of each op runs on.
    ///
    /// Clones of this device share it. Each call of [`Device::cuda`] makes its own, but ops on two
    /// that share a [`Tensor`](crate::Tensor) still run in order. It is not CUDA's legacy default
    /// stream, and does not synchronize with that one.
    pub fn default_stream(&self) -> Stream {
        let raw = self.gpu().map(|gpu| gpu.default_stream());
        Stream::of(self, raw.unwrap_or_default(), Origin::Borrowed)
    }
}

impl Stream {
    /// A stream of its own, which can run beside the device's others.
    ///
    /// # Errors
    ///
    /// If CUDA cannot create one.
    pub fn new(device: &Device) -> Result<Self> {
        let raw = device.gpu().map(|gpu| gpu.lend_stream()).transpose()?;
        Ok(Self::of(device, raw.unwrap_or_default(), Origin::Pooled))
    }

    /// Wraps a `cudaStream_t` or `CUstream`, at no more cost than cloning the device.
    ///
    /// Null is the legacy default stream. On the CPU, `raw` is ignored.
    ///
    /// # Safety
    ///
    /// - `raw` is a stream of the device's primary context.
    /// - It outlives the result, and every [`Tensor`](crate::Tensor) that is used on it along with
    ///   the [`Graph`](crate::Graph)s that hold one: the free of that memory waits for the stream.
    /// - If the caller captures the stream, all that the captured ops use outlives the runs of that
    ///   graph, and the capture does not begin while another thread drops or reads such a tensor.
    pub unsafe fn from_raw(device: &Device, raw: *mut c_void) -> Self {
        Self::of(device, RawStream::new(raw), Origin::Borrowed)
    }

    /// Begins a capture, which is abandoned if the result is dropped before it ends.
    ///
    /// A stream of cudarc records by itself, so that its owner's launches are recorded too. Any
    /// other may be shared with work that must carry on, so a new stream records for it.
    pub(crate) fn begin_capture(&self, op: &str) -> Result<Self> {
        let gpu = self.device.gpu();
        let gpu = gpu.ok_or_else(|| {
            error!(
                Unsupported,
                op => "graphs need a GPU, not the cpu; `Stream::check_capture` checks their rules \
                 there"
            )
        })?;
        refuse_during_capture(op, &self.device)?;
        let raw = match self.cudarc {
            Some(_) => {
                ensure!(
                    self.raw.seen_from_any_thread() != RawStream::LEGACY,
                    op => "cannot capture a default stream of cudarc; make one with \
                     `CudaContext::new_stream`"
                );
                self.refuse_if_capturing(op)?;
                self.raw
            }
            None => gpu.primary().create_stream()?,
        };
        let mut stream = Self::of(&self.device, raw, Origin::Capture(Mutex::default()));
        stream.cudarc.clone_from(&self.cudarc);
        gpu.primary().begin_capture(raw)?;
        Ok(stream)
    }

    fn of(device: &Device, raw: RawStream, origin: Origin) -> Self {
        let device = device.clone();
        Self {
            device,
            raw,
            origin,
            cudarc: None,
        }
    }

    /// The device that this stream runs on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The `CUstream`, for the caller's own kernels. It means nothing on the CPU.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.as_ptr()
    }

    /// Blocks until the work queued so far has finished.
    ///
    /// # Errors
    ///
    /// If the stream is being captured, or its work failed.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_if_capturing("Stream::synchronize")?;
        (self.device.gpu()).map_or(Ok(()), |gpu| gpu.primary().synchronize(self.raw))
    }

    /// Makes this stream's later work wait for what is queued on `other` now. It does not block.
    ///
    /// # Errors
    ///
    /// If the streams are on different devices, or either is being captured.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        const OP: &str = "Stream::wait_for";
        ensure!(
            self.device == other.device,
            OP => "both streams must be on one device, but this is on {} and `other` on {}",
            self.device,
            other.device
        );
        self.refuse_if_capturing(OP)?;
        other.refuse_if_capturing(OP)?;
        (self.device.gpu()).map_or(Ok(()), |gpu| gpu.primary().order(other.raw, self.raw))
    }

    /// Whether the stream is being captured, by us or by its owner. It asks the driver.
    fn is_capturing(&self) -> Result<bool> {
        match self.device.gpu() {
            Some(gpu) => gpu.primary().is_capturing(self.raw),
            None => Ok(thread_is_capturing(&self.device)),
        }
    }

    pub(crate) fn refuse_if_capturing(&self, op: &str) -> Result<()> {
        match self.is_capturing()? {
            true => Err(error!(Unsupported, op => "not allowed on a stream during its capture")),
            false => Ok(()),
        }
    }

    /// Safe code can capture a stream of cudarc into a graph that would not keep our tensors alive.
    #[inline]
    pub(crate) fn refuse_if_cudarc_captures(&self, op: &str) -> Result<()> {
        let is_exposed = self.cudarc.is_some() && !matches!(self.origin, Origin::Capture(_));
        if is_exposed && self.is_capturing()? {
            return Err(error!(
                Unsupported,
                op, "stream" => "is being captured into a graph that would not keep its tensors \
                 alive; record with `Stream::capture`, on the stream that it gives its closure"
            ));
        }
        Ok(())
    }

    /// Whether an op could allocate and wait for this stream now. It asks the driver.
    #[doc(hidden)]
    pub fn may_synchronize(&self) -> Result<bool> {
        Ok(!thread_is_capturing(&self.device) && !self.is_capturing()?)
    }

    /// The microseconds that a GPU spends on what each of `queue(0)` to `queue(spans - 1)` puts on
    /// this stream. It synchronizes once, at the end.
    #[doc(hidden)]
    pub fn time(
        &self,
        spans: usize,
        mut queue: impl FnMut(usize) -> Result<()>,
    ) -> Result<Vec<f32>> {
        const OP: &str = "Stream::time";
        let gpu = self.device.gpu();
        let gpu = gpu.ok_or_else(|| error!(Unsupported, OP => "events need a GPU, not the cpu"))?;
        self.refuse_if_capturing(OP)?;
        gpu.primary().time(self.raw, spans, &mut queue)
    }

    /// Keeps `buffer` from being freed before the work that is about to be queued has run.
    #[inline]
    pub(crate) fn retain(&self, buffer: &Arc<Buffer>) {
        match &self.origin {
            Origin::Capture(used) => {
                lock(used).insert(Arc::as_ptr(buffer).addr(), Arc::clone(buffer));
            }
            Origin::Borrowed | Origin::Pooled => buffer.note_use(self),
        }
    }

    /// The stream as a buffer remembers it.
    pub(crate) fn as_user(&self) -> User {
        let default = self.device.gpu().map(|gpu| gpu.default_stream());
        User {
            stream: self.raw.seen_from_any_thread(),
            role: match self.cudarc {
                Some(_) => Role::Cudarc,
                None if default == Some(self.raw) => Role::Default,
                None => Role::Other,
            },
            is_source: false,
            _owner: self.cudarc.clone().map(|stream| stream as _),
        }
    }

    pub(crate) fn raw(&self) -> RawStream {
        self.raw
    }

    /// Takes the buffers that were used during the capture.
    pub(crate) fn take_recorded(&self) -> Vec<Arc<Buffer>> {
        match &self.origin {
            Origin::Capture(used) => lock(used).drain().map(|(_, buffer)| buffer).collect(),
            Origin::Borrowed | Origin::Pooled => Vec::new(),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        match (self.device.gpu(), &self.origin) {
            (Some(gpu), Origin::Pooled) => gpu.take_back_stream(self.raw),
            (Some(gpu), Origin::Capture(_)) => {
                gpu.primary().abandon_capture(self.raw);
                if self.cudarc.is_none() {
                    gpu.primary().destroy_stream(self.raw);
                }
            }
            _ => {}
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:p} on {})", self.as_raw(), self.device)
    }
}
