//! Quantizes a weight whose rows are spread over every GPU, and gathers it as FP8 bytes.
//!
//! The ranks all-reduce amax with NCCL, so each casts its shard under the whole weight's scale, and
//! the all-gather moves half the bytes that bf16 would.
//!
//! ```sh
//! cargo run --release -p fp8-ops --features cuda --example sharded_quantize
//! ```

use std::error::Error;
use std::process::ExitCode;
use std::ptr;

use cudarc::nccl::result::{self as nccl, NcclError, NcclStatus};
use cudarc::nccl::sys::{self, ncclComm_t, ncclDataType_t, ncclRedOp_t};
use fp8_ops::{
    Device, Format, Granularity, ScaleRule, ScaledTensor, Scaling, Tensor, TensorRef, amax, bf16,
    quantize, quantize_with,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SHARD_ROWS: usize = 1024;
/// A multiple of 16, so that rows of codes have no padding and a shard is one run of bytes.
const COLS: usize = 4096;
const FORMAT: Format = Format::E4M3;

const NO_NCCL: &str = "cannot load libnccl.so. Install NCCL's development package; or, given only \
    libnccl.so.2, as in PyTorch's nvidia/nccl/lib, link libnccl.so to it in a folder on LD_LIBRARY_PATH";

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let mut gpus = vec![Device::cuda(0)?];
    gpus.extend((1..).map_while(|ordinal| Device::cuda(ordinal).ok()));
    let comms = connect(gpus.len())?;

    // The values grow from row to row, so that no two ranks find the same amax.
    let shape = [gpus.len() * SHARD_ROWS, COLS];
    let value = |index: usize| bf16::from_f32((index as f32).sin() * (1 + index / COLS) as f32);
    let values: Vec<bf16> = (0..shape[0] * COLS).map(value).collect();
    let weight = TensorRef::from_slice(&values, shape)?;

    let mut ranks = Vec::new();
    for (index, (gpu, comm)) in gpus.into_iter().zip(comms).enumerate() {
        let shard = weight
            .slice_rows(index * SHARD_ROWS..(index + 1) * SHARD_ROWS)?
            .to_device(&gpu)?;
        ranks.push(Rank {
            amax: amax(&shard, Granularity::PerTensor)?,
            gathered: Tensor::zeros(&gpu, FORMAT.into(), shape)?,
            shard,
            comm,
            gpu,
        });
    }
    together(ranks.iter_mut().map(Rank::all_reduce_amax))?;
    let shards = ranks
        .iter()
        .map(Rank::quantize)
        .collect::<fp8_ops::Result<Vec<_>>>()?;
    together(
        ranks
            .iter_mut()
            .zip(&shards)
            .map(|(rank, shard)| rank.all_gather(shard)),
    )?;
    // A tensor knows nothing of NCCL's work on it, so wait before any is read or dropped.
    ranks
        .iter()
        .try_for_each(|rank| rank.gpu.default_stream().synchronize())?;

    let whole = quantize(weight, FORMAT, Granularity::PerTensor)?;
    let expected = (
        whole.codes().to_vec::<u8>()?,
        whole.scales().to_vec::<f32>()?,
    );
    for (rank, shard) in ranks.iter().zip(&shards) {
        if (rank.gathered.to_vec()?, shard.scales().to_vec()?) != expected {
            return Err(format!("{} differs from the weight quantized at once", rank.gpu).into());
        }
    }
    println!(
        "{} rank(s) gathered {}, equal to the weight quantized at once",
        ranks.len(),
        whole.shape()
    );
    Ok(())
}

/// One GPU's part. Its ops and its collectives share the default stream, which orders them.
struct Rank {
    gpu: Device,
    comm: ncclComm_t,
    shard: Tensor,
    amax: Tensor,
    gathered: Tensor,
}

impl Rank {
    /// As integers, magnitudes keep their order and NaN is the largest, so one rank's NaN reaches all.
    fn all_reduce_amax(&mut self) -> Result<()> {
        let (amax, stream) = (
            self.amax.view_mut().as_mut_ptr(),
            self.gpu.default_stream().as_raw(),
        );
        let (bits, max) = (ncclDataType_t::ncclUint32, ncclRedOp_t::ncclMax);
        // SAFETY: `amax` is one f32 on this rank's GPU, and outlives the stream's work.
        check(unsafe { nccl::all_reduce(amax, amax, 1, bits, max, self.comm, stream.cast()) })
    }

    fn quantize(&self) -> fp8_ops::Result<ScaledTensor> {
        let scaling = Scaling::FromAmax(self.amax.view(), ScaleRule::new());
        quantize_with(&self.shard, FORMAT, Granularity::PerTensor, scaling)
    }

    fn all_gather(&mut self, shard: &ScaledTensor) -> Result<()> {
        let (codes, stream) = (shard.codes(), self.gpu.default_stream().as_raw());
        let (gathered, bytes) = (
            self.gathered.view_mut().as_mut_ptr(),
            ncclDataType_t::ncclUint8,
        );
        // SAFETY: both are packed and outlive the stream's work, and `gathered` has room for all ranks.
        check(unsafe {
            nccl::all_gather(
                codes.as_ptr(),
                gathered,
                codes.len(),
                bytes,
                self.comm,
                stream.cast(),
            )
        })
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        // SAFETY: the communicator is this rank's alone, and is not used again.
        let _ = unsafe { nccl::comm_destroy(self.comm) };
    }
}

/// A communicator for each of the first `count` GPUs.
fn connect(count: usize) -> Result<Vec<ncclComm_t>> {
    // SAFETY: loading NCCL is harmless. Without this check, cudarc would panic if it is missing.
    if !unsafe { sys::is_culib_present() } {
        return Err(NO_NCCL.into());
    }
    let mut comms = vec![ptr::null_mut(); count];
    // SAFETY: there is room for `count`, and a null list of devices means the first ones.
    check(unsafe { nccl::comm_init_all(comms.as_mut_ptr(), count.try_into()?, ptr::null()) })?;
    Ok(comms)
}

/// One thread must queue every rank's call as a group, or the first would wait for the others.
fn together(calls: impl Iterator<Item = Result<()>>) -> Result<()> {
    check(nccl::group_start())?;
    let queued: Result<()> = calls.collect();
    queued.and(check(nccl::group_end()))
}

fn check(result: std::result::Result<NcclStatus, NcclError>) -> Result<()> {
    result.map(drop).map_err(|NcclError(code)| {
        format!("NCCL failed with {code:?}; set NCCL_DEBUG=WARN to see why").into()
    })
}
