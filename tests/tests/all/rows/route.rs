//! The sort of tokens by expert, against a stable sort on the host.

use std::ops::Range;

use fp8_ops::DType::{self, F32, I32, I64, U32, U64};
use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::{Device, Result, Tensor, TensorRef, route, route_into};
use fp8_tests::{Random, assert_error, on_each_device};

on_each_device!(
    choices_are_sorted_stably,
    ids_of_other_ranks_and_bad_ids_are_dropped,
    one_expert_may_have_every_choice,
    there_may_be_no_tokens_choices_or_experts,
    a_slice_of_choices_is_routed_with_no_tokens_output,
    each_fault_is_named,
);

fn upload_ids(device: &Device, ids: &[i64], dtype: DType, shape: [usize; 2]) -> Result<Tensor> {
    let ids = ids.iter();
    match dtype {
        I32 => Tensor::from_slice(device, &Vec::from_iter(ids.map(|&id| id as i32)), shape),
        U32 => Tensor::from_slice(device, &Vec::from_iter(ids.map(|&id| id as u32)), shape),
        U64 => Tensor::from_slice(device, &Vec::from_iter(ids.map(|&id| id as u64)), shape),
        _ => Tensor::from_slice(device, ids.as_slice(), shape),
    }
}

/// The offsets, the rows and the tokens.
fn expected(ids: &[i64], per_token: usize, experts: Range<usize>) -> [Vec<i32>; 3] {
    let experts = experts.start as i64..experts.end as i64;
    let mut kept = Vec::from_iter((0..ids.len()).filter(|&choice| experts.contains(&ids[choice])));
    kept.sort_by_key(|&choice| ids[choice]);
    let end_of = |id| kept.partition_point(|&choice| ids[choice] <= id) as i32;
    let (mut rows, mut tokens) = (vec![-1; ids.len()], vec![-1; ids.len()]);
    for (row, &choice) in kept.iter().enumerate() {
        (rows[choice], tokens[row]) = (row as i32, (choice / per_token) as i32);
    }
    [experts.map(end_of).collect(), rows, tokens]
}

#[track_caller]
fn check(choices: TensorRef, ids: &[i64], experts: Range<usize>) -> Result<()> {
    let routing = route(choices, experts.clone())?;
    let got = [routing.offsets, routing.rows, routing.tokens];
    let expected = expected(ids, choices.cols(), experts.clone());
    for ((got, expected), name) in got.iter().zip(expected).zip(["offsets", "rows", "tokens"]) {
        let got = got.to_vec::<i32>()?;
        let wrong = (0..got.len()).find(|&index| got[index] != expected[index]);
        assert!(
            got.len() == expected.len() && wrong.is_none(),
            "{name}[{wrong:?}] is wrong for {} of {} over {experts:?}",
            choices.shape(),
            choices.dtype()
        );
    }
    Ok(())
}

/// They are drawn independently, so some tokens choose an expert twice.
fn random_ids(len: usize, experts: usize) -> Vec<i64> {
    let mut random = Random::new(len as u64);
    Vec::from_iter((0..len).map(|_| random.size(0..=experts - 1) as i64))
}

fn choices_are_sorted_stably(device: &Device) -> Result<()> {
    let sizes = [
        (1, 1),
        (16, 8),
        (43, 6),
        (128, 8),
        (1025, 1),
        (1024, 8),
        (9001, 8),
    ];
    for (index, (tokens, per_token)) in sizes.into_iter().enumerate() {
        for (experts, dtype) in [3, 128, 256, 257, 5000]
            .into_iter()
            .zip([I32, I64, U32, U64].iter().cycle().skip(index))
        {
            let ids = random_ids(tokens * per_token, experts);
            let choices = upload_ids(device, &ids, *dtype, [tokens, per_token])?;
            check(choices.view(), &ids, 0..experts)?;
        }
    }
    Ok(())
}

fn ids_of_other_ranks_and_bad_ids_are_dropped(device: &Device) -> Result<()> {
    for (dtype, bad) in [
        (I32, [-1, i32::MIN.into(), i32::MAX.into()]),
        (U32, [u32::MAX.into(), 1 << 31, 1000]),
        // The low halves of the last two are ids of this rank.
        (I64, [-1, (1 << 32) + 40, i64::MIN + 40]),
    ] {
        let mut ids = random_ids(700 * 4, 1000);
        (ids.iter_mut().step_by(5).zip(bad.iter().cycle())).for_each(|(id, bad)| *id = *bad);
        let choices = upload_ids(device, &ids, dtype, [700, 4])?;
        for experts in [32..64, 0..1000, 40..700, 2000..2008] {
            check(choices.view(), &ids, experts)?;
        }
    }
    Ok(())
}

fn one_expert_may_have_every_choice(device: &Device) -> Result<()> {
    for id in [0, 299] {
        let ids = vec![id; 5000 * 8];
        check(
            upload_ids(device, &ids, I64, [5000, 8])?.view(),
            &ids,
            0..300,
        )?;
    }
    Ok(())
}

fn there_may_be_no_tokens_choices_or_experts(device: &Device) -> Result<()> {
    for shape in [[0, 8], [5, 0]] {
        check(upload_ids(device, &[], I64, shape)?.view(), &[], 0..300)?;
    }
    check(
        upload_ids(device, &[0, 1], I32, [1, 2])?.view(),
        &[0, 1],
        1..1,
    )
}

fn a_slice_of_choices_is_routed_with_no_tokens_output(device: &Device) -> Result<()> {
    const TOKENS: usize = 900;
    let wide = random_ids(TOKENS * 7, 40);
    let ids = Vec::from_iter(wide.chunks(7).flat_map(|token| &token[1..4]).copied());
    for dtype in [I32, I64] {
        let choices = upload_ids(device, &wide, dtype, [TOKENS, 7])?;
        let choices = choices.view().slice_cols(1..4)?;
        check(choices, &ids, 0..40)?;

        let mut offsets = Tensor::zeros(device, I32, [30])?;
        let mut rows = Tensor::zeros(device, I32, [TOKENS, 3])?;
        route_into(
            &device.default_stream(),
            choices,
            5,
            &mut offsets,
            &mut rows,
            None,
        )?;
        assert_eq!(
            [offsets.to_vec::<i32>()?, rows.to_vec()?],
            expected(&ids, 3, 5..35)[..2]
        );
    }
    Ok(())
}

fn each_fault_is_named(device: &Device) -> Result<()> {
    type Argument<'a> = (DType, &'a [usize]);
    let good: [Argument; 4] = [(I64, &[4, 2]), (I32, &[3]), (I32, &[4, 2]), (I32, &[8])];
    let call = |arguments: [Argument; 4], first_expert| {
        let [choices, offsets, rows, tokens] =
            arguments.map(|(dtype, shape)| Tensor::zeros(device, dtype, shape));
        let (stream, mut tokens) = (device.default_stream(), tokens?);
        route_into(
            &stream,
            &choices?,
            first_expert,
            &mut offsets?,
            &mut rows?,
            Some(tokens.view_mut()),
        )
    };
    call(good, 0)?;
    assert_error(
        call(good, usize::MAX),
        InvalidArgument,
        &["route", "2³¹", "3 experts"],
    );
    let faults: [(usize, Argument, &[&str]); 6] = [
        (0, (F32, &[4, 2]), &["route", "`choices`", "i64", "f32"]),
        (1, (I64, &[3]), &["`offsets`", "i32", "i64"]),
        (1, (I32, &[3, 1]), &["`offsets`", "vector", "3×1"]),
        (2, (I64, &[4, 2]), &["`rows`", "i32", "i64"]),
        (2, (I32, &[2, 4]), &["`rows`", "4×2", "2×4"]),
        (3, (I32, &[4]), &["`tokens`", "vector of 8"]),
    ];
    for (index, argument, words) in faults {
        let mut arguments = good;
        arguments[index] = argument;
        assert_error(call(arguments, 0), InvalidArgument, words);
    }
    Ok(())
}
