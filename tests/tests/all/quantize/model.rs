//! Quantization written plainly, from its definition. It shares no code with the product.
//!
//! One operation on f32 values, done in f64 and then rounded, gives the f32 result exactly.

use fp8_ops::{Activation, DType, Format, Granularity, ScaleRule, bf16, f16};
use fp8_tests::oracle;

pub fn largest(format: Format) -> f32 {
    let finite = oracle::values(format)
        .into_iter()
        .filter(|value| value.is_finite());
    finite.fold(0.0, f32::max)
}

/// The nearest values that `dtype` holds. FP8 saturates.
pub fn round_to(dtype: DType, values: &[f32]) -> Vec<f32> {
    if let Some(format) = dtype.format() {
        let table = oracle::values(format);
        return oracle::encode(format, values)
            .into_iter()
            .map(|code| table[usize::from(code)])
            .collect();
    }
    let round = |&value: &f32| match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::BF16 => bf16::from_f32(value).to_f32(),
        _ => value,
    };
    values.iter().map(round).collect()
}

/// The larger, or NaN if either is.
fn max_or_nan(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() {
        f32::NAN
    } else {
        a.max(b)
    }
}

pub fn amax(values: &[f32]) -> f32 {
    values
        .iter()
        .fold(0.0, |amax, value| max_or_nan(amax, value.abs()))
}

/// The product of the leading axes, and the last axis.
pub fn matrix(shape: &[usize]) -> [usize; 2] {
    [
        shape[..shape.len() - 1].iter().product(),
        shape[shape.len() - 1],
    ]
}

pub fn transpose(values: &[f32], [rows, cols]: [usize; 2]) -> Vec<f32> {
    (0..values.len())
        .map(|i| values[i % rows * cols + i / rows])
        .collect()
}

/// How a granularity divides a tensor.
pub struct Blocks {
    cols: usize,
    extent: [usize; 2],
    counts: [usize; 2],
}

impl Blocks {
    pub fn new(granularity: Granularity, shape: &[usize]) -> Self {
        const ALL: usize = usize::MAX;
        let (sizes, extent) = match granularity {
            Granularity::PerTensor => (matrix(shape), [ALL, ALL]),
            Granularity::PerRow => (matrix(shape), [1, ALL]),
            Granularity::FirstAxis => ([shape[0], shape[1..].iter().product()], [ALL, 1]),
            Granularity::Group1x128 => (matrix(shape), [1, 128]),
            Granularity::Group128x1 => (matrix(shape), [128, 1]),
            Granularity::Block128x128 => (matrix(shape), [128, 128]),
            _ => panic!("the model does not know scales {granularity}"),
        };
        let count = |axis: usize| {
            if extent[axis] == ALL {
                1
            } else {
                sizes[axis].div_ceil(extent[axis])
            }
        };
        Self {
            cols: sizes[1],
            extent,
            counts: [count(0), count(1)],
        }
    }

    pub fn count(&self) -> usize {
        self.counts[0] * self.counts[1]
    }

    /// The block of the element with this row-major index.
    pub fn of(&self, index: usize) -> usize {
        match self.counts {
            [1, 1] => 0,
            [_, across] => {
                index / self.cols / self.extent[0] * across + index % self.cols / self.extent[1]
            }
        }
    }

    pub fn amax(&self, values: &[f32]) -> Vec<f32> {
        let mut amax = vec![0.0; self.count()];
        for (index, value) in values.iter().enumerate() {
            let amax = &mut amax[self.of(index)];
            *amax = max_or_nan(*amax, value.abs());
        }
        amax
    }

    /// `op(value, its block's factor)` for each value.
    pub fn apply(&self, values: &[f32], factors: &[f32], op: impl Fn(f64, f64) -> f64) -> Vec<f32> {
        let apply = |(index, &value): (usize, &f32)| {
            op(value.into(), factors[self.of(index)].into()) as f32
        };
        values.iter().enumerate().map(apply).collect()
    }
}

/// The fields of a [`ScaleRule`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Rule {
    pub max_amax: Option<f32>,
    pub margin: u32,
    pub max_multiplier: Option<f32>,
    pub power_of_two: bool,
}

impl Rule {
    pub fn multipliers(&self, amax: &[f32], format: Format) -> Vec<f32> {
        let largest = f64::from(largest(format));
        let multiplier = |&amax: &f32| {
            let bounded = self.max_amax.map_or(amax, |cap| amax.min(cap)).max(1e-12);
            let ratio =
                f64::from((largest / f64::from(bounded)) as f32) / 2f64.powi(self.margin as i32);
            let capped = self
                .max_multiplier
                .map_or(ratio, |cap| ratio.min(cap.into()))
                .max(2f64.powi(-126));
            match amax.is_finite() {
                false => f32::NAN,
                true if self.power_of_two => capped.log2().floor().exp2() as f32,
                true => capped as f32,
            }
        };
        amax.iter().map(multiplier).collect()
    }

    pub fn build(&self) -> ScaleRule {
        let rule = ScaleRule::new()
            .margin(self.margin)
            .power_of_two(self.power_of_two);
        let rule = self.max_amax.map_or(rule, |cap| rule.max_amax(cap));
        self.max_multiplier
            .map_or(rule, |cap| rule.max_multiplier(cap))
    }
}

/// RMSNorm of each row, or LayerNorm if `centred`, with no weight or bias.
pub fn normalize(x: &[f32], cols: usize, centred: bool, epsilon: f32) -> Vec<f64> {
    let normalize_row = |row: &[f32]| {
        let values = || row.iter().map(|&value| f64::from(value));
        let mean = if centred {
            values().sum::<f64>() / cols as f64
        } else {
            0.0
        };
        let variance = values().map(|value| (value - mean).powi(2)).sum::<f64>() / cols as f64;
        let deviation = (variance + f64::from(epsilon)).sqrt();
        values()
            .map(|value| (value - mean) / deviation)
            .collect::<Vec<_>>()
    };
    x.chunks(cols.max(1)).flat_map(normalize_row).collect()
}

pub fn gated(activation: Activation, gate: &[f32], up: &[f32]) -> Vec<f64> {
    let pairs = gate
        .iter()
        .zip(up)
        .map(|(&gate, &up)| (f64::from(gate), f64::from(up)));
    pairs
        .map(|(gate, up)| oracle::activate(activation, gate) * up)
        .collect()
}
