#ifdef __cplusplus
extern "C" {
#endif

/* ---- Casts and quantization ------------------------------------------------------------- */

#ifdef __cplusplus
}
#endif
