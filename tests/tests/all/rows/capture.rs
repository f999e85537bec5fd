//! These ops in graphs, each launched directly after the kernel that writes its input.

use fp8_ops::DType::{BF16, F32};
use fp8_ops::WriteMode::{Add, Overwrite};
use fp8_ops::{
    Device, Overflow, Result, Stream, Tensor, Workspace, cast_into, column_sums_into,
    column_sums_workspace_size, combine_rows_into,
};
use fp8_tests::{download, on_gpu, upload};

use super::indices;

on_gpu!(a_chain_replays_with_new_values_and_indices);

/// Each op reads what the one before it wrote, and the graph alone keeps those tensors alive.
fn a_chain_replays_with_new_values_and_indices(device: &Device) -> Result<()> {
    const SIDE: usize = 512;
    let square = |dtype| Tensor::zeros(device, dtype, [SIDE, SIDE]);
    let (mut x, mut picks) = (square(F32)?, indices(device, &[0; SIDE], [SIDE, 1]));
    let mut sums = Tensor::zeros(device, F32, [SIDE])?;
    let graph = {
        let [mut halves, mut turned, mut copy, mut moved] =
            [(); 4].map(|()| square(BF16).expect("it fits"));
        let (mut combined, weights) = (square(F32)?, upload(device, &[2.0; SIDE], F32, [SIDE, 1]));
        let mut workspace = Workspace::new(device, column_sums_workspace_size(&x)?)?;
        device.capture(|stream| {
            cast_into(stream, &x, Overflow::default(), &mut halves)?;
            halves.view().transpose_into(stream, &mut turned)?;
            turned.view().copy_into(stream, &mut copy)?;
            copy.view().write_rows_into(stream, &picks, &mut moved)?;
            combine_rows_into(stream, &moved, &picks, &weights, Overwrite, &mut combined)?;
            column_sums_into(stream, &combined, Add, &mut sums, &mut workspace)
        })?
    };

    let (stream, mut expected) = (Stream::new(device)?, [0.0; SIDE]);
    for step in 1..=3 {
        let value = |index: usize| ((index / SIDE + index % SIDE * step) % 7) as f32;
        x.copy_from_slice(&Vec::from_iter((0..SIDE * SIDE).map(value)))?;
        // The first `kept` columns of `x` go to rows in reverse, and the rest nowhere.
        let kept = SIDE / step;
        picks.copy_from_slice(&Vec::from_iter(
            (0..SIDE).map(|col| kept as i32 - 1 - col as i32),
        ))?;
        graph.launch(&stream)?;
        for (row, sum) in expected.iter_mut().enumerate() {
            *sum += (0..kept)
                .map(|col| 2.0 * value(row * SIDE + col))
                .sum::<f32>();
        }
        assert_eq!(download(&sums), expected, "step {step}");
    }
    Ok(())
}
