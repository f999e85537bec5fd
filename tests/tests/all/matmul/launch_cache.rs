//! The C layer's launch cache, which serves calls that recur on the same buffers.

use fp8_ops::{
    Backend, BatchMut, BatchRef, DType, Device, Granularity, Groups, MatmulOptions, Result,
    ScaledBatch, Tensor, TensorMut, TensorRef, Workspace, batched_mm_into, grouped_mm_into,
    scaled_mm_amax_into,
};
use fp8_tests::matmul::{assert_same, constant};
use fp8_tests::{Random, download, on_each_device, on_gpu, upload};

on_each_device!(a_repeated_call_starts_its_amax_afresh);
on_gpu!(a_repeated_call_follows_each_argument_and_new_data);

/// A launch enters the cache on its second call, and is taken from it on its third.
const REPEATS: usize = 3;
/// The elements in each buffer, which hold every [`Place`] below.
const LEN: usize = 1 << 14;

/// Where an argument's matrices lie in their buffer, in elements.
#[derive(Clone, Copy, Debug)]
struct Place {
    dtype: DType,
    start: usize,
    stride: usize,
    batch_stride: usize,
}

impl Place {
    const fn new(dtype: DType, start: usize, stride: usize, batch_stride: usize) -> Self {
        Self {
            dtype,
            start,
            stride,
            batch_stride,
        }
    }

    fn first(self, buffer: &Tensor, shape: [usize; 2]) -> Result<TensorRef<'_>> {
        let data = (buffer.view().as_ptr()).wrapping_byte_add(self.start * self.dtype.size());
        // SAFETY: the matrix lies within `buffer`, which stays borrowed.
        unsafe { TensorRef::from_raw_parts(buffer.device(), data, self.dtype, shape, self.stride) }
    }

    fn input(
        self,
        buffer: &Tensor,
        count: Option<usize>,
        shape: [usize; 2],
    ) -> Result<BatchRef<'_>> {
        let first = self.first(buffer, shape)?;
        // SAFETY: as in `first`, for every matrix.
        let batch = |count| unsafe { BatchRef::from_raw_parts(first, count, self.batch_stride) };
        count.map_or(Ok(first.into()), batch)
    }

    fn output(
        self,
        buffer: &mut Tensor,
        count: Option<usize>,
        shape: [usize; 2],
    ) -> Result<BatchMut<'_>> {
        let data = self.first(buffer, shape)?.as_ptr().cast_mut();
        // SAFETY: every matrix lies within `buffer`, which stays borrowed exclusively.
        unsafe {
            let first =
                TensorMut::from_raw_parts(buffer.device(), data, self.dtype, shape, self.stride)?;
            match count {
                Some(count) => BatchMut::from_raw_parts(first, count, self.batch_stride),
                None => Ok(first.into()),
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Call {
    count: usize,
    sizes: [usize; 3],
    /// This and the next two fields are for `a` and `b`.
    codes: [Place; 2],
    scales: [Place; 2],
    granularities: [Granularity; 2],
    bias: Place,
    out: Place,
    adds: bool,
    /// Which of the multipliers the result takes.
    multiplier: Option<usize>,
    /// Where the counts or the offsets start.
    groups: Option<usize>,
    contiguous: bool,
}

const FIRST: Call = Call {
    count: 2,
    sizes: [24, 40, 64],
    codes: [
        Place::new(DType::E4M3, 0, 64, 4096),
        Place::new(DType::E4M3, 2048, 64, 4096),
    ],
    scales: [
        Place::new(DType::F32, 0, 1, 64),
        Place::new(DType::F32, 256, 1, 64),
    ],
    granularities: [Granularity::PerRow; 2],
    bias: Place::new(DType::BF16, 0, 40, 0),
    out: Place::new(DType::BF16, 0, 40, 2048),
    adds: false,
    multiplier: None,
    groups: None,
    contiguous: false,
};

/// Each makes a call that differs from the one before it in one argument.
const CHANGES: &[fn(&mut Call)] = &[
    |_| {},
    |call| call.count = 3,
    |call| call.sizes[0] = 23,
    |call| call.sizes[1] = 32,
    |call| call.sizes[2] = 48,
    |call| call.codes[0].start += 16,
    |call| call.codes[1].start += 16,
    |call| call.codes[0].stride += 16,
    |call| call.codes[1].stride += 16,
    |call| call.codes[0].batch_stride += 16,
    |call| call.codes[1].batch_stride += 16,
    |call| call.codes[0].dtype = DType::E5M2,
    |call| call.codes[1].dtype = DType::E5M2,
    |call| call.scales[0].start += 1,
    |call| call.scales[1].start += 1,
    |call| call.scales[0].batch_stride += 1,
    |call| call.scales[1].batch_stride += 1,
    |call| call.granularities[0] = Granularity::PerTensor,
    |call| call.granularities[1] = Granularity::PerTensor,
    |call| call.bias.start += 1,
    |call| call.bias.stride += 1,
    |call| call.bias.dtype = DType::F16,
    |call| call.out.start += 8,
    |call| call.out.stride += 8,
    |call| call.out.batch_stride += 8,
    |call| call.out.dtype = DType::F16,
    |call| call.adds = true,
    |call| call.groups = Some(0),
    |call| call.groups = Some(1),
    |call| call.contiguous = true,
    |call| call.groups = Some(0),
    |call| call.adds = false,
    |call| call.out.dtype = DType::E4M3,
    |call| call.multiplier = Some(0),
    |call| call.multiplier = Some(1),
];

/// Their values make every sum exact, so the tensor cores must give the reference's results.
struct Inputs {
    codes: Tensor,
    scales: Tensor,
    bias: Tensor,
    multipliers: Tensor,
    groups: Tensor,
}

impl Inputs {
    fn new(device: &Device, seed: u64) -> Result<Self> {
        let mut random = Random::new(seed);
        let scales = Vec::from_iter(
            (0..LEN).map(|index| [0.25, 0.5, 1.0, 2.0, 4.0][(index + seed as usize) % 5]),
        );
        Ok(Self {
            codes: upload(device, &random.integers(LEN, -2..=2), DType::E4M3, [LEN]),
            scales: upload(device, &scales, DType::F32, [LEN]),
            bias: upload(device, &random.integers(LEN, -8..=8), DType::BF16, [LEN]),
            multipliers: upload(device, &[0.5, 0.25], DType::F32, [2]),
            groups: Tensor::from_slice(device, &[3 + seed as i32, 9, 17, 22], [4])?,
        })
    }

    fn overwrite(&mut self, new: &Self) -> Result<()> {
        let stream = new.codes.device().default_stream();
        new.codes.view().copy_into(&stream, &mut self.codes)?;
        new.scales.view().copy_into(&stream, &mut self.scales)?;
        new.bias.view().copy_into(&stream, &mut self.bias)?;
        new.groups.view().copy_into(&stream, &mut self.groups)
    }

    fn operand(&self, call: &Call, side: usize, count: Option<usize>) -> Result<ScaledBatch<'_>> {
        let (rows, granularity) = (call.sizes[side], call.granularities[side]);
        let scales = if granularity == Granularity::PerRow {
            rows
        } else {
            1
        };
        ScaledBatch::from_parts(
            call.codes[side].input(&self.codes, count, [rows, call.sizes[2]])?,
            call.scales[side].input(&self.scales, count, [scales, 1])?,
            granularity,
        )
    }

    /// Fills `buffer` with ones, makes the call, and returns all of `buffer`.
    fn run(&self, call: &Call, backend: Backend, buffer: &mut Tensor) -> Result<Vec<f32>> {
        let ([m, n, _], count) = (call.sizes, call.count);
        let mut options = MatmulOptions::new(call.out.dtype)
            .bias(call.bias.first(&self.bias, [count, n])?)
            .add_to_output(call.adds)
            .backend(backend);
        if let Some(index) = call.multiplier {
            options = options.result_multiplier(self.multipliers.view().slice_cols(index..=index)?);
        }
        buffer.copy_from_slice(&vec![fp8_ops::bf16::ONE; LEN])?;
        let (stream, workspace) = (buffer.device().default_stream(), &mut Workspace::default());
        let stacked = (!call.contiguous).then_some(count);
        let (a, b) = (
            self.operand(call, 0, stacked)?,
            self.operand(call, 1, Some(count))?,
        );
        let out = call.out.output(buffer, stacked, [m, n])?;
        if let Some(start) = call.groups {
            let values = self.groups.view().slice_cols(start..start + count)?;
            let groups = if call.contiguous {
                Groups::packed(values)
            } else {
                Groups::slots(values)
            };
            grouped_mm_into(&stream, a, b, groups, &options, out, workspace)?;
        } else {
            batched_mm_into(&stream, a, b, &options, out, workspace)?;
        }
        stream.synchronize()?;
        Ok(download(&*buffer))
    }
}

/// Makes each change in turn, on two sets of data in the same buffers. `check` gets the reference
/// back end's result, which must differ from all earlier ones, or a stale launch would pass.
fn for_each_call(
    device: &Device,
    check: impl Fn(&Inputs, &Call, &mut Tensor, &[f32]) -> Result<()>,
) -> Result<()> {
    let mut inputs = Inputs::new(device, 0)?;
    let mut out = Tensor::zeros(device, DType::BF16, [LEN])?;
    let mut results = Vec::new();
    for seed in 0..2 {
        inputs.overwrite(&Inputs::new(device, seed)?)?;
        let mut call = FIRST;
        for change in CHANGES {
            change(&mut call);
            let expected = inputs.run(&call, Backend::Reference, &mut out)?;
            assert!(!results.contains(&expected), "nothing shows in {call:?}");
            check(&inputs, &call, &mut out, &expected)?;
            results.push(expected);
        }
    }
    Ok(())
}

#[test]
fn each_change_of_an_argument_changes_the_result() -> Result<()> {
    for_each_call(&Device::cpu(), |_, _, _, _| Ok(()))
}

fn a_repeated_call_follows_each_argument_and_new_data(device: &Device) -> Result<()> {
    for_each_call(device, |inputs, call, out, expected| {
        for repeat in 0..REPEATS {
            let got = inputs.run(call, Backend::Cutlass, out)?;
            let context = format_args!("repeat {repeat} of {call:?}");
            assert_same(&got, expected, call.out.stride, context);
        }
        Ok(())
    })
}

fn a_repeated_call_starts_its_amax_afresh(device: &Device) -> Result<()> {
    const K: usize = 16;
    let ones = constant(device, 1.0, 1.0, [8, K]);
    let (stream, workspace) = (device.default_stream(), &mut Workspace::default());
    let options = MatmulOptions::new(DType::F32);
    let mut out = Tensor::zeros(device, DType::F32, [8, 8])?;
    let mut amaxes = [(); 2].map(|()| upload(device, &[0.0], DType::F32, [1]));
    for amax in &mut amaxes {
        for repeat in 0..REPEATS {
            amax.copy_from_slice(&[f32::MAX])?;
            scaled_mm_amax_into(
                &stream, &ones, &ones, &options, &mut out, &mut *amax, workspace,
            )?;
            assert_eq!(download(&*amax), [K as f32], "repeat {repeat}");
        }
    }
    Ok(())
}
