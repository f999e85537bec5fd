//! What the writer is given, the reader gives back.

use fp8_checkpoint::{Activations, Checkpoint, ErrorKind, Layout, RawTensor, Writer, fuse_experts};
use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
use fp8_ops::{Format, Granularity, ScaledTensor, Tensor, quantize};

use crate::experts::real;
use crate::fixture::*;

const LLAMA: &str = r#"{"model_type": "llama", "quantization_config": {"quant_method": "stale"}}"#;
const PER_TOKEN: Activations = Activations::Dynamic(PerRow);

fn floats(shape: &[usize]) -> Tensor {
    let values: Vec<_> = (0..shape.iter().product()).map(scale).collect();
    Tensor::from_slice(&CPU, &values, shape).unwrap()
}

fn weight(granularity: Granularity) -> ScaledTensor {
    quantize(&floats(&[130, 256]), Format::E4M3, granularity).unwrap()
}

#[test]
fn layers_of_mixed_schemes_and_plain_tensors_come_back_from_shards() {
    let schemes = [
        (PerRow, PER_TOKEN),
        (PerRow, PER_TOKEN),
        (PerTensor, Activations::Static(0.3)),
        (PerTensor, Activations::Static(7.0)),
        (Block128x128, Activations::Dynamic(Group1x128)),
        (Group1x128, Activations::Unquantized),
    ];
    let (weights, bias, ids) = (
        schemes.map(|(granularity, _)| weight(granularity)),
        floats(&[130]),
        5_i64.to_le_bytes(),
    );
    let name = |index| format!("model.layers.{index}.mlp.down_proj");
    let mut writer = Writer::new(Layout::CompressedTensors, LLAMA)
        .unwrap()
        .shard_bytes(80_000);
    for (index, weight) in weights.iter().enumerate() {
        writer
            .layer(&name(index), weight, schemes[index].1)
            .unwrap();
    }
    writer.tensor(&format!("{}.bias", name(0)), &bias).unwrap();
    writer
        .raw(RawTensor::new("ids", "I64", &[], &ids).unwrap())
        .unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("model");
    assert_eq!(writer.write(&folder).unwrap(), [""; 0]);

    assert!(folder.join("model-00003-of-00003.safetensors").exists());
    let model = Checkpoint::open(&folder).unwrap();
    for (index, weight) in weights.iter().enumerate() {
        let found = model.layer(&name(index)).unwrap().load(&CPU).unwrap();
        assert_eq!(
            (found.tensor.granularity(), found.activations),
            schemes[index]
        );
        assert_eq!(
            found.tensor.codes().to_vec::<u8>().unwrap(),
            weight.codes().to_vec::<u8>().unwrap()
        );
        assert_eq!(
            found.tensor.scales().to_vec::<f32>().unwrap(),
            weight.scales().to_vec::<f32>().unwrap()
        );
    }
    let found = model.layer(&name(0)).unwrap().bias(&CPU).unwrap().unwrap();
    assert_eq!(
        found.to_vec::<f32>().unwrap(),
        bias.to_vec::<f32>().unwrap()
    );
    assert_eq!(model.raw("ids").unwrap().bytes(), ids);
}

#[test]
fn experts_are_written_apart_or_stacked() {
    let codes = Tensor::from_codes(
        &CPU,
        &(0..3 * 130 * 128).map(code).collect::<Vec<_>>(),
        Format::E4M3,
        [3, 130, 128],
    )
    .unwrap();
    let scales = floats(&[3, 2, 1]);
    let mut found = Vec::new();
    for name in [
        "model.layers.0.mlp.experts.*.up_proj",
        "model.layers.0.mlp.experts.gate_up_proj",
    ] {
        let scratch = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(Layout::Fp8, r#"{"model_type": "qwen3_moe"}"#)
            .unwrap()
            .replace(true);
        writer
            .experts(
                name,
                &codes,
                &scales,
                Block128x128,
                Activations::Dynamic(Group1x128),
            )
            .unwrap();
        writer.write(scratch.path()).unwrap();
        let model = Checkpoint::open(scratch.path()).unwrap();
        let experts = fuse_experts(&[&model.experts(name).unwrap()], &CPU).unwrap();
        assert_eq!(
            experts.codes.to_vec::<u8>().unwrap(),
            codes.to_vec::<u8>().unwrap()
        );
        assert_eq!(
            experts.scales.to_vec::<f32>().unwrap(),
            scales.to_vec::<f32>().unwrap()
        );
        found.push(real(&experts));
    }
    assert_eq!(found[0], found[1]);
    let mut writer = Writer::new(Layout::Fp8, r#"{"model_type": "granitemoe"}"#).unwrap();
    let name = "model.layers.0.block_sparse_moe.input_linear.weight";
    let refusal = writer.experts(
        name,
        &codes,
        &scales,
        Block128x128,
        Activations::Dynamic(Group1x128),
    );
    assert!(
        refusal
            .unwrap_err()
            .to_string()
            .ends_with("experts.gate_up_proj`")
    );
}

#[test]
fn a_sparse_layer_is_stored_with_its_zeros_and_compressed_on_loading() {
    let (sparse, dense) = (
        fp8_sparse::sparsify(&floats(&[32, 64]), Format::E4M3).unwrap(),
        weight(PerRow),
    );
    let scratch = tempfile::tempdir().unwrap();
    let mut writer = Writer::new(Layout::CompressedTensors, LLAMA)
        .unwrap()
        .replace(true);
    writer.sparse_layer("sparse", &sparse, PER_TOKEN).unwrap();
    writer.layer("dense", &dense, PER_TOKEN).unwrap();
    writer.write(scratch.path()).unwrap();
    let model = Checkpoint::open(scratch.path()).unwrap();
    let stored = model.raw("sparse.weight").unwrap().bytes();
    assert_eq!(stored.iter().filter(|&&code| code == 0).count(), 32 * 32);
    let loaded = model.layer("sparse").unwrap().load_sparse(&CPU).unwrap();
    assert_eq!(
        loaded.weight().packed().to_vec::<u8>().unwrap(),
        sparse.packed().to_vec::<u8>().unwrap()
    );
    let refusal = model
        .layer("dense")
        .unwrap()
        .load_sparse(&CPU)
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains("`dense`") && refusal.contains("row 0"),
        "{refusal}"
    );
}

#[test]
fn what_no_loader_would_read_is_refused() {
    let (rows, tensor, blocks) = (weight(PerRow), weight(PerTensor), weight(Block128x128));
    let columns = weight(Granularity::FirstAxis);
    let e5m2 = quantize(&floats(&[4, 4]), Format::E5M2, PerRow).unwrap();
    let mixtral = |layout| Writer::new(layout, r#"{"model_type": "mixtral"}"#).unwrap();
    let (mut writer, mut fp8) = (mixtral(Layout::CompressedTensors), mixtral(Layout::Fp8));
    let expert = |index| format!("model.layers.0.block_sparse_moe.experts.{index}.w1");
    writer.layer(&expert(0), &rows, PER_TOKEN).unwrap();
    fp8.layer("a", &tensor, PER_TOKEN).unwrap();
    for (outcome, cause) in [
        (writer.layer(&expert(0), &rows, PER_TOKEN), "is taken"),
        (
            writer.layer("lm_head", &rows, PER_TOKEN),
            "add it as a plain tensor",
        ),
        (writer.layer("a", &e5m2, PER_TOKEN), "must be E4M3"),
        (
            writer.layer("a", &rows, Activations::Capped(1.0)),
            "cannot declare",
        ),
        (writer.layer("a", &columns, PER_TOKEN), "cannot declare"),
        (
            writer.layer("a", &rows, Activations::Static(f32::NAN)),
            "positive and finite",
        ),
        (
            writer.layer(&expert(1), &blocks, PER_TOKEN),
            "needs a scale for each row",
        ),
        (writer.tensor("codes", rows.codes()), "by `layer`"),
        (fp8.layer("b", &rows, PER_TOKEN), "cannot declare"),
        (
            fp8.layer("b", &blocks, Activations::Dynamic(Group1x128)),
            "can mix schemes",
        ),
        (
            RawTensor::new("x", "F32", &[2], &[0; 4]).map(drop),
            "4 bytes do not make [2]",
        ),
        (
            Writer::new(Layout::ModelOpt, "{}").map(drop),
            "can be written",
        ),
    ] {
        assert!(outcome.unwrap_err().to_string().contains(cause), "{cause}");
    }
    let scratch = tempfile::tempdir().unwrap();
    assert_eq!(
        fp8.write(scratch.path()).unwrap_err().kind(),
        ErrorKind::AlreadyExists
    );
    writer
        .raw(
            RawTensor::new(
                "model.layers.0.block_sparse_moe.experts.1.w1.weight",
                "F32",
                &[1, 1],
                &[0; 4],
            )
            .unwrap(),
        )
        .unwrap();
    let refusal = writer
        .write(scratch.path().join("model"))
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("all or none"), "{refusal}");
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}
