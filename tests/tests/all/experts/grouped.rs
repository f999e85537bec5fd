//! The passes of the grouped linear layer.

use std::ops::Range;

use fp8_ops::DType::{BF16, F32, U8};
use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow};
use fp8_ops::experts::{GroupedBackward, GroupedForward, GroupedWeightCodes};
use fp8_ops::linear::{GradientsMut, Recipe};
use fp8_ops::{
    Device, Format, Granularity, QuantizeOptions, Result, ScaleRule, Stream, Tensor, TensorRef,
    Workspace, dequantize_as, quantize_with,
};
use fp8_tests::{Random, assert_error, download, on_each_device, on_gpu, oracle, upload};

use super::bits;

on_each_device!(
    each_product_is_that_of_its_codes,
    every_way_to_run_gives_the_same_bits,
    gradients_accumulate,
    bytes_of_another_recipe_are_refused,
    bad_arguments_are_named,
);
on_gpu!(one_graph_serves_every_routing);

/// The relative error of precise accumulation, on normal data.
const PRECISE: f64 = 2e-4;
/// What an output holds before a pass.
const UNWRITTEN: f32 = 7.0;
const ROWS: usize = 420;
const ROUTINGS: [[i32; 4]; 4] = [
    [1, 1, 292, 420],
    [0, 420, 420, 420],
    [128, 256, 257, 300],
    [0; 4],
];

fn recipes() -> [(Recipe, [Granularity; 2]); 2] {
    [
        (Recipe::rowwise(), [PerRow; 2]),
        (Recipe::blockwise(), [Group1x128, Block128x128]),
    ]
}

struct Step {
    recipe: Recipe,
    x: Tensor,
    weight: Tensor,
    grad_output: Tensor,
    offsets: Tensor,
}

/// What the passes write.
struct Buffers {
    results: [Tensor; 3],
    saved: Tensor,
    workspace: Workspace,
}

impl Step {
    /// Rows from the last offset on hold NaN.
    fn new(device: &Device, recipe: Recipe, [m, n, k]: [usize; 3], ends: [i32; 4]) -> Result<Self> {
        let random = &mut Random::new(0);
        let weight = upload(device, &random.normal(4 * n * k), BF16, [4, n, k]);
        let mut rows = |cols: usize| {
            let mut values = random.normal(m * cols);
            values[ends[3] as usize * cols..].fill(f32::NAN);
            upload(device, &values, BF16, [m, cols])
        };
        Ok(Self {
            recipe,
            x: rows(k),
            weight,
            grad_output: rows(n),
            offsets: Tensor::from_slice(device, &ends, [4])?,
        })
    }

    fn buffers(&self) -> Result<Buffers> {
        let device = self.x.device();
        let blank = |like: &Tensor| upload(device, &vec![UNWRITTEN; like.len()], F32, like.shape());
        let mut results = [&self.grad_output, &self.x, &self.weight].map(blank);
        Ok(Buffers {
            saved: Tensor::zeros(device, U8, [self.forward(&mut results[0]).saved_size()?])?,
            results,
            workspace: Workspace::new(device, 8 << 20)?,
        })
    }

    fn forward<'a>(&'a self, out: &'a mut Tensor) -> GroupedForward<'a> {
        GroupedForward::new(self.recipe, &self.x, &self.weight, &self.offsets, out)
    }

    fn backward<'a>(&'a self, gradients: GradientsMut<'a>) -> GroupedBackward<'a> {
        let (gradient, weight) = (&self.grad_output, &self.weight);
        GroupedBackward::new(self.recipe, gradient, weight, &self.offsets, gradients)
    }

    fn run_into(&self, stream: &Stream, buffers: &mut Buffers) -> Result<()> {
        let ([y, input, weight], workspace) = (&mut buffers.results, &mut buffers.workspace);
        (self.forward(y).save(&mut buffers.saved)).run(stream, workspace)?;
        let gradients = GradientsMut::new().input(input).weight(weight);
        (self.backward(gradients).saved(&buffers.saved)).run(stream, workspace)
    }

    /// The output, and the gradients of the input and of the weight.
    fn run(&self) -> Result<[Tensor; 3]> {
        let mut buffers = self.buffers()?;
        self.run_into(&self.x.device().default_stream(), &mut buffers)?;
        Ok(buffers.results)
    }
}

/// Some rows of a tensor, or their transpose, rounded to FP8 as a dense layer rounds them.
fn rounded(x: TensorRef, transpose: bool, granularity: Granularity) -> Result<Vec<f32>> {
    let rule = ScaleRule::new().power_of_two(granularity == PerRow);
    let options = QuantizeOptions::from(rule).transpose(transpose);
    let codes = quantize_with(x, Format::E4M3, granularity, options)?;
    Ok(download(&dequantize_as(&codes, F32)?))
}

fn each_product_is_that_of_its_codes(device: &Device) -> Result<()> {
    for (recipe, [of_rows, of_weight]) in recipes() {
        let sizes = [[ROWS, 256, 128], [ROWS, 41, 137]].into_iter().cycle();
        for ([m, n, k], ends) in sizes.zip(ROUTINGS).chain([([0, 32, 16], [0; 4])]) {
            let step = Step::new(device, recipe, [m, n, k], ends)?;
            let got = step.run()?.each_ref().map(download);
            let mut expected = [const { Vec::new() }; 3];
            for (expert, end) in ends.into_iter().enumerate() {
                let rows: Range<usize> = expected[0].len() / n..end as usize;
                if rows.is_empty() {
                    assert!(
                        got[2][expert * n * k..][..n * k]
                            .iter()
                            .all(|&sum| sum == 0.0)
                    );
                    expected[2].resize((expert + 1) * n * k, 0.0);
                    continue;
                }
                let x = step.x.view().slice_rows(rows.clone())?;
                let g = step.grad_output.view().slice_rows(rows.clone())?;
                let w = step
                    .weight
                    .view()
                    .slice_rows(expert * n..(expert + 1) * n)?;
                let products = [
                    ((x, false), (w, false, of_weight), [rows.len(), n, k]),
                    ((g, false), (w, true, of_weight), [rows.len(), k, n]),
                    ((g, true), (x, true, of_rows), [n, k, rows.len()]),
                ];
                for (sums, (a, b, sizes)) in expected.iter_mut().zip(products) {
                    let (a, b) = (rounded(a.0, a.1, of_rows)?, rounded(b.0, b.1, b.2)?);
                    sums.extend(oracle::product(&a, &b, sizes).into_iter().map(|sum| sum.0));
                }
            }
            for (product, (expected, got)) in expected.iter().zip(&got).enumerate() {
                let (got, rest) = got.split_at(expected.len());
                assert!(rest.iter().all(|&value| value == UNWRITTEN));
                let error = oracle::relative_error(expected, got);
                assert!(
                    ends[3] == 0 || error < PRECISE,
                    "product {product} of {recipe} at {ends:?}: {error:.1e}"
                );
            }
        }
    }
    Ok(())
}

fn every_way_to_run_gives_the_same_bits(device: &Device) -> Result<()> {
    let stream = device.default_stream();
    for (recipe, _) in recipes() {
        let step = Step::new(device, recipe, [ROWS, 200, 144], ROUTINGS[2])?;
        let expected = step.run()?.each_ref().map(bits);
        let mut buffers = step.buffers()?;
        let ([y, input, weight], workspace) = (&mut buffers.results, &mut buffers.workspace);

        let size = GroupedWeightCodes::size(recipe, &step.weight)?;
        let mut codes = Tensor::zeros(device, U8, [size])?;
        GroupedWeightCodes::new(recipe, &step.weight, &mut codes).run(&stream, workspace)?;
        // With its codes given, the weight is not read.
        let step = Step {
            weight: Tensor::zeros(device, BF16, step.weight.shape())?,
            ..step
        };
        step.forward(y).codes(&codes).run(&stream, workspace)?;
        let pass = (step.backward(GradientsMut::new().weight(weight))).input(&step.x);
        let mut rest = Tensor::zeros(device, U8, [pass.rest_size()?])?;
        pass.suspend(&mut rest).run(&stream, workspace)?;
        let pass = (step.backward(GradientsMut::new().input(&mut *input))).codes(&codes);
        pass.resume(&rest).run(&stream, workspace)?;
        assert_eq!(buffers.results.each_ref().map(bits), expected, "{recipe}");

        let [_, mut input, _] = step.buffers()?.results;
        let pass = step.backward(GradientsMut::new().input(&mut input));
        (pass.codes(&codes)).run(&stream, &mut buffers.workspace)?;
        assert_eq!(bits(&input), expected[1], "{recipe}");
    }
    Ok(())
}

fn gradients_accumulate(device: &Device) -> Result<()> {
    for (recipe, _) in recipes() {
        let step = Step::new(device, recipe, [ROWS, 48, 32], ROUTINGS[0])?;
        let (alone, mut buffers) = (step.run()?, step.buffers()?);
        let [_, input, weight] = &mut buffers.results;
        let gradients = GradientsMut::new().input(input).weight(weight);
        let pass = step.backward(gradients.accumulate(true).accumulate_input(true));
        (pass.input(&step.x)).run(&device.default_stream(), &mut buffers.workspace)?;
        for (sums, alone) in buffers.results.iter().zip(&alone).skip(1) {
            let expected = Vec::from_iter(download(alone).iter().map(|sum| sum + UNWRITTEN));
            assert!(oracle::relative_error(&expected, &download(sums)) < PRECISE);
        }
    }
    Ok(())
}

fn bad_arguments_are_named(device: &Device) -> Result<()> {
    let step = || Step::new(device, Recipe::rowwise(), [8, 48, 32], [2, 4, 6, 8]);
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let [mut y, mut input, mut weight] = step()?.buffers()?.results;
    let (recipe, x, offsets) = (
        Recipe::tensorwise(),
        zeros(F32, &[8, 16])?,
        zeros(F32, &[4])?,
    );
    for (step, words) in [
        (Step { recipe, ..step()? }, ["`recipe`", "rowwise"]),
        (Step { x, ..step()? }, ["`x`", "8×32"]),
        (Step { offsets, ..step()? }, ["`offsets`", "4 i32"]),
    ] {
        assert_error(
            step.forward(&mut y).workspace_size(),
            InvalidArgument,
            &words,
        );
    }
    let (step, mut few) = (step()?, zeros(U8, &[64])?);
    let result = step.forward(&mut y).codes(&few).workspace_size();
    assert_error(result, InvalidArgument, &["`codes`", "a vector of"]);
    let result = step.forward(&mut y).save(&mut few).workspace_size();
    assert_error(result, InvalidArgument, &["`saved`", "a vector of"]);
    for (gradients, words) in [
        (
            GradientsMut::new().weight(&mut weight),
            ["`grad_weight`", "needs the input"],
        ),
        (
            GradientsMut::new().weight(&mut input),
            ["`grad_weight`", "4×48×32"],
        ),
        (GradientsMut::new().bias(&mut y), ["`grad_bias`", "no bias"]),
    ] {
        assert_error(
            step.backward(gradients).workspace_size(),
            InvalidArgument,
            &words,
        );
    }
    Ok(())
}

fn bytes_of_another_recipe_are_refused(device: &Device) -> Result<()> {
    let steps = recipes().map(|it| Step::new(device, it.0, [ROWS, 200, 144], ROUTINGS[0]));
    let [rowwise, blockwise] = steps;
    let steps = [rowwise?, blockwise?];
    for (step, other) in steps.iter().zip(steps.iter().rev()) {
        let Buffers { results, saved, .. } = &mut other.buffers()?;
        let [y, input, weight] = results;
        let zeros = |size| Tensor::zeros(device, U8, [size]);
        let codes = zeros(GroupedWeightCodes::size(other.recipe, &other.weight)?)?;
        let rest = zeros(other.backward(GradientsMut::new()).rest_size()?)?;
        let for_weight = step.backward(GradientsMut::new().weight(weight));
        let for_input = step.backward(GradientsMut::new().input(input));
        for (result, name) in [
            (step.forward(y).codes(&codes).workspace_size(), "`codes`"),
            (for_weight.saved(&*saved).workspace_size(), "`saved`"),
            (for_input.resume(&rest).workspace_size(), "`rest`"),
        ] {
            assert_error(result, InvalidArgument, &[name, "this recipe"]);
        }
    }
    Ok(())
}

fn one_graph_serves_every_routing(device: &Device) -> Result<()> {
    for (recipe, _) in recipes() {
        let mut step = Step::new(device, recipe, [ROWS, 200, 144], ROUTINGS[0])?;
        let mut buffers = step.buffers()?;
        let graph = device.capture(|stream| step.run_into(stream, &mut buffers))?;
        // From here on, only the graph keeps these alive.
        drop((buffers.saved, buffers.workspace));
        for ends in ROUTINGS {
            step.offsets.copy_from_slice(&ends)?;
            graph.launch(&device.default_stream())?;
            let expected = step.run()?;
            let written = [
                ends[3] as usize * 200,
                ends[3] as usize * 144,
                step.weight.len(),
            ];
            for ((got, expected), len) in buffers.results.iter().zip(&expected).zip(written) {
                assert_eq!(
                    bits(got)[..len],
                    bits(expected)[..len],
                    "{recipe} at {ends:?}"
                );
            }
        }
    }
    Ok(())
}
