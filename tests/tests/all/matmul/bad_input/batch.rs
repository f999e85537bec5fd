//! The part of the table that is about batches and groups.

use fp8_ops::{BatchMut, BatchRef, Groups, ScaledBatch, TensorRef, grouped_mm_into};
use fp8_tests::matmul::{BatchCase, Routing};

use super::*;

on_each_device!(rust_refuses_each_and_writes_nothing);

const COUNT: usize = 3;
const M: usize = 20;
const N: usize = 24;
const K: usize = 32;

/// `args.batch` is not set, since a copy of this struct would still point to the original's.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub args: fp8_gemm_args,
    pub batch: fp8_gemm_batch,
}

impl Call {
    /// The address of the last element of the last output.
    fn end_of_out<T>(&self) -> *mut T {
        (self
            .args
            .out
            .data
            .wrapping_byte_add(4 * (COUNT * M * N - 1)))
        .cast()
    }
}

pub(super) const FAULTS: &[Fault<Call>] = &[
    // Strides
    invalid(&["stride", "16", "632"], |call| call.batch.a_stride = 632),
    invalid(&["stride", "16", "760"], |call| call.batch.b_stride = 760),
    invalid(&["overflows"], |call| call.batch.b_stride = 1 << 62),
    invalid(&["1152921504606846976"], |call| call.batch.count = 1 << 60),
    // Outputs that overlap each other
    invalid(&["overlap"], |call| call.batch.out_stride = 0),
    invalid(&["overlap"], |call| call.batch.out_stride = N as i64),
    invalid(&["overlap"], |call| call.batch.out_stride -= 1),
    // An overlap that the first GEMM does not have
    invalid(&["`out`", "overlap", "scales`"], |call| {
        call.args.a_scales.data = call.end_of_out()
    }),
    invalid(&["`out`", "overlap", "`b`"], |call| {
        call.args.b.data = call.args.out.data.wrapping_byte_sub(2 * N * K)
    }),
    invalid(&["`out`", "overlap"], |call| {
        call.batch.counts = call.end_of_out()
    }),
    // Groups
    invalid(&["aligned", "4 bytes"], |call| {
        call.batch.counts = call.batch.counts.wrapping_byte_add(2)
    }),
    invalid(&["`offsets`"], |call| {
        std::mem::swap(&mut call.batch.offsets, &mut call.batch.counts)
    }),
];

/// The memory of a good call, whose groups are in the masked layout.
pub(super) struct Fixture {
    case: BatchCase,
    out: Tensor,
}

impl Fixture {
    pub fn new(device: &Device) -> Self {
        let routing = Routing::Masked(vec![M as i32; COUNT]);
        let mut spec = Spec::new([M, N, K], Data::Integers).routed(routing);
        spec.spec.bias = None;
        Self {
            case: spec.on(device),
            out: upload(
                device,
                &[UNTOUCHED; COUNT * M * N],
                DType::F32,
                [COUNT * M, N],
            ),
        }
    }

    pub fn good_call(&self) -> Call {
        fn first(tensor: &Tensor) -> TensorRef<'_> {
            (tensor.view().slice_rows(..tensor.rows() / COUNT)).expect("it is in bounds")
        }
        let BatchCase { a, b, values, .. } = &self.case;
        let args = fp8_gemm_args {
            struct_size: size_of::<fp8_gemm_args>(),
            a: matrix(first(&a.codes)),
            b: matrix(first(&b.codes)),
            a_scales: per_row(first(&a.scales)),
            b_scales: per_row(first(&b.scales)),
            out: matrix(first(&self.out)),
            ..Default::default()
        };
        let batch = fp8_gemm_batch {
            struct_size: size_of::<fp8_gemm_batch>(),
            count: COUNT as i64,
            a_stride: (M * K) as i64,
            b_stride: (N * K) as i64,
            a_scales_stride: M as i64,
            b_scales_stride: N as i64,
            out_stride: (M * N) as i64,
            counts: values.view().as_ptr().cast(),
            ..Default::default()
        };
        Call { args, batch }
    }

    pub fn assert_all_refused(
        &self,
        faults: &[Fault<Call>],
        api: impl Fn(&Call) -> Result<()>,
    ) -> Result<()> {
        assert_all_refused(faults, self.good_call(), api, &[&self.out])
    }

    /// Checks the output of a good call on the default stream.
    pub fn assert_right(&self) -> Result<()> {
        self.out.device().default_stream().synchronize()?;
        (self.case).assert_right(&download(&self.out), &self.case.options(DType::F32));
        Ok(())
    }
}

fn call_rust(device: &Device, Call { args, batch }: &Call) -> Result<()> {
    let count = batch.count as usize;
    let firsts = [
        (view(device, args.a)?, batch.a_stride),
        (scales(device, args.a_scales)?, batch.a_scales_stride),
        (view(device, args.b)?, batch.b_stride),
        (scales(device, args.b_scales)?, batch.b_scales_stride),
    ];
    let [a, a_scales, b, b_scales] = firsts.each_ref().map(|(first, stride)| {
        // SAFETY: the fixture outlives the call. A view that breaks a rule is refused before use.
        unsafe { BatchRef::from_raw_parts(first.view(), count, *stride as usize) }
    });
    let a = ScaledBatch::from_parts(a?, a_scales?, granularity(args.a_scales))?;
    let b = ScaledBatch::from_parts(b?, b_scales?, granularity(args.b_scales))?;
    let (out, out_stride) = (view(device, args.out)?, batch.out_stride as usize);
    // SAFETY: as above.
    let out = unsafe { BatchMut::from_raw_parts(out, count, out_stride) }?;
    // SAFETY: as above.
    let values = |data: *const i32| unsafe {
        TensorRef::from_raw_parts(device, data.cast(), DType::I32, [count], count)
    };
    let groups = match batch.offsets.is_null() {
        true => Groups::slots(values(batch.counts)?),
        false => Groups::packed(values(batch.offsets)?),
    };
    let (options, workspace) = (MatmulOptions::new(DType::F32), &mut Workspace::default());
    grouped_mm_into(
        &device.default_stream(),
        a,
        b,
        groups,
        &options,
        out,
        workspace,
    )
}

fn rust_refuses_each_and_writes_nothing(device: &Device) -> Result<()> {
    let fixture = Fixture::new(device);
    fixture.assert_all_refused(FAULTS, |call| call_rust(device, call))?;
    call_rust(device, &fixture.good_call())?;
    fixture.assert_right()
}
