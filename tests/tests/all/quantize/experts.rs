//! The quantizations for experts: the scatter, groups of rows and stacks of matrices.

use std::ops::Range;

use fp8_ops::DType::{self, BF16, E4M3, F16, F32, I32};
use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::Granularity::{self, Block128x128, Group1x128, PerRow, PerTensor};
use fp8_ops::{
    Device, Format, Result, ScaleRule, ScaledBatchMut, ScaledTensor, ScaledTensorMut, Source,
    Tensor, Workspace, padded_group_cols, quantize_batched, quantize_batched_into,
    quantize_grouped_into, quantize_grouped_workspace_size, quantize_scatter_into,
};
use fp8_tests::matmul::{Frame, assert_same, group_ranges};
use fp8_tests::{Random, assert_error, download, on_each_device, upload};

use super::model::{Blocks, Rule, round_to, transpose};

on_each_device!(
    a_scatter_writes_each_row_to_its_places,
    groups_of_any_size_are_transposed_into_the_padded_layout,
    bad_offsets_are_clamped,
    a_gather_feeds_the_groups,
    there_may_be_thousands_of_groups_or_no_values,
    large_groups_outlast_a_wave_of_blocks,
    blocks_start_afresh_in_each_matrix,
    slices_of_wider_buffers_give_the_same,
    each_fault_is_named,
);

/// What the outputs hold beforehand. Every format has it.
const UNTOUCHED: f32 = 6.0;

/// The dtype of the input, and the format of the outputs.
type Types = (DType, Format);
const TYPES: [Types; 4] = [
    (BF16, Format::E4M3),
    (F16, Format::E5M2),
    (F32, Format::E4M3),
    (BF16, Format::E4M3Fnuz),
];

/// The rule of the rowwise recipe for one format, and the default for the others.
fn rule_for(format: Format) -> Rule {
    Rule {
        power_of_two: format == Format::E5M2,
        ..Rule::default()
    }
}

/// Rows of very different sizes. If there are several, one is zeros and one has a NaN.
fn values(dtype: DType, [rows, cols]: [usize; 2]) -> Vec<f32> {
    let mut values = Random::new((rows + cols) as u64).normal(rows * cols);
    for (index, value) in values.iter_mut().enumerate() {
        *value *= [1.0, 30.0, 0.0, 0.01, 3.0][index / cols % 5];
    }
    if rows > 3 && cols > 0 {
        values[3 * cols + cols / 2] = f32::NAN;
    }
    round_to(dtype, &values)
}

/// A matrix on the host.
struct Matrix {
    values: Vec<f32>,
    shape: [usize; 2],
}

impl Matrix {
    fn filled(value: f32, shape: [usize; 2]) -> Self {
        Self {
            values: vec![value; shape[0] * shape[1]],
            shape,
        }
    }

    fn rows(&self, rows: Range<usize>) -> Self {
        let cols = self.shape[1];
        Self {
            values: self.values[rows.start * cols..rows.end * cols].to_vec(),
            shape: [rows.len(), cols],
        }
    }

    fn transposed(&self) -> Self {
        Self {
            values: transpose(&self.values, self.shape),
            shape: [self.shape[1], self.shape[0]],
        }
    }

    fn paste(&mut self, [top, left]: [usize; 2], part: &Self) {
        for (row, values) in part.values.chunks(part.shape[1].max(1)).enumerate() {
            self.values[(top + row) * self.shape[1] + left..][..values.len()]
                .copy_from_slice(values);
        }
    }

    /// The values of its codes, and its scales.
    fn quantized(&self, format: Format, granularity: Granularity) -> [Self; 2] {
        let blocks = Blocks::new(granularity, &self.shape);
        let multipliers = rule_for(format).multipliers(&blocks.amax(&self.values), format);
        let scaled = blocks.apply(&self.values, &multipliers, |value, multiplier| {
            value * multiplier
        });
        [
            Self {
                values: round_to(format.into(), &scaled),
                shape: self.shape,
            },
            Self {
                values: multipliers.into_iter().map(f32::recip).collect(),
                shape: scales_shape(granularity, self.shape),
            },
        ]
    }
}

fn scales_shape(granularity: Granularity, shape: [usize; 2]) -> [usize; 2] {
    [0, 1].map(|axis| {
        granularity.block_extent()[axis].map_or(1, |extent| shape[axis].div_ceil(extent))
    })
}

/// Codes and scales on the device, and what they should come to hold.
struct Output {
    tensors: [Tensor; 2],
    expected: [Matrix; 2],
    granularity: Granularity,
}

impl Output {
    fn new(
        device: &Device,
        format: Format,
        granularity: Granularity,
        shapes: [&[usize]; 2],
    ) -> Self {
        let expected = shapes.map(|shape| Matrix::filled(UNTOUCHED, super::model::matrix(shape)));
        let tensor =
            |part: usize, dtype| upload(device, &expected[part].values, dtype, shapes[part]);
        Self {
            tensors: [tensor(0, format.into()), tensor(1, F32)],
            expected,
            granularity,
        }
    }

    fn of_matrix(
        device: &Device,
        format: Format,
        granularity: Granularity,
        shape: [usize; 2],
    ) -> Self {
        Self::new(
            device,
            format,
            granularity,
            [&shape, &scales_shape(granularity, shape)],
        )
    }

    fn as_tensor(&mut self) -> ScaledTensorMut<'_> {
        let [codes, scales] = &mut self.tensors;
        ScaledTensorMut::from_parts(codes, scales, self.granularity, F32).expect("the parts fit")
    }

    fn as_batch(&mut self) -> ScaledBatchMut<'_> {
        let [codes, scales] = &mut self.tensors;
        ScaledBatchMut::from_parts(codes, scales, self.granularity).expect("the parts fit")
    }

    /// Expects the codes and the scales of `values` at these corners.
    fn expect(&mut self, values: &Matrix, corners: [[usize; 2]; 2]) {
        let format = self.tensors[0].dtype().format().expect("codes are FP8");
        let parts = values.quantized(format, self.granularity);
        (0..2).for_each(|part| self.expected[part].paste(corners[part], &parts[part]));
    }

    #[track_caller]
    fn assert_right(&self, context: impl std::fmt::Debug) {
        for (tensor, expected) in self.tensors.iter().zip(&self.expected).rev() {
            let context = format_args!(
                "{} of {}, {}: {context:?}",
                tensor.shape(),
                tensor.dtype(),
                self.granularity
            );
            assert_same(
                &download(tensor),
                &expected.values,
                expected.shape[1],
                context,
            );
        }
    }
}

/// A workspace whose contents would spoil an op that relied on them.
fn dirty_workspace(device: &Device, shape: [usize; 2], groups: usize) -> Result<Workspace> {
    let mut workspace = Workspace::new(
        device,
        quantize_grouped_workspace_size(device, shape, groups)?,
    )?;
    if let Some(mut bytes) = workspace.view_mut() {
        bytes.copy_from_slice(&vec![0x7Eu8; bytes.len()])?;
    }
    Ok(workspace)
}

fn a_scatter_writes_each_row_to_its_places(device: &Device) -> Result<()> {
    // One chunk to a thread, rows that share a warp, ragged rows, and several chunks to a thread.
    let shapes = [
        [16, 2048],
        [11, 64],
        [5, 15],
        [9, 1368],
        [3, 40_000],
        [1, 8],
        [0, 128],
        [530, 2056],
    ];
    for (index, shape @ [tokens, cols]) in shapes.into_iter().enumerate() {
        for (granularity, (dtype, format)) in [
            (PerRow, TYPES[0]),
            (Group1x128, TYPES[0]),
            (PerRow, TYPES[1 + index % 3]),
            (Group1x128, TYPES[1 + (index + 1) % 3]),
        ] {
            let (x, count) = (
                Matrix {
                    values: values(dtype, shape),
                    shape,
                },
                2 * tokens + 1,
            );
            let places = Vec::from_iter((0..2 * tokens).map(|choice| match choice % 7 {
                3 => -1,
                5 => count as i32,
                _ => (2 * choice % count) as i32,
            }));
            let mut out = Output::of_matrix(device, format, granularity, [count, cols]);
            quantize_scatter_into(
                &device.default_stream(),
                &upload(device, &x.values, dtype, shape),
                &Tensor::from_slice(device, &places, [tokens, 2])?,
                rule_for(format).build(),
                out.as_tensor(),
            )?;
            let parts = x.quantized(format, granularity);
            for (choice, &row) in places
                .iter()
                .enumerate()
                .filter(|&(_, row)| (0..count as i32).contains(row))
            {
                for (expected, part) in out.expected.iter_mut().zip(&parts) {
                    expected.paste([row as usize, 0], &part.rows(choice / 2..choice / 2 + 1));
                }
            }
            out.assert_right(dtype);
        }
    }
    Ok(())
}

/// One call of `quantize_grouped_into`.
#[derive(Clone, Copy, Debug)]
struct Grouped<'a> {
    shape: [usize; 2],
    offsets: &'a [i32],
    types: Types,
    gathers: bool,
}

impl Grouped<'_> {
    fn new(shape: [usize; 2], offsets: &[i32]) -> Grouped<'_> {
        Grouped {
            shape,
            offsets,
            types: TYPES[0],
            gathers: false,
        }
    }

    #[track_caller]
    fn check_recipes(self, device: &Device) -> Result<()> {
        self.check(device, Some(PerRow), PerRow)?;
        self.check(device, Some(Group1x128), Group1x128)
    }

    #[track_caller]
    fn check(self, device: &Device, plain: Option<Granularity>, turned: Granularity) -> Result<()> {
        let ([rows, cols], (dtype, format), count) = (self.shape, self.types, self.offsets.len());
        let padded = padded_group_cols(rows, count);
        let groups = group_ranges(self.offsets, padded - 128 * count);
        let mut stored = Matrix {
            values: values(dtype, self.shape),
            shape: self.shape,
        };
        // An offset may reach past the rows, to values that count as zeros.
        let mut x = Matrix::filled(0.0, [padded - 128 * count, cols]);
        let indices = Vec::from_iter((0..rows as i32).map(|row| row * 7 % (rows as i32 + 20) - 10));
        if self.gathers {
            for (row, index) in indices
                .iter()
                .map(|&index| index as usize)
                .enumerate()
                .filter(|&(_, index)| index < rows)
            {
                x.paste([row, 0], &stored.rows(index..index + 1));
            }
        } else {
            let used = groups.last().map_or(0, |group| group.end.min(rows));
            stored.values[used * cols..].fill(f32::NAN);
            x.paste([0, 0], &stored);
        }

        let mut out =
            plain.map(|granularity| Output::of_matrix(device, format, granularity, self.shape));
        let mut transposed = match turned {
            PerRow => Output::new(device, format, turned, [&[cols, padded], &[count, cols, 1]]),
            _ => Output::of_matrix(device, format, turned, [cols, padded]),
        };
        let input = upload(device, &stored.values, dtype, self.shape);
        let indices = Tensor::from_slice(device, &indices, [rows])?;
        quantize_grouped_into(
            &device.default_stream(),
            if self.gathers {
                Source::gather(&input, &indices)
            } else {
                Source::from(&input)
            },
            &Tensor::from_slice(device, self.offsets, [count])?,
            rule_for(format).build(),
            out.as_mut().map(Output::as_tensor),
            transposed.as_batch(),
            &mut dirty_workspace(device, self.shape, count)?,
        )?;

        for (index, group) in groups.into_iter().enumerate() {
            let (block, real) = (
                group.start / 128 + index,
                group.start.min(rows)..group.end.min(rows),
            );
            if let Some(out) = &mut out {
                out.expect(&x.rows(real.clone()), [[real.start, 0]; 2]);
            }
            let scales = if turned == PerRow {
                [index * cols, 0]
            } else {
                [0, block]
            };
            transposed.expect(
                &x.rows(group.clone()).transposed(),
                [[0, 128 * block], scales],
            );
            let zeros = Matrix::filled(0.0, [cols, group.len().next_multiple_of(128) - real.len()]);
            transposed.expected[0].paste([0, 128 * block + real.len()], &zeros);
        }
        out.iter()
            .chain([&transposed])
            .for_each(|output| output.assert_right(self));
        Ok(())
    }
}

/// Groups of 0, 1, 127, 128, 0, 129, 300 and 0 rows, and 15 rows of none.
const UNEVEN: [i32; 8] = [0, 1, 128, 256, 256, 385, 685, 685];

fn groups_of_any_size_are_transposed_into_the_padded_layout(device: &Device) -> Result<()> {
    for (types, cols) in TYPES
        .into_iter()
        .zip([264, 136, 128, 40])
        .chain([(TYPES[0], 15), (TYPES[2], 131)])
    {
        Grouped {
            types,
            ..Grouped::new([700, cols], &UNEVEN)
        }
        .check_recipes(device)?;
    }
    let case = Grouped::new([700, 136], &UNEVEN);
    for (plain, turned) in [
        (None, PerRow),
        (None, Group1x128),
        (Some(PerRow), Group1x128),
        (Some(Group1x128), PerRow),
    ] {
        case.check(device, plain, turned)?;
    }
    Grouped::new([260, 1368], &[0, 260, 260]).check_recipes(device)
}

fn bad_offsets_are_clamped(device: &Device) -> Result<()> {
    for offsets in [
        [-5, 200, 90, 310],
        [i32::MIN, 40, i32::MAX, 7],
        [300, 0, 0, 0],
    ] {
        Grouped::new([300, 72], &offsets).check_recipes(device)?;
    }
    Ok(())
}

fn a_gather_feeds_the_groups(device: &Device) -> Result<()> {
    for (types, cols) in TYPES.into_iter().zip([136, 64, 8, 21]) {
        Grouped {
            types,
            gathers: true,
            ..Grouped::new([700, cols], &UNEVEN)
        }
        .check_recipes(device)?;
    }
    Ok(())
}

fn there_may_be_thousands_of_groups_or_no_values(device: &Device) -> Result<()> {
    let offsets =
        Vec::from_iter((0..2500).map(|group| group / 3 * 2 - 900 * i32::from(group % 512 == 0)));
    Grouped::new([1700, 8], &offsets).check_recipes(device)?;
    Grouped::new([0, 136], &[0, 0]).check_recipes(device)?;
    Grouped {
        gathers: true,
        ..Grouped::new([0, 136], &[0, 0])
    }
    .check_recipes(device)?;
    Grouped::new([5, 0], &[2, 5]).check_recipes(device)?;
    Grouped::new([5, 8], &[]).check_recipes(device)
}

/// Casts then run while later amaxes are still being found, and the longest group has more tiles
/// than a GPU runs at once.
fn large_groups_outlast_a_wave_of_blocks(device: &Device) -> Result<()> {
    let rows = if device.is_cpu() { 2_000 } else { 70_000 };
    let offsets = [1, 4, 4, 9, 85, 86, 93, 100].map(|percent| rows / 100 * percent);
    Grouped::new([rows as usize, 136], &offsets).check(device, Some(PerRow), PerRow)
}

fn blocks_start_afresh_in_each_matrix(device: &Device) -> Result<()> {
    let shapes = [
        [4, 192, 256],
        [3, 130, 136],
        [2, 15, 264],
        [5, 129, 15],
        [2, 0, 8],
        [2, 8, 0],
        [0, 8, 8],
        // More tiles than the casts lag behind the amaxes.
        [200, 129, 8],
        [200, 8, 136],
    ];
    for (shape @ [count, rows, cols], (dtype, format)) in
        shapes.into_iter().zip(TYPES.into_iter().cycle())
    {
        let flat = [count * rows, cols];
        let stack = Matrix {
            values: values(dtype, flat),
            shape: flat,
        };
        let x = upload(device, &stack.values, dtype, shape);
        for granularity in [PerRow, Group1x128, Block128x128] {
            let outputs = || {
                [false, true].map(|turned| {
                    let each = if turned { [cols, rows] } else { [rows, cols] };
                    let grid = scales_shape(granularity, each);
                    let shapes: [&[usize]; 2] =
                        [&[count, each[0], each[1]], &[count, grid[0], grid[1]]];
                    let mut output = Output::new(device, format, granularity, shapes);
                    for index in 0..count {
                        let matrix = stack.rows(index * rows..(index + 1) * rows);
                        let matrix = if turned { matrix.transposed() } else { matrix };
                        output.expect(&matrix, [[index * each[0], 0], [index * grid[0], 0]]);
                    }
                    output
                })
            };
            for wanted in [[true, true], [false, true], [true, false]] {
                let [mut out, mut transposed] = outputs();
                quantize_batched_into(
                    &device.default_stream(),
                    &x,
                    rule_for(format).build(),
                    wanted[0].then(|| out.as_batch()),
                    wanted[1].then(|| transposed.as_batch()),
                    &mut dirty_workspace(device, flat, count)?,
                )?;
                for (output, _) in [&out, &transposed]
                    .into_iter()
                    .zip(wanted)
                    .filter(|(_, wanted)| *wanted)
                {
                    output.assert_right((shape, wanted));
                }
                if wanted == [true, false] && !rule_for(format).power_of_two {
                    let tensors: [Tensor; 2] = quantize_batched(&x, format, granularity)?.into();
                    assert_eq!(tensors[1].shape(), out.tensors[1].shape());
                    Output { tensors, ..out }.assert_right(shape);
                }
            }
        }
    }
    Ok(())
}

/// The buffers are padded with NaN, which must neither be read nor be overwritten.
fn slices_of_wider_buffers_give_the_same(device: &Device) -> Result<()> {
    const ROWS: usize = 140;
    let offsets = Tensor::from_slice(device, &[9, ROWS as i32], [2])?;
    let reversed = Vec::from_iter((0..ROWS as i32).rev());
    let reversed = Tensor::from_slice(device, &reversed, [ROWS, 1])?;
    let (stream, rule) = (device.default_stream(), ScaleRule::new());
    let run = |cols: usize, margin: usize| -> Result<Vec<f32>> {
        let shapes = [
            [ROWS, cols],
            [ROWS, cols],
            [cols, padded_group_cols(ROWS, 2)],
        ];
        let frames = shapes.map(|shape| Frame::new(shape, margin, margin));
        let input = frames[0].upload(device, &values(BF16, shapes[0]), BF16);
        let x = frames[0].view(&input);
        let mut codes = frames.each_ref().map(|frame| frame.blank(device, E4M3));
        let mut scales = shapes.map(|shape| {
            Tensor::zeros(device, F32, scales_shape(Group1x128, shape)).expect("it fits")
        });
        let mut outputs =
            (frames.iter().zip(&mut codes).zip(&mut scales)).map(|((frame, codes), scales)| {
                ScaledTensorMut::from_parts(frame.view_mut(codes), scales, Group1x128, F32)
                    .expect("the parts fit")
            });
        let [scattered, out, transposed] =
            [(); 3].map(|()| outputs.next().expect("there are three"));
        quantize_scatter_into(&stream, x, &reversed, rule, scattered)?;
        let workspace = &mut dirty_workspace(device, shapes[0], 2)?;
        quantize_grouped_into(&stream, x, &offsets, rule, Some(out), transposed, workspace)?;

        let mut results = Vec::from_iter(scales.iter().flat_map(download));
        for (frame, whole) in frames.iter().zip(&codes) {
            let got = download(frame.view(whole));
            assert_same(
                &download(whole),
                &frame.around(&got),
                frame.width,
                "the padding changed",
            );
            results.extend(got);
        }
        Ok(results)
    };
    for cols in [15, 136] {
        let packed = run(cols, 0)?;
        for margin in [3, 16] {
            assert_same(&run(cols, margin)?, &packed, cols, margin);
        }
    }
    Ok(())
}

fn each_fault_is_named(device: &Device) -> Result<()> {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape).expect("it fits");
    let scaled = |shape: &[usize], granularity| {
        ScaledTensor::zeros(device, Format::E4M3, shape, granularity, F32).expect("it fits")
    };
    let refused = |result, words: &[&str]| assert_error::<()>(result, InvalidArgument, words);
    let (stream, rule, x) = (
        device.default_stream(),
        ScaleRule::new(),
        zeros(BF16, &[6, 40]),
    );

    let scatter = |x: &Tensor, rows: Tensor, mut out: ScaledTensor| {
        quantize_scatter_into(&stream, x, &rows, rule, &mut out)
    };
    let (rows, out) = (|| zeros(I32, &[6, 2]), || scaled(&[12, 40], PerRow));
    refused(
        scatter(&zeros(E4M3, &[6, 40]), rows(), out()),
        &["quantize_scatter", "`x`", "E4M3"],
    );
    refused(
        scatter(&x, zeros(DType::I64, &[6, 2]), out()),
        &["`rows`", "i32", "i64"],
    );
    refused(
        scatter(&x, zeros(I32, &[12]), out()),
        &["`rows`", "6×40", "12"],
    );
    refused(
        scatter(&x, rows(), scaled(&[12, 48], PerRow)),
        &["`out`", "40 columns", "12×48"],
    );
    refused(
        scatter(&x, rows(), scaled(&[12, 40], PerTensor)),
        &["`out`", "per tensor"],
    );

    let offsets = zeros(I32, &[2]);
    let grouped = |x: Source, offsets: &Tensor, rule, mut transposed: ScaledTensor| {
        let workspace = &mut dirty_workspace(device, [6, 40], 2)?;
        quantize_grouped_into(&stream, x, offsets, rule, None, &mut transposed, workspace)
    };
    let (plain, good) = (Source::from(&x), || scaled(&[40, 512], Group1x128));
    grouped(plain, &offsets, rule, good())?;
    refused(
        grouped(Source::rms_norm(&x), &offsets, rule, good()),
        &["quantize_grouped", "`x`", "gather"],
    );
    refused(
        grouped(plain, &zeros(F32, &[2]), rule, good()),
        &["`offsets`", "i32", "f32"],
    );
    refused(
        grouped(plain, &offsets, rule.margin(65), good()),
        &["`margin`", "65"],
    );
    for (shape, granularity, words) in [
        (
            [40, 256],
            Group1x128,
            ["`transposed`", "padded_group_cols(6, 2)", "256"],
        ),
        ([40, 1024], Group1x128, ["`transposed`", "512", "1024"]),
        ([41, 512], Group1x128, ["`transposed`", "40×512", "41×512"]),
        (
            [40, 512],
            PerRow,
            ["`transposed.scales`", "2×40×1", "from_parts"],
        ),
        (
            [40, 512],
            Block128x128,
            ["`transposed`", "per row", "128×128"],
        ),
    ] {
        refused(
            grouped(plain, &offsets, rule, scaled(&shape, granularity)),
            &words,
        );
    }

    let stack = zeros(BF16, &[4, 192, 256]);
    let batched = |x: &Tensor, mut out: Option<ScaledTensor>| {
        let workspace = &mut dirty_workspace(device, [4 * 192, 256], 4)?;
        quantize_batched_into(
            &stream,
            x,
            rule,
            out.as_mut().map(Into::into),
            None,
            workspace,
        )
    };
    refused(
        batched(&x, Some(out())),
        &["quantize_batched", "`x`", "E×N×K", "6×40"],
    );
    refused(batched(&stack, None), &["`out`", "`transposed`"]);
    refused(
        batched(&stack, Some(scaled(&[4, 192, 256], Block128x128))),
        &["`out.scales`", "4×2×2", "6×2"],
    );
    refused(
        quantize_batched(&stack, Format::E4M3, PerTensor).map(drop),
        &["`granularity`", "per tensor"],
    );
    Ok(())
}
