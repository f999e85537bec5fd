//! The recipes that have names.

use std::str::FromStr;

use fp8_core::plumbing::error;
use fp8_core::{Error, Format, Granularity, Result};

use super::{Cast, Recipe, RecipeBuilder};
use crate::ScaleRule;

impl Recipe {
    /// One scale for each tensor. X and W are E4M3, and G is E5M2. This is the default.
    pub fn tensorwise() -> Self {
        Self::builder().assemble()
    }

    /// E4M3, with a power-of-two scale for each row of each operand, as its product takes it.
    pub fn rowwise() -> Self {
        Self::with_rows().assemble()
    }

    /// As [`rowwise`](Self::rowwise), but the weight's gradient is not quantized, and W has one
    /// scale in the input's gradient.
    pub fn rowwise_with_gw_hp() -> Self {
        Self::with_rows()
            .weight_for_grad_input(power_of_two(Granularity::PerTensor))
            .quantize_grad_weight(false)
            .assemble()
    }

    /// E4M3, with X and G in 1×128 blocks along the contracted axis, and W in 128×128 blocks.
    pub fn blockwise() -> Self {
        let by_128 = Cast::dynamic(Format::E4M3, Granularity::Group1x128);
        Self::builder()
            .input(by_128)
            .weight(Cast::dynamic(Format::E4M3, Granularity::Block128x128))
            .grad_output(by_128)
            .assemble()
    }

    /// Starts a custom recipe from [`tensorwise`](Self::tensorwise).
    pub fn builder() -> RecipeBuilder {
        RecipeBuilder::new()
    }

    fn with_rows() -> RecipeBuilder {
        let rows = power_of_two(Granularity::PerRow);
        Self::builder().input(rows).weight(rows).grad_output(rows)
    }
}

fn power_of_two(granularity: Granularity) -> Cast {
    Cast::dynamic(Format::E4M3, granularity).rule(ScaleRule::new().power_of_two(true))
}

impl Default for Recipe {
    fn default() -> Self {
        Self::tensorwise()
    }
}

impl FromStr for Recipe {
    type Err = Error;

    /// The recipe whose constructor has this name.
    fn from_str(name: &str) -> Result<Self> {
        match name {
            "tensorwise" => Ok(Self::tensorwise()),
            "rowwise" => Ok(Self::rowwise()),
            "rowwise_with_gw_hp" => Ok(Self::rowwise_with_gw_hp()),
            "blockwise" => Ok(Self::blockwise()),
            "unquantized" => Ok(Self::unquantized()),
            _ => Err(error!(
                InvalidArgument,
                "Recipe" => "the name must be tensorwise, rowwise, rowwise_with_gw_hp, blockwise \
                 or unquantized, but it is {name:?}"
            )),
        }
    }
}
