//! Fusing layers, and taking one rank's share.

use fp8_checkpoint::{Activations, fuse, fuse_linear};
use fp8_ops::{Format, Granularity};
use safetensors::Dtype;
use serde_json::json;

use crate::fixture::*;

#[test]
fn each_rank_gets_its_own_values() {
    let shape = [256, 512];
    let schemes = [
        ("tensor", [1, 1], shape),
        ("channel", [256, 1], [1, 512]),
        ("block", [2, 4], [128, 128]),
    ];
    for (strategy, scales, block) in schemes {
        let saved = Model::new(compressed_tensors(strategy))
            .layer("a", shape, &scales)
            .save();
        let (model, whole) = (saved.open(), expected(shape, block));
        let layer = model.layer("a").unwrap();
        for rank in 0..2 {
            let rows = layer.shard_rows(rank, 2).unwrap().load(&CPU).unwrap();
            assert_eq!(values(&rows), whole[rank * 128 * 512..][..128 * 512]);
            let cols = layer.shard_cols(rank, 2).unwrap().load(&CPU).unwrap();
            let halves: Vec<_> = whole.chunks(256).skip(rank).step_by(2).collect();
            assert_eq!(values(&cols), halves.concat());
        }
        let corner = layer
            .shard_cols(1, 2)
            .unwrap()
            .slice_cols(128..131)
            .unwrap();
        let corner = corner.slice_rows(128..129).unwrap().load(&CPU).unwrap();
        assert_eq!(values(&corner), whole[128 * 512 + 384..][..3]);
    }
}

#[test]
fn fusing_expands_scales_and_keeps_codes() {
    let saved = Model::new(json!({"quant_method": "fp8", "activation_scheme": "static"}))
        .layer("q", [2, 8], &[])
        .codes("k", [1, 8])
        .floats("k.weight_scale", Dtype::F32, &[], |_| 7.0)
        .floats("q.input_scale", Dtype::F32, &[], |_| 1.0)
        .floats("k.input_scale", Dtype::F32, &[], |_| 3.0)
        .save();
    let model = saved.open();
    let fused = fuse(&["q", "k"].map(|name| model.layer(name).unwrap()), &CPU).unwrap();
    assert_eq!(fused.tensor.granularity(), Granularity::PerRow);
    assert_eq!(
        fused.tensor.scales().to_vec::<f32>().unwrap(),
        [scale(0), scale(0), 7.0]
    );
    let codes: Vec<_> = (0..16).chain(0..8).map(code).collect();
    assert_eq!(fused.tensor.codes().to_vec::<u8>().unwrap(), codes);
    assert_eq!(fused.activations, Activations::Static(3.0));
}

#[test]
fn blocks_are_never_split() {
    let model = Model::new(compressed_tensors("block")).layer("even", [128, 200], &[1, 2]);
    let saved = model
        .layer("ragged", [192, 200], &[2, 2])
        .layer("thin", [8, 8], &[1, 1])
        .save();
    let model = saved.open();
    let [even, ragged, thin] = ["even", "ragged", "thin"].map(|name| model.layer(name).unwrap());
    let fused = fuse(&[even.clone(), ragged.clone()], &CPU).unwrap();
    let parts = [[128, 200], [192, 200]].map(|shape| expected(shape, [128, 128]));
    assert_eq!(values(&fused), parts.concat());
    let shifted = fuse(&[ragged.clone(), even.clone()], &CPU).unwrap();
    assert_eq!(shifted.tensor.granularity(), Granularity::Group1x128);
    assert_eq!(values(&shifted), [&parts[1][..], &parts[0]].concat());

    // The config declares no activations.
    let activations = |layers: &[_]| fuse_linear(layers, &CPU).unwrap().activations();
    let [kept, split] = [
        [even.clone(), ragged.clone()],
        [ragged.clone(), even.clone()],
    ];
    assert_eq!(activations(&kept), Activations::Unquantized);
    assert_eq!(
        activations(&split),
        Activations::Dynamic(Granularity::Group1x128)
    );

    for (error, cause) in [
        (ragged.shard_rows(0, 2).unwrap_err(), "inside a block"),
        (ragged.shard_cols(0, 3).unwrap_err(), "do not divide"),
        (
            ragged.shard_rows(0, 0).unwrap_err(),
            "rank 0 is not one of 0",
        ),
        (ragged.slice_rows(128..193).unwrap_err(), "not a part"),
        (fuse(&[even, thin], &CPU).unwrap_err(), "`thin` is [8, 8]"),
        (fuse(&[], &CPU).unwrap_err(), "empty"),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn recoding_fnuz_moves_only_the_smallest_values() {
    for (dtype, format, smallest_normal, step) in [
        (Dtype::F8_E4M3FNUZ, Format::E4M3, -6, -9),
        (Dtype::F8_E5M2FNUZ, Format::E5M2, -14, -16),
    ] {
        let codes = (0..=u8::MAX).filter(|&code| code != 0x80).collect();
        let saved = Model::new(compressed_tensors("tensor"))
            .bytes("a.weight", dtype, &[1, 255], codes)
            .floats("a.weight_scale", Dtype::F32, &[], |_| 1.0)
            .save();
        let model = saved.open();
        let layer = model.layer("a").unwrap();
        let [before, after] = [&layer, &layer.recode_fnuz()].map(|view| view.load(&CPU).unwrap());
        assert_eq!(after.tensor.format(), format);
        for (before, after) in values(&before).into_iter().zip(values(&after)) {
            let is_small = before.abs() < 2f32.powi(smallest_normal);
            let bound = if is_small { 2f32.powi(step) / 2.0 } else { 0.0 };
            assert!((before - after).abs() <= bound, "{before} became {after}");
        }
    }
}

#[test]
fn a_bad_bias_is_an_error_that_names_it() {
    for (length, value, cause) in [(3, 0.0, "must be [2]"), (2, f32::NAN, "holds NaN")] {
        let saved = Model::new(compressed_tensors("tensor"))
            .layer("a", [2, 8], &[])
            .floats("a.bias", Dtype::BF16, &[length], |_| value)
            .save();
        let error = saved.open().layer("a").unwrap().load_linear(&CPU);
        let message = error.unwrap_err().to_string();
        assert!(
            message.contains("`a.bias`") && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn a_bias_follows_its_rows() {
    let model = Model::new(compressed_tensors("tensor"))
        .layer("a", [4, 8], &[])
        .layer("b", [4, 8], &[]);
    let saved = model
        .floats("a.bias", Dtype::BF16, &[4], |i| i as f32)
        .save();
    let model = saved.open();
    let bias = model
        .layer("a")
        .unwrap()
        .shard_rows(1, 2)
        .unwrap()
        .bias(&CPU)
        .unwrap();
    assert_eq!(bias.unwrap().to_vec::<f32>().unwrap(), [2.0, 3.0]);
    assert!(model.layer("b").unwrap().bias(&CPU).unwrap().is_none());
}

#[test]
fn plain_tensors_load_whole_or_in_shards() {
    let integers = |values: [i64; 2]| values.map(i64::to_le_bytes).concat();
    let saved = Model::new(compressed_tensors("tensor"))
        .layer("a", [4, 8], &[])
        .floats("table", Dtype::F32, &[2, 4], |i| i as f32)
        .bytes("ids", Dtype::I64, &[2], integers([-1, 7]))
        .bytes("hashes", Dtype::I64, &[2], integers([1 << 40, 0]))
        .save();
    let model = saved.open();
    let shard = |axis, ranks| model.tensor_shard("table", axis, 1, ranks, &CPU);
    assert_eq!(
        shard(0, 2).unwrap().to_vec::<f32>().unwrap(),
        [4.0, 5.0, 6.0, 7.0]
    );
    assert_eq!(
        shard(1, 2).unwrap().to_vec::<f32>().unwrap(),
        [2.0, 3.0, 6.0, 7.0]
    );
    assert_eq!(shard(1, 4).unwrap().shape(), [2, 1]);
    assert_eq!(
        model.tensor("ids", &CPU).unwrap().to_vec::<i32>().unwrap(),
        [-1, 7]
    );
    let raw = model.raw("hashes").unwrap();
    assert_eq!(
        (&*raw.dtype(), raw.shape(), raw.bytes()),
        ("I64", &[2][..], &integers([1 << 40, 0])[..])
    );
    for (error, cause) in [
        (shard(1, 3), "do not divide among 3"),
        (shard(2, 2), "no axis 2"),
        (model.tensor("hashes", &CPU), "do not fit i32"),
        (model.tensor("a.weight", &CPU), "call `layer`"),
    ] {
        assert!(error.unwrap_err().to_string().contains(cause), "{cause}");
    }
}
