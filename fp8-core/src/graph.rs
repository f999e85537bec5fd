//! CUDA graphs that keep alive what they use.

use std::fmt;
use std::sync::{Arc, Mutex};

use crate::buffer::Buffer;
use crate::capture::{CapturingThread, refuse_during_capture};
use crate::error::{ensure, error};
use crate::gpu::{Executable, RawStream, lock};
use crate::{Device, Result, Stream};

/// Ops recorded by [`Device::capture`], which replay for the host cost of one launch.
///
/// It keeps alive the memory of every [`Tensor`](crate::Tensor) that those ops use. A replay reads
/// what the tensors hold at that time, scales included.
pub struct Graph {
    /// CUDA does not let two threads launch one graph at once.
    replay: Mutex<Replay>,
    buffers: Vec<Arc<Buffer>>,
    device: Device,
}

struct Replay {
    executable: Executable,
    /// The buffers already know of this stream, so a launch on it need not visit them.
    latest_stream: Option<RawStream>,
}

impl Device {
    /// Records, without running them, the ops that `record` queues on the stream that it is given.
    ///
    /// That stream is private, so other streams and threads carry on undisturbed. Inside `record`,
    /// use the `_into` form of each op: allocation and host transfers are errors there.
    ///
    /// ```no_run
    /// # use fp8_core::{Device, Result, Stream};
    /// # fn decode_step(stream: &Stream) -> Result<()> { Ok(()) }
    /// let gpu = Device::cuda(0)?;
    /// gpu.warm_up()?;
    /// let graph = gpu.capture(|stream| decode_step(stream))?;
    /// graph.launch(&gpu.default_stream())?;
    /// # Ok::<(), fp8_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// On the CPU, inside another capture, and if `record` fails. The device stays usable.
    pub fn capture(&self, record: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        const OP: &str = "Device::capture";
        let gpu = self.gpu();
        let gpu = gpu.ok_or_else(|| error!(Unsupported, OP => "graphs need a GPU, not the cpu"))?;
        refuse_during_capture(OP)?;

        // If `record` fails or panics, dropping the stream abandons the capture.
        let stream = Stream::for_capture(self, gpu.primary().begin_capture()?);
        let _capturing = CapturingThread::mark();
        record(&stream)?;
        let executable = gpu.primary().end_capture(stream.raw())?;
        Ok(Graph {
            replay: Mutex::new(Replay {
                executable,
                latest_stream: None,
            }),
            buffers: stream.take_recorded(),
            device: self.clone(),
        })
    }
}

impl Graph {
    /// Queues one replay on `stream`. The graph may be dropped while that runs.
    ///
    /// # Errors
    ///
    /// If `stream` is on another device or is being captured.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        const OP: &str = "Graph::launch";
        ensure!(
            *stream.device() == self.device,
            OP, "stream" => "must be on the graph's device, {}, but it is on {}",
            self.device,
            stream.device()
        );
        stream.refuse_if_capturing(OP)?;
        let mut replay = lock(&self.replay);
        if replay.latest_stream.replace(stream.raw()) != Some(stream.raw()) {
            self.buffers.iter().for_each(|buffer| stream.retain(buffer));
        }
        replay.executable.launch(stream.raw())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Graph({} buffers on {})",
            self.buffers.len(),
            self.device
        )
    }
}
