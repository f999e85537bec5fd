//! Each fault is one line that names the file or the tensor.

use std::fs;

use fp8_checkpoint::{Checkpoint, ErrorKind};
use safetensors::Dtype;
use serde_json::json;

use crate::fixture::*;

fn by_rows() -> Model {
    Model::new(compressed_tensors("channel")).layer("a", [4, 8], &[4, 1])
}

#[test]
fn damaged_files() {
    let saved = by_rows().save();
    let bytes = saved.read(SHARD);
    for length in [0, 5, 20, bytes.len() - 1] {
        saved.write(SHARD, &bytes[..length]);
        saved.refuses("inspect src", "model.safetensors: truncated");
    }
    saved.write(SHARD, ((64_u64 << 20) + 1).to_le_bytes());
    saved.refuses("inspect src", "the limit is 67108864");
    saved.write(SHARD, &bytes);
    let config = fs::File::create(saved.src().join("config.json")).unwrap();
    config.set_len((16 << 20) + 1).unwrap();
    saved.refuses("inspect src", "config.json: it has 16777217 bytes");
}

#[test]
fn shards_that_are_missing_or_outside() {
    let saved = by_rows().save_in(2);
    let outside = saved.path("outside");
    fs::rename(saved.src().join("1.safetensors"), &outside).unwrap();
    saved.refuses("inspect src", "1.safetensors: cannot open");
    for name in [
        "../outside",
        "x/../../outside",
        "..\\outside",
        outside.to_str().unwrap(),
        "",
    ] {
        saved.write(
            INDEX,
            json!({"weight_map": {"a.weight_scale": name}}).to_string(),
        );
        saved.refuses("inspect src", "must be inside the model's folder");
    }
    saved.write(
        INDEX,
        json!({"weight_map": {"b": "0.safetensors"}}).to_string(),
    );
    saved.refuses("inspect src", "0.safetensors: `b` is missing");
}

#[test]
fn bad_layers() {
    let config = |value| Model {
        config: json!({"quantization_config": value}),
        ..by_rows()
    };
    let mut int4 = compressed_tensors("channel");
    int4["config_groups"]["g"]["weights"] = json!({"type": "int", "num_bits": 4});
    let nan_codes = by_rows().bytes("a.weight", Dtype::F8_E4M3, &[4, 8], vec![0xFF; 32]);
    let nan_scale = by_rows().floats("a.weight_scale", Dtype::F32, &[4, 1], |_| f32::NAN);
    for (model, cause) in [
        (by_rows().codes("b", [4, 8]), "`b` has no `weight_scale`"),
        (
            by_rows().layer("b", [4, 8], &[1, 4]),
            "`b.weight_scale` is [1, 4]",
        ),
        (
            by_rows().floats("b.weight_scale", Dtype::F32, &[], scale),
            "no tensor `b.weight`",
        ),
        (
            config(json!(null)).layer("b", [256, 256], &[2, 2]),
            "no config to give the size",
        ),
        (
            config(int4),
            "the config's group `g`: `weights`: unknown layout",
        ),
        (
            config(json!({"quant_method": "awq"})),
            "config.json: unknown layout",
        ),
        (config(json!({"quant_algo": "NVFP4"})), "NVFP4"),
        (
            config(json!({"quant_method": "fp8", "weight_block_size": [64, 64]})),
            "[64,64]",
        ),
        (nan_codes, "`a.weight` holds NaN"),
        (nan_scale, "`a.weight_scale` holds NaN"),
        (Model::sparse(0b111), "`s.bitmask` marks 3 values"),
    ] {
        let saved = model.save();
        saved.refuses("dequantize src out", cause);
        match Checkpoint::open(saved.src()) {
            Ok(_) => assert!(saved.run("inspect src").contains(cause), "{cause}"),
            Err(_) => saved.refuses("inspect src", cause),
        }
    }
}

#[test]
fn models_that_cannot_be_converted() {
    by_rows()
        .save()
        .refuses("quantize src out", "src: it is already quantized");
    for (name, value, cause) in [
        ("z.up_proj.weight", f32::NAN, "`z.up_proj.weight` holds NaN"),
        (
            "z.up_proj.weight",
            f32::INFINITY,
            "`z.up_proj.weight` holds NaN or an infinity",
        ),
        ("z.norm.weight", f32::NAN, "`z.norm.weight` holds NaN"),
    ] {
        let value = |index| if index == 7 { value } else { 1.0 };
        let saved = Model::plain()
            .floats(name, Dtype::F32, &[3, 3], value)
            .save();
        for scheme in ["tensor", "row", "block"] {
            saved.refuses(&format!("quantize src out --scheme {scheme}"), cause);
        }
    }
    let mut gpt2 = Model::plain().floats("h.0.c_attn.weight", Dtype::F32, &[4, 4], scale);
    gpt2.config["model_type"] = json!("gpt2");
    for options in ["--scheme row", "--scheme block", "--layout fp8"] {
        gpt2.save()
            .refuses(&format!("quantize src out {options}"), "Conv1D");
    }
    let mut unknown = Model::plain().floats("h.0.c_attn.weight", Dtype::F32, &[4, 12], scale);
    unknown.config["model_type"] = json!("custom");
    unknown.save().refuses("quantize src out", "Conv1D");

    let saved = Model::plain().save();
    saved.refuses("dequantize src out", "no FP8 layer");
    saved.refuses(
        "quantize src out --layout fp8 --scheme row",
        "no scales for rows",
    );
    saved.refuses("quantize src out --ignore typo", "`typo` matches no layer");
    let huge = by_rows().floats("a.weight_scale", Dtype::F32, &[4, 1], |_| 1e9);
    huge.save()
        .refuses("dequantize src out --dtype f16", "overflows float16");
}

#[test]
fn names_cannot_control_the_terminal() {
    const NAME: &str = "a\x1b[2J\n\u{9b}\u{202e}";
    const ESCAPED: &str = r"a\u{1b}[2J\n\u{9b}\u{202e}";
    by_rows()
        .codes(NAME, [4, 8])
        .save()
        .refuses("dequantize src out", ESCAPED);
    let saved = Model::default().floats(&format!("{NAME}.weight"), Dtype::F32, &[2, 2], scale);
    let saved = Model {
        config: json!({}),
        ..saved
    }
    .save();
    assert!(saved.run("quantize src out").contains(ESCAPED));
    assert!(saved.run("inspect out").contains(ESCAPED));
    let text = saved.run("inspect out --json");
    assert!(text.is_ascii() && !text.contains('\x1b'));
    assert_eq!(
        text.parse::<serde_json::Value>().unwrap()["layers"][0]["name"],
        NAME
    );
}

#[test]
fn a_layer_that_cannot_be_read_blocks_no_other() {
    let mut model = by_rows()
        .codes("unscaled", [4, 8])
        .bytes("int4.weight_packed", Dtype::I32, &[1, 1], vec![0; 4])
        .floats("int4.weight_scale", Dtype::F32, &[1, 1], scale);
    let int4 = json!({"targets": ["re:int4"], "weights": {"type": "int", "num_bits": 4}});
    model.config["quantization_config"]["config_groups"]["h"] = int4;
    let saved = model.save();
    assert_eq!(values(&saved.load("a")), expected([4, 8], [1, 8]));
    let report: serde_json::Value = saved.run("inspect src --json").parse().unwrap();
    assert_eq!(report["layers"][0]["name"], "a");
    assert_eq!(
        [0, 1].map(|i| &report["unreadable"][i]["name"]),
        ["int4", "unscaled"]
    );

    let model = saved.open();
    let kind = |name| model.layer(name).unwrap_err().kind();
    assert_eq!(
        ["int4", "unscaled", "absent"].map(kind),
        [
            ErrorKind::Unsupported,
            ErrorKind::InvalidData,
            ErrorKind::NotFound
        ]
    );
    assert_eq!(
        model
            .layer("a")
            .unwrap()
            .slice_rows(0..9)
            .unwrap_err()
            .kind(),
        ErrorKind::InvalidArgument
    );
    assert_eq!(
        Checkpoint::open(saved.path("absent")).unwrap_err().kind(),
        ErrorKind::NotFound
    );
}
