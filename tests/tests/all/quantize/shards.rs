//! amax and the cast as separate steps, as they are run by ranks that each hold a shard.

use std::ops::Range;

use fp8_ops::Format::E4M3;
use fp8_ops::Granularity::{FirstAxis, PerRow, PerTensor};
use fp8_ops::{DType, Device, Result, ScaleRule, Scaling, Tensor, TensorRef, amax, quantize_with};
use fp8_tests::{Random, download, on_each_device, upload};

use super::assert_same;

const SIDE: usize = 400;
/// One rank has nothing, as happens when a size does not divide.
const SHARDS: [Range<usize>; 4] = [0..128, 128..133, 133..SIDE, SIDE..SIDE];

on_each_device!(shards_equal_the_whole);

fn shard(whole: TensorRef<'_>, rank: usize, by_rows: bool) -> Result<TensorRef<'_>> {
    let range = SHARDS[rank].clone();
    if by_rows {
        whole.slice_rows(range)
    } else {
        whole.slice_cols(range)
    }
}

/// The maximum of each rank's amax, as an all-reduce gives it.
fn all_reduce(parts: &[Tensor]) -> Result<Tensor> {
    let larger = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a.max(b)).collect();
    let largest = parts
        .iter()
        .map(download)
        .reduce(larger)
        .expect("there is a rank");
    Tensor::from_slice(parts[0].device(), &largest, parts[0].shape())
}

fn shards_equal_the_whole(device: &Device) -> Result<()> {
    let x = upload(
        device,
        &Random::new(22).normal(SIDE * SIDE),
        DType::BF16,
        [SIDE, SIDE],
    );
    for (granularity, by_rows) in [
        (PerTensor, true),
        (PerTensor, false),
        (FirstAxis, true),
        (PerRow, false),
    ] {
        let local =
            (0..SHARDS.len()).map(|rank| amax(shard(x.view(), rank, by_rows)?, granularity));
        let global = all_reduce(&local.collect::<Result<Vec<_>>>()?)?;
        for rule in [ScaleRule::new(), ScaleRule::new().power_of_two(true)] {
            let whole = quantize_with(&x, E4M3, granularity, rule)?;
            for rank in 0..SHARDS.len() {
                let part = quantize_with(
                    shard(x.view(), rank, by_rows)?,
                    E4M3,
                    granularity,
                    Scaling::FromAmax(global.view(), rule),
                )?;
                let what = format!("rank {rank}, {granularity}, split by rows {by_rows}, {rule:?}");
                assert_same(
                    &what,
                    &download(part.codes()),
                    &download(shard(whole.codes(), rank, by_rows)?),
                );
                assert_same(&what, &download(part.scales()), &download(whole.scales()));
            }
        }
    }
    Ok(())
}
