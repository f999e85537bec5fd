//! Eight threads, each on a stream of its own, run mixed ops and replay graphs on shared weights.
//!
//! Every result must have the same bits as when its op ran alone, and that run is checked against
//! the CPU. The process must end with no more device memory than it had after warming up.
//!
//! usage: stress [--seconds 60] [--cpu]

mod job;
#[cfg(feature = "cuda")]
mod memory;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fp8_ops::{Device, Graph, Stream, Workspace};
use fp8_tests::Random;

use job::{Case, Job, VARIANTS, WORKSPACE_BYTES, Weights};

const THREADS: u64 = 8;
/// The share of the time in which caches may fill.
const WARM_UP: f64 = 0.2;
/// How many jobs a thread queues before it waits for any.
const IN_FLIGHT: usize = 6;
/// One job in this many is dropped while it runs, and allocated and captured anew.
const RENEWAL: usize = 16;

#[derive(Default)]
struct Tally {
    launches: u64,
    replays: u64,
    renewals: u64,
}

/// A job, and its graph if the device has graphs.
struct Runner<'a> {
    job: Job<'a>,
    graph: Option<Graph>,
    variant: usize,
}

impl<'a> Runner<'a> {
    fn new(case: &'a Case, weights: &'a Weights, workspace: &mut Workspace) -> Result<Self> {
        let (mut job, device) = (Job::new(case.op, case.rows, weights)?, weights.device());
        let graph = (!device.is_cpu())
            .then(|| device.capture(|stream| job.queue(stream, workspace)))
            .transpose()?;
        Ok(Self {
            job,
            graph,
            variant: 0,
        })
    }
}

fn work(cases: &[Case], weights: &Weights, seed: u64, end: Instant) -> Result<Tally> {
    let (mut random, mut tally) = (Random::new(seed), Tally::default());
    let stream = Stream::new(weights.device())?;
    let mut workspace = Workspace::new(weights.device(), WORKSPACE_BYTES)?;
    let mut runners = (cases.iter())
        .map(|case| Runner::new(case, weights, &mut workspace))
        .collect::<Result<Vec<_>>>()?;
    loop {
        let mut queued = Vec::new();
        for _ in 0..IN_FLIGHT {
            let index = random.size(0..=cases.len() - 1);
            let (case, runner) = (&cases[index], &mut runners[index]);
            // A new input each time, so that a launch that did nothing leaves a wrong result.
            runner.variant = (runner.variant + 1) % VARIANTS;
            runner.job.load(&stream, &case.inputs[runner.variant])?;
            let replayed = match &runner.graph {
                Some(graph) if random.coin() => graph.launch(&stream).map(|()| true),
                _ => runner.job.queue(&stream, &mut workspace).map(|()| false),
            }?;
            tally.replays += u64::from(replayed);
            tally.launches += u64::from(!replayed);
            queued.retain(|&(earlier, _)| earlier != index);
            if random.size(1..=RENEWAL) == 1 {
                *runner = Runner::new(case, weights, &mut workspace)?;
                tally.renewals += 1;
            } else {
                queued.push((index, replayed));
            }
        }
        for (index, replayed) in queued {
            let (case, runner) = (&cases[index], &runners[index]);
            let how = if replayed { "replayed" } else { "launched" };
            (case.check(runner.variant, &runner.job)).with_context(|| format!("{case}, {how}"))?;
        }
        if Instant::now() >= end {
            return Ok(tally);
        }
    }
}

/// Runs all the threads for a while. They have freed all that they allocated when it returns.
fn phase(name: &str, cases: &[Case], weights: &Weights, seed: u64, time: Duration) -> Result<()> {
    let end = Instant::now() + time;
    let outcomes: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS)
            .map(|thread| scope.spawn(move || work(cases, weights, seed + thread, end)))
            .collect();
        let outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes
            .map(|outcome| outcome.expect("no op panics"))
            .collect()
    });
    let total = |count: fn(&Tally) -> u64| outcomes.iter().flatten().map(count).sum::<u64>();
    let failures = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    let failed = failures.inspect(|error| eprintln!("{error:#}")).count();
    ensure!(failed == 0, "{name}: {failed} of {THREADS} threads failed");
    println!(
        "{name}, {time:.1?}: {} launches, {} replays and {} renewals, all right",
        total(|tally| tally.launches),
        total(|tally| tally.replays),
        total(|tally| tally.renewals),
    );
    Ok(())
}

fn main() -> Result<()> {
    let mut args = pico_args::Arguments::from_env();
    let time = Duration::try_from_secs_f64(args.opt_value_from_str("--seconds")?.unwrap_or(60.0))?;
    let device = match args.contains("--cpu") {
        true => Device::cpu(),
        false => Device::cuda(0)?,
    };
    ensure!(
        args.finish().is_empty(),
        "usage: stress [--seconds 60] [--cpu]"
    );

    device.warm_up()?;
    let weights = Weights::new(&device)?;
    let cases = Case::all(&weights)?;
    println!(
        "{}: {THREADS} threads, {} cases",
        device.name(),
        cases.len()
    );
    phase("warm-up", &cases, &weights, 0, time.mul_f64(WARM_UP))?;
    let main_phase = || {
        phase(
            "stress",
            &cases,
            &weights,
            THREADS,
            time.mul_f64(1.0 - WARM_UP),
        )
    };
    #[cfg(feature = "cuda")]
    if !device.is_cpu() {
        return memory::must_not_grow(&device, main_phase);
    }
    main_phase()
}
