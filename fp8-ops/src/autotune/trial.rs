//! Times the routes of one call as a model would run them: back to back, from a graph, with weights
//! that are not in L2.

use fp8_core::plumbing::{Launch, device_info, new_output};
use fp8_core::{BatchRef, DType, ErrorKind, Granularity, Graph, Result, Stream, Tensor, TensorRef};

use super::benchmark::{self, Stage, Winner};
use crate::matmul::{Batch, Call, Operand, Outputs, Route, is_refusal};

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
    call: &'a Call<'a>,
    outputs: &'a Outputs<'a>,
    out: Tensor,
    out_scales: Option<Tensor>,
    copies_of_b: Vec<Tensor>,
}

impl<'a> Trial<'a> {
    /// Drops the `routes` that refuse the call, and times the rest, of which the first is the
    /// baseline. There is no winner if all refuse. The call's outputs are not touched.
    ///
    /// # Safety
    ///
    /// As for [`Route::launch`].
    pub unsafe fn run(
        stream: &'a Stream,
        call: &'a Call<'a>,
        outputs: &'a Outputs<'a>,
        routes: &mut Vec<Route>,
    ) -> Result<Option<Winner>> {
        let device = stream.device();
        let out = Tensor::zeros(device, call.problem.settings.out_dtype, call.shape)?;
        let scales_shape = Granularity::Group1x128.scales_shape(call.shape);
        let out_scales = outputs
            .scales
            .map(|_| Tensor::zeros(device, DType::F32, scales_shape));
        let mut trial = Self {
            stream,
            call,
            outputs,
            out,
            out_scales: out_scales.transpose()?,
            copies_of_b: Vec::new(),
        };
        trial.warm_up(routes)?;
        let Some(&baseline) = routes.get(benchmark::BASELINE) else {
            return Ok(None);
        };
        let launch_microseconds = trial.probe(baseline)?;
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
        // Use each copy equally often, or a replay would begin on weights that are still in L2.
        let launches = launches.next_multiple_of(trial.copies_of_b.len() + 1);
        let graph_microseconds = launch_microseconds * launches as f32;
        let final_replays = repeats_within(FINAL_TURN_MICROSECONDS, graph_microseconds);

        let graphs = routes.iter().map(|&route| trial.capture(route, launches));
        let graphs = graphs.collect::<Result<Vec<_>>>()?;
        let winner = benchmark::run(routes.len(), |stage, turns| {
            let replays = match stage {
                Stage::Screening => 1,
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
        Ok(benchmark::median(times))
    }

    /// Makes enough copies for `launches` to find their weights cold, or as many as memory allows.
    fn copy_b(&mut self, launches: usize) -> Result<()> {
        // A copy of any other batch would not have its layout.
        let Some(b) = self.call.b.storage.stacked() else {
            return Ok(());
        };
        let device = self.stream.device();
        let l2_bytes = device_info(device).map_or(0, |info| info.raw.l2_bytes as usize);
        let copies = (COLD_L2_MULTIPLE * l2_bytes).div_ceil(b.len());
        for _ in 1..copies.min(launches) {
            let mut copy = match new_output("autotune", device, b.dtype(), b.shape()) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => break,
                copy => copy?,
            };
            b.copy_into(self.stream, &mut copy)?;
            self.copies_of_b.push(copy);
        }
        Ok(())
    }

    fn capture(&self, route: Route, launches: usize) -> Result<Graph> {
        (self.stream.device()).capture(|stream| self.queue(stream, route, launches))
    }

    fn queue(&self, stream: &Stream, route: Route, launches: usize) -> Result<()> {
        let scales = self.outputs.scales.zip(self.out_scales.as_ref());
        let outputs = Outputs {
            out: in_place_of(&self.outputs.out, self.out.view()),
            scales: scales.map(|((batch, rule), own)| (in_place_of(&batch, own.view()), rule)),
            amax: None,
            ..*self.outputs
        };
        let b = &self.call.b.storage;
        let copies = self
            .copies_of_b
            .iter()
            .map(|copy| in_place_of(b, copy.view()));
        let weights = copies.chain([*b]).cycle().take(launches);
        let gpu = Launch::on(stream).expect("only a GPU is tuned");
        for storage in weights {
            let b = &Operand {
                storage,
                ..*self.call.b
            };
            let call = Call { b, ..*self.call };
            // SAFETY: the call is checked, and `out` and `b` have the shapes of those that they
            // replace. A graph replays only while the call lasts, and only on its stream.
            unsafe { route.launch(gpu, &call, &outputs) }?;
        }
        Ok(())
    }
}

/// `tensor`, which has the shape of `original`, as the same kind of batch.
fn in_place_of<'a>(original: &Batch, tensor: TensorRef<'a>) -> Batch<'a> {
    match original.count {
        Some(_) => BatchRef::from(tensor).into(),
        None => Batch::shared(tensor),
    }
}
