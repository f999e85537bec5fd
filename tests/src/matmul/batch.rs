//! Batched and grouped problems.

use std::ops::Range;

use fp8_ops::{
    BatchMut, DType, Device, Granularity, Groups, MatmulOptions, MatmulProblem, Result,
    ScaledBatch, Stream, Tensor, TensorMut, Workspace,
};

use super::{Answers, Frame, Spec, Values, assert_same};
use crate::{Random, download, upload};

/// Which rows each product has.
#[derive(Clone, Debug, PartialEq)]
pub enum Routing {
    /// This many products, of M rows each.
    Batched(usize),
    /// The contiguous layout: the end offset of each group within M rows.
    Contiguous(Vec<i32>),
    /// The masked layout: how many of each group's M rows are in use.
    Masked(Vec<i32>),
}

impl Routing {
    /// Groups of these sizes, in the contiguous layout.
    pub fn contiguous(counts: &[i32]) -> Self {
        let ends = (1..=counts.len()).map(|groups| counts[..groups].iter().sum());
        Self::Contiguous(ends.collect())
    }

    fn count(&self) -> usize {
        match self {
            Self::Batched(count) => *count,
            Self::Contiguous(values) | Self::Masked(values) => values.len(),
        }
    }

    /// The product that a flattened row of the output belongs to.
    fn owner(&self, row: usize, m: usize) -> Option<usize> {
        let is_before = |row: usize, end: i32| (row as i64) < i64::from(end);
        match self {
            Self::Batched(_) => Some(row / m),
            Self::Contiguous(ends) => ends.iter().position(|&end| is_before(row, end)),
            Self::Masked(counts) => is_before(row % m, counts[row / m]).then_some(row / m),
        }
    }
}

/// The groups that end at `offsets`, each clamped to between its start and `limit`.
pub fn group_ranges(offsets: &[i32], limit: usize) -> Vec<Range<usize>> {
    let end = |groups: usize| {
        offsets[..groups]
            .iter()
            .fold(0, |end, &offset| offset.max(end)) as usize
    };
    Vec::from_iter((0..offsets.len()).map(|group| end(group).min(limit)..end(group + 1).min(limit)))
}

/// A description of a batched or a grouped problem.
#[derive(Clone, Debug)]
pub struct BatchSpec {
    /// One product. Its granularities apply to each matrix.
    pub spec: Spec,
    /// Which rows each product has.
    pub routing: Routing,
    /// Whether all products share `a`, `b` and the bias.
    pub shared: [bool; 3],
}

impl Spec {
    /// Many such products, which share nothing but the `a` of the contiguous layout.
    pub fn routed(self, routing: Routing) -> BatchSpec {
        BatchSpec {
            spec: self,
            shared: [matches!(routing, Routing::Contiguous(_)), false, false],
            routing,
        }
    }
}

impl BatchSpec {
    /// Makes the tensors.
    pub fn on(self, device: &Device) -> BatchCase {
        let (spec, random) = (self.spec, &mut Random::new(self.spec.seed));
        let counts = self
            .shared
            .map(|shared| (!shared).then(|| self.routing.count()));
        let [a, b] = [0, 1].map(|side| Stack::new(device, &spec, random, side, counts[side]));
        let shape = [counts[2].unwrap_or(1), spec.sizes[1]];
        let bias = spec.bias_values(random, shape[0] * shape[1]);
        let groups = match &self.routing {
            Routing::Batched(_) => &[][..],
            Routing::Contiguous(values) | Routing::Masked(values) => values,
        };
        BatchCase {
            a,
            b,
            bias: spec.bias.map(|dtype| upload(device, &bias, dtype, shape)),
            values: Tensor::from_slice(device, groups, [groups.len()]).expect("the upload works"),
            spec: self,
        }
    }
}

/// The matrices of one operand.
pub struct Stack {
    /// With three axes, or two if the operand is shared.
    pub codes: Tensor,
    /// With the same number of axes as the codes.
    pub scales: Tensor,
    /// The granularity of each matrix.
    pub granularity: Granularity,
    matrices: Vec<Values>,
}

impl Stack {
    fn new(
        device: &Device,
        spec: &Spec,
        random: &mut Random,
        side: usize,
        count: Option<usize>,
    ) -> Self {
        let (shape, granularity) = ([spec.sizes[side], spec.sizes[2]], spec.granularities[side]);
        let (format, copies) = (spec.formats[side].into(), count.unwrap_or(1));
        let scales_shape = Values::scales_shape(shape, granularity);
        let [len, scales_len] = [shape, scales_shape].map(|[rows, cols]| rows * cols);
        let (codes, scales) = spec
            .data
            .codes_and_scales(random, copies * len, copies * scales_len);
        let stacked = |shape: [usize; 2]| Vec::from_iter(count.into_iter().chain(shape));
        let codes = upload(device, &codes, format, stacked(shape));
        let rounded = download(&codes);
        let matrix = |index: usize| {
            let scales = scales[index * scales_len..][..scales_len].to_vec();
            Values::new(
                rounded[index * len..][..len].to_vec(),
                scales,
                shape[1],
                granularity,
            )
        };
        Self {
            matrices: (0..copies).map(matrix).collect(),
            scales: upload(device, &scales, DType::F32, stacked(scales_shape)),
            codes,
            granularity,
        }
    }

    /// The operand.
    pub fn view(&self) -> ScaledBatch<'_> {
        ScaledBatch::from_parts(&self.codes, &self.scales, self.granularity).expect("the parts fit")
    }

    fn matrix(&self, index: usize) -> &Values {
        &self.matrices[index % self.matrices.len()]
    }
}

/// The tensors of a [`BatchSpec`].
pub struct BatchCase {
    /// What it was made from.
    pub spec: BatchSpec,
    /// Matrices of M×K.
    pub a: Stack,
    /// Matrices of N×K.
    pub b: Stack,
    /// One row of N values, or one for each product.
    pub bias: Option<Tensor>,
    /// The offsets or the counts.
    pub values: Tensor,
}

impl BatchCase {
    /// The default options, with the bias.
    pub fn options(&self, out: DType) -> MatmulOptions<'_> {
        (self.bias.iter()).fold(MatmulOptions::new(out), MatmulOptions::bias)
    }

    /// `None` for a batched problem.
    pub fn groups(&self) -> Option<Groups<'_>> {
        match self.spec.routing {
            Routing::Batched(_) => None,
            Routing::Contiguous(_) => Some(Groups::packed(&self.values)),
            Routing::Masked(_) => Some(Groups::slots(&self.values)),
        }
    }

    /// Overwrites the offsets or the counts in place.
    pub fn reroute(&mut self, routing: Routing) -> Result<()> {
        if let Routing::Contiguous(values) | Routing::Masked(values) = &routing {
            self.values.copy_from_slice(values)?;
        }
        self.spec.routing = routing;
        Ok(())
    }

    /// The flattened rows and the columns of the output.
    pub fn out_sizes(&self) -> [usize; 2] {
        let [m, n, _] = self.spec.spec.sizes;
        match &self.spec.routing {
            Routing::Contiguous(_) => [m, n],
            routing => [routing.count() * m, n],
        }
    }

    /// A matrix of [`out_sizes`](Self::out_sizes), in the shape that the op takes.
    pub fn as_output<'a>(&self, rows: TensorMut<'a>) -> Result<BatchMut<'a>> {
        let [m, n, _] = self.spec.spec.sizes;
        match &self.spec.routing {
            Routing::Contiguous(_) => Ok(rows.into()),
            routing => rows.reshape([routing.count(), m, n]).map(Into::into),
        }
    }

    /// Queues the GEMM into a matrix of [`out_sizes`](Self::out_sizes).
    pub fn queue(&self, stream: &Stream, options: &MatmulOptions, out: TensorMut) -> Result<()> {
        let (a, b, out) = (self.a.view(), self.b.view(), self.as_output(out)?);
        let workspace = &mut Workspace::default();
        match self.groups() {
            Some(groups) => fp8_ops::grouped_mm_into(stream, a, b, groups, options, out, workspace),
            None => fp8_ops::batched_mm_into(stream, a, b, options, out, workspace),
        }
    }

    /// [`queue`](Self::queue) on the default stream, and waits for it.
    pub fn run_into(&self, options: &MatmulOptions, out: TensorMut) -> Result<()> {
        let stream = out.device().default_stream();
        self.queue(&stream, options, out)?;
        stream.synchronize()
    }

    /// A problem of this kind, at any sizes.
    pub fn problem(&self, [m, n, k]: [usize; 3], options: &MatmulOptions) -> MatmulProblem {
        let (spec, count) = (&self.spec.spec, self.spec.routing.count());
        match self.spec.routing {
            Routing::Batched(_) => spec.problem([m, n, k], options).batched(count),
            Routing::Masked(_) => spec.problem([m, n, k], options).grouped(count),
            Routing::Contiguous(_) => {
                let average = m.div_ceil(count.max(1));
                spec.problem([average, n, k], options).grouped(count)
            }
        }
    }

    /// The oracle's result, with NaN in the rows of no group.
    pub fn answers(&self) -> Answers {
        let (spec, [m, n, _]) = (&self.spec, self.spec.spec.sizes);
        let bias = self.bias.as_ref().map_or_else(|| vec![0.0; n], download);
        let rows = self.out_sizes()[0];
        let owners = Vec::from_iter((0..rows).map(|row| spec.routing.owner(row, m)));
        Answers::new(spec.spec.data, [rows, n], |row, col| {
            let Some(index) = owners[row] else {
                return (f64::NAN, 0.0);
            };
            let (sum, magnitude) = self.a.matrix(index).dot(row % m, self.b.matrix(index), col);
            (
                sum + f64::from(bias[(index * n + col) % bias.len()]),
                magnitude,
            )
        })
    }

    /// Asserts that `got` is within the bounds of [`Answers::mismatch`].
    #[track_caller]
    pub fn assert_right(&self, got: &[f32], options: &MatmulOptions) {
        if let Some(mismatch) = self.answers().mismatch(got, options.out_dtype()) {
            panic!("{mismatch}\n{}", self.describe(options));
        }
    }

    /// Runs the GEMM within a frame of NaN. Checks the result, and that the frame is untouched.
    #[track_caller]
    pub fn check(&self, options: &MatmulOptions) {
        let frame = Frame::new(self.out_sizes(), 8, 8);
        let mut whole = frame.blank(self.values.device(), options.out_dtype());
        self.run_into(options, frame.view_mut(&mut whole))
            .unwrap_or_else(|error| panic!("{error}\n{}", self.describe(options)));
        let got = download(frame.view(&whole));
        self.assert_right(&got, options);
        let context = format_args!("the padding changed: {:?}", self.spec);
        assert_same(&download(&whole), &frame.around(&got), frame.width, context);
    }

    /// The problem, its plan and its options, for the message of a failure.
    pub fn describe(&self, options: &MatmulOptions) -> String {
        let plan = (self.problem(self.spec.spec.sizes, options)).plan(self.values.device());
        format!("plan: {plan:?}\n{:?}\n{options:?}", self.spec)
    }
}
