//! candle's allocator, addresses and stream.
//!
//! On a GPU, taking an address also tells cudarc's event tracking of an access at that point of the
//! stream. So a call takes each address twice: before its work, to wait for other streams, and
//! after it, so that other streams wait for this work.

use std::ffi::c_void;
use std::ptr;

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
#[cfg(feature = "cuda")]
use candle_core::cuda::{
    CudaStorageSlice,
    cudarc::driver::{DevicePtr, DevicePtrMut},
};
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage};

/// Applies `$address` to the elements of any dtype that `layout::dtype` accepts.
macro_rules! address {
    ($kind:ident, $storage:expr, |$elements:ident| $address:expr) => {
        match $storage {
            $kind::F32($elements) => $address,
            $kind::F16($elements) => $address,
            $kind::BF16($elements) => $address,
            $kind::F8E4M3($elements) => $address,
            $kind::U8($elements) => $address,
            $kind::U32($elements) => $address,
            $kind::I32($elements) => $address,
            $kind::I64($elements) => $address,
            _ => ptr::null_mut(),
        }
    };
}

/// The `CUstream` of a GPU.
pub fn stream(device: &Device) -> *mut c_void {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => gpu.cuda_stream().cu_stream().cast(),
        _ => ptr::null_mut(),
    }
}

/// # Safety
///
/// On a GPU the memory is not initialized.
pub unsafe fn allocate(device: &Device, shape: &Shape, dtype: DType) -> Result<Storage> {
    match device {
        // SAFETY: the caller initializes it before any read.
        Device::Cuda(gpu) => unsafe { gpu.alloc_uninit(shape, dtype) }.map(Storage::Cuda),
        _ => CpuDevice.zeros_impl(shape, dtype).map(Storage::Cpu),
    }
}

/// The first element, for reading. For storage that no op takes it is null, which views refuse.
pub fn read(storage: &Storage) -> *const c_void {
    match storage {
        Storage::Cpu(cpu) => address!(CpuStorage, cpu, |values| values.as_ptr().cast()),
        #[cfg(feature = "cuda")]
        Storage::Cuda(gpu) => {
            let stream = gpu.device.cuda_stream();
            address!(CudaStorageSlice, &gpu.slice, |values| {
                ptr::without_provenance(values.device_ptr(&stream).0 as usize)
            })
        }
        _ => ptr::null(),
    }
}

/// As [`read`], for writing.
pub fn write(storage: &mut Storage) -> *mut c_void {
    match storage {
        Storage::Cpu(cpu) => address!(CpuStorage, cpu, |values| values.as_mut_ptr().cast()),
        #[cfg(feature = "cuda")]
        Storage::Cuda(gpu) => {
            let stream = gpu.device.cuda_stream();
            address!(CudaStorageSlice, &mut gpu.slice, |values| {
                ptr::without_provenance_mut(values.device_ptr_mut(&stream).0 as usize)
            })
        }
        _ => ptr::null_mut(),
    }
}
