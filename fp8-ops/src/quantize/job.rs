//! All the arguments of one quantization: their rules, and their form in the C API.

use fp8_core::plumbing::{Launch, check_placement, ensure, error, sys};
use fp8_core::{Granularity, Result, ScaledTensorRef, Shape, Stream, TensorMut, TensorRef};

use super::checks::{check_high_precision, check_shape};
use super::matrices::Matrices;
use super::source::Producer;
use super::{QuantizeOptions, Scaling, Source};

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
            producer,
            residual,
            heads,
            ..
        } = &self.source;
        if self.residual_in_place {
            ensure!(
                *producer == Producer::RmsNorm,
                OP, "residual_in_place" => "is given, but {producer} takes none"
            );
            ensure!(heads.is_none(), OP, "residual_in_place" => "is given, but does not go with `heads`");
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
        let (source, granularity) = (&self.source, self.out.tensor.granularity());
        if source.is_plain() {
            return Ok(());
        }
        ensure!(
            !self.transpose && self.transposed_out.is_none(),
            OP => "the result of {} cannot be transposed", source.description()
        );
        ensure!(
            matches!(
            granularity,
            Granularity::PerTensor | Granularity::PerRow | Granularity::Group1x128
            ),
            OP => "{} must be scaled per tensor, row or 1×128 block, but `out` is scaled \
             {granularity}",
            source.description()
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
        let [x, weight, bias, residual, up, indices] = source.inputs();
        let inputs = [
            x,
            ("x.scales", input_scales.as_ref()),
            weight,
            bias,
            residual,
            up,
            indices,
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
        let matrix = |view: &Option<TensorRef>| {
            view.as_ref()
                .map(|view| launch.matrix(view))
                .unwrap_or_default()
        };
        let (out, transposed) = match self.transpose {
            true => (None, Some(self.out)),
            false => (Some(self.out), self.transposed_out),
        };
        let inputs = self.source.to_raw(launch);
        let residual_out = matrix(&self.residual_out);
        sys::fp8_quantize_args {
            out: out.map(|target| target.to_raw(launch)).unwrap_or_default(),
            transposed: transposed
                .map(|target| target.to_raw(launch))
                .unwrap_or_default(),
            amax: matrix(&self.amax_out),
            residual: if self.residual_in_place {
                residual_out
            } else {
                inputs.residual
            },
            residual_out,
            ..inputs
        }
    }
}
