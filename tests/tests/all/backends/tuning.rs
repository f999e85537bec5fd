//! The autotuner's choice among the back ends.

use std::fs;

use fp8_ops::{Autotuner, Backend, DType, Device, MatmulOptions, Result};
use fp8_tests::matmul::{Data, Spec};
use fp8_tests::on_gpu;

use super::{VENDORS, plain};

on_gpu!(
    large_tuning_saves_its_back_end_and_obeys_the_file,
    only_a_tuner_that_tries_vendors_asks_for_their_workspace
);

const SIZES: [usize; 3] = [32, 64, 128];
const KEY: &str = "n=64 k=128 m<=32 a=E4M3 b=E4M3 out=bf16 backends scales=tensor";

fn large_tuning_saves_its_back_end_and_obeys_the_file(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plans.json");
    let used_by = |spec: Spec| {
        let (case, tuner) = (
            spec.on(device),
            Autotuner::with_cache(&path).racing_vendors(),
        );
        case.check(&case.options(DType::BF16).autotuner(&tuner));
        Backend::last_used().unwrap()
    };
    let spec = plain(SIZES, Data::Integers);
    let winner = used_by(spec).to_string().replace("cutlass", "planner");
    let mut cache: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(cache["plans"][KEY], winner.as_str(), "{cache}");

    for vendor in VENDORS.into_iter().rev() {
        cache["plans"][KEY] = vendor.to_string().into();
        fs::write(&path, cache.to_string()).unwrap();
        assert_eq!(used_by(spec), vendor);
    }
    // The file names cuBLASLt for this bucket, but cuBLASLt refuses this bias.
    let bias = Some(DType::F32);
    assert_eq!(used_by(Spec { bias, ..spec }), Backend::Cutlass);
}

fn only_a_tuner_that_tries_vendors_asks_for_their_workspace(device: &Device) -> Result<()> {
    let case = plain(SIZES, Data::Integers).on(device);
    let size = |options: MatmulOptions| case.problem(SIZES, &options).workspace_size(device);
    let (options, tuner) = (MatmulOptions::new(DType::BF16), Autotuner::new());
    let (ours, with_vendors) = (size(options)?, tuner.racing_vendors());
    assert_eq!(size(options.autotuner(&tuner))?, ours);
    assert_eq!(
        size(options.autotuner(&with_vendors).backend(Backend::Cutlass))?,
        ours
    );
    assert!(size(options.autotuner(&with_vendors))? > 32 << 20);
    assert!((1 << 20..2 << 20).contains(&size(options.backend(Backend::CublasLt))?));
    Ok(())
}
