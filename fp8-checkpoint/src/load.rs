//! From views of layers to scaled tensors.

use std::iter;

use fp8_ops::{Device, Format, Granularity, Overflow, ScaledTensor, Tensor};

use crate::error::{bail, ensure};
use crate::layer::scale_grid;
use crate::{Activations, Layer, Result, bitmask};

/// A loaded weight, ready to be the second operand of a GEMM.
#[derive(Debug)]
#[non_exhaustive]
pub struct Weight {
    /// The file's codes, unchanged unless they were [recoded](Layer::recode_fnuz), and its scales as f32.
    pub tensor: ScaledTensor,
    /// How the input is meant to be quantized.
    pub activations: Activations,
}

/// Loads layers that share an input, such as q, k and v, as one weight with their rows in order.
///
/// Nothing is requantized: layers with one scale each get a scale for each row. Static
/// activations take the largest of the layers' scales.
///
/// # Errors
///
/// If there are no layers, or they differ in width, format, granularity or kind of activations; if
/// one would start inside a block of scales; and as for [`Layer::load`].
pub fn fuse(layers: &[Layer], device: &Device) -> Result<Weight> {
    let [first, rest @ ..] = layers else {
        bail!("fuse: `layers` is empty");
    };
    let fused = |layer: &Layer| match layer.granularity() {
        Granularity::PerTensor if !rest.is_empty() => Granularity::PerRow,
        granularity => granularity,
    };
    let (granularity, cols) = (fused(first), first.shape()[1]);
    let block_rows = granularity.block_extent()[0].unwrap_or(1);
    let (mut rows, mut activations) = (0_usize, first.activations());
    for layer in layers {
        let (name, other) = (layer.name(), first.name());
        ensure!(
            (layer.shape()[1], layer.format(), fused(layer)) == (cols, first.format(), granularity),
            "fuse: `{name}` is {}, but `{other}` is {}",
            describe(layer),
            describe(first)
        );
        ensure!(
            rows.is_multiple_of(block_rows),
            "fuse: `{name}` would start at row {rows}, inside a block of {block_rows}"
        );
        activations = match (activations, layer.activations()) {
            (Activations::Static(a), Activations::Static(b)) => Activations::Static(a.max(b)),
            (a, b) if a == b => a,
            (a, b) => bail!("fuse: the activations of `{name}` are {b:?}, and of `{other}` {a:?}"),
        };
        rows += layer.shape()[0];
    }

    let (mut codes, mut scales) = (Vec::with_capacity(rows * cols), Vec::new());
    for layer in layers {
        layer.append_codes(&mut codes)?;
        let own = layer.read_scales()?;
        match layer.granularity() == granularity {
            true => scales.extend(own),
            false => scales.extend(iter::repeat_n(own[0], layer.shape()[0])),
        }
    }
    let codes = Tensor::from_codes(device, &codes, first.format(), [rows, cols])?;
    let scales = Tensor::from_slice(device, &scales, [scales.len()])?;
    let tensor = ScaledTensor::from_parts(codes, scales, granularity, first.original)?;
    Ok(Weight {
        tensor,
        activations,
    })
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

    fn append_codes(&self, codes: &mut Vec<u8>) -> Result<()> {
        let ([rows, cols], width) = (self.window.clone(), self.whole[1]);
        let (stored, start) = (self.codes.format().unwrap_or(self.format()), codes.len());
        for row in rows {
            let expanded;
            let whole_row = match self.mask {
                Some(mask) => {
                    expanded = bitmask::expand_row(self.codes, mask, row)?;
                    &expanded[..]
                }
                None => &self.codes.bytes[row * width..][..width],
            };
            let part = &whole_row[cols.clone()];
            ensure!(
                all_finite(part, stored),
                "`{}` holds NaN or an infinity in row {row}",
                self.codes.name
            );
            codes.extend_from_slice(part);
        }
        if stored != self.format() {
            let recode = |code| {
                self.format()
                    .encode(stored.decode(code), Overflow::Saturate)
            };
            let table: Vec<u8> = (0..=u8::MAX).map(recode).collect();
            (codes[start..].iter_mut()).for_each(|code| *code = table[usize::from(*code)]);
        }
        Ok(())
    }

    fn read_scales(&self) -> Result<Vec<f32>> {
        let extent = self.granularity().block_extent();
        let [rows, cols] = [0, 1].map(|axis| {
            let lines = &self.window[axis];
            extent[axis].map_or(0..1, |block| lines.start / block..lines.end.div_ceil(block))
        });
        let [_, width] = scale_grid(self.whole, self.granularity());
        let mut scales = Vec::new();
        for start in rows.map(|row| row * width) {
            self.scales
                .read_f32(start + cols.start..start + cols.end, &mut scales)?;
        }
        if let Some(bad) = scales.iter().find(|scale| !scale.is_finite()) {
            bail!(
                "`{}` holds {bad}, but scales must be finite",
                self.scales.name
            );
        }
        Ok(scales)
    }
}

fn all_finite(codes: &[u8], format: Format) -> bool {
    // The codes that are not finite are those that have `pattern` under `mask`.
    let (mask, pattern) = match format {
        Format::E4M3 => (0x7F, 0x7F),
        Format::E5M2 => (0x7C, 0x7C),
        _ => (0xFF, 0x80),
    };
    // Without an early exit, the loop vectorizes.
    codes
        .iter()
        .fold(true, |finite, code| finite & (code & mask != pattern))
}
