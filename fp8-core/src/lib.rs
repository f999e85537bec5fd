//! FP8 formats, tensors, devices and streams.
