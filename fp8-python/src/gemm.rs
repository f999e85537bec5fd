//! What every GEMM shares: its settings, and PyTorch's conventions for operands and scales.

use fp8_ops::Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
use fp8_ops::plumbing::Matmul;
use fp8_ops::{
    Accumulation, Backend, BatchMut, DType, Granularity, MatmulOptions, MatmulProblem, Plan,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::autotune::Autotuner;
use crate::call::run_with_workspace;
use crate::error::{Result, ensure, invalid, restate};
use crate::tensor::{Object, Op, Tensor};

#[pyfunction]
pub fn last_backend() -> Option<String> {
    Backend::last_used().map(|backend| backend.to_string())
}

/// "cublas" is FlashInfer's name for cuBLASLt.
pub fn parse_backend(Op(op): Op, name: &str) -> Result<Backend> {
    match name {
        "cublas" => Ok(Backend::CublasLt),
        _ => name.parse().map_err(|error| restate(op, error)),
    }
}

/// The last arguments of any GEMM, as Python passed them.
pub type RawSettings<'py> = Bound<'py, PyTuple>;

/// `SETTINGS_SCHEMA` in `_settings.py`, and the autotuner that follows it.
pub struct Settings {
    options: MatmulOptions<'static>,
    out_dtype: DType,
    autotuner: Option<Py<Autotuner>>,
}

impl Settings {
    pub fn read(op: Op, settings: &RawSettings, default_dtype: DType) -> Result<Self> {
        type Text = PyBackedStr;
        let (dtype, fast, backend, plan, overlap, batch_invariant, sm_limit, autotuner): (
            Option<Object>,
            bool,
            Text,
            Option<Text>,
            bool,
            bool,
            Option<i64>,
            _,
        ) = settings.extract()?;
        let dtype = dtype.map_or(Ok(default_dtype), |dtype| op.dtype("out_dtype", &dtype))?;
        let restate = |error| restate(op.0, error);
        let mut options = MatmulOptions::new(dtype)
            .backend(parse_backend(op, &backend)?)
            .overlap(overlap)
            .batch_invariant(batch_invariant);
        if fast {
            options = options.accumulation(Accumulation::Fast);
        }
        if let Some(name) = plan {
            options = options.plan(Plan::from_name(&name).map_err(restate)?);
        }
        if let Some(limit) = sm_limit {
            ensure!(limit > 0, op.0, "sm_limit" => "must be positive, but it is {limit}");
            options = options.sm_limit(usize::try_from(limit).unwrap_or(usize::MAX));
        }
        Ok(Self {
            options,
            out_dtype: dtype,
            autotuner,
        })
    }

    pub fn options<'a>(
        &'a self,
        bias: &'a Option<Tensor>,
        scale_result: &'a Option<Tensor>,
    ) -> Result<MatmulOptions<'a>> {
        let mut options = self.options;
        if let Some(tuner) = &self.autotuner {
            options = options.autotuner(&tuner.get().0);
        }
        if let Some(bias) = bias {
            options = options.bias(bias.view()?);
        }
        // PyTorch's callers pass one whatever the output, and it ignores all but FP8's.
        if let (Some(multiplier), Some(_)) = (scale_result, self.out_dtype.format()) {
            options = options.result_multiplier(multiplier.view()?);
        }
        Ok(options)
    }

    /// The names of the plans that serve `problem`: the one that it gets, then the others by rank.
    pub fn plan_names(&self, input: &Tensor, problem: &MatmulProblem) -> Result<Vec<String>> {
        let (device, restate) = (input.device, |error| restate(input.op, error));
        let mut plans = problem.plans(device).map_err(restate)?;
        if let Some(tuner) = &self.autotuner
            && let Some(chosen) = tuner.get().0.plan(device, problem).map_err(restate)?
        {
            plans.retain(|&plan| plan != chosen);
            plans.insert(0, chosen);
        }
        Ok(plans.iter().map(|plan| plan.name().to_owned()).collect())
    }
}

/// PyTorch takes the second operand as K×N in column-major order, which is our N×K.
pub fn weight(mut mat2: Tensor) -> Result<Tensor> {
    mat2.transpose();
    if mat2.shape.len() >= 2 && mat2.even_rows().is_some() {
        return Ok(mat2);
    }
    mat2.transpose();
    let Tensor {
        op,
        name,
        shape,
        strides,
        ..
    } = mat2;
    Err(invalid!(
        op, name => "must be a column-major K×N matrix, such as `weight.mT`, but its shape is \
         {shape:?} and its strides are {strides:?}"
    ))
}

/// Checks and runs a GEMM, with a workspace from PyTorch's allocator.
pub fn launch(input: &Tensor, matmul: &Matmul, out: BatchMut) -> Result<()> {
    let restate = |error| restate(input.op, error);
    let matmul = matmul.check().map_err(restate)?;
    let bytes = matmul.workspace_size().map_err(restate)?;
    run_with_workspace(input, bytes, |stream, workspace| {
        matmul.run_batch(stream, out, None, workspace)
    })
}

/// Scales as the library takes them, with K last.
pub struct Scales<'py> {
    pub tensor: Tensor<'py>,
    pub granularity: Granularity,
}

impl<'py> Scales<'py> {
    /// The scales of `codes`, which has K last.
    pub fn of_input(codes: &Tensor, scales: Tensor<'py>, blockwise: bool) -> Result<Self> {
        // Up to K = 128 a row is one 1×128 block, so the other operand decides which it is.
        let choices: &[_] = match blockwise {
            true => &[Group1x128, PerTensor, PerRow],
            false => &[PerTensor, PerRow, Group1x128],
        };
        Self::infer(codes, scales, choices, false)
    }

    /// The scales of the result of [`weight`]. They come transposed, as it did.
    pub fn of_weight(codes: &Tensor, scales: Tensor<'py>) -> Result<Self> {
        let choices = [PerTensor, PerRow, Block128x128, Group1x128];
        Self::infer(codes, scales, &choices, true)
    }

    /// As [`of_weight`](Self::of_weight), against an input that is not quantized.
    pub fn of_weight_only(codes: &Tensor, scales: Tensor<'py>) -> Result<Self> {
        Self::infer(codes, scales, &[PerTensor, PerRow, Block128x128], true)
    }

    /// One scale, or one for each row.
    pub fn of_rows(codes: &Tensor, scales: Tensor<'py>) -> Result<Self> {
        Self::infer(codes, scales, &[PerTensor, PerRow], false)
    }

    pub fn is_blockwise(&self) -> bool {
        !matches!(self.granularity, PerTensor | PerRow)
    }

    /// PyTorch states a granularity by the shape of the scales. Takes the first that fits.
    fn infer(
        codes: &Tensor,
        mut tensor: Tensor<'py>,
        choices: &[Granularity],
        transposed: bool,
    ) -> Result<Self> {
        let as_given = |mut shape: Vec<usize>| {
            if let ([.., rows, cols], true) = (&mut shape[..], transposed) {
                std::mem::swap(rows, cols);
            }
            shape
        };
        let shape_of = |granularity| as_given(scales_shape(&codes.shape, granularity));
        let fits = |granularity: &&Granularity| match granularity {
            PerTensor => tensor.shape.iter().all(|&size| size == 1),
            _ => tensor.shape == shape_of(**granularity),
        };
        let Some(&granularity) = choices.iter().find(fits) else {
            let shapes = (choices.iter().filter(|&&choice| choice != PerTensor))
                .map(|&choice| format!("{:?} ({choice})", shape_of(choice)));
            return Err(invalid!(
                tensor.op, tensor.name => "must have one element or the shape {}, since `{}` is \
                 {:?}, but it is {:?}",
                Vec::from_iter(shapes).join(" or "),
                codes.name,
                as_given(codes.shape.clone()),
                tensor.shape
            ));
        };
        if transposed {
            tensor.transpose();
        }
        let mut scales = Self {
            tensor,
            granularity,
        };
        if scales.is_blockwise() && !scales.tensor.is_packed() {
            scales.pack(transposed)?;
        }
        Ok(scales)
    }

    /// Copies block scales from the layout that PyTorch's own kernels want to ours.
    fn pack(&mut self, transposed: bool) -> Result<()> {
        let Tensor {
            op,
            name,
            object,
            batch,
            ..
        } = &self.tensor;
        let py = object.py();
        let rows = match transposed {
            true => &object.getattr(intern!(py, "mT"))?,
            false => object,
        };
        let packed = Op(op).tensor(name, rows.call_method0(intern!(py, "contiguous"))?)?;
        self.tensor = if batch.is_some() {
            packed.into_batch()
        } else {
            packed
        };
        Ok(())
    }
}

/// The scales of each matrix of `codes`. Unlike `Granularity::scales_shape`, no axes flatten.
fn scales_shape(codes: &[usize], granularity: Granularity) -> Vec<usize> {
    let mut shape = codes.to_vec();
    for (size, extent) in shape
        .iter_mut()
        .rev()
        .zip(granularity.block_extent().iter().rev())
    {
        *size = extent.map_or(1, |extent| size.div_ceil(extent));
    }
    shape
}
