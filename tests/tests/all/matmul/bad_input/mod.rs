//! One table of bad inputs, run through both the Rust API and the C API.

mod batch;
#[cfg(feature = "cuda")]
mod c_api;
mod raw;

use std::ptr;

use fp8_ops::{
    DType, Device, ErrorKind, Granularity, MatmulOptions, Result, ScaledTensorRef, Tensor,
    Workspace, scaled_mm, scaled_mm_amax_into, weight_only_mm_into,
};
use fp8_sys::*;
use fp8_tests::matmul::{Case, Data, Spec};
use fp8_tests::{assert_error, download, on_each_device, on_gpu, upload};

use self::raw::{floats, granularity, matrix, per_row, scales, view};

on_each_device!(
    rust_refuses_each_and_writes_nothing,
    ranks_and_dtypes_must_fit
);
on_gpu!(every_tensor_must_be_on_the_streams_device);

const SIZES: [usize; 3] = [233, 128, 32];
const UNTOUCHED: f32 = 7.0;

/// A change to a good call, and the words that the error must have, in upper or lower case.
struct Fault<Call = fp8_gemm_args> {
    kind: ErrorKind,
    words: &'static [&'static str],
    apply: fn(&mut Call),
}

const fn invalid<Call>(words: &'static [&'static str], apply: fn(&mut Call)) -> Fault<Call> {
    Fault {
        kind: ErrorKind::InvalidArgument,
        words,
        apply,
    }
}

const fn unsupported<Call>(words: &'static [&'static str], apply: fn(&mut Call)) -> Fault<Call> {
    Fault {
        kind: ErrorKind::Unsupported,
        words,
        apply,
    }
}

/// Calls `api` with every fault, then checks that nothing was written.
fn assert_all_refused<Call: Copy>(
    faults: &[Fault<Call>],
    good_call: Call,
    api: impl Fn(&Call) -> Result<()>,
    outputs: &[&Tensor],
) -> Result<()> {
    let mut failures = Vec::new();
    for Fault { kind, words, apply } in faults {
        let mut call = good_call;
        apply(&mut call);
        let outcome = api(&call);
        let names_it = |error: &fp8_ops::Error| {
            let message = error.to_string().to_lowercase();
            error.kind() == *kind && words.iter().all(|word| message.contains(word))
        };
        if !outcome.as_ref().is_err_and(names_it) {
            failures.push(format!(
                "expected {kind:?} naming {words:?}, but got {outcome:?}"
            ));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    for &output in outputs {
        output.device().default_stream().synchronize()?;
        assert!(download(output).iter().all(|&value| value == UNTOUCHED));
    }
    Ok(())
}

/// Reinterprets the bytes of `a` as 100 rows of f16.
fn make_weight_only(call: &mut fp8_gemm_args) {
    (call.a.dtype, call.a.rows, call.out.rows) = (FP8_DTYPE_F16, 100, 100);
    call.a_scales = fp8_scales::default();
}

const FAULTS: &[Fault] = &[
    // Shapes
    invalid(&["233×32", "128×16", "k columns"], |call| {
        call.b.cols = 16
    }),
    invalid(&["`out`", "233×128", "232×128"], |call| {
        call.out.rows = 232
    }),
    invalid(&["`out`", "233×128", "233×64"], |call| call.out.cols = 64),
    invalid(&["`bias`", "128", "127"], |call| call.bias.cols = 127),
    invalid(&["k must be a multiple of 16", "233×31", "pad_k"], |call| {
        (call.a.cols, call.b.cols) = (31, 31)
    }),
    // Dtypes
    invalid(&["fp8", "f16"], |call| {
        (call.a.dtype, call.a.rows, call.out.rows) = (FP8_DTYPE_F16, 100, 100)
    }),
    invalid(&["fp8", "f16"], |call| {
        (call.b.dtype, call.b.rows) = (FP8_DTYPE_F16, 50)
    }),
    invalid(&["`out`", "e4m3fnuz"], |call| {
        call.out.dtype = FP8_DTYPE_E4M3FNUZ
    }),
    invalid(&["`bias`", "e5m2"], |call| call.bias.dtype = FP8_DTYPE_E5M2),
    invalid(&["multiplier", "fp8 output", "f32"], |call| {
        call.out_multiplier = call.a_scales.data
    }),
    invalid(&["adding to the output", "e4m3"], |call| {
        (call.out.dtype, call.flags) = (FP8_DTYPE_E4M3, FP8_GEMM_ADD_TO_OUTPUT)
    }),
    // Scales
    invalid(&["233×32", "128×1"], |call| {
        std::mem::swap(&mut call.a_scales, &mut call.b_scales)
    }),
    invalid(&["128×32", "1×1", "128×1"], |call| {
        call.b_scales.block_rows = FP8_WHOLE_AXIS
    }),
    invalid(&["128×32", "1×1", "128×1"], |call| {
        (call.a_scales.block_cols, call.b_scales.block_cols) = (128, 128);
        call.b_scales.block_rows = 128;
    }),
    unsupported(&["`b`", "per tensor or per row"], |call| {
        call.b_scales.block_cols = 128
    }),
    unsupported(&["`b`", "per tensor or per row"], |call| {
        (call.b_scales.block_rows, call.b_scales.block_cols) = (128, 128);
        call.b_scales.rows = 1;
    }),
    unsupported(&["`a`", "128"], |call| call.a_scales.block_cols = 128),
    unsupported(&["`a`", "128"], |call| {
        (call.a_scales.block_cols, call.b_scales.block_cols) = (128, 128);
        (call.a_scales.block_rows, call.a_scales.rows) = (128, 2);
    }),
    // Weight-only
    unsupported(&["`b`", "per tensor or per row", "128×128"], |call| {
        make_weight_only(call);
        call.b_scales.block_cols = 128;
    }),
    invalid(&["128×32", "1×1", "128×1"], |call| {
        make_weight_only(call);
        (call.b_scales.block_rows, call.b_scales.block_cols) = (128, 128);
    }),
    invalid(&["stride", "`a`", "multiple of", "36"], |call| {
        make_weight_only(call);
        call.a.stride = 36;
    }),
    // Strides and alignment
    invalid(&["stride", "32", "16"], |call| call.a.stride = 16),
    invalid(&["stride", "128", "127"], |call| call.out.stride = 127),
    invalid(&["stride", "`b`", "multiple of 16", "24"], |call| {
        (call.a.cols, call.b.cols, call.b.stride) = (16, 16, 24)
    }),
    invalid(&["`a`", "aligned to 16"], |call| {
        (call.a.cols, call.b.cols, call.a.data) = (16, 16, call.a.data.wrapping_byte_add(8))
    }),
    invalid(&["aligned", "4 bytes"], |call| {
        call.out.data = call.out.data.wrapping_byte_add(2)
    }),
    invalid(&["aligned", "4 bytes"], |call| {
        call.a_scales.data = call.a_scales.data.wrapping_byte_add(1)
    }),
    // Null pointers
    invalid(&["null"], |call| call.a.data = ptr::null_mut()),
    invalid(&["null"], |call| call.b_scales.data = ptr::null_mut()),
    invalid(&["null"], |call| call.bias.data = ptr::null_mut()),
    invalid(&["null"], |call| call.out.data = ptr::null_mut()),
    // Sizes that overflow
    invalid(&["overflows"], |call| call.a.rows = i64::MAX),
    invalid(&["overflows"], |call| call.out.stride = 1 << 60),
    // Aliased outputs
    invalid(&["`out`", "overlap", "`a`"], |call| {
        call.a.data = call.out.data.wrapping_byte_add(4096)
    }),
    invalid(&["`out`", "overlap", "`b`"], |call| {
        call.b.data = call.out.data
    }),
    invalid(&["`out`", "overlap", "scales`"], |call| {
        call.a_scales.data = call.out.data.cast()
    }),
    invalid(&["`out`", "overlap", "`bias`"], |call| {
        call.bias.data = call.out.data.wrapping_byte_add((233 - 1) * 128 * 4)
    }),
    invalid(&["amax`", "overlap", "`out`"], |call| {
        call.out_amax = call.out.data.cast()
    }),
];

/// The memory of a good call.
struct Fixture {
    case: Case,
    out: Tensor,
    amax: Tensor,
}

impl Fixture {
    fn new(device: &Device) -> Self {
        let [m, n, _] = SIZES;
        Self {
            case: Spec::new(SIZES, Data::Integers).on(device),
            out: upload(device, &vec![UNTOUCHED; m * n], DType::F32, [m, n]),
            amax: upload(device, &[UNTOUCHED], DType::F32, [1]),
        }
    }

    fn good_call(&self) -> fp8_gemm_args {
        let Case { a, b, bias, .. } = &self.case;
        fp8_gemm_args {
            struct_size: size_of::<fp8_gemm_args>(),
            a: matrix(a.codes()),
            b: matrix(b.codes()),
            a_scales: per_row(a.scales()),
            b_scales: per_row(b.scales()),
            bias: matrix(bias.as_ref().expect("the spec has a bias").view()),
            out: matrix(self.out.view()),
            out_amax: self.amax.view().as_ptr().cast_mut().cast(),
            ..Default::default()
        }
    }

    fn assert_all_refused(
        &self,
        faults: &[Fault],
        api: impl Fn(&fp8_gemm_args) -> Result<()>,
    ) -> Result<()> {
        assert_all_refused(faults, self.good_call(), api, &[&self.out, &self.amax])
    }

    /// Checks the output of a good call on the default stream.
    fn assert_right(&self) -> Result<()> {
        self.out.device().default_stream().synchronize()?;
        self.case
            .assert_right(&download(&self.out), &self.case.options(DType::F32));
        Ok(())
    }
}

/// Makes the call that `args` describe through the Rust API, as an engine with its own memory does.
fn call_rust(device: &Device, args: &fp8_gemm_args) -> Result<()> {
    let stream = device.default_stream();
    let (a, b) = (view(device, args.a)?, view(device, args.b)?);
    let (a_scales, b_scales) = (
        scales(device, args.a_scales)?,
        scales(device, args.b_scales)?,
    );
    let join = |codes, scales, raw| {
        ScaledTensorRef::from_parts(codes, scales, granularity(raw), DType::F32)
    };
    let scaled_a = (!a_scales.is_empty())
        .then(|| join(&a, &a_scales, args.a_scales))
        .transpose()?;
    let b = join(&b, &b_scales, args.b_scales)?;
    let (bias, out) = (view(device, args.bias)?, view(device, args.out)?);
    let multiplier = floats(device, args.out_multiplier, 1, 1).ok();
    let options = MatmulOptions::new(out.dtype())
        .bias(&bias)
        .add_to_output(args.flags & FP8_GEMM_ADD_TO_OUTPUT != 0);
    let options = (multiplier.iter()).fold(options, MatmulOptions::result_multiplier);
    let workspace = &mut Workspace::default();
    let Some(a) = scaled_a else {
        return weight_only_mm_into(&stream, &a, b, &options, out, workspace);
    };
    let amax = floats(device, args.out_amax, 1, 1)?;
    scaled_mm_amax_into(&stream, a, b, &options, out, amax, workspace)
}

fn rust_refuses_each_and_writes_nothing(device: &Device) -> Result<()> {
    let fixture = Fixture::new(device);
    fixture.assert_all_refused(FAULTS, |args| call_rust(device, args))?;
    call_rust(device, &fixture.good_call())?;
    fixture.assert_right()
}

/// The faults that the C API's structs cannot express.
fn ranks_and_dtypes_must_fit(device: &Device) -> Result<()> {
    let invalid = ErrorKind::InvalidArgument;
    let Fixture { case, mut out, .. } = Fixture::new(device);
    let (stream, options) = (device.default_stream(), MatmulOptions::new(DType::F32));
    let mut run = |b: ScaledTensorRef, options: MatmulOptions, amax: &mut Tensor| {
        scaled_mm_amax_into(
            &stream,
            &case.a,
            b,
            &options,
            &mut out,
            amax,
            &mut Workspace::default(),
        )
    };
    let one = &mut Tensor::zeros(device, DType::F32, [1])?;
    let two = &mut Tensor::zeros(device, DType::F32, [2])?;
    let stacked = ScaledTensorRef::from_parts(
        case.b.codes().reshape([2, 64, 32])?,
        case.b.scales(),
        Granularity::PerRow,
        DType::F32,
    )?;
    let b = case.b.view();
    assert_error(
        run(stacked, options, one),
        invalid,
        &["`b`", "matrix", "2×64×32"],
    );
    assert_error(
        run(b, MatmulOptions::new(DType::BF16), one),
        invalid,
        &["`out`", "bf16", "f32"],
    );
    assert_error(
        run(b, options.bias(b.scales()), one),
        invalid,
        &["`bias`", "128×1"],
    );
    assert_error(run(b, options, two), invalid, &["`amax`", "one f32"]);
    let to_fp8 = MatmulOptions::new(DType::E4M3).result_multiplier(&*two);
    assert_error(
        scaled_mm(&case.a, b, &to_fp8),
        invalid,
        &["`result_multiplier`", "one f32"],
    );
    assert_error(
        scaled_mm(&case.a, b, &MatmulOptions::new(DType::U8)),
        invalid,
        &["`out`", "u8"],
    );
    Ok(())
}

fn every_tensor_must_be_on_the_streams_device(gpu: &Device) -> Result<()> {
    let (cpu, invalid) = (Device::cpu(), ErrorKind::InvalidArgument);
    let (mut here, mut there) = (Fixture::new(gpu), Fixture::new(&cpu));
    let (a, b, options) = (&here.case.a, &here.case.b, here.case.options(DType::F32));
    assert_error(
        scaled_mm(a, &there.case.b, &options),
        invalid,
        &["`b`", "cuda:0", "cpu"],
    );
    assert_error(
        scaled_mm(a, b, &there.case.options(DType::F32)),
        invalid,
        &["`bias`", "cpu"],
    );

    let run = |device: &Device, out: &mut Tensor, workspace: &mut Workspace| {
        fp8_ops::scaled_mm_into(&device.default_stream(), a, b, &options, out, workspace)
    };
    let (empty, on_cpu) = (&mut Workspace::default(), &mut Workspace::new(&cpu, 64)?);
    assert_error(run(gpu, &mut there.out, empty), invalid, &["`out`", "cpu"]);
    assert_error(
        run(&cpu, &mut there.out, empty),
        invalid,
        &["`a`", "cuda:0"],
    );
    assert_error(
        run(gpu, &mut here.out, on_cpu),
        invalid,
        &["`workspace`", "cpu"],
    );
    run(gpu, &mut here.out, &mut Workspace::new(gpu, 64)?)?;
    here.assert_right()
}
