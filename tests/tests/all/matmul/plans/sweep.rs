//! Forces each plan in turn on one problem. The CPU has no plans, and runs the problem once.

use std::collections::{BTreeMap, HashSet};

use fp8_ops::{
    DType, Device, Granularity, MatmulOptions, MatmulProblem, Plan, Result, Tensor, TensorMut,
    Workspace, scaled_mm_amax_into,
};
use fp8_tests::matmul::{Data, FORMAT_PAIRS, Frame, MODES, Mismatch, Routing, Spec, round_to};
use fp8_tests::{Random, download, upload};

type Outcomes = Vec<(&'static str, Option<Mismatch>)>;

/// That of FP8 output. It keeps the results exact, and lets the largest of them saturate.
const MULTIPLIER: f32 = 0.75;

/// Which of the plans run.
#[derive(Clone, Copy, Debug)]
pub enum Share {
    /// One in this many of each kernel's plans, and at least one.
    OfEachKernel(usize),
    /// One in this many of all plans, which skips kernels. It is few enough for compute-sanitizer.
    Sample(usize),
}

impl Share {
    pub const ALL: Self = Self::OfEachKernel(1);

    fn of(self, mut plans: Vec<Plan>) -> Vec<Plan> {
        // The kind, two dtypes, the mode, the tile and the schedule. Under swap-AB the tile has
        // another name, so a kernel is forced both ways.
        let kernel = |plan: &Plan| plan.name().split('_').take(6);
        plans.sort_by_key(|plan| plan.name());
        match self {
            Self::Sample(step) => plans.into_iter().step_by(step).collect(),
            Self::OfEachKernel(step) => {
                let kernels = plans.chunk_by(|a, b| kernel(a).eq(kernel(b)));
                // Each kernel starts at another of its plans, so that together they have all kinds.
                let chosen = kernels.enumerate().flat_map(|(start, plans)| {
                    let from_start = plans.iter().cycle().skip(start);
                    from_start.take(plans.len()).step_by(step)
                });
                chosen.copied().collect()
            }
        }
    }
}

/// One problem to force plans on, in each pair of formats and each mode.
#[derive(Clone, Debug)]
pub struct Sweep {
    pub spec: Spec,
    pub routing: Option<Routing>,
    /// FP8 output has a multiplier, and in `scaled_mm` an amax too.
    pub out: DType,
    pub add_to_output: bool,
    pub sm_limit: usize,
    /// Whether only the plans that split K run.
    pub only_split_k: bool,
    pub share: Share,
}

impl Sweep {
    pub fn new(sizes: [usize; 3], out: DType, share: Share) -> Self {
        Self {
            spec: Spec::new(sizes, Data::Integers),
            routing: None,
            out,
            add_to_output: false,
            sm_limit: 0,
            only_split_k: false,
            share,
        }
    }

    pub fn sparse(mut self) -> Self {
        self.spec.sparse = true;
        self
    }

    pub fn scaled(mut self, granularities: [Granularity; 2]) -> Self {
        self.spec.granularities = granularities;
        self
    }

    pub fn weight_only(mut self, activations: DType) -> Self {
        self.spec.activations = Some(activations);
        self
    }

    /// Each persistent block then runs several tiles.
    pub fn on_sms(mut self, sm_limit: usize) -> Self {
        self.sm_limit = sm_limit;
        self
    }

    pub fn split_k(mut self) -> Self {
        self.only_split_k = true;
        self
    }

    pub fn adding(mut self, add_to_output: bool) -> Self {
        self.add_to_output = add_to_output;
        self
    }

    pub fn run(self, device: &Device) -> Result<()> {
        let mut outcomes = Outcomes::new();
        let [m, n, _] = self.spec.sizes;
        // Unquantized activations have no FP8 format, so only the weight's varies.
        let is_weight_only = self.spec.activations.is_some();
        let pairs = if is_weight_only { 2 } else { 4 };
        let has_amax = self.is_fp8() && !is_weight_only && !self.spec.sparse;
        for &formats in &FORMAT_PAIRS[..pairs] {
            let spec = Spec {
                formats,
                ..self.spec
            };
            if let Some(routing) = &self.routing {
                let case = spec.routed(routing.clone()).on(device);
                let subject = Subject {
                    out_sizes: case.out_sizes(),
                    results: case.answers().rounded(DType::F32),
                    options: case.options(self.out),
                    problem: &|sizes, options| case.problem(sizes, options),
                    run: &|options, out| case.run_into(options, out).map(|()| None),
                };
                self.force_plans(device, &subject, &mut outcomes)?;
            } else {
                let case = spec.on(device);
                let subject = Subject {
                    out_sizes: [m, n],
                    results: case.rounded(DType::F32),
                    options: case.options(self.out),
                    problem: &|sizes, options| case.problem(sizes, options),
                    run: &|options, out| {
                        if !has_amax {
                            return case.run_into(options, out).map(|()| None);
                        }
                        let (stream, none) = (device.default_stream(), &mut Workspace::default());
                        let mut amax = upload(device, &[f32::MAX], DType::F32, [1]);
                        scaled_mm_amax_into(
                            &stream, &case.a, &case.b, options, out, &mut amax, none,
                        )?;
                        stream.synchronize().map(|()| Some(amax))
                    },
                };
                self.force_plans(device, &subject, &mut outcomes)?;
            }
        }
        assert!(!outcomes.is_empty());
        let all_right = outcomes.iter().all(|(_, mismatch)| mismatch.is_none());
        assert!(
            all_right,
            "{self:?}; the output starts at column {}\n{}",
            self.margin(),
            report(&outcomes)
        );
        Ok(())
    }

    fn is_fp8(&self) -> bool {
        self.out.format().is_some()
    }

    /// The columns of NaN on each side of the output. They keep its rows aligned to 16 bytes.
    fn margin(&self) -> usize {
        if self.is_fp8() { 16 } else { 8 }
    }

    /// What the output holds before the GEMM, and after it.
    fn contents(&self, results: &[f32]) -> [Vec<f32>; 2] {
        let multiplier = if self.is_fp8() { MULTIPLIER } else { 1.0 };
        let mut after = Vec::from_iter(results.iter().map(|result| result * multiplier));
        let mut before = vec![f32::NAN; results.len()];
        if self.add_to_output {
            before = Random::new(1).integers(results.len(), -100..=100);
            // A row that belongs to no group has no result, and stays as it was.
            for (after, before) in after.iter_mut().zip(&before) {
                *after = if after.is_nan() {
                    *before
                } else {
                    *after + before
                };
            }
        }
        [before, round_to(self.out, &after)]
    }

    fn force_plans(
        &self,
        device: &Device,
        subject: &Subject,
        outcomes: &mut Outcomes,
    ) -> Result<()> {
        let frame = Frame::new(subject.out_sizes, self.margin(), self.margin());
        let [before, after] = self.contents(&subject.results);
        let (initial, expected) = (
            frame.upload(device, &before, self.out),
            frame.around(&after),
        );
        let largest = (subject.results.iter()).fold(0.0, |largest, x| x.abs().max(largest));
        let mut whole = initial.to_device(device)?;

        let multiplier = self
            .is_fp8()
            .then(|| upload(device, &[MULTIPLIER], DType::F32, [1]));
        let options = (multiplier.iter()).fold(subject.options, MatmulOptions::result_multiplier);
        let options = options
            .add_to_output(self.add_to_output)
            .sm_limit(self.sm_limit);
        for (name, options) in self.variants(device, subject, options)? {
            initial
                .view()
                .copy_into(&device.default_stream(), &mut whole)?;
            // After a fault in a kernel, no other plan can run.
            let amax = (subject.run)(&options, frame.view_mut(&mut whole))
                .unwrap_or_else(|error| panic!("{name}: {error}\n{self:?}\n{}", report(outcomes)));
            let mismatch = Mismatch::exact(&download(&whole), &expected, frame.width)
                .or_else(|| Mismatch::exact(&download(&amax?), &[largest], 1));
            outcomes.push((name, mismatch));
        }
        Ok(())
    }

    /// The options that force each chosen plan, with its name.
    fn variants<'a>(
        &self,
        device: &Device,
        subject: &Subject,
        options: MatmulOptions<'a>,
    ) -> Result<Vec<(&'static str, MatmulOptions<'a>)>> {
        if device.is_cpu() {
            return Ok(vec![("cpu", options)]);
        }
        let mut variants = Vec::new();
        // Some plans serve both modes.
        let mut seen = HashSet::new();
        for options in MODES.map(|mode| options.accumulation(mode)) {
            // The problem's own candidates, and those that are listed only for many tiles.
            let mut plans = Vec::new();
            for sizes in [self.spec.sizes, [16384; 3]] {
                plans.extend((subject.problem)(sizes, &options).plans(device)?);
            }
            plans.retain(|plan| !self.only_split_k || plan.name().contains("_split"));
            assert!(!plans.is_empty(), "{self:?} has no plan: {options:?}");
            plans.retain(|&plan| seen.insert(plan));
            let chosen = self.share.of(plans).into_iter();
            variants.extend(chosen.map(|plan| (plan.name(), options.plan(plan))));
        }
        Ok(variants)
    }
}

/// A plain, a batched or a grouped case.
struct Subject<'a> {
    out_sizes: [usize; 2],
    /// The exact product, with the bias.
    results: Vec<f32>,
    options: MatmulOptions<'a>,
    problem: &'a dyn Fn([usize; 3], &MatmulOptions) -> MatmulProblem,
    /// Returns the amax, if the GEMM writes one.
    run: &'a dyn Fn(&MatmulOptions, TensorMut) -> Result<Option<Tensor>>,
}

/// An even sample of the failures, and the share that failed for each word of the plans' names.
fn report(outcomes: &[(&str, Option<Mismatch>)]) -> String {
    const MAX_LINES: usize = 24;
    let mut by_word = BTreeMap::<&str, (usize, usize)>::new();
    let mut failures = Vec::new();
    for (plan, mismatch) in outcomes {
        failures.extend(
            mismatch
                .as_ref()
                .map(|mismatch| format!("{plan}: {mismatch}\n")),
        );
        for word in plan.split('_').collect::<HashSet<_>>() {
            let (failed, run) = by_word.entry(word).or_default();
            (*failed, *run) = (*failed + usize::from(mismatch.is_some()), *run + 1);
        }
    }
    let shares: Vec<String> = by_word
        .iter()
        .map(|(word, (failed, run))| format!("{word} {failed}/{run}"))
        .collect();
    let spread: String = failures
        .iter()
        .step_by(failures.len() / MAX_LINES + 1)
        .cloned()
        .collect();
    format!(
        "{} of {} plans failed: {}\n{spread}",
        failures.len(),
        outcomes.len(),
        shares.join(", ")
    )
}
