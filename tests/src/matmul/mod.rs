//! GEMM problems on seeded data, with the oracle's answers.

mod answers;
mod batch;
mod frame;
mod mismatch;

use std::sync::OnceLock;

use fp8_ops::{
    Accumulation, DType, Device, Format, Granularity, MatmulOptions, MatmulProblem, Result,
    ScaledTensor, Stream, Tensor, TensorMut, Workspace,
};
use fp8_sparse::SparseWeight;

pub use self::answers::{Answers, Values, round_to, rounding_error};
pub use self::batch::{BatchCase, BatchSpec, Routing, Stack, group_ranges};
pub use self::frame::Frame;
pub use self::mismatch::{Mismatch, assert_same};
use crate::{Random, download, upload};

/// Both modes of accumulation.
pub const MODES: [Accumulation; 2] = [Accumulation::Precise, Accumulation::Fast];

/// The formats of `a` and `b` that the tensor cores take.
pub const FORMAT_PAIRS: [[Format; 2]; 4] = {
    use Format::{E4M3, E5M2};
    [[E4M3, E4M3], [E4M3, E5M2], [E5M2, E4M3], [E5M2, E5M2]]
};

/// The granularities of `a` and `b` that span K.
pub const GRANULARITY_PAIRS: [[Granularity; 2]; 4] = {
    use Granularity::{PerRow, PerTensor};
    [
        [PerRow, PerRow],
        [PerRow, PerTensor],
        [PerTensor, PerRow],
        [PerTensor, PerTensor],
    ]
};

/// The granularities of `a` and `b` that vary along K.
pub const BLOCK_PAIRS: [[Granularity; 2]; 2] = {
    use Granularity::{Block128x128, Group1x128};
    [[Group1x128, Block128x128], [Group1x128, Group1x128]]
};

/// One pair of granularities for each kind of kernel.
pub const SCALINGS: [[Granularity; 2]; 3] = [GRANULARITY_PAIRS[0], BLOCK_PAIRS[0], BLOCK_PAIRS[1]];

/// What the operands hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    /// About standard normal, with codes that fill the range as quantized ones do.
    Normal,
    /// Codes that are uniform in [0, 1), so that all products share a sign.
    Uniform,
    /// Codes from −2 to 2, power-of-two scales and an integer bias: every sum is exact.
    Integers,
}

impl Data {
    /// The values of `len` codes before they are rounded, and `count` scales.
    fn codes_and_scales(
        self,
        random: &mut Random,
        len: usize,
        count: usize,
    ) -> (Vec<f32>, Vec<f32>) {
        const NORMAL_MULTIPLIER: f32 = 64.0;
        match self {
            Self::Normal => (
                (random.normal(len).iter())
                    .map(|value| value * NORMAL_MULTIPLIER)
                    .collect(),
                random.uniform(count, 0.75 / NORMAL_MULTIPLIER, 1.25 / NORMAL_MULTIPLIER),
            ),
            Self::Uniform => (
                random.uniform(len, 0.0, 1.0),
                random.uniform(count, 0.5, 1.5),
            ),
            Self::Integers => (
                random.integers(len, -2..=2),
                (0..count)
                    .map(|_| random.pick(&[0.25, 0.5, 1.0, 2.0]))
                    .collect(),
            ),
        }
    }
}

/// A description of a problem. It prints all that is needed to make the problem again.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// M, N and K.
    pub sizes: [usize; 3],
    /// What the operands hold.
    pub data: Data,
    /// The formats of `a` and `b`.
    pub formats: [Format; 2],
    /// The granularities of `a` and `b`.
    pub granularities: [Granularity; 2],
    /// The dtype of the bias, if there is one.
    pub bias: Option<DType>,
    /// Whether `b` is 2:4 sparse, and goes through the sparse GEMM.
    pub sparse: bool,
    /// The dtype of activations that take the place of `a`, in the weight-only GEMM.
    pub activations: Option<DType>,
    /// The seed of the data.
    pub seed: u64,
}

impl Spec {
    /// E4M3 operands with row scales, and an f32 bias.
    pub fn new(sizes: [usize; 3], data: Data) -> Self {
        Self {
            sizes,
            data,
            formats: FORMAT_PAIRS[0],
            granularities: GRANULARITY_PAIRS[0],
            bias: Some(DType::F32),
            sparse: false,
            activations: None,
            seed: 0,
        }
    }

    /// Makes the tensors.
    pub fn on(self, device: &Device) -> Case {
        let [m, n, k] = self.sizes;
        let random = &mut Random::new(self.seed);
        let [a, b] = [0, 1].map(|side| self.operand(device, random, side));
        let bias = self.bias_values(random, n);
        let activations = self.activations.map(|dtype| {
            let values = match self.data {
                Data::Normal => random.normal(m * k),
                data => data.codes_and_scales(random, m * k, 0).0,
            };
            upload(device, &values, dtype, [m, k])
        });
        let bias = self.bias.map(|dtype| upload(device, &bias, dtype, [n]));
        Case {
            spec: self,
            packed: self
                .sparse
                .then(|| fp8_sparse::compress(&b).expect("`b` is 2:4 sparse")),
            a,
            b,
            activations,
            bias,
            answers: OnceLock::new(),
        }
    }

    /// A problem of this kind, at any sizes.
    pub fn problem(&self, sizes: [usize; 3], options: &MatmulOptions) -> MatmulProblem {
        if self.sparse {
            return fp8_sparse::sparse_mm_problem(sizes, self.formats, options);
        }
        let [a, b] = self.formats.map(DType::from);
        MatmulProblem::new(sizes, [self.activations.unwrap_or(a), b], options)
            .b_granularity(self.granularities[1])
    }

    fn bias_values(&self, random: &mut Random, len: usize) -> Vec<f32> {
        match self.data {
            Data::Integers => random.integers(len, -8..=8),
            Data::Normal | Data::Uniform => random.normal(len),
        }
    }

    fn operand(&self, device: &Device, random: &mut Random, side: usize) -> ScaledTensor {
        let (rows, k, granularity) = (self.sizes[side], self.sizes[2], self.granularities[side]);
        let count = Values::scales_shape([rows, k], granularity)
            .iter()
            .product();
        let (mut codes, scales) = self.data.codes_and_scales(random, rows * k, count);
        if self.sparse && side == 1 {
            random.zero_two_of_four(&mut codes);
        }
        let codes = upload(device, &codes, self.formats[side].into(), [rows, k]);
        with_scales(codes, &scales, granularity)
    }
}

/// Joins `codes` with scales on their device.
pub fn with_scales(codes: Tensor, scales: &[f32], granularity: Granularity) -> ScaledTensor {
    let scales = upload(codes.device(), scales, DType::F32, [scales.len()]);
    ScaledTensor::from_parts(codes, scales, granularity, DType::F32).expect("the scales fit")
}

/// E4M3 codes of `value`, with one `scale`.
pub fn constant(device: &Device, value: f32, scale: f32, [rows, k]: [usize; 2]) -> ScaledTensor {
    let codes = upload(device, &vec![value; rows * k], DType::E4M3, [rows, k]);
    with_scales(codes, &[scale], Granularity::PerTensor)
}

/// The tensors of a [`Spec`].
pub struct Case {
    /// What it was made from.
    pub spec: Spec,
    /// M×K.
    pub a: ScaledTensor,
    /// N×K.
    pub b: ScaledTensor,
    /// `b` compressed, if the problem is sparse.
    pub packed: Option<SparseWeight>,
    /// M×K, if the problem is weight-only.
    pub activations: Option<Tensor>,
    /// N values.
    pub bias: Option<Tensor>,
    answers: OnceLock<Answers>,
}

impl Case {
    /// The default options, with the bias.
    pub fn options(&self, out: DType) -> MatmulOptions<'_> {
        self.bias
            .iter()
            .fold(MatmulOptions::new(out), MatmulOptions::bias)
    }

    /// Runs the GEMM and downloads its result.
    #[track_caller]
    pub fn run(&self, options: &MatmulOptions) -> Vec<f32> {
        let out = match (&self.packed, &self.activations) {
            (Some(b), _) => fp8_sparse::sparse_mm(&self.a, b, options),
            (None, Some(a)) => fp8_ops::weight_only_mm(a, &self.b, options),
            (None, None) => fp8_ops::scaled_mm(&self.a, &self.b, options),
        };
        let out = out.and_then(|out| out.device().default_stream().synchronize().map(|()| out));
        download(&out.unwrap_or_else(|error| panic!("{error}\n{}", self.describe(options))))
    }

    /// Queues the GEMM into `out`.
    pub fn queue(
        &self,
        stream: &Stream,
        options: &MatmulOptions,
        out: TensorMut,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (a, b) = (&self.a, &self.b);
        match (&self.packed, &self.activations) {
            (Some(b), _) => fp8_sparse::sparse_mm_into(stream, a, b, options, out, workspace),
            (None, Some(a)) => fp8_ops::weight_only_mm_into(stream, a, b, options, out, workspace),
            (None, None) => fp8_ops::scaled_mm_into(stream, a, b, options, out, workspace),
        }
    }

    /// [`queue`](Self::queue) on the default stream, and waits for it.
    pub fn run_into(&self, options: &MatmulOptions, out: TensorMut) -> Result<()> {
        let device = self.a.device();
        let size = self
            .problem(self.spec.sizes, options)
            .workspace_size(device)?;
        let (stream, workspace) = (device.default_stream(), &mut Workspace::new(device, size)?);
        self.queue(&stream, options, out, workspace)?;
        stream.synchronize()
    }

    /// A problem of this kind, at any sizes.
    pub fn problem(&self, sizes: [usize; 3], options: &MatmulOptions) -> MatmulProblem {
        self.spec.problem(sizes, options)
    }

    /// The oracle's result.
    pub fn exact(&self) -> Vec<f64> {
        self.answers().exact()
    }

    /// The oracle's result, rounded to `out`: what [`Data::Integers`] must give.
    pub fn rounded(&self, out: DType) -> Vec<f32> {
        self.answers().rounded(out)
    }

    /// Asserts that `got` is within the bounds of [`Answers::mismatch`].
    #[track_caller]
    pub fn assert_right(&self, got: &[f32], options: &MatmulOptions) {
        if let Some(mismatch) = self.answers().mismatch(got, options.out_dtype()) {
            panic!("{mismatch}\n{}", self.describe(options));
        }
    }

    /// Runs the GEMM, then [`assert_right`](Self::assert_right).
    #[track_caller]
    pub fn check(&self, options: &MatmulOptions) {
        self.assert_right(&self.run(options), options);
    }

    /// The problem, its plan and its options, for the message of a failure.
    pub fn describe(&self, options: &MatmulOptions) -> String {
        let problem = self.problem(self.spec.sizes, options);
        format!(
            "plan: {:?}\n{:?}\n{options:?}",
            problem.plan(self.a.device()),
            self.spec
        )
    }

    fn answers(&self) -> &Answers {
        self.answers.get_or_init(|| {
            let [m, n, _] = self.spec.sizes;
            let a =
                (self.activations.as_ref()).map_or_else(|| Values::scaled(&self.a), Values::plain);
            let b = Values::scaled(&self.b);
            let bias = self.bias.as_ref().map_or_else(|| vec![0.0; n], download);
            Answers::new(self.spec.data, [m, n], |row, col| {
                let (sum, magnitude) = a.dot(row, &b, col);
                (sum + f64::from(bias[col]), magnitude)
            })
        })
    }
}
