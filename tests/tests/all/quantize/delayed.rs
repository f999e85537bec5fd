//! Delayed scaling.

use fp8_ops::Format::{E4M3, E5M2};
use fp8_ops::Granularity::PerTensor;
use fp8_ops::{
    AmaxChoice, DType, DelayedOptions, DelayedScaling, Device, ErrorKind, Result, ScaleRule,
    ScaledTensor, Tensor, Workspace, quantize_into, quantize_with, quantize_workspace_size,
};
use fp8_tests::{Random, assert_error, download, on_each_device, on_gpu};

use super::assert_same;
use super::model::{self, Rule};

on_each_device!(
    each_step_uses_the_multiplier_of_those_before,
    an_outlier_is_forgotten_after_1024_steps,
    unusable_amax_keeps_the_old_multiplier,
    many_histories_follow_the_model,
    a_restored_state_continues,
    bad_settings_are_refused,
);
on_gpu!(a_captured_step_replays);

/// Quantizes `[amax, 1]` as tensor 0, and ends the step.
fn step(device: &Device, scaling: &mut DelayedScaling, amax: f32) -> Result<ScaledTensor> {
    let x = Tensor::from_slice(device, &[amax, amax.min(1.0)], [2])?;
    let xq = quantize_with(&x, E4M3, PerTensor, scaling.options(0)?)?;
    scaling.update(&device.default_stream())?;
    Ok(xq)
}

fn each_step_uses_the_multiplier_of_those_before(device: &Device) -> Result<()> {
    let options = DelayedOptions::new(E4M3).history_len(2);
    for (options, multipliers) in [
        (options, [1.0, 64.0, 16.0, 16.0, 32.0]),
        (
            options.choice(AmaxChoice::MostRecent),
            [1.0, 64.0, 16.0, 32.0, 128.0],
        ),
        (
            options.rule(ScaleRule::new().margin(1)),
            [1.0, 32.0, 8.0, 8.0, 16.0],
        ),
    ] {
        let mut scaling = DelayedScaling::new(device, 1, options)?;
        for (amax, multiplier) in [7.0, 28.0, 14.0, 3.5, 7.0].into_iter().zip(multipliers) {
            let xq = step(device, &mut scaling, amax)?;
            assert_eq!(
                download(xq.scales()),
                [1.0 / multiplier],
                "{options:?} at {amax}"
            );
            assert_eq!(
                download(xq.codes()),
                [f32::min(amax * multiplier, 448.0), multiplier]
            );
        }
        assert_eq!(download(scaling.history()), [7.0, 3.5]);
    }
    Ok(())
}

fn an_outlier_is_forgotten_after_1024_steps(device: &Device) -> Result<()> {
    let mut scaling = DelayedScaling::new(device, 1, DelayedOptions::new(E4M3))?;
    let stream = device.default_stream();
    step(device, &mut scaling, 448.0)?;
    scaling.amax_mut().copy_from_slice(&[7.0f32])?;
    (1..1024).try_for_each(|_| scaling.update(&stream))?;
    assert_eq!(download(scaling.multipliers()), [1.0]);
    scaling.update(&stream)?;
    assert_eq!(download(scaling.multipliers()), [64.0]);
    Ok(())
}

fn unusable_amax_keeps_the_old_multiplier(device: &Device) -> Result<()> {
    let options = DelayedOptions::new(E4M3)
        .history_len(2)
        .choice(AmaxChoice::MostRecent);
    let mut scaling = DelayedScaling::new(device, 1, options)?;
    for (amax, raises) in [(0.0, false), (f32::INFINITY, true), (f32::NAN, true)] {
        step(device, &mut scaling, 7.0)?;
        let history = download(scaling.history());
        step(device, &mut scaling, amax)?;
        assert_eq!(
            (download(scaling.multipliers()), download(scaling.history())),
            (vec![64.0], history),
            "{amax}"
        );

        // A good step does not clear the flag, and is not affected by the bad step.
        step(device, &mut scaling, 14.0)?;
        assert_eq!(download(scaling.multipliers()), [32.0], "{amax}");
        assert_eq!(
            scaling.non_finite_mut().view().to_vec::<u32>()?,
            [u32::from(raises)],
            "{amax}"
        );
        assert_eq!(
            [scaling.take_non_finite()?, scaling.take_non_finite()?],
            [raises, false],
            "{amax}"
        );
    }
    Ok(())
}

fn many_histories_follow_the_model(device: &Device) -> Result<()> {
    let random = &mut Random::new(20);
    let rule = Rule {
        margin: 1,
        ..Rule::default()
    };
    for (tensors, len) in [(0, 4), (300, 1), (37, 33), (5, 1024), (3, 2500)] {
        let options = DelayedOptions::new(E5M2)
            .history_len(len)
            .rule(rule.build());
        let mut scaling = DelayedScaling::new(device, tensors, options)?;
        let mut history = random.uniform(tensors * len, 0.1, 5.0);
        scaling.state_mut().1.copy_from_slice(&history)?;
        for _ in 0..3 {
            let amax = random.uniform(tensors, 0.1, 9.0);
            scaling.amax_mut().copy_from_slice(&amax)?;
            scaling.update(&device.default_stream())?;

            let shift = |(old, &amax): (&[f32], &f32)| [&[amax], &old[..len - 1]].concat();
            history = history.chunks(len).zip(&amax).flat_map(shift).collect();
            let largest = Vec::from_iter(history.chunks(len).map(model::amax));
            let what = format!("{tensors} histories of {len}");
            assert_same(&what, &download(scaling.history()), &history);
            assert_same(
                &what,
                &download(scaling.multipliers()),
                &rule.multipliers(&largest, E5M2),
            );
        }
    }
    Ok(())
}

fn a_restored_state_continues(device: &Device) -> Result<()> {
    let mut scaling = DelayedScaling::new(device, 2, DelayedOptions::new(E4M3).history_len(2))?;
    let (mut multipliers, mut history) = scaling.state_mut();
    multipliers.copy_from_slice(&[4.0f32, 8.0])?;
    history.copy_from_slice(&[112.0f32, 1.0, 56.0, 1.0])?;

    let x = Tensor::from_slice(device, &[-224.0f32], [1])?;
    assert_eq!(
        download(quantize_with(&x, E4M3, PerTensor, scaling.options(1)?)?.scales()),
        [0.125]
    );
    scaling.update(&device.default_stream())?;
    assert_eq!(download(scaling.multipliers()), [4.0, 2.0]);
    assert_eq!(download(scaling.history()), [112.0, 1.0, 224.0, 56.0]);
    Ok(())
}

fn bad_settings_are_refused(device: &Device) -> Result<()> {
    let (options, invalid) = (DelayedOptions::new(E4M3), ErrorKind::InvalidArgument);
    assert_error(
        DelayedScaling::new(device, 1, options.history_len(0)),
        invalid,
        &["history_len", "0"],
    );
    assert_error(
        DelayedScaling::new(device, 1, options.rule(ScaleRule::new().margin(65))),
        invalid,
        &["margin", "65"],
    );
    assert_error(
        DelayedScaling::new(device, usize::MAX, options),
        invalid,
        &["overflows"],
    );
    assert_error(
        DelayedScaling::new(device, 2, options)?.options(5),
        invalid,
        &["tensor", "2", "5"],
    );
    Ok(())
}

fn a_captured_step_replays(gpu: &Device) -> Result<()> {
    let (cpu, shape) = (Device::cpu(), [64, 1368]);
    let options = DelayedOptions::new(E4M3).history_len(3);
    let (mut scaling, mut on_cpu) = (
        DelayedScaling::new(gpu, 1, options)?,
        DelayedScaling::new(&cpu, 1, options)?,
    );
    let mut x = Tensor::zeros(gpu, DType::F32, shape)?;
    let mut out = ScaledTensor::zeros(gpu, E4M3, shape, PerTensor, DType::F32)?;
    let mut workspace = Workspace::new(
        gpu,
        quantize_workspace_size(&x, &scaling.options(0)?, &out)?,
    )?;
    let graph = gpu.capture(|stream| {
        quantize_into(stream, &x, scaling.options(0)?, &mut out, &mut workspace)?;
        scaling.update(stream)
    })?;

    let random = &mut Random::new(21);
    for size in [1.0, 50.0, 2.0, f32::INFINITY, 0.0, 0.5, 0.25, 0.1] {
        let values = Vec::from_iter(random.normal(x.len()).iter().map(|value| value * size));
        x.copy_from_slice(&values)?;
        graph.launch(&gpu.default_stream())?;

        let expected = quantize_with(
            &Tensor::from_slice(&cpu, &values, shape)?,
            E4M3,
            PerTensor,
            on_cpu.options(0)?,
        )?;
        on_cpu.update(&cpu.default_stream())?;
        let what = format!("the step of size {size}");
        assert_same(&what, &download(out.codes()), &download(expected.codes()));
        assert_same(&what, &download(out.scales()), &download(expected.scales()));
        assert_same(
            &what,
            &download(scaling.history()),
            &download(on_cpu.history()),
        );
        assert_eq!(scaling.take_non_finite()?, size.is_infinite(), "{what}");
    }
    Ok(())
}
