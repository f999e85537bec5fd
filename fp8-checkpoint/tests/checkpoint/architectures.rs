//! What the command makes of each kind of architecture. `checks/` loads the results in transformers.

use fp8_checkpoint::Checkpoint;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::fixture::*;

/// Quantizes, and returns what was printed and the FP8 layers and stacks.
fn quantize(saved: &Saved, options: &str) -> (String, Vec<String>) {
    let printed = saved.run(format!("quantize src out --force {options}").trim());
    let model = Checkpoint::open(saved.path("out")).unwrap();
    (
        printed,
        model
            .layer_names()
            .chain(model.stack_names())
            .map(str::to_owned)
            .collect(),
    )
}

/// Whether compressed-tensors would leave this module plain.
fn is_ignored(config: &Value, module: &str) -> bool {
    let mut entries = config["quantization_config"]["ignore"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(Value::as_str);
    entries.any(|entry| match entry.strip_prefix("re:") {
        Some(pattern) => fancy_regex::Regex::new(&format!("^(?:{pattern})"))
            .unwrap()
            .is_match(module)
            .unwrap(),
        None => entry == module,
    })
}

#[test]
fn an_unknown_architecture_is_unverified_and_declares_only_what_it_holds() {
    let plain = [
        "shared_head.head",
        "embed_tokens",
        "eh_proj",
        "mlp.gate.wg",
        "indexer.weights_proj",
    ]
    .map(|name| format!("model.layers.2.{name}"));
    let layers = ["model.layers.0.mlp.up_proj", "projector.dense"];
    let saved = Model::of_type(
        "custom",
        &[&layers[..], &plain.each_ref().map(String::as_str)].concat(),
    )
    .save();
    let (printed, found) = quantize(&saved, "");
    assert_eq!(found, layers);
    assert!(
        printed.contains("`custom` is unverified. It is assumed"),
        "{printed}"
    );
    let config = saved.config("out");
    assert!(
        plain
            .iter()
            .map(String::as_str)
            .chain(["tied_head", "new_head.dense"])
            .all(|name| is_ignored(&config, name))
    );
    assert!(
        !layers
            .iter()
            .chain(&["renamed.projector.dense"])
            .any(|name| is_ignored(&config, name))
    );
}

#[test]
fn a_plain_layer_is_declared_under_the_loader_s_name() {
    let saved = Model::of_type(
        "vit",
        &[
            "vit.encoder.layer.0.output.dense",
            "vit.encoder.layer.1.output.dense",
        ],
    )
    .save();
    quantize(&saved, "--ignore layer.1");
    let config = saved.config("out");
    for (module, ignored) in [
        ("vit.layers.0.mlp.fc2", false),
        ("vit.layers.1.mlp.fc2", true),
        ("layers.1.mlp.fc2", true),
    ] {
        assert_eq!(
            is_ignored(&config, module),
            ignored,
            "{module} in {config:#}"
        );
    }
}

fn mixtral() -> Saved {
    let names = [
        "self_attn.q_proj",
        "self_attn.k_proj",
        "block_sparse_moe.experts.0.w1",
        "block_sparse_moe.experts.1.w1",
    ];
    let names = names.map(|name| format!("model.layers.0.{name}"));
    Model::of_type("mixtral", &names.each_ref().map(String::as_str)).save()
}

#[test]
fn experts_that_load_into_one_module_stay_alike() {
    let (printed, layers) = quantize(&mixtral(), "--ignore experts.1");
    assert!(
        layers.iter().all(|name| name.contains("self_attn")) && printed.contains("stay plain too"),
        "{printed}"
    );
}

#[test]
fn what_the_engines_refuse_is_warned_of() {
    let saved = mixtral();
    for (options, warning) in [
        ("", None),
        ("--scheme tensor", Some("take FP8 experts only")),
        ("--scheme tensor --activations tensor", None),
        (
            "--ignore q_proj",
            Some("fuse `model.layers.0.self_attn.k_proj` with"),
        ),
        (
            "--layout fp8 --scheme tensor",
            Some("vLLM expects another name"),
        ),
    ] {
        let (printed, _) = quantize(&saved, options);
        assert!(
            warning.map_or(!printed.contains("warning"), |text| printed.contains(text)),
            "{options}: {printed}"
        );
    }
}

/// Values that E4M3 holds exactly, with 448 in every row and every column of a matrix.
fn exact(cols: usize) -> impl Fn(usize) -> f32 {
    move |i| {
        if (i / cols + i % cols).is_multiple_of(4) {
            448.0
        } else {
            (i % 13) as f32
        }
    }
}

#[test]
fn llama_4_s_stacks_become_layers_and_stacks_again() {
    let (gate_up, down) = (
        "model.layers.0.feed_forward.experts.gate_up_proj",
        "model.layers.0.feed_forward.experts.down_proj",
    );
    let saved = Model::of_type("llama4_text", &["model.layers.0.self_attn.o_proj"])
        .floats(gate_up, Dtype::F32, &[2, 128, 16], exact(16))
        .floats(down, Dtype::F32, &[2, 8, 128], exact(128))
        .save();
    for (options, count) in [("", 7), ("--ignore experts", 1)] {
        assert_eq!(quantize(&saved, options).1.len(), count);
        let model = Checkpoint::open(saved.path("out")).unwrap();
        assert_eq!(
            model
                .raw("model.layers.0.feed_forward.experts.1.up_proj.weight")
                .unwrap()
                .shape(),
            [8, 128]
        );
        let back = saved.dequantized("out");
        assert_eq!(back.len(), 3);
        for name in [gate_up, down] {
            assert_eq!(
                back[name],
                saved
                    .open()
                    .tensor(name, &CPU)
                    .unwrap()
                    .to_vec::<f32>()
                    .unwrap()
            );
        }
    }
}

#[test]
fn a_stack_that_only_a_gpu_loads_is_quantized_on_request() {
    let saved = Model::of_type("granitemoe", &["model.layers.0.self_attn.o_proj"])
        .floats(
            "model.layers.0.block_sparse_moe.input_linear.weight",
            Dtype::F32,
            &[2, 256, 128],
            exact(128),
        )
        .save();
    for (options, advice) in [
        ("", "only in the fp8 layout"),
        ("--layout fp8", "see --stacked-experts"),
    ] {
        let (printed, layers) = quantize(&saved, options);
        assert!(layers.len() == 1 && printed.contains(advice), "{printed}");
    }
    let skipped = saved.config("out")["quantization_config"]["modules_to_not_convert"].clone();
    assert!(
        skipped
            .as_array()
            .unwrap()
            .contains(&json!(r"(.*\.)?experts$")),
        "{skipped}"
    );
    let (printed, layers) = quantize(&saved, "--layout fp8 --stacked-experts");
    assert!(printed.contains("only onto a GPU"), "{printed}");
    assert_eq!(
        saved.dequantized("out")[&layers[1]],
        (0..2 * 256 * 128).map(exact(128)).collect::<Vec<_>>()
    );
}

#[test]
fn a_conv1d_is_stored_transposed_and_loads_as_a_linear_layer() {
    let name = "h.0.mlp.c_fc";
    // With 448 among them, the scale is 1 and these values are exact.
    let stored = [1.0, 2.0, 3.0, 4.0, 5.0, 448.0];
    let mut model =
        Model::plain().floats(&format!("{name}.weight"), Dtype::F32, &[2, 3], |index| {
            stored[index]
        });
    model.config["model_type"] = "gpt2".into();
    let saved = model.save();
    saved.run("quantize src out");
    let config = saved.config("out");
    assert_eq!(config["quantization_config"]["dequantize"], true);
    assert!(!is_ignored(&config, name));
    assert_eq!(saved.dequantized("out")[&format!("{name}.weight")], stored);

    let model = Checkpoint::open(saved.path("out")).unwrap();
    let layer = model.layer(name).unwrap();
    assert_eq!(layer.shape(), [3, 2]);
    let weight = layer.load(&fp8_ops::Device::cpu()).unwrap();
    assert_eq!(values(&weight), [1.0, 4.0, 2.0, 5.0, 3.0, 448.0]);

    let mut writer = fp8_checkpoint::Writer::new(model.layout(), &model.config().unwrap()).unwrap();
    let refusal = writer
        .layer(name, &weight.tensor, weight.activations)
        .unwrap_err();
    assert!(refusal.to_string().contains("Conv1D"), "{refusal}");
}
