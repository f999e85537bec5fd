//! Scratch memory for ops.

use std::ffi::c_void;

use crate::tensor::new_output;
use crate::{DType, Device, Result, Tensor, TensorMut};

/// Scratch memory, of the size that an op's workspace query gives.
///
/// Ops on one stream can share a workspace. Streams that run at once need one each. The default
/// is empty, and serves every op whose query gives 0, on any device.
#[derive(Debug, Default)]
pub struct Workspace(Memory);

#[derive(Debug, Default)]
enum Memory {
    #[default]
    Empty,
    Owned(Tensor),
    Foreign {
        device: Device,
        address: usize,
        bytes: usize,
    },
}

/// [`Workspace::new`] for an op that allocates its own, which its errors then name.
pub fn new_workspace(op: &str, device: &Device, bytes: usize) -> Result<Workspace> {
    Ok(Workspace(match bytes {
        0 => Memory::Empty,
        _ => Memory::Owned(new_output(op, device, DType::U8, [bytes])?),
    }))
}

impl Workspace {
    /// Allocates `bytes` bytes.
    ///
    /// # Errors
    ///
    /// If the device is out of memory, or during a capture.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        new_workspace("Workspace::new", device, bytes)
    }

    /// Wraps the caller's memory.
    ///
    /// # Errors
    ///
    /// If `data` is null and `bytes` is not 0.
    ///
    /// # Safety
    ///
    /// As for [`TensorMut::from_raw_parts`], for as long as the workspace lives.
    pub unsafe fn from_raw_parts(device: &Device, data: *mut c_void, bytes: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the memory.
        unsafe { TensorMut::from_raw_parts(device, data, DType::U8, [bytes], bytes) }?;
        let (device, address) = (device.clone(), data.expose_provenance());
        Ok(Self(Memory::Foreign {
            device,
            address,
            bytes,
        }))
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        match &self.0 {
            Memory::Empty => 0,
            Memory::Owned(tensor) => tensor.len(),
            Memory::Foreign { bytes, .. } => *bytes,
        }
    }

    /// The memory, as a vector of bytes.
    #[doc(hidden)]
    #[inline]
    pub fn view_mut(&mut self) -> Option<TensorMut<'_>> {
        match &mut self.0 {
            Memory::Empty => None,
            Memory::Owned(tensor) => Some(tensor.view_mut()),
            Memory::Foreign {
                device,
                address,
                bytes,
            } => {
                let data = std::ptr::with_exposed_provenance_mut(*address);
                // SAFETY: the caller of `from_raw_parts` vouched for it, and `self` is borrowed.
                unsafe { TensorMut::from_raw_parts(device, data, DType::U8, [*bytes], *bytes) }.ok()
            }
        }
    }
}
