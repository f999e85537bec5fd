//! Casts between f32, f16 and bf16.

use fp8_ops::{Device, Overflow, Result, Tensor, bf16, cast, cast_into, f16};
use fp8_tests::{HIGH_PRECISION, Random, download, on_each_device};

use super::{PLACEMENTS, normal};
use crate::quantize::assert_same;
use crate::quantize::guarded::Guarded;
use crate::quantize::model::round_to;

on_each_device!(every_16_bit_value_rounds_once, any_layout_converts);

/// That includes subnormals, NaN, and the bf16 values that overflow f16.
fn every_16_bit_value_rounds_once(device: &Device) -> Result<()> {
    let (bits, shape) = (0..=u16::MAX, [256, 256]);
    let ieee = Vec::from_iter(bits.clone().map(f16::from_bits));
    let brain = Vec::from_iter(bits.map(bf16::from_bits));
    let ties = [1.0 + 2f32.powi(-11), 1.0 + 3.0 / 256.0, 65520.0, f32::MAX];
    for x in [
        Tensor::from_slice(device, &ieee, shape)?,
        Tensor::from_slice(device, &brain, shape)?,
        Tensor::from_slice(device, &ties, [4])?,
    ] {
        let values = download(&x);
        for to in HIGH_PRECISION {
            assert_same(
                &format!("{} to {to}", x.dtype()),
                &download(&cast(&x, to, Overflow::Saturate)?),
                &round_to(to, &values),
            );
        }
    }
    Ok(())
}

fn any_layout_converts(device: &Device) -> Result<()> {
    let (mut random, stream) = (Random::new(1), device.default_stream());
    for shape in [[0, 8], [3, 0], [1, 1], [5, 15], [9, 1368], [300, 8]] {
        for from in HIGH_PRECISION {
            let values = normal(&mut random, from, shape[0] * shape[1]);
            for (to, x_at) in HIGH_PRECISION
                .into_iter()
                .flat_map(|to| PLACEMENTS.map(|at| (to, at)))
            {
                let out_at = random.pick(&[x_at, x_at, PLACEMENTS[0], PLACEMENTS[2]]);
                let what = format!("{shape:?} of {from} at {x_at:?} to {to} at {out_at:?}");
                let x = Guarded::input(device, &values, from, &shape, x_at);
                let mut out = Guarded::output(device, to, &shape, out_at);
                cast_into(&stream, x.view(), Overflow::default(), out.view_mut())?;
                assert_same(&what, &out.read(&what), &round_to(to, &values));
            }
        }
    }
    Ok(())
}
