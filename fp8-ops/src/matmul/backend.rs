//! What can compute a GEMM.

use std::cell::Cell;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

use fp8_core::plumbing::error;
use fp8_core::{Error, Result};

use crate::vendor::{Vendor, VendorLibrary, in_op};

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
    /// This library's kernels on Hopper. On Ada and Blackwell cuBLASLt, or cuDNN if that refuses.
    #[default]
    Auto,
    /// This library's tensor-core kernels, which need a Hopper.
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

    /// The vendor's library behind this back end, which is loaded if need be. It needs no GPU.
    ///
    /// It comes from the path in `FP8_CUBLASLT_PATH` or `FP8_CUDNN_PATH` if that is set. Otherwise
    /// it is the first found in the process, on the loader's path, in the CUDA toolkit, or among
    /// Python's packages.
    ///
    /// # Errors
    ///
    /// If the back end is not a vendor's, or its library is missing or too old.
    pub fn library(self) -> Result<&'static VendorLibrary> {
        let library = self.vendor().and_then(Vendor::library);
        library.map_err(|error| in_op("Backend::library", &error))
    }

    /// Loads the vendor's library from a file or a folder, for the whole process.
    ///
    /// # Errors
    ///
    /// As for [`library`](Self::library), and if another copy is already in use.
    ///
    /// # Safety
    ///
    /// `path` is the vendor's library, or a folder that holds it: its code is run.
    pub unsafe fn load_from(self, path: impl AsRef<Path>) -> Result<&'static VendorLibrary> {
        // SAFETY: the caller's promise is passed on.
        let load = |vendor: Vendor| unsafe { vendor.load_from(path.as_ref()) };
        (self.vendor().and_then(load)).map_err(|error| in_op("Backend::load_from", &error))
    }

    fn vendor(self) -> Result<Vendor> {
        let vendor = Vendor::ALL.into_iter().find(|&one| one.backend() == self);
        vendor.ok_or_else(|| {
            error!(
                InvalidArgument,
                "only `cublaslt` and `cudnn` have a library to load, but this is `{self}`"
            )
        })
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
