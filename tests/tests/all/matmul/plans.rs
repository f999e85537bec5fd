//! Every plan, forced on ragged shapes, so that no kernel ships unrun.

use std::collections::{BTreeMap, HashSet};

use fp8_ops::{
    Accumulation, DType, Device, ErrorKind, MatmulOptions, MatmulProblem, Plan, Result, Tensor,
    bf16, f16, scaled_mm,
};
use fp8_tests::matmul::{Case, Data, FORMAT_PAIRS, Frame, MODES, Mismatch, Spec};
use fp8_tests::{assert_error, download, on_gpu};

on_gpu!(
    large_sweep_with_bulk_stores,
    large_sweep_with_f32_output,
    large_sweep_with_an_odd_width,
    large_sweep_within_one_tile,
    large_sweep_on_few_sms_with_bulk_stores,
    large_sweep_on_few_sms_with_an_odd_width,
    a_sample_of_plans,
    large_sparse_sweep_with_bulk_stores,
    large_sparse_sweep_with_an_odd_width,
    large_sparse_sweep_within_one_tile,
    large_sparse_sweep_on_few_sms,
    a_sample_of_sparse_plans,
    a_forced_plan_is_reported_or_refused,
);

/// Ten steps of K, the last one partial: enough for the deepest split.
const DEEP: usize = 1168;
/// The same, for a K that must be a multiple of 32.
const SPARSE_DEEP: usize = 1184;

/// One problem to force plans on.
#[derive(Clone, Copy, Debug)]
struct Sweep {
    sizes: [usize; 3],
    out: DType,
    sparse: bool,
    sm_limit: usize,
    /// Every `step`th plan runs.
    step: usize,
}

impl Sweep {
    fn new(sizes: [usize; 3], out: DType) -> Self {
        Self {
            sizes,
            out,
            sparse: false,
            sm_limit: 0,
            step: 1,
        }
    }

    fn sparse(sizes: [usize; 3], out: DType) -> Self {
        Self {
            sparse: true,
            ..Self::new(sizes, out)
        }
    }

    fn run(self, device: &Device) -> Result<()> {
        let mut outcomes = Vec::new();
        for formats in FORMAT_PAIRS {
            let case = Spec {
                formats,
                sparse: self.sparse,
                ..Spec::new(self.sizes, Data::Integers)
            }
            .on(device);
            let frame = Frame::new([self.sizes[0], self.sizes[1]], 8, 8);
            let expected = frame.around(&case.rounded(self.out));
            let mut whole = frame.blank(device, self.out);
            for mode in MODES {
                let options = case
                    .options(self.out)
                    .accumulation(mode)
                    .sm_limit(self.sm_limit);
                for plan in self.plans(&case, &options)?.into_iter().step_by(self.step) {
                    fill_with_nan(&mut whole)?;
                    // After a fault in a kernel, no other plan can run.
                    case.run_into(&options.plan(plan), frame.view_mut(&mut whole))
                        .unwrap_or_else(|error| {
                            panic!("{plan}: {error}\n{self:?}\n{}", report(&outcomes))
                        });
                    outcomes.push((
                        plan,
                        Mismatch::exact(&download(&whole), &expected, frame.width),
                    ));
                }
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

    /// The problem's own candidates, and those that are listed only when there are many tiles.
    fn plans(&self, case: &Case, options: &MatmulOptions) -> Result<Vec<Plan>> {
        let mut plans = Vec::new();
        for sizes in [self.sizes, [16384; 3]] {
            plans.extend(case.problem(sizes, options).plans(case.a.device())?);
        }
        let mut seen = HashSet::new();
        plans.retain(|&plan| seen.insert(plan));
        plans.sort_by_key(|plan| plan.name());
        Ok(plans)
    }
}

fn fill_with_nan(tensor: &mut Tensor) -> Result<()> {
    match tensor.dtype() {
        DType::F16 => tensor.copy_from_slice(&vec![f16::NAN; tensor.len()]),
        DType::BF16 => tensor.copy_from_slice(&vec![bf16::NAN; tensor.len()]),
        _ => tensor.copy_from_slice(&vec![f32::NAN; tensor.len()]),
    }
}

/// A spread of the failures, and the share that failed for each word of the plans' names.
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

fn large_sweep_with_bulk_stores(device: &Device) -> Result<()> {
    Sweep::new([333, 408, DEEP], DType::BF16).run(device)
}

fn large_sweep_with_f32_output(device: &Device) -> Result<()> {
    Sweep::new([301, 280, DEEP], DType::F32).run(device)
}

fn large_sweep_with_an_odd_width(device: &Device) -> Result<()> {
    Sweep::new([270, 275, DEEP], DType::BF16).run(device)
}

/// Most blocks of a cluster lie outside the output, and K is too short to split.
fn large_sweep_within_one_tile(device: &Device) -> Result<()> {
    Sweep::new([3, 24, 48], DType::F16).run(device)
}

/// Each persistent block runs several tiles, and its pipeline wraps in the middle of one.
fn large_sweep_on_few_sms_with_bulk_stores(device: &Device) -> Result<()> {
    Sweep {
        sm_limit: 8,
        ..Sweep::new([777, 1032, 336], DType::BF16)
    }
    .run(device)
}

fn large_sweep_on_few_sms_with_an_odd_width(device: &Device) -> Result<()> {
    Sweep {
        sm_limit: 8,
        ..Sweep::new([650, 901, 336], DType::BF16)
    }
    .run(device)
}

/// Few enough for compute-sanitizer.
fn a_sample_of_plans(device: &Device) -> Result<()> {
    Sweep {
        step: 61,
        ..Sweep::new([141, 168, DEEP], DType::F16)
    }
    .run(device)?;
    Sweep {
        step: 67,
        ..Sweep::new([141, 167, DEEP], DType::F32)
    }
    .run(device)
}

fn large_sparse_sweep_with_bulk_stores(device: &Device) -> Result<()> {
    Sweep::sparse([333, 408, SPARSE_DEEP], DType::BF16).run(device)
}

fn large_sparse_sweep_with_an_odd_width(device: &Device) -> Result<()> {
    Sweep::sparse([270, 275, SPARSE_DEEP], DType::F32).run(device)
}

fn large_sparse_sweep_within_one_tile(device: &Device) -> Result<()> {
    Sweep::sparse([3, 24, 32], DType::F16).run(device)
}

fn large_sparse_sweep_on_few_sms(device: &Device) -> Result<()> {
    Sweep {
        sm_limit: 8,
        ..Sweep::sparse([521, 776, 352], DType::BF16)
    }
    .run(device)
}

fn a_sample_of_sparse_plans(device: &Device) -> Result<()> {
    Sweep {
        step: 37,
        ..Sweep::sparse([141, 168, SPARSE_DEEP], DType::F16)
    }
    .run(device)?;
    Sweep {
        step: 41,
        ..Sweep::sparse([141, 167, SPARSE_DEEP], DType::F32)
    }
    .run(device)
}

fn a_forced_plan_is_reported_or_refused(device: &Device) -> Result<()> {
    let case = Spec::new([16, 64, 64], Data::Integers).on(device);
    let options = case.options(DType::F32);
    let problem = |options: MatmulOptions| MatmulProblem::of(&case.a, &case.b, &options);
    let plans = problem(options)?.plans(device)?;
    let last = plans[plans.len() - 1];
    assert_eq!(problem(options)?.plan(device)?, Some(plans[0]));
    assert_eq!(problem(options.plan(last))?.plan(device)?, Some(last));
    assert_eq!(Plan::from_name(last.name())?, last);

    let other_mode = options.plan(last).accumulation(Accumulation::Fast);
    assert_error(
        scaled_mm(&case.a, &case.b, &other_mode),
        ErrorKind::InvalidArgument,
        &["scaled_mm: ", last.name(), "accumulation"],
    );
    case.check(&options.plan(last));
    Ok(())
}
