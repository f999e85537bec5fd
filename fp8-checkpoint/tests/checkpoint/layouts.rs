//! Every layout decodes to `code × scale`.

use fp8_checkpoint::{Activations, Checkpoint, Layout};
use fp8_ops::Granularity::{Group1x128, PerRow};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::fixture::*;

/// Dividing this by its grid of scales would give blocks of 96×100.
const SHAPE: [usize; 2] = [192, 300];
const ROW: [usize; 2] = [1, 300];
const BLOCK: [usize; 2] = [128, 128];

#[track_caller]
fn check(config: Value, name: &str, scales: &[usize], block: [usize; 2], inputs: Activations) {
    for (dtype, shards) in [(Dtype::F32, 1), (Dtype::F16, 2), (Dtype::BF16, 2)] {
        let mut model = Model::new(config.clone()).codes("a", SHAPE);
        model = model.floats(&format!("a.{name}"), dtype, scales, scale);
        if let Activations::Static(value) = inputs {
            let name = if shards == 1 {
                "a.input_scale"
            } else {
                "a.activation_scale"
            };
            model = model.floats(name, dtype, &[], |_| value);
        }
        let saved = model.save_in(shards);
        assert_eq!(saved.open().layout().to_string(), config["quant_method"]);
        let weight = saved.load("a");
        assert_eq!(values(&weight), expected(SHAPE, block));
        assert_eq!(weight.activations, inputs);
    }
}

#[test]
fn compressed_tensors_models() {
    let with = |strategy, mut inputs: Value| {
        let mut config = compressed_tensors(strategy);
        inputs["type"] = json!("float");
        config["config_groups"]["g"]["input_activations"] = inputs;
        config
    };
    let config = with("tensor", json!({"strategy": "tensor", "dynamic": false}));
    check(
        config,
        "weight_scale",
        &[1],
        SHAPE,
        Activations::Static(0.25),
    );
    let config = with("channel", json!({"strategy": "token", "dynamic": true}));
    check(
        config,
        "weight_scale",
        &[192, 1],
        ROW,
        Activations::Dynamic(PerRow),
    );
    let config = with(
        "block",
        json!({"strategy": "group", "group_size": 128, "dynamic": true}),
    );
    check(
        config,
        "weight_scale",
        &[2, 3],
        BLOCK,
        Activations::Dynamic(Group1x128),
    );
    check(
        compressed_tensors("tensor"),
        "weight_scale",
        &[],
        SHAPE,
        Activations::Unquantized,
    );
}

#[test]
fn fp8_models() {
    let config = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    check(
        config,
        "weight_scale_inv",
        &[2, 3],
        BLOCK,
        Activations::Dynamic(Group1x128),
    );
    let config = json!({"quant_method": "fp8", "weight_block_size": null});
    check(
        config,
        "weight_scale_inv",
        &[],
        SHAPE,
        Activations::Dynamic(PerRow),
    );
    let config = json!({"quant_method": "fp8", "activation_scheme": "static"});
    check(
        config,
        "weight_scale",
        &[1],
        SHAPE,
        Activations::Static(2.0),
    );
}

#[test]
fn modelopt_and_fbgemm_models() {
    let modelopt = |algorithm| json!({"quant_method": "modelopt", "quant_algo": algorithm});
    check(
        modelopt("FP8"),
        "weight_scale",
        &[],
        SHAPE,
        Activations::Static(0.5),
    );
    let config = modelopt("FP8_PER_CHANNEL_PER_TOKEN");
    check(
        config,
        "weight_scale",
        &[192],
        ROW,
        Activations::Dynamic(PerRow),
    );
    check(
        modelopt("fp8_pb_wo"),
        "weight_scale",
        &[2, 1, 3, 1],
        BLOCK,
        Activations::Unquantized,
    );
    let config = json!({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0});
    check(
        config,
        "weight_scale",
        &[192, 1],
        ROW,
        Activations::Capped(1200.0),
    );

    let saved = Model::new(Value::Null)
        .layer("a", SHAPE, &[2, 1, 3, 1])
        .save();
    saved.write(
        "hf_quant_config.json",
        r#"{"quantization": {"quant_algo": "FP8_PB_WO"}}"#,
    );
    assert_eq!(saved.open().layout(), Layout::ModelOpt);
    assert_eq!(values(&saved.load("a")), expected(SHAPE, BLOCK));
}

#[test]
fn bytes_of_scales_are_exponents() {
    let config = json!({"quant_method": "fp8", "weight_block_size": BLOCK, "scale_fmt": "ue8m0"});
    for dtype in [Dtype::U8, Dtype::F8_E8M0] {
        let model = Model::new(config.clone()).codes("a", [1, 300]);
        let saved = model
            .bytes("a.weight_scale_inv", dtype, &[1, 3], vec![0, 126, 130])
            .save();
        let scales = saved.load("a").tensor.scales().to_vec::<f32>().unwrap();
        assert_eq!(scales, [2_f64.powi(-127) as f32, 0.5, 8.0]);
    }
}

#[test]
fn fnuz_codes_mean_half_as_much() {
    let model = Model::new(compressed_tensors("tensor"))
        .bytes("a.weight", Dtype::F8_E4M3FNUZ, &[1, 2], vec![0x38, 0xFF])
        .floats("a.weight_scale", Dtype::F32, &[1], |_| 1.0);
    assert_eq!(values(&model.save().load("a")), [0.5, -240.0]);
}

#[test]
fn sparse_weights_get_their_zeros_back() {
    let saved = Model::sparse(0b1100_0101).save_in(2);
    let dense = [1.0, 0.0, 2.0, 0.0, 0.0, 0.0, 3.0, 4.0];
    assert_eq!(values(&saved.load("s")), dense);
    saved.run("dequantize src plain --dtype f32");
    let plain = Checkpoint::open(saved.path("plain")).unwrap();
    assert!(plain.tensor_names().eq(["s.weight"]));
    assert_eq!(
        plain
            .tensor("s.weight", &CPU)
            .unwrap()
            .to_vec::<f32>()
            .unwrap(),
        dense
    );
}

#[test]
fn the_most_specific_group_wins() {
    let mut config = compressed_tensors("tensor");
    for (group, target, strategy) in [("h", "re:.*mlp", "channel"), ("i", "b.mlp", "block")] {
        config["config_groups"][group] = compressed_tensors(strategy)["config_groups"]["g"].take();
        config["config_groups"][group]["targets"] = json!([target]);
    }
    let model = Model::new(config)
        .layer("q", SHAPE, &[1])
        .layer("a.mlp", SHAPE, &[192, 1]);
    let saved = model.layer("b.mlp", SHAPE, &[2, 3]).save();
    for (name, block) in [("q", SHAPE), ("a.mlp", ROW), ("b.mlp", BLOCK)] {
        assert_eq!(values(&saved.load(name)), expected(SHAPE, block));
    }
}

#[test]
fn an_untidy_config_reads_like_a_clean_one() {
    let mut model = Model::new(compressed_tensors("block")).layer("a", SHAPE, &[2, 3]);
    let config = &mut model.config["quantization_config"];
    config["sparsity_config"] = Value::Null;
    config["config_groups"]["g"]["input_activations"] = Value::Null;
    config["config_groups"]["unused"] = Value::Null;
    config["config_groups"]["g"]["weights"]["num_bits"] = json!(8.0);
    config["config_groups"]["g"]["weights"]["block_structure"] = json!([128.0, 128.0]);
    config["extra"] = json!([1, {"key": null}]);
    let saved = model.save_in(2);
    for file in ["config.json", INDEX] {
        let text = String::from_utf8(saved.read(file))
            .unwrap()
            .replace('\n', "\r\n");
        saved.write(file, format!("\u{FEFF}{text}\r\n"));
    }
    assert_eq!(values(&saved.load("a")), expected(SHAPE, BLOCK));
}

#[test]
#[cfg(unix)]
fn shards_may_be_links_as_in_a_hub_cache() {
    let saved = Model::new(compressed_tensors("tensor"))
        .layer("a", SHAPE, &[1])
        .save_in(2);
    let shard = saved.src().join("0.safetensors");
    std::fs::rename(&shard, saved.path("blob")).unwrap();
    std::os::unix::fs::symlink("../blob", shard).unwrap();
    assert_eq!(values(&saved.load("a")), expected(SHAPE, SHAPE));
}
