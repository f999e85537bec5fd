//! Offsets and choices that another stream rewrites while kernels read them. The results are then
//! unspecified, but nothing may hang or fault.

use fp8_ops::DType::{BF16, E4M3, F32, I32};
use fp8_ops::Granularity::PerRow;
use fp8_ops::{
    Activation, Device, Groups, MatmulOptions, Result, ScaleRule, ScaledBatch, ScaledBatchMut,
    Stream, Tensor, Workspace, grouped_gated_mm_into, grouped_mm_into, padded_group_cols,
    quantize_grouped_into, quantize_grouped_workspace_size, route_into,
};
use fp8_tests::matmul::{Data, Routing, SCALINGS, Spec};
use fp8_tests::{download, on_gpu};

on_gpu!(large_grouped_gemms_end, large_weight_gradients_end);

const ROWS: usize = 2048;
const EXPERTS: usize = 40;
/// The other SMs are left to the stream that rewrites.
const SMS: usize = 16;

fn even() -> Vec<i32> {
    Vec::from_iter((1..=EXPERTS).map(|group| (group * ROWS / EXPERTS) as i32))
}

/// Replays `work` while `offsets` keeps changing, and leaves them [`even`].
fn disturb(
    offsets: &mut Tensor,
    mut work: impl FnMut(&Stream, &Tensor) -> Result<()>,
) -> Result<()> {
    let device = offsets.device().clone();
    let reversed = Vec::from_iter(even().into_iter().rev());
    let versions = [
        vec![0; EXPERTS],
        vec![i32::MAX; EXPERTS],
        vec![1; EXPERTS],
        reversed,
        even(),
    ];
    let versions = versions
        .map(|values| Tensor::from_slice(&device, &values, [EXPERTS]).expect("the upload works"));
    let reader = device.capture(|stream| (0..20).try_for_each(|_| work(stream, offsets)))?;
    let writer = device.capture(|stream| {
        (versions.iter().cycle().take(100 * versions.len()))
            .try_for_each(|version| version.view().copy_into(stream, &mut *offsets))
    })?;
    let streams = [Stream::new(&device)?, Stream::new(&device)?];
    for _ in 0..20 {
        writer.launch(&streams[0])?;
        reader.launch(&streams[1])?;
    }
    streams.iter().try_for_each(Stream::synchronize)
}

fn large_grouped_gemms_end(device: &Device) -> Result<()> {
    for granularities in [SCALINGS[0], SCALINGS[1]] {
        let spec = Spec {
            granularities,
            bias: None,
            ..Spec::new([ROWS, 256, 128], Data::Integers)
        };
        let mut case = spec.routed(Routing::Contiguous(even())).on(device);
        let (mut plain, mut gated) = (
            Tensor::zeros(device, BF16, [ROWS, 256])?,
            Tensor::zeros(device, BF16, [ROWS, 128])?,
        );
        let (a, b, options) = (
            case.a.view(),
            case.b.view(),
            MatmulOptions::new(BF16).sm_limit(SMS),
        );
        let plans = spec
            .problem([ROWS / EXPERTS, 256, 128], &options)
            .grouped(EXPERTS)
            .plans(device)?;
        let (mut plans, workspace) = (
            plans.iter().step_by(plans.len().div_ceil(20)).cycle(),
            &mut Workspace::default(),
        );
        disturb(&mut case.values, |stream, offsets| {
            let (groups, forced) = (
                Groups::packed(offsets),
                options.plan(*plans.next().expect("there are plans")),
            );
            grouped_mm_into(stream, a, b, groups, &forced, &mut plain, workspace)?;
            grouped_gated_mm_into(
                stream,
                a,
                b,
                groups,
                Activation::Silu,
                &options,
                &mut gated,
                workspace,
            )
        })?;
        case.check(&options);
    }
    Ok(())
}

/// The offsets also stand in for a token's choices.
fn large_weight_gradients_end(device: &Device) -> Result<()> {
    const COLS: usize = 256;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape).expect("it fits");
    let (x, mut out) = (
        fp8_tests::upload(device, &vec![7.0; ROWS * COLS], BF16, [ROWS, COLS]),
        zeros(F32, &[EXPERTS, COLS, COLS]),
    );
    let (mut codes, mut scales) = (
        zeros(E4M3, &[COLS, padded_group_cols(ROWS, EXPERTS)]),
        zeros(F32, &[EXPERTS, COLS, 1]),
    );
    let [mut ends, mut rows, mut tokens] = [(); 3].map(|()| zeros(I32, &[EXPERTS]));
    let workspace = &mut Workspace::new(
        device,
        quantize_grouped_workspace_size(device, [ROWS, COLS], EXPERTS)?,
    )?;
    let mut work = |stream: &Stream, offsets: &Tensor| {
        route_into(
            stream,
            offsets,
            0,
            &mut ends,
            &mut rows,
            Some(tokens.view_mut()),
        )?;
        let transposed = ScaledBatchMut::from_parts(&mut codes, &mut scales, PerRow)?;
        quantize_grouped_into(
            stream,
            &x,
            offsets,
            ScaleRule::new(),
            None,
            transposed,
            workspace,
        )?;
        let (operand, options) = (
            ScaledBatch::from_parts(&codes, &scales, PerRow)?,
            MatmulOptions::new(F32).sm_limit(SMS),
        );
        grouped_mm_into(
            stream,
            operand,
            operand,
            Groups::along_k(offsets),
            &options,
            &mut out,
            workspace,
        )
    };
    let mut offsets = zeros(I32, &[EXPERTS]);
    disturb(&mut offsets, &mut work)?;
    work(&device.default_stream(), &offsets)?;

    let sizes = fp8_tests::matmul::group_ranges(&even(), ROWS)
        .into_iter()
        .map(|group| group.len());
    for (sums, size) in download(&out).chunks(COLS * COLS).zip(sizes) {
        assert!(sums.iter().all(|&sum| sum == 49.0 * size as f32));
    }
    Ok(())
}
