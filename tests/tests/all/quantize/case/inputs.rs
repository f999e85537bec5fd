//! The inputs of a case, and the values that the model makes of them.

use fp8_ops::{DType, Device, QuantizeOptions, Result, ScaledTensorRef, Source, Tensor};
use fp8_tests::Random;

use super::{Case, Producer, Residual};
use crate::quantize::assert_same;
use crate::quantize::guarded::{Guarded, Placement};
use crate::quantize::model::{self, Blocks};

pub struct Inputs {
    x: Guarded,
    /// The input's scales, its residual or its `up`, as the producer needs.
    second: Option<Guarded>,
    weight: Option<Guarded>,
    bias: Option<Guarded>,
    indices: Option<Tensor>,
    /// Where `x + residual` goes, and what it should be.
    sum: Option<(Guarded, Vec<f32>)>,
    /// What is to be quantized.
    pub values: Vec<f32>,
}

/// Noise whose size differs from row to row and from column to column, so that blocks' scales do.
fn noise(case: &Case, dtype: DType, random: &mut Random) -> Vec<f32> {
    let [rows, cols] = model::matrix(&case.shape);
    let (by_row, by_col) = (
        random.uniform(rows, 0.5, 1.5),
        random.uniform(cols, 0.5, 1.5),
    );
    let mut values = random.normal(rows * cols);
    for (row, by_row) in values.chunks_mut(cols.max(1)).zip(by_row) {
        for (value, by_col) in row.iter_mut().zip(&by_col) {
            *value = case.mean + *value * case.deviation * by_row * by_col;
        }
    }
    for &value in case.planted.iter().take(values.len()) {
        values[random.size(0..=rows * cols - 1)] = value;
    }
    model::round_to(dtype, &values)
}

impl Inputs {
    pub fn new(device: &Device, case: &Case, random: &mut Random) -> Self {
        let dtype = match case.producer {
            Producer::Requantize(format, _) => format.into(),
            _ => case.dtype,
        };
        let mut stored = case.clone();
        if let Producer::Gather(rows) = case.producer {
            stored.shape = vec![rows, model::matrix(&case.shape)[1]];
        }
        let values = noise(&stored, dtype, random);
        let x = Guarded::input(device, &values, dtype, &stored.shape, case.at);
        let mut inputs = Self {
            x,
            second: None,
            weight: None,
            bias: None,
            indices: None,
            sum: None,
            values,
        };
        match case.producer {
            Producer::Plain => {}
            Producer::Gather(rows) => inputs.gather(device, case, rows, random),
            Producer::Requantize(_, granularity) => {
                let blocks = Blocks::new(granularity, &case.shape);
                let scales = random.uniform(blocks.count(), 0.01, 4.0);
                inputs.values = blocks.apply(&inputs.values, &scales, |code, scale| code * scale);
                inputs.second = Some(Guarded::input(
                    device,
                    &scales,
                    DType::F32,
                    &[scales.len()],
                    Placement::MISALIGNED,
                ));
            }
            Producer::Gated(activation) => {
                let up = noise(case, dtype, random);
                inputs.values = model::gated(activation, &inputs.values, &up)
                    .iter()
                    .map(|&value| value as f32)
                    .collect();
                inputs.second = Some(Guarded::input(
                    device,
                    &up,
                    dtype,
                    &case.shape,
                    case.operands_at,
                ));
            }
            Producer::LayerNorm | Producer::RmsNorm(Residual::None) => {
                inputs.normalize(device, case, random)
            }
            Producer::RmsNorm(residual) => {
                inputs.add_residual(device, case, residual, random);
                inputs.normalize(device, case, random);
            }
        }
        inputs
    }

    fn gather(&mut self, device: &Device, case: &Case, rows: usize, random: &mut Random) {
        let [count, cols] = model::matrix(&case.shape);
        let strays = [-1, rows as i32, i32::MIN, i32::MAX];
        let indices = Vec::from_iter((0..count).map(|_| match random.size(0..=4) {
            0 => random.pick(&strays),
            _ => random.size(0..=rows.saturating_sub(1)) as i32,
        }));
        let row = |&index: &i32| match usize::try_from(index) {
            Ok(row) if row < rows => self.values[row * cols..][..cols].to_vec(),
            _ => vec![0.0; cols],
        };
        self.values = indices.iter().flat_map(row).collect();
        let indices = Tensor::from_slice(device, &indices, &case.shape[..case.shape.len() - 1]);
        self.indices = Some(indices.expect("there is an index for each row"));
    }

    fn add_residual(&mut self, device: &Device, case: &Case, kind: Residual, random: &mut Random) {
        let residual = noise(case, case.dtype, random);
        let sum: Vec<_> = self
            .values
            .iter()
            .zip(&residual)
            .map(|(x, residual)| x + residual)
            .collect();
        self.values = model::round_to(case.dtype, &sum);
        let residual = Guarded::input(device, &residual, case.dtype, &case.shape, case.operands_at);
        let (second, sum) = match kind {
            Residual::InPlace => (None, Some(residual)),
            Residual::Kept => (
                Some(residual),
                Some(Guarded::output(device, case.dtype, &case.shape, case.at)),
            ),
            _ => (Some(residual), None),
        };
        (self.second, self.sum) = (second, sum.map(|sum| (sum, self.values.clone())));
    }

    fn normalize(&mut self, device: &Device, case: &Case, random: &mut Random) {
        let [_, cols] = model::matrix(&case.shape);
        let mut vector = |dtype: Option<DType>, absent: f32| match dtype {
            Some(dtype) => {
                let values = model::round_to(dtype, &random.uniform(cols, -1.5, 1.5));
                (
                    Some(Guarded::input(
                        device,
                        &values,
                        dtype,
                        &[cols],
                        case.operands_at,
                    )),
                    values,
                )
            }
            None => (None, vec![absent; cols]),
        };
        let ((weight_tensor, weight), (bias_tensor, bias)) =
            (vector(case.weight, 1.0), vector(case.bias, 0.0));
        let centred = case.producer == Producer::LayerNorm;
        let normal = model::normalize(&self.values, cols, centred, case.epsilon.unwrap_or(1e-5));
        let columns = weight.iter().zip(&bias).cycle();
        let affine = |(value, (&weight, &bias)): (f64, (&f32, &f32))| {
            (value * f64::from(weight) + f64::from(bias)) as f32
        };
        self.values = normal.into_iter().zip(columns).map(affine).collect();
        (self.weight, self.bias) = (weight_tensor, bias_tensor);
    }

    /// The source, and `options` with a place for the sum.
    pub fn source<'a>(
        &'a mut self,
        case: &Case,
        options: QuantizeOptions<'a>,
    ) -> Result<(Source<'a>, QuantizeOptions<'a>)> {
        let (x, second) = (self.x.view(), self.second.as_ref().map(Guarded::view));
        let mut source = match (case.producer, second) {
            (Producer::Requantize(_, granularity), Some(scales)) => {
                ScaledTensorRef::from_parts(x, scales, granularity, case.dtype)?.into()
            }
            (Producer::Gated(activation), Some(up)) => Source::gated(x, up, activation),
            (Producer::RmsNorm(_), Some(residual)) => Source::rms_norm(x).residual(residual),
            (Producer::RmsNorm(_), None) => Source::rms_norm(x),
            (Producer::LayerNorm, _) => Source::layer_norm(x),
            _ => (self.indices.as_ref()).map_or(x.into(), |indices| Source::gather(x, indices)),
        };
        source = self
            .weight
            .as_ref()
            .map_or(source, |weight| source.weight(weight.view()));
        source = self
            .bias
            .as_ref()
            .map_or(source, |bias| source.bias(bias.view()));
        source = case
            .epsilon
            .map_or(source, |epsilon| source.epsilon(epsilon));
        let options = match self.sum.as_mut().map(|(sum, _)| sum.view_mut()) {
            Some(sum) if second.is_none() => options.residual_in_place(sum),
            Some(sum) => options.residual_out(sum),
            None => options,
        };
        Ok((source, options))
    }

    pub fn verify_sum(&self, what: &str) {
        if let Some((sum, expected)) = &self.sum {
            assert_same(what, &sum.read(what), expected);
        }
    }
}
