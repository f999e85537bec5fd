//! One quantization, described by plain values, run on guarded tensors and compared with `model`.

mod inputs;
mod output;

use fp8_ops::{
    DType, Device, Format, Granularity, QuantizeOptions, Workspace, quantize_into,
    quantize_workspace_size,
};
use fp8_tests::Random;
use inputs::Inputs;
use output::Output;

use super::guarded::{Guarded, Placement};
use super::model::{self, Rule};
use super::{assert_each, assert_same};

/// How far a norm or an activation may be from the model, as a share of `1 + |value|`. It is
/// thousands of times less than one step of a code.
const PRODUCER_TOLERANCE: f32 = 2e-5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Producer {
    Plain,
    Requantize(Format, Granularity),
    LayerNorm,
    RmsNorm(Residual),
    Gated(fp8_ops::Activation),
    /// From a matrix of this many rows, by random indices of which some are out of range.
    Gather(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    None,
    Added,
    Kept,
    InPlace,
}

#[derive(Clone, Copy, Debug)]
pub enum Mode {
    Dynamic(Rule),
    FromAmax(Rule),
    /// The first block's multiplier. The others' differ from it.
    Multiplier(f32),
    Scale(f32),
}

#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub format: Format,
    pub granularity: Granularity,
    pub mode: Mode,
    pub at: Placement,
}

impl Target {
    pub fn new(format: Format, granularity: Granularity) -> Self {
        Self {
            format,
            granularity,
            mode: Mode::Dynamic(Rule::default()),
            at: Placement::PACKED,
        }
    }

    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    pub fn at(self, at: Placement) -> Self {
        Self { at, ..self }
    }
}

#[derive(Clone, Debug)]
pub struct Case {
    pub seed: u64,
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub at: Placement,
    /// The input is normal noise of about this deviation, around `mean`.
    pub deviation: f32,
    pub mean: f32,
    /// Values that replace some of that noise.
    pub planted: Vec<f32>,
    pub producer: Producer,
    /// The dtypes of a norm's weight and of LayerNorm's bias, and where they lie.
    pub weight: Option<DType>,
    pub bias: Option<DType>,
    pub operands_at: Placement,
    pub epsilon: Option<f32>,
    pub out: Option<Target>,
    pub transposed: Option<Target>,
    pub amax: Option<DType>,
}

impl Case {
    pub fn new(shape: &[usize], dtype: DType, out: Target) -> Self {
        Self {
            seed: shape.iter().sum::<usize>() as u64,
            shape: shape.to_vec(),
            dtype,
            at: out.at,
            deviation: 1.0,
            mean: 0.0,
            planted: Vec::new(),
            producer: Producer::Plain,
            weight: None,
            bias: None,
            operands_at: out.at,
            epsilon: None,
            out: Some(out),
            transposed: None,
            amax: None,
        }
    }

    /// Runs the case, and panics with its description unless every output is right.
    pub fn check(&self, device: &Device) {
        let random = &mut Random::new(self.seed);
        let mut inputs = Inputs::new(device, self, random);
        let [rows, cols] = model::matrix(&self.shape);
        let mut out = self
            .out
            .map(|target| Output::new(device, target, &self.shape));
        let mut transposed = self
            .transposed
            .map(|target| Output::new(device, target, &[cols, rows]));
        let amax_shape = random.pick::<&[usize]>(&[&[1], &[1, 1], &[1, 1, 1]]);
        let mut amax = self
            .amax
            .map(|dtype| Guarded::output(device, dtype, amax_shape, Placement::MISALIGNED));

        let ran = self.run(
            device,
            &mut inputs,
            [out.as_mut(), transposed.as_mut()],
            amax.as_mut(),
        );
        ran.unwrap_or_else(|error| panic!("{self:?}: {error}"));

        let (values, tolerance) = (&inputs.values, self.tolerance());
        if let Some(out) = out {
            out.verify(&format!("{self:?}: out"), values, tolerance);
        }
        if let Some(transposed) = transposed {
            transposed.verify(
                &format!("{self:?}: transposed"),
                &model::transpose(values, [rows, cols]),
                tolerance,
            );
        }
        if let Some(amax) = amax {
            let (what, exact) = (format!("{self:?}: amax"), [model::amax(values)]);
            let bounds =
                widen(&exact, tolerance).map(|bound| model::round_to(amax.view().dtype(), &bound));
            assert_between(&what, &amax.read(&what), &bounds);
        }
        inputs.verify_sum(&format!("{self:?}: residual sum"));
    }

    fn run(
        &self,
        device: &Device,
        inputs: &mut Inputs,
        outputs: [Option<&mut Output>; 2],
        amax: Option<&mut Guarded>,
    ) -> fp8_ops::Result<()> {
        let (source, mut options) = inputs.source(self, QuantizeOptions::new())?;
        let (out, scaling) = match outputs.map(|output| output.map(Output::parts)) {
            [Some(out), Some((transposed, scaling))] => {
                options = options.transposed_out(transposed, scaling);
                out
            }
            [out, transposed] => {
                options = options.transpose(out.is_none());
                out.or(transposed).expect("a case has an output")
            }
        };
        options = options.scaling(scaling);
        if let Some(amax) = amax {
            options = options.amax_out(amax.view_mut());
        }
        let mut workspace =
            Workspace::new(device, quantize_workspace_size(source, &options, &out)?)?;
        quantize_into(
            &device.default_stream(),
            source,
            options,
            out,
            &mut workspace,
        )?;
        device.default_stream().synchronize()
    }

    fn tolerance(&self) -> f32 {
        match self.producer {
            Producer::Plain | Producer::Requantize(..) | Producer::Gather(_) => 0.0,
            _ => PRODUCER_TOLERANCE,
        }
    }
}

/// The least and the most that each value may be.
fn widen(values: &[f32], tolerance: f32) -> [Vec<f32>; 2] {
    [-tolerance, tolerance].map(|share| {
        let moved = |&value: &f32| {
            if share == 0.0 {
                value
            } else {
                value + share * (1.0 + value.abs())
            }
        };
        values.iter().map(moved).collect()
    })
}

/// Asserts that each value is between its two bounds, in either order, or is NaN like them.
#[track_caller]
fn assert_between(what: &str, got: &[f32], [a, b]: &[Vec<f32>; 2]) {
    if a.iter().zip(b).all(|(a, b)| a.to_bits() == b.to_bits()) {
        return assert_same(what, got, a);
    }
    assert_each(
        what,
        got.len(),
        |i| {
            (a[i].min(b[i])..=a[i].max(b[i])).contains(&got[i])
                || (got[i].is_nan() && a[i].is_nan())
        },
        |i| format!("got {:?}, expected {:?} to {:?}", got[i], a[i], b[i]),
    );
}
