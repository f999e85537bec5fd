use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use fp8_ops::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::tempdir;

use crate::layer::normal;

fn model(tensors: &[(&str, Dtype, &[usize])]) -> Vec<u8> {
    let encode = |dtype, value: f32| match dtype {
        Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    let data: Vec<Vec<u8>> = (tensors.iter())
        .map(|&(_, dtype, shape)| {
            normal(shape.iter().product(), 3)
                .into_iter()
                .flat_map(|v| encode(dtype, v))
                .collect()
        })
        .collect();
    let views = tensors
        .iter()
        .zip(&data)
        .map(|(&(name, dtype, shape), bytes)| {
            (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap())
        });
    safetensors::serialize(views, None).unwrap()
}

fn demo(weights: &Path, more: &[&OsStr]) -> Result<String, String> {
    let args = [
        "--tokens".as_ref(),
        "64".as_ref(),
        "--weights".as_ref(),
        weights.as_os_str(),
    ];
    let args = args.iter().chain(more).map(|&arg| arg.to_owned()).collect();
    let mut out = Vec::new();
    crate::run(pico_args::Arguments::from_vec(args), &mut out).map_err(|e| format!("{e:#}"))?;
    Ok(String::from_utf8(out).unwrap())
}

#[test]
fn runs_the_linear_weights_and_cuts_one_of_each_shape() {
    let dir = tempdir().unwrap();
    let (whole, cut) = (dir.path().join("whole"), dir.path().join("cut"));
    let tensors = model(&[
        ("up.weight", Dtype::BF16, &[96, 64]),
        ("gate.weight", Dtype::F16, &[96, 64]),
        ("ragged.weight", Dtype::F32, &[17, 41]),
        ("embed_tokens.weight", Dtype::BF16, &[100, 64]),
        ("norm.weight", Dtype::F32, &[64]),
    ]);
    fs::write(&whole, tensors).unwrap();
    let report = demo(&whole, &[]).unwrap();
    assert!(
        report.contains("of 3 layers") && report.contains("64×17×41"),
        "{report}"
    );

    demo(&whole, &["--cut".as_ref(), cut.as_ref()]).unwrap();
    assert!(demo(&cut, &[]).unwrap().contains("of 2 layers"));
}

#[test]
fn reports_the_error_of_pruning_apart_from_the_kernels() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("model.safetensors");
    let tensors = [
        ("up.weight", Dtype::BF16, &[96, 256][..]),
        ("ragged.weight", Dtype::F32, &[17, 41]),
    ];
    fs::write(&path, model(&tensors)).unwrap();
    let report = demo(&path, &["--sparse".as_ref()]).unwrap();
    let row = report.lines().find(|line| line.starts_with("up.weight"));
    let figures: Vec<f64> = row
        .unwrap()
        .split_whitespace()
        .flat_map(str::parse)
        .collect();
    // The two smallest of four normal values hold 13% of their power, which is 8.8 dB down.
    assert!(
        matches!(figures[..], [_, _, 25.0..32.0, 8.3..9.3]),
        "{report}"
    );
    assert!(
        report.contains("Pruning alone leaves") && report.contains("64×17×41"),
        "{report}"
    );
}

#[test]
fn a_bad_file_gives_one_line_that_names_the_cause() {
    let good = model(&[("up.weight", Dtype::F32, &[16, 16])]);
    let all_but_one_value = &good[..good.len() - 4];
    let cases = [
        (Vec::new(), "not a whole safetensors file"),
        (
            b"version https://git-lfs".to_vec(),
            "not a whole safetensors file",
        ),
        (all_but_one_value.to_vec(), "not a whole safetensors file"),
        (
            model(&[("norm.weight", Dtype::F32, &[16])]),
            "no linear weight",
        ),
        (
            [all_but_one_value, &f32::NAN.to_le_bytes()].concat(),
            "up.weight is not finite",
        ),
    ];
    let dir = tempdir().unwrap();
    let path = dir.path().join("model.safetensors");
    assert!(demo(&path, &[]).unwrap_err().contains("model.safetensors"));
    assert!(
        demo(dir.path(), &[])
            .unwrap_err()
            .contains("it is a folder")
    );
    for (bytes, cause) in cases {
        fs::write(&path, bytes).unwrap();
        let error = demo(&path, &[]).unwrap_err();
        assert!(error.contains(cause) && !error.contains('\n'), "{error}");
    }
}
