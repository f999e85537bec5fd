//! What every GEMM shares: its settings, and PyTorch's conventions for operands and scales.

use fp8_ops::{
    Accumulation, Backend, DType, Device, Granularity, MatmulOptions, MatmulProblem, Plan,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::autotune::Autotuner;
use crate::error::{Result, ensure, invalid};
use crate::tensor::{Object, Op, Tensor};

const BLOCK: usize = 128;

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(last_backend, module)?)
}

#[pyfunction]
fn last_backend() -> Option<String> {
    Backend::last_used().map(|backend| backend.to_string())
}

/// The last arguments of any GEMM, unread.
pub type RawSettings<'py> = Bound<'py, PyTuple>;

/// `SETTINGS_SCHEMA` in `_gemm.py`, and the autotuner that follows it.
pub struct Settings {
    options: MatmulOptions<'static>,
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
        let mut options = MatmulOptions::new(dtype)
            .accumulation(match fast {
                true => Accumulation::Fast,
                false => Accumulation::Precise,
            })
            .backend(
                backend
                    .parse()
                    .map_err(|error| invalid!("{}: {error}", op.0))?,
            )
            .overlap(overlap)
            .batch_invariant(batch_invariant);
        if let Some(name) = plan {
            options = options.plan(Plan::from_name(&name)?);
        }
        if let Some(limit) = sm_limit {
            ensure!(
                limit > 0,
                "{}: `sm_limit` must be positive, but it is {limit}",
                op.0
            );
            options = options.sm_limit(usize::try_from(limit).unwrap_or(usize::MAX));
        }
        Ok(Self { options, autotuner })
    }

    pub fn options<'a>(&'a self, bias: &'a Option<Tensor>) -> Result<MatmulOptions<'a>> {
        let mut options = self.options;
        if let Some(tuner) = &self.autotuner {
            options = options.autotuner(&tuner.get().0);
        }
        if let Some(bias) = bias {
            options = options.bias(bias.view()?);
        }
        Ok(options)
    }

    /// The names of the plans that serve `problem`: the one that it gets, then the others by rank.
    pub fn plan_names(&self, device: &Device, problem: &MatmulProblem) -> Result<Vec<String>> {
        let mut plans = problem.plans(device)?;
        if let Some(tuner) = &self.autotuner
            && let Some(chosen) = tuner.get().0.plan(device, problem)?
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
        "{op}: `{name}` must be a column-major K×N matrix, such as `weight.mT`, but its shape is \
         {shape:?} and its strides are {strides:?}"
    ))
}

/// The product of one matrix of each operand, which both have K last.
pub fn problem(a: &Tensor, b: &Tensor, options: &MatmulOptions) -> Result<MatmulProblem> {
    let (rows, columns) = (a.view()?, b.view()?);
    b.format()?;
    let sizes = [rows.rows(), columns.rows(), rows.cols()];
    Ok(MatmulProblem::new(sizes, [a.dtype, b.dtype], options))
}

/// Scales as the library takes them, with K last.
pub struct Scales<'py> {
    pub tensor: Tensor<'py>,
    pub granularity: Granularity,
}

impl<'py> Scales<'py> {
    /// The scales of `codes`, which has K last.
    pub fn of_input(codes: &Tensor, scales: Tensor<'py>, blockwise: bool) -> Result<Self> {
        use Granularity::{Group1x128, PerRow, PerTensor};
        // Up to K = 128 a row is one group, so the other operand decides which it is.
        let choices: &[_] = match blockwise {
            true => &[Group1x128, PerTensor, PerRow],
            false => &[PerTensor, PerRow, Group1x128],
        };
        Self::infer(codes, scales, choices, false)
    }

    /// The scales of the result of [`weight`]. They come transposed, as it did.
    pub fn of_weight(codes: &Tensor, scales: Tensor<'py>) -> Result<Self> {
        use Granularity::{Block128x128, Group1x128, PerRow, PerTensor};
        Self::infer(
            codes,
            scales,
            &[PerTensor, PerRow, Block128x128, Group1x128],
            true,
        )
    }

    /// One scale, or one for each row.
    pub fn of_rows(codes: &Tensor, scales: Tensor<'py>) -> Result<Self> {
        Self::infer(
            codes,
            scales,
            &[Granularity::PerTensor, Granularity::PerRow],
            false,
        )
    }

    pub fn is_blockwise(&self) -> bool {
        !matches!(
            self.granularity,
            Granularity::PerTensor | Granularity::PerRow
        )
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
            Granularity::PerTensor => tensor.shape.iter().all(|&size| size == 1),
            _ => tensor.shape == shape_of(**granularity),
        };
        let Some(&granularity) = choices.iter().find(fits) else {
            let shapes = (choices
                .iter()
                .filter(|&&choice| choice != Granularity::PerTensor))
            .map(|&choice| format!("{:?} ({choice})", shape_of(choice)));
            return Err(invalid!(
                "{}: `{}` must have one element or the shape {}, since `{}` is {:?}, but it is {:?}",
                tensor.op,
                tensor.name,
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

fn scales_shape(codes: &[usize], granularity: Granularity) -> Vec<usize> {
    let mut shape = codes.to_vec();
    match (granularity, &mut shape[..]) {
        (Granularity::Block128x128, [.., rows, cols]) => {
            (*rows, *cols) = (rows.div_ceil(BLOCK), cols.div_ceil(BLOCK));
        }
        (Granularity::Group1x128, [.., cols]) => *cols = cols.div_ceil(BLOCK),
        (_, [.., cols]) => *cols = 1,
        (_, []) => {}
    }
    shape
}
