//! Seeded mutations of headers, indexes and configs. Each gives a model or a clean error.

use fastrand::Rng;
use fp8_checkpoint::{Checkpoint, Result, fuse_experts};
use serde_json::{Value, json};

use crate::fixture::*;

const SEEDS: u64 = 3000;
/// One in this many also goes through the command, which costs a process.
const COMMAND_EVERY: u64 = 25;

fn mutate_value(value: &mut Value, random: &mut Rng) {
    let children: Vec<_> = match value {
        Value::Object(entries) => entries.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => vec![],
    };
    if let Some(child) = random.choice(children).filter(|_| random.u8(..8) > 0) {
        return mutate_value(child, random);
    }
    let oddities = json!([
        null,
        true,
        0,
        1,
        -1,
        2,
        128,
        1e300,
        u64::MAX,
        1_u64 << 61,
        "",
        "re:(",
        "\u{1b}",
        "U8",
        "F8_E5M2",
        "F4",
        "I32",
        "BF16",
        "block",
        "tensor",
        "fp8",
        [],
        [0, u64::MAX],
        [1, 1, 1],
        {},
    ]);
    *value = random.choice(oddities.as_array().unwrap()).unwrap().clone();
}

fn mutate_json(text: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut value = serde_json::from_slice(text).unwrap();
    mutate_value(&mut value, random);
    value.to_string().into_bytes()
}

fn mutate(file: &str, mut bytes: Vec<u8>, random: &mut Rng) -> Vec<u8> {
    let place = random.usize(..bytes.len());
    match random.u8(..6) {
        0 => bytes.truncate(place),
        1 => bytes[place] = random.u8(..),
        _ if file.ends_with(".json") => return mutate_json(&bytes, random),
        _ => {
            let (length, rest) = bytes.split_first_chunk().unwrap();
            let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
            let header = mutate_json(header, random);
            return [&(header.len() as u64).to_le_bytes(), &header[..], data].concat();
        }
    }
    bytes
}

fn load_all(saved: &Saved) -> Result<()> {
    let model = Checkpoint::open(saved.src())?;
    for name in model.stack_names() {
        fuse_experts(&[&model.experts(name)?], &CPU)?;
    }
    model
        .layer_names()
        .try_for_each(|name| model.layer(name)?.load(&CPU).map(drop))
}

#[test]
fn nothing_panics() {
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let models = [
        (
            Model::new(compressed_tensors("channel")).layer("a", [4, 8], &[4, 1]),
            "dequantize",
        ),
        (Model::new(fp8).layer("a", [130, 2], &[2, 1]), "dequantize"),
        (
            Model::new(compressed_tensors("channel"))
                .fp8("experts.up_proj", &[2, 4, 8])
                .floats(
                    "experts.up_proj_scale",
                    safetensors::Dtype::F32,
                    &[2, 1, 8],
                    scale,
                ),
            "dequantize",
        ),
        (Model::sparse(0b1100_0101), "dequantize"),
        (Model::plain(), "quantize"),
    ];
    let models = models.map(|(model, command)| (model.save_in(2), command));
    let mut refused = 0;
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let (saved, command) = random.choice(&models).unwrap();
        let file = random
            .choice(["config.json", INDEX, "0.safetensors", "1.safetensors"])
            .unwrap();
        let original = saved.read(file);
        saved.write(file, mutate(file, original.clone(), random));
        if let Err(error) = load_all(saved) {
            assert!(
                !error.to_string().contains(char::is_control),
                "seed {seed}: {error:?}"
            );
            refused += 1;
        }
        if seed % COMMAND_EVERY == 0 {
            let output = saved
                .command(&format!("{command} src out --force"))
                .output()
                .unwrap();
            assert!(
                matches!(output.status.code(), Some(0 | 1)),
                "seed {seed}: {output:?}"
            );
        }
        saved.write(file, original);
    }
    assert!(
        (SEEDS / 2..SEEDS).contains(&refused),
        "{refused} were refused"
    );
}
