//! The forms that published models take beside the common layouts.

use std::collections::BTreeMap;
use std::fs;

use fp8_checkpoint::{Activations, Checkpoint, ErrorKind};
use fp8_ops::{DType, Format, Granularity, Overflow};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::fixture::*;

const SHAPE: [usize; 2] = [4, 8];

fn times(shape: [usize; 2], scale: f32) -> Vec<f32> {
    (0..shape[0] * shape[1])
        .map(|i| Format::E4M3.decode(code(i)) * scale)
        .collect()
}

fn only(name: &str, values: Vec<f32>) -> BTreeMap<String, Vec<f32>> {
    BTreeMap::from([(name.to_owned(), values)])
}

fn undeclared() -> Model {
    Model::new(Value::Null)
}

#[test]
fn rotations_of_activations_are_refused() {
    let with = |location| {
        let mut config = compressed_tensors("tensor");
        config["transform_config"] =
            json!({"config_groups": {"R4": {"apply": [{"location": location}]}}});
        Model::new(config).layer("a", SHAPE, &[1]).save()
    };
    with("input").refuses("dequantize src out", "rotates activations");
    assert_eq!(
        Checkpoint::open(with("output").src()).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    assert_eq!(
        values(&with("weight_input").load("a")),
        expected(SHAPE, SHAPE)
    );
}

#[test]
fn deepseek_v4_names_its_scales_scale() {
    let model = Model::new(json!({"quant_method": "fp8", "weight_block_size": [128, 128]}))
        .codes("a", SHAPE)
        .bytes("a.scale", Dtype::F8_E8M0, &[1, 1], vec![125])
        .floats("norm.scale", Dtype::F32, &[1], |_| 3.0);
    let mut wanted = only("a.weight", times(SHAPE, 0.25));
    wanted.insert("norm.scale".to_owned(), vec![3.0]);
    assert_eq!(model.save().dequantized("src"), wanted);
    let fp4 = model
        .bytes("b.weight", Dtype::I8, &[1, 16], vec![0; 16])
        .bytes("b.scale", Dtype::F8_E8M0, &[1, 1], vec![127]);
    fp4.save()
        .refuses("dequantize src out", "`b.weight` is I8, not FP8");
}

#[test]
fn mistral_and_diffusers_keep_their_file_names() {
    for (file, config) in [
        ("consolidated.safetensors", "params.json"),
        ("diffusion_pytorch_model.safetensors", "config.json"),
    ] {
        let saved = undeclared()
            .codes("a", SHAPE)
            .floats("a.qscale_weight", Dtype::BF16, &[], |_| 0.5)
            .floats("a.qscale_act", Dtype::BF16, &[], |_| 2.0)
            .save();
        saved.rename(SHARD, file);
        saved.rename("config.json", config);
        if config == "params.json" {
            saved.write(
                config,
                r#"{"quantization": {"qformat_weight": "fp8_e4m3"}}"#,
            );
        }
        assert_eq!(saved.load("a").activations, Activations::Static(2.0));
        assert_eq!(
            saved.dequantized("src"),
            only("a.weight", times(SHAPE, 0.5))
        );
        assert!(saved.path("plain").join(file).exists());
        assert_eq!(fs::read(saved.path("plain").join(config)).unwrap(), b"{}\n");
    }
}

#[test]
fn comfyui_files_lose_every_mark_of_fp8() {
    let tagged = |format: &str| {
        let tag = json!({"format": format}).to_string().into_bytes();
        undeclared()
            .fp8("scaled_fp8", &[2])
            .codes("a", SHAPE)
            .floats("a.scale_weight", Dtype::F32, &[], |_| 0.25)
            .floats("a.scale_input", Dtype::F32, &[], |_| 1.0)
            .bytes("a.comfy_quant", Dtype::U8, &[tag.len()], tag)
            .fp8("a.bias", &[4])
            .codes("unscaled", SHAPE)
            .save()
    };
    let saved = tagged("float8_e4m3fn");
    let wanted = [
        ("a.bias", times([1, 4], 1.0)),
        ("a.weight", times(SHAPE, 0.25)),
        ("unscaled.weight", times(SHAPE, 1.0)),
    ];
    assert_eq!(
        saved.dequantized("src"),
        wanted
            .map(|(name, values)| (name.to_owned(), values))
            .into()
    );
    let bias = saved.open().layer("a").unwrap().bias(&CPU).unwrap();
    assert_eq!(bias.unwrap().to_vec::<f32>().unwrap(), times([1, 4], 1.0));
    tagged("mxfp8").refuses("dequantize src out", "tagged \"mxfp8\"");
}

#[test]
fn codes_are_values_only_where_no_scale_could_be_meant() {
    let flux = || {
        undeclared()
            .codes("a", SHAPE)
            .fp8("conv.weight", &[2, 2, 2, 2])
            .fp8("norm.scale", &[8])
    };
    let saved = flux().save();
    assert_eq!(values(&saved.load("a")), times(SHAPE, 1.0));
    assert_eq!(saved.dequantized("src")["conv.weight"], times([2, 8], 1.0));
    assert!(saved.run("dequantize src out").contains("have no scales"));
    for model in [
        flux().floats("a.w_scale", Dtype::F32, &[], scale),
        flux().layer("b", SHAPE, &[]),
    ] {
        model
            .save()
            .refuses("dequantize src out", "`a` has no `weight_scale`");
    }
}

#[test]
fn targets_may_look_ahead_or_name_any_class() {
    let mut config = compressed_tensors("channel");
    config["config_groups"]["g"]["targets"] = json!(["FalconLinear"]);
    config["config_groups"]["h"] = compressed_tensors("block")["config_groups"]["g"].take();
    config["config_groups"]["h"]["targets"] = json!(["re:^(?!.*vision).*_proj$"]);
    let saved = Model::new(config)
        .layer("text.q_proj", SHAPE, &[1, 1])
        .layer("vision.q_proj", SHAPE, &[4, 1])
        .save();
    let granularities =
        ["text.q_proj", "vision.q_proj"].map(|name| saved.load(name).tensor.granularity());
    assert_eq!(
        granularities,
        [Granularity::Block128x128, Granularity::PerRow]
    );
}

#[test]
fn modelopt_mixes_precisions_by_layer() {
    let layers = json!({"a": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "experts": {"quant_algo": "NVFP4"}});
    let saved = Model::new(json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}))
        .layer("a", SHAPE, &[4])
        .bytes("experts.0.up.weight", Dtype::U8, &[1, 8], vec![0; 8])
        .fp8("experts.0.up.weight_scale", &[1, 1])
        .save();
    let config =
        json!({"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}});
    saved.write("hf_quant_config.json", config.to_string());
    assert_eq!(values(&saved.load("a")), expected(SHAPE, [1, 8]));
    saved.refuses(
        "dequantize src out",
        "`experts.0.up`: unknown layout: `quant_algo` is \"NVFP4\"",
    );
}

#[test]
fn a_dtype_may_be_the_text_model_s() {
    let mut model = Model::new(compressed_tensors("tensor")).layer("a", SHAPE, &[1]);
    model.config["text_config"] = json!({"dtype": "float16"});
    assert_eq!(model.save().load("a").tensor.original_dtype(), DType::F16);
}

#[test]
fn a_missing_input_scale_does_not_block_dequantizing() {
    let saved = Model::new(json!({"quant_method": "fp8", "activation_scheme": "static"}))
        .layer("a", SHAPE, &[])
        .save();
    assert_eq!(
        saved.dequantized("src"),
        only("a.weight", expected(SHAPE, SHAPE))
    );
    assert!(saved.run("inspect src").contains("static-no-valid-scale"));
    assert!(
        saved
            .open()
            .layer("a")
            .unwrap_err()
            .to_string()
            .contains("no `input_scale`")
    );
}

#[test]
fn mxfp8_dequantizes_exactly_and_loads_in_1x128_blocks() {
    // The fifth block of 32 is all zeros under a far larger scale, which must not spoil the sixth.
    let exponents = [120_u8, 122, 121, 119, 200, 100];
    let code = |i: usize| {
        if i / 32 == 4 {
            0
        } else {
            Format::E4M3.encode(16.0 + i as f32, Overflow::Saturate)
        }
    };
    let real =
        |i: usize| Format::E4M3.decode(code(i)) * 2_f32.powi(i32::from(exponents[i / 32]) - 127);
    let mut groups = compressed_tensors("group");
    groups["config_groups"]["g"]["weights"]["group_size"] = json!(32);
    for config in [
        groups,
        json!({"quant_method": "mxfp8"}),
        json!({"quant_method": "fp8", "weight_block_size": [1, 32]}),
        json!({"quant_method": "modelopt", "quant_algo": "MXFP8"}),
    ] {
        let saved = Model::new(config)
            .bytes(
                "a.weight",
                Dtype::F8_E4M3,
                &[1, 192],
                (0..192).map(code).collect(),
            )
            .bytes("a.weight_scale", Dtype::U8, &[1, 6], exponents.to_vec())
            .save();
        let (wanted, weight) = ((0..192).map(real).collect::<Vec<_>>(), saved.load("a"));
        assert_eq!(weight.tensor.granularity(), Granularity::Group1x128);
        assert_eq!(values(&weight), wanted);
        assert_eq!(saved.dequantized("src"), only("a.weight", wanted));
    }
}
