//! A Llama decoder with no framework. On a GPU, each token is one launch of a CUDA graph.
//!
//! Start at `Step::queue`, which is the whole model. `model.rs` loads the weights, and `attention`
//! has the one kernel that is not the library's.

mod attention;
mod model;

use anyhow::{Result, ensure};
use fp8_ops::{
    DType, Graph, MatmulOptions, Overflow, Source, Stream, Tensor, Workspace, cast_into,
};

use attention::Attention;
#[cfg(feature = "cuda")]
pub use attention::gpu::open_stream;
pub use model::{Block, Config, Model};

/// A model, and the one text that it has read so far.
pub struct Decoder {
    /// The CPU has no graphs.
    graph: Option<Graph>,
    step: Step,
    stream: Stream,
    position: usize,
    context: usize,
}

impl Decoder {
    /// Makes room for `context` tokens, and records the step.
    pub fn new(model: Model, stream: Stream, context: usize) -> Result<Self> {
        let mut step = Step::new(model, &stream, context)?;
        stream.device().warm_up()?;
        let graph = match stream.device().is_cpu() {
            true => None,
            false => Some(stream.capture(|stream| step.queue(stream))?),
        };
        Ok(Self {
            graph,
            step,
            stream,
            position: 0,
            context,
        })
    }

    pub fn config(&self) -> &Config {
        &self.step.model.config
    }

    /// Reads one more token.
    pub fn read(&mut self, token: u32) -> Result<()> {
        let (context, vocabulary) = (self.context, self.step.logits.len());
        ensure!(
            self.position < context,
            "the context of {context} tokens is full"
        );
        ensure!(
            (token as usize) < vocabulary,
            "there is no token {token} among {vocabulary}"
        );

        // A graph replays with the same addresses, so what changes must be in a tensor.
        let input = [token as i32, self.position as i32];
        self.step.input.copy_from_slice(&input)?;
        self.position += 1;
        match &self.graph {
            Some(graph) => Ok(graph.launch(&self.stream)?),
            None => self.stream.check_capture(|stream| self.step.queue(stream)),
        }
    }

    /// The logits of the token that comes next. It waits for the step.
    pub fn logits(&self) -> Result<Vec<f32>> {
        Ok(self.step.logits.to_vec()?)
    }
}

/// All that a step reads and writes. With one token the activations are tiny, so they stay in f32.
struct Step {
    model: Model,
    attention: Box<dyn Attention>,
    /// The token and its position.
    input: Tensor,
    /// The residual stream.
    x: Tensor,
    qkv: Tensor,
    attended: Tensor,
    gate_up: Tensor,
    logits: Tensor,
    workspace: Workspace,
}

impl Step {
    /// Queues the work of one token. Each layer quantizes its own input, in the same kernel as the
    /// norm or the activation before it.
    fn queue(&mut self, stream: &Stream) -> Result<()> {
        let (model, config) = (&self.model, &self.model.config);
        let (x, qkv, attended) = (&mut self.x, &mut self.qkv, &mut self.attended);
        let (input, workspace) = (self.input.view(), &mut self.workspace);
        let (token, position) = (input.slice_cols(..1)?, input.slice_cols(1..)?);
        let write = &MatmulOptions::new(DType::F32);
        let add = &write.add_to_output(true);

        let embedded = Source::gather(model.embedding(), token);
        cast_into(stream, embedded, Overflow::default(), &mut *x)?;
        for (index, block) in model.blocks.iter().enumerate() {
            let normed = config.norm(x, &block.attention_norm);
            (block.qkv).forward_into(stream, normed, write, &mut *qkv, workspace)?;
            (self.attention).queue(stream, index, qkv, position, attended)?;
            (block.out).forward_into(stream, &*attended, add, &mut *x, workspace)?;

            let normed = config.norm(x, &block.mlp_norm);
            (block.gate_up).forward_into(stream, normed, write, &mut self.gate_up, workspace)?;
            let (gate, up) = (self.gate_up.view_mut()).split_at_col(config.intermediate_size)?;
            let activated = Source::silu_mul(&gate, &up);
            (block.down).forward_into(stream, activated, add, &mut *x, workspace)?;
        }
        let normed = config.norm(x, &model.norm);
        (model.head).forward_into(stream, normed, write, &mut self.logits, workspace)?;
        Ok(())
    }

    fn new(model: Model, stream: &Stream, context: usize) -> Result<Self> {
        let (device, config) = (stream.device(), &model.config);
        let row = |width| Tensor::zeros(device, DType::F32, [1, width]);
        let [heads, kv_heads, size] = config.heads();

        // The layers run one at a time, so they share the workspace that the neediest asks for.
        let options = MatmulOptions::new(DType::F32);
        let mut bytes = model.head.workspace_size_for_rows(1, &options)?;
        for layer in model.blocks.iter().flat_map(Block::layers) {
            for options in [options, options.add_to_output(true)] {
                bytes = bytes.max(layer.workspace_size_for_rows(1, &options)?);
            }
        }
        Ok(Self {
            attention: attention::new(stream, config, context)?,
            input: Tensor::zeros(device, DType::I32, [2])?,
            x: row(config.hidden_size)?,
            qkv: row((heads + 2 * kv_heads) * size)?,
            attended: row(heads * size)?,
            gate_up: row(2 * config.intermediate_size)?,
            logits: row(config.vocab_size)?,
            workspace: Workspace::new(device, bytes)?,
            model,
        })
    }
}
