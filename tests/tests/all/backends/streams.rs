//! The vendors under capture, and on many threads.

use std::thread;

use fp8_ops::{
    Backend, DType, Device, ErrorKind, Granularity, MatmulOptions, Result, ScaledTensorRef, Stream,
    Tensor, Workspace, scaled_mm_into,
};
use fp8_tests::matmul::{Data, Spec, assert_same};
use fp8_tests::{assert_error, download, on_gpu, upload};

use super::{VENDORS, assert_ran_on, check_each, plain};

on_gpu!(capture_once_warm, threads_share_a_device);

/// Large enough for cuDNN to call cuBLASLt where it can, and to compile a kernel elsewhere.
const SIZES: [usize; 3] = [8, 4096, 256];

fn capture_once_warm(device: &Device) {
    let scales = [Granularity::PerTensor, Granularity::PerRow];
    let cases = scales
        .into_iter()
        .flat_map(|b| VENDORS.map(|backend| (backend, b)));
    check_each(device, cases.collect(), |_, (backend, b)| {
        replay_follows_the_scale(&fp8_tests::gpu(), backend, b).unwrap();
    });
}

fn replay_follows_the_scale(device: &Device, backend: Backend, b: Granularity) -> Result<()> {
    let granularities = [Granularity::PerTensor, b];
    let case = Spec {
        granularities,
        ..plain(SIZES, Data::Integers)
    }
    .on(device);
    let first_scale = download(case.a.scales())[0];
    let mut scale = upload(device, &[first_scale], DType::F32, [1]);
    let options = MatmulOptions::new(DType::F32).backend(backend);
    let size = case.problem(SIZES, &options).workspace_size(device)?;
    let mut workspace = Workspace::new(device, size)?;
    let mut out = Tensor::zeros(device, DType::F32, &SIZES[..2])?;

    let a =
        ScaledTensorRef::from_parts(case.a.codes(), scale.view(), granularities[0], DType::F32)?;
    let mut queue =
        |stream: &Stream| scaled_mm_into(stream, a, &case.b, &options, &mut out, &mut workspace);
    assert_error(
        device.capture(&mut queue),
        ErrorKind::Unsupported,
        &["capture", "once before"],
    );
    queue(&device.default_stream())?;
    let graph = device.capture(&mut queue)?;
    drop(workspace);

    scale.view_mut().copy_from_slice(&[2.0 * first_scale])?;
    // Only a replay can change it from here on.
    assert_same(
        &download(&out),
        &case.rounded(DType::F32),
        SIZES[1],
        backend,
    );
    graph.launch(&Stream::new(device)?)?;
    let doubled = Vec::from_iter(case.exact().iter().map(|&value| 2.0 * value as f32));
    assert_same(&download(&out), &doubled, SIZES[1], backend);
    Ok(())
}

/// Each thread has its own stream and scales, and any of them may make the first call.
fn threads_share_a_device(device: &Device) {
    let work = |seed: u64| -> Result<()> {
        let backend = VENDORS[seed as usize % 2];
        let case = Spec {
            seed,
            ..plain(SIZES, Data::Normal)
        }
        .on(device);
        let options = MatmulOptions::new(DType::BF16).backend(backend);
        let size = case.problem(SIZES, &options).workspace_size(device)?;
        let (stream, mut workspace) = (Stream::new(device)?, Workspace::new(device, size)?);
        for _ in 0..20 {
            let mut out = Tensor::zeros(device, DType::BF16, &SIZES[..2])?;
            scaled_mm_into(
                &stream,
                &case.a,
                &case.b,
                &options,
                &mut out,
                &mut workspace,
            )?;
            case.assert_right(&download(&out), &options);
            assert_ran_on(device, backend);
        }
        Ok(())
    };
    thread::scope(|scope| {
        for seed in 0..8 {
            scope.spawn(move || work(seed).unwrap());
        }
    });
}
