//! Stream capture and graph launches.

use std::ptr;

use cudarc::driver::{result as cu, sys};

use super::primary::{Primary, failed, handle};
use crate::error::Result;
use crate::gpu::RawStream;

/// An instantiated graph.
pub(crate) struct Executable {
    primary: Primary,
    raw: sys::CUgraphExec,
}

// SAFETY: any one thread at a time may use a graph, and this type is not `Sync`.
unsafe impl Send for Executable {}

impl Primary {
    /// Makes the stream record until `end_capture` or `abandon_capture`.
    pub fn begin_capture(self, stream: RawStream) -> Result<()> {
        let _current = self.enter()?;
        // The stricter modes would fail this capture for what unrelated code does meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: a `RawStream` is a live stream of this context.
        unsafe { cu::stream::begin_capture(handle(stream), mode) }
            .map_err(failed("begin a capture"))
    }

    pub fn end_capture(self, stream: RawStream) -> Result<Executable> {
        let _current = self.enter()?;
        // SAFETY: the stream is from `begin_capture`.
        let graph = unsafe { cu::stream::end_capture(handle(stream)) };
        let graph = graph.map_err(failed("end a capture"))?;
        let mut raw = ptr::null_mut();
        // SAFETY: the graph is ours, and the executable does not refer to it.
        unsafe {
            let status = sys::cuGraphInstantiateWithFlags(&mut raw, graph, 0);
            let _ = cu::graph::destroy(graph);
            status.result().map_err(failed("instantiate a graph"))?;
        }
        Ok(Executable { primary: self, raw })
    }

    /// Ends the stream's capture, if that has not ended, and discards its graph.
    pub fn abandon_capture(self, stream: RawStream) {
        let _current = self.enter();
        if self.is_capturing(stream).unwrap_or(false) {
            // SAFETY: the stream is from `begin_capture`, and nothing else holds the graph.
            let _ = unsafe {
                cu::stream::end_capture(handle(stream)).and_then(|graph| cu::graph::destroy(graph))
            };
        }
    }
}

impl Executable {
    pub fn launch(&self, stream: RawStream) -> Result<()> {
        let _current = self.primary.enter()?;
        // SAFETY: both handles are live, and `Graph` keeps alive the memory that the graph uses.
        unsafe { cu::graph::launch(self.raw, handle(stream)) }.map_err(failed("launch a graph"))
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let _current = self.primary.enter();
        // SAFETY: the graph is ours. If it is running, the driver frees it when it ends.
        let _ = unsafe { cu::graph::exec_destroy(self.raw) };
    }
}
