//! Layers from a model's files, loaded onto each device and run.

use std::fs;

use fp8_checkpoint::{Activations, Checkpoint, Layer, Layout, Writer, fuse_experts, fuse_linear};
use fp8_ops::DType::{BF16, F32};
use fp8_ops::Format::{E4M3, E4M3Fnuz};
use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
use fp8_ops::{
    Device, Format, Granularity, Groups, MatmulOptions, Tensor, dequantize_as, grouped_mm, quantize,
};
use fp8_tests::{Random, download, on_each_device, oracle, sqnr, upload};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

on_each_device!(
    static_activations_run,
    per_token_activations_run,
    weight_only_runs,
    block_scales_run,
    fnuz_codes_run_once_they_are_recoded,
    written_experts_run_as_a_group,
    a_written_sparse_layer_runs_sparse,
    a_model_that_pytorch_pruned_runs_sparse,
);

/// M, N and K of each of the layers `q` and `k`.
const SIZES: [usize; 3] = [5, 256, 256];
const INPUT_SCALE: f32 = 1.0 / 64.0;

/// A model of two layers, of which only `k` has a bias.
struct Written {
    model: Checkpoint,
    /// The real values of both weights, and of their biases.
    weight: Vec<f32>,
    bias: Vec<f32>,
    _folder: TempDir,
}

impl Written {
    fn new(config: Value, format: Format, granularity: Granularity) -> Outcome<Self> {
        let ([_, n, k], mut random) = (SIZES, Random::new(9));
        let floats = |name: String, shape: &[usize], values: &[f32]| {
            let bytes = values.iter().flat_map(|value| value.to_le_bytes());
            (name, Dtype::F32, shape.to_vec(), bytes.collect::<Vec<_>>())
        };
        let bias = random.uniform(n, 10.0, 30.0);
        let (mut tensors, mut weight) = (vec![floats("k.bias".into(), &[n], &bias)], Vec::new());
        for name in ["q", "k"] {
            let values = upload(&Device::cpu(), &random.normal(n * k), F32, [n, k]);
            let quantized = quantize(&values, format, granularity)?;
            weight.extend(download(&dequantize_as(&quantized, F32)?));
            let dtype = if format == E4M3 {
                Dtype::F8_E4M3
            } else {
                Dtype::F8_E4M3FNUZ
            };
            let (codes, scales) = (quantized.codes().to_vec()?, quantized.scales());
            tensors.extend([
                (format!("{name}.weight"), dtype, vec![n, k], codes),
                floats(
                    format!("{name}.weight_scale"),
                    &scales.shape(),
                    &download(scales),
                ),
            ]);
            if config["activation_scheme"] == "static" {
                tensors.push(floats(format!("{name}.input_scale"), &[], &[INPUT_SCALE]));
            }
        }

        let folder = TempDir::new()?;
        let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        let bytes = safetensors::serialize(views, None)?;
        fs::write(folder.path().join("model.safetensors"), bytes)?;
        let config = json!({"quantization_config": config});
        fs::write(folder.path().join("config.json"), config.to_string())?;
        Ok(Self {
            model: Checkpoint::open(folder.path())?,
            weight,
            bias: [vec![0.0; n], bias].concat(),
            _folder: folder,
        })
    }

    fn layers(&self) -> Outcome<[Layer<'_>; 2]> {
        Ok([self.model.layer("q")?, self.model.layer("k")?].map(|layer| layer.recode_fnuz()))
    }

    /// Runs the two layers fused: whole, and sharded between two ranks along each axis.
    fn check(&self, device: &Device, activations: Activations, floor: f64) -> Outcome {
        let [m, n, k] = SIZES;
        let x = upload(device, &Random::new(1).normal(m * k), BF16, [m, k]);
        let sums = oracle::product(&download(&x), &self.weight, [m, 2 * n, k]);
        let expected: Vec<f64> = (sums.iter().zip(self.bias.iter().cycle()))
            .map(|((sum, _), &bias)| sum + f64::from(bias))
            .collect();
        let check = |what: &str, expected: &[f64], got: &[f32]| {
            let decibels = sqnr(expected, got);
            assert!(decibels >= floor, "{what}: {decibels:.1} dB");
        };

        let [query, key] = self.layers()?;
        let whole = fuse_linear(&self.layers()?, device)?;
        assert_eq!(whole.activations(), activations);
        assert_eq!(whole.weight().device(), device);
        check("whole", &expected, &download(&whole.forward(&x)?));
        assert!(query.load_linear(device)?.bias().is_none());

        let last_quarter = key.shard_rows(1, 2)?.load_linear(device)?.forward(&x)?;
        let rows = expected.chunks(2 * n).map(|row| &row[3 * n / 2..]);
        check(
            "rows",
            &rows.collect::<Vec<_>>().concat(),
            &download(&last_quarter),
        );

        let partial = |rank: usize| -> Outcome<Tensor> {
            let shards = [query.shard_cols(rank, 2)?, key.shard_cols(rank, 2)?];
            let x = x.view().slice_cols(rank * k / 2..(rank + 1) * k / 2)?;
            Ok(fuse_linear(&shards, device)?.forward(x)?)
        };
        let [first, second] = [partial(0)?, partial(1)?].each_ref().map(download);
        let reduced: Vec<f32> = first.iter().zip(second).map(|(a, b)| a + b).collect();
        check("columns", &expected, &reduced);
        Ok(())
    }
}

// The oracle has the file's own weights. So the noise is that of the input in E4M3, at about
// 31 dB, or else only that of the output in bf16.

fn static_activations_run(device: &Device) -> Outcome {
    let config = json!({"quant_method": "fp8", "activation_scheme": "static"});
    Written::new(config, E4M3, PerTensor)?.check(device, Activations::Static(INPUT_SCALE), 28.0)
}

fn per_token_activations_run(device: &Device) -> Outcome {
    let config = json!({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0});
    Written::new(config, E4M3, PerRow)?.check(device, Activations::Capped(1200.0), 28.0)
}

fn weight_only_runs(device: &Device) -> Outcome {
    let weights = json!({"type": "float", "num_bits": 8, "strategy": "channel"});
    let groups = json!({"g": {"targets": ["Linear"], "weights": weights}});
    let config = json!({"quant_method": "compressed-tensors", "config_groups": groups});
    Written::new(config, E4M3, PerRow)?.check(device, Activations::Unquantized, 45.0)
}

fn block_scales_run(device: &Device) -> Outcome {
    for scheme in ["dynamic", "static"] {
        let config = json!({"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": [128, 128]});
        let written = Written::new(config, E4M3, Block128x128)?;
        written.check(device, Activations::Dynamic(Group1x128), 28.0)?;
    }
    Ok(())
}

fn fnuz_codes_run_once_they_are_recoded(device: &Device) -> Outcome {
    let config = json!({"quant_method": "fp8", "activation_scheme": "dynamic"});
    let written = Written::new(config, E4M3Fnuz, PerTensor)?;
    let refusal = written.model.layer("q")?.load_linear(device).unwrap_err();
    assert!(refusal.to_string().contains("`q` is E4M3FNUZ"), "{refusal}");
    written.check(device, Activations::Dynamic(PerRow), 28.0)
}

fn product(a: &[f32], b: &[f32], sizes: [usize; 3]) -> Vec<f64> {
    oracle::product(a, b, sizes)
        .into_iter()
        .map(|(sum, _)| sum)
        .collect()
}

/// The weights go from the device into a model, stacked or apart, and back.
fn written_experts_run_as_a_group(device: &Device) -> Outcome {
    let ([m, n, k], mut random) = (SIZES, Random::new(3));
    for (name, layout, weights, inputs) in [
        (
            "mlp.experts.down_proj",
            Layout::Fp8,
            Block128x128,
            Group1x128,
        ),
        (
            "mlp.experts.*.down_proj",
            Layout::CompressedTensors,
            PerRow,
            PerRow,
        ),
    ] {
        let b = quantize(
            &upload(device, &random.normal(2 * n * k), F32, [2 * n, k]),
            E4M3,
            weights,
        )?;
        let [down, across] = [b.scales().shape()[0] / 2, b.scales().shape()[1]];
        let (codes, scales) = (
            b.codes().reshape([2, n, k])?,
            b.scales().reshape([2, down, across])?,
        );
        let (folder, mut writer) = (TempDir::new()?, Writer::new(layout, "{}")?.replace(true));
        writer.experts(name, codes, scales, weights, Activations::Dynamic(inputs))?;
        writer.write(&folder)?;
        let experts = fuse_experts(&[&Checkpoint::open(&folder)?.experts(name)?], device)?;

        let a = quantize(
            &upload(device, &random.normal(2 * m * k), BF16, [2 * m, k]),
            E4M3,
            inputs,
        )?;
        let ends = Tensor::from_slice(device, &[m as i32, 2 * m as i32], [2])?;
        let out = grouped_mm(
            &a,
            experts.batch()?,
            Groups::packed(&ends),
            &MatmulOptions::new(BF16),
        )?;
        let [a, b] = [dequantize_as(&a, F32)?, dequantize_as(&b, F32)?]
            .each_ref()
            .map(download);
        let expected: Vec<_> = (a.chunks(m * k).zip(b.chunks(n * k)))
            .flat_map(|(a, b)| product(a, b, SIZES))
            .collect();
        let decibels = sqnr(&expected, &download(&out));
        assert!(decibels >= 45.0, "{name}: {decibels:.1} dB");
    }
    Ok(())
}

fn a_written_sparse_layer_runs_sparse(device: &Device) -> Outcome {
    let ([m, n, k], mut random) = (SIZES, Random::new(4));
    let weight = fp8_sparse::sparsify(&upload(device, &random.normal(n * k), F32, [n, k]), E4M3)?;
    let (folder, mut writer) = (
        TempDir::new()?,
        Writer::new(Layout::CompressedTensors, "{}")?.replace(true),
    );
    writer.sparse_layer("up_proj", &weight, Activations::Dynamic(PerRow))?;
    writer.write(&folder)?;
    let layer = Checkpoint::open(&folder)?
        .layer("up_proj")?
        .load_sparse(device)?;

    let x = upload(device, &random.normal(m * k), BF16, [m, k]);
    let dense = download(&dequantize_as(&fp8_sparse::decompress(&weight)?, F32)?);
    let decibels = sqnr(
        &product(&download(&x), &dense, SIZES),
        &download(&layer.forward(&x)?),
    );
    assert!(decibels >= 28.0, "{decibels:.1} dB");
    Ok(())
}

/// `make_pruned_model.py` wrote the files. They have static scales, biases and one dense layer.
fn a_model_that_pytorch_pruned_runs_sparse(device: &Device) -> Outcome {
    let folder = TempDir::new()?;
    macro_rules! unpack {
        ($($name:literal),*) => {$(
            let bytes = include_bytes!(concat!("../../../data/pruned/", $name));
            fs::write(folder.path().join($name), bytes)?;
        )*};
    }
    unpack!("config.json", "model.safetensors", "calls.safetensors");
    let model = Checkpoint::open(&folder)?;
    let calls = Checkpoint::open(folder.path().join("calls.safetensors"))?;

    let mut sparse_layers = 0;
    for name in model.layer_names() {
        let (view, call) = (model.layer(name)?, |part| format!("{name}.{part}"));
        let layer = match view.load_sparse(device) {
            Ok(sparse) => {
                sparse_layers += 1;
                sparse.boxed()
            }
            Err(_) => view.load_linear(device)?.boxed(),
        };
        let got = layer.forward(&calls.tensor(&call("x"), device)?)?;
        let expected = calls.tensor(&call("y"), device)?;
        let decibels = oracle::sqnr(&download(&expected), &download(&got));
        assert!(decibels >= 60.0, "{name}: {decibels:.1} dB");
    }
    assert_eq!((sparse_layers, model.layer_names().count()), (6, 7));
    Ok(())
}
