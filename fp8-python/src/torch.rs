//! The objects of the module `torch` that calls need, looked up once.

use fp8_ops::DType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

const DTYPES: [(&str, DType); 12] = [
    ("float32", DType::F32),
    ("float8_e4m3fn", DType::E4M3),
    ("bfloat16", DType::BF16),
    ("float16", DType::F16),
    ("float8_e5m2", DType::E5M2),
    ("float8_e4m3fnuz", DType::E4M3Fnuz),
    ("float8_e5m2fnuz", DType::E5M2Fnuz),
    ("int32", DType::I32),
    ("uint8", DType::U8),
    ("uint64", DType::U64),
    ("int64", DType::I64),
    ("uint32", DType::U32),
];

/// Our name for a `torch.dtype`, if it is one that we know.
pub fn dtype(object: &Bound<PyAny>) -> PyResult<Option<DType>> {
    static OBJECTS: PyOnceLock<Vec<Py<PyAny>>> = PyOnceLock::new();
    let objects = OBJECTS.get_or_try_init(object.py(), || {
        let torch = object.py().import("torch")?;
        let find = |(name, _)| torch.getattr(name).map(Bound::unbind);
        DTYPES.into_iter().map(find).collect::<PyResult<_>>()
    })?;
    let index = objects.iter().position(|known| known.is(object));
    Ok(index.map(|index| DTYPES[index].1))
}

/// `torch.uint8`
pub fn byte_dtype(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static UINT8: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    UINT8.import(py, "torch", "uint8")
}

/// The `CUstream` that is current on a GPU.
///
/// The public `torch.cuda.current_stream` builds an object, which costs as much as a launch. This
/// is the function that Triton and `torch.compile` launch with.
pub fn current_stream(py: Python, ordinal: usize) -> PyResult<usize> {
    static CURRENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let current = CURRENT.import(py, "torch._C", "_cuda_getCurrentRawStream")?;
    current.call1((ordinal,))?.extract()
}

pub fn current_gpu(py: Python) -> PyResult<usize> {
    static CURRENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let current = CURRENT.import(py, "torch._C", "_cuda_getDevice")?;
    current.call0()?.extract()
}

/// `torch.cuda.caching_allocator_alloc` on the current GPU, `ordinal`, and its current stream.
pub fn allocate(py: Python, ordinal: usize, bytes: usize) -> PyResult<usize> {
    static ALLOCATE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let allocate = ALLOCATE.import(py, "torch._C", "_cuda_cudaCachingAllocator_raw_alloc")?;
    allocate
        .call1((bytes, current_stream(py, ordinal)?))?
        .extract()
}

/// Gives back what [`allocate`] returned.
pub fn free(py: Python, address: usize) -> PyResult<()> {
    static FREE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let free = FREE.import(py, "torch._C", "_cuda_cudaCachingAllocator_raw_delete")?;
    free.call1((address,)).map(drop)
}

/// Whether this is a tensor or a parameter of no subclass, on the current GPU.
pub fn is_plain_on_current_gpu(tensor: &Bound<PyAny>) -> PyResult<bool> {
    static TENSOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static PARAMETER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (py, class) = (tensor.py(), tensor.get_type());
    let is_plain = class.is(TENSOR.import(py, "torch", "Tensor")?)
        || class.is(PARAMETER.import(py, "torch.nn", "Parameter")?);
    Ok(is_plain
        && tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()?
        && tensor
            .call_method0(intern!(py, "get_device"))?
            .extract::<usize>()?
            == current_gpu(py)?)
}

/// What compiled code allocates with, on the current GPU: it takes sizes, strides and a dtype.
pub fn empty_strided(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    EMPTY.import(py, "torch._C._dynamo.guards", "_empty_strided_cuda")
}
