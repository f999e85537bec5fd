//! Data as release 0.1.0 stored it. It is never rewritten: a later release adds its own.

use std::path::{Path, PathBuf};

use fp8_checkpoint::{Activations, Checkpoint};
use fp8_ops::{DType, Device, Format, Granularity, ScaledTensor, Tensor, dequantize};
use fp8_sparse::{decompress, from_portable, to_portable};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("stored/0.1.0")
        .join(name)
}

#[test]
fn quantized_models_decode_to_the_same_values() -> Result {
    use Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
    let cpu = Device::cpu();
    for (folder, scheme, weights, activations) in [
        ("compressed-tensors-tensor", "tensor", PerTensor, PerRow),
        ("compressed-tensors-row", "row", PerRow, PerRow),
        ("compressed-tensors-block", "block", Block128x128, PerRow),
        ("fp8-tensor", "tensor", PerTensor, PerRow),
        ("fp8-block", "block", Block128x128, Group1x128),
        ("sharded", "row", PerRow, PerRow),
    ] {
        let model = Checkpoint::open(stored(folder))?;
        let decoded = Checkpoint::open(stored(&format!("decoded-{scheme}.safetensors")))?;
        let layers = ["model.layers.0.mlp.down_proj", "model.layers.0.mlp.up_proj"];
        assert!(model.layer_names().eq(layers), "{folder}");
        for name in decoded.tensor_names() {
            let expected = decoded.tensor(name, &cpu)?;
            let found = match name
                .strip_suffix(".weight")
                .filter(|name| layers.contains(name))
            {
                Some(layer) => {
                    let weight = model.layer(layer)?.load(&cpu)?;
                    assert_eq!(weight.tensor.granularity(), weights, "{folder}");
                    assert_eq!(
                        weight.activations,
                        Activations::Dynamic(activations),
                        "{folder}"
                    );
                    dequantize(&weight.tensor)?
                }
                None => model.tensor(name, &cpu)?,
            };
            assert_eq!(found.shape(), expected.shape(), "{folder}: {name}");
            let is_same = found.to_vec::<f32>()? == expected.to_vec::<f32>()?;
            assert!(is_same, "{folder}: {name} has other values than it had");
        }
    }
    Ok(())
}

/// Each row has all six pairs of columns, and then groups with one non-zero and with none.
#[test]
fn the_portable_sparse_form_means_the_same() -> Result {
    let bitmask = [0x53, 0x69, 0xCA, 0x39, 0xAC, 0x96, 0x35, 0x36];
    #[rustfmt::skip]
    let values = [
        1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 0, 13, 0, 0,
        0x81, 0x7E, 0xFE, 24, 25, 26, 27, 28, 29, 30, 31, 32, 0, 33, 0, 0,
    ];
    #[rustfmt::skip]
    let dense = [
        1, 2, 0, 0,  3, 0, 4, 0,  5, 0, 0, 6,  0, 7, 8, 0,
        0, 9, 0, 10,  0, 0, 11, 12,  0, 0, 0, 13,  0, 0, 0, 0,
        0, 0, 0x81, 0x7E,  0, 0xFE, 0, 24,  0, 25, 26, 0,  27, 0, 0, 28,
        29, 0, 30, 0,  31, 32, 0, 0,  0, 0, 33, 0,  0, 0, 0, 0,
    ];
    let cpu = Device::cpu();
    let codes = Tensor::from_codes(&cpu, &values, Format::E4M3, [2, 16])?;
    let scales = Tensor::from_slice(&cpu, &[0.5f32, 3.0], [2, 1])?;
    let scaled = ScaledTensor::from_parts(codes, scales, Granularity::PerRow, DType::BF16)?;
    let weight = from_portable(&scaled, &Tensor::from_slice::<u8>(&cpu, &bitmask, [2, 4])?)?;

    let found = decompress(&weight)?;
    assert_eq!(found.codes().to_vec::<u8>()?, dense);
    assert_eq!(found.scales().to_vec::<f32>()?, [0.5, 3.0]);
    let (values_again, bitmask_again) = to_portable(&weight)?;
    assert_eq!(values_again.codes().to_vec::<u8>()?, values);
    assert_eq!(bitmask_again.to_vec::<u8>()?, bitmask);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn the_plans_of_an_autotuners_file_exist() -> Result {
    let file: serde_json::Value = std::fs::read_to_string(stored("plans.json"))?.parse()?;
    for name in file["plans"].as_object().ok_or("no plans")?.values() {
        let name = name.as_str().ok_or("a plan is named by a string")?;
        if name != "planner" && name.parse::<fp8_ops::Backend>().is_err() {
            fp8_ops::Plan::from_name(name)?;
        }
    }
    Ok(())
}
