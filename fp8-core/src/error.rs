//! The one error type.

/// The result of anything in this library that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message names the op, the argument, the value and the rule that it broke.
///
/// An op that refuses its arguments has written nothing, and the next call works.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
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
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into().into();
        Self { kind, message }
    }

    /// Names the op that the user called, in place of the C function that failed for it.
    #[doc(hidden)]
    #[cold]
    #[must_use]
    pub fn in_op(self, op: &str) -> Self {
        match self.message.split_once(": ") {
            Some((function, rest)) if function.starts_with("fp8_") => {
                Self::new(self.kind, format!("{op}: {rest}"))
            }
            _ => self,
        }
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// An [`Error`] of the named [`ErrorKind`], with a formatted message.
#[doc(hidden)]
#[macro_export]
macro_rules! __error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an invalid-argument error, with a formatted message, unless the condition holds.
#[doc(hidden)]
#[macro_export]
macro_rules! __ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::__error!(InvalidArgument, $($message)+));
        }
    };
}
