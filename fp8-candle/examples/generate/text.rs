//! From a prompt to tokens, and where an answer ends.

use std::fs;
use std::path::Path;

use anyhow::{Context, Error, Result};
use serde_json::Value;
use tokenizers::Tokenizer;

/// What precedes and what follows a user's message: for Qwen and SmolLM2, and for Llama 3. Each
/// begins with a token that only its own family has.
const CHATS: [[&str; 3]; 2] = [
    [
        "<|im_start|>",
        "user\n",
        "<|im_end|>\n<|im_start|>assistant\n",
    ],
    [
        "<|start_header_id|>",
        "user<|end_header_id|>\n\n",
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    ],
];

pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    let file = folder.join("tokenizer.json");
    let tokenizer = Tokenizer::from_file(&file).map_err(Error::msg);
    tokenizer.with_context(|| format!("cannot read {}", file.display()))
}

/// The tokens of `text`, after any that the model wants at the start.
pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let encoding = tokenizer.encode(text, true).map_err(Error::msg)?;
    Ok(encoding.get_ids().to_vec())
}

/// `prompt` as a user's turn in a chat, or as it is for a model with no known chat format.
pub fn chat(tokenizer: &Tokenizer, prompt: &str) -> String {
    let is_known = |[start, ..]: &[&str; 3]| tokenizer.token_to_id(start).is_some();
    match CHATS.into_iter().find(is_known) {
        Some([start, role, end]) => format!("{start}{role}{prompt}{end}"),
        None => prompt.to_owned(),
    }
}

/// The config's `eos_token_id`, which is one id or a list.
pub fn end_tokens(folder: &Path) -> Result<Vec<u32>> {
    let mut config: Value = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
    Ok(match config["eos_token_id"].take() {
        Value::Null => Vec::new(),
        ids @ Value::Array(_) => serde_json::from_value(ids)?,
        id => vec![serde_json::from_value(id)?],
    })
}
