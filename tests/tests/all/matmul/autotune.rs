//! The autotuner. Which plan wins is a matter of speed, so no test here expects one.

use std::fs;
use std::path::PathBuf;

use fp8_ops::{
    Accumulation, Autotuner, DType, Device, ErrorKind, MatmulOptions, MatmulProblem, Plan, Result,
    Tensor, Workspace, scaled_mm, scaled_mm_amax_into, scaled_mm_into,
};
use fp8_tests::matmul::{
    BLOCK_PAIRS, Case, Data, Frame, MODES, Routing, Spec, assert_same, constant,
};
use fp8_tests::{assert_error, download, on_each_device, on_gpu};
use serde_json::{Map, Value};
use tempfile::TempDir;

use super::multiply_into;

on_each_device!(
    large_tuning_gives_right_results,
    large_tuning_serves_every_kind_of_gemm,
    large_tuning_leaves_the_outputs_alone,
    what_needs_no_choice_is_not_tuned,
    large_tuning_goes_on_without_a_cache,
);
on_gpu!(
    large_tuning_serves_its_whole_bucket,
    large_tuning_keeps_rows_batch_invariant,
    large_tuning_waits_until_after_a_capture,
    large_tuning_is_reused_from_the_file,
    large_tuning_replaces_what_cannot_be_used,
    large_tuning_is_shared_between_threads,
);

/// K is long enough for plans that split K.
const SIZES: [usize; 3] = [12, 200, 1168];
const KEY: &str = "n=200 k=1168 m<=16 a=E4M3 b=E4M3 out=f32";

/// A cache file, as a user's script would read and edit it.
struct Cache(TempDir);

impl Cache {
    fn new() -> Self {
        Self(TempDir::new().expect("there is a temporary folder"))
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("plans.json")
    }

    fn tuner(&self) -> Autotuner {
        Autotuner::with_cache(self.path())
    }

    fn json(&self) -> Value {
        let bytes = fs::read(self.path()).expect("the file exists");
        serde_json::from_slice(&bytes).expect("the file is JSON")
    }

    fn plans(&self) -> Map<String, Value> {
        let plans = self.json()["plans"].as_object().cloned();
        plans.expect("`plans` is an object")
    }

    fn edit(&self, change: impl FnOnce(&mut Value)) {
        let mut json = self.json();
        change(&mut json);
        fs::write(self.path(), json.to_string()).expect("the file is writable");
    }
}

fn problem(case: &Case, options: &MatmulOptions) -> MatmulProblem {
    MatmulProblem::new(case.spec.sizes, case.spec.formats, options)
}

/// A plan whose bits differ from those of the planner's choice, which shows when it has run.
fn distinguishable_plan(device: &Device, case: &Case, options: &MatmulOptions) -> Result<Plan> {
    let planned = case.run(options);
    let mut plans = problem(case, options).plans(device)?.into_iter();
    let plan = plans.find(|&plan| case.run(&options.plan(plan)) != planned);
    Ok(plan.expect("some plan splits K another way"))
}

fn large_tuning_gives_right_results(device: &Device) {
    let tuner = Autotuner::new();
    for sizes in [[1, 17, 41], SIZES, [257, 520, 256]] {
        let case = Spec::new(sizes, Data::Integers).on(device);
        for (mode, out) in MODES.into_iter().zip([DType::BF16, DType::E5M2]) {
            let options = case.options(out).accumulation(mode).pad_k(true);
            case.check(&options.autotuner(&tuner));
            case.check(&options.autotuner(&tuner));
        }
    }
}

fn large_tuning_serves_every_kind_of_gemm(device: &Device) {
    let cache = Cache::new();
    let (tuner, plain) = (cache.tuner(), Spec::new(SIZES, Data::Integers));
    let blocks = Spec {
        granularities: BLOCK_PAIRS[0],
        ..plain
    };
    let weight_only = Spec {
        activations: Some(DType::BF16),
        ..plain
    };
    for case in [blocks, weight_only].map(|spec| spec.on(device)) {
        case.check(&case.options(DType::F32).autotuner(&tuner));
    }
    let batches = [
        plain.routed(Routing::Batched(3)),
        plain.routed(Routing::contiguous(&[5, 0, 6])),
        blocks.routed(Routing::Masked(vec![12, 0, 6])),
    ];
    for case in batches.map(|spec| spec.on(device)) {
        case.check(&case.options(DType::F32).autotuner(&tuner));
    }
    if !device.is_cpu() {
        let expected = [
            "n=200 k=1168 m<=16 a=E4M3 b=E4M3 out=f32 blocks=128x128",
            "n=200 k=1168 m<=16 a=bf16 b=E4M3 out=f32",
            "n=200 k=1168 m<=16 a=E4M3 b=E4M3 out=f32 batches=3",
            "n=200 k=1168 m<=8 a=E4M3 b=E4M3 out=f32 groups=3",
            "n=200 k=1168 m<=16 a=E4M3 b=E4M3 out=f32 blocks=128x128 groups=3",
        ];
        let plans = cache.plans();
        assert!(
            expected.iter().all(|&key| plans.contains_key(key)),
            "{plans:?}"
        );
    }
}

fn large_tuning_leaves_the_outputs_alone(device: &Device) -> Result<()> {
    let ([m, n, _], tuner) = (SIZES, Autotuner::new());
    let case = Spec::new(SIZES, Data::Integers).on(device);
    let frame = Frame::new([m, n], 3, 5);
    let mut whole = frame.upload(device, &vec![100.0; m * n], DType::F32);
    let mut amax = Tensor::zeros(device, DType::F32, [1])?;
    let options = case.options(DType::F32).add_to_output(true);
    scaled_mm_amax_into(
        &device.default_stream(),
        &case.a,
        &case.b,
        &options.autotuner(&tuner),
        frame.view_mut(&mut whole),
        &mut amax,
        &mut Workspace::default(),
    )?;
    let once: Vec<f32> = (case.rounded(DType::F32).iter().map(|x| x + 100.0)).collect();
    let expected = frame.around(&once);
    assert_same(&download(&whole), &expected, frame.width, "added once");
    let largest = once.iter().fold(0.0, |largest, x| x.abs().max(largest));
    assert_eq!(download(&amax), [largest]);
    Ok(())
}

fn what_needs_no_choice_is_not_tuned(device: &Device) -> Result<()> {
    let cache = Cache::new();
    let (tuner, frozen) = (cache.tuner(), cache.tuner().frozen());
    let case = Spec::new(SIZES, Data::Integers).on(device);
    let options = case.options(DType::F32).autotuner(&tuner);

    case.check(&options.backend(fp8_ops::Backend::Reference));
    case.check(&options.autotuner(&frozen));
    if let Some(&forced) = problem(&case, &options).plans(device)?.last() {
        case.check(&options.plan(forced));
        let reported = tuner.plan(device, &problem(&case, &options.plan(forced)))?;
        assert_eq!(reported, Some(forced));
    }
    let no_rows = constant(device, 1.0, 1.0, [0, SIZES[2]]);
    assert!(scaled_mm(&no_rows, &case.b, &options)?.is_empty());
    let too_narrow = constant(device, 1.0, 1.0, [1, 16]);
    let refused = scaled_mm(&too_narrow, &case.b, &options);
    assert_error(refused, ErrorKind::InvalidArgument, &["K columns"]);
    assert!(!cache.path().exists());
    Ok(())
}

fn large_tuning_goes_on_without_a_cache(device: &Device) {
    let (cache, case) = (Cache::new(), Spec::new(SIZES, Data::Integers).on(device));
    fs::write(cache.path(), "").expect("the folder is writable");
    for path in [cache.0.path().into(), cache.path().join("under-a-file")] {
        let tuner = Autotuner::with_cache(path);
        case.check(&case.options(DType::F32).autotuner(&tuner));
    }
}

/// With 65 rows, non-persistent plans fit the limit on SMs. With 96, many of them do not.
fn large_tuning_serves_its_whole_bucket(device: &Device) {
    for sm_limit in [0, 1, 9, 24] {
        let cache = Cache::new();
        let tuner = cache.tuner();
        for m in [65, 96, 80] {
            let case = Spec::new([m, 64, 1168], Data::Integers).on(device);
            case.check(
                &case
                    .options(DType::F32)
                    .sm_limit(sm_limit)
                    .autotuner(&tuner),
            );
        }
        assert_eq!(cache.plans().len(), 1);
    }
}

fn large_tuning_keeps_rows_batch_invariant(device: &Device) -> Result<()> {
    let (tuner, n) = (Autotuner::new(), SIZES[1]);
    let case = Spec::new([257, n, SIZES[2]], Data::Normal).on(device);
    let invariant = case.options(DType::F32).batch_invariant(true);
    let expected = case.run(&invariant);
    for m in [1, 16, 257] {
        let rows = case.a.view().slice_rows(..m)?;
        let got = download(&scaled_mm(rows, &case.b, &invariant.autotuner(&tuner))?);
        assert_same(&got, &expected[..m * n], n, format_args!("M = {m}"));
    }
    Ok(())
}

fn large_tuning_waits_until_after_a_capture(device: &Device) -> Result<()> {
    let (cache, case) = (Cache::new(), Spec::new(SIZES, Data::Integers).on(device));
    let tuner = cache.tuner();
    let options = case.options(DType::F32).autotuner(&tuner);
    let zeros = || Tensor::zeros(device, DType::F32, &SIZES[..2]);
    let (mut recorded, mut direct, own) = (zeros()?, zeros()?, device.default_stream());
    let graph = device.capture(|stream| {
        let mut workspace = Workspace::default();
        scaled_mm_into(
            stream,
            &case.a,
            &case.b,
            &options,
            &mut recorded,
            &mut workspace,
        )?;
        scaled_mm_into(
            &own,
            &case.a,
            &case.b,
            &options,
            &mut direct,
            &mut workspace,
        )
    })?;
    assert!(!cache.path().exists());
    graph.launch(&own)?;
    case.assert_right(&download(&recorded), &options);
    case.assert_right(&download(&direct), &options);

    case.check(&options);
    assert!(cache.plans().contains_key(KEY));
    Ok(())
}

fn large_tuning_is_reused_from_the_file(device: &Device) -> Result<()> {
    let (cache, case) = (Cache::new(), Spec::new(SIZES, Data::Normal).on(device));
    // This needs plans whose bits differ. In precise mode they do not: the partial results have so
    // few bits that f32 adds them exactly, however K is split.
    let options = case.options(DType::F32).accumulation(Accumulation::Fast);
    let (first, key) = (cache.tuner(), format!("{KEY} fast"));
    let problem = problem(&case, &options);
    let tuned = case.run(&options.autotuner(&first));
    let chosen = first.plan(device, &problem)?;
    assert_eq!(cache.tuner().plan(device, &problem)?, chosen);
    assert_eq!(case.run(&options.plan(chosen.expect("a GPU"))), tuned);

    assert!(cache.plans().contains_key(&key));
    let edited = distinguishable_plan(device, &case, &options)?;
    cache.edit(|json| json["plans"][&key] = edited.name().into());
    let (expected, saved) = (case.run(&options.plan(edited)), cache.json());
    assert_eq!(case.run(&options.autotuner(&cache.tuner())), expected);
    assert_eq!(
        case.run(&options.autotuner(&cache.tuner().frozen())),
        expected
    );
    assert_eq!(cache.json(), saved);

    let (late, mut out) = (
        cache.tuner(),
        Tensor::zeros(device, DType::F32, &SIZES[..2])?,
    );
    let graph = device.capture(|stream| {
        let (options, mut workspace) = (options.autotuner(&late), Workspace::default());
        scaled_mm_into(stream, &case.a, &case.b, &options, &mut out, &mut workspace)
    })?;
    graph.launch(&device.default_stream())?;
    assert_eq!(download(&out), expected);

    // A choice is final for the tuner that has made it.
    assert_eq!(first.plan(device, &problem)?, chosen);
    Ok(())
}

fn large_tuning_replaces_what_cannot_be_used(device: &Device) -> Result<()> {
    let (cache, case) = (Cache::new(), Spec::new(SIZES, Data::Integers).on(device));
    let options = case.options(DType::F32);
    let unfit = MatmulProblem::new(SIZES, [DType::E5M2; 2], &options).plans(device)?[0];
    case.check(&options.autotuner(&cache.tuner()));

    for name in ["no_such_plan", unfit.name()] {
        cache.edit(|json| json["plans"][KEY] = name.into());
        case.check(&options.autotuner(&cache.tuner()));
        assert_ne!(cache.plans()[KEY], name);
    }
    cache.edit(|json| json["gpu"] = "another".into());
    case.check(&options.autotuner(&cache.tuner()));
    let gpu = cache.json()["gpu"].to_string();
    assert!(gpu.contains(device.name()), "{gpu}");
    Ok(())
}

fn large_tuning_is_shared_between_threads(device: &Device) -> Result<()> {
    let cache = Cache::new();
    let tuner = &cache.tuner();
    let work = |m: usize| {
        let case = Spec::new([m, SIZES[1], SIZES[2]], Data::Integers).on(device);
        let options = case.options(DType::F32).autotuner(tuner);
        let mut out = Tensor::zeros(device, DType::F32, [m, SIZES[1]])?;
        multiply_into(&case.a, &case.b, &options, &mut out)?;
        case.assert_right(&download(&out), &options);
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [9, 12, 16, 40, 64].map(|m| scope.spawn(move || work(m)));
        (threads.into_iter()).try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;
    assert_eq!(cache.plans().len(), 2);
    Ok(())
}
