//! Experts, stacked or apart, as the operand of a grouped GEMM.

use fp8_checkpoint::{Activations, Experts, Layer, fuse_experts, load_experts};
use fp8_ops::{Activation, Format, Granularity, Tensor};
use safetensors::Dtype;
use serde_json::json;

use crate::fixture::*;

const STACK: &str = "mlp.experts.gate_up_proj";

/// The real values of all experts, from their codes and their grids of scales.
pub fn real(experts: &Experts) -> Vec<f32> {
    let ([_, rows, cols], [_, down, across]) = (
        *experts.codes.shape().first_chunk().unwrap(),
        *experts.scales.shape().first_chunk().unwrap(),
    );
    let [height, width] = experts.granularity.block_extent();
    let scales = experts.scales.to_vec::<f32>().unwrap();
    let value = |(i, code): (usize, u8)| {
        let (expert, row, col) = (i / cols / rows, i / cols % rows, i % cols);
        let place =
            (expert * down + row / height.unwrap_or(rows)) * across + col / width.unwrap_or(cols);
        Format::E4M3.decode(code) * scales[place]
    };
    experts
        .codes
        .to_vec()
        .unwrap()
        .into_iter()
        .enumerate()
        .map(value)
        .collect()
}

/// Two stacked matrices of `stored`, whose scales cover `block`, in the order of the file.
fn stored_values(stored: [usize; 2], block: [usize; 2], is_shared: bool) -> Vec<f32> {
    let [down, across] = [0, 1].map(|axis| stored[axis].div_ceil(block[axis]));
    let value = |i: usize| {
        let (expert, row, col) = (
            i / stored[1] / stored[0],
            i / stored[1] % stored[0],
            i % stored[1],
        );
        let place = (expert * down + row / block[0]) * across + col / block[1];
        Format::E4M3.decode(code(i)) * scale(if is_shared { 0 } else { place })
    };
    (0..2 * stored[0] * stored[1]).map(value).collect()
}

#[test]
fn stacks_decode_whichever_way_they_lie() {
    let (blocks, tensor) = (
        json!({"quant_method": "fp8", "weight_block_size": [128, 128]}),
        json!({"quant_method": "fp8"}),
    );
    let rows = json!({"quant_method": "fbgemm_fp8"});
    let stored = [130, 300];
    // The input is as wide as the hidden state, so a hidden size of 130 means `[E, K, N]`.
    for (config, hidden, suffix, scales, block) in [
        (&blocks, 300, "_scale_inv", &[2, 2, 3][..], [128, 128]),
        (&blocks, 130, "_scale_inv", &[2, 2, 3], [128, 128]),
        (&rows, 300, "_scale", &[2, 130, 1], [1, 300]),
        (&rows, 130, "_scale", &[2, 1, 300], [130, 1]),
        (&tensor, 300, "_scale_inv", &[2, 2, 1], [65, 300]),
        (&tensor, 300, "_scale", &[2], stored),
        (&tensor, 130, "_weight_scale", &[], stored),
    ] {
        let mut model = Model::new(config.clone()).fp8(STACK, &[2, 130, 300]);
        model.config["hidden_size"] = json!(hidden);
        let saved = model
            .floats(&format!("{STACK}{suffix}"), Dtype::F32, scales, scale)
            .save();
        let mut wanted = stored_values(stored, block, scales.is_empty());
        assert_eq!(
            saved.dequantized("src"),
            [(STACK.to_owned(), wanted.clone())].into()
        );

        let model = saved.open();
        assert!(model.stack_names().eq([STACK]) && model.layer_names().next().is_none());
        let experts = fuse_experts(&[&model.experts(STACK).unwrap()], &CPU).unwrap();
        if hidden == 130 {
            let place = |i: usize| i / 39000 * 39000 + i % 130 * 300 + i % 39000 / 130;
            wanted = (0..wanted.len()).map(|i| wanted[place(i)]).collect();
        }
        assert_eq!(experts.batch().unwrap().shape(), [2, 430 - hidden, hidden]);
        assert_eq!(real(&experts), wanted);
        assert!(
            saved
                .run("inspect src")
                .contains(&format!("2×{}×{hidden}", 430 - hidden))
        );
    }
}

#[test]
fn a_square_stack_lies_as_its_architecture_has_it() {
    for (model_type, second) in [("gpt_oss", 2), ("granitemoe", 1)] {
        let mut model = Model::new(compressed_tensors("tensor")).fp8("experts.weight", &[1, 2, 2]);
        model.config["model_type"] = json!(model_type);
        let saved = model
            .floats("experts.weight_scale", Dtype::F32, &[], scale)
            .save();
        let loaded = fuse_experts(&[&saved.open().experts("experts").unwrap()], &CPU).unwrap();
        assert_eq!(loaded.codes.to_vec::<u8>().unwrap()[1], code(second));
    }
}

#[test]
fn experts_that_lie_apart_are_fused_and_stacked() {
    let mut model = Model::new(json!({"quant_method": "fp8", "activation_scheme": "static"}));
    // Eleven, so that the order of their names is not that of their numbers.
    for (expert, part) in (0..11).flat_map(|expert| [(expert, 0), (expert, 1)]) {
        let name = format!("experts.{expert}.{}", ["gate", "up"][part]);
        model = model
            .codes(&name, [2, 8])
            .floats(&format!("{name}.weight_scale"), Dtype::F32, &[], |_| {
                (2 * expert + part + 1) as f32
            })
            .floats(&format!("{name}.input_scale"), Dtype::F32, &[], |_| {
                (11 - expert) as f32
            });
    }
    let saved = model
        .clone()
        .floats("experts.10.up.bias", Dtype::F32, &[2], |_| 5.0)
        .save();
    let opened = saved.open();
    let [gate, up] =
        ["gate", "up"].map(|name| opened.experts(&format!("experts.*.{name}")).unwrap());
    let last = fuse_experts(&[&gate[9..], &up[9..]], &CPU).unwrap();
    assert_eq!(
        (last.granularity, last.activations),
        (Granularity::PerRow, Activations::Static(2.0))
    );
    assert_eq!(
        last.scales.to_vec::<f32>().unwrap(),
        [19.0, 19.0, 20.0, 20.0, 21.0, 21.0, 22.0, 22.0]
    );
    assert_eq!(
        last.bias.unwrap().to_vec::<f32>().unwrap(),
        [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 5.0, 5.0]
    );

    model
        .tensors
        .retain(|name, _| !name.starts_with("experts.3."));
    let narrow = [gate[0].clone(), gate[1].slice_cols(0..4).unwrap()];
    for (error, cause) in [
        (
            fuse_experts(&[&gate, &up[1..]], &CPU).unwrap_err(),
            "have [11, 10] experts",
        ),
        (fuse_experts(&[], &CPU).unwrap_err(), "at least one"),
        (
            fuse_experts(&[&narrow], &CPU).unwrap_err(),
            "expert 1, `experts.1.gate`",
        ),
        (opened.experts("experts.0.up").unwrap_err(), "put `*`"),
        (
            model.save().open().experts("experts.*.up").unwrap_err(),
            "no tensor `experts.3.up.weight`",
        ),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_stack_is_sharded_by_its_gate_and_its_up_projection() {
    let down = "mlp.experts.down_proj";
    let mut model = Model::new(json!({"quant_method": "fbgemm_fp8"}));
    for (name, shape) in [(STACK, [2, 64, 16]), (down, [2, 16, 32])] {
        let scales = [2, shape[1], 1];
        model =
            (model.fp8(name, &shape)).floats(&format!("{name}_scale"), Dtype::F32, &scales, scale);
    }
    let saved = model.save();
    let opened = saved.open();
    let [stack, down] = [STACK, down].map(|name| opened.experts(name).unwrap());
    let rows = |rows: std::ops::Range<usize>| {
        Vec::from_iter(
            stack
                .iter()
                .map(|view| view.slice_rows(rows.clone()).unwrap()),
        )
    };
    let down = Vec::from_iter(down.iter().map(|view| view.shard_cols(0, 2).unwrap()));
    let load = |gate_up: &[&[Layer]]| load_experts(gate_up, &down, Activation::Silu, &CPU);

    let layer = load(&[&rows(0..16), &rows(32..48)]).unwrap();
    assert_eq!(
        layer.gate_up().codes().to_vec::<u8>().unwrap()[16 * 16],
        code(32 * 16)
    );
    // Each of these has the 32 rows that the down projection asks for.
    for (outcome, cause) in [
        (load(&[&rows(0..32)]), "shard both"),
        (load(&[&rows(0..24), &rows(32..40)]), "is [24, 16]"),
        (
            load(&[&rows(0..16), &rows(32..40), &rows(40..48)]),
            "3 projections",
        ),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_layer_of_experts_loads_and_runs() {
    // Each up projection starts inside a block.
    let [hidden, inner] = [128, 64];
    let mut model = Model::new(compressed_tensors("block"));
    for expert in 0..2 {
        model = model
            .layer(&format!("experts.{expert}.gate"), [inner, hidden], &[1, 1])
            .layer(&format!("experts.{expert}.up"), [inner, hidden], &[1, 1])
            .layer(&format!("experts.{expert}.down"), [hidden, inner], &[1, 1]);
    }
    let saved = model.save();
    let opened = saved.open();
    let [gate, up, down] =
        ["gate", "up", "down"].map(|name| opened.experts(&format!("experts.*.{name}")).unwrap());
    let layer = load_experts(&[&gate, &up], &down, Activation::Silu, &CPU).unwrap();

    // This token picks out the first column of the gate and of the up projection.
    let mut token = vec![0.0_f32; hidden];
    token[0] = 1.0;
    let x = Tensor::from_slice(&CPU, &token, [1, hidden]).unwrap();
    let choices = Tensor::from_slice(&CPU, &[1], [1, 1]).unwrap();
    let weights = Tensor::from_slice(&CPU, &[0.5_f32], [1, 1]).unwrap();
    let found: Vec<f32> = (layer.forward(&x, &choices, &weights).unwrap().to_vec()).unwrap();
    let column = expected([inner, hidden], [128, 128])
        .into_iter()
        .step_by(hidden);
    let gated: Vec<_> = column.map(|z| z * z / (1.0 + (-z).exp())).collect();
    let (mut signal, mut noise) = (0.0, 0.0);
    for (row, found) in expected([hidden, inner], [128, 128])
        .chunks(inner)
        .zip(found)
    {
        let wanted = 0.5 * row.iter().zip(&gated).map(|(w, z)| w * z).sum::<f32>();
        (signal, noise) = (signal + wanted.powi(2), noise + (found - wanted).powi(2));
    }
    assert!(noise < signal * 0.05_f32.powi(2), "{noise} of {signal}");

    let error = load_experts(&[&gate], &down, Activation::Silu, &CPU).unwrap_err();
    assert!(error.to_string().contains("`experts.0.down`"), "{error}");
}
