//! Answers a prompt with a Llama model, from a folder that `fp8 quantize` wrote.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use fp8_decoder::{Decoder, Model};
use fp8_ops::Device;
use tokenizers::Tokenizer;

const USAGE: &str = "usage: fp8-decoder FOLDER [--prompt TEXT] [--tokens N] [--cpu]";
const PROMPT: &str = "Why is the sky blue?";

fn main() -> Result<()> {
    let mut args = pico_args::Arguments::from_env();
    if args.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return Ok(());
    }
    let on_cpu = args.contains("--cpu");
    let prompt: Option<String> = args.opt_value_from_str("--prompt")?;
    let limit: usize = args.opt_value_from_str("--tokens")?.unwrap_or(50);
    let folder: PathBuf = args.free_from_str().ok().context(USAGE)?;
    ensure!(args.finish().is_empty(), USAGE);

    let stream = match on_cpu {
        #[cfg(feature = "cuda")]
        false => fp8_decoder::open_stream(0).context("cannot open a GPU; `--cpu` needs none")?,
        _ => Device::cpu().default_stream(),
    };
    let device = stream.device().clone();
    let model = Model::load(&folder, &device)?;
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).map_err(Error::msg);
    let tokenizer = tokenizer.context("cannot read tokenizer.json")?;
    let prompt = encode(&tokenizer, prompt.as_deref().unwrap_or(PROMPT))?;

    let mut decoder = Decoder::new(model, stream, prompt.len().saturating_add(limit))?;
    // An engine would read the prompt in one pass: the same layers take any number of rows.
    prompt.iter().try_for_each(|&token| decoder.read(token))?;

    let (mut text, start, mut count) = (tokenizer.decode_stream(true), Instant::now(), 0);
    while count < limit {
        let token = top_token(&decoder.logits()?);
        if decoder.config().is_end(token) {
            break;
        }
        decoder.read(token)?;
        if let Some(piece) = text.step(token).map_err(Error::msg)? {
            write!(io::stdout(), "{piece}")?;
            io::stdout().flush()?;
        }
        count += 1;
    }
    println!();
    let rate = count as f64 / start.elapsed().as_secs_f64();
    let name = device.name();
    eprintln!("{count} tokens on the {name}, at {rate:.1} a second");
    Ok(())
}

/// A model that knows ChatML, as SmolLM2 does, gets the prompt as a question. Any other continues it.
fn encode(tokenizer: &Tokenizer, prompt: &str) -> Result<Vec<u32>> {
    let text = match tokenizer.token_to_id("<|im_start|>") {
        Some(_) => format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"),
        None => prompt.to_owned(),
    };
    let encoding = tokenizer.encode(text, true).map_err(Error::msg)?;
    ensure!(!encoding.is_empty(), "the prompt is empty");
    Ok(encoding.get_ids().to_vec())
}

fn top_token(logits: &[f32]) -> u32 {
    let top = (0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1));
    top.map_or(0, |(token, _)| token)
}
