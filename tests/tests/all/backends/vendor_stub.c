/* As much of cuBLASLt and cuDNN as it takes to load. The test defines the version, MAJOR.MINOR.7,
 * and COMPLETE, without which the library has no other function. */

int cublasLtGetProperty(int property, int* value) {
  const int version[] = {MAJOR, MINOR, 7};
  *value = version[property];
  return 0;
}

int cudnnGetProperty(int property, int* value) { return cublasLtGetProperty(property, value); }

#if COMPLETE
#define FAILS(name) \
  int name(void) { return 1; }

FAILS(cublasLtGetStatusName)
FAILS(cublasLtCreate)
FAILS(cublasLtMatrixLayoutCreate)
FAILS(cublasLtMatrixLayoutSetAttribute)
FAILS(cublasLtMatrixLayoutDestroy)
FAILS(cublasLtMatmulDescCreate)
FAILS(cublasLtMatmulDescSetAttribute)
FAILS(cublasLtMatmulDescDestroy)
FAILS(cublasLtMatmulPreferenceCreate)
FAILS(cublasLtMatmulPreferenceSetAttribute)
FAILS(cublasLtMatmulPreferenceDestroy)
FAILS(cublasLtMatmulAlgoGetHeuristic)
FAILS(cublasLtMatmul)
#endif
