//! The eager call of a layer that has run before.
//!
//! Reading a tensor's attributes, and a dry run, each cost the host about as much as half a launch.
//! A handle keeps what they found. It holds no tensor, so it delays no free, and a call checks that
//! the module's tensors are still where they were.

use std::mem::transmute;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use fp8_ops::linear::{Activations, FrozenPass};
use fp8_ops::plumbing::OPERAND_ALIGNMENT;
use fp8_ops::{DType, TensorMut, TensorRef};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple, PyWeakrefReference};

use super::layer::{Fields, Layer, Weight};
use super::{OP, options};
use crate::autotune::Autotuner;
use crate::call::{empty, run_with_workspace};
use crate::error::Result;
use crate::tensor::{Object, Tensor, view_optional};

/// All of an input that its workspace depends on: the rows, their stride, the address modulo the
/// alignment, and the dtype.
type InputKind = (usize, usize, usize, DType);

#[pyclass(frozen)]
pub struct FrozenHandle {
    /// The views are valid only while every stamp holds.
    weight: Weight<'static>,
    bias: Option<TensorRef<'static>>,
    input_scale: Option<TensorRef<'static>>,
    activations: Activations,
    stamps: Vec<(Py<PyString>, Option<Stamp>)>,
    ordinal: Option<usize>,
    sizes: [usize; 2],
    last_workspace: Mutex<Option<(InputKind, usize)>>,
}

/// Where a tensor was. While its storage lives, no other can have that address.
struct Stamp {
    address: usize,
    storage: Py<PyWeakrefReference>,
}

impl Stamp {
    fn of(tensor: &Tensor) -> PyResult<Self> {
        let storage = tensor.object.call_method0("untyped_storage")?;
        Ok(Self {
            address: address_of(&tensor.object)?,
            storage: PyWeakrefReference::new(&storage)?.unbind(),
        })
    }

    /// The storage, if `tensor` is still at this place in it.
    fn storage_of<'py>(&self, tensor: &Object<'py>) -> Option<Object<'py>> {
        let storage = self.storage.bind(tensor.py()).upgrade()?;
        (address_of(tensor).ok()? == self.address).then_some(storage)
    }
}

#[pymethods]
impl FrozenHandle {
    #[new]
    fn new(py: Python, fields: Fields) -> Result<Self> {
        let layer = Layer::read(&fields)?;
        let weight = layer.weight()?;
        layer.view(&weight)?;
        let tensors = [
            ("weight", Some(&layer.weight)),
            ("weight_scale", Some(&layer.scales)),
            ("bias", layer.bias.as_ref()),
            ("input_scale", layer.input_scale.as_ref()),
        ];
        let stamp = |(name, tensor): (&str, Option<&Tensor>)| {
            Ok((
                PyString::intern(py, name).unbind(),
                tensor.map(Stamp::of).transpose()?,
            ))
        };
        let views = (
            weight,
            view_optional(&layer.bias)?,
            view_optional(&layer.input_scale)?,
        );
        type Views<'a> = (Weight<'a>, Option<TensorRef<'a>>, Option<TensorRef<'a>>);
        // SAFETY: the views borrow only a device, which is static. `run` checks their memory.
        let (weight, bias, input_scale) = unsafe { transmute::<Views<'_>, Views<'static>>(views) };
        let (.., n, k) = fields;
        Ok(Self {
            weight,
            bias,
            input_scale,
            activations: layer.activations,
            stamps: tensors.into_iter().map(stamp).collect::<PyResult<_>>()?,
            ordinal: layer.weight.ordinal,
            sizes: [n, k],
            last_workspace: Mutex::default(),
        })
    }

    /// The layer's result. It is `None` if `parameters` have changed, or if the input is wrong or
    /// unusual: `frozen_forward` then gives the result or the error.
    fn run<'py>(
        &self,
        parameters: &Bound<'py, PyDict>,
        input: Object<'py>,
        autotuner: Option<Py<Autotuner>>,
    ) -> Result<Option<Object<'py>>> {
        let (input, [n, k]) = (OP.tensor("input", input)?, self.sizes);
        let fits = input.ordinal == self.ordinal && input.shape.last() == Some(&k);
        let (true, Some(_storages), Ok(x)) = (fits, self.storages(parameters), input.view()) else {
            return Ok(None);
        };
        let layers = [(self.weight).layer(self.bias, self.activations, self.input_scale)];
        let options = options(input.dtype, &autotuner);
        let pass = FrozenPass::new(x.into(), &layers, &options);
        let bytes = match autotuner {
            Some(_) => pass.workspace_size().ok(),
            None => self.workspace_size(&x, &pass),
        };
        let Some(bytes) = bytes else { return Ok(None) };

        let (py, shape) = (parameters.py(), x.shape().with_cols(n));
        let dtype = input.object.getattr(intern!(py, "dtype"))?;
        let result = empty(
            &input.object,
            PyTuple::new(py, shape.iter())?.into_any(),
            &dtype,
        )?;
        let data = ptr::with_exposed_provenance_mut(address_of(&result)?);
        // SAFETY: `result` has these packed rows, and is ours alone.
        let out = unsafe {
            TensorMut::from_raw_parts(input.device, data, input.dtype, [x.rows(), n], n)
        }?;
        // SAFETY: both the output and the workspace are new memory of PyTorch's.
        run_with_workspace(&input, bytes, |stream, workspace| unsafe {
            pass.repeat(stream, out, workspace)
        })?;
        Ok(Some(result))
    }
}

impl FrozenHandle {
    /// Keeps the views' memory alive while other threads run. `None` if a tensor has changed.
    fn storages<'py>(&self, parameters: &Bound<'py, PyDict>) -> Option<Vec<Object<'py>>> {
        let mut storages = Vec::with_capacity(self.stamps.len());
        for (name, stamp) in &self.stamps {
            let tensor = parameters.get_item(name).ok()??;
            match stamp {
                Some(stamp) => storages.push(stamp.storage_of(&tensor)?),
                None if tensor.is_none() => {}
                None => return None,
            }
        }
        Some(storages)
    }

    /// `None` if the pass refuses `x`.
    fn workspace_size(&self, x: &TensorRef, pass: &FrozenPass) -> Option<usize> {
        let kind = (
            x.rows(),
            x.row_stride(),
            x.as_ptr().addr() % OPERAND_ALIGNMENT,
            x.dtype(),
        );
        let mut last = self
            .last_workspace
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|(known, _)| known != kind) {
            *last = Some((kind, pass.workspace_size().ok()?));
        }
        last.map(|(_, bytes)| bytes)
    }
}

fn address_of(tensor: &Object) -> PyResult<usize> {
    tensor
        .call_method0(intern!(tensor.py(), "data_ptr"))?
        .extract()
}
