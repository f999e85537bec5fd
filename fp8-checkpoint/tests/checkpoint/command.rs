//! What the command writes, and where.

use std::fs;

use fp8_checkpoint::Checkpoint;
use fp8_ops::{Format, Granularity, bf16, dequantize, quantize};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::fixture::*;

fn config(saved: &Saved, folder: &str) -> Value {
    fs::read_to_string(saved.path(folder).join("config.json"))
        .unwrap()
        .parse()
        .unwrap()
}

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
        assert!(config(&saved, "back").get("quantization_config").is_none());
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
        let config = &config(&saved, "out")["quantization_config"];
        let ignored = [
            "lm_head",
            "model.embed_tokens",
            "model.mlp.down_proj",
            "model.mlp.gate",
        ];
        assert_eq!(config["ignore"], json!(ignored));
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
fn only_force_replaces_a_model_and_never_the_source() {
    let saved = Model::plain().save();
    let source = saved.read(SHARD);
    saved.run("quantize src out");
    saved.refuses("quantize src out", "pass --force");
    saved.run("quantize src out --force --layout fp8");
    assert_eq!(
        config(&saved, "out")["quantization_config"]["quant_method"],
        "fp8"
    );
    for destination in [
        "src",
        ".",
        "out/../src/",
        "src/inner",
        "src/model.safetensors",
    ] {
        saved.refuses(&format!("quantize src {destination} --force"), "the source");
    }
    fs::create_dir_all(saved.path("photos/summer")).unwrap();
    saved.refuses("quantize src photos --force", "not a model folder");
    assert_eq!(saved.read(SHARD), source);
}

/// A limit on file size stands for a full disk if its signal is ignored, and for a kill if not.
#[test]
#[cfg(unix)]
fn an_interrupted_write_leaves_the_destination_as_it_was() {
    let saved = Model::plain().save();
    saved.run("quantize src old");
    let old = fs::read(saved.path("old").join(SHARD)).unwrap();
    for (trap, code) in [("trap '' XFSZ;", Some(1)), ("", None)] {
        for destination in ["new", "old"] {
            let script = format!("{trap} ulimit -c 0; ulimit -f 8; exec \"$@\"");
            let mut shell = std::process::Command::new("sh");
            shell
                .args(["-c", &script, "sh"])
                .arg(program())
                .current_dir(saved.path(""));
            let output = shell
                .args(["quantize", "src", destination, "--force"])
                .output()
                .unwrap();
            assert_eq!(output.status.code(), code);
            assert!(code.is_none() || saved.entries() == 2);
        }
        assert!(!saved.path("new").exists());
        assert_eq!(fs::read(saved.path("old").join(SHARD)).unwrap(), old);
    }
}
