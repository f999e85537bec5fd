//! A frozen layer over borrowed memory, and the steps that it takes.

use fp8_core::plumbing::{check_placement, ensure};
use fp8_core::{DType, Device, Format, Granularity, Result, ScaledTensorRef, Shape, TensorRef};

use super::{Activations, FORWARD, unquantized};
use crate::linear::FrozenWeight;
use crate::linear::arena::has_aligned_rows;
use crate::linear::checks::check_bias;
use crate::linear::runner::Runner;
use crate::linear::weight::Weight;
use crate::matmul::{Matmul, check_tensor_core_format};
use crate::quantize::round_into;
use crate::{
    MatmulOptions, QuantizeOptions, Scaling, Source, quantize_into, quantize_workspace_size,
};

/// The parts of a frozen layer, wherever they are kept.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct FrozenRef<'a> {
    pub(super) weight: Weight<'a>,
    pub(super) bias: Option<TensorRef<'a>>,
    activations: Activations,
    input_scale: Option<TensorRef<'a>>,
}

/// A layer's input, as its GEMM reads it.
#[derive(Clone, Copy)]
pub(super) enum Prepared<'a> {
    Quantized(ScaledTensorRef<'a>),
    Unquantized(TensorRef<'a>),
}

impl<'a> FrozenRef<'a> {
    /// `input_scale` is a static scale on the device, which takes the place of a dynamic one.
    #[inline]
    pub fn new(
        weight: &'a impl FrozenWeight,
        bias: Option<TensorRef<'a>>,
        activations: Activations,
        input_scale: Option<TensorRef<'a>>,
    ) -> Self {
        Self {
            weight: weight.as_weight(),
            bias,
            activations,
            input_scale,
        }
    }

    /// Checks that the parts go together.
    pub fn check(&self, op: &str) -> Result<()> {
        let (dtype, device) = (self.weight.storage().dtype(), self.device());
        check_bias(op, self.bias.as_ref(), self.weight.shape())?;
        let stream = device.default_stream();
        check_placement(op, &stream, &[("bias", self.bias.as_ref())], &[])?;
        match self.weight.scheme() {
            Some(_) if device.is_cpu() => {}
            Some((format, _)) => check_tensor_core_format(op, "weight", format)?,
            None => {
                ensure!(
                    dtype.is_high_precision(),
                    op, "weight" => "must be f32, f16 or bf16, or have scales, but it is {dtype}"
                );
            }
        }
        self.activations.check(op, self.weight)
    }

    pub(super) fn device(&self) -> &'a Device {
        self.weight.storage().device()
    }

    /// N and K.
    pub fn sizes(&self) -> [usize; 2] {
        let shape = self.weight.shape();
        [shape[0], shape[1]]
    }

    pub(super) fn input_scaling(&self) -> Option<(Granularity, Scaling<'a>)> {
        let cast = self.activations.cast()?;
        let scaling = (self.input_scale).map_or(Scaling::Dynamic(cast.rule), Scaling::Scale);
        Some((cast.granularity, scaling))
    }

    /// Whether both are known to prepare an input alike. The host cannot compare static scales.
    pub(super) fn prepares_like(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|layer| {
            let scale = layer.input_scale.map(|it| it.as_ptr());
            (layer.activations, scale, layer.weight_dtype())
        });
        own == others
    }

    /// That of a weight that is not quantized.
    fn weight_dtype(&self) -> Option<DType> {
        match self.weight {
            Weight::Unquantized(weight) => Some(weight.dtype()),
            _ => None,
        }
    }

    /// Checks that the layer can read `x`, whose values have this shape.
    pub(super) fn check_input(&self, x: &Source, shape: Shape) -> Result<()> {
        let [n, k] = self.sizes();
        ensure!(
            shape.last() == Some(&k),
            FORWARD, "x" => "must have {k} columns, as `weight` is {n}×{k}, but it is {shape}"
        );
        let Some(scaled) = x.scaled else {
            return Ok(());
        };
        let (format, granularity) = (scaled.format(), scaled.granularity());
        let expected = self.activations.cast().map(|cast| cast.granularity);
        ensure!(
            format == Format::E4M3 && Some(granularity) == expected,
            FORWARD, "x" => "is {format} scaled {granularity}, but the layer's activations are {}; \
             give it the values, or quantize them as its `input_scaling` says",
            expected.map_or("not quantized".into(), |it| format!("E4M3 scaled {it}"))
        );
        Ok(())
    }

    /// Brings `x` into the form that the GEMM reads. `sum` receives a norm's input plus its residual.
    pub(super) fn prepare<'r>(
        &self,
        runner: &mut Runner<'r>,
        x: Source<'r>,
        sum: Option<TensorRef<'r>>,
    ) -> Result<Prepared<'r>> {
        if let Some(scaled) = x.scaled {
            return Ok(Prepared::Quantized(scaled));
        }
        let Some((granularity, scaling)) = self.input_scaling() else {
            return self.round(runner, x, sum).map(Prepared::Unquantized);
        };
        let shape = x.shape(FORWARD)?;
        let out = runner.take_scaled(shape, granularity)?;
        let mut options = QuantizeOptions::from(scaling);
        if let Some(sum) = sum {
            options = options.residual_out(runner.writable(sum)?);
        }
        let writable = runner.writable_scaled(out)?;
        match runner.live()? {
            Some((stream, ref mut scratch)) => quantize_into(stream, x, options, writable, scratch),
            None => runner.needs(quantize_workspace_size(x, &options, &writable)?),
        }?;
        Ok(Prepared::Quantized(out))
    }

    /// The values of `x` in aligned rows, and in the weight's dtype or else in 16 bits.
    fn round<'r>(
        &self,
        runner: &mut Runner<'r>,
        x: Source<'r>,
        sum: Option<TensorRef<'r>>,
    ) -> Result<TensorRef<'r>> {
        let dtype = self.weight_dtype().unwrap_or(match x.x.dtype() {
            DType::F32 => DType::BF16,
            dtype => dtype,
        });
        if x.is_plain() {
            return match x.x.dtype() == dtype && has_aligned_rows(&x.x) {
                true => Ok(x.x),
                false => runner.copy_as(x.x, dtype),
            };
        }
        let values = runner.take(dtype, matrix_of(x.shape(FORWARD)?))?;
        if let Some(stream) = runner.stream {
            let sum = sum.map(|sum| runner.writable(sum)).transpose()?;
            round_into(FORWARD, stream, x, sum, runner.writable(values)?)?;
        }
        Ok(values)
    }

    /// The options of the layer's GEMM.
    pub(super) fn options(&self, given: &MatmulOptions<'a>) -> Result<MatmulOptions<'a>> {
        ensure!(
            self.bias.is_none() || given.bias.is_none(),
            FORWARD, "options" => "must have no bias, since the layer has one; build the layer \
             with their sum"
        );
        let options = given.pad_k(true);
        Ok(self.bias.map_or(options, |bias| options.bias(bias)))
    }

    pub(super) fn multiply<'r>(
        &self,
        runner: &mut Runner<'r>,
        x: Prepared<'r>,
        options: &MatmulOptions<'a>,
        out: TensorRef<'r>,
    ) -> Result<()>
    where
        'a: 'r,
    {
        let options = &self.options(options)?;
        let matmul = match (x, self.weight) {
            (Prepared::Quantized(x), Weight::Dense(weight)) => Matmul::scaled(x, weight, options),
            (Prepared::Quantized(x), Weight::Packed(weight)) => Matmul::sparse(x, weight, options),
            (Prepared::Unquantized(x), Weight::Dense(weight)) => {
                Matmul::weight_only(x, weight, options)
            }
            (Prepared::Unquantized(x), Weight::Unquantized(weight)) => {
                return unquantized::multiply(runner, x, weight, options, out);
            }
            _ => unreachable!("`check` and `check_input` refuse it"),
        };
        runner.run(&matmul, out)
    }
}

impl<'r> Runner<'r> {
    /// Memory for E4M3 codes of this shape, and their scales.
    pub(super) fn take_scaled(
        &mut self,
        shape: Shape,
        granularity: Granularity,
    ) -> Result<ScaledTensorRef<'r>> {
        let codes = self.take(DType::E4M3, matrix_of(shape))?;
        let scales = granularity.scales_shape(codes.shape());
        let scales = self.take(DType::F32, matrix_of(scales))?;
        ScaledTensorRef::from_parts(codes.reshape(shape)?, scales, granularity, DType::F32)
    }
}

/// The rows and the columns of a shape whose leading axes flatten.
pub(super) fn matrix_of(shape: Shape) -> [usize; 2] {
    let (&cols, leading) = shape.split_last().unwrap_or((&1, &[]));
    [leading.iter().product(), cols]
}
