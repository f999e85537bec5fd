//! FP8 formats and their casts.
