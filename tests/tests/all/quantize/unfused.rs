//! amax, casts, counts and dequantization, at each size, stride and alignment.

use fp8_ops::DType::F32;
use fp8_ops::{
    Device, Granularity, Overflow, Result, ScaledTensorRef, Workspace, amax_into,
    amax_workspace_size, cast_into, count_codes, dequantize_into,
};
use fp8_tests::{HIGH_PRECISION, Random, on_each_device};

use super::guarded::{Guarded, Placement};
use super::layouts::{EMPTY, MATRICES, PLACEMENTS};
use super::model::{self, Blocks};
use super::{FORMATS, GRANULARITIES, assert_same};

on_each_device!(unfused_ops_on_every_layout);

fn unfused_ops_on_every_layout(device: &Device) {
    let random = &mut Random::new(17);
    let others: [&[usize]; 6] = [
        &[260, 4104],
        &[3, 5, 7],
        &[2, 3, 16],
        &[77],
        &[3, 131072],
        &[70001, 8],
    ];
    for shape in MATRICES
        .iter()
        .map(|shape| &shape[..])
        .chain(EMPTY)
        .chain(others)
    {
        for granularity in GRANULARITIES {
            for at in [
                [Placement::PACKED; 2],
                [random.pick(&PLACEMENTS), random.pick(&PLACEMENTS)],
            ] {
                let what = format!("{shape:?} {granularity} at {at:?}");
                let checked = check_unfused_ops(device, &what, shape, granularity, at, random);
                checked.unwrap_or_else(|error| panic!("{what}: {error}"));
            }
        }
    }
}

/// Takes amax, casts, counts, casts back and dequantizes. `at` places the high-precision tensors
/// and the codes.
fn check_unfused_ops(
    device: &Device,
    what: &str,
    shape: &[usize],
    granularity: Granularity,
    at: [Placement; 2],
    random: &mut Random,
) -> Result<()> {
    let (dtype, format) = (random.pick(&HIGH_PRECISION), random.pick(&FORMATS));
    let (stream, blocks) = (device.default_stream(), Blocks::new(granularity, shape));
    let check = |op: &str, got: &Guarded, exact: &[f32]| {
        let what = format!(
            "{op} of {what}, {dtype} and {format}, into {}",
            got.view().dtype()
        );
        assert_same(
            &what,
            &got.read(&what),
            &model::round_to(got.view().dtype(), exact),
        );
    };
    let spread = random
        .normal(shape.iter().product())
        .into_iter()
        .map(|value| value.powi(7) * 4.0);
    let values = model::round_to(dtype, &Vec::from_iter(spread));
    let x = Guarded::input(device, &values, dtype, shape, at[0]);

    let mut amax = Guarded::output(
        device,
        random.pick(&HIGH_PRECISION),
        &[blocks.count()],
        at[1],
    );
    let mut workspace = Workspace::new(device, amax_workspace_size(x.view(), granularity)?)?;
    amax_into(
        &stream,
        x.view(),
        granularity,
        amax.view_mut(),
        &mut workspace,
    )?;
    check("amax", &amax, &blocks.amax(&values));

    let mut codes = Guarded::output(device, format.into(), shape, at[1]);
    cast_into(&stream, x.view(), Overflow::Saturate, codes.view_mut())?;
    check("cast", &codes, &values);

    let values = model::round_to(format.into(), &values);
    let count = |end: f32| values.iter().filter(|value| value.abs() == end).count() as u64;
    let counts = count_codes(codes.view())?.to_vec::<u64>()?;
    assert_eq!(
        counts,
        [0.0, model::largest(format)].map(count),
        "counts of {what}, {format}"
    );

    let mut out = Guarded::output(device, dtype, shape, at[0]);
    cast_into(&stream, codes.view(), Overflow::Saturate, out.view_mut())?;
    check("cast back", &out, &values);

    let factors = random.uniform(blocks.count(), 0.01, 4.0);
    let scales = Guarded::input(device, &factors, F32, &[factors.len()], at[1]);
    dequantize_into(
        &stream,
        ScaledTensorRef::from_parts(codes.view(), scales.view(), granularity, dtype)?,
        out.view_mut(),
    )?;
    check(
        "dequantize",
        &out,
        &blocks.apply(&values, &factors, |code, scale| code * scale),
    );
    Ok(())
}
