//! GEMM problems on seeded data, with the oracle's answers.

use std::fmt;
use std::sync::OnceLock;

use fp8_ops::{
    Accumulation, DType, Device, Format, Granularity, MatmulOptions, MatmulProblem, Result,
    ScaledTensor, Tensor, TensorMut, Workspace,
};
use fp8_sparse::SparseWeight;

use crate::{Random, download, oracle, upload};

/// Both modes of accumulation.
pub const MODES: [Accumulation; 2] = [Accumulation::Precise, Accumulation::Fast];

/// The formats of `a` and `b` that the tensor cores take.
pub const FORMAT_PAIRS: [[Format; 2]; 4] = {
    use Format::{E4M3, E5M2};
    [[E4M3, E4M3], [E4M3, E5M2], [E5M2, E4M3], [E5M2, E5M2]]
};

/// The granularities of `a` and `b` that a GEMM takes.
pub const GRANULARITY_PAIRS: [[Granularity; 2]; 4] = {
    use Granularity::{PerRow, PerTensor};
    [
        [PerRow, PerRow],
        [PerRow, PerTensor],
        [PerTensor, PerRow],
        [PerTensor, PerTensor],
    ]
};

/// How far precise accumulation may stray, as a share of Σ|a||b|.
const ACCUMULATION_ERROR: f64 = 1.5e-3;

/// What the operands hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    /// About standard normal, with codes that fill the range as quantized ones do.
    Normal,
    /// Codes that are uniform in [0, 1), so that all products share a sign.
    Uniform,
    /// Codes from −2 to 2, power-of-two scales and a whole bias: every sum is exact.
    Integers,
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
            seed: 0,
        }
    }

    /// Makes the tensors.
    pub fn on(self, device: &Device) -> Case {
        let [m, n, _] = self.sizes;
        let mut random = Random::new(self.seed);
        let a = self.operand(device, &mut random, m, 0);
        let b = self.operand(device, &mut random, n, 1);
        let bias = match self.data {
            Data::Integers => random.integers(n, -8..=8),
            Data::Normal | Data::Uniform => random.normal(n),
        };
        let bias = self.bias.map(|dtype| upload(device, &bias, dtype, [n]));
        Case {
            spec: self,
            packed: self
                .sparse
                .then(|| fp8_sparse::compress(&b).expect("`b` is 2:4 sparse")),
            a,
            b,
            bias,
            answers: OnceLock::new(),
        }
    }

    fn operand(
        &self,
        device: &Device,
        random: &mut Random,
        rows: usize,
        side: usize,
    ) -> ScaledTensor {
        const NORMAL_MULTIPLIER: f32 = 64.0;
        let (k, granularity) = (self.sizes[2], self.granularities[side]);
        let count = if granularity == Granularity::PerRow {
            rows
        } else {
            1
        };
        let (mut codes, scales): (Vec<f32>, Vec<f32>) = match self.data {
            Data::Normal => (
                random
                    .normal(rows * k)
                    .iter()
                    .map(|value| value * NORMAL_MULTIPLIER)
                    .collect(),
                random.uniform(count, 0.75 / NORMAL_MULTIPLIER, 1.25 / NORMAL_MULTIPLIER),
            ),
            Data::Uniform => (
                random.uniform(rows * k, 0.0, 1.0),
                random.uniform(count, 0.5, 1.5),
            ),
            Data::Integers => (
                random.integers(rows * k, -2..=2),
                (0..count)
                    .map(|_| random.pick(&[0.25, 0.5, 1.0, 2.0]))
                    .collect(),
            ),
        };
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
    /// N values.
    pub bias: Option<Tensor>,
    /// Each element of the result, and its scaled Σ|a||b|.
    answers: OnceLock<Vec<(f64, f64)>>,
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
        let out = match &self.packed {
            Some(b) => fp8_sparse::sparse_mm(&self.a, b, options),
            None => fp8_ops::scaled_mm(&self.a, &self.b, options),
        };
        let out = out.and_then(|out| out.device().default_stream().synchronize().map(|()| out));
        download(&out.unwrap_or_else(|error| panic!("{error}\n{}", self.describe(options))))
    }

    /// Runs the GEMM into `out` on the default stream, and waits for it.
    pub fn run_into(&self, options: &MatmulOptions, mut out: TensorMut) -> Result<()> {
        let (a, device) = (&self.a, self.a.device());
        let size = self
            .problem(self.spec.sizes, options)
            .workspace_size(device)?;
        let (stream, workspace) = (device.default_stream(), &mut Workspace::new(device, size)?);
        match &self.packed {
            Some(b) => fp8_sparse::sparse_mm_into(&stream, a, b, options, &mut out, workspace),
            None => fp8_ops::scaled_mm_into(&stream, a, &self.b, options, &mut out, workspace),
        }?;
        stream.synchronize()
    }

    /// A problem of this kind, at any sizes.
    pub fn problem(&self, sizes: [usize; 3], options: &MatmulOptions) -> MatmulProblem {
        match self.spec.sparse {
            true => fp8_sparse::sparse_mm_problem(sizes, self.spec.formats, options),
            false => MatmulProblem::new(sizes, self.spec.formats, options),
        }
    }

    /// The oracle's result.
    pub fn exact(&self) -> Vec<f64> {
        self.answers().iter().map(|&(value, _)| value).collect()
    }

    /// The oracle's result, rounded to `out`: what [`Data::Integers`] must give.
    pub fn rounded(&self, out: DType) -> Vec<f32> {
        round_to(
            out,
            &self
                .exact()
                .iter()
                .map(|&value| value as f32)
                .collect::<Vec<_>>(),
        )
    }

    /// Asserts that `got` is exact for [`Data::Integers`], and otherwise within the output's
    /// rounding plus the error that precise accumulation is allowed.
    #[track_caller]
    pub fn assert_right(&self, got: &[f32], options: &MatmulOptions) {
        let (out, n) = (options.out_dtype(), self.spec.sizes[1]);
        let mismatch = if self.spec.data == Data::Integers {
            Mismatch::exact(got, &self.rounded(out), n)
        } else {
            let answers = self.answers();
            Mismatch::find(got, &self.exact(), n, |index| {
                let (value, magnitude) = answers[index];
                rounding_error(out, value) + ACCUMULATION_ERROR * magnitude
            })
        };
        if let Some(mismatch) = mismatch {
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

    fn answers(&self) -> &[(f64, f64)] {
        self.answers.get_or_init(|| {
            let n = self.spec.sizes[1];
            let [a, b, a_scales, b_scales] = [
                self.a.codes(),
                self.b.codes(),
                self.a.scales(),
                self.b.scales(),
            ]
            .map(download);
            let bias = self.bias.as_ref().map_or_else(|| vec![0.0; n], download);
            // The remainder repeats a lone scale for every row.
            let scale = |scales: &[f32], row: usize| f64::from(scales[row % scales.len()]);
            let sums = oracle::product(&a, &b, self.spec.sizes)
                .into_iter()
                .enumerate();
            sums.map(|(index, (sum, magnitude))| {
                let scale = scale(&a_scales, index / n) * scale(&b_scales, index % n);
                (sum * scale + f64::from(bias[index % n]), magnitude * scale)
            })
            .collect()
        })
    }
}

/// `values` as `dtype` holds them.
pub fn round_to(dtype: DType, values: &[f32]) -> Vec<f32> {
    download(&upload(&Device::cpu(), values, dtype, [values.len()]))
}

/// The most that rounding to f32, and then to `dtype`, can move `value`.
fn rounding_error(dtype: DType, value: f64) -> f64 {
    let (precision, least_normal) = match dtype {
        DType::F32 => (24, -126),
        DType::F16 => (11, -14),
        DType::BF16 => (8, -126),
        _ => panic!("{dtype} output is tested on exact data"),
    };
    value.abs().max(2f64.powi(least_normal)) * (2f64.powi(-precision) + 2f64.powi(-24))
}

/// Where two matrices differ.
pub struct Mismatch(String);

impl Mismatch {
    /// Compares row-major matrices of `cols` columns. NaN equals NaN.
    pub fn exact(got: &[f32], expected: &[f32], cols: usize) -> Option<Self> {
        Self::find(got, expected, cols, |_| 0.0)
    }

    /// As [`exact`](Self::exact), with a tolerance for each index.
    pub fn find<T: Copy + Into<f64>>(
        got: &[f32],
        expected: &[T],
        cols: usize,
        tolerance: impl Fn(usize) -> f64,
    ) -> Option<Self> {
        assert_eq!(got.len(), expected.len(), "the sizes differ");
        let pair = |index: usize| (f64::from(got[index]), expected[index].into());
        let is_right = |index: usize| {
            let (got, expected): (f64, f64) = pair(index);
            got == expected
                || (got.is_nan() && expected.is_nan())
                || (got - expected).abs() <= tolerance(index)
        };
        let wrong: Vec<usize> = (0..got.len()).filter(|&index| !is_right(index)).collect();
        let (&first, &last) = (wrong.first()?, wrong.last()?);
        let wrong_cols = || wrong.iter().map(|index| index % cols);
        let (got_first, expected_first) = pair(first);
        Some(Self(format!(
            "{} of {} wrong in rows {}..={}, columns {}..={}; \
             [{}, {}] is {got_first}, expected {expected_first} ± {}",
            wrong.len(),
            got.len(),
            first / cols,
            last / cols,
            wrong_cols().min()?,
            wrong_cols().max()?,
            first / cols,
            first % cols,
            tolerance(first),
        )))
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Asserts that row-major matrices of `cols` columns are equal. NaN equals NaN.
#[track_caller]
pub fn assert_same(got: &[f32], expected: &[f32], cols: usize, context: impl fmt::Display) {
    if let Some(mismatch) = Mismatch::exact(got, expected, cols) {
        panic!("{mismatch}\n{context}");
    }
}

/// A matrix's place in a larger buffer of NaN, which shows up stray reads and writes.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    rows: usize,
    cols: usize,
    left: usize,
    /// The columns of the whole buffer.
    pub width: usize,
}

impl Frame {
    /// `left` and `right` columns beside the matrix, and one row below it.
    pub fn new([rows, cols]: [usize; 2], left: usize, right: usize) -> Self {
        Self {
            rows,
            cols,
            left,
            width: left + cols + right,
        }
    }

    /// The whole buffer's values, given the matrix's.
    pub fn around(&self, values: &[f32]) -> Vec<f32> {
        let mut whole = vec![f32::NAN; (self.rows + 1) * self.width];
        for row in 0..self.rows {
            whole[row * self.width + self.left..][..self.cols]
                .copy_from_slice(&values[row * self.cols..][..self.cols]);
        }
        whole
    }

    /// The whole buffer on a device, given the matrix's values.
    pub fn upload(&self, device: &Device, values: &[f32], dtype: DType) -> Tensor {
        upload(
            device,
            &self.around(values),
            dtype,
            [self.rows + 1, self.width],
        )
    }

    /// The whole buffer on a device, all NaN.
    pub fn blank(&self, device: &Device, dtype: DType) -> Tensor {
        self.upload(device, &vec![f32::NAN; self.rows * self.cols], dtype)
    }

    /// The matrix within the buffer.
    pub fn view<'a>(&self, whole: &'a Tensor) -> fp8_ops::TensorRef<'a> {
        let rows = whole.view().slice_rows(..self.rows);
        rows.and_then(|rows| rows.slice_cols(self.left..self.left + self.cols))
            .expect("it fits")
    }

    /// The matrix within the buffer, for writing.
    pub fn view_mut<'a>(&self, whole: &'a mut Tensor) -> fp8_ops::TensorMut<'a> {
        let rows = whole.view_mut().slice_rows(..self.rows);
        rows.and_then(|rows| rows.slice_cols(self.left..self.left + self.cols))
            .expect("it fits")
    }
}
