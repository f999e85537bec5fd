//! Generates text with SmolLM2-135M-Instruct, from a folder that `fp8 quantize` wrote.

mod llama;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use candle_core::{D, Device, Tensor};
use tokenizers::Tokenizer;

use llama::Llama;

const USAGE: &str = "\
usage: generate FOLDER [--cpu] [--tokens N] [--prompt TEXT]
       generate FOLDER [--cpu] [--tokens N] --compare ORIGINAL --text FILE

The second form reads the first N tokens of FILE, and counts the positions at which FOLDER's top
token is that of the unquantized model in ORIGINAL.";

const END_OF_TURN: &str = "<|im_end|>";

fn main() -> Result<()> {
    let mut args = pico_args::Arguments::from_env();
    let device = match args.contains("--cpu") {
        true => Device::Cpu,
        false => Device::cuda_if_available(0)?,
    };
    let tokens: Option<usize> = args.opt_value_from_str("--tokens")?;
    let prompt: Option<String> = args.opt_value_from_str("--prompt")?;
    let original: Option<PathBuf> = args.opt_value_from_str("--compare")?;
    let text: Option<PathBuf> = args.opt_value_from_str("--text")?;
    let folder: PathBuf = args.free_from_str().ok().context(USAGE)?;
    ensure!(
        args.finish().is_empty() && original.is_some() == text.is_some(),
        USAGE
    );

    let load = |folder: &Path| Llama::load(folder, &device, device.bf16_default_to_f32());
    let mut model = load(&folder)?;
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).map_err(Error::msg);
    let tokenizer = tokenizer.context("cannot read tokenizer.json")?;
    if let Some((original, text)) = original.zip(text) {
        let text = fs::read_to_string(&text).with_context(|| text.display().to_string())?;
        let mut text = encode(&tokenizer, &text)?;
        text.truncate(tokens.unwrap_or(1024));
        return compare(&mut model, &mut load(&original)?, &text);
    }
    let prompt = prompt.as_deref().unwrap_or("Why is the sky blue?");
    answer(&mut model, &tokenizer, prompt, tokens.unwrap_or(100))
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let encoding = tokenizer.encode(text, false).map_err(Error::msg)?;
    Ok(encoding.get_ids().to_vec())
}

fn top_tokens(logits: &Tensor) -> Result<Vec<u32>> {
    Ok(logits.argmax(D::Minus1)?.to_vec1()?)
}

/// Prints the model's answer as it comes, always taking the top token.
fn answer(model: &mut Llama, tokenizer: &Tokenizer, prompt: &str, limit: usize) -> Result<()> {
    let chat = format!("<|im_start|>user\n{prompt}{END_OF_TURN}\n<|im_start|>assistant\n");
    let mut unread = encode(tokenizer, &chat)?;
    let mut decoder = tokenizer.decode_stream(true);
    for _ in 0..limit {
        let logits = model.read(&unread)?;
        unread = top_tokens(&logits.narrow(0, unread.len() - 1, 1)?)?;
        if tokenizer.token_to_id(END_OF_TURN) == Some(unread[0]) {
            break;
        }
        print!(
            "{}",
            decoder
                .step(unread[0])
                .map_err(Error::msg)?
                .unwrap_or_default()
        );
        io::stdout().flush()?;
    }
    println!();
    Ok(())
}

fn compare(model: &mut Llama, original: &mut Llama, text: &[u32]) -> Result<()> {
    ensure!(!text.is_empty(), "there are no tokens to compare");
    let (ours, theirs) = (
        top_tokens(&model.read(text)?)?,
        top_tokens(&original.read(text)?)?,
    );
    let same = ours.iter().zip(&theirs).filter(|(a, b)| a == b).count();
    let percent = 100.0 * same as f64 / text.len() as f64;
    println!(
        "The top token agrees at {same} of {} positions: {percent:.1}%",
        text.len()
    );
    Ok(())
}
