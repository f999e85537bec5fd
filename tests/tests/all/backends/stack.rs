//! A batch made of plain cases, each with its own expected result.

use fp8_ops::{
    BatchRef, DType, Device, Granularity, MatmulOptions, Result, ScaledBatch, Tensor, batched_mm,
};
use fp8_tests::matmul::{Case, Spec, with_scales};
use fp8_tests::{Random, download, oracle, upload};

/// What one scale of an operand covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scales {
    Tensor,
    Batch,
    Row,
    /// The operand is one matrix with one scale, which every GEMM shares.
    Broadcast,
}

struct Operand {
    /// Before they were quantized, for each GEMM.
    values: Vec<Vec<f32>>,
    codes: Tensor,
    scales: Tensor,
    granularity: Granularity,
}

pub struct Stack {
    operands: [Operand; 2],
    cases: Vec<Case>,
    description: String,
}

impl Stack {
    /// Normal data, of the sizes and in the formats of `spec`.
    pub fn new(device: &Device, count: usize, spec: Spec, scales: [Scales; 2]) -> Self {
        let mut cases = Vec::from_iter((0..count).map(|_| spec.on(&Device::cpu())));
        let mut random = Random::new(spec.seed);
        Self {
            operands: [0, 1]
                .map(|side| operand(device, &mut random, &mut cases, side, scales[side])),
            cases,
            description: format!("a batch of {count}, scaled {scales:?}"),
        }
    }

    pub fn run(&self, options: &MatmulOptions) -> Result<Vec<f32>> {
        let [a, b] = self.operands.each_ref().map(|operand| {
            let scales = BatchRef::from(&operand.scales);
            ScaledBatch::from_parts(&operand.codes, scales, operand.granularity)
        });
        let out = batched_mm(a?, b?, options)?;
        out.device().default_stream().synchronize()?;
        Ok(download(&out))
    }

    /// Runs the batch, and checks each GEMM against the oracle.
    #[track_caller]
    pub fn check(&self, options: &MatmulOptions) -> Vec<f32> {
        let got = self.run(options).unwrap_or_else(|error| {
            panic!("{error}\n{}: {:?}", self.description, self.cases[0].spec)
        });
        for (case, got) in self
            .cases
            .iter()
            .zip(got.chunks(got.len() / self.cases.len()))
        {
            case.assert_right(got, options);
        }
        got
    }

    /// The product of the values before they were quantized.
    pub fn unquantized(&self) -> Vec<f64> {
        let [a, b] = &self.operands;
        let pairs = a.values.iter().zip(&b.values);
        let sums = pairs.flat_map(|(a, b)| oracle::product(a, b, self.cases[0].spec.sizes));
        sums.map(|(sum, _)| sum).collect()
    }
}

/// Makes one operand of the batch, and gives each case its matrix.
fn operand(
    device: &Device,
    random: &mut Random,
    cases: &mut [Case],
    side: usize,
    kind: Scales,
) -> Operand {
    let (spec, count) = (cases[0].spec, cases.len());
    let (rows, k, dtype) = (spec.sizes[side], spec.sizes[2], spec.formats[side].into());
    let (matrices, scales_shape, granularity) = match kind {
        Scales::Tensor => (count, vec![1, 1], Granularity::PerTensor),
        Scales::Batch => (count, vec![count, 1, 1], Granularity::PerTensor),
        Scales::Row => (count, vec![count, rows, 1], Granularity::PerRow),
        Scales::Broadcast => (1, vec![1, 1], Granularity::PerTensor),
    };
    let scales = random.uniform(scales_shape.iter().product(), 1.0 / 64.0, 1.0 / 16.0);
    let values = random.normal(matrices * rows * k);
    let scale_of = |index: usize| scales[index / (values.len() / scales.len())];
    let codes = Vec::from_iter((0..values.len()).map(|index| values[index] / scale_of(index)));

    let per_matrix = if kind == Scales::Row { rows } else { 1 };
    let own = codes
        .chunks(rows * k)
        .cycle()
        .zip(scales.chunks(per_matrix).cycle());
    for (case, (codes, scales)) in cases.iter_mut().zip(own) {
        let codes = upload(&Device::cpu(), codes, dtype, [rows, k]);
        *[&mut case.a, &mut case.b][side] = with_scales(codes, scales, granularity);
    }
    let shape = [count, rows, k];
    Operand {
        values: values
            .chunks(rows * k)
            .cycle()
            .take(count)
            .map(Vec::from)
            .collect(),
        codes: upload(
            device,
            &codes,
            dtype,
            &shape[usize::from(kind == Scales::Broadcast)..],
        ),
        scales: upload(device, &scales, DType::F32, scales_shape),
        granularity,
    }
}
