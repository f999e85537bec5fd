//! CUDA graphs that keep alive what they use.

use std::fmt;
use std::sync::{Arc, Mutex};

use crate::buffer::Buffer;
use crate::capture::{mark_thread, refuse_during_capture};
use crate::error::{ensure, in_op};
use crate::gpu::{Executable, lock};
use crate::{Device, Error, Result, Stream};

/// Ops recorded by [`Stream::capture`], which replay for the host cost of one launch.
///
/// It keeps alive the memory of every [`Tensor`](crate::Tensor) that those ops use. A replay reads
/// what the tensors hold at that time, scales included.
pub struct Graph {
    /// CUDA does not let two threads launch one graph at once.
    executable: Mutex<Executable>,
    buffers: Vec<Arc<Buffer>>,
    device: Device,
}

impl Device {
    /// [`Stream::capture`], for a closure that uses only this library.
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn capture(&self, record: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        self.default_stream().record("Device::capture", record)
    }
}

impl Stream {
    /// Records, without running them, the ops that `record` queues on the stream that it is given.
    ///
    /// Inside `record`, use the `_into` form of each op: allocation and host transfers are errors
    /// there. It may fail with any error type that [`Error`] converts to.
    ///
    /// If this stream comes from cudarc, it is the one that records, so the graph also holds the
    /// kernels that you launch on it. Give those tensors, through `as_cudarc`: a graph cannot keep
    /// cudarc's own slices alive. For any other stream a private one records, and other work carries
    /// on undisturbed.
    ///
    /// ```
    /// use fp8_core::{Graph, Stream, Tensor};
    ///
    /// type Error = Box<dyn std::error::Error>;
    ///
    /// fn record_copy(stream: &Stream, x: &Tensor, y: &mut Tensor) -> Result<Graph, Error> {
    ///     stream.device().warm_up()?;
    ///     stream.capture(|stream| Ok(x.view().copy_into(stream, y)?))
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// On the CPU, on a default stream of cudarc, inside another capture, and if `record` fails. The
    /// device and the stream stay usable.
    pub fn capture<E: From<Error>>(
        &self,
        record: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<Graph, E> {
        self.record("Stream::capture", record)
    }

    /// Runs `record` once under the rules of a [capture](Self::capture), on any device.
    ///
    /// The CPU runs each op at once, and refuses what a GPU could not record: allocation, host
    /// transfers, synchronization and another capture. So tests of graph code need no GPU. A GPU
    /// captures `record`, and launches the graph on this stream.
    ///
    /// The CPU cannot notice a value of the host's that a graph would freeze, or an op on another
    /// stream, which a graph would miss.
    ///
    /// ```
    /// use fp8_core::{DType, Device, Tensor};
    ///
    /// let cpu = Device::cpu();
    /// let x = Tensor::from_slice(&cpu, &[1.0f32, 2.0], [2])?;
    /// let mut y = Tensor::zeros(&cpu, DType::F32, [2])?;
    ///
    /// let stream = cpu.default_stream();
    /// stream.check_capture(|stream| x.view().copy_into(stream, &mut y))?;
    /// assert!(stream.check_capture(|_| y.copy_from_slice(&[3.0f32, 4.0])).is_err());
    /// assert_eq!(y.to_vec::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), fp8_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`capture`](Self::capture), except that the CPU is allowed.
    pub fn check_capture<E: From<Error>>(
        &self,
        record: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<(), E> {
        const OP: &str = "Stream::check_capture";
        if !self.device().is_cpu() {
            return Ok(self.record(OP, record)?.launch(self)?);
        }
        refuse_during_capture(OP, self.device())?;
        let _capturing = mark_thread(self.device());
        record(self)
    }

    fn record<E: From<Error>>(
        &self,
        op: &str,
        record: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<Graph, E> {
        // If `record` fails or panics, dropping the stream abandons the capture.
        let stream = self.begin_capture(op)?;
        let device = self.device().clone();
        let _capturing = mark_thread(&device);
        record(&stream)?;
        let gpu = device.gpu().expect("a capture begins only on a GPU");
        let executable = gpu.primary().end_capture(stream.raw());
        Ok(Graph {
            executable: Mutex::new(executable.map_err(in_op(op))?),
            buffers: stream.take_recorded(),
            device,
        })
    }
}

impl Graph {
    /// Queues one replay on `stream`. The graph may be dropped while that runs.
    ///
    /// # Errors
    ///
    /// If `stream` is on another device or is being captured, or the graph uses a slice of cudarc
    /// that is no longer borrowed.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        const OP: &str = "Graph::launch";
        ensure!(
            *stream.device() == self.device,
            OP, "stream" => "must be on the graph's device, {}, but it is on {}",
            self.device,
            stream.device()
        );
        stream.refuse_if_capturing(OP)?;
        let loans = Vec::from_iter(self.buffers.iter().filter_map(|buffer| buffer.loan()));
        ensure!(
            loans.iter().all(|is_lent| **is_lent),
            OP => "the graph uses a slice whose `Stream::borrow_cudarc` has returned; give the \
             slice to `Tensor::from_cudarc`, so that the graph can keep it alive"
        );
        self.buffers.iter().for_each(|buffer| stream.retain(buffer));
        lock(&self.executable).launch(stream.raw())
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
