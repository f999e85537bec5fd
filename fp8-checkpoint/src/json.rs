//! JSON as Python writes it.
//!
//! Python writes a bare `Infinity` or `NaN`, which is not JSON, and integers of any length. So that a
//! config comes out as it went in, each number that would be changed or refused is held as a marked
//! string until the config is printed.

use std::fs;
use std::path::Path;

use serde_json::{Number, Value};

use crate::Result;
use crate::error::{Context, ensure};

pub const CONFIG_LIMIT: u64 = 16 << 20;
/// The start of a marked string, as a value and as it is printed.
const MARK: [&str; 2] = ["\0number:", r#""\u0000number:"#];

/// Reads a JSON object of at most `limit` bytes, or `None` if there is no such file.
pub fn read_json(path: &Path, limit: u64) -> Result<Option<Value>> {
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    let read = || {
        let size = regular_size(path)?;
        ensure!(
            size <= limit,
            "it has {size} bytes, and the limit is {limit}"
        );
        parse(&fs::read(path).about("cannot read it")?).map(Some)
    };
    read().in_file(path)
}

/// Asked before a file is opened, because opening a pipe would block.
pub fn regular_size(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path).about("cannot open it")?;
    ensure!(metadata.is_file(), "it is not a regular file");
    Ok(metadata.len())
}

/// Parses an object, which may follow a byte-order mark.
pub fn parse(bytes: &[u8]) -> Result<Value> {
    let mut rest = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
    let mut marked = Vec::with_capacity(rest.len());
    while !rest.is_empty() {
        let token;
        (token, rest) = rest.split_at(token_length(rest));
        match str::from_utf8(token).is_ok_and(needs_mark) {
            true => marked.extend([MARK[1].as_bytes(), token, b"\""].concat()),
            false => marked.extend(token),
        }
    }
    let value: Value = serde_json::from_slice(&marked).about("not JSON in UTF-8")?;
    ensure!(value.is_object(), "it must hold a JSON object");
    Ok(value)
}

/// The length of the string, the word or the single other byte that `text` starts with.
fn token_length(text: &[u8]) -> usize {
    if text[0] != b'"' {
        let in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        return text.iter().take_while(in_word).count().max(1);
    }
    let mut end = 1;
    while text.get(end).is_some_and(|&byte| byte != b'"') {
        end += if text[end] == b'\\' { 2 } else { 1 };
    }
    text.len().min(end + 1)
}

fn needs_mark(token: &str) -> bool {
    matches!(token, "NaN" | "Infinity" | "-Infinity")
        || (token.starts_with(|first: char| first == '-' || first.is_ascii_digit())
            && token
                .parse()
                .is_ok_and(|number: Number| number.to_string() != token))
}

/// The value of a number, marked or not.
pub fn number(value: &Value) -> Option<f64> {
    (value.as_f64()).or_else(|| value.as_str()?.strip_prefix(MARK[0])?.parse().ok())
}

/// Prints a value with indentation, and with its numbers as they were read.
pub fn print(value: &Value) -> String {
    let text = format!("{value:#}\n");
    let mut parts = text.split(MARK[1]);
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| text + &part.replacen('"', "", 1))
}
