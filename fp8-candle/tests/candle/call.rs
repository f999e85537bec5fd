//! candle's memory, as the ops see it.

use anyhow::Result;
use candle_core::{DType, IndexOp, Module};
use fp8_candle::{Bridge, FrozenLinear, fp8_ops};

use crate::data::{PER_TOKEN, layer, normal, values};

on_each_device!(
    tensors_go_in_and_out_with_no_copy,
    views_give_what_their_copies_give
);

fn tensors_go_in_and_out_with_no_copy(bridge: &Bridge) -> Result<()> {
    let x = normal(0, (6, 40), bridge.device())?;
    // SAFETY: the one op is on the call's stream, and fills `out`.
    let call = unsafe { bridge.call("test") };
    let (input, mut out) = (call.input("x", &x)?, call.output(x.shape(), DType::BF16)?);
    fp8_ops::cast_into(
        call.stream(),
        input.view(),
        Default::default(),
        out.view_mut(),
    )?;
    let address = out.view_mut().as_mut_ptr().addr();
    let y = out.into_tensor();
    assert!(values(&y)? == values(&x.to_dtype(DType::BF16)?)?);

    let window = y.i((2..5, 3..11))?;
    let window = call.input("window", &window)?;
    assert_eq!(window.view().as_ptr().addr(), address + (2 * 40 + 3) * 2);
    assert_eq!(window.view().row_stride(), 40);
    Ok(())
}

fn views_give_what_their_copies_give(bridge: &Bridge) -> Result<()> {
    let frozen = FrozenLinear::quantize(bridge, &layer(32, 16, bridge.device())?, PER_TOKEN)?;
    let whole = normal(0, (3, 5, 70), bridge.device())?.narrow(2, 7, 32)?;
    let last_tokens = whole.narrow(1, 4, 1)?;
    for x in [
        whole.i(1)?,
        whole.i((2, 3))?,
        last_tokens.transpose(0, 1)?,
        last_tokens,
        whole,
    ] {
        let copy = x.force_contiguous()?;
        assert!(
            values(&frozen.forward(&x)?)? == values(&frozen.forward(&copy)?)?,
            "{:?}",
            x.layout()
        );
    }
    Ok(())
}
