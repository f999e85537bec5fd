//! One mixture-of-experts layer in one graph, whose routing changes between replays.
//!
//! Without the feature `cuda`, the same layer runs on the CPU.

use fp8_ops::experts::FrozenExperts;
use fp8_ops::{Activation, DType, Device, Granularity, Result, Tensor, Workspace};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const TOKENS: usize = 200;
const EXPERTS: usize = 8;
/// The experts that each token goes to.
const CHOICES: usize = 2;
const HIDDEN: usize = 384;
const INNER: usize = 256;

fn main() -> Result<()> {
    let device = match cfg!(feature = "cuda") {
        true => Device::cuda(0)?,
        false => Device::cpu(),
    };
    let mut random = SmallRng::seed_from_u64(0);
    let mut uniform = |shape: &[usize], bound: f32| {
        let values = (0..shape.iter().product()).map(|_| random.random_range(-bound..bound));
        Tensor::from_slice(&device, &Vec::from_iter(values), shape)
    };

    let gate_up = uniform(&[EXPERTS, 2 * INNER, HIDDEN], 0.1)?;
    let down = uniform(&[EXPERTS, HIDDEN, INNER], 0.1)?;
    let blocks = Granularity::Block128x128;
    let layer = FrozenExperts::quantize(&gate_up, &down, blocks, Activation::Silu)?;

    // An engine's router would write the last two.
    let x = uniform(&[TOKENS, HIDDEN], 1.0)?;
    let weights = uniform(&[TOKENS, CHOICES], 1.0)?;
    let mut choices = Tensor::zeros(&device, DType::I32, [TOKENS, CHOICES])?;

    let mut out = Tensor::zeros(&device, DType::F32, [TOKENS, HIDDEN])?;
    let mut workspace = Workspace::new(&device, layer.workspace_size(TOKENS, CHOICES)?)?;
    let stream = device.default_stream();
    let graph = (!device.is_cpu()).then(|| {
        device.capture(|stream| {
            layer.forward_into(stream, &x, &choices, &weights, &mut out, &mut workspace)
        })
    });
    let graph = graph.transpose()?;

    // An id outside 0..EXPERTS is a choice that was dropped.
    for (name, ids) in [
        ("even", 0..8),
        ("all to one", 3..4),
        ("half dropped", -8..8),
    ] {
        let ids = (0..choices.len()).map(|_| random.random_range::<i32, _>(ids.clone()));
        choices.copy_from_slice(&Vec::from_iter(ids))?;
        match &graph {
            Some(graph) => graph.launch(&stream)?,
            None => {
                layer.forward_into(&stream, &x, &choices, &weights, &mut out, &mut workspace)?
            }
        }
        let values = out.to_vec::<f32>()?;
        assert_eq!(
            values,
            layer.forward(&x, &choices, &weights)?.to_vec::<f32>()?
        );
        println!(
            "{name:>12}: the first token starts with {:.3?}",
            &values[..4]
        );
    }
    Ok(())
}
