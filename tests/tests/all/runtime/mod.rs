//! Devices, streams, graphs and tensors.

#[cfg(feature = "cuda")]
mod driver;
#[cfg(feature = "cuda")]
mod foreign_capture;
mod graphs;
mod heap;
#[cfg(feature = "cuda")]
mod interop;
mod recordable;
mod scaled;
mod streams;
mod tensors;
#[cfg(feature = "cuda")]
mod thread_context;

use fp8_ops::{DType, Device, Result, Stream, Tensor, Workspace, scaled_mm_into};
use fp8_tests::download;
use fp8_tests::matmul::{Case, Data, Spec};

/// A GEMM with an exact answer, and its output: work to put on streams.
struct Job {
    case: Case,
    out: Tensor,
}

impl Job {
    fn new(device: &Device) -> Result<Self> {
        Self::of_size(device, [24, 72, 160])
    }

    fn of_size(device: &Device, sizes: [usize; 3]) -> Result<Self> {
        let out = Tensor::zeros(device, DType::F32, &sizes[..2])?;
        Ok(Self {
            case: Spec::new(sizes, Data::Integers).on(device),
            out,
        })
    }

    fn queue(&mut self, stream: &Stream) -> Result<()> {
        let (Case { a, b, .. }, options) = (&self.case, self.case.options(DType::F32));
        scaled_mm_into(
            stream,
            a,
            b,
            &options,
            &mut self.out,
            &mut Workspace::default(),
        )
    }

    #[track_caller]
    fn assert_done(&self) {
        self.case
            .assert_right(&download(&self.out), &self.case.options(DType::F32));
    }
}

/// Keeps `stream` busy for some milliseconds, so that what follows is queued long before it runs.
fn stall(stream: &Stream) -> Result<()> {
    use fp8_ops::{Format, Granularity, MatmulOptions, ScaledTensor};
    let device = stream.device();
    let zeros = ScaledTensor::zeros(
        device,
        Format::E4M3,
        [1024, 2048],
        Granularity::PerTensor,
        DType::F32,
    )?;
    let mut out = Tensor::zeros(device, DType::BF16, [1024, 1024])?;
    let on_one_sm = MatmulOptions::new(DType::BF16).sm_limit(1);
    (0..50).try_for_each(|_| {
        scaled_mm_into(
            stream,
            &zeros,
            &zeros,
            &on_one_sm,
            &mut out,
            &mut Workspace::default(),
        )
    })
}

/// New tensors of NaN in each size that a [`Job`] uses, which take over any memory freed too soon.
fn scribble(device: &Device) -> Result<Vec<Tensor>> {
    let sizes = [24 * 160, 72 * 160, 24 * 4, 72 * 4].repeat(4);
    sizes
        .into_iter()
        .map(|bytes| Tensor::from_slice(device, &vec![0xFFu8; bytes], [bytes]))
        .collect()
}
