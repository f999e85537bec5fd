//! One GEMM's arguments: the rules that they obey on every device, and their form in the C API.

use std::ptr;

use fp8_core::plumbing::{
    Launch, OPERAND_ALIGNMENT, check_placement, ensure, error, ffi, raw_dtype, sys,
};
use fp8_core::{
    DType, Format, Granularity, Result, ScaledTensorRef, Shape, Stream, TensorMut, TensorRef,
};

use super::options::Settings;
use super::{Backend, MatmulOptions, MatmulProblem, Plan};

/// The operand `b`, however its codes are stored.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct MatmulWeight<'a> {
    /// The matrix of codes, or their packed form as one row of bytes.
    pub storage: TensorRef<'a>,
    pub shape: Shape,
    pub format: Format,
    pub scales: TensorRef<'a>,
    pub granularity: Granularity,
    /// Whether `storage` is in the packed 2:4 layout.
    pub sparse: bool,
}

impl<'a> From<ScaledTensorRef<'a>> for MatmulWeight<'a> {
    #[inline]
    fn from(b: ScaledTensorRef<'a>) -> Self {
        Self {
            storage: b.codes(),
            shape: b.shape(),
            format: b.format(),
            scales: b.scales(),
            granularity: b.granularity(),
            sparse: false,
        }
    }
}

/// The arguments of a dense or a sparse GEMM. Call `check`, then `launch` or `emulate`.
#[derive(Debug)]
#[doc(hidden)]
pub struct MatmulCall<'a> {
    pub op: &'static str,
    pub a: ScaledTensorRef<'a>,
    pub b: MatmulWeight<'a>,
    pub options: &'a MatmulOptions<'a>,
    pub out: TensorMut<'a>,
    pub amax: Option<TensorMut<'a>>,
    pub workspace: Option<TensorMut<'a>>,
}

impl MatmulCall<'_> {
    pub fn check(&self, stream: &Stream) -> Result<()> {
        let Self { op, a, b, .. } = self;
        self.check_output()?;
        check_granularity(op, "a", a.granularity())?;
        check_granularity(op, "b", b.granularity)?;
        self.check_epilogue()?;
        if self.options.settings.backend == Backend::Cutlass {
            self.check_layout()?;
            if !stream.device().is_cpu() {
                check_tensor_core_format(op, "a", a.format())?;
                check_tensor_core_format(op, "b", b.format)?;
            }
        }
        check_placement(
            op,
            stream,
            &[
                ("a", Some(&a.codes())),
                ("b", Some(&b.storage)),
                ("a.scales", Some(&a.scales())),
                ("b.scales", Some(&b.scales)),
                ("bias", self.options.bias.as_ref()),
                ("result_multiplier", self.options.result_multiplier.as_ref()),
            ],
            &[
                ("out", Some(&self.out.view())),
                ("amax", self.amax.as_ref().map(TensorMut::view).as_ref()),
                (
                    "workspace",
                    self.workspace.as_ref().map(TensorMut::view).as_ref(),
                ),
            ],
        )
    }

    fn check_output(&self) -> Result<()> {
        let Self { op, a, b, out, .. } = self;
        let shape = product_shape(op, a.shape(), b.shape)?;
        ensure!(
            (out.rows(), out.cols()) == (a.codes().rows(), b.shape[0]),
            "{op}: `out` must be {shape}, as `a` is {} and `b` is {}, but it is {}",
            a.shape(),
            b.shape,
            out.shape()
        );
        let settings = &self.options.settings;
        ensure!(
            out.dtype() == settings.out_dtype,
            "{op}: `out` must be {}, as the options say, but it is {}",
            settings.out_dtype,
            out.dtype()
        );
        check_output_dtype(op, settings)
    }

    fn check_epilogue(&self) -> Result<()> {
        let Self {
            op, options, out, ..
        } = self;
        if let Some(bias) = &options.bias {
            ensure!(
                (bias.rows(), bias.cols()) == (1, out.cols()),
                "{op}: `bias` must be a vector of N = {} values, but it is {}",
                out.cols(),
                bias.shape()
            );
            ensure!(
                bias.dtype().is_high_precision(),
                "{op}: `bias` must be f32, f16 or bf16, but it is {}",
                bias.dtype()
            );
        }
        if let Some(multiplier) = &options.result_multiplier {
            ensure!(
                out.dtype().format().is_some(),
                "{op}: `result_multiplier` is for FP8 output, but `out` is {}",
                out.dtype()
            );
            check_one_f32(op, "result_multiplier", multiplier)?;
        }
        self.amax
            .as_ref()
            .map_or(Ok(()), |amax| check_one_f32(op, "amax", &amax.view()))
    }

    /// The rules of TMA. The CPU keeps them too, so that what passes there runs on a GPU.
    fn check_layout(&self) -> Result<()> {
        let (op, a) = (self.op, self.a.codes());
        ensure!(
            a.cols().is_multiple_of(OPERAND_ALIGNMENT) || self.options.settings.pad_k,
            "{op}: K must be a multiple of 16, but `a` is {}; set `pad_k` to pad it with zeros",
            a.shape()
        );
        for (name, codes) in [("a", &a), ("b", &self.b.storage)] {
            if codes.is_empty() {
                continue;
            }
            ensure!(
                codes.as_ptr().addr().is_multiple_of(OPERAND_ALIGNMENT),
                "{op}: `{name}` must be aligned to 16 bytes, but it is at {:p}",
                codes.as_ptr()
            );
            ensure!(
                codes.rows() == 1 || codes.row_stride().is_multiple_of(OPERAND_ALIGNMENT),
                "{op}: the row stride of `{name}` must be a multiple of 16, but it is {}",
                codes.row_stride()
            );
        }
        Ok(())
    }

    pub(crate) fn problem(&self) -> MatmulProblem {
        let Self { a, b, out, .. } = self;
        MatmulProblem {
            sizes: [out.rows(), out.cols(), a.codes().cols()],
            formats: [a.format(), b.format],
            settings: self.options.settings,
            sparse: b.sparse,
        }
    }

    /// Queues the GEMM, after any tuning that the options ask for.
    ///
    /// # Safety
    ///
    /// `check` has passed on `gpu`'s stream, and `b` describes its storage and scales truly.
    #[inline]
    pub unsafe fn launch(&self, gpu: Launch) -> Result<()> {
        let mut args = self.raw_args(gpu);
        if let Some(tuner) = self.options.autotuner {
            // SAFETY: the caller's promise is passed on.
            let tuned = unsafe { tuner.choose(gpu.queue(), self) }?;
            args.plan = tuned.map_or(args.plan, Plan::as_raw);
        }
        // SAFETY: every pointer is a checked view on this GPU, which `gpu` keeps alive.
        unsafe { self.launch_raw(gpu, &args) }
    }

    /// # Safety
    ///
    /// `args` is valid until the work has run, and its `b` is stored as this call's is.
    #[inline]
    pub(crate) unsafe fn launch_raw(&self, gpu: Launch, args: &sys::fp8_gemm_args) -> Result<()> {
        let (context, stream) = (gpu.context(), gpu.stream());
        // SAFETY: the caller vouches for `args`.
        unsafe {
            match (self.b.sparse, self.options.settings.backend) {
                (false, Backend::Cutlass) => ffi!(fp8_gemm(context, args, stream)),
                (false, Backend::Reference) => ffi!(fp8_gemm_reference(context, args, stream)),
                (true, _) => ffi!(fp8_sparse_gemm(context, args, self.b.storage.len(), stream)),
            }
        }
        .map_err(|error| error.in_op(self.op))
    }

    pub(crate) fn raw_args(&self, gpu: Launch) -> sys::fp8_gemm_args {
        let Self { a, b, options, .. } = self;
        let settings = &options.settings;
        sys::fp8_gemm_args {
            struct_size: size_of::<sys::fp8_gemm_args>(),
            a: gpu.matrix(&a.codes()),
            b: sys::fp8_matrix {
                rows: b.shape[0] as i64,
                cols: b.shape[1] as i64,
                dtype: raw_dtype(b.format.into()),
                ..gpu.matrix(&b.storage)
            },
            a_scales: gpu.scales(&a.scales(), a.granularity()),
            b_scales: gpu.scales(&b.scales, b.granularity),
            bias: options
                .bias
                .as_ref()
                .map(|bias| gpu.matrix(bias))
                .unwrap_or_default(),
            out: gpu.matrix(&self.out.view()),
            out_multiplier: optional_pointer(gpu, options.result_multiplier),
            out_amax: optional_pointer(gpu, self.amax.as_ref().map(TensorMut::view)),
            accumulation: settings.raw_accumulation(),
            flags: settings.raw_flags(),
            sm_limit: settings.raw_sm_limit(),
            plan: settings.plan.map_or(ptr::null(), Plan::as_raw),
            workspace: optional_pointer(gpu, self.workspace.as_ref().map(TensorMut::view)),
            workspace_bytes: self.workspace.as_ref().map_or(0, TensorMut::len),
            batch: ptr::null(),
        }
    }
}

fn optional_pointer<T>(gpu: Launch, view: Option<TensorRef>) -> *mut T {
    view.map_or(ptr::null_mut(), |view| gpu.pointer(&view))
}

#[doc(hidden)]
pub fn product_shape(op: &str, a: Shape, b: Shape) -> Result<Shape> {
    let [n, k] = *b else {
        return Err(error!(
            InvalidArgument,
            "{op}: `b` must be a matrix of N×K, but it is {b}"
        ));
    };
    ensure!(
        a.last() == Some(&k),
        "{op}: `a` and `b` must both have K columns, but `a` is {a} and `b` is {b}"
    );
    Ok(a.with_cols(n))
}

pub(super) fn check_output_dtype(op: &str, settings: &Settings) -> Result<()> {
    let dtype = settings.out_dtype;
    ensure!(
        dtype.is_high_precision() || matches!(dtype, DType::E4M3 | DType::E5M2),
        "{op}: `out` must be f32, f16, bf16, E4M3 or E5M2, but it is {dtype}"
    );
    ensure!(
        dtype.is_high_precision() || !settings.add_to_output,
        "{op}: adding to the output needs an `out` of f32, f16 or bf16, but it is {dtype}"
    );
    Ok(())
}

#[doc(hidden)]
pub fn check_tensor_core_format(op: &str, name: &str, format: Format) -> Result<()> {
    match format {
        Format::E4M3 | Format::E5M2 => Ok(()),
        _ => Err(error!(
            Unsupported,
            "{op}: `{name}` is {format}, which NVIDIA's tensor cores cannot multiply; \
             requantize it to E4M3 or E5M2"
        )),
    }
}

#[doc(hidden)]
pub fn check_granularity(op: &str, name: &str, granularity: Granularity) -> Result<()> {
    match granularity {
        Granularity::PerTensor | Granularity::PerRow => Ok(()),
        _ => Err(error!(
            Unsupported,
            "{op}: `{name}` must be scaled per tensor or per row, but it is scaled {granularity}"
        )),
    }
}

fn check_one_f32(op: &str, name: &str, tensor: &TensorRef) -> Result<()> {
    ensure!(
        tensor.len() == 1 && tensor.dtype() == DType::F32,
        "{op}: `{name}` must be one f32, but it is {} of {}",
        tensor.shape(),
        tensor.dtype()
    );
    Ok(())
}
