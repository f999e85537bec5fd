//! Generates text with Llama, Qwen3 or Qwen3-MoE, from a folder that `fp8 quantize` wrote.
//!
//! `model/layers.rs` has all that concerns FP8.

mod gpu;
mod model;
mod text;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use tokenizers::Tokenizer;

use model::{Model, Options};

const USAGE: &str = "\
usage: generate FOLDER [OPTIONS] [--prompt TEXT]
       generate FOLDER [OPTIONS] --text FILE --compare OTHER [--other-on-cpu]

The first form answers the prompt. The second reads FILE with both models, and compares their logits.

  --tokens N   the most tokens to write (100), or to read from FILE (1024)
  --cpu        run on the CPU, where FP8 is emulated
  --dtype D    f32, f16 or bf16, for all that is not FP8 (bf16, or f32 on the CPU)
  --quantize   quantize FOLDER as it loads, if it is not FP8 yet";

fn main() -> Result<()> {
    let mut args = pico_args::Arguments::from_env();
    let [is_on_cpu, is_other_on_cpu, quantize] =
        ["--cpu", "--other-on-cpu", "--quantize"].map(|flag| args.contains(flag));
    let dtype: Option<DType> = args.opt_value_from_str("--dtype")?;
    let limit: Option<usize> = args.opt_value_from_str("--tokens")?;
    let prompt: Option<String> = args.opt_value_from_str("--prompt")?;
    let other: Option<PathBuf> = args.opt_value_from_str("--compare")?;
    let file: Option<PathBuf> = args.opt_value_from_str("--text")?;
    let folder: PathBuf = args.free_from_str().ok().context(USAGE)?;
    ensure!(
        args.finish().is_empty()
            && folder.as_os_str() != "--help"
            && other.is_some() == file.is_some(),
        USAGE
    );

    let device = if is_on_cpu { Device::Cpu } else { gpu::open()? };
    let open = |folder: &Path, device: &Device, capacity, quantize| {
        let options = Options {
            device: device.clone(),
            dtype: dtype.unwrap_or(device.bf16_default_to_f32()),
            capacity,
            quantize,
        };
        Model::open(folder, &options)
    };
    let tokenizer = text::tokenizer(&folder)?;
    if let Some((other, file)) = other.zip(file) {
        let text = fs::read_to_string(&file).with_context(|| file.display().to_string())?;
        let mut tokens = text::encode(&tokenizer, &text)?;
        tokens.truncate(limit.unwrap_or(1024));
        let count = tokens.len();
        let other_device = match is_other_on_cpu {
            true => &Device::Cpu,
            false => &device,
        };
        let logits = open(&folder, &device, count, quantize)?.read(&tokens, count)?;
        let expected = open(&other, other_device, count, false)?.read(&tokens, count)?;
        return compare(&logits, &expected.to_device(&device)?);
    }

    let prompt = prompt.as_deref().unwrap_or("Why is the sky blue?");
    let prompt = text::encode(&tokenizer, &text::chat(&tokenizer, prompt))?;
    let (limit, ends) = (limit.unwrap_or(100), text::end_tokens(&folder)?);
    let mut model = open(&folder, &device, prompt.len() + limit, quantize)?;
    answer(&mut model, &tokenizer, &prompt, limit, &ends)
}

/// Prints the most likely tokens one by one, until one of `ends` or the `limit`, and then the speed.
fn answer(
    model: &mut Model,
    tokenizer: &Tokenizer,
    prompt: &[u32],
    limit: usize,
    ends: &[u32],
) -> Result<()> {
    // A GPU loads each kernel at its first use, which is no part of the speed.
    if model.device().is_cuda() {
        model.predict(prompt)?;
        model.forget();
        model.predict(&prompt[..1])?;
        model.forget();
    }

    let start = Instant::now();
    let mut token = model.predict(prompt)?;
    let (prefill, start) = (start.elapsed(), Instant::now());
    let (mut decoder, mut written) = (tokenizer.decode_stream(true), 0);
    while written < limit && !ends.contains(&token) {
        let piece = decoder.step(token).map_err(Error::msg)?;
        print!("{}", piece.unwrap_or_default());
        io::stdout().flush()?;
        token = model.predict(&[token])?;
        written += 1;
    }
    println!();
    eprintln!(
        "Read {} tokens in {prefill:.2?}, and wrote {written} at {:.1} tokens a second",
        prompt.len(),
        written as f64 / start.elapsed().as_secs_f64()
    );
    Ok(())
}

fn compare(logits: &Tensor, expected: &Tensor) -> Result<()> {
    let agrees = logits.argmax(D::Minus1)?.eq(&expected.argmax(D::Minus1)?)?;
    let count = agrees.dim(0)?;
    let same: u32 = agrees.to_dtype(DType::U32)?.sum_all()?.to_scalar()?;
    let percent = 100.0 * same as f64 / count as f64;
    println!("The top token agrees at {same} of {count} positions: {percent:.1}%");
    let power = |x: &Tensor| x.sqr()?.sum(1)?.sum_all()?.to_scalar::<f32>();
    let sqnr = 10.0 * (power(expected)? / power(&(logits - expected)?)?).log10();
    println!("The logits agree to {sqnr:.1} dB");
    Ok(())
}
