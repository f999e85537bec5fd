//! Delayed scaling: each step's multipliers come from the amax of earlier steps.

use fp8_core::plumbing::{Launch, check_placement, ensure, ffi, raw_dtype, sys};
use fp8_core::{DType, Device, Format, Result, Stream, Tensor, TensorMut, TensorRef};

use super::{QuantizeOptions, ScaleRule, Scaling};

const DEFAULT_HISTORY_LEN: usize = 1024;

/// Which amax of a history sets the multiplier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AmaxChoice {
    /// The largest.
    #[default]
    Max,
    /// The newest.
    MostRecent,
}

/// The settings of a [`DelayedScaling`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct DelayedOptions {
    format: Format,
    history_len: usize,
    choice: AmaxChoice,
    rule: ScaleRule,
}

impl DelayedOptions {
    /// Multipliers for `format`, from the largest amax of the last 1024 steps, with no margin.
    pub fn new(format: Format) -> Self {
        Self {
            format,
            history_len: DEFAULT_HISTORY_LEN,
            choice: AmaxChoice::Max,
            rule: ScaleRule::new(),
        }
    }

    /// How many steps to remember: at least one.
    pub fn history_len(self, history_len: usize) -> Self {
        Self {
            history_len,
            ..self
        }
    }

    /// Which amax of the history to use.
    pub fn choice(self, choice: AmaxChoice) -> Self {
        Self { choice, ..self }
    }

    /// How that amax becomes a multiplier. The rule holds the margin.
    pub fn rule(self, rule: ScaleRule) -> Self {
        Self { rule, ..self }
    }
}

/// The multipliers and amax histories of some tensors, each of which is scaled as a whole.
///
/// In each step, quantize every tensor once under its [`options`](Self::options), then call
/// [`update`](Self::update). Both stay on the device and can be captured. Multipliers start at 1.
/// A tensor that a step skips counts with its latest amax again.
///
/// ```
/// use fp8_ops::{DelayedOptions, DelayedScaling, Device, Format, Granularity, Tensor, quantize_with};
///
/// let cpu = Device::cpu();
/// let mut scaling = DelayedScaling::new(&cpu, 1, DelayedOptions::new(Format::E4M3))?;
/// let x = Tensor::from_slice(&cpu, &[1.0f32, -7.0], [2])?;
///
/// let xq = quantize_with(&x, Format::E4M3, Granularity::PerTensor, scaling.options(0)?)?;
/// scaling.update(&cpu.default_stream())?;
/// assert_eq!(scaling.multipliers().to_vec::<f32>()?, [448.0 / 7.0]);
/// assert!(!scaling.take_non_finite()?);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct DelayedScaling {
    options: DelayedOptions,
    history: Tensor,
    amax: Tensor,
    multipliers: Tensor,
    non_finite: Tensor,
}

impl DelayedScaling {
    /// The state of `tensors` tensors, all of which one launch updates.
    ///
    /// # Errors
    ///
    /// If the history is empty, the rule is out of range, or the state cannot be allocated.
    pub fn new(device: &Device, tensors: usize, options: DelayedOptions) -> Result<Self> {
        const OP: &str = "DelayedScaling::new";
        ensure!(options.history_len > 0, OP, "history_len" => "must be at least 1, but it is 0");
        options.rule.check(OP)?;
        Ok(Self {
            options,
            history: Tensor::zeros(device, DType::F32, [tensors, options.history_len])?,
            amax: Tensor::zeros(device, DType::F32, [tensors])?,
            multipliers: Tensor::from_slice(device, &vec![1.0f32; tensors], [tensors])?,
            non_finite: Tensor::zeros(device, DType::U32, [1])?,
        })
    }

    /// Options that quantize per tensor with the multiplier of `tensor`, and record its amax.
    ///
    /// # Errors
    ///
    /// If there are not that many tensors.
    pub fn options(&mut self, tensor: usize) -> Result<QuantizeOptions<'_>> {
        let count = self.amax.len();
        ensure!(
            tensor < count,
            "DelayedScaling::options", "tensor" => "must be less than {count}, but it is {tensor}"
        );
        let multiplier = self.multipliers.view().slice_cols(tensor..=tensor)?;
        let amax = self.amax.view_mut().slice_cols(tensor..=tensor)?;
        Ok(QuantizeOptions::from(Scaling::Multiplier(multiplier)).amax_out(amax))
    }

    /// Ends a step: each recorded amax joins its history, which then sets the multiplier.
    ///
    /// An amax of zero, NaN or infinity leaves its history and multiplier as they were. The last
    /// two also raise the [non-finite flag](Self::take_non_finite), since saturation hides them.
    ///
    /// # Errors
    ///
    /// If `stream` is on another device.
    pub fn update(&mut self, stream: &Stream) -> Result<()> {
        const OP: &str = "DelayedScaling::update";
        let history = self.history.view();
        check_placement(OP, stream, &[("self", Some(&history))], &[])?;
        let Some(launch) = Launch::on(stream) else {
            self.update_on_cpu();
            return Ok(());
        };
        let args = sys::fp8_update_scales_args {
            struct_size: size_of::<sys::fp8_update_scales_args>(),
            history: launch.matrix(&history),
            amax: launch.retained_ptr(&self.amax.view()),
            multipliers: launch.retained_ptr(&self.multipliers.view()),
            scales: std::ptr::null_mut(),
            non_finite: launch.retained_ptr(&self.non_finite.view()),
            dtype: raw_dtype(self.options.format.into()),
            choice: match self.options.choice {
                AmaxChoice::Max => sys::FP8_AMAX_CHOICE_MAX,
                AmaxChoice::MostRecent => sys::FP8_AMAX_CHOICE_MOST_RECENT,
            },
            rule: self.options.rule.to_raw(),
        };
        // SAFETY: `new` sized each tensor for the history's rows, and `launch` keeps them alive.
        unsafe { ffi!(fp8_update_scales(launch.context(), &args, launch.stream()) as OP) }
    }

    fn update_on_cpu(&mut self) {
        let DelayedOptions {
            format,
            choice,
            rule,
            ..
        } = self.options;
        let (mut histories, mut multipliers) =
            (self.history.view_mut(), self.multipliers.view_mut());
        let states = histories
            .host_rows_mut::<f32>()
            .zip(multipliers.host_row_mut::<f32>(0));
        for ((history, multiplier), amax) in states.zip(self.amax.view().host_slice::<f32>()) {
            if !amax.is_finite() {
                self.non_finite.view_mut().host_row_mut::<u32>(0)[0] = 1;
            } else if *amax != 0.0 {
                history.rotate_right(1);
                history[0] = amax.abs();
                let considered = if choice == AmaxChoice::Max {
                    history.len()
                } else {
                    1
                };
                *multiplier = rule.multiplier(
                    super::cpu::largest_magnitude(&history[..considered]),
                    format,
                );
            }
        }
    }

    /// Whether an update has met a NaN or an infinity since the last call. Synchronizes.
    ///
    /// # Errors
    ///
    /// During a capture, or if the queued work failed.
    pub fn take_non_finite(&mut self) -> Result<bool> {
        let is_raised = self.non_finite.to_vec::<u32>()? != [0];
        if is_raised {
            self.non_finite.copy_from_slice(&[0u32])?;
        }
        Ok(is_raised)
    }

    /// That flag, as one u32 that is 0 or 1, for a loss scaler on the device.
    pub fn non_finite_mut(&mut self) -> TensorMut<'_> {
        self.non_finite.view_mut()
    }

    /// This step's amax of each tensor, for ranks to all-reduce before [`update`](Self::update).
    pub fn amax_mut(&mut self) -> TensorMut<'_> {
        self.amax.view_mut()
    }

    pub(crate) fn amax(&self) -> TensorRef<'_> {
        self.amax.view()
    }

    /// The multiplier of each tensor, in f32.
    pub fn multipliers(&self) -> TensorRef<'_> {
        self.multipliers.view()
    }

    /// A row of f32 for each tensor, newest first.
    pub fn history(&self) -> TensorRef<'_> {
        self.history.view()
    }

    /// The multipliers and the history, to restore from a checkpoint.
    pub fn state_mut(&mut self) -> (TensorMut<'_>, TensorMut<'_>) {
        (self.multipliers.view_mut(), self.history.view_mut())
    }
}
