//! Carves matrices out of one stretch of memory.

use fp8_core::plumbing::{OPERAND_ALIGNMENT, ensure, error};
use fp8_core::{DType, Device, Result, TensorRef};

/// Each piece starts on a cache line, if the memory does.
pub(crate) const PIECE_ALIGNMENT: usize = 128;

/// A quarter of the address space, at which nothing is ever mapped.
const UNMAPPED: usize = usize::MAX / 4 + 1;

/// A bump allocator. Assigning an earlier copy of it frees all that was taken since.
///
/// The views have no owner, so whoever queues work on them must keep the memory alive.
#[derive(Clone, Copy)]
pub(crate) struct Arena<'a> {
    device: &'a Device,
    start: *const u8,
    capacity: usize,
    used: usize,
}

impl<'a> Arena<'a> {
    /// The bytes of `memory`. There are none unless it is packed, and aligned for a GEMM operand.
    pub fn over(memory: TensorRef<'a>) -> Self {
        let is_usable = memory.is_packed() && is_aligned(&memory);
        Self {
            device: memory.device(),
            start: memory.as_ptr().cast(),
            capacity: usize::from(is_usable) * memory.len() * memory.dtype().size(),
            used: 0,
        }
    }

    pub fn empty(device: &'a Device) -> Self {
        Self {
            capacity: 0,
            ..Self::unbacked(device)
        }
    }

    /// Addresses with no memory behind them, for a dry run. Its views serve only for size queries.
    pub fn unbacked(device: &'a Device) -> Self {
        Self {
            device,
            start: std::ptr::without_provenance(UNMAPPED),
            capacity: UNMAPPED,
            used: 0,
        }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn left(&self) -> usize {
        self.capacity - self.used
    }

    /// The first byte that is free.
    pub fn next(&self) -> *const u8 {
        self.start.wrapping_add(self.used)
    }

    /// Takes a matrix: packed if it is f32, as scales are, and else with rows that a GEMM takes.
    pub fn take(&mut self, op: &str, dtype: DType, sizes: [usize; 2]) -> Result<TensorRef<'a>> {
        let (bytes, [rows, cols]) = (bytes_of(dtype, sizes), sizes);
        if bytes > self.left() {
            return Err(error!(
                OutOfMemory, op => "there is no room for a matrix of {rows}×{cols} in {dtype}"
            ));
        }
        let (data, stride) = (self.next(), cols.next_multiple_of(row_multiple(dtype)));
        self.used += bytes;
        // SAFETY: the matrix lies within the memory that the arena borrows. In a dry run, no op
        // is given the view.
        unsafe { TensorRef::from_raw_parts(self.device, data.cast(), dtype, sizes, stride) }
    }
}

/// How much of an arena a matrix takes. A size that overflows fits in none.
pub(crate) fn bytes_of(dtype: DType, [rows, cols]: [usize; 2]) -> usize {
    (rows.checked_mul(cols.next_multiple_of(row_multiple(dtype))))
        .and_then(|elements| elements.checked_mul(dtype.size()))
        .and_then(|bytes| bytes.checked_next_multiple_of(PIECE_ALIGNMENT))
        .unwrap_or(usize::MAX)
}

/// The number of elements that each row is padded to a multiple of.
pub(crate) fn row_multiple(dtype: DType) -> usize {
    match dtype {
        DType::F32 => 1,
        _ => OPERAND_ALIGNMENT / dtype.size(),
    }
}

fn is_aligned(memory: &TensorRef) -> bool {
    memory.as_ptr().addr().is_multiple_of(OPERAND_ALIGNMENT)
}

/// Whether a GEMM can read `matrix` where it lies.
pub(crate) fn has_aligned_rows(matrix: &TensorRef) -> bool {
    let pitch = matrix.row_stride() * matrix.dtype().size();
    is_aligned(matrix) && pitch.is_multiple_of(OPERAND_ALIGNMENT)
}

/// Checks that [`Arena::over`] can use `memory`.
pub(crate) fn check_aligned(op: &str, name: &str, memory: &TensorRef) -> Result<()> {
    ensure!(
        memory.is_empty() || is_aligned(memory),
        op, name => "must be aligned to 16 bytes, but it is at {:p}",
        memory.as_ptr()
    );
    Ok(())
}
