//! All the arguments of one quantization: their rules, and their form in the C API.

use fp8_core::plumbing::{Launch, check_placement, ensure, error, sys};
use fp8_core::{Granularity, Result, ScaledTensorRef, Shape, Stream, TensorMut, TensorRef};

use super::checks::{check_high_precision, check_shape};
use super::matrices::Matrices;
use super::source::Producer;
use super::{QuantizeOptions, Scaling, Source};
use crate::Activation;

pub(super) const OP: &str = "quantize";

/// The shape of the transpose of `x`, whose leading axes flatten into rows.
pub(super) fn transposed_shape(x: &TensorRef) -> Result<Shape> {
    Shape::new(OP, &[x.cols(), x.rows()])
}

/// One quantized result.
#[derive(Clone, Copy)]
struct Target<'a> {
    /// What errors call the codes and the scales.
    names: [&'static str; 2],
    tensor: ScaledTensorRef<'a>,
    scaling: Scaling<'a>,
}

impl Target<'_> {
    fn check(&self, shape: Shape) -> Result<()> {
        check_shape(OP, self.names[0], self.tensor.shape(), shape)?;
        self.scaling.check(OP, &self.tensor)
    }

    fn to_raw(self, launch: Launch) -> sys::fp8_quantize_output {
        let (_, given) = self.scaling.given();
        sys::fp8_quantize_output {
            codes: launch.matrix(&self.tensor.codes()),
            scales: launch.scales(&self.tensor.scales(), self.tensor.granularity()),
            scaling: self.scaling.to_raw(),
            given: launch.optional_ptr(given),
            rule: self.scaling.rule().unwrap_or_default().to_raw(),
        }
    }
}

/// Views of everything that a quantization reads or writes.
pub(super) struct Job<'a> {
    source: Source<'a>,
    out: Target<'a>,
    transpose: bool,
    transposed_out: Option<Target<'a>>,
    amax_out: Option<TensorRef<'a>>,
    residual_out: Option<TensorRef<'a>>,
    residual_in_place: bool,
}

impl<'a> Job<'a> {
    pub fn new(source: Source<'a>, options: &'a QuantizeOptions, out: ScaledTensorRef<'a>) -> Self {
        let residual_out = options.residual_out.as_ref().map(TensorMut::view);
        Self {
            source,
            out: Target {
                names: ["out", "out.scales"],
                tensor: out,
                scaling: options.scaling,
            },
            transpose: options.transpose,
            transposed_out: options
                .transposed_out
                .as_ref()
                .map(|(out, scaling)| Target {
                    names: ["transposed_out", "transposed_out.scales"],
                    tensor: out.view(),
                    scaling: *scaling,
                }),
            amax_out: options.amax_out.as_ref().map(TensorMut::view),
            residual_out,
            residual_in_place: options.residual_in_place,
        }
    }

    /// Checks all but where the tensors are, and finds the matrices to launch for.
    pub fn check(&self) -> Result<Matrices> {
        let x = &self.source.x;
        self.source.check(OP)?;
        self.check_residual_out()?;
        self.out.check(if self.transpose {
            transposed_shape(x)?
        } else {
            self.source.shape(OP)?
        })?;
        if let Some(transposed) = &self.transposed_out {
            ensure!(
                !self.transpose,
                OP, "transposed_out" => "is given, but `transpose` already makes `out` that"
            );
            transposed.check(transposed_shape(x)?)?;
        }
        if let Some(amax) = &self.amax_out {
            check_high_precision(OP, "amax_out", amax.dtype())?;
            ensure!(
                amax.len() == 1,
                OP, "amax_out" => "must hold 1 element, but it is {}",
                amax.shape()
            );
        }
        self.check_producer()?;
        self.matrices()
    }

    fn check_residual_out(&self) -> Result<()> {
        let Source {
            producer, residual, ..
        } = &self.source;
        if self.residual_in_place {
            ensure!(
                *producer == Producer::RmsNorm,
                OP, "residual_in_place" => "is given, but {producer} takes none"
            );
            ensure!(
                residual.is_none(),
                OP => "give `residual` or `residual_in_place`, but not both"
            );
        } else if self.residual_out.is_some() {
            ensure!(
                residual.is_some(),
                OP, "residual_out" => "is given, but there is no `residual` to add"
            );
        }
        self.source
            .check_like_x(OP, self.residual_out_name(), self.residual_out.as_ref())
    }

    fn residual_out_name(&self) -> &'static str {
        if self.residual_in_place {
            "residual_in_place"
        } else {
            "residual_out"
        }
    }

    /// A producer makes one row at a time, so a scale covers part of a row, a row, or everything.
    fn check_producer(&self) -> Result<()> {
        let (producer, granularity) = (self.source.producer, self.out.tensor.granularity());
        if producer == Producer::None {
            return Ok(());
        }
        ensure!(
            !self.transpose && self.transposed_out.is_none(),
            OP => "the result of {producer} cannot be transposed"
        );
        ensure!(
            matches!(
            granularity,
            Granularity::PerTensor | Granularity::PerRow | Granularity::Group1x128
            ),
            OP => "{producer} must be scaled per tensor, row or 1×128 block, but `out` is scaled \
             {granularity}"
        );
        Ok(())
    }

    /// Each matrix is quantized by a launch of its own, so no other output may depend on several.
    fn matrices(&self) -> Result<Matrices> {
        let (x, out) = (self.source.x, &self.out.tensor);
        let input_granularity = self.source.scaled.map(|x| x.granularity());
        let granularities = [
            input_granularity.unwrap_or(out.granularity()),
            out.granularity(),
        ];
        let is_split =
            |granularity, x| matches!(Matrices::of(granularity, &[x]), Matrices::FirstAxis(_));
        if !input_granularity.is_some_and(|granularity| is_split(granularity, x))
            && !is_split(granularities[1], out.codes())
        {
            return Ok(Matrices::Flattened);
        }
        let is_alone = !self.transpose && self.transposed_out.is_none() && self.amax_out.is_none();
        if is_alone && granularities == [Granularity::FirstAxis; 2] {
            return Ok(Matrices::of(Granularity::FirstAxis, &[x, out.codes()]));
        }
        Err(error!(
            Unsupported,
            OP => "scales along the first axis combine with a transpose, `amax_out` or another \
             granularity only in a matrix, but `x` is {}",
            x.shape()
        ))
    }

    pub fn check_placement(&self, stream: &Stream, workspace: Option<&TensorRef>) -> Result<()> {
        let (source, out, transposed) = (&self.source, &self.out, self.transposed_out.as_ref());
        let input_scales = source.scaled.map(|x| x.scales());
        let inputs = [
            ("x", Some(&source.x)),
            ("x.scales", input_scales.as_ref()),
            ("weight", source.weight.as_ref()),
            ("bias", source.bias.as_ref()),
            ("residual", source.residual.as_ref()),
            ("up", source.up.as_ref()),
            ("indices", source.indices.as_ref()),
            out.scaling.given(),
            transposed.map_or(("", None), |target| target.scaling.given()),
        ];
        let names = transposed.map_or([""; 2], |target| target.names);
        let parts = transposed.map(|target| [target.tensor.codes(), target.tensor.scales()]);
        let outputs = [
            (out.names[0], Some(&out.tensor.codes())),
            (out.names[1], Some(&out.tensor.scales())),
            (names[0], parts.as_ref().map(|[codes, _]| codes)),
            (names[1], parts.as_ref().map(|[_, scales]| scales)),
            ("amax_out", self.amax_out.as_ref()),
            (self.residual_out_name(), self.residual_out.as_ref()),
            ("workspace", workspace),
        ];
        check_placement(OP, stream, &inputs, &outputs)
    }

    /// The arguments of the C API, less the workspace.
    pub fn to_raw(&self, launch: Launch) -> sys::fp8_quantize_args {
        let source = &self.source;
        let matrix = |view: &Option<TensorRef>| {
            view.as_ref()
                .map(|view| launch.matrix(view))
                .unwrap_or_default()
        };
        let (out, transposed) = match self.transpose {
            true => (None, Some(self.out)),
            false => (Some(self.out), self.transposed_out),
        };
        sys::fp8_quantize_args {
            struct_size: size_of::<sys::fp8_quantize_args>(),
            in_: launch.matrix(&source.x),
            in_scales: (source
                .scaled
                .map(|x| launch.scales(&x.scales(), x.granularity())))
            .unwrap_or_default(),
            out: out.map(|target| target.to_raw(launch)).unwrap_or_default(),
            transposed: transposed
                .map(|target| target.to_raw(launch))
                .unwrap_or_default(),
            amax: matrix(&self.amax_out),
            producer: match source.producer {
                Producer::None => sys::FP8_PRODUCER_NONE,
                Producer::LayerNorm => sys::FP8_PRODUCER_LAYER_NORM,
                Producer::RmsNorm => sys::FP8_PRODUCER_RMS_NORM,
                Producer::Gated(Activation::Silu) => sys::FP8_PRODUCER_SILU_MUL,
                Producer::Gated(Activation::Gelu) => sys::FP8_PRODUCER_GELU_MUL,
                Producer::Gated(Activation::GeluTanh) => sys::FP8_PRODUCER_GELU_TANH_MUL,
                Producer::Gather => sys::FP8_PRODUCER_GATHER,
            },
            epsilon: if source.producer.is_norm() {
                source.epsilon_or_default()
            } else {
                0.0
            },
            weight: matrix(&source.weight),
            bias: matrix(&source.bias),
            residual: matrix(if self.residual_in_place {
                &self.residual_out
            } else {
                &source.residual
            }),
            residual_out: matrix(&self.residual_out),
            up: matrix(&source.up),
            indices: launch.optional_ptr(source.indices.as_ref()),
            ..Default::default()
        }
    }
}
