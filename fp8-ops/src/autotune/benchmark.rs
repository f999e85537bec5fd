//! Picks the fastest of some candidates from noisy timings.
//!
//! The clock of a GPU that throttles on power drifts, and a kernel runs slower after one that drew
//! much power. So the candidates take turns in a changing order, and their medians are compared. A
//! short screening of them all picks a few finalists, which are then timed for longer.

use fp8_core::Result;

/// The candidate that wins unless another is clearly faster.
pub(super) const BASELINE: usize = 0;

const SCREENING_ROUNDS: usize = 3;
const FINAL_ROUNDS: usize = 7;
/// How many candidates the final stage times beside the baseline.
const FINALISTS: usize = 4;
/// A smaller gain than this is within the noise.
const MIN_SPEEDUP: f32 = 1.01;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Screening,
    Final,
}

#[derive(Debug, PartialEq)]
pub(super) struct Winner {
    pub index: usize,
    /// Over the baseline.
    pub speedup: f32,
}

/// `time` runs the candidates that it is given, in that order, and returns how long each turn took.
pub(super) fn run(
    candidates: usize,
    mut time: impl FnMut(Stage, &[usize]) -> Result<Vec<f32>>,
) -> Result<Winner> {
    let mut running: Vec<usize> = (0..candidates).filter(|&i| i != BASELINE).collect();
    if running.len() > FINALISTS {
        let times = medians(&running, SCREENING_ROUNDS, |turns| {
            time(Stage::Screening, turns)
        })?;
        running = ranked(&running, &times)
            .take(FINALISTS)
            .map(|(i, _)| i)
            .collect();
    }
    running.insert(0, BASELINE);
    let times = medians(&running, FINAL_ROUNDS, |turns| time(Stage::Final, turns))?;
    let best = ranked(&running, &times).next();
    let (index, speedup) = best
        .map(|(index, time)| (index, times[0] / time))
        .filter(|&(_, speedup)| speedup >= MIN_SPEEDUP)
        .unwrap_or((BASELINE, 1.0));
    Ok(Winner { index, speedup })
}

/// The median time of each of `running`. All rounds are queued together, so the GPU never idles.
fn medians(
    running: &[usize],
    rounds: usize,
    time: impl FnOnce(&[usize]) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    let mut places = Vec::new();
    for round in 0..rounds {
        let mut order: Vec<usize> = (0..running.len()).collect();
        order.rotate_left(round * running.len() / rounds);
        if round % 2 == 1 {
            order.reverse();
        }
        places.append(&mut order);
    }
    let turns: Vec<usize> = places.iter().map(|&place| running[place]).collect();
    let mut samples = vec![Vec::new(); running.len()];
    for (place, time) in places.into_iter().zip(time(&turns)?) {
        samples[place].push(time);
    }
    Ok(samples.into_iter().map(median).collect())
}

pub(super) fn median(mut samples: Vec<f32>) -> f32 {
    samples.sort_by(f32::total_cmp);
    samples[samples.len() / 2]
}

/// Each candidate and its time, the fastest first.
fn ranked(running: &[usize], times: &[f32]) -> impl Iterator<Item = (usize, f32)> + use<> {
    let mut ranking = Vec::from_iter(running.iter().copied().zip(times.iter().copied()));
    ranking.sort_by(|a, b| a.1.total_cmp(&b.1));
    ranking.into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Benchmarks with a clock that is given the stage, the candidate and the count of earlier
    /// turns.
    fn winner(candidates: usize, clock: impl Fn(Stage, usize, usize) -> f32) -> Winner {
        let time = |stage, turns: &[usize]| {
            let turns = turns.iter().enumerate();
            Ok(turns.map(|(turn, &i)| clock(stage, i, turn)).collect())
        };
        run(candidates, time).unwrap()
    }

    #[test]
    fn the_fastest_wins_from_any_place_among_any_number() {
        for candidates in 1..=32 {
            for index in 0..candidates {
                let speedup = if index == BASELINE { 1.0 } else { 1.25 };
                let clock = |_, i, _| if i == index { 8.0 } else { 10.0 };
                assert_eq!(winner(candidates, clock), Winner { index, speedup });
            }
        }
    }

    #[test]
    fn the_baseline_keeps_a_near_tie() {
        let clock = |_, i, _| if i == BASELINE { 10.0 } else { 9.95 };
        assert_eq!(winner(32, clock).index, BASELINE);
    }

    #[test]
    fn neither_a_lucky_screening_nor_a_slow_first_round_decides() {
        let clock = |stage, i, turn| match (stage, i) {
            (Stage::Screening, 7) => 1.0,
            (Stage::Screening, 20) if turn < 31 => 1000.0,
            (_, 20) => 9.0,
            _ => 10.0,
        };
        assert_eq!(winner(32, clock).index, 20);
    }

    #[test]
    fn a_card_that_slows_down_does_not_favour_the_first_to_run() {
        let clock = |_, i, turn| (if i == 4 { 9.5 } else { 10.0 }) * (1.0 + 0.005 * turn as f32);
        assert_eq!(winner(5, clock).index, 4);
    }
}
