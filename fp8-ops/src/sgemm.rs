//! The f32 GEMM behind every product on the CPU, from the `gemm` crate.

use gemm_common::Parallelism;

/// The values of a matrix, and the elements from one row to the next and from one column to the
/// next.
pub(crate) type Strided<'a> = (&'a [f32], [usize; 2]);

/// `out[M, N] += a[M, K] · b[K, N]`, on this thread. `out` is row-major and packed.
pub(crate) fn add_product(out: &mut [f32], [m, n, k]: [usize; 3], a: Strided, b: Strided) {
    if m == 0 || n == 0 || k == 0 {
        return;
    }
    let ((a, [a_row, a_col]), (b, [b_row, b_col])) = (a, b);
    assert!(m * n <= out.len() && (m - 1) * a_row + (k - 1) * a_col < a.len());
    assert!((k - 1) * b_row + (n - 1) * b_col < b.len());
    let gemm = gemm_f32::gemm::f32::get_gemm_fn();
    // Its kernels want a column-major result, so it computes the transpose, bᵀ · aᵀ. Each matrix
    // is a pointer, a column stride and a row stride.
    #[rustfmt::skip]
    // SAFETY: by the assertions, the sizes and strides stay within the three slices.
    unsafe {
        gemm(
            n, m, k,
            out.as_mut_ptr(), n as isize, 1, true,
            b.as_ptr(), b_row as isize, b_col as isize,
            a.as_ptr(), a_row as isize, a_col as isize,
            1.0, 1.0, false, false, false, Parallelism::None,
        )
    };
}
