//! Tensors at a chosen alignment and stride, with guard values all around their rows.

use fp8_ops::{DType, Device, Tensor, TensorMut, TensorRef};
use fp8_tests::{Random, download, upload};

use super::assert_each;

/// Elements of guard at each end, which keeps the alignment of every dtype.
const MARGIN: usize = 64;
/// What surrounds an output, and fills it at first. Every dtype holds it exactly.
const OUTPUT_GUARD: f32 = -12.0;

/// A tensor's offset from an aligned address, and the gap between its rows, both in elements.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    pub offset: usize,
    pub gap: usize,
}

impl Placement {
    pub const PACKED: Self = Self { offset: 0, gap: 0 };
    /// Rows with gaps, as aligned as packed ones.
    pub const STRIDED: Self = Self {
        offset: 16,
        gap: 32,
    };
    pub const MISALIGNED: Self = Self { offset: 1, gap: 3 };

    pub fn random(random: &mut Random) -> Self {
        Self {
            offset: random.pick(&[0, 0, 1, 2, 4, 8, 16]),
            gap: random.pick(&[0, 0, 1, 4, 8, 16]),
        }
    }
}

pub struct Guarded {
    memory: Tensor,
    shape: Vec<usize>,
    start: usize,
    rows: usize,
    cols: usize,
    stride: usize,
    guard: f32,
}

impl Guarded {
    /// NaN surrounds an input, so that a stray read spoils the result.
    pub fn input(
        device: &Device,
        values: &[f32],
        dtype: DType,
        shape: &[usize],
        at: Placement,
    ) -> Self {
        Self::new(device, values, dtype, shape, at, f32::NAN)
    }

    pub fn output(device: &Device, dtype: DType, shape: &[usize], at: Placement) -> Self {
        Self::new(device, &[], dtype, shape, at, OUTPUT_GUARD)
    }

    fn new(
        device: &Device,
        values: &[f32],
        dtype: DType,
        shape: &[usize],
        at: Placement,
        guard: f32,
    ) -> Self {
        let (&cols, leading) = shape.split_last().expect("there is an axis");
        let (rows, stride, start) = (
            leading.iter().product::<usize>(),
            cols + at.gap,
            MARGIN + at.offset,
        );
        let mut all = vec![guard; start + rows * stride + MARGIN];
        for (row, values) in values.chunks(cols.max(1)).enumerate() {
            all[start + row * stride..][..cols].copy_from_slice(values);
        }
        let memory = upload(device, &all, dtype, [all.len()]);
        Self {
            memory,
            shape: shape.to_vec(),
            start,
            rows,
            cols,
            stride,
            guard,
        }
    }

    fn shape_with_gaps(&self) -> Vec<usize> {
        [&self.shape[..self.shape.len() - 1], &[self.stride]].concat()
    }

    pub fn view(&self) -> TensorRef<'_> {
        let rows = self
            .memory
            .view()
            .slice_cols(self.start..self.start + self.rows * self.stride);
        let view = rows.and_then(|rows| {
            rows.reshape(self.shape_with_gaps())?
                .slice_cols(..self.cols)
        });
        view.expect("the rows are in bounds")
    }

    pub fn view_mut(&mut self) -> TensorMut<'_> {
        let (shape, end) = (self.shape_with_gaps(), self.start + self.rows * self.stride);
        let rows = self.memory.view_mut().slice_cols(self.start..end);
        let view = rows.and_then(|rows| rows.reshape(shape)?.slice_cols(..self.cols));
        view.expect("the rows are in bounds")
    }

    /// The values, after asserting that every guard is unchanged.
    #[track_caller]
    pub fn read(&self, what: &str) -> Vec<f32> {
        let mut all = download(&self.memory);
        let mut values = Vec::with_capacity(self.rows * self.cols);
        for row in 0..self.rows {
            let row = &mut all[self.start + row * self.stride..][..self.cols];
            values.extend_from_slice(row);
            row.fill(self.guard);
        }
        assert_each(
            &format!(
                "{what}: guards around rows from {} at stride {}",
                self.start, self.stride
            ),
            all.len(),
            |i| all[i] == self.guard || (all[i].is_nan() && self.guard.is_nan()),
            |i| format!("became {:?}", all[i]),
        );
        values
    }
}
