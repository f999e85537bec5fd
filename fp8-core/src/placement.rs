//! The check that an op's tensors are on its device, and that its outputs alias nothing.

use crate::error::error;
use crate::{Error, Result, Stream, TensorRef};

/// An argument's name and its tensor, if it was given.
pub type Argument<'a> = (&'static str, Option<&'a TensorRef<'a>>);

/// Checks that the stream can take work, that all tensors are on its device, and that no output
/// overlaps any other.
#[inline]
pub fn check_placement(
    op: &str,
    stream: &Stream,
    inputs: &[Argument],
    outputs: &[Argument],
) -> Result<()> {
    stream.refuse_if_cudarc_captures(op)?;
    // Every launch pays for this. Chained iterators here take 40% more instructions.
    let device = stream.device().ordinal();
    for (name, input) in given(inputs) {
        if input.device().ordinal() != device {
            return Err(misplaced(op, stream, name, input));
        }
    }
    for (index, &(name, output)) in outputs.iter().enumerate() {
        let Some(output) = output else { continue };
        if output.device().ordinal() != device {
            return Err(misplaced(op, stream, name, output));
        }
        for others in [inputs, &outputs[..index]] {
            if let Some(other) = given(others).find(|(_, other)| overlap(output, other)) {
                return Err(overlapping(op, (name, output), other));
            }
        }
    }
    Ok(())
}

#[cold]
fn misplaced(op: &str, stream: &Stream, name: &str, tensor: &TensorRef) -> Error {
    error!(
        InvalidArgument, op, name => "must be on the op's device, {}, but it is on {}",
        stream.device(),
        tensor.device()
    )
}

#[cold]
fn overlapping(op: &str, output: (&str, &TensorRef), other: (&str, &TensorRef)) -> Error {
    let [first, second] =
        [output, other].map(|(_, view)| format!("{} at {:p}", view.shape(), view.as_ptr()));
    error!(InvalidArgument, op, output.0 => "must not overlap").with(|message| {
        message.other = other.0.into();
        message.detail = format!(", but they are {first} and {second}");
    })
}

#[inline]
fn given<'a>(
    arguments: &[Argument<'a>],
) -> impl Iterator<Item = (&'static str, &'a TensorRef<'a>)> {
    arguments
        .iter()
        .filter_map(|&(name, tensor)| Some((name, tensor?)))
}

/// Whether two views may share a byte. Disjoint column slices of one buffer do not.
#[inline]
pub(crate) fn overlap(a: &TensorRef, b: &TensorRef) -> bool {
    let (low, high) = if a.data <= b.data { (a, b) } else { (b, a) };
    let distance = high.data.addr() - low.data.addr();
    if distance >= low.layout.span() || high.is_empty() {
        return false;
    }
    let pitch = low.layout.pitch();
    let offset = distance % pitch;
    let same_pitch = high.rows() == 1 || high.layout.pitch() == pitch;
    let in_the_gaps = offset >= low.layout.row_bytes() && offset + high.layout.row_bytes() <= pitch;
    !(same_pitch && in_the_gaps)
}
