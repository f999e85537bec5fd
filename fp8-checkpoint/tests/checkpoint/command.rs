//! What the command writes, and where.

use std::fs;

use fp8_checkpoint::{Activations, Checkpoint};
use fp8_ops::{Format, Granularity, bf16, dequantize, quantize};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::fixture::*;

#[test]
fn quantizing_and_dequantizing_give_what_the_ops_give() {
    for (options, granularity, shards) in [
        ("--force", Granularity::PerRow, 1),
        ("--scheme tensor", Granularity::PerTensor, 2),
        ("--scheme block", Granularity::Block128x128, 3),
        ("--layout fp8", Granularity::Block128x128, 1),
        ("--layout fp8 --scheme tensor", Granularity::PerTensor, 1),
    ] {
        let saved = Model::plain().save_in(shards);
        saved.write("tokenizer.json", "tokens");
        let printed = saved.run(&format!("quantize src fp8 {options}"));
        saved.run("dequantize fp8 back");
        let [source, fp8, back] =
            ["src", "fp8", "back"].map(|name| Checkpoint::open(saved.path(name)).unwrap());
        assert!(
            fp8.layer_names()
                .eq(["model.mlp.down_proj", "model.mlp.gate_proj"])
        );
        assert!(back.tensor_names().eq(source.tensor_names()));
        for name in source.tensor_names() {
            let mut wanted = source.tensor(name, &CPU).unwrap();
            if name.contains("_proj") {
                wanted =
                    dequantize(&quantize(&wanted, Format::E4M3, granularity).unwrap()).unwrap();
            }
            let found = back.tensor(name, &CPU).unwrap();
            assert_eq!(
                found.to_vec::<bf16>().unwrap(),
                wanted.to_vec::<bf16>().unwrap()
            );
        }

        let exact = source.tensor("model.mlp.down_proj.weight", &CPU).unwrap();
        let rounded = values(
            &fp8.layer("model.mlp.down_proj")
                .unwrap()
                .load(&CPU)
                .unwrap(),
        );
        let (mut signal, mut noise) = (0.0, 0.0);
        for (exact, rounded) in exact.to_vec::<bf16>().unwrap().iter().zip(rounded) {
            signal += exact.to_f64().powi(2);
            noise += (exact.to_f64() - f64::from(rounded)).powi(2);
        }
        let line = format!(
            "{:.1} dB  model.mlp.down_proj",
            10.0 * (signal / noise).log10()
        );
        assert!(printed.contains(&line), "{printed} lacks {line}");
        assert_eq!(
            printed.contains("warning"),
            options.contains("fp8") || options.contains("block")
        );
        assert_eq!(
            fs::read(saved.path("back/tokenizer.json")).unwrap(),
            b"tokens"
        );
        assert!(saved.config("back").get("quantization_config").is_none());
    }
}

#[test]
fn unaligned_tensors_quantize_like_aligned_ones() {
    let saved = Model::plain().save();
    saved.run("quantize src aligned");
    let bytes = saved.read(SHARD);
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let length = u64::from_le_bytes(*length);
    let (header, data) = rest.split_at(length as usize);
    saved.write(
        SHARD,
        [&(length + 1).to_le_bytes(), header, b" ", data].concat(),
    );
    saved.run("quantize src unaligned");
    let [aligned, unaligned] =
        ["aligned", "unaligned"].map(|name| fs::read(saved.path(name).join(SHARD)).unwrap());
    assert_eq!(aligned, unaligned);
}

#[test]
fn layers_left_alone_are_declared() {
    for pattern in ["down_proj", "mlp.d*", "re:.*down"] {
        let saved = Model::plain().save();
        saved.run(&format!(
            "quantize src/model.safetensors out --ignore {pattern}"
        ));
        let config = &saved.config("out")["quantization_config"];
        let ignored = config["ignore"].as_array().unwrap();
        let names = [
            "lm_head",
            "model.embed_tokens",
            "model.mlp.down_proj",
            "model.mlp.gate",
        ];
        assert_eq!(ignored[..4], names);
        assert_eq!(config["quantization_status"], "compressed");
    }
}

#[test]
fn inspect_counts_zero_and_saturated_codes() {
    let saved = Model::new(compressed_tensors("tensor"))
        .bytes(
            "a.weight",
            Dtype::F8_E4M3,
            &[1, 4],
            vec![0x00, 0x80, 0xFE, 0x38],
        )
        .floats("a.weight_scale", Dtype::F32, &[1], scale)
        .save();
    let report: Value = saved.run("inspect src --json").parse().unwrap();
    let layer = json!({
        "name": "a", "shape": [1, 4], "format": "E4M3", "granularity": "tensor",
        "activations": "unquantized", "zero": 0.5, "saturated": 0.25,
    });
    assert_eq!(
        report,
        json!({"layout": "compressed-tensors", "tensors": 2, "layers": [layer]})
    );
    assert!(saved.run("inspect src").contains("50.000%  25.000%"));
}

#[test]
fn a_config_keeps_every_number_as_it_was_written() {
    let numbers = [
        "Infinity",
        "-Infinity",
        "NaN",
        "1e-05",
        "0.00010000000000000002",
        "2.2250738585072011e-308",
        "100000000000000000000001",
        "1.0",
    ];
    let saved = Model::plain().save();
    let text = format!(
        r#"{{"model_type": "llama", "text": "NaN \" 1e-05", "limits": [{}]}}"#,
        numbers.join(", ")
    );
    saved.write("config.json", text);
    saved.run("quantize src fp8");
    saved.run("dequantize fp8 back");
    let text = Checkpoint::open(saved.path("back"))
        .unwrap()
        .config()
        .unwrap();
    assert_eq!(
        text,
        fs::read_to_string(saved.path("back/config.json")).unwrap()
    );
    assert!(
        text.contains(&format!("[\n    {}\n  ]", numbers.join(",\n    "))),
        "{text}"
    );
    assert!(text.contains(r#""NaN \" 1e-05""#), "{text}");
}

#[test]
fn activations_are_declared_as_asked() {
    let saved = Model::plain().save();
    fs::write(
        saved.path("scales.json"),
        "\u{FEFF}{\"*\": 1e-01,\r\n\"model.mlp.down_proj\": 2}",
    )
    .unwrap();
    for (option, down, gate) in [
        ("--activations none", Activations::Unquantized, None),
        (
            "--activations tensor",
            Activations::Dynamic(Granularity::PerTensor),
            None,
        ),
        (
            "--input-scales scales.json",
            Activations::Static(2.0),
            Some(Activations::Static(0.1)),
        ),
    ] {
        saved.run(&format!(
            "quantize src out --force --scheme tensor {option}"
        ));
        let model = Checkpoint::open(saved.path("out")).unwrap();
        let found = ["down", "gate"].map(|name| {
            model
                .layer(&format!("model.mlp.{name}_proj"))
                .unwrap()
                .activations()
        });
        assert_eq!(found, [down, gate.unwrap_or(down)]);
    }
    for (scales, cause) in [
        (r#"{"*": 1, "typo": 1}"#, "`typo` is not a layer"),
        (
            r#"{"model.mlp.down_proj": 1}"#,
            "no number for `model.mlp.gate_proj`",
        ),
        (r#"{"*": 0}"#, "must be positive"),
    ] {
        fs::write(saved.path("scales.json"), scales).unwrap();
        saved.refuses("quantize src new --input-scales scales.json", cause);
    }
    saved.refuses(
        "quantize src new --layout fp8 --activations tensor",
        "need --layout compressed-tensors",
    );
}

#[test]
fn the_summary_gives_the_share_of_fp8_and_what_stayed_large() {
    let printed = Model::plain().save().run("quantize src out");
    // 52400 of 55200 values are in the two linear layers, and 1800 in the embedding.
    assert!(
        printed.contains("94.9% of the weights are FP8"),
        "{printed}"
    );
    assert!(
        printed.contains("3.3%  model.embed_tokens.weight (3.60 kB): an embedding"),
        "{printed}"
    );
    assert!(!printed.contains("model.norm"), "{printed}");
}

#[test]
fn nobody_need_read_the_errors() {
    let saved = Model::plain().save();
    for (arguments, code) in [
        ("quantize src out --layout fp8", 0),
        ("dequantize src back", 1),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = saved.command(arguments).stderr(writer).output().unwrap();
        assert_eq!(output.status.code(), Some(code));
    }
}
