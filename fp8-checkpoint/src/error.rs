//! The error type, and the escaping of names that come from files.

use std::fmt;
use std::path::Path;

/// The result of reading or writing a checkpoint.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message is one line, names the file or the tensor, and is safe to print.
#[derive(Clone, Debug)]
pub struct Error(Box<str>);

impl Error {
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        Self(escape(&message.to_string()).into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl From<fp8_ops::Error> for Error {
    fn from(error: fp8_ops::Error) -> Self {
        Self::new(error)
    }
}

/// Spells out every character that a terminal would act on or hide.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

/// Puts the subject of a failure in front of its cause.
pub(crate) trait Context<T>: Sized {
    fn about(self, subject: impl fmt::Display) -> Result<T>;

    fn in_file(self, path: &Path) -> Result<T> {
        self.about(path.display())
    }
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn about(self, subject: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::new(format_args!("{subject}: {cause}")))
    }
}

/// Returns an [`Error`] with a formatted message.
macro_rules! bail {
    ($($message:tt)+) => {
        return Err($crate::Error::new(format_args!($($message)+)))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($($message)+);
        }
    };
}

pub(crate) use {bail, ensure};
