//! `fp8 inspect`.

use std::path::PathBuf;

use clap::Args;
use fp8_ops::{Device, Granularity, count_codes};
use serde_json::{Value, json};

use super::hub;
use crate::error::{Context, escape};
use crate::{Activations, Layer, Result};

#[derive(Args)]
pub struct Arguments {
    /// A model folder, a .safetensors file, or a Hugging Face name such as owner/model
    src: PathBuf,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

/// A layer, and the shares of its codes that are ±0 and ±largest.
struct Row<'a> {
    layer: Layer<'a>,
    zero: f64,
    saturated: f64,
}

pub fn run(arguments: &Arguments) -> Result<Vec<String>> {
    let model = hub::open(&arguments.src)?;
    let layers = model.layer_names().map(|name| model.layer(name));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let bar = super::progress(layers.iter().map(|layer| layer.codes.bytes.len()).sum());
    let rows = layers.into_iter().map(|layer| {
        bar.inc(layer.codes.bytes.len() as u64);
        Row::count(layer)
    });
    let rows = rows.collect::<Result<Vec<_>>>().in_file(&arguments.src)?;

    let (layout, tensors) = (model.layout().to_string(), model.tensor_names().count());
    if arguments.json {
        let layers: Vec<_> = rows.iter().map(Row::json).collect();
        let report = json!({"layout": layout, "tensors": tensors, "layers": layers});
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
    Ok(lines)
}

impl<'a> Row<'a> {
    fn count(layer: Layer<'a>) -> Result<Self> {
        let weight = layer.load(&Device::cpu())?.tensor;
        let counts = count_codes(weight.codes())?.to_vec::<u64>()?;
        let [zero, saturated] = [0, 1].map(|i| counts[i] as f64 / weight.codes().len() as f64);
        Ok(Self {
            layer,
            zero,
            saturated,
        })
    }

    fn activations(&self) -> String {
        match self.layer.activations() {
            Activations::Unquantized => "unquantized".to_owned(),
            Activations::Static(_) => "static".to_owned(),
            Activations::Dynamic(granularity) => format!("dynamic-{}", word(granularity)),
            Activations::Capped(_) => "capped-row".to_owned(),
            other => format!("{other:?}"),
        }
    }

    fn json(&self) -> Value {
        json!({
            "name": self.layer.name(),
            "shape": self.layer.shape(),
            "format": self.layer.format().to_string(),
            "granularity": word(self.layer.granularity()),
            "activations": self.activations(),
            "zero": self.zero,
            "saturated": self.saturated,
        })
    }

    fn cells(&self) -> [String; 7] {
        let [rows, cols] = self.layer.shape();
        [
            escape(self.layer.name()),
            format!("{rows}×{cols}"),
            self.layer.format().to_string(),
            word(self.layer.granularity()).to_owned(),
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
