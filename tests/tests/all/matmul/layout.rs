//! Strided operands and outputs, in seeded random problems.

use fp8_ops::{
    Backend, DType, Device, Granularity, MatmulOptions, Result, ScaledTensor, ScaledTensorRef,
    Tensor, TensorMut,
};
use fp8_tests::matmul::{
    BLOCK_PAIRS, Case, Data, FORMAT_PAIRS, Frame, GRANULARITY_PAIRS, MODES, SCALINGS, Spec,
    assert_same,
};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device};

use super::multiply_into;

on_each_device!(
    column_slices_leave_their_padding_alone,
    random_problems_match_the_oracle,
    scales_and_bias_need_only_their_own_alignment,
    row_slices_carry_their_scales,
);

/// The margins of NaN, left and right, around `a`, `b` and the output.
type Margins = [(usize, usize); 3];

/// Runs the case on column slices. Checks the result, and that the padding is untouched.
fn check_in_frames(case: &Case, options: &MatmulOptions, margins: Margins) -> Result<()> {
    let (device, [m, n, k]) = (case.a.device(), case.spec.sizes);
    let frame = |shape, (left, right)| Frame::new(shape, left, right);
    let frames = [
        frame([m, k], margins[0]),
        frame([n, k], margins[1]),
        frame([m, n], margins[2]),
    ];
    let pad = |frame: Frame, operand: &ScaledTensor| {
        frame.upload(device, &download(operand.codes()), operand.format().into())
    };
    let (padded_a, padded_b) = (pad(frames[0], &case.a), pad(frames[1], &case.b));
    let mut padded_out = frames[2].blank(device, options.out_dtype());

    let a = ScaledTensorRef::from_parts(
        frames[0].view(&padded_a),
        case.a.scales(),
        case.a.granularity(),
        DType::F32,
    )?;
    let b = ScaledTensorRef::from_parts(
        frames[1].view(&padded_b),
        case.b.scales(),
        case.b.granularity(),
        DType::F32,
    )?;
    let outcome = multiply_into(a, b, options, frames[2].view_mut(&mut padded_out));
    assert!(
        outcome.is_ok(),
        "{outcome:?}\nmargins {margins:?}\n{}",
        case.describe(options)
    );

    let got = download(frames[2].view(&padded_out));
    case.assert_right(&got, options);
    let context = format_args!("the padding changed: margins {margins:?}, {:?}", case.spec);
    assert_same(
        &download(&padded_out),
        &frames[2].around(&got),
        frames[2].width,
        context,
    );
    Ok(())
}

fn column_slices_leave_their_padding_alone(device: &Device) -> Result<()> {
    let shapes = [[5, 24, 48], [150, 200, 272], [70, 33, 41]];
    for (sizes, granularities) in shapes
        .into_iter()
        .flat_map(|sizes| SCALINGS.map(|pair| (sizes, pair)))
    {
        let case = Spec {
            granularities,
            ..Spec::new(sizes, Data::Integers)
        }
        .on(device);
        for out in [DType::F32, DType::BF16, DType::E4M3] {
            for out_margins in [(0, 8), (8, 16), (1, 7), (3, 2)] {
                check_in_frames(
                    &case,
                    &case.options(out).pad_k(true),
                    [(16, 5), (32, 16), out_margins],
                )?;
            }
        }
    }
    Ok(())
}

fn random_problems_match_the_oracle(device: &Device) -> Result<()> {
    for seed in 0..200 {
        let random = &mut Random::new(seed);
        let mut size = |limits: &[usize]| {
            let limit = random.pick(limits);
            random.size(0..=limit)
        };
        let [m, n, k] = [
            size(&[4, 40, 300]),
            size(&[20, 140, 400]),
            size(&[40, 300, 1024]),
        ];
        // Half of the widths, and margins, are aligned as TMA stores need.
        let unit = random.pick(&[1, 8]);
        let spec = Spec {
            sparse: false,
            activations: None,
            sizes: [m, n.next_multiple_of(unit), k],
            data: random.pick(&[Data::Normal, Data::Integers]),
            formats: random.pick(&FORMAT_PAIRS),
            granularities: random.pick(&[&GRANULARITY_PAIRS[..], &BLOCK_PAIRS].concat()),
            bias: random.coin().then(|| random.pick(&HIGH_PRECISION)),
            seed,
        };
        let case = spec.on(device);
        let (backend, alignment) = random.pick(&[
            (Backend::Cutlass, 16),
            (Backend::Cutlass, 16),
            (Backend::Reference, 1),
        ]);
        let options = (case
            .options(random.pick(&HIGH_PRECISION))
            .pad_k(true)
            .backend(backend))
        .accumulation(random.pick(&MODES))
        .batch_invariant(random.coin())
        .overlap(random.coin());
        let margins = [alignment, alignment, unit]
            .map(|unit| (unit * random.size(0..=3), unit * random.size(0..=3)));
        check_in_frames(&case, &options, margins)?;
    }
    Ok(())
}

fn scales_and_bias_need_only_their_own_alignment(device: &Device) -> Result<()> {
    let case = Spec {
        bias: Some(DType::BF16),
        ..Spec::new([70, 136, 64], Data::Integers)
    }
    .on(device);
    let bias = case.bias.as_ref().expect("the spec has a bias");
    let shifted = [case.a.scales(), case.b.scales(), bias.view()].map(|vector| {
        let frame = Frame::new([1, vector.len()], 1, 1);
        (
            frame,
            frame.upload(device, &download(vector), vector.dtype()),
        )
    });
    let [a_scales, b_scales, bias] = shifted.each_ref().map(|(frame, whole)| frame.view(whole));
    let a = ScaledTensorRef::from_parts(
        case.a.codes(),
        a_scales.reshape([70])?,
        Granularity::PerRow,
        DType::F32,
    )?;
    let b = ScaledTensorRef::from_parts(
        case.b.codes(),
        b_scales.reshape([136])?,
        Granularity::PerRow,
        DType::F32,
    )?;
    for out in HIGH_PRECISION {
        let options = MatmulOptions::new(out).bias(bias);
        case.assert_right(&download(&fp8_ops::scaled_mm(a, b, &options)?), &options);
    }
    Ok(())
}

fn row_slices_carry_their_scales(device: &Device) -> Result<()> {
    for granularities in GRANULARITY_PAIRS {
        let case = Spec {
            granularities,
            ..Spec::new([21, 40, 32], Data::Integers)
        }
        .on(device);
        let options = case.options(DType::F16);
        let mut out = Tensor::zeros(device, DType::F16, [21, 40])?;
        let (top, bottom) = out.view_mut().split_at_row(5)?;
        multiply_into(case.a.view().slice_rows(..5)?, &case.b, &options, top)?;
        multiply_into(case.a.view().slice_rows(5..)?, &case.b, &options, bottom)?;
        case.assert_right(&download(&out), &options);
    }
    Ok(())
}

#[test]
fn the_output_can_be_a_host_slice() -> Result<()> {
    let case = Spec::new([3, 5, 16], Data::Integers).on(&Device::cpu());
    let (options, mut out) = (case.options(DType::F32), [f32::NAN; 15]);
    multiply_into(
        &case.a,
        &case.b,
        &options,
        TensorMut::from_slice(&mut out, [3, 5])?,
    )?;
    case.assert_right(&out, &options);
    Ok(())
}
