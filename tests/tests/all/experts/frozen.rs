//! The frozen layer.

use fp8_ops::DType::{BF16, E4M3, F16, F32};
use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
use fp8_ops::experts::{FrozenExperts, Projection};
use fp8_ops::{Activation, Device, Granularity, Result, Tensor, Workspace};
use fp8_tests::{Random, assert_error, download, on_each_device, on_gpu, oracle, sqnr, upload};

use super::bits;

on_each_device!(
    every_kind_of_scales_and_width_gives_the_layer,
    any_routing_gives_the_layer,
    thousands_of_experts_give_the_layer,
    shards_add_up_to_the_whole,
    a_nan_token_spoils_no_other,
    no_tokens_give_no_rows,
    one_workspace_serves_fewer_tokens,
    bad_arguments_are_named,
);
on_gpu!(one_graph_serves_every_routing);

/// A rounding to E4M3 leaves 31.5 dB. Three reach each output: the token's through the gate and
/// through the up projection, and their product's. The weights' own is in the reference.
const LEAST_SQNR: f64 = 25.0;
const CHOICES: usize = 2;

/// Codes with scales that all differ, so that one in the wrong place would show.
struct Weights {
    sizes: [usize; 3],
    granularity: Granularity,
    codes: Vec<f32>,
    scales: Vec<f32>,
    bias: Vec<f32>,
}

impl Weights {
    fn new(random: &mut Random, sizes: [usize; 3], granularity: Granularity) -> Self {
        let [experts, n, k] = sizes;
        let codes = upload(&Device::cpu(), &random.normal(experts * n * k), E4M3, sizes);
        let mut weights = Self {
            sizes,
            granularity,
            codes: download(&codes),
            scales: Vec::new(),
            bias: random.uniform(experts * n, -0.5, 0.5),
        };
        let ([down, across], size) = (weights.grid(), (k as f32).sqrt().recip());
        weights.scales = random.uniform(experts * down * across, 0.4 * size, 1.6 * size);
        weights
    }

    fn block(&self) -> [usize; 2] {
        (self.granularity.block_extent()).map(|extent| extent.unwrap_or(usize::MAX))
    }

    fn grid(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.sizes[axis + 1].div_ceil(self.block()[axis]))
    }

    fn upload(&self, device: &Device, first: usize, count: usize) -> Result<Projection> {
        let ([_, n, k], [down, across]) = (self.sizes, self.grid());
        let part = |values: &[f32], dtype, shape: &[usize]| {
            let each: usize = shape[1..].iter().product();
            upload(
                device,
                &values[first * each..][..count * each],
                dtype,
                shape,
            )
        };
        Projection::new(
            part(&self.codes, E4M3, &[count, n, k]),
            part(&self.scales, F32, &[count, down, across]),
            self.granularity,
            Some(part(&self.bias, F32, &[count, n])),
        )
    }

    fn project(&self, expert: usize, x: &[f32]) -> Vec<f32> {
        let ([_, n, k], [down, across], [height, width]) = (self.sizes, self.grid(), self.block());
        let output = |row: usize| {
            let codes = self.codes[(expert * n + row) * k..][..k].chunks(width);
            let scales = &self.scales[(expert * down + row / height) * across..];
            let blocks = codes.zip(x.chunks(width)).zip(scales);
            let terms = blocks.map(|((codes, x), &scale)| oracle::dot(codes, x).0 as f32 * scale);
            terms.sum::<f32>() + self.bias[expert * n + row]
        };
        (0..n).map(output).collect()
    }
}

struct Case {
    gate_up: Weights,
    down: Weights,
    activation: Activation,
    x: Vec<f32>,
    choices: Vec<i32>,
    weights: Vec<f32>,
}

impl Case {
    fn new(tokens: usize, [experts, k, h]: [usize; 3], granularity: Granularity) -> Self {
        let random = &mut Random::new(0);
        let x = upload(
            &Device::cpu(),
            &random.normal(tokens * k),
            BF16,
            [tokens, k],
        );
        let ids = random.integers(tokens * CHOICES, 0..=experts as i32 - 1);
        Self {
            gate_up: Weights::new(random, [experts, 2 * h, k], granularity),
            down: Weights::new(random, [experts, k, h], granularity),
            activation: Activation::Silu,
            x: download(&x),
            choices: ids.into_iter().map(|id| id as i32).collect(),
            weights: random.uniform(tokens * CHOICES, 0.1, 1.0),
        }
    }

    fn shard(&self, device: &Device, first: usize, count: usize) -> Result<FrozenExperts> {
        let [gate_up, down] = [&self.gate_up, &self.down].map(|it| it.upload(device, first, count));
        FrozenExperts::new(gate_up?, down?, self.activation)?.shard(first, self.down.sizes[0])
    }

    fn layer(&self, device: &Device) -> Result<FrozenExperts> {
        self.shard(device, 0, self.down.sizes[0])
    }

    fn inputs(&self, device: &Device) -> Result<[Tensor; 3]> {
        let tokens = self.choices.len() / CHOICES;
        Ok([
            upload(device, &self.x, BF16, [tokens, self.down.sizes[1]]),
            Tensor::from_slice(device, &self.choices, [tokens, CHOICES])?,
            Tensor::from_slice(device, &self.weights, [tokens, CHOICES])?,
        ])
    }

    fn run(&self, device: &Device) -> Result<Tensor> {
        let [x, choices, weights] = self.inputs(device)?;
        self.layer(device)?.forward(&x, &choices, &weights)
    }

    fn expected(&self) -> Vec<f32> {
        let ([experts, k, h], mut out) = (self.down.sizes, vec![0.0; self.x.len()]);
        let activate = |x: f32| match self.activation {
            Activation::Silu => x / (1.0 + (-x).exp()),
            // The two forms of GELU differ by far less than a rounding to FP8.
            _ => x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x.powi(3))).tanh()) / 2.0,
        };
        for (index, (&id, &weight)) in self.choices.iter().zip(&self.weights).enumerate() {
            let Some(expert) = usize::try_from(id).ok().filter(|&id| id < experts) else {
                continue;
            };
            let start = index / CHOICES * k;
            let both = self.gate_up.project(expert, &self.x[start..][..k]);
            let activated = Vec::from_iter((0..h).map(|col| activate(both[col]) * both[h + col]));
            for (sum, value) in out[start..]
                .iter_mut()
                .zip(self.down.project(expert, &activated))
            {
                *sum += weight * value;
            }
        }
        out
    }

    #[track_caller]
    fn assert_gives(&self, got: &[f32], what: &str) {
        let quality = sqnr(&self.expected(), got);
        assert!(quality > LEAST_SQNR, "{what}: {quality:.1} dB");
    }
}

fn every_kind_of_scales_and_width_gives_the_layer(device: &Device) -> Result<()> {
    let activations = [Activation::Silu, Activation::Gelu, Activation::GeluTanh];
    let mut activations = activations.into_iter().cycle();
    for granularity in [PerTensor, PerRow, Group1x128, Block128x128] {
        // Each width is run with few rows for each expert, and with many.
        for [tokens, k, h] in [[5, 256, 128], [60, 256, 128], [5, 137, 201], [60, 137, 201]] {
            let case = Case {
                activation: activations.next().expect("it cycles"),
                ..Case::new(tokens, [3, k, h], granularity)
            };
            let what = format!("{granularity}, {:?}, {tokens}×{k}×{h}", case.activation);
            let out = case.run(device)?;
            case.assert_gives(&download(&out), &what);
            assert_eq!(bits(&out), bits(&case.run(device)?), "{what}");
        }
    }
    Ok(())
}

/// Gives the id of a choice from its index.
type Router = fn(i32) -> i32;

const ROUTINGS: [(&str, Router); 4] = [
    ("every token twice in one expert", |_| 2),
    ("empty experts at both ends", |index| 1 + index % 2),
    ("ids out of range", |index| index % 7 - 2),
    ("extreme ids", |index| {
        [i32::MIN, 3, i32::MAX][index as usize % 3]
    }),
];

fn any_routing_gives_the_layer(device: &Device) -> Result<()> {
    for granularity in [PerRow, Block128x128] {
        let mut case = Case::new(150, [4, 128, 128], granularity);
        for (name, id) in ROUTINGS {
            case.choices = (0..300).map(id).collect();
            case.assert_gives(&download(&case.run(device)?), name);
        }
        case.choices.fill(-1);
        assert!(download(&case.run(device)?).iter().all(|&sum| sum == 0.0));
    }
    Ok(())
}

fn thousands_of_experts_give_the_layer(device: &Device) -> Result<()> {
    let case = Case::new(100, [3000, 16, 16], PerRow);
    case.assert_gives(&download(&case.run(device)?), "3000 experts");
    Ok(())
}

fn shards_add_up_to_the_whole(device: &Device) -> Result<()> {
    let case = Case::new(40, [5, 128, 128], Block128x128);
    let [x, _, weights] = case.inputs(device)?;
    let ids = Vec::from_iter(case.choices.iter().map(|&id| i64::from(id)));
    let choices = Tensor::from_slice(device, &ids, [40, CHOICES])?;
    let mut sums = vec![0.0; case.x.len()];
    for (first, count) in [(0, 2), (2, 3)] {
        let out = (case.shard(device, first, count)?).forward(&x, &choices, &weights)?;
        (sums.iter_mut().zip(download(&out))).for_each(|(sum, value)| *sum += value);
    }
    case.assert_gives(&sums, "two shards");
    Ok(())
}

fn a_nan_token_spoils_no_other(device: &Device) -> Result<()> {
    for granularity in [PerTensor, PerRow, Block128x128] {
        let mut case = Case::new(200, [3, 256, 128], granularity);
        let clean = bits(&case.run(device)?);
        case.x[5] = f32::NAN;
        let spoiled = case.run(device)?;
        assert!(download(&spoiled)[..256].iter().all(|sum| sum.is_nan()));
        assert_eq!(bits(&spoiled)[256..], clean[256..], "{granularity}");
    }
    Ok(())
}

fn no_tokens_give_no_rows(device: &Device) -> Result<()> {
    for granularity in [PerRow, Block128x128] {
        let out = Case::new(0, [3, 128, 128], granularity).run(device)?;
        assert_eq!(out.shape(), [0, 128]);
    }
    Ok(())
}

fn one_workspace_serves_fewer_tokens(device: &Device) -> Result<()> {
    for granularity in [PerRow, Block128x128] {
        let layer = Case::new(0, [4, 32, 512], granularity).layer(device)?;
        let sizes = (0..100).map(|tokens| layer.workspace_size(tokens, CHOICES));
        assert!(sizes.collect::<Result<Vec<_>>>()?.is_sorted());
    }
    Ok(())
}

fn bad_arguments_are_named(device: &Device) -> Result<()> {
    let case = Case::new(4, [3, 32, 16], PerRow);
    let (layer, [x, choices, weights]) = (case.layer(device)?, case.inputs(device)?);
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (narrow, short) = (zeros(BF16, &[4, 16])?, choices.view().slice_rows(..3)?);
    for (result, words) in [
        (layer.forward(&narrow, &choices, &weights), ["`x`", "32"]),
        (layer.forward(&x, &weights, &weights), ["`choices`", "f32"]),
        (
            layer.forward(&x, short, &weights),
            ["`choices`", "4 tokens"],
        ),
        (layer.forward(&x, &choices, &narrow), ["`weights`", "4×2"]),
    ] {
        assert_error(result, InvalidArgument, &words);
    }
    let (mut out, mut none) = (zeros(F16, &[4, 32])?, Workspace::default());
    let stream = device.default_stream();
    let result = layer.forward_into(&stream, &x, &choices, &weights, &mut out, &mut none);
    assert_error(result, InvalidArgument, &["`workspace`"]);
    assert_error(layer.shard(2, 4), InvalidArgument, &["`total_experts`"]);

    let down = || case.down.upload(device, 0, 3);
    let result = FrozenExperts::new(down()?, down()?, Activation::Silu);
    assert_error(result, InvalidArgument, &["`gate_up`", "3×32×32"]);
    let (codes, scales) = (|| zeros(E4M3, &[3, 8, 16]), || zeros(F32, &[3, 8, 1]));
    let result = Projection::new(codes()?, scales()?, Block128x128, None);
    assert_error(result, InvalidArgument, &["`scales`", "3×8×1"]);
    let result = Projection::new(codes()?, scales()?, PerRow, Some(zeros(F32, &[8])?));
    assert_error(result, InvalidArgument, &["`bias`", "3×8"]);
    Ok(())
}

fn one_graph_serves_every_routing(device: &Device) -> Result<()> {
    for granularity in [PerRow, Block128x128] {
        let mut case = Case::new(150, [4, 128, 128], granularity);
        let (layer, [x, mut choices, weights]) = (case.layer(device)?, case.inputs(device)?);
        let mut out = Tensor::zeros(device, BF16, x.shape())?;
        let mut workspace = Workspace::new(device, layer.workspace_size(150, CHOICES)?)?;
        let graph = device.capture(|stream| {
            layer.forward_into(stream, &x, &choices, &weights, &mut out, &mut workspace)
        })?;
        // From here on, only the graph keeps these alive.
        drop((layer, workspace));
        for (name, id) in ROUTINGS {
            case.choices = (0..300).map(id).collect();
            choices.copy_from_slice(&case.choices)?;
            graph.launch(&device.default_stream())?;
            assert_eq!(bits(&out), bits(&case.run(device)?), "{name}");
        }
    }
    Ok(())
}
