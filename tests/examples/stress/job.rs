//! The ops under stress, and what each must give.

use std::fmt;

use anyhow::{Context, Result, ensure};
use fp8_ops::linear::{Backward, Forward, GradientsMut, Recipe};
use fp8_ops::{
    DType, Device, Format, Granularity, Groups, MatmulOptions, Overflow, QuantizeOptions,
    ScaledTensor, Stream, Tensor, Workspace, batched_mm_into, bf16, cast_into, dequantize_into,
    grouped_mm_into, quantize, quantize_into, scaled_mm_into, weight_only_mm_into,
};
use fp8_sparse::{SparseWeight, sparse_mm_into, sparsify};
use fp8_tests::{Random, download, sqnr, upload};

/// The inputs that each case takes in turn.
pub const VARIANTS: usize = 3;
pub const WORKSPACE_BYTES: usize = 16 << 20;

const ROWS: [usize; 3] = [8, 136, 520];
const N: usize = 384;
const K: usize = 2048;
const EXPERTS: usize = 4;
/// Both devices quantize alike, so results differ only by accumulation and by rounding to bf16.
const MIN_SQNR_DB: f64 = 45.0;

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Quantize,
    Dense,
    BlockScaled,
    WeightOnly,
    Sparse,
    Batched,
    Grouped,
    /// Forward and backward.
    Linear,
}

impl Op {
    const ALL: [Self; 8] = [
        Self::Quantize,
        Self::Dense,
        Self::BlockScaled,
        Self::WeightOnly,
        Self::Sparse,
        Self::Batched,
        Self::Grouped,
        Self::Linear,
    ];

    fn input_shape(self, rows: usize) -> Vec<usize> {
        match self {
            Self::Batched => vec![EXPERTS, rows / EXPERTS, K],
            _ => vec![rows, K],
        }
    }

    fn output_shapes(self, rows: usize) -> Vec<Vec<usize>> {
        match self {
            Self::Quantize => vec![vec![rows, K]],
            Self::Batched => vec![vec![EXPERTS, rows / EXPERTS, N]],
            Self::Linear => vec![vec![rows, N], vec![rows, K], vec![N, K]],
            _ => vec![vec![rows, N]],
        }
    }

    fn granularity(self) -> Granularity {
        match self {
            Self::Quantize => Granularity::PerTensor,
            Self::BlockScaled => Granularity::Group1x128,
            _ => Granularity::PerRow,
        }
    }
}

/// What all threads read at once.
pub struct Weights {
    unquantized: Tensor,
    rows: ScaledTensor,
    blocks: ScaledTensor,
    sparse: SparseWeight,
    experts: ScaledTensor,
}

impl Weights {
    /// The same values on every device.
    pub fn new(device: &Device) -> Result<Self> {
        let values = Random::new(0).normal(EXPERTS * N * K);
        let unquantized = upload(device, &values[..N * K], DType::BF16, [N, K]);
        let experts = upload(device, &values, DType::BF16, [EXPERTS, N, K]);
        let weights = Self {
            rows: quantize(&unquantized, Format::E4M3, Granularity::PerRow)?,
            blocks: quantize(&unquantized, Format::E4M3, Granularity::Block128x128)?,
            sparse: sparsify(&unquantized, Format::E4M3)?,
            experts: quantize(&experts, Format::E4M3, Granularity::PerRow)?,
            unquantized,
        };
        device.default_stream().synchronize()?;
        Ok(weights)
    }

    pub fn device(&self) -> &Device {
        self.unquantized.device()
    }
}

/// One thread's buffers for one op.
pub struct Job<'a> {
    op: Op,
    weights: &'a Weights,
    x: Tensor,
    xq: ScaledTensor,
    offsets: Tensor,
    outputs: Vec<Tensor>,
}

impl<'a> Job<'a> {
    pub fn new(op: Op, rows: usize, weights: &'a Weights) -> Result<Self> {
        let (device, shape) = (weights.device(), op.input_shape(rows));
        let zeros = |shape: &Vec<usize>| Tensor::zeros(device, DType::BF16, shape);
        // Uneven groups, one of them empty.
        let offsets = [rows / 8, rows / 8, rows * 3 / 4, rows].map(|end| end as i32);
        Ok(Self {
            op,
            weights,
            x: zeros(&shape)?,
            xq: ScaledTensor::zeros(device, Format::E4M3, &shape, op.granularity(), DType::BF16)?,
            offsets: Tensor::from_slice(device, &offsets, [EXPERTS])?,
            outputs: (op.output_shapes(rows).iter().map(zeros)).collect::<Result<_, _>>()?,
        })
    }

    /// Queues a copy of `input` to where the op and its graph read it.
    pub fn load(&mut self, stream: &Stream, input: &Tensor) -> fp8_ops::Result<()> {
        cast_into(stream, input, Overflow::default(), &mut self.x)
    }

    pub fn queue(&mut self, stream: &Stream, workspace: &mut Workspace) -> fp8_ops::Result<()> {
        let (x, xq, weights) = (&self.x, &mut self.xq, self.weights);
        if !matches!(self.op, Op::WeightOnly | Op::Linear) {
            quantize_into(stream, x, QuantizeOptions::new(), &mut *xq, workspace)?;
        }
        let (xq, options) = (&*xq, &MatmulOptions::new(DType::BF16));
        let (y, gradients) = self
            .outputs
            .split_first_mut()
            .expect("every op has an output");
        match self.op {
            Op::Quantize => dequantize_into(stream, xq, y),
            Op::Dense => scaled_mm_into(stream, xq, &weights.rows, options, y, workspace),
            Op::BlockScaled => scaled_mm_into(stream, xq, &weights.blocks, options, y, workspace),
            Op::WeightOnly => weight_only_mm_into(stream, x, &weights.rows, options, y, workspace),
            Op::Sparse => sparse_mm_into(stream, xq, &weights.sparse, options, y, workspace),
            Op::Batched => batched_mm_into(stream, xq, &weights.experts, options, y, workspace),
            Op::Grouped => {
                let groups = Groups::packed(&self.offsets);
                grouped_mm_into(stream, xq, &weights.experts, groups, options, y, workspace)
            }
            Op::Linear => {
                let recipe = Recipe::tensorwise();
                Forward::new(recipe, x, &weights.unquantized, y).run(stream, workspace)?;
                let (grad_x, grad_weight) = gradients.split_at_mut(1);
                let out = (GradientsMut::new().input(&mut grad_x[0])).weight(&mut grad_weight[0]);
                // Any values serve as the output's gradient, if both devices have the same ones.
                let grad_y = x.view().slice_cols(..N)?;
                (Backward::new(recipe, grad_y, &weights.unquantized, out).input(x))
                    .run(stream, workspace)
            }
        }
    }

    fn results(&self) -> fp8_ops::Result<Vec<Vec<bf16>>> {
        self.outputs.iter().map(Tensor::to_vec).collect()
    }
}

/// An op at one size, with the results of each of its inputs.
pub struct Case {
    pub op: Op,
    pub rows: usize,
    pub inputs: Vec<Tensor>,
    expected: Vec<Vec<Vec<bf16>>>,
}

impl Case {
    /// Runs every case alone, and compares its results with the CPU's.
    pub fn all(weights: &Weights) -> Result<Vec<Self>> {
        let on_cpu = Weights::new(&Device::cpu())?;
        let cases = Op::ALL.iter().flat_map(|&op| ROWS.map(|rows| (op, rows)));
        let cases = cases.map(|(op, rows)| {
            Self::new(op, rows, weights, &on_cpu).with_context(|| format!("{op:?} of {rows} rows"))
        });
        let outcomes: Vec<_> = cases.collect();
        for error in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
            eprintln!("{error:#}");
        }
        let cases = outcomes.into_iter().collect::<Result<_>>();
        cases.context("an op fails even alone")
    }

    fn new(op: Op, rows: usize, weights: &Weights, on_cpu: &Weights) -> Result<Self> {
        let (mut inputs, mut expected) = (Vec::new(), Vec::new());
        for variant in 1..=VARIANTS {
            let values = Random::new(variant as u64).normal(rows * K);
            let run_alone = |weights| -> Result<(Tensor, Job)> {
                let mut job = Job::new(op, rows, weights)?;
                let (device, shape) = (weights.device(), job.x.shape());
                let (x, stream) = (
                    upload(device, &values, DType::BF16, shape),
                    device.default_stream(),
                );
                job.load(&stream, &x)?;
                job.queue(&stream, &mut Workspace::new(device, WORKSPACE_BYTES)?)?;
                Ok((x, job))
            };
            let ((input, job), (_, reference)) = (run_alone(weights)?, run_alone(on_cpu)?);
            for (reference, got) in reference.outputs.iter().zip(&job.outputs) {
                let sqnr = sqnr(&download(reference), &download(got));
                ensure!(
                    sqnr >= MIN_SQNR_DB,
                    "{got:?} is {sqnr:.1} dB from the CPU's"
                );
            }
            inputs.push(input);
            expected.push(job.results()?);
        }
        Ok(Self {
            op,
            rows,
            inputs,
            expected,
        })
    }

    /// Waits for `job`, whose latest input was `inputs[variant]`.
    pub fn check(&self, variant: usize, job: &Job) -> Result<()> {
        for (output, (expected, got)) in self.expected[variant]
            .iter()
            .zip(job.results()?)
            .enumerate()
        {
            let pairs = expected.iter().zip(&got);
            let wrong = pairs.filter(|(a, b)| a.to_bits() != b.to_bits()).count();
            ensure!(
                wrong == 0,
                "{wrong} of the {} values of output {output} differ",
                got.len()
            );
        }
        Ok(())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {} rows", self.op, self.rows)
    }
}
