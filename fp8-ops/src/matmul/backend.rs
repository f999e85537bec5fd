//! What can compute a GEMM.

use std::cell::Cell;
use std::fmt;

use std::str::FromStr;

use fp8_core::plumbing::error;
use fp8_core::{Error, Result};

/// What computes a GEMM. It prints and parses as its name in lower case.
///
/// A back end that cannot serve a call says why, with [`Unsupported`](crate::ErrorKind). Only
/// `Auto` then moves on to another. The CPU computes the same way whichever is chosen, and loads no
/// library.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// # let (e4m3, per_row) = (Format::E4M3, Granularity::PerRow);
/// # let zeros = |rows| ScaledTensor::zeros(&device, e4m3, [rows, 64], per_row, DType::BF16);
/// # let (x, weight) = (zeros(8)?, zeros(32)?);
/// let options = MatmulOptions::new(DType::BF16).backend("cublaslt".parse()?);
/// let y = scaled_mm(&x, &weight, &options)?;
/// println!("it ran on {:?}", Backend::last_used());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// This library's kernels. On Ada and Blackwell, a GEMM with scales per tensor goes to cuBLASLt
    /// instead, unless that is missing or refuses it.
    #[default]
    Auto,
    /// This library's tensor-core kernels, for Ampere and every later GPU.
    Cutlass,
    /// NVIDIA's cuBLASLt, 12.1 or later. Run it once before you capture it.
    CublasLt,
    /// NVIDIA's cuDNN, 9 or later. It plans each new shape, which is slow, and not during capture.
    Cudnn,
    /// Decodes, then multiplies in f32. It takes any K, alignment and format, and is slow on a GPU.
    Reference,
}

const NAMES: [(Backend, &str); 5] = [
    (Backend::Auto, "auto"),
    (Backend::Cutlass, "cutlass"),
    (Backend::CublasLt, "cublaslt"),
    (Backend::Cudnn, "cudnn"),
    (Backend::Reference, "reference"),
];

thread_local! {
    static LAST_USED: Cell<Option<Backend>> = const { Cell::new(None) };
}

impl Backend {
    /// The back end that computed this thread's latest FP8 GEMM, if there has been one.
    ///
    /// It is never `Auto`, and is `Reference` after a GEMM on the CPU.
    pub fn last_used() -> Option<Self> {
        LAST_USED.get()
    }

    pub(crate) fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    #[inline]
    pub(super) fn note_use(self) {
        LAST_USED.set(Some(self));
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = NAMES.into_iter().find(|&(_, known)| known == name);
        found.map(|(backend, _)| backend).ok_or_else(|| {
            error!(
                InvalidArgument,
                "a back end must be one of {}, but it is {name:?}",
                NAMES.map(|(_, name)| name).join(", ")
            )
        })
    }
}
