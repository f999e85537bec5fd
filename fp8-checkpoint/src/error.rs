//! The error type, and the escaping of names that come from files.

use std::path::Path;
use std::{fmt, io};

/// The result of reading or writing a checkpoint.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message is one line, names the file or the tensor, and is safe to print.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
}

/// The class of an [`Error`], for programs to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no such file, tensor or layer.
    NotFound,
    /// The destination exists, and may not be replaced.
    AlreadyExists,
    /// A file is truncated or malformed, or holds values that are not finite.
    InvalidData,
    /// The model is well formed, but its format cannot be read, or cannot be written as asked.
    Unsupported,
    /// An argument breaks a rule, as a slice that splits a block of scales does.
    InvalidArgument,
    /// The operating system or the network reported some other failure.
    Io,
    /// The device has too little free memory.
    OutOfMemory,
    /// The device reported some other failure.
    Device,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = escape(&message.to_string()).into();
        Self { kind, message }
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<fp8_ops::Error> for Error {
    fn from(error: fp8_ops::Error) -> Self {
        Self::new(error.class(), error)
    }
}

/// A failure that can become an [`Error`].
pub(crate) trait Cause: fmt::Display {
    fn class(&self) -> ErrorKind {
        ErrorKind::InvalidData
    }
}

impl Cause for serde_json::Error {}
impl Cause for fancy_regex::Error {}

impl Cause for Error {
    fn class(&self) -> ErrorKind {
        self.kind
    }
}

impl Cause for io::Error {
    fn class(&self) -> ErrorKind {
        match self.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            _ => ErrorKind::Io,
        }
    }
}

impl Cause for fp8_ops::Error {
    fn class(&self) -> ErrorKind {
        match self.kind() {
            fp8_ops::ErrorKind::InvalidArgument => ErrorKind::InvalidArgument,
            fp8_ops::ErrorKind::Unsupported => ErrorKind::Unsupported,
            fp8_ops::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Device,
        }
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

/// The first few of some names, and how many more there are.
pub(crate) fn list(mut names: impl Iterator<Item = impl fmt::Display>) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<_> = names
        .by_ref()
        .take(SHOWN)
        .map(|name| name.to_string())
        .collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Puts the subject of a failure in front of its cause.
pub(crate) trait Context<T>: Sized {
    fn about(self, subject: impl fmt::Display) -> Result<T>;

    fn in_file(self, path: &Path) -> Result<T> {
        self.about(path.display())
    }
}

impl<T, E: Cause> Context<T> for Result<T, E> {
    fn about(self, subject: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::new(cause.class(), format_args!("{subject}: {cause}")))
    }
}

/// Returns an [`Error`] with a formatted message. Its kind comes first, unless it is `InvalidData`.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+)))
    };
    ($($message:tt)+) => {
        $crate::error::bail!(InvalidData, $($message)+)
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
