//! From views of layers to scaled tensors.

use fp8_ops::{Device, Granularity, Overflow, ScaledTensor, Tensor};

use crate::config::{BLOCK, Blocks};
use crate::error::{bail, ensure};
use crate::{Activations, Layer, Result};

/// A loaded weight, ready to be the second operand of a GEMM.
#[derive(Debug)]
#[non_exhaustive]
pub struct Weight {
    /// The file's codes, unchanged unless they were [recoded](Layer::recode_fnuz) or MXFP8, and its
    /// scales as f32.
    pub tensor: ScaledTensor,
    /// How the input is meant to be quantized.
    pub activations: Activations,
}

/// Loads layers that share an input, such as q, k and v, as one weight with their rows in order.
///
/// Nothing is requantized but MXFP8. Layers with one scale each get a scale for each row. If a layer
/// would start inside a 128×128 block, each row repeats its blocks' scales, as 1×128 blocks. Static
/// activations take the largest of the layers' scales.
///
/// # Errors
///
/// If there are no layers, or they differ in width, format, granularity or kind of activations; and
/// as for [`Layer::load`].
pub fn fuse(layers: &[Layer], device: &Device) -> Result<Weight> {
    let mut fused = Fused::default();
    let (shape, granularity, activations) = fused.append(layers)?;
    let codes = Tensor::from_codes(device, &fused.codes, layers[0].format(), shape)?;
    let scales = Tensor::from_slice(device, &fused.scales, [fused.scales.len()])?;
    let tensor = ScaledTensor::from_parts(codes, scales, granularity, layers[0].original)?;
    Ok(Weight {
        tensor,
        activations,
    })
}

/// The codes and scales of fused layers, on the host.
#[derive(Default)]
pub(crate) struct Fused {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
}

impl Fused {
    /// Appends the one matrix that `layers` make, and returns its shape and its scheme.
    pub fn append(&mut self, layers: &[Layer]) -> Result<([usize; 2], Granularity, Activations)> {
        let [first, rest @ ..] = layers else {
            bail!(InvalidArgument, "fuse: `layers` is empty");
        };
        let is_ragged = |layer: &Layer| !layer.shape()[0].is_multiple_of(BLOCK);
        let splits_blocks = layers[..rest.len()].iter().any(is_ragged);
        let fused = |layer: &Layer| match layer.granularity() {
            Granularity::PerTensor if !rest.is_empty() => Granularity::PerRow,
            Granularity::Block128x128 if splits_blocks => Granularity::Group1x128,
            granularity => granularity,
        };
        let (granularity, cols) = (fused(first), first.shape()[1]);
        let block_rows = granularity.block_extent()[0];
        let (mut rows, mut activations) = (0_usize, first.activations());
        for layer in layers {
            let name = layer.name();
            ensure!(
                (layer.shape()[1], layer.format(), fused(layer))
                    == (cols, first.format(), granularity),
                InvalidArgument,
                "fuse: `{name}` is {}, but `{}` is {}",
                describe(layer),
                first.name(),
                describe(first)
            );
            activations = shared_activations(activations, layer.activations(), name)?;
            rows += layer.shape()[0];
        }
        self.codes.reserve(rows * cols);
        for layer in layers {
            match layer.stored.blocks {
                Blocks::Mx => self.requantize(layer)?,
                Blocks::Native(_) => self.copy(layer, block_rows.unwrap_or(rows))?,
            }
        }
        Ok(([rows, cols], granularity, activations))
    }

    /// Copies a layer's codes, and a row of its scales for every `block_rows` rows.
    fn copy(&mut self, layer: &Layer, block_rows: usize) -> Result<()> {
        let (stored, [rows, cols], start) = (layer.stored, &layer.window, self.codes.len());
        stored.append_codes(layer.index, &layer.window, &mut self.codes)?;
        if stored.format != layer.format() {
            let recode =
                |code| (layer.format()).encode(stored.format.decode(code), Overflow::Saturate);
            let table: Vec<u8> = (0..=u8::MAX).map(recode).collect();
            (self.codes[start..].iter_mut()).for_each(|code| *code = table[usize::from(*code)]);
        }
        (rows.clone().step_by(block_rows))
            .try_for_each(|row| stored.append_scales(layer.index, row, cols, &mut self.scales))
    }

    /// Gives each 128 values of MXFP8 one scale in place of four. It is a power of two, as theirs
    /// are, so a code only shifts its exponent, and is exact unless that makes it subnormal.
    fn requantize(&mut self, layer: &Layer) -> Result<()> {
        let ([rows, cols], format) = (layer.window.clone(), layer.format());
        for row in rows {
            let mut values = layer
                .stored
                .decode(layer.index, &[row..row + 1, cols.clone()])?;
            for block in values.chunks_mut(BLOCK) {
                let amax = block.iter().fold(0.0, |amax, value| value.abs().max(amax));
                let least = (amax / format.largest()).max(f32::MIN_POSITIVE);
                // Rounds up to a power of two by carrying any bits of the mantissa into the exponent.
                let scale = f32::from_bits(
                    least
                        .to_bits()
                        .next_multiple_of(1 << (f32::MANTISSA_DIGITS - 1)),
                );
                block.iter_mut().for_each(|value| *value /= scale);
                self.scales.push(scale);
            }
            let start = self.codes.len();
            self.codes.resize(start + values.len(), 0);
            format.encode_slice(&values, Overflow::Saturate, &mut self.codes[start..]);
        }
        Ok(())
    }
}

/// The scheme of an input that the layer `name` shares with the layers before it.
pub(crate) fn shared_activations(
    before: Activations,
    own: Activations,
    name: &str,
) -> Result<Activations> {
    match (before, own) {
        (Activations::Static(a), Activations::Static(b)) => Ok(Activations::Static(a.max(b))),
        _ if before == own => Ok(own),
        _ => bail!(
            InvalidArgument,
            "fuse: the activations of `{name}` are {own:?}, and of those before it {before:?}"
        ),
    }
}

fn describe(layer: &Layer) -> String {
    format!(
        "{:?} in {} {}",
        layer.shape(),
        layer.format(),
        layer.granularity()
    )
}

impl Layer<'_> {
    /// Copies this view to `device`. A sparse layer comes with its zeros put back.
    ///
    /// # Errors
    ///
    /// If a code or a scale is NaN or infinite, a sparse layer's mask does not fit its codes, or
    /// the device has no room.
    pub fn load(&self, device: &Device) -> Result<Weight> {
        fuse(std::slice::from_ref(self), device)
    }
}
