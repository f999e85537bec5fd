//! The GEMM of a frozen layer whose weight is not quantized.

use std::ops::Range;

use fp8_core::plumbing::{Launch, check_placement, ensure, error, ffi, sys};
use fp8_core::{DType, Overflow, Result, TensorMut, TensorRef};
use multiversion::multiversion;
use rayon::prelude::*;

use super::FORWARD;
use crate::linear::checks::check_matrix;
use crate::linear::runner::Runner;
use crate::quantize::{check_high_precision, chunks, combine, load, store};
use crate::vendor::UnquantizedMm;
use crate::{Backend, MatmulOptions};

/// The rows of the weight in one task on the CPU, whose values in f32 stay in the cache.
const BAND_ROWS: usize = 32;

/// `out = x · weightᵀ + bias`. The shapes fit, and `x` has the weight's dtype.
pub(super) fn multiply<'r>(
    runner: &mut Runner<'r>,
    x: TensorRef<'r>,
    weight: TensorRef<'r>,
    options: &MatmulOptions<'r>,
    out: TensorRef<'r>,
) -> Result<()> {
    let (bias, settings) = (options.bias, options.settings);
    check_high_precision(FORWARD, "out", out.dtype())?;
    ensure!(
        options.result_multiplier.is_none(),
        FORWARD, "result_multiplier" => "is for FP8 output, but `out` is {}",
        out.dtype()
    );
    check_matrix(FORWARD, "bias", bias.as_ref(), [1, weight.rows()])?;
    let inputs = [("weight", Some(&weight)), ("bias", bias.as_ref())];
    let outputs = [("out", Some(&out))];
    check_placement(FORWARD, &x.device().default_stream(), &inputs, &outputs)?;
    if matches!(settings.backend, Backend::CublasLt | Backend::Cudnn) && !x.device().is_cpu() {
        check_vendor(options, weight.dtype())?;
        let product = UnquantizedMm {
            op: FORWARD,
            a: x,
            b: weight,
            transposed: [false, true],
            bias,
            add_to_output: settings.add_to_output,
        };
        return runner.multiply_unquantized(product, weight.dtype(), out);
    }
    let Some(stream) = runner.stream else {
        return Ok(());
    };

    let out = runner.writable(out)?;
    let Some(gpu) = Launch::on(stream) else {
        return multiply_on_cpu(x, weight, options, out);
    };
    let args = sys::fp8_gemm_args {
        struct_size: size_of::<sys::fp8_gemm_args>(),
        a: gpu.matrix(&x),
        b: gpu.matrix(&weight),
        bias: bias.map(|bias| gpu.matrix(&bias)).unwrap_or_default(),
        out: gpu.matrix(&out.view()),
        flags: settings.raw_flags(),
        sm_limit: settings.raw_sm_limit(),
        ..Default::default()
    };
    // SAFETY: every matrix is a whole view on this GPU, which `gpu` keeps alive.
    unsafe { ffi!(fp8_unquantized_gemm(gpu.context(), &args, gpu.stream()) as FORWARD) }
}

/// Checks that the vendor in `options` can do all that they ask, with a weight of `dtype` as it is.
fn check_vendor(options: &MatmulOptions, dtype: DType) -> Result<()> {
    let (settings, out) = (options.settings, options.out_dtype());
    let lack = if settings.backend == Backend::Cudnn {
        "takes no weight that is not quantized".into()
    } else if settings.batch_invariant {
        "is not batch invariant".into()
    } else if settings.sm_limit > 0 {
        "takes no `sm_limit` with a weight that is not quantized".into()
    } else if ![dtype, DType::F32].contains(&out) {
        format!("writes a product of {dtype} in that or in f32, but `out` is {out}")
    } else {
        return Ok(());
    };
    Err(error!(
        Unsupported,
        FORWARD => "the back end `{}` {lack}; use `auto`",
        settings.backend
    ))
}

/// Unlike [`UnquantizedMm`], it converts the weight piece by piece, and has work for every thread
/// even with one row of `x`.
fn multiply_on_cpu(
    x: TensorRef,
    weight: TensorRef,
    options: &MatmulOptions,
    mut out: TensorMut,
) -> Result<()> {
    let (x, k) = (load_rows(&x, 0..x.rows()), weight.cols());
    let mut bands = Vec::new();
    for rows in chunks(0..weight.rows(), BAND_ROWS) {
        let band;
        (band, out) = out.split_at_col(rows.len())?;
        bands.push((rows, band));
    }
    bands.into_par_iter().for_each(|(rows, mut out)| {
        let band = load_rows(&weight, rows.clone());
        let [mut sums, mut terms] = [0; 2].map(|_| vec![0.0; rows.len()]);
        for row in 0..out.rows() {
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = dot(&x[row * k..][..k], &band[index * k..][..k]);
            }
            let old = options.settings.add_to_output.then(|| (out.view(), row, 0));
            let bias = options.bias.map(|bias| (bias, 0, rows.start));
            for (tensor, row, col) in bias.into_iter().chain(old) {
                load(&tensor, row, col, &mut terms);
                combine(&mut sums, &terms, |sum, term| sum + term);
            }
            store(&sums, Overflow::default(), &mut out, row, 0);
        }
    });
    Ok(())
}

fn load_rows(matrix: &TensorRef, rows: Range<usize>) -> Vec<f32> {
    let mut values = vec![0.0; rows.len() * matrix.cols()];
    for (row, values) in rows.zip(values.chunks_mut(matrix.cols().max(1))) {
        load(matrix, row, 0, values);
    }
    values
}

/// It has interleaved partial sums, so that it vectorizes.
#[multiversion(targets = "simd")]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 32;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| a * b);
    sums.into_iter().chain(rest).sum()
}
