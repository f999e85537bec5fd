//! The conversion of models.

use fp8_ops::linear::{Linear, Model, Recipe, Visitor, convert};
use fp8_ops::{DType, Device, Result};
use fp8_tests::{download, on_each_device, sqnr};

use super::{Step, assert_same_bits};

on_each_device!(
    a_root_layer_converts_and_keeps_its_settings,
    a_filter_skips_by_name_or_by_size,
);

struct Block {
    lin1: Linear,
    lin2: Linear,
    nested: Vec<Block>,
}

impl Model for Block {
    fn visit(&mut self, visitor: &mut Visitor) -> Result<()> {
        visitor.child("lin1", &mut self.lin1)?;
        visitor.child("lin2", &mut self.lin2)?;
        visitor.child("nested", &mut self.nested)
    }
}

fn a_root_layer_converts_and_keeps_its_settings(device: &Device) -> Result<()> {
    let step = Step::new(device, DType::F32, &[8], [3, 3]);
    let layer = step.layer(Recipe::unquantized(), true)?;
    let mut layer = layer.compute_dtype(DType::BF16)?;
    assert_eq!(convert(&mut layer, Recipe::rowwise(), |_, _| true)?, [""]);

    assert_eq!(layer.recipe(), Recipe::rowwise());
    assert_same_bits(layer.weight(), &step.weight, "weight");
    assert_same_bits(layer.bias().expect("it had one"), &step.bias, "bias");
    let y = layer.infer(&step.x)?;
    assert_eq!(y.dtype(), DType::BF16);
    assert!(sqnr(&step.oracle(true)[0], &download(&y)) >= 18.0);
    Ok(())
}

fn a_filter_skips_by_name_or_by_size(device: &Device) -> Result<()> {
    let layer =
        |sizes| Step::new(device, DType::F32, &[1], sizes).layer(Recipe::unquantized(), false);
    let block = |sizes, nested| -> Result<Block> {
        Ok(Block {
            lin1: layer(sizes)?,
            lin2: layer([32, 32])?,
            nested,
        })
    };
    let inner = vec![block([32, 3], vec![])?];
    let mut model = vec![block([32, 32], vec![])?, block([32, 32], inner)?];

    let converted = convert(&mut model, Recipe::tensorwise(), |name, layer| {
        name != "0.lin2" && layer.weight().cols() >= 16
    })?;
    assert_eq!(converted, ["0.lin1", "1.lin1", "1.lin2", "1.nested.0.lin2"]);
    let mut skipped = Vec::new();
    model.for_each_linear(&mut |name, layer| {
        if layer.recipe() != Recipe::tensorwise() {
            skipped.push(name.to_owned());
        }
        Ok(())
    })?;
    assert_eq!(skipped, ["0.lin2", "1.nested.0.lin1"]);
    Ok(())
}
