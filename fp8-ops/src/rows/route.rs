//! The sort of tokens by expert, which begins a mixture-of-experts layer.

use std::ops::Range;

use fp8_core::plumbing::{Launch, check_placement, ensure, ffi, new_output, sys};
use fp8_core::{DType, Result, Stream, Tensor, TensorMut, TensorRef};

use crate::offsets::check_offsets;
use crate::quantize::{check_indices, check_shape};

const OP: &str = "route";

/// Where each token's choices of experts lie once they are sorted. All three tensors are i32.
#[derive(Debug)]
#[non_exhaustive]
pub struct Routing {
    /// The row at which each expert's group ends, for [`Groups::packed`](crate::Groups::packed).
    pub offsets: Tensor,
    /// The row of each choice, or −1 if it was dropped, in the shape of the choices. It is for
    /// [`quantize_scatter_into`](crate::quantize_scatter_into) and
    /// [`combine_rows`](crate::combine_rows).
    pub rows: Tensor,
    /// The token of each row, or −1 from the last offset on, for
    /// [`Source::gather`](crate::Source::gather).
    pub tokens: Tensor,
}

/// Sorts the choices of `experts` by expert, and gives each one a row.
///
/// `choices` has a row of expert ids for each token, in i32, u32, i64 or u64. Ids outside `experts`
/// are dropped: those of another rank, negative ones and any others. The sort is stable, so an
/// expert's rows are in the order of their tokens.
///
/// ```
/// use fp8_ops::{Device, Tensor, route};
///
/// let choices = Tensor::from_slice(&Device::cpu(), &[2, 0, 0, 7, 2, 1], [3, 2])?;
/// let routing = route(&choices, 0..3)?;
/// assert_eq!(routing.offsets.to_vec::<i32>()?, [2, 3, 5]);
/// assert_eq!(routing.rows.to_vec::<i32>()?, [3, 0, 1, -1, 4, 2]);
/// assert_eq!(routing.tokens.to_vec::<i32>()?, [0, 1, 2, 0, 2, -1]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
///
/// # Errors
///
/// If `choices` has another dtype, there are 2³¹ choices or ids or more, or the result cannot be
/// allocated.
pub fn route<'a>(choices: impl Into<TensorRef<'a>>, experts: Range<usize>) -> Result<Routing> {
    let choices = choices.into();
    ensure!(experts.start <= experts.end, OP, "experts" => "must not be reversed, but it is {experts:?}");
    check_choices(&choices, experts.start, experts.len())?;
    let device = choices.device();
    let new = |shape: &[usize]| new_output(OP, device, DType::I32, shape);
    let (mut offsets, mut rows) = (new(&[experts.len()])?, new(&choices.shape())?);
    let (mut tokens, stream) = (new(&[choices.len()])?, device.default_stream());
    let view = Some(tokens.view_mut());
    route_into(
        &stream,
        choices,
        experts.start,
        &mut offsets,
        &mut rows,
        view,
    )?;
    Ok(Routing {
        offsets,
        rows,
        tokens,
    })
}

/// [`route`] with no allocation, synchronization or workspace.
///
/// There is an expert for each of `offsets`, and their ids begin at `first_expert`. The outputs are
/// packed, and are otherwise as in [`Routing`].
///
/// # Errors
///
/// As for [`route`], and if an output has another shape or dtype, overlaps another argument or is
/// on another device.
pub fn route_into<'a, 'b>(
    stream: &Stream,
    choices: impl Into<TensorRef<'a>>,
    first_expert: usize,
    offsets: impl Into<TensorMut<'b>>,
    rows: impl Into<TensorMut<'b>>,
    tokens: Option<TensorMut>,
) -> Result<()> {
    let (choices, offsets, rows) = (choices.into(), offsets.into(), rows.into());
    let tokens_view = tokens.as_ref().map(TensorMut::view);
    check_offsets(OP, &offsets.view())?;
    check_choices(&choices, first_expert, offsets.len())?;
    check_indices(OP, "rows", &rows.view())?;
    check_shape(OP, "rows", rows.shape(), choices.shape())?;
    if let Some(tokens) = &tokens_view {
        check_indices(OP, "tokens", tokens)?;
        ensure!(
            tokens.shape() == [choices.len()],
            OP, "tokens" => "must be a vector of {}, as `choices` is {}, but it is {}",
            choices.len(),
            choices.shape(),
            tokens.shape()
        );
    }
    let outputs = [
        ("offsets", Some(&offsets.view())),
        ("rows", Some(&rows.view())),
        ("tokens", tokens_view.as_ref()),
    ];
    check_placement(OP, stream, &[("choices", Some(&choices))], &outputs)?;

    let Some(launch) = Launch::on(stream) else {
        return route_on_cpu(choices, first_expert, offsets, rows, tokens);
    };
    let args = sys::fp8_route_args {
        struct_size: size_of::<sys::fp8_route_args>(),
        choices: launch.retained_ptr(&choices),
        tokens: choices.rows() as i64,
        choices_per_token: choices.cols() as i64,
        choices_stride: choices.row_stride() as i64,
        choice_bytes: choices.dtype().size() as i32,
        first_expert: first_expert as i64,
        count: offsets.len() as i64,
        offsets: launch.retained_ptr(&offsets.view()),
        rows: launch.retained_ptr(&rows.view()),
        row_tokens: launch.optional_ptr(tokens_view.as_ref()),
    };
    // SAFETY: every pointer is of a whole view on this GPU, which `launch` keeps alive.
    unsafe { ffi!(fp8_route(launch.context(), &args, launch.stream()) as OP) }
}

fn check_choices(choices: &TensorRef, first_expert: usize, count: usize) -> Result<()> {
    const LIMIT: usize = i32::MAX as usize;
    let dtype = choices.dtype();
    ensure!(
        matches!(dtype, DType::I32 | DType::U32 | DType::I64 | DType::U64),
        OP, "choices" => "must be i32, u32, i64 or u64, but it is {dtype}"
    );
    ensure!(
        choices.len() <= LIMIT,
        OP, "choices" => "must have fewer than 2³¹ elements, but it is {}",
        choices.shape()
    );
    ensure!(
        first_expert.saturating_add(count) <= LIMIT,
        OP => "the ids must end below 2³¹, but {count} experts begin at {first_expert}"
    );
    Ok(())
}

/// A counting sort. Ids are read as unsigned, which puts negative ones out of range.
fn route_on_cpu(
    choices: TensorRef,
    first_expert: usize,
    mut offsets: TensorMut,
    mut rows: TensorMut,
    mut tokens: Option<TensorMut>,
) -> Result<()> {
    let is_long = choices.dtype().size() == 8;
    let ids = choices.reinterpret(if is_long { DType::U64 } else { DType::U32 })?;
    let next_rows = offsets.host_row_mut::<i32>(0);
    let count = next_rows.len();
    let experts = (0..ids.len()).map(|choice| {
        let (token, slot) = (choice / ids.cols(), choice % ids.cols());
        let id = match is_long {
            true => ids.host_row::<u64>(token)[slot],
            false => ids.host_row::<u32>(token)[slot].into(),
        };
        let expert = id.wrapping_sub(first_expert as u64);
        (
            token,
            slot,
            (expert < count as u64).then_some(expert as usize),
        )
    });

    next_rows.fill(0);
    for expert in experts.clone().filter_map(|(_, _, expert)| expert) {
        next_rows[expert] += 1;
    }
    let mut start = 0;
    for next_row in next_rows.iter_mut() {
        start += std::mem::replace(next_row, start);
    }
    let mut tokens = tokens.as_mut().map(|tokens| tokens.host_row_mut::<i32>(0));
    if let Some(tokens) = &mut tokens {
        tokens.fill(-1);
    }
    for (token, slot, expert) in experts {
        let Some(expert) = expert else {
            rows.host_row_mut::<i32>(token)[slot] = -1;
            continue;
        };
        let row = next_rows[expert];
        next_rows[expert] += 1;
        rows.host_row_mut::<i32>(token)[slot] = row;
        if let Some(tokens) = &mut tokens {
            tokens[row as usize] = token as i32;
        }
    }
    Ok(())
}
