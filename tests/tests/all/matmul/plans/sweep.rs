//! Forces each plan in turn on one problem.

use std::collections::{BTreeMap, HashSet};

use fp8_ops::{
    DType, Device, Granularity, MatmulOptions, MatmulProblem, Plan, Result, Tensor, TensorMut,
    bf16, f16,
};
use fp8_tests::download;
use fp8_tests::matmul::{Data, FORMAT_PAIRS, Frame, MODES, Mismatch, Routing, Spec};

type Outcomes = Vec<(Plan, Option<Mismatch>)>;

/// One problem to force plans on, in each pair of formats and each mode.
#[derive(Clone, Debug)]
pub struct Sweep {
    pub spec: Spec,
    pub routing: Option<Routing>,
    pub out: DType,
    pub sm_limit: usize,
    /// Every `step`th plan runs.
    pub step: usize,
}

impl Sweep {
    pub fn new(sizes: [usize; 3], out: DType) -> Self {
        Self {
            spec: Spec::new(sizes, Data::Integers),
            routing: None,
            out,
            sm_limit: 0,
            step: 1,
        }
    }

    pub fn sparse(sizes: [usize; 3], out: DType) -> Self {
        let mut sweep = Self::new(sizes, out);
        sweep.spec.sparse = true;
        sweep
    }

    pub fn scaled(mut self, granularities: [Granularity; 2]) -> Self {
        self.spec.granularities = granularities;
        self
    }

    pub fn weight_only(mut self, activations: DType) -> Self {
        self.spec.activations = Some(activations);
        self
    }

    pub fn run(self, device: &Device) -> Result<()> {
        let mut outcomes = Outcomes::new();
        let [m, n, _] = self.spec.sizes;
        // Unquantized activations have no FP8 format, so only the weight's varies.
        let pairs = if self.spec.activations.is_some() {
            2
        } else {
            4
        };
        for &formats in &FORMAT_PAIRS[..pairs] {
            let spec = Spec {
                formats,
                ..self.spec
            };
            if let Some(routing) = &self.routing {
                let case = spec.routed(routing.clone()).on(device);
                let subject = Subject {
                    out_sizes: case.out_sizes(),
                    expected: case.answers().rounded(self.out),
                    options: case.options(self.out),
                    problem: &|sizes, options| case.problem(sizes, options),
                    run: &|options, out| case.run_into(options, out),
                };
                self.force_plans(device, &subject, &mut outcomes)?;
            } else {
                let case = spec.on(device);
                let subject = Subject {
                    out_sizes: [m, n],
                    expected: case.rounded(self.out),
                    options: case.options(self.out),
                    problem: &|sizes, options| case.problem(sizes, options),
                    run: &|options, out| case.run_into(options, out),
                };
                self.force_plans(device, &subject, &mut outcomes)?;
            }
        }
        assert!(!outcomes.is_empty());
        let all_right = outcomes.iter().all(|(_, mismatch)| mismatch.is_none());
        assert!(
            all_right,
            "{self:?}; the output starts at column 8\n{}",
            report(&outcomes)
        );
        Ok(())
    }

    fn force_plans(
        &self,
        device: &Device,
        subject: &Subject,
        outcomes: &mut Outcomes,
    ) -> Result<()> {
        let frame = Frame::new(subject.out_sizes, 8, 8);
        let expected = frame.around(&subject.expected);
        let mut whole = frame.blank(device, self.out);
        // Some plans serve both modes.
        let mut seen = HashSet::new();
        for mode in MODES {
            let options = subject.options.accumulation(mode).sm_limit(self.sm_limit);
            // The problem's own candidates, and those that are listed only for many tiles.
            let mut plans = Vec::new();
            for sizes in [self.spec.sizes, [16384; 3]] {
                plans.extend((subject.problem)(sizes, &options).plans(device)?);
            }
            assert!(!plans.is_empty(), "{self:?} has no plan: {options:?}");
            plans.retain(|&plan| seen.insert(plan));
            plans.sort_by_key(|plan| plan.name());
            for plan in plans.into_iter().step_by(self.step) {
                fill_with_nan(&mut whole)?;
                // After a fault in a kernel, no other plan can run.
                (subject.run)(&options.plan(plan), frame.view_mut(&mut whole)).unwrap_or_else(
                    |error| panic!("{plan}: {error}\n{self:?}\n{}", report(outcomes)),
                );
                outcomes.push((
                    plan,
                    Mismatch::exact(&download(&whole), &expected, frame.width),
                ));
            }
        }
        Ok(())
    }
}

/// A plain, a batched or a grouped case.
struct Subject<'a> {
    out_sizes: [usize; 2],
    expected: Vec<f32>,
    options: MatmulOptions<'a>,
    problem: &'a dyn Fn([usize; 3], &MatmulOptions) -> MatmulProblem,
    run: &'a dyn Fn(&MatmulOptions, TensorMut) -> Result<()>,
}

fn fill_with_nan(tensor: &mut Tensor) -> Result<()> {
    match tensor.dtype() {
        DType::F16 => tensor.copy_from_slice(&vec![f16::NAN; tensor.len()]),
        DType::BF16 => tensor.copy_from_slice(&vec![bf16::NAN; tensor.len()]),
        _ => tensor.copy_from_slice(&vec![f32::NAN; tensor.len()]),
    }
}

/// An even sample of the failures, and the share that failed for each word of the plans' names.
fn report(outcomes: &[(Plan, Option<Mismatch>)]) -> String {
    const MAX_LINES: usize = 24;
    let mut by_word = BTreeMap::<&str, (usize, usize)>::new();
    let mut failures = Vec::new();
    for (plan, mismatch) in outcomes {
        failures.extend(
            mismatch
                .as_ref()
                .map(|mismatch| format!("{plan}: {mismatch}\n")),
        );
        for word in plan.name().split('_').collect::<HashSet<_>>() {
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
