//! The one error type.

use std::fmt;

/// The result of anything in this library that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message names the op, the argument, the value and the rule that it broke.
///
/// An op that refuses its arguments has written nothing, and the next call works.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Box<Message>,
}

/// A message in parts, so that a binding can restate it in the names that its own callers use.
///
/// It prints like ``op: `argument` rule `other` detail rust_remedy``, less the parts that are
/// empty.
#[derive(Clone, Default)]
pub struct Message {
    /// The function that the user called.
    pub op: String,
    /// The argument that breaks the rule.
    pub argument: String,
    /// The rule, the value that broke it, and any remedy that every caller has.
    pub rule: String,
    /// A second argument, if the rule relates two.
    pub other: String,
    /// What follows `other`.
    pub detail: String,
    /// The end of the sentence, if it advises something that only the Rust API has.
    pub rust_remedy: &'static str,
}

/// The class of an [`Error`], for programs to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, dtype, device, scale, stride, pointer or option breaks a rule.
    InvalidArgument,
    /// The request is well formed, but this device or build cannot serve it, or not during capture.
    Unsupported,
    /// There is no driver, it is too old, it has no such GPU, or the `cuda` feature is off.
    NoDevice,
    /// The device has too little free memory.
    OutOfMemory,
    /// CUDA reported some other failure.
    Cuda,
}

impl Error {
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, op: &str, argument: &str, rule: String) -> Self {
        let message = Box::new(Message {
            op: op.into(),
            argument: argument.into(),
            rule,
            ..Message::default()
        });
        Self { kind, message }
    }

    /// The same error, with some parts of its message changed.
    #[doc(hidden)]
    #[cold]
    #[must_use]
    pub fn with(mut self, edit: impl FnOnce(&mut Message)) -> Self {
        edit(&mut self.message);
        self
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = &self.message;
        let parts = [
            ("", &*message.op, ": "),
            ("`", &message.argument, "` "),
            ("", &message.rule, ""),
            (" `", &message.other, "`"),
            ("", &message.detail, ""),
            ("", message.rust_remedy, ""),
        ];
        let mut present = parts.iter().filter(|(_, part, _)| !part.is_empty());
        present.try_for_each(|(before, part, after)| write!(f, "{before}{part}{after}"))
    }
}

/// `unwrap` and `main` print this, so it shows the message whole.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, message) = (self.kind, self.to_string());
        write!(f, "Error {{ kind: {kind:?}, message: {message:?} }}")
    }
}

impl std::error::Error for Error {}

/// For `map_err`: names the op that the user called, in place of the step that failed for it.
pub fn in_op(op: &str) -> impl Fn(Error) -> Error {
    move |error| error.with(|message| message.op = op.into())
}

/// An [`Error`] of the named [`ErrorKind`]: `error!(Kind, op, argument => "rule")`.
///
/// The rule is a format string. The argument may be left out, and so may the op if a caller adds
/// it.
#[doc(hidden)]
#[macro_export]
macro_rules! __error {
    ($kind:ident, $op:expr, $argument:expr => $($rule:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, &$op, &$argument, format!($($rule)+))
    };
    ($kind:ident, $op:expr => $($rule:tt)+) => { $crate::__error!($kind, $op, "" => $($rule)+) };
    ($kind:ident, $($rule:tt)+) => { $crate::__error!($kind, "", "" => $($rule)+) };
}

/// Returns an invalid-argument error unless the condition holds. The rest is as for `error!`.
#[doc(hidden)]
#[macro_export]
macro_rules! __ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::__error!(InvalidArgument, $($message)+).into());
        }
    };
}

pub use {__ensure as ensure, __error as error};
