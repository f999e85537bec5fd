//! Decides what becomes of each tensor in `fp8 quantize`.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytemuck::Pod;
use fancy_regex::Regex;
use fp8_ops::Granularity;

use super::warn;
use crate::architecture::{Architecture, Destination, Operation};
use crate::config::python_match;
use crate::error::{Context, bail, ensure};
use crate::raw::append_transposed;
use crate::{Checkpoint, Layout, RawTensor, Result};

/// What architectures call the projections of one expert, by the stack that holds them.
const PROJECTIONS: [(&str, &[&str]); 5] = [
    ("gate_up_proj", &["gate_proj", "up_proj"]),
    ("gate_up_proj", &["w1", "w3"]),
    ("up_proj", &["up_proj"]),
    ("down_proj", &["down_proj"]),
    ("down_proj", &["w2"]),
];
pub const NOT_LINEAR: &str = "not the weight of a linear layer";
const ASKED: &str = "named by --ignore";
const STACKED: &str = "a stack that transformers reads only on an FP8 GPU: see --stacked-experts";

/// The command's options that bear on what is quantized.
pub struct Options<'a> {
    pub layout: Layout,
    pub granularity: Granularity,
    pub ignore: &'a [String],
    pub stacked_experts: bool,
}

/// A matrix of the source, a part of one, or a stack, which becomes one tensor of the output.
#[derive(Clone)]
pub struct Piece<'a> {
    pub name: String,
    pub source: RawTensor<'a>,
    /// Which matrices of the source it takes, and which of their `[N, K]` rows.
    pub matrices: Range<usize>,
    rows: Range<usize>,
    transposed: bool,
    pub is_stack: bool,
    /// How it is scaled, or why it stays plain.
    pub verdict: Result<Granularity, &'static str>,
}

impl<'a> Piece<'a> {
    pub fn shape(&self) -> [usize; 2] {
        [
            self.rows.len(),
            self.source.shape[self.source.shape.len() - 1 - usize::from(self.transposed)],
        ]
    }

    /// The values of one matrix as `[N, K]`, in place if the file has them so.
    pub fn values<T: Pod + Send + Sync>(&self, index: usize) -> Cow<'a, [T]> {
        let (rows, [_, cols]) = (self.rows.clone(), self.shape());
        let length = self.source.shape.iter().rev().take(2).product::<usize>() * size_of::<T>();
        let bytes = &self.source.bytes[index * length..][..length];
        if !self.transposed {
            let bytes =
                &bytes[rows.start * cols * size_of::<T>()..rows.end * cols * size_of::<T>()];
            return RawTensor {
                bytes,
                ..self.source
            }
            .elements();
        }
        let (matrix, mut values) = (
            RawTensor {
                bytes,
                ..self.source
            }
            .elements::<T>(),
            Vec::new(),
        );
        append_transposed(&matrix, matrix.len() / cols, [rows, 0..cols], &mut values);
        values.into()
    }
}

/// The pieces of each tensor that is a weight. Any other tensor is copied.
pub type Recipe<'a> = BTreeMap<&'a str, Vec<Piece<'a>>>;

pub fn decide<'a>(
    model: &'a Checkpoint,
    architecture: &Architecture,
    options: &Options,
) -> Result<Recipe<'a>> {
    check_orientation(model, architecture, options)?;
    let patterns = options
        .ignore
        .iter()
        .map(|text| ignore_pattern(text))
        .collect::<Result<Vec<_>>>()?;
    let (mut pieces, mut is_used, mut has_row_scales) =
        (Vec::new(), vec![false; patterns.len()], false);
    for tensor in model.shards.iter().filter(|tensor| tensor.shape.len() > 1) {
        for (mut piece, destination) in cut(model, tensor, architecture, options) {
            let names = [&piece.name[..], tensor.name]
                .map(|name| name.strip_suffix(".weight").unwrap_or(name));
            for (pattern, is_used) in patterns.iter().zip(&mut is_used) {
                if names
                    .iter()
                    .any(|name| pattern.is_match(name).unwrap_or(false))
                {
                    (piece.verdict, *is_used) = (piece.verdict.and(Err(ASKED)), true);
                }
            }
            if piece.verdict.is_ok()
                && destination.needs_row_scales(options.layout, options.granularity)
            {
                (piece.verdict, has_row_scales) = (Ok(Granularity::PerRow), true);
            }
            pieces.push((piece, destination));
        }
    }
    if let Some(unused) = is_used.iter().position(|is_used| !is_used) {
        bail!("--ignore `{}` matches no layer", options.ignore[unused]);
    }
    if has_row_scales {
        warn(
            "some layers get a scale for each row: transformers stacks or splits them as it loads, and then reads no other scales rightly",
        );
    }
    keep_modules_whole(&mut pieces);

    let mut recipe = Recipe::new();
    for (piece, _) in pieces {
        recipe.entry(piece.source.name).or_default().push(piece);
    }
    if let Some(reasons) = recipe
        .values()
        .flatten()
        .map(|piece| piece.verdict.err())
        .collect::<Option<BTreeSet<_>>>()
    {
        let reasons: Vec<_> = reasons.into_iter().collect();
        bail!(
            "there is no linear layer to quantize. Each weight is: {}",
            reasons.join("; or ")
        );
    }
    Ok(recipe)
}

/// Makes the pieces of one tensor, in the form that the loader takes.
fn cut<'a>(
    model: &Checkpoint,
    source: RawTensor<'a>,
    architecture: &Architecture,
    options: &Options,
) -> Vec<(Piece<'a>, Destination)> {
    let (layout, destination) = (options.layout, architecture.destination(source.name));
    let judge = |destination: &Destination, is_stack| match architecture.obstacle(
        destination,
        layout,
        is_stack,
    ) {
        Some(obstacle) => Err(obstacle),
        None => Ok(options.granularity),
    };
    let mut whole = Piece {
        name: source.name.to_owned(),
        source,
        matrices: 0..1,
        rows: 0..source.shape[0],
        transposed: false,
        is_stack: false,
        verdict: Err(NOT_LINEAR),
    };
    let has_values = source.high_precision().is_some() && !source.bytes.is_empty();
    match *source.shape {
        _ if !destination.is_weight() => return Vec::new(),
        [_, _] if has_values && source.name.ends_with(".weight") => {
            whole.verdict = judge(&destination, false)
        }
        [count, rows, cols] if has_values && destination.is_experts() => {
            whole.transposed = model.is_transposed(source.name, [rows, cols]);
            (whole.matrices, whole.rows) =
                (0..count, 0..if whole.transposed { cols } else { rows });
            let must = architecture.unstacks(layout);
            let is_taken = |piece: &Piece| {
                let found = architecture.destination(&piece.name);
                must || (found.tensor == destination.tensor
                    && matches!(destination.operation, Operation::Rename | Operation::Orient)
                    && judge(&found, false).is_ok())
            };
            if let Some(pieces) = unstackings(&whole).find(|pieces| is_taken(&pieces[0])) {
                let judged = |piece: Piece<'a>| {
                    let found = architecture.destination(&piece.name);
                    (
                        Piece {
                            verdict: judge(&found, false),
                            ..piece
                        },
                        found,
                    )
                };
                return pieces.into_iter().map(judged).collect();
            }
            whole.verdict =
                judge(&destination, true).and_then(|granularity| match options.stacked_experts {
                    true => Ok(granularity),
                    false => Err(STACKED),
                });
            // The loader does not rename a stack's scales, so the stack is written under its final name.
            (whole.name, whole.is_stack) = (destination.tensor.clone(), true);
        }
        _ => {}
    }
    vec![(whole, destination)]
}

/// Each way to name the experts of a stack as layers of their own.
fn unstackings<'a>(stack: &Piece<'a>) -> impl Iterator<Item = Vec<Piece<'a>>> {
    let (module, last) = stack.name.rsplit_once('.').unwrap_or_default();
    let fits = move |(name, parts): &(&str, &[&str])| {
        *name == last && stack.rows.len().is_multiple_of(parts.len())
    };
    PROJECTIONS.into_iter().filter(fits).map(move |(_, parts)| {
        let rows = stack.rows.len() / parts.len();
        let expert = |index| {
            parts.iter().enumerate().map(move |(place, part)| Piece {
                name: format!("{module}.{index}.{part}.weight"),
                matrices: index..index + 1,
                rows: place * rows..(place + 1) * rows,
                ..stack.clone()
            })
        };
        stack.matrices.clone().flat_map(expert).collect()
    })
}

/// A module is quantized as a whole, so a plain layer keeps plain all that load into it.
fn keep_modules_whole(pieces: &mut [(Piece, Destination)]) {
    loop {
        let plain = pieces.iter().filter(|(piece, _)| piece.verdict.is_err());
        let plain: BTreeSet<_> = plain.flat_map(|(_, found)| found.modules.clone()).collect();
        let mut changed = None;
        for (piece, found) in pieces.iter_mut() {
            if piece.verdict.is_ok() && !found.modules.is_disjoint(&plain) {
                piece.verdict = Err("in one module with a layer that is plain");
                changed = Some(piece.name.clone());
            }
        }
        let Some(name) = changed else { return };
        warn(&format!(
            "`{name}` and its like stay plain too, since each loads into one module with a layer that is plain"
        ));
    }
}

/// `re:` starts a regular expression. Anything else is whole parts of a name, with `*` for any text.
fn ignore_pattern(text: &str) -> Result<Regex> {
    if let Some(pattern) = text.strip_prefix("re:") {
        return python_match(pattern);
    }
    let parts: Vec<_> = text.split('*').map(fancy_regex::escape).collect();
    Regex::new(&format!(r"(^|\.){}(\.|$)", parts.join(".*"))).about(text)
}

/// Refuses what would misread GPT-2 and its kin. In an unknown architecture, the fused q, k and v
/// give them away.
fn check_orientation(
    model: &Checkpoint,
    architecture: &Architecture,
    options: &Options,
) -> Result<()> {
    let is_conv1d = |tensor: RawTensor| {
        tensor.name.ends_with(".c_attn.weight")
            && matches!(*tensor.shape, [inputs, outputs] if outputs == 3 * inputs)
    };
    let is_unknown = architecture.unverified.is_some();
    ensure!(
        !(is_unknown && model.shards.iter().any(is_conv1d)),
        Unsupported,
        "its layers are Conv1D, with weights stored as [K, N], and its architecture is not known"
    );
    ensure!(
        !architecture.has_conv1d()
            || (options.layout, options.granularity)
                == (Layout::CompressedTensors, Granularity::PerTensor),
        Unsupported,
        "its layers are Conv1D, with weights stored as [K, N]: use --layout compressed-tensors and --scheme tensor"
    );
    Ok(())
}
