//! How recipes print, and which ones the builder refuses.

use fp8_ops::ErrorKind::InvalidArgument;
use fp8_ops::Format::{E4M3, E4M3Fnuz, E5M2};
use fp8_ops::Granularity::{Block128x128, FirstAxis, Group1x128, Group128x1, PerRow, PerTensor};
use fp8_ops::linear::{Cast, Recipe};
use fp8_ops::{DType, Device, Result, ScaleRule};
use fp8_tests::assert_error;

use super::{Step, recipe};

#[test]
fn a_layer_prints_its_casts() -> Result<()> {
    let step = Step::new(&Device::cpu(), DType::F32, &[1], [32, 16]);
    assert_eq!(
        step.layer(Recipe::default(), true)?.to_string(),
        "Linear(16 → 32, bias, i:dyn_ten_e4m3,w:dyn_ten_e4m3,go:dyn_ten_e5m2)"
    );
    let rows = "i:dyn_axs_e4m3,w:dyn_axs_e4m3,go:dyn_axs_e4m3";
    let with_gw_hp = format!("{rows},i_gw:dis,w_gi:dyn_ten_e4m3,go_gw:dis");
    for (name, casts) in [
        ("rowwise", rows),
        ("rowwise_with_gw_hp", &with_gw_hp),
        ("blockwise", "i:dyn_grp_e4m3,w:dyn_blk_e4m3,go:dyn_grp_e4m3"),
        ("unquantized", "i:dis,w:dis,go:dis"),
    ] {
        assert_eq!(recipe(name).to_string(), casts);
    }
    Ok(())
}

#[test]
fn an_unknown_name_lists_the_known_ones() {
    let words = ["\"columnwise\"", "rowwise_with_gw_hp"];
    assert_error("columnwise".parse::<Recipe>(), InvalidArgument, &words);
}

#[test]
fn the_builder_names_the_cast_at_fault() {
    let (new, e4m3) = (Recipe::builder, |blocks| Cast::dynamic(E4M3, blocks));
    let across = "along the contracted axis";
    let excessive_margin = e4m3(PerRow).rule(ScaleRule::new().margin(65));
    for (builder, words) in [
        (new().input(e4m3(FirstAxis)), ["`input`", across]),
        (new().weight(e4m3(Group128x1)), ["`weight`", across]),
        (
            new().grad_output_for_grad_weight(e4m3(FirstAxis)),
            ["`grad_output_for_grad_weight`", across],
        ),
        (
            new().weight(Cast::dynamic(E4M3Fnuz, PerTensor)),
            ["`weight`", "E4M3FNUZ"],
        ),
        (
            new().weight(e4m3(Block128x128)),
            ["`input` is scaled per tensor", "`weight` per 128×128"],
        ),
        (
            new().input(e4m3(Group1x128)).weight(e4m3(Block128x128)),
            ["`grad_output` is scaled per tensor", "`weight`"],
        ),
        (new().grad_output(excessive_margin), ["`grad_output`", "65"]),
        (
            new().grad_output(Cast::delayed(E5M2, 0)),
            ["`grad_output`", "at least 1 step"],
        ),
        (
            new().input_for_grad_weight(Cast::delayed(E4M3, 4)),
            ["`input_for_grad_weight`", "one history"],
        ),
    ] {
        assert_error(builder.build(), InvalidArgument, &words);
    }
}
