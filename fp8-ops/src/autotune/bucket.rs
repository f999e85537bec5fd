//! Buckets of M: the problems that share one choice.

use std::fmt;

use fp8_core::{Device, Granularity, Result};

use crate::matmul::{Accumulation, Backend, Batching, Call, Kind, MatmulProblem, Plan, Settings};

/// No tile is narrower, so all smaller M run alike.
const FIRST_BUCKET: usize = 8;
/// Buckets double until they span this many values of M.
const MIN_STEP: usize = 32;
/// From there on, this many share each doubling of M, since a few more rows can cost a whole wave.
const BUCKETS_PER_DOUBLING: usize = 4;
/// How many plans are timed.
const MAX_CANDIDATES: usize = 32;

/// Problems that differ only a little in M. It holds the one with the largest M.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub(super) struct Bucket {
    problem: MatmulProblem,
    /// Present if the choice is among back ends and not plans: the speed of a vendor depends on it.
    scales: Option<Scales>,
}

/// The finest scales of a call.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
enum Scales {
    Tensor,
    Batch,
    Row,
}

impl Bucket {
    /// `None` if there is no plan to choose.
    pub fn of(problem: &MatmulProblem) -> Option<Self> {
        let ([m, n, k], settings) = (problem.sizes, problem.settings);
        if problem.sizes.contains(&0)
            || problem.batching.count() == Some(0)
            || settings.plan.is_some()
            || !settings.allows_our_kernels()
        {
            return None;
        }
        let problem = MatmulProblem {
            // The size that follows the count of tokens is the one to round.
            sizes: match problem.batching {
                Batching::AlongK(_) => [m, n, largest_m(k)?],
                _ => [largest_m(m)?, n, k],
            },
            settings: Settings {
                backend: Backend::Cutlass,
                pad_k: false,
                tuner_times_vendors: false,
                ..settings
            },
            ..*problem
        };
        Some(Self {
            problem,
            scales: None,
        })
    }

    /// The bucket in which the back ends are compared for `call`. `None` if no vendor is to be
    /// timed.
    pub fn of_backends(call: &Call) -> Option<Self> {
        let problem = call.problem;
        let is_for_vendors = problem.kind == Kind::Scaled
            && !problem.needs_our_kernels()
            && problem.blocks.is_none()
            && call.groups.is_none();
        if !problem.settings.times_vendors() || !is_for_vendors {
            return None;
        }
        let both = [call.a.scales?, call.b.scales?];
        let scales = if both.iter().any(|scales| scales.first.len() > 1) {
            Scales::Row
        } else if both.iter().any(|scales| scales.stride > 0) {
            Scales::Batch
        } else {
            Scales::Tensor
        };
        Some(Self {
            scales: Some(scales),
            ..Self::of(&problem)?
        })
    }

    pub fn is_of_backends(self) -> bool {
        self.scales.is_some()
    }

    /// The plans that serve every M of the bucket.
    ///
    /// Only a plan's count of tiles depends on M, and only too many can rule it out, as under an SM
    /// limit. So those that serve the largest M serve all.
    pub fn plans(self, device: &Device) -> Vec<Plan> {
        self.problem.plans(device).unwrap_or_default()
    }

    /// The planner's choice for `problem`, then the likeliest alternatives that serve the whole
    /// bucket.
    pub fn candidates(self, device: &Device, problem: &MatmulProblem) -> Result<Vec<Plan>> {
        Ok(shortlist(problem.plans(device)?, &self.plans(device)))
    }
}

fn shortlist<T: PartialEq>(ranked: Vec<T>, allowed: &[T]) -> Vec<T> {
    let mut ranked = ranked.into_iter();
    let planned = ranked.next().into_iter();
    let alternatives = ranked.filter(|plan| allowed.contains(plan));
    planned.chain(alternatives).take(MAX_CANDIDATES).collect()
}

fn largest_m(m: usize) -> Option<usize> {
    let power = m.max(FIRST_BUCKET).checked_next_power_of_two()?;
    let step = (power / 2 / BUCKETS_PER_DOUBLING).max(MIN_STEP);
    Some(m.next_multiple_of(step).min(power))
}

/// The bucket's key in the cache file.
impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([m, n, k], [a, b]) = (self.problem.sizes, self.problem.dtypes);
        let Settings {
            out_dtype,
            accumulation,
            add_to_output,
            batch_invariant,
            pdl,
            sm_limit,
            // These are the same in every bucket.
            backend: _,
            pad_k: _,
            plan: _,
            tuner_times_vendors: _,
        } = self.problem.settings;
        match self.problem.batching {
            Batching::AlongK(_) => write!(f, "n={n} k<={k} m={m}")?,
            _ => write!(f, "n={n} k={k} m<={m}")?,
        }
        write!(f, " a={a} b={b} out={out_dtype}")?;
        if let Some([Some(rows), Some(cols)]) = self.problem.blocks.map(Granularity::block_extent) {
            write!(f, " blocks={rows}x{cols}")?;
        }
        match self.problem.batching {
            Batching::Single => {}
            Batching::Batched(count) => write!(f, " batches={count}")?,
            Batching::Grouped(count) => write!(f, " groups={count}")?,
            Batching::AlongK(count) => write!(f, " groups_along_k={count}")?,
        }
        let flags = [
            (self.problem.kind == Kind::Sparse, "sparse"),
            (self.problem.gated, "gated"),
            (accumulation == Accumulation::Fast, "fast"),
            (add_to_output, "add_to_output"),
            (batch_invariant, "batch_invariant"),
            (!pdl, "no_overlap"),
        ];
        for (_, flag) in flags.iter().filter(|(set, _)| *set) {
            write!(f, " {flag}")?;
        }
        if sm_limit > 0 {
            write!(f, " sm_limit={sm_limit}")?;
        }
        f.write_str(match self.scales {
            None => "",
            Some(Scales::Tensor) => " backends scales=tensor",
            Some(Scales::Batch) => " backends scales=batch",
            Some(Scales::Row) => " backends scales=row",
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, HashSet};

    use fp8_core::{DType, Format};

    use super::*;
    use crate::MatmulOptions;

    fn problem(sizes: [usize; 3], options: MatmulOptions) -> MatmulProblem {
        MatmulProblem::new(sizes, [Format::E4M3; 2], &options)
    }

    #[test]
    fn buckets_double_and_then_grow_by_quarters() {
        let tops: BTreeSet<usize> = (1..=1024).filter_map(largest_m).collect();
        let expected = [
            8, 16, 32, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024,
        ];
        assert_eq!(tops, expected.into());
    }

    #[test]
    fn every_m_lies_in_its_bucket() {
        for m in (1..20_000).chain([(1 << 31) - 1, usize::MAX / 2]) {
            let top = largest_m(m).unwrap();
            assert!(top >= m && largest_m(top) == Some(top), "{m}: {top}");
        }
        assert_eq!(largest_m(usize::MAX), None);
    }

    #[test]
    fn each_option_that_bears_on_speed_has_its_own_key() {
        let (sizes, options) = ([12, 48, 64], MatmulOptions::new(DType::BF16));
        let problems = [
            problem(sizes, options),
            MatmulProblem {
                kind: Kind::Sparse,
                ..problem(sizes, options)
            },
            problem(sizes, options).b_granularity(Granularity::Group1x128),
            problem(sizes, options).b_granularity(Granularity::Block128x128),
            problem(sizes, options).batched(4),
            problem(sizes, options).batched(5),
            problem(sizes, options).grouped(4),
            problem(sizes, options).grouped_along_k(4),
            problem(sizes, options).gated(),
            problem(sizes, options).gated().grouped(4),
            MatmulProblem::new(sizes, [DType::BF16, DType::E4M3], &options),
            problem([17, 48, 64], options),
            problem([12, 64, 48], options),
            problem(sizes, MatmulOptions::new(DType::F32)),
            problem(sizes, options.accumulation(Accumulation::Fast)),
            problem(sizes, options.add_to_output(true)),
            problem(sizes, options.batch_invariant(true)),
            problem(sizes, options.overlap(false)),
            problem(sizes, options.sm_limit(4)),
            problem(sizes, options.sm_limit(5)),
            MatmulProblem::new(sizes, [Format::E4M3, Format::E5M2], &options),
            MatmulProblem::new(sizes, [Format::E5M2, Format::E4M3], &options),
        ];
        let keys = problems.map(|problem| Bucket::of(&problem).unwrap().to_string());
        assert_eq!(keys[0], "n=48 k=64 m<=16 a=E4M3 b=E4M3 out=bf16");
        assert_eq!(HashSet::from(keys).len(), problems.len());

        let neighbour = problem([9, 48, 64], options.pad_k(true));
        assert_eq!(Bucket::of(&neighbour), Bucket::of(&problems[0]));
    }

    #[test]
    fn what_runs_no_plan_has_no_bucket() {
        let options = MatmulOptions::new(DType::BF16);
        for sizes in [[0, 16, 16], [16, 0, 16], [16, 16, 0]] {
            assert_eq!(Bucket::of(&problem(sizes, options)), None);
        }
        assert_eq!(Bucket::of(&problem([16; 3], options).batched(0)), None);
        let reference = options.backend(Backend::Reference);
        assert_eq!(Bucket::of(&problem([16; 3], reference)), None);
    }

    #[test]
    fn the_planners_choice_is_timed_against_plans_that_serve_the_whole_bucket() {
        let odd: Vec<usize> = (1..200).step_by(2).collect();
        let list = shortlist((0..200).collect(), &odd);
        assert_eq!((&list[..3], list.len()), (&[0, 1, 3][..], MAX_CANDIDATES));
    }
}
