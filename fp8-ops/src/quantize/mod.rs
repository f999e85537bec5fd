//! Casts and quantization.
