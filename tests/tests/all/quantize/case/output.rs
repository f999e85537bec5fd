//! One quantized result of a case, and what the model says it holds.

use fp8_ops::{DType, Device, ScaledTensorMut, Scaling};

use super::{Mode, Target, assert_between, widen};
use crate::quantize::guarded::{Guarded, Placement};
use crate::quantize::model::{self, Blocks};

pub struct Output {
    target: Target,
    blocks: Blocks,
    codes: Guarded,
    scales: Guarded,
    /// An amax, a multiplier or a scale for each block. Dynamic scaling ignores them.
    given: Vec<f32>,
    given_tensor: Guarded,
}

impl Output {
    pub fn new(device: &Device, target: Target, shape: &[usize]) -> Self {
        let blocks = Blocks::new(target.granularity, shape);
        let first = match target.mode {
            Mode::Multiplier(first) | Mode::Scale(first) => first,
            Mode::Dynamic(_) | Mode::FromAmax(_) => 1.7,
        };
        let given: Vec<_> = (0..blocks.count())
            .map(|block| first * (1.0 + (block % 23) as f32 / 7.0))
            .collect();
        Self {
            target,
            codes: Guarded::output(device, target.format.into(), shape, target.at),
            scales: Guarded::output(device, DType::F32, &[blocks.count()], target.at),
            given_tensor: Guarded::input(
                device,
                &given,
                DType::F32,
                &[given.len()],
                Placement::MISALIGNED,
            ),
            given,
            blocks,
        }
    }

    pub fn parts(&mut self) -> (ScaledTensorMut<'_>, Scaling<'_>) {
        let given = self.given_tensor.view();
        let scaling = match self.target.mode {
            Mode::Dynamic(rule) => Scaling::Dynamic(rule.build()),
            Mode::FromAmax(rule) => Scaling::FromAmax(given, rule.build()),
            Mode::Multiplier(_) => Scaling::Multiplier(given),
            Mode::Scale(_) => Scaling::Scale(given),
        };
        let (codes, scales) = (self.codes.view_mut(), self.scales.view_mut());
        let tensor =
            ScaledTensorMut::from_parts(codes, scales, self.target.granularity, DType::F32);
        (tensor.expect("the scales fit the codes"), scaling)
    }

    /// Checks the result against `values`, each of which may be off by `tolerance`.
    pub fn verify(&self, what: &str, values: &[f32], tolerance: f32) {
        let Target { format, mode, .. } = self.target;
        let factors = match mode {
            Mode::Dynamic(rule) => widen(&self.blocks.amax(values), tolerance)
                .map(|amax| rule.multipliers(&amax, format)),
            Mode::FromAmax(rule) => [(); 2].map(|()| rule.multipliers(&self.given, format)),
            Mode::Multiplier(_) | Mode::Scale(_) => [(); 2].map(|()| self.given.clone()),
        };
        let divides = matches!(mode, Mode::Scale(_));
        let invert = |factors: &[f32]| -> Vec<f32> {
            factors
                .iter()
                .map(|&factor| f64::from(factor).recip() as f32)
                .collect()
        };

        let (what_scales, what_codes) = (format!("{what} scales"), format!("{what} codes"));
        let scales = self.scales.read(&what_scales);
        let expected = factors.each_ref().map(|factors| {
            if divides {
                factors.clone()
            } else {
                invert(factors)
            }
        });
        assert_between(&what_scales, &scales, &expected);

        // Where a range of multipliers would be right, the codes must fit the one that was taken.
        let taken = if tolerance > 0.0 && !divides {
            &invert(&scales)
        } else {
            &factors[0]
        };
        let encode = |values: &[f32]| {
            let scale = |value, factor| {
                if divides {
                    value / factor
                } else {
                    value * factor
                }
            };
            model::round_to(format.into(), &self.blocks.apply(values, taken, scale))
        };
        let bounds = if tolerance > 0.0 {
            widen(values, tolerance).map(|values| encode(&values))
        } else {
            let exact = encode(values);
            [exact.clone(), exact]
        };
        assert_between(&what_codes, &self.codes.read(&what_codes), &bounds);
    }
}
