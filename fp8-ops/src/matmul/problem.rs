//! A GEMM without its data, and the rules that need no data to check.

use fp8_core::plumbing::{ensure, error};
use fp8_core::{DType, Format, Granularity, Result, Shape};

use super::Settings;

/// A GEMM without its data: all that its plan and its workspace depend on.
///
/// ```
/// use fp8_ops::{DType, Device, Format, MatmulOptions, MatmulProblem};
///
/// let device = Device::cpu(); // or Device::cuda(0)?
/// let options = MatmulOptions::new(DType::BF16);
/// let problem = MatmulProblem::new([16, 4096, 4096], [Format::E4M3; 2], &options);
/// for plan in problem.plans(&device)?.iter().take(3) {
///     println!("{plan}");
/// }
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatmulProblem {
    pub(crate) kind: Kind,
    pub(crate) batching: Batching,
    /// M, N and K.
    pub(crate) sizes: [usize; 3],
    pub(crate) dtypes: [DType; 2],
    /// The granularity of `b`, if its scales vary along K.
    pub(crate) blocks: Option<Granularity>,
    /// If so, N is the width of the output, which is half the rows of `b`.
    pub(crate) gated: bool,
    pub(crate) settings: Settings,
}

/// What a problem multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// Two dense FP8 operands.
    Scaled,
    /// A high-precision `a`, and a dense FP8 `b`.
    WeightOnly,
    /// A dense FP8 `a`, and a 2:4 sparse `b`.
    Sparse,
}

/// How many products a problem has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Batching {
    Single,
    Batched(usize),
    /// One for each expert, over a group of rows whose size is on the device.
    Grouped(usize),
    /// One for each expert, over a range of K whose size is on the device.
    AlongK(usize),
}

impl MatmulProblem {
    /// The same problem with `b` scaled so, and `a` to match. Block scales have plans of their own.
    #[must_use]
    pub fn b_granularity(mut self, granularity: Granularity) -> Self {
        let whole_rows = matches!(granularity, Granularity::PerTensor | Granularity::PerRow);
        self.blocks = (!whole_rows).then_some(granularity);
        self
    }

    /// The problem of [`batched_mm`](super::batched_mm) with `count` such products.
    #[must_use]
    pub fn batched(mut self, count: usize) -> Self {
        self.batching = Batching::Batched(count);
        self
    }

    /// The problem of [`grouped_mm`](super::grouped_mm) with this many experts. M is the
    /// [rows of an average group](super::Groups::expected_rows).
    #[must_use]
    pub fn grouped(mut self, experts: usize) -> Self {
        self.batching = Batching::Grouped(experts);
        self
    }

    /// The problem of [`Groups::along_k`](super::Groups::along_k) with this many groups. K is that
    /// of an average group.
    #[must_use]
    pub fn grouped_along_k(mut self, groups: usize) -> Self {
        self.batching = Batching::AlongK(groups);
        self
    }

    /// The public function that solves such a problem, which errors name.
    #[inline]
    pub(crate) fn op(&self) -> &'static str {
        self.kind.op(self.batching, self.gated)
    }

    /// N, or twice that if `b` has both a gate and an up projection.
    #[inline]
    pub(super) fn b_rows(&self) -> usize {
        self.sizes[1] << u8::from(self.gated)
    }

    /// Whether no vendor's library and no reference kernel can compute it.
    #[inline]
    pub(crate) fn needs_our_kernels(&self) -> bool {
        self.kind == Kind::Sparse || self.gated
    }

    /// The granularities of `a` and `b`, as far as a problem without operands tells.
    pub(super) fn granularities(&self) -> [Granularity; 2] {
        self.blocks
            .map_or([Granularity::PerRow; 2], |b| [Granularity::Group1x128, b])
    }

    /// The rules that hold on every device and back end, given how `a` and `b` are scaled.
    #[inline]
    pub(super) fn check(&self, [a_scales, b_scales]: [Granularity; 2]) -> Result<()> {
        use Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
        let (op, [a, b], out) = (self.op(), self.dtypes, self.settings.out_dtype);
        let (sizes, count) = (self.sizes, self.batching.count().unwrap_or(1));
        let fits = |size| i64::try_from(size).is_ok();
        ensure!(sizes.into_iter().all(fits), op => "the sizes {sizes:?} overflow 63 bits");
        ensure!(fits(count), op => "a count of {count} overflows 63 bits");
        ensure!(
            out.is_high_precision() || matches!(out, DType::E4M3 | DType::E5M2),
            op, "out" => "must be f32, f16, bf16, E4M3 or E5M2, but it is {out}"
        );
        ensure!(
            out.is_high_precision() || !self.settings.add_to_output,
            op, "out" => "is {out}, but adding to the output needs f32, f16 or bf16"
        );
        ensure!(b.format().is_some(), op, "b" => "must be FP8, but it is {b}");
        if self.gated {
            self.check_gate()?;
        }
        if self.batching.is_along_k() && b_scales == Block128x128 {
            return Err(error!(
                Unsupported,
                op, "b" => "is scaled {b_scales}, but groups along K need scales per tensor, per \
                 row or per 1×128 block"
            ));
        }
        if self.kind == Kind::WeightOnly {
            ensure!(a.is_high_precision(), op, "a" => "must be f32, f16 or bf16, but it is {a}");
            return check_weight_only_granularity(op, "b", b_scales);
        }
        ensure!(a.format().is_some(), op, "a" => "must be FP8, but it is {a}");
        match (a_scales, b_scales) {
            (PerTensor | PerRow, PerTensor | PerRow) => Ok(()),
            _ if self.kind == Kind::Sparse => {
                check_granularity(op, "b", b_scales)?;
                check_granularity(op, "a", a_scales)
            }
            (Group1x128, Group1x128 | Block128x128) => Ok(()),
            _ => Err(error!(Unsupported, op, "a" => "is scaled {a_scales} and").with(|message| {
                message.other = "b".into();
                message.detail = format!(
                    " {b_scales}, but each must be scaled per tensor or per row, or else the first \
                     per 1×128 block and the second per 1×128 or 128×128 block"
                );
            })),
        }
    }

    /// The further rules of a GPU's tensor cores.
    #[inline]
    pub(super) fn check_tensor_core_dtypes(&self) -> Result<()> {
        if self.dtypes[0] == DType::F32 {
            return Err(error!(
                Unsupported,
                self.op(), "a" => "is f32, but the tensor cores take f16 or bf16; cast it, or use \
                 the `reference` back end"
            ));
        }
        for (name, dtype) in ["a", "b"].into_iter().zip(self.dtypes) {
            if let Some(format) = dtype.format() {
                check_tensor_core_format(self.op(), name, format)?;
            }
        }
        Ok(())
    }
}

impl Kind {
    #[inline]
    pub fn op(self, batching: Batching, gated: bool) -> &'static str {
        match (batching, self) {
            (Batching::Single, _) if gated => "gated_mm",
            _ if gated => "grouped_gated_mm",
            (Batching::Batched(_), _) => "batched_mm",
            (Batching::Grouped(_) | Batching::AlongK(_), _) => "grouped_mm",
            (Batching::Single, Self::Scaled) => "scaled_mm",
            (Batching::Single, Self::WeightOnly) => "weight_only_mm",
            (Batching::Single, Self::Sparse) => "sparse_mm",
        }
    }

    /// [`output_shape`](Batching::output_shape), for sizes that are not yet known to make shapes.
    pub fn output_shape_of(self, batching: Batching, a: &[usize], b: &[usize]) -> Result<Shape> {
        let op = self.op(batching, false);
        batching.output_shape(op, &Shape::new(op, a)?, &Shape::new(op, b)?)
    }
}

impl Batching {
    /// The shape of the output, if operands of these shapes go together.
    #[inline(always)]
    pub fn output_shape(self, op: &str, a: &Shape, b: &Shape) -> Result<Shape> {
        let shape = match (self, &**a, &**b) {
            (Batching::AlongK(count), &[.., m, _], &[.., n, _]) => Shape::new(op, &[count, m, n])?,
            (Batching::Single, _, &[n, _]) | (Batching::Grouped(_), [_, _], &[_, n, _]) => {
                a.with_cols(n)
            }
            (Batching::Single, ..) => {
                return Err(
                    error!(InvalidArgument, op, "b" => "must be an N×K matrix, but it is {b}"),
                );
            }
            (_, &[count, m, _], &[b_count, n, _]) => {
                ensure!(
                    count == b_count,
                    op => "the operands must have as many matrices, but they are {a} and {b}"
                );
                Shape::new(op, &[count, m, n])?
            }
            (Batching::Grouped(_), ..) => {
                return Err(error!(
                    InvalidArgument,
                    op, "b" => "must be E×N×K, against M×K or E×M×K, but the operands are {a} and \
                     {b}"
                ));
            }
            (_, &[count, m, _], &[n, _]) | (_, &[m, _], &[count, n, _]) => {
                Shape::new(op, &[count, m, n])?
            }
            _ => {
                return Err(error!(
                    InvalidArgument,
                    op => "one operand must have three axes and the other two or three, but they \
                     are {a} and {b}"
                ));
            }
        };
        ensure!(
            a.last() == b.last(),
            op, "a" => "is {a}, but must have the same K columns as the other operand, which is {b}"
        );
        Ok(shape)
    }

    #[inline]
    pub fn is_along_k(self) -> bool {
        matches!(self, Self::AlongK(_))
    }

    /// The number of products, unless there is just the one of a plain GEMM.
    #[inline]
    pub fn count(self) -> Option<usize> {
        match self {
            Self::Single => None,
            Self::Batched(count) | Self::Grouped(count) | Self::AlongK(count) => Some(count),
        }
    }
}

/// Checks that the argument `name` is E4M3 or E5M2.
#[inline]
pub fn check_tensor_core_format(op: &str, name: &str, format: Format) -> Result<()> {
    match format {
        Format::E4M3 | Format::E5M2 => Ok(()),
        _ => Err(error!(
            Unsupported,
            op, name => "is {format}, which NVIDIA's tensor cores cannot multiply; \
             requantize it to E4M3 or E5M2"
        )),
    }
}

/// Checks that the argument `name` is scaled as the weight of a weight-only GEMM can be.
pub fn check_weight_only_granularity(op: &str, name: &str, granularity: Granularity) -> Result<()> {
    match granularity {
        Granularity::PerTensor | Granularity::PerRow | Granularity::Block128x128 => Ok(()),
        _ => Err(error!(
            Unsupported,
            op, name => "must be scaled per tensor or per row, or per 128×128 block, to go with \
             unquantized activations, but it is scaled {granularity}"
        )),
    }
}

/// Checks that the argument `name` is scaled per tensor or per row.
pub fn check_granularity(op: &str, name: &str, granularity: Granularity) -> Result<()> {
    match granularity {
        Granularity::PerTensor | Granularity::PerRow => Ok(()),
        _ => Err(error!(
            Unsupported,
            op, name => "must be scaled per tensor or per row, but it is scaled {granularity}"
        )),
    }
}
