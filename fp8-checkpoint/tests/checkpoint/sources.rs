//! Whatever path a user names gives the right model, or says what was found and what to do.

use std::fs;

use fp8_checkpoint::Checkpoint;

use crate::fixture::*;

const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";

fn two_shards_with_no_index() -> Saved {
    let saved = Model::new(compressed_tensors("channel"))
        .layer("a", [4, 8], &[4, 1])
        .save_in(2);
    saved.rename("0.safetensors", FIRST);
    saved.rename("1.safetensors", SECOND);
    fs::remove_file(saved.src().join(INDEX)).unwrap();
    saved
}

#[test]
fn shards_need_no_index_if_all_are_there() {
    let saved = two_shards_with_no_index();
    assert_eq!(values(&saved.load("a")), expected([4, 8], [1, 8]));
    fs::remove_file(saved.src().join(SECOND)).unwrap();
    saved.refuses("inspect src", &format!("{SECOND} is missing"));
}

#[test]
fn one_shard_of_several_is_not_taken_for_a_model() {
    let saved = two_shards_with_no_index();
    let command = format!("dequantize src/{FIRST} out");
    saved.refuses(&command, "in this shard: name the model's folder");
    fs::remove_file(saved.src().join("config.json")).unwrap();
    saved.refuses(&command, "in this shard: name the model's folder");

    let saved = Model::plain().save();
    saved.rename(SHARD, FIRST);
    assert!(
        saved
            .run(&format!("quantize src/{FIRST} out"))
            .contains("only a part of a model")
    );
}

#[test]
fn a_whole_file_wins_over_an_index_as_in_transformers() {
    let saved = Model::plain().save_in(2);
    saved.write(
        SHARD,
        Model::of_type("llama", &["newer"]).save().read(SHARD),
    );
    assert!(saved.open().tensor_names().eq(["newer.weight"]));
}

#[test]
fn other_formats_are_named() {
    for (file, start, cause) in [
        (
            "pytorch_model.bin",
            &b"PK\x03\x04"[..],
            "`save_pretrained` writes safetensors",
        ),
        ("old.bin", b"\x80\x02\x8a\x0a", "a PyTorch pickle"),
        ("model-Q8_0.gguf", b"GGUF", "a GGUF file"),
    ] {
        let saved = Model::plain().save();
        fs::remove_file(saved.src().join(SHARD)).unwrap();
        saved.write(file, [start, &[0; 32]].concat());
        saved.refuses("quantize src out", cause);
        saved.refuses(&format!("quantize src/{file} out"), cause);
    }
    let saved = Model::plain().save();
    saved.rename(SHARD, "adapter.safetensors");
    saved.refuses(
        "inspect src",
        "to read adapter.safetensors alone, name that file",
    );
}

#[test]
fn a_hub_cache_leads_to_its_snapshot() {
    let saved = Model::plain().save();
    let model = saved.path("hub/models--owner--name");
    fs::create_dir_all(model.join("snapshots")).unwrap();
    fs::rename(saved.src(), model.join("snapshots/abc123")).unwrap();
    saved.refuses("inspect hub", "such as models--owner--name");
    saved.refuses(
        "inspect hub/models--owner--name",
        "name a folder in its snapshots",
    );
    fs::create_dir(model.join("refs")).unwrap();
    fs::write(model.join("refs/main"), "abc123").unwrap();
    saved.run("quantize hub/models--owner--name out");
    assert_eq!(
        Checkpoint::open(saved.path("out"))
            .unwrap()
            .layer_names()
            .count(),
        2
    );
}
