//! Picks the fastest of some contenders from noisy timings.
//!
//! A GPU that throttles on power drifts, and whoever follows a hot kernel pays. So contenders take
//! turns in a changing order, medians decide, and the best of a short heat race again at length.

use fp8_core::Result;

/// The contender that wins unless another is clearly faster.
pub(super) const INCUMBENT: usize = 0;

const HEAT_ROUNDS: usize = 3;
const FINAL_ROUNDS: usize = 7;
/// How many challengers meet the incumbent in the final.
const CHALLENGERS: usize = 4;
/// A smaller gain than this is within the noise.
const MIN_SPEEDUP: f32 = 1.01;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Heat,
    Final,
}

#[derive(Debug, PartialEq)]
pub(super) struct Winner {
    pub index: usize,
    /// Over the incumbent.
    pub speedup: f32,
}

/// `time` runs the contenders that it is given, in that order, and returns how long each turn took.
pub(super) fn run(
    contenders: usize,
    mut time: impl FnMut(Stage, &[usize]) -> Result<Vec<f32>>,
) -> Result<Winner> {
    let mut field: Vec<usize> = (0..contenders).filter(|&i| i != INCUMBENT).collect();
    if field.len() > CHALLENGERS {
        let times = medians(&field, HEAT_ROUNDS, |turns| time(Stage::Heat, turns))?;
        field = ranked(&field, &times)
            .take(CHALLENGERS)
            .map(|(i, _)| i)
            .collect();
    }
    field.insert(0, INCUMBENT);
    let times = medians(&field, FINAL_ROUNDS, |turns| time(Stage::Final, turns))?;
    let best = ranked(&field, &times).next();
    let (index, speedup) = best
        .map(|(index, time)| (index, times[0] / time))
        .filter(|&(_, speedup)| speedup >= MIN_SPEEDUP)
        .unwrap_or((INCUMBENT, 1.0));
    Ok(Winner { index, speedup })
}

/// The median time of each of `field`. All rounds are timed at one go, so the GPU never idles.
fn medians(
    field: &[usize],
    rounds: usize,
    time: impl FnOnce(&[usize]) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    let mut places = Vec::new();
    for round in 0..rounds {
        let mut order: Vec<usize> = (0..field.len()).collect();
        order.rotate_left(round * field.len() / rounds);
        if round % 2 == 1 {
            order.reverse();
        }
        places.append(&mut order);
    }
    let turns: Vec<usize> = places.iter().map(|&place| field[place]).collect();
    let mut samples = vec![Vec::new(); field.len()];
    for (place, time) in places.into_iter().zip(time(&turns)?) {
        samples[place].push(time);
    }
    Ok(samples.into_iter().map(median).collect())
}

pub(super) fn median(mut samples: Vec<f32>) -> f32 {
    samples.sort_by(f32::total_cmp);
    samples[samples.len() / 2]
}

/// Each contender and its time, the fastest first.
fn ranked(field: &[usize], times: &[f32]) -> impl Iterator<Item = (usize, f32)> + use<> {
    let mut ranking = Vec::from_iter(field.iter().copied().zip(times.iter().copied()));
    ranking.sort_by(|a, b| a.1.total_cmp(&b.1));
    ranking.into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Races on a clock that is given the stage, the contender and the count of earlier turns.
    fn winner(contenders: usize, clock: impl Fn(Stage, usize, usize) -> f32) -> Winner {
        let time = |stage, turns: &[usize]| {
            let turns = turns.iter().enumerate();
            Ok(turns.map(|(turn, &i)| clock(stage, i, turn)).collect())
        };
        run(contenders, time).unwrap()
    }

    #[test]
    fn the_fastest_wins_from_any_place_in_a_field_of_any_size() {
        for contenders in 1..=32 {
            for index in 0..contenders {
                let speedup = if index == INCUMBENT { 1.0 } else { 1.25 };
                let clock = |_, i, _| if i == index { 8.0 } else { 10.0 };
                assert_eq!(winner(contenders, clock), Winner { index, speedup });
            }
        }
    }

    #[test]
    fn the_incumbent_keeps_a_near_tie() {
        let clock = |_, i, _| if i == INCUMBENT { 10.0 } else { 9.95 };
        assert_eq!(winner(32, clock).index, INCUMBENT);
    }

    #[test]
    fn neither_a_lucky_heat_nor_a_slow_first_round_decides() {
        let clock = |stage, i, turn| match (stage, i) {
            (Stage::Heat, 7) => 1.0,
            (Stage::Heat, 20) if turn < 31 => 1000.0,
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
