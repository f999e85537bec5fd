//! The FP8 weights of one projection of a layer's experts.

use fp8_core::plumbing::{check_placement, ensure, in_op};
use fp8_core::{Granularity, Result, Tensor, TensorRef};

use crate::matmul::check_tensor_core_format;
use crate::quantize::check_high_precision;
use crate::{MatmulOptions, ScaledBatch};

const OP: &str = "Projection::new";

/// What a [`Projection`] is made of: a [`Tensor`], or a view of memory that a framework owns.
pub trait Storage: sealed::View {}

impl<T: sealed::View> Storage for T {}

mod sealed {
    use fp8_core::{Tensor, TensorRef};

    pub trait View {
        fn as_view(&self) -> TensorRef<'_>;
    }

    impl View for Tensor {
        fn as_view(&self) -> TensorRef<'_> {
            self.view()
        }
    }

    impl View for TensorRef<'_> {
        fn as_view(&self) -> TensorRef<'_> {
            *self
        }
    }
}

/// One projection of `E` experts: FP8 weights of `[E, N, K]`, their scales, and optional biases.
#[derive(Debug)]
pub struct Projection<T = Tensor> {
    codes: T,
    scales: T,
    granularity: Granularity,
    bias: Option<T>,
}

impl<T: Storage> Projection<T> {
    /// Joins the parts. Each expert has a grid of scales of its own, as for
    /// [`ScaledBatch::from_parts`], and `bias` is `[E, N]`.
    ///
    /// # Errors
    ///
    /// If the codes are not FP8 with three axes, another part does not fit them or is on another
    /// device, or the tensor cores do not take their format.
    pub fn new(codes: T, scales: T, granularity: Granularity, bias: Option<T>) -> Result<Self> {
        let projection = Self {
            codes,
            scales,
            granularity,
            bias,
        };
        projection.check()?;
        Ok(projection)
    }

    /// `[E, N, K]`.
    pub fn codes(&self) -> TensorRef<'_> {
        self.codes.as_view()
    }

    /// One grid for each expert.
    pub fn scales(&self) -> TensorRef<'_> {
        self.scales.as_view()
    }

    /// Which codes of one expert share a scale.
    pub fn granularity(&self) -> Granularity {
        self.granularity
    }

    /// `[E, N]`.
    pub fn bias(&self) -> Option<TensorRef<'_>> {
        self.bias.as_ref().map(T::as_view)
    }

    pub(super) fn sizes(&self) -> [usize; 3] {
        let shape = self.codes().shape();
        [shape[0], shape[1], shape[2]]
    }

    pub(super) fn batch(&self) -> Result<ScaledBatch<'_>> {
        ScaledBatch::from_parts(self.codes(), self.scales(), self.granularity)
    }

    /// How the rows that it multiplies are scaled.
    pub(super) fn input_granularity(&self) -> Granularity {
        match self.granularity {
            Granularity::PerTensor | Granularity::PerRow => Granularity::PerRow,
            _ => Granularity::Group1x128,
        }
    }

    pub(super) fn with_bias<'a>(&'a self, options: MatmulOptions<'a>) -> MatmulOptions<'a> {
        self.bias().map_or(options, |bias| options.bias(bias))
    }

    fn check(&self) -> Result<()> {
        use Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
        let (codes, scales, bias) = (self.codes(), self.scales(), self.bias());
        let (shape, granularity) = (codes.shape(), self.granularity);
        ensure!(
            shape.len() == 3 && !codes.is_empty(),
            OP, "codes" => "must be E×N×K, with no size of 0, but they are {shape}"
        );
        ensure!(
            matches!(granularity, PerTensor | PerRow | Group1x128 | Block128x128),
            OP, "granularity" => "must be per tensor, per row, 1×128 or 128×128, but it is \
             {granularity}"
        );
        self.batch().map_err(in_op(OP))?;
        let others = [("scales", Some(&scales)), ("bias", bias.as_ref())];
        check_placement(OP, &codes.device().default_stream(), &others, &[])?;
        if let Some(bias) = bias {
            check_high_precision(OP, "bias", bias.dtype())?;
            ensure!(
                bias.shape() == [shape[0], shape[1]],
                OP, "bias" => "must be {}×{}, as the codes are {shape}, but it is {}",
                shape[0],
                shape[1],
                bias.shape()
            );
        }
        match codes.dtype().format() {
            Some(format) if !codes.device().is_cpu() => {
                check_tensor_core_format(OP, "codes", format)
            }
            _ => Ok(()),
        }
    }
}
