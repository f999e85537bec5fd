//! `fp8 inspect`.

use clap::Args;
use fp8_ops::{Granularity, TensorRef, count_codes};
use serde_json::{Value, json};

use super::hub;
use crate::config::Blocks;
use crate::error::escape;
use crate::quantized::Quantized;
use crate::{Activations, Result};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    source: hub::Source,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

/// A layer, and the shares of its codes that are ±0 and ±largest.
struct Row<'a> {
    layer: Quantized<'a>,
    zero: f64,
    saturated: f64,
}

pub fn run(arguments: &Arguments) -> Result<Vec<String>> {
    let (model, _) = arguments.source.open()?;
    let bar = super::progress(model.shards.iter().map(|tensor| tensor.bytes.len()).sum());
    let (mut rows, mut unreadable) = (Vec::new(), Vec::new());
    for name in &model.layers {
        match model.quantized(name).and_then(Row::count) {
            Ok(row) => {
                bar.inc(row.layer.codes.bytes.len() as u64);
                rows.push(row);
            }
            Err(error) => unreadable.push((name, error)),
        }
    }

    let (layout, tensors) = (model.layout().to_string(), model.tensor_names().count());
    if arguments.json {
        let layers: Vec<_> = rows.iter().map(Row::json).collect();
        let mut report = json!({"layout": layout, "tensors": tensors, "layers": layers});
        if !unreadable.is_empty() {
            let entries = unreadable
                .iter()
                .map(|(name, error)| json!({"name": name, "error": error.to_string()}));
            report["unreadable"] = entries.collect();
        }
        return Ok(vec![ascii_json(&report)]);
    }
    let mut lines = vec![format!(
        "Layout: {layout}. {} FP8 layers, {tensors} tensors.",
        rows.len()
    )];
    if !rows.is_empty() {
        let titles = [
            "layer",
            "shape",
            "format",
            "scales",
            "activations",
            "zero",
            "saturated",
        ];
        let mut cells = vec![titles.map(str::to_owned)];
        cells.extend(rows.iter().map(Row::cells));
        lines.extend(table(&cells));
    }
    if !unreadable.is_empty() {
        lines.push(format!("{} more cannot be read:", unreadable.len()));
        lines.extend(unreadable.iter().map(|(_, error)| format!("  {error}")));
    }
    Ok(lines)
}

impl<'a> Row<'a> {
    fn count(layer: Quantized<'a>) -> Result<Self> {
        let ([rows, cols], count) = (layer.shape, layer.count.unwrap_or(1));
        let (mut codes, mut scales, mut totals) = (Vec::new(), Vec::new(), [0; 2]);
        for index in 0..count {
            codes.clear();
            layer.append_codes(index, &[0..rows, 0..cols], &mut codes)?;
            for row in 0..rows {
                // The scales are read only to check them.
                scales.clear();
                layer.append_scales(index, row, &(0..cols), &mut scales)?;
            }
            let codes =
                TensorRef::from_slice(&codes, layer.shape)?.reinterpret(layer.format.into())?;
            let counts = count_codes(codes)?.to_vec::<u64>()?;
            totals = [0, 1].map(|i| totals[i] + counts[i]);
        }
        let [zero, saturated] = totals.map(|total| total as f64 / (count * rows * cols) as f64);
        Ok(Self {
            layer,
            zero,
            saturated,
        })
    }

    fn activations(&self) -> String {
        match self.layer.activations(0) {
            Ok(Activations::Unquantized) => "unquantized".to_owned(),
            Ok(Activations::Static(_)) => "static".to_owned(),
            Ok(Activations::Dynamic(granularity)) => format!("dynamic-{}", word(granularity)),
            Ok(Activations::Capped(_)) => "capped-row".to_owned(),
            Ok(other) => format!("{other:?}"),
            Err(_) => "static-no-valid-scale".to_owned(),
        }
    }

    fn shape(&self) -> Vec<usize> {
        self.layer
            .count
            .into_iter()
            .chain(self.layer.shape)
            .collect()
    }

    fn scales(&self) -> &'static str {
        match self.layer.blocks {
            _ if self.layer.scales.is_none() => "none",
            Blocks::Mx => "mx",
            Blocks::Native(granularity) => word(granularity),
        }
    }

    fn json(&self) -> Value {
        json!({
            "name": self.layer.name,
            "shape": self.shape(),
            "format": self.layer.format.to_string(),
            "granularity": self.scales(),
            "activations": self.activations(),
            "zero": self.zero,
            "saturated": self.saturated,
        })
    }

    fn cells(&self) -> [String; 7] {
        let sides: Vec<_> = self.shape().iter().map(usize::to_string).collect();
        [
            escape(self.layer.name),
            sides.join("×"),
            self.layer.format.to_string(),
            self.scales().to_owned(),
            self.activations(),
            format!("{:.3}%", 100.0 * self.zero),
            format!("{:.3}%", 100.0 * self.saturated),
        ]
    }
}

fn word(granularity: Granularity) -> &'static str {
    match granularity {
        Granularity::PerTensor => "tensor",
        Granularity::PerRow => "row",
        Granularity::Block128x128 => "block",
        _ => "group",
    }
}

fn table<const N: usize>(rows: &[[String; N]]) -> impl Iterator<Item = String> {
    /// A longer name overflows its own row, and does not widen all the others.
    const WIDEST: usize = 100;
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.max().unwrap_or(0).min(WIDEST)
    });
    rows.iter().map(move |row| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    })
}

/// JSON lets some control characters through, so all that is not ASCII is escaped as well.
fn ascii_json(value: &Value) -> String {
    const DELETE: u8 = 0x7F;
    let mut text = String::new();
    for unit in format!("{value:#}").encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte < DELETE => text.push(byte.into()),
            _ => text.push_str(&format!("\\u{unit:04x}")),
        }
    }
    text
}
