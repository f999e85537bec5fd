//! Quantizations of each expert by itself: of groups of rows, and of a stack of matrices.

use std::ops::Range;

use fp8_core::plumbing::{
    Launch, check_placement, emulating, ensure, error, ffi, new_output, new_workspace, sys,
};
use fp8_core::{
    DType, Device, Format, Granularity, Result, ScaledTensorMut, Shape, Stream, Tensor, TensorMut,
    TensorRef, Workspace,
};

use super::checks::{check_high_precision, check_shape};
use super::source::Producer;
use super::{QuantizeOptions, ScaleRule, ScaledBatchMut, Source, cpu};
use crate::offsets::{
    GROUP_ALIGNMENT, check_offsets, check_padded_cols, group_ranges, padded_range,
};

const GROUPED: &str = "quantize_grouped";
const BATCHED: &str = "quantize_batched";

/// Transposes and quantizes each group of the rows of `x[R, C]` by itself, into an operand of
/// [`Groups::along_k`](crate::Groups::along_k). It neither allocates nor synchronizes.
///
/// `x` is a tensor or a [`Source::gather`]. `offsets` is as for
/// [`Groups::packed`](crate::Groups::packed), and rows from the last offset on are neither read nor
/// written. The codes of `transposed` are `[C, P]`, with P from
/// [`padded_group_cols`](crate::padded_group_cols). For E groups:
///
/// | granularity of `transposed` | its scales | one scale covers |
/// |---|---|---|
/// | `PerRow` | `[E, C, 1]` | a column of a group |
/// | `Group1x128` | `[C, ⌈P/128⌉]` | 128 rows of that, counted from the start of the group |
///
/// `out` optionally receives the codes that are not transposed, from the same read of `x`. It is
/// scaled per row or per 1×128 block.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// # let (stream, per_row) = (device.default_stream(), Granularity::PerRow);
/// let x = Tensor::from_slice(&device, &[7.0f32, 14.0, -28.0], [3, 1])?;
/// let offsets = Tensor::from_slice(&device, &[1, 3], [2])?;
/// let mut codes = Tensor::zeros(&device, DType::E4M3, [1, padded_group_cols(3, 2)])?;
/// let mut scales = Tensor::zeros(&device, DType::F32, [2, 1, 1])?;
/// let mut workspace = Workspace::new(&device, quantize_grouped_workspace_size(&device, [3, 1], 2)?)?;
///
/// let transposed = ScaledBatchMut::from_parts(&mut codes, &mut scales, per_row)?;
/// quantize_grouped_into(&stream, &x, &offsets, ScaleRule::new(), None, transposed, &mut workspace)?;
///
/// // Each group's sum of squares.
/// let operand = ScaledBatch::from_parts(&codes, &scales, per_row)?;
/// let options = MatmulOptions::new(DType::F32);
/// let squares = grouped_mm(operand, operand, Groups::along_k(&offsets), &options)?;
/// assert_eq!(squares.to_vec::<f32>()?, [49.0, 980.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// - `x` is not f32, f16 or bf16, or is another kind of [`Source`].
/// - `offsets` is not a vector of i32, or an output has another shape or granularity.
/// - The rule is out of range, or the workspace is too small.
/// - An output overlaps another argument, or an argument is on another device.
pub fn quantize_grouped_into<'a, 'b>(
    stream: &Stream,
    x: impl Into<Source<'a>>,
    offsets: impl Into<TensorRef<'a>>,
    rule: ScaleRule,
    out: Option<ScaledTensorMut<'b>>,
    transposed: impl Into<ScaledBatchMut<'b>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let (source, offsets, transposed) = (x.into(), offsets.into(), transposed.into());
    let out = out.map(ScaledBatchMut::from);
    source.check(GROUPED)?;
    ensure!(
        source.scaled.is_none() && (source.is_plain() || source.producer == Producer::Gather),
        GROUPED, "x" => "must be a tensor of f32, f16 or bf16, or a gather from one"
    );
    check_offsets(GROUPED, &offsets)?;
    for (name, output) in [("out", out.as_ref()), ("transposed", Some(&transposed))] {
        let Some(granularity) = output.map(|output| output.granularity) else {
            continue;
        };
        ensure!(
            matches!(granularity, Granularity::PerRow | Granularity::Group1x128),
            GROUPED, name => "must be scaled per row or per 1×128 block, but it is scaled \
             {granularity}"
        );
    }
    if let Some(out) = &out {
        check_shape(GROUPED, "out", out.codes.shape(), source.shape(GROUPED)?)?;
    }
    let (cols, count, padded) = (source.x.cols(), offsets.len(), transposed.codes.cols());
    let limit = check_padded_cols(GROUPED, "transposed", padded, [source.rows(), count])?;
    let scales_shape: &[usize] = match transposed.granularity {
        Granularity::PerRow => &[count, cols, 1],
        _ => &[cols, padded.div_ceil(GROUP_ALIGNMENT)],
    };
    check_output(
        GROUPED,
        TRANSPOSED,
        &transposed,
        &[cols, padded],
        scales_shape,
    )?;

    let job = Job {
        op: GROUPED,
        source,
        offsets: Some((offsets, limit)),
        count,
        rule,
    };
    job.run(stream, out, Some(transposed), workspace)
}

/// Quantizes each matrix of `x[E, N, K]` by itself, and returns the codes and the scales, which
/// [`ScaledBatch::from_parts`](crate::ScaledBatch::from_parts) joins.
///
/// Unlike those of [`quantize`](crate::quantize), 128×128 blocks start afresh in each matrix.
///
/// ```
/// # use fp8_ops::*;
/// let experts = Tensor::zeros(&Device::cpu(), DType::BF16, [4, 192, 256])?;
/// let (codes, scales) = quantize_batched(&experts, Format::E4M3, Granularity::Block128x128)?;
/// assert_eq!(scales.shape(), [4, 2, 2]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`quantize_batched_into`], and if the result cannot be allocated.
pub fn quantize_batched<'a>(
    x: impl Into<TensorRef<'a>>,
    format: Format,
    granularity: Granularity,
) -> Result<(Tensor, Tensor)> {
    let x = x.into();
    let (device, shape @ [count, ..]) = (x.device(), stack_shape(&x)?);
    let scales_shape = stack_scales_shape("granularity", granularity, shape)?;
    let mut codes = new_output(BATCHED, device, format.into(), shape)?;
    let mut scales = new_output(BATCHED, device, DType::F32, scales_shape)?;
    let bytes = quantize_grouped_workspace_size(device, [x.rows(), x.cols()], count)?;
    let out = ScaledBatchMut::from_parts(&mut codes, &mut scales, granularity)?;
    let stream = device.default_stream();
    let workspace = &mut new_workspace(BATCHED, device, bytes)?;
    quantize_batched_into(&stream, x, ScaleRule::new(), Some(out), None, workspace)?;
    Ok((codes, scales))
}

/// [`quantize_batched`] into `out[E, N, K]`, into the transposes `transposed[E, K, N]`, or into
/// both from one read. It neither allocates nor synchronizes.
///
/// Each output is scaled per row, per 1×128 block or per 128×128 block of its own matrices.
///
/// # Errors
///
/// - `x` is not f32, f16 or bf16, or has not three axes.
/// - There is no output, or one has another shape or granularity.
/// - The rule is out of range, or the workspace is too small.
/// - An output overlaps another argument, or an argument is on another device.
pub fn quantize_batched_into<'a>(
    stream: &Stream,
    x: impl Into<TensorRef<'a>>,
    rule: ScaleRule,
    out: Option<ScaledBatchMut>,
    transposed: Option<ScaledBatchMut>,
    workspace: &mut Workspace,
) -> Result<()> {
    let x = x.into();
    let [count, rows, cols] = stack_shape(&x)?;
    ensure!(out.is_some() || transposed.is_some(), BATCHED => "give `out`, `transposed` or both");
    for (names, output, shape) in [
        (OUT, out.as_ref(), [count, rows, cols]),
        (TRANSPOSED, transposed.as_ref(), [count, cols, rows]),
    ] {
        let Some(output) = output else { continue };
        let scales_shape = stack_scales_shape(names[0], output.granularity, shape)?;
        check_output(BATCHED, names, output, &shape, &scales_shape)?;
    }
    let job = Job {
        op: BATCHED,
        source: x.into(),
        offsets: None,
        count,
        rule,
    };
    job.run(stream, out, transposed, workspace)
}

/// The bytes of workspace that [`quantize_grouped_into`] or [`quantize_batched_into`] needs for
/// values of `[rows, cols]`, or of fewer rows. A stack of `groups` matrices counts all their rows.
///
/// # Errors
///
/// If the sizes are too large for a GPU's kernel.
pub fn quantize_grouped_workspace_size(
    device: &Device,
    [rows, cols]: [usize; 2],
    groups: usize,
) -> Result<usize> {
    if device.is_cpu() {
        return Ok(0);
    }
    let [rows, cols, groups] = [rows, cols, groups].map(|size| size.try_into().unwrap_or(i64::MAX));
    let mut bytes = 0;
    // SAFETY: the query only writes `bytes`.
    unsafe {
        ffi!(fp8_quantize_grouped_workspace_size(rows, cols, groups, &mut bytes) as GROUPED)
    }?;
    Ok(bytes)
}

/// What errors call an output's codes and scales.
type Names = [&'static str; 2];
const OUT: Names = ["out", "out.scales"];
const TRANSPOSED: Names = ["transposed", "transposed.scales"];

fn stack_shape(x: &TensorRef) -> Result<[usize; 3]> {
    check_high_precision(BATCHED, "x", x.dtype())?;
    let shape = x.shape();
    (*shape).try_into().map_err(
        |_| error!(InvalidArgument, BATCHED, "x" => "must be a stack of E×N×K, but it is {shape}"),
    )
}

fn stack_scales_shape(
    name: &str,
    granularity: Granularity,
    [count, rows, cols]: [usize; 3],
) -> Result<[usize; 3]> {
    use Granularity::{Block128x128, Group1x128, PerRow};
    ensure!(
        matches!(granularity, PerRow | Group1x128 | Block128x128),
        BATCHED, name => "must have scales per row, per 1×128 block or per 128×128 block, but has \
         them {granularity}"
    );
    let [down, across] = cpu::count_blocks(granularity, [rows, cols]);
    Ok([count, down, across])
}

/// The scales may have their leading axes flattened, as those of a scaled tensor do.
fn check_output(
    op: &str,
    names: Names,
    output: &ScaledBatchMut,
    shape: &[usize],
    scales_shape: &[usize],
) -> Result<()> {
    check_shape(op, names[0], output.codes.shape(), Shape::new(op, shape)?)?;
    let (actual, expected) = (output.scales.shape(), Shape::new(op, scales_shape)?);
    ensure!(
        actual.last() == expected.last() && output.scales.len() == expected.iter().product::<usize>(),
        op, names[1] => "must be {expected}, but it is {actual}; join the codes and such scales \
         with `ScaledBatchMut::from_parts`"
    );
    Ok(())
}

/// The inputs of either op, whose shapes have been checked.
struct Job<'a> {
    op: &'static str,
    source: Source<'a>,
    /// With the value that they are clamped to. A stack has none.
    offsets: Option<(TensorRef<'a>, usize)>,
    count: usize,
    rule: ScaleRule,
}

impl Job<'_> {
    fn run(
        &self,
        stream: &Stream,
        out: Option<ScaledBatchMut>,
        transposed: Option<ScaledBatchMut>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (op, source, scratch) = (self.op, &self.source, workspace.view_mut());
        let scratch = scratch.as_ref().map(TensorMut::view);
        self.rule.check(op)?;
        let offsets = self.offsets.as_ref().map(|(offsets, _)| offsets);
        let inputs = [
            ("x", Some(&source.x)),
            ("indices", source.indices.as_ref()),
            ("offsets", offsets),
        ];
        let [first, second] = [out.as_ref(), transposed.as_ref()].map(|output| {
            output.map(|output| {
                (
                    output.codes.view(),
                    output.scales.view(),
                    output.granularity,
                )
            })
        });
        let outputs = [
            (OUT[0], first.as_ref().map(|parts| &parts.0)),
            (OUT[1], first.as_ref().map(|parts| &parts.1)),
            (TRANSPOSED[0], second.as_ref().map(|parts| &parts.0)),
            (TRANSPOSED[1], second.as_ref().map(|parts| &parts.1)),
            ("workspace", scratch.as_ref()),
        ];
        check_placement(op, stream, &inputs, &outputs)?;
        if self.count == 0 {
            return Ok(());
        }

        let Some(launch) = Launch::on(stream) else {
            return self.run_on_cpu(out, transposed);
        };
        let [first, second] = [first, second].map(|parts| {
            parts.map_or_else(Default::default, |(codes, scales, granularity)| {
                (launch.matrix(&codes), launch.scales(&scales, granularity))
            })
        });
        let (workspace, workspace_bytes) = launch.workspace(scratch.as_ref());
        let mut values = launch.matrix(&source.x);
        // A gather of no rows has no pointer to show that it is one.
        if source.rows() == 0 {
            values.rows = 0;
        }
        let args = sys::fp8_quantize_grouped_args {
            struct_size: size_of::<sys::fp8_quantize_grouped_args>(),
            in_: values,
            indices: launch.optional_ptr(source.indices.as_ref()),
            index_count: source.indices.map_or(0, |indices| indices.len() as i64),
            count: self.count as i64,
            offsets: launch.optional_ptr(offsets),
            codes: first.0,
            scales: first.1,
            transposed_codes: second.0,
            transposed_scales: second.1,
            rule: self.rule.to_raw(),
            workspace,
            workspace_bytes,
        };
        // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive. The
        // kernels clamp the offsets, and follow no index that is out of range.
        unsafe { ffi!(fp8_quantize_grouped(launch.context(), &args, launch.stream()) as op) }
    }

    fn run_on_cpu<'a>(
        &self,
        mut out: Option<ScaledBatchMut<'a>>,
        mut transposed: Option<ScaledBatchMut<'a>>,
    ) -> Result<()> {
        let (rows, cols) = (self.source.rows(), self.source.x.cols());
        let Some((offsets, limit)) = &self.offsets else {
            let height = rows / self.count;
            for index in 0..self.count {
                let matrix = self
                    .source
                    .slice_rows(index * height..(index + 1) * height)?;
                for (output, transpose) in [(out.as_mut(), false), (transposed.as_mut(), true)] {
                    let Some(output) = output else { continue };
                    let [codes, scales] = [output.codes.view_mut(), output.scales.view_mut()]
                        .map(|part| self.share_of(part, index));
                    self.quantize(matrix, transpose, [codes?, scales?], output.granularity)?;
                }
            }
            return Ok(());
        };

        let mut transposed = transposed.expect("groups of rows are always transposed");
        for (index, group) in group_ranges(offsets, *limit).enumerate() {
            let stored = group.start.min(rows)..group.end.min(rows);
            let values = self.source.slice_rows(stored.clone())?;
            if let Some(out) = &mut out {
                let [codes, scales] = [out.codes.view_mut(), out.scales.view_mut()]
                    .map(|part| part.slice_rows(stored.clone()));
                self.quantize(values, false, [codes?, scales?], out.granularity)?;
            }
            if cols > 0 {
                self.transpose_group(values, index, padded_range(index, &group), &mut transposed)?;
            }
        }
        Ok(())
    }

    /// Writes `values`, and then zeros, to the columns `padded` of `out`.
    fn transpose_group(
        &self,
        values: Source,
        index: usize,
        padded: Range<usize>,
        out: &mut ScaledBatchMut,
    ) -> Result<()> {
        let (len, granularity) = (values.rows(), out.granularity);
        let format = out.codes.dtype().format().expect("codes are FP8");
        let (codes, mut zeros) =
            (out.codes.view_mut().slice_cols(padded.clone())?).split_at_col(len)?;
        zeros.host_rows_mut::<u8>().for_each(|row| row.fill(0));
        if granularity == Granularity::PerRow {
            let scales = self.share_of(out.scales.view_mut(), index)?;
            return self.quantize(values, true, [codes, scales], granularity);
        }

        // A quantization writes packed scales, and the group's are a slice of columns.
        let _emulating = emulating();
        let mut packed = Tensor::zeros(
            codes.device(),
            DType::F32,
            granularity.scales_shape(codes.shape()),
        )?;
        self.quantize(values, true, [codes, packed.view_mut()], granularity)?;
        let blocks = padded.start / GROUP_ALIGNMENT..padded.end / GROUP_ALIGNMENT;
        for (row, scales) in out.scales.host_rows_mut::<f32>().enumerate() {
            let (found, of_zeros) = scales[blocks.clone()].split_at_mut(packed.cols());
            found.copy_from_slice(packed.view().host_row(row));
            of_zeros.fill(self.rule.multiplier(0.0, format).recip());
        }
        Ok(())
    }

    /// The rows of `stack` that belong to group `index`, if all the groups have as many.
    fn share_of<'a>(&self, stack: TensorMut<'a>, index: usize) -> Result<TensorMut<'a>> {
        let rows = stack.rows() / self.count;
        stack.slice_rows(index * rows..(index + 1) * rows)
    }

    fn quantize(
        &self,
        values: Source,
        transpose: bool,
        [codes, scales]: [TensorMut; 2],
        granularity: Granularity,
    ) -> Result<()> {
        let out = ScaledTensorMut::from_parts(codes, scales, granularity, values.x.dtype())?;
        cpu::quantize(
            values,
            QuantizeOptions::from(self.rule).transpose(transpose),
            out,
        )
    }
}
