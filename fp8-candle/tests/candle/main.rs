//! Each body runs on the CPU and, with `cuda` and `--ignored`, on a GPU.

/// Makes tests from each `fn name(bridge: &Bridge) -> Result<()>`. A GPU test runs on both
/// kinds of stream that candle offers.
macro_rules! on_each_device {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use candle_core::Device;
            use fp8_candle::Bridge;

            #[test]
            fn cpu() -> anyhow::Result<()> {
                super::$name(&Bridge::new(&Device::Cpu)?)
            }

            #[cfg(feature = "cuda")]
            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() -> anyhow::Result<()> {
                super::$name(&Bridge::new(&Device::new_cuda(0)?)?)?;
                super::$name(&Bridge::new(&Device::new_cuda_with_stream(0)?)?)
            }
        }
    )+};
}

mod bad_input;
mod call;
mod checkpoint;
mod data;
mod experts;
mod frozen;
mod fused;
mod model;
mod parts;
mod training;
