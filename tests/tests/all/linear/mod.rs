//! The linear layer: its recipes, its passes, its frozen forms, and the conversion of models.

mod accuracy;
mod bad_input;
mod capture;
mod checkpoint;
mod convert;
mod delayed;
mod frozen;
mod passes;
mod recipes;

use fp8_ops::linear::{Backward, Forward, Gradients, Keep, Linear, Recipe};
use fp8_ops::{DType, Device, Result, Stream, Tensor, TensorRef, Workspace};
use fp8_tests::{Random, download, oracle, upload};

const RECIPES: [&str; 4] = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise"];

fn recipe(name: &str) -> Recipe {
    name.parse().expect("the recipe exists")
}

/// The tensors of one training step, with normal values.
struct Step {
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    grad_output: Tensor,
}

impl Step {
    /// `leading` are all axes of the input except its last.
    fn new(device: &Device, dtype: DType, leading: &[usize], [n, k]: [usize; 2]) -> Self {
        let mut random = Random::new((leading.iter().sum::<usize>() + 31 * n + 977 * k) as u64);
        let mut normal =
            |shape: &[usize]| upload(device, &random.normal(shape.iter().product()), dtype, shape);
        Self {
            x: normal(&[leading, &[k]].concat()),
            weight: normal(&[n, k]),
            bias: normal(&[n]),
            grad_output: normal(&[leading, &[n]].concat()),
        }
    }

    fn layer(&self, recipe: Recipe, with_bias: bool) -> Result<Linear> {
        let device = self.x.device();
        let bias = with_bias.then(|| self.bias.to_device(device)).transpose()?;
        Linear::new(self.weight.to_device(device)?, bias, recipe)
    }

    /// The output, then the gradients of the input, the weight and the bias, in f64.
    fn oracle(&self, with_bias: bool) -> [Vec<f64>; 4] {
        let (m, n, k) = (self.x.rows(), self.weight.rows(), self.weight.cols());
        let [x, w, b, g] = [&self.x, &self.weight, &self.bias, &self.grad_output].map(download);
        let product = |a: &[f32], b: &[f32], sizes| -> Vec<f64> {
            let sums = oracle::product(a, b, sizes);
            sums.into_iter().map(|(sum, _)| sum).collect()
        };
        let mut y = product(&x, &w, [m, n, k]);
        if with_bias {
            (y.iter_mut().zip(b.iter().cycle())).for_each(|(y, &b)| *y += f64::from(b));
        }
        let gt = transposed(&g, [m, n]);
        [
            y,
            product(&g, &transposed(&w, [n, k]), [m, k, n]),
            product(&gt, &transposed(&x, [m, k]), [n, k, m]),
            product(&gt, &vec![1.0; m], [n, 1, m]),
        ]
    }

    /// Buffers for the output and the three gradients, full of NaN.
    fn blank_results(&self) -> [Tensor; 4] {
        [&self.grad_output, &self.x, &self.weight, &self.bias].map(|like| filled(like, f32::NAN))
    }
}

fn filled(like: &Tensor, value: f32) -> Tensor {
    let values = vec![value; like.len()];
    upload(like.device(), &values, like.dtype(), like.shape())
}

fn transposed(values: &[f32], [rows, cols]: [usize; 2]) -> Vec<f32> {
    (0..rows * cols)
        .map(|index| values[index % rows * cols + index / rows])
        .collect()
}

fn bits<'a>(tensor: impl Into<TensorRef<'a>>) -> Vec<u32> {
    download(tensor).into_iter().map(f32::to_bits).collect()
}

#[track_caller]
fn assert_same_bits<'a>(got: impl Into<TensorRef<'a>>, expected: &Tensor, what: &str) {
    let (got, expected) = (bits(got), bits(expected));
    assert_eq!(got.len(), expected.len(), "{what}");
    if let Some(at) = (0..got.len()).find(|&at| got[at] != expected[at]) {
        let [got, expected] = [got[at], expected[at]].map(f32::from_bits);
        panic!("{what}: element {at} is {got}, not {expected}");
    }
}

#[track_caller]
fn assert_same_gradients(got: &Gradients, expected: &Gradients, what: &str) {
    assert_same_bits(&got.input, &expected.input, &format!("{what}: input"));
    assert_same_bits(&got.weight, &expected.weight, &format!("{what}: weight"));
}

/// Runs `pass` in a workspace of exactly its size, and gives what it saved.
fn run_forward(stream: &Stream, pass: Forward, keep: Option<Keep>) -> Result<Tensor> {
    let size = keep.map_or(Ok(0), |keep| pass.saved_size(keep))?;
    let mut saved = Tensor::from_slice(stream.device(), &vec![0xFFu8; size], [size])?;
    let pass = match keep {
        Some(keep) => pass.save(keep, &mut saved),
        None => pass,
    };
    let mut workspace = Workspace::new(stream.device(), pass.workspace_size()?)?;
    pass.run(stream, &mut workspace)?;
    Ok(saved)
}

fn run_backward(stream: &Stream, pass: Backward) -> Result<()> {
    let mut workspace = Workspace::new(stream.device(), pass.workspace_size()?)?;
    pass.run(stream, &mut workspace)
}
