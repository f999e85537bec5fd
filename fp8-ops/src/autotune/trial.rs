//! Times the routes of one call as a model would run them: back to back, from a graph, with weights
//! that are not in L2.

use fp8_core::plumbing::{Launch, device_info};
use fp8_core::{BatchRef, ErrorKind, Graph, Result, Stream, Tensor};

use super::race::{self, Stage, Winner};
use crate::MatmulCall;
use crate::matmul::{Outputs, Route, is_refusal};

/// A graph runs about this long, so that its own launch hardly counts.
const GRAPH_MICROSECONDS: f32 = 400.0;
/// A turn in the final replays its graph for about this long.
const FINAL_TURN_MICROSECONDS: f32 = 1200.0;
/// Bounds the cost of capturing a graph of the smallest GEMMs.
const MAX_LAUNCHES: usize = 64;
/// Weights are cold once this many times the size of L2 has been read since their last use.
const COLD_L2_MULTIPLE: usize = 3;
/// The median of this many single launches sizes the graphs.
const PROBES: usize = 3;

/// A checked call, and the scratch memory that stands in for its output and its weights.
pub(super) struct Trial<'a> {
    stream: &'a Stream,
    call: &'a MatmulCall<'a>,
    outputs: &'a Outputs<'a>,
    out: Tensor,
    copies_of_b: Vec<Tensor>,
}

impl<'a> Trial<'a> {
    /// Drops the `routes` that refuse the call, and races the rest, of which the first is the
    /// incumbent. There is no winner if all refuse. The call's outputs are not touched.
    ///
    /// # Safety
    ///
    /// As for [`MatmulCall::launch`].
    pub unsafe fn run(
        stream: &'a Stream,
        call: &'a MatmulCall<'a>,
        outputs: &'a Outputs<'a>,
        routes: &mut Vec<Route>,
    ) -> Result<Option<Winner>> {
        let mut trial = Self {
            stream,
            call,
            outputs,
            out: Tensor::zeros(
                stream.device(),
                call.options.out_dtype(),
                outputs.out.shape(),
            )?,
            copies_of_b: Vec::new(),
        };
        trial.warm_up(routes)?;
        let Some(&incumbent) = routes.get(race::INCUMBENT) else {
            return Ok(None);
        };
        let launch_microseconds = trial.probe(incumbent)?;
        let repeats_within = |microseconds: f32, each: f32| {
            ((microseconds / each).round() as usize).clamp(1, MAX_LAUNCHES)
        };
        let launches = repeats_within(GRAPH_MICROSECONDS, launch_microseconds);
        trial.copy_b(launches)?;
        // A copy may have another stride, for which a vendor needs another kernel.
        trial.warm_up(routes)?;
        if routes.is_empty() {
            return Ok(None);
        }
        // Whole laps, or a replay would begin on weights that the one before it has just read.
        let launches = launches.next_multiple_of(trial.copies_of_b.len() + 1);
        let graph_microseconds = launch_microseconds * launches as f32;
        let final_replays = repeats_within(FINAL_TURN_MICROSECONDS, graph_microseconds);

        let graphs = routes.iter().map(|&route| trial.capture(route, launches));
        let graphs = graphs.collect::<Result<Vec<_>>>()?;
        let winner = race::run(routes.len(), |stage, turns| {
            let replays = match stage {
                Stage::Heat => 1,
                Stage::Final => final_replays,
            };
            stream.time(turns.len(), |turn| {
                (0..replays).try_for_each(|_| graphs[turns[turn]].launch(stream))
            })
        });
        winner.map(Some)
    }

    /// Runs each vendor once on each copy of the weights, as a capture needs, or else drops it.
    fn warm_up(&self, routes: &mut Vec<Route>) -> Result<()> {
        for route in std::mem::take(routes) {
            let launches = match route {
                Route::Vendor(_) => self.copies_of_b.len() + 1,
                Route::Kernels(_) | Route::Reference => 0,
            };
            match self.queue(self.stream, route, launches) {
                Err(error) if is_refusal(&error) => {}
                outcome => outcome.map(|()| routes.push(route))?,
            }
        }
        Ok(())
    }

    /// Roughly the microseconds of one launch. It leaves the stream idle.
    fn probe(&self, route: Route) -> Result<f32> {
        let graph = self.capture(route, 1)?;
        let times = self.stream.time(PROBES, |_| graph.launch(self.stream))?;
        Ok(race::median(times))
    }

    /// Makes enough copies for `launches` to find their weights cold, or as many as memory allows.
    fn copy_b(&mut self, launches: usize) -> Result<()> {
        // A copy of any other batch would not have its layout.
        let Some(b) = self.call.b.storage.stacked() else {
            return Ok(());
        };
        let l2_bytes = device_info(self.stream.device()).map_or(0, |info| info.l2_bytes as usize);
        let lap = (COLD_L2_MULTIPLE * l2_bytes).div_ceil(b.len());
        for _ in 1..lap.min(launches) {
            match b.duplicate(self.stream) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => break,
                copy => self.copies_of_b.push(copy?),
            }
        }
        Ok(())
    }

    fn capture(&self, route: Route, launches: usize) -> Result<Graph> {
        (self.stream.device()).capture(|stream| self.queue(stream, route, launches))
    }

    fn queue(&self, stream: &Stream, route: Route, launches: usize) -> Result<()> {
        let outputs = Outputs {
            out: in_place_of(&self.outputs.out, &self.out),
            amax: None,
            ..*self.outputs
        };
        let b = &self.call.b.storage;
        let copies = self.copies_of_b.iter().map(|copy| in_place_of(b, copy));
        let weights = copies.chain([*b]).cycle().take(launches);
        let gpu = Launch::on(stream).expect("only a GPU is tuned");
        let mut call = *self.call;
        for b in weights {
            call.b.storage = b;
            // SAFETY: the call is checked, and `out` and `b` have the shapes of those that they
            // replace. A graph replays only while the call lasts, and only on its stream.
            unsafe { call.launch(gpu, &outputs, route) }?;
        }
        Ok(())
    }
}

/// `tensor`, which has the shape of `original`, as the same kind of batch.
fn in_place_of<'a>(original: &BatchRef, tensor: &'a Tensor) -> BatchRef<'a> {
    match original.count() {
        Some(_) => tensor.into(),
        None => BatchRef::shared(tensor.view()),
    }
}
