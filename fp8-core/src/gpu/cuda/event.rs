//! Events: order between streams, and timing.

use cudarc::driver::result::{self as cu, DriverError};
use cudarc::driver::sys;

use super::primary::{Primary, failed, handle};
use crate::error::Result;
use crate::gpu::RawStream;

/// A point in a stream's work. The context must be current for as long as it lives.
struct Event(sys::CUevent);

impl Event {
    fn record(stream: RawStream, flags: sys::CUevent_flags) -> Result<Self, DriverError> {
        let event = Self(cu::event::create(flags)?);
        // SAFETY: the event is new, and a `RawStream` is a live stream of this context.
        unsafe { cu::event::record(event.0, handle(stream)) }?;
        Ok(event)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and a wait for it outlasts its handle.
        let _ = unsafe { cu::event::destroy(self.0) };
    }
}

impl Primary {
    /// Makes the later work of `then` wait for what `first` holds now. Neither is being captured.
    pub fn order(self, first: RawStream, then: RawStream) -> Result<()> {
        let _current = self.enter()?;
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        Event::record(first, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
            // SAFETY: the stream and the event are live.
            .and_then(|event| unsafe { cu::stream::wait_event(handle(then), event.0, flags) })
            .map_err(failed("order two streams"))
    }

    /// The microseconds that the work of each of `queue(0)` to `queue(spans - 1)` takes.
    pub fn time(
        self,
        stream: RawStream,
        spans: usize,
        queue: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let _current = self.enter()?;
        let mark = || {
            Event::record(stream, sys::CUevent_flags::CU_EVENT_DEFAULT)
                .map_err(failed("record an event"))
        };
        let mut marks = vec![mark()?];
        for span in 0..spans {
            queue(span)?;
            marks.push(mark()?);
        }
        self.synchronize(stream)?;
        let microseconds = |ends: &[Event]| {
            // SAFETY: both events are live, and the stream has passed them.
            let elapsed = unsafe { cu::event::elapsed(ends[0].0, ends[1].0) };
            Ok(elapsed.map_err(failed("time a stream's work"))? * 1e3)
        };
        marks.windows(2).map(microseconds).collect()
    }
}
