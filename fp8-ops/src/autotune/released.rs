//! The cache file of release 0.1.0 still opens, and each of its keys still names the same problem.
//!
//! The public API reads the file only on a GPU, so this guard is here and not in `compat`.

use std::{fs, path::Path};

use fp8_core::DType::{BF16, E4M3, E5M2, F32};
use fp8_core::Device;
use fp8_core::Granularity::{Block128x128, Group1x128};

use super::bucket::Bucket;
use super::cache::CacheFile;
use crate::matmul::Kind;
use crate::{Accumulation, MatmulOptions, MatmulProblem};

#[test]
fn the_released_file_has_a_plan_for_each_of_its_problems() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("../compat/stored/0.1.0/plans.json");
    let text = fs::read_to_string(stored).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let for_the_cpu = text.replace("NVIDIA H100 80GB HBM3, 132 SMs", "CPU, 0 SMs");
    fs::write(&file, for_the_cpu).unwrap();
    let plans = CacheFile::new(file.path(), &Device::cpu()).read().unwrap();

    let bf16 = MatmulOptions::new(BF16);
    let rare = bf16
        .add_to_output(true)
        .batch_invariant(true)
        .overlap(false)
        .sm_limit(64);
    let problem = |m, a, options| MatmulProblem::new([m, 4096, 4096], [a, E4M3], &options);
    let sparse = MatmulProblem {
        kind: Kind::Sparse,
        ..problem(128, E4M3, bf16)
    };
    for (problem, plan) in [
        (problem(12, E4M3, bf16), "n64m16_solo_split2"),
        (problem(12, E4M3, MatmulOptions::new(F32)), "planner"),
        (
            problem(500, E4M3, bf16.accumulation(Accumulation::Fast)),
            "fast_m128n128",
        ),
        (problem(4096, E5M2, bf16), "dense_e5m2"),
        (problem(1, BF16, bf16), "dense_bf16"),
        (problem(32, E4M3, rare), "n64m48"),
        (sparse, "sparse_"),
        (
            problem(1024, E4M3, bf16).b_granularity(Block128x128),
            "blocks_",
        ),
        (
            problem(1024, E4M3, bf16).b_granularity(Group1x128),
            "groups_",
        ),
        (problem(64, E4M3, bf16).batched(4), "n128m80"),
        (
            problem(256, E4M3, bf16).grouped(8),
            "m256n128_coop_persistent",
        ),
    ] {
        let key = Bucket::of(&problem).unwrap().to_string();
        let found = plans.get(&key);
        assert!(
            found.is_some_and(|name| name.contains(plan)),
            "{key}: {found:?}"
        );
    }
}
