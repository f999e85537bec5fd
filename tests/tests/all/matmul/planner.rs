//! The planner, on made-up devices. It needs no GPU.

use std::collections::HashSet;
use std::ptr;

use fp8_core::plumbing::{ffi, plan_name};
use fp8_ops::{ErrorKind, Plan, Result};
use fp8_sys::*;
use fp8_tests::assert_error;

const SIZES: [[i64; 3]; 7] = [
    [1, 1, 16],
    [1, 4096, 4096],
    [16, 1024, 28672],
    [228, 8192, 8192],
    [8192, 8192, 8192],
    [3, 50257, 768],
    [1 << 20, 16, 64],
];

/// A Hopper with this many SMs, in GPCs of 16 as on the real ones.
fn device(sm_count: i32) -> fp8_device_info {
    fp8_device_info {
        struct_size: size_of::<fp8_device_info>(),
        sm_count,
        sm_clock_khz: 1_980_000,
        shared_memory_bytes: 227 << 10,
        l2_bytes: 50 << 20,
        memory_bandwidth: 3_350_000_000_000,
        resident_clusters: [1, 2, 3, 4, 5, 6, 7, 8]
            .map(|size| sm_count / 16 * (16 / size) + sm_count % 16 / size),
        ..Default::default()
    }
}

fn problem([m, n, k]: [i64; 3]) -> fp8_gemm_problem {
    fp8_gemm_problem {
        struct_size: size_of::<fp8_gemm_problem>(),
        m,
        n,
        k,
        a_dtype: FP8_DTYPE_E4M3,
        b_dtype: FP8_DTYPE_E4M3,
        out_dtype: FP8_DTYPE_BF16,
        ..Default::default()
    }
}

/// The names of the first `capacity` plans, and how many there are in all.
fn list(
    device: &fp8_device_info,
    problem: &fp8_gemm_problem,
    capacity: usize,
) -> Result<(Vec<&'static str>, usize)> {
    let (mut plans, mut count) = (vec![ptr::null(); capacity], 0);
    // SAFETY: `plans` has room for `capacity`.
    unsafe {
        ffi!(fp8_gemm_list_plans(
            device,
            problem,
            plans.as_mut_ptr(),
            capacity,
            &mut count
        ))
    }?;
    plans.truncate(count);
    // SAFETY: the plans come from the library.
    let name = |plan| unsafe { plan_name(plan) };
    Ok((plans.into_iter().map(name).collect(), count))
}

fn names(device: &fp8_device_info, problem: &fp8_gemm_problem) -> Vec<&'static str> {
    let all = list(device, problem, 0).and_then(|(_, count)| list(device, problem, count));
    all.unwrap_or_else(|error| panic!("{error}\n{problem:?}")).0
}

#[test]
fn every_problem_has_a_plan_on_every_device() {
    for sizes in SIZES
        .into_iter()
        .chain([[0, 16, 16], [16, 0, 16], [16, 16, 0]])
    {
        for sm_count in [1, 16, 114, 132] {
            for (flags, sm_limit) in [(0, 0), (FP8_GEMM_BATCH_INVARIANT, 0), (0, 1)] {
                let problem = fp8_gemm_problem {
                    flags,
                    sm_limit,
                    ..problem(sizes)
                };
                assert!(
                    !names(&device(sm_count), &problem).is_empty(),
                    "{sm_count} SMs: {problem:?}"
                );
            }
        }
    }
}

/// The problem with each kind of scales and of `a`, and then with each kind of batch.
fn kinds(sizes: [i64; 3]) -> Vec<fp8_gemm_problem> {
    let plain = problem(sizes);
    let scaled = [
        FP8_GEMM_SCALING_ROWS,
        FP8_GEMM_SCALING_BLOCKS,
        FP8_GEMM_SCALING_GROUPS,
    ]
    .map(|scaling| fp8_gemm_problem { scaling, ..plain });
    let weight_only = [scaled[0], scaled[1]].map(|one| {
        [FP8_DTYPE_F16, FP8_DTYPE_BF16].map(|a_dtype| fp8_gemm_problem { a_dtype, ..one })
    });
    let singles = [&scaled[..], weight_only.as_flattened()].concat();
    let batchings = [(0, 0), (16, 0), (256, 1)].into_iter();
    let all = batchings.flat_map(|(batches, grouped)| {
        singles.iter().map(move |&one| fp8_gemm_problem {
            batches,
            grouped,
            ..one
        })
    });
    all.collect()
}

#[test]
fn every_kind_of_problem_has_a_plan() {
    for kind in SIZES.into_iter().chain([[0, 16, 16]]).flat_map(kinds) {
        for b_dtype in [FP8_DTYPE_E4M3, FP8_DTYPE_E5M2] {
            for (accumulation, flags, sm_limit) in [
                (FP8_ACCUMULATION_PRECISE, FP8_GEMM_BATCH_INVARIANT, 0),
                (FP8_ACCUMULATION_FAST, 0, 1),
            ] {
                let problem = fp8_gemm_problem {
                    b_dtype,
                    accumulation,
                    flags,
                    sm_limit,
                    ..kind
                };
                assert!(!names(&device(132), &problem).is_empty(), "{problem:?}");
            }
        }
    }
}

#[test]
fn block_scales_and_unquantized_activations_have_plans_of_their_own() {
    let plans = |problem| HashSet::<_>::from_iter(names(&device(132), problem));
    let kinds = kinds([16, 4096, 4096]);
    let [rows, blocks_128x128, blocks_1x128, weight_only @ ..] =
        [0, 1, 2, 3, 4, 5, 6].map(|kind| plans(&kinds[kind]));
    // The kernels for 1×128 blocks serve 128×128 blocks too.
    let blocks = &blocks_128x128 | &blocks_1x128;
    let mut seen = HashSet::new();
    for name in [rows, blocks].into_iter().chain(weight_only).flatten() {
        assert!(seen.insert(name), "{name} serves two kinds");
    }
}

#[test]
fn a_batch_that_fills_the_chip_does_not_split_k() {
    let (device, thin) = (device(132), problem([16, 1024, 28672]));
    for batches in [1024, 70_000] {
        let best = names(&device, &fp8_gemm_problem { batches, ..thin })[0];
        assert!(!best.contains("split"), "{batches}: {best}");
    }
}

#[test]
fn each_plan_serves_one_pair_of_formats_in_one_mode() {
    let mut seen = HashSet::new();
    for a_dtype in [FP8_DTYPE_E4M3, FP8_DTYPE_E5M2] {
        for b_dtype in [FP8_DTYPE_E4M3, FP8_DTYPE_E5M2] {
            for accumulation in [FP8_ACCUMULATION_PRECISE, FP8_ACCUMULATION_FAST] {
                let problem = fp8_gemm_problem {
                    a_dtype,
                    b_dtype,
                    accumulation,
                    ..problem([4096; 3])
                };
                let names = names(&device(132), &problem);
                assert!(!names.is_empty(), "{problem:?}");
                names
                    .into_iter()
                    .for_each(|name| assert!(seen.insert(name), "{name} came twice"));
            }
        }
    }
}

#[test]
fn a_short_list_is_the_start_of_the_whole() -> Result<()> {
    let (device, problem) = (device(132), problem(SIZES[3]));
    let all = names(&device, &problem);
    assert_eq!(list(&device, &problem, 3)?, (all[..3].to_vec(), all.len()));
    Ok(())
}

#[test]
fn plans_are_found_by_name() -> Result<()> {
    for name in list(&device(132), &problem(SIZES[1]), 50)?.0 {
        assert_eq!(Plan::from_name(name)?.name(), name);
    }
    assert_error(
        Plan::from_name("quickest"),
        ErrorKind::InvalidArgument,
        &["no plan", "quickest"],
    );
    assert_error(
        Plan::from_name("a\0b"),
        ErrorKind::InvalidArgument,
        &["no plan"],
    );
    Ok(())
}

#[test]
fn k_is_split_to_fill_the_chip_unless_rows_must_be_invariant() {
    let splits = |name: &&str| name.contains("split");
    let (device, thin) = (device(132), problem([16, 1024, 28672]));
    assert!(splits(&names(&device, &thin)[0]));
    assert!(!splits(&names(&device, &problem([8192; 3]))[0]));
    let invariant = fp8_gemm_problem {
        flags: FP8_GEMM_BATCH_INVARIANT,
        ..thin
    };
    assert_eq!(names(&device, &invariant).into_iter().find(splits), None);
}

#[test]
fn up_to_32_rows_take_only_swap_ab_plans() {
    let unswapped = |m| {
        let names = names(&device(132), &problem([m, 6144, 4096]));
        names.iter().any(|name| name.contains("precise_m"))
    };
    assert_eq!([1, 32, 33].map(unswapped), [false, false, true]);
}

#[test]
fn the_choice_follows_the_device() {
    let best = |sm_count| SIZES.map(|sizes| names(&device(sm_count), &problem(sizes))[0]);
    assert_ne!(best(16), best(132));

    let cramped = fp8_device_info {
        shared_memory_bytes: 100 << 10,
        ..device(132)
    };
    assert!(
        names(&cramped, &problem(SIZES[4])).len() < names(&device(132), &problem(SIZES[4])).len()
    );
}

#[test]
fn invalid_devices_and_problems_are_refused() {
    let (invalid, good) = (ErrorKind::InvalidArgument, problem(SIZES[1]));
    assert_error(list(&device(0), &good, 1), invalid, &["sm_count", "0"]);
    assert_error(
        list(&device(132), &problem([-1, 16, 16]), 1),
        invalid,
        &["M", "-1"],
    );
    assert_error(
        list(&device(132), &problem([16, i64::MAX, 16]), 1),
        invalid,
        &["N"],
    );
    let negative = fp8_gemm_problem {
        batches: -2,
        ..good
    };
    assert_error(list(&device(132), &negative, 1), invalid, &["-2"]);
    let unknown = fp8_gemm_problem { scaling: 7, ..good };
    assert_error(list(&device(132), &unknown, 1), invalid, &["scaling", "7"]);
    let unsized_problem = fp8_gemm_problem {
        struct_size: 0,
        ..good
    };
    assert_error(
        list(&device(132), &unsized_problem, 1),
        invalid,
        &["struct_size"],
    );
}
