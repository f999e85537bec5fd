//! The formats, and casts with no scale.

use fp8_ops::Overflow::{NonSaturating, Saturate};
use fp8_ops::{
    DType, Device, ErrorKind, Format, Overflow, Result, Tensor, bf16, cast, cast_into, f16,
};
use fp8_tests::{
    HIGH_PRECISION, Random, assert_error, download, on_each_device, on_gpu, oracle, upload,
};
use rayon::prelude::*;

use super::{FORMATS, assert_each, assert_same, model};

const OVERFLOWS: [Overflow; 2] = [Saturate, NonSaturating];

on_each_device!(
    every_16_bit_float_and_code_casts_as_in_ml_dtypes,
    values_beside_each_tie_round_once,
    overflow_follows_its_mode,
    zeros_and_non_finite_values_have_their_codes,
    small_shapes_cast_both_ways,
    large_shapes_cast_both_ways,
    a_cast_between_two_fp8_formats_is_refused,
);
on_gpu!(large_sweep_of_every_f32_matches_the_cpu);

/// Reads the file that `make_cast_tables.py` writes.
struct Tables(&'static [u8]);

impl Tables {
    fn take<const LEN: usize>(&mut self) -> [u8; LEN] {
        let (bytes, rest) = self.0.split_first_chunk().expect("the file goes on");
        self.0 = rest;
        *bytes
    }

    fn values(&mut self) -> Vec<f32> {
        (0..256).map(|_| f32::from_le_bytes(self.take())).collect()
    }

    fn codes(&mut self) -> Vec<u8> {
        let runs = (0..u32::from_le_bytes(self.take())).map(|_| self.take());
        runs.flat_map(|[low, high, code]| vec![code; u16::from_le_bytes([low, high]).into()])
            .collect()
    }
}

fn every_16_bit_float_and_code_casts_as_in_ml_dtypes(device: &Device) -> Result<()> {
    let mut tables = Tables(include_bytes!("../../../data/casts.bin"));
    let all_f16: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
    let all_bf16: Vec<_> = (0..=u16::MAX).map(bf16::from_bits).collect();
    let inputs = [
        Tensor::from_slice(device, &all_f16, [256, 256])?,
        Tensor::from_slice(device, &all_bf16, [256, 256])?,
    ];
    for format in FORMATS {
        let values = tables.values();
        let all_codes = Tensor::from_codes(device, &Vec::from_iter(0..=u8::MAX), format, [256])?;
        for dtype in HIGH_PRECISION {
            assert_same(
                &format!("{format} to {dtype}"),
                &download(&cast(&all_codes, dtype, Saturate)?),
                &values,
            );
        }
        let decode = |codes: Vec<u8>| {
            Vec::from_iter(codes.into_iter().map(|code| values[usize::from(code)]))
        };
        for x in &inputs {
            for overflow in OVERFLOWS {
                let got = decode(cast(x, format.into(), overflow)?.to_vec()?);
                assert_same(
                    &format!("{} to {format}, {overflow:?}", x.dtype()),
                    &got,
                    &decode(tables.codes()),
                );
            }
        }
    }
    assert!(tables.0.is_empty());
    Ok(())
}

/// Every tie between two codes is a bf16 value. A cast that first rounded to 16 bits would mistake
/// the f32 beside a tie for the tie itself.
fn values_beside_each_tie_round_once(device: &Device) -> Result<()> {
    let around = |high: u32| [0, 1, 0x8000, 0xFFFF].map(|low| f32::from_bits(high << 16 | low));
    let values: Vec<_> = (0..=0xFFFF).flat_map(around).collect();
    let x = Tensor::from_slice(device, &values, [values.len()])?;
    for format in FORMATS {
        let got = download(&cast(&x, format.into(), Saturate)?);
        assert_same(
            &format!("to {format}"),
            &got,
            &model::round_to(format.into(), &values),
        );
    }
    Ok(())
}

fn codes_of(
    device: &Device,
    values: &[f32],
    format: Format,
    overflow: Overflow,
) -> Result<Vec<u8>> {
    let x = Tensor::from_slice(device, values, [values.len()])?;
    cast(&x, format.into(), overflow)?.to_vec()
}

fn overflow_follows_its_mode(device: &Device) -> Result<()> {
    for (format, last_finite, largest, beyond) in [
        (Format::E4M3, 464.0, 0x7E, 0x7F),
        (Format::E5M2, 61439.0, 0x7B, 0x7C),
        (Format::E4M3Fnuz, 247.0, 0x7F, 0x80),
        (Format::E5M2Fnuz, 61439.0, 0x7F, 0x80),
    ] {
        let values = [last_finite, last_finite + 1.0, f32::MAX, f32::INFINITY];
        assert_eq!(
            codes_of(device, &values, format, Saturate)?,
            [largest; 4],
            "{format}"
        );
        assert_eq!(
            codes_of(device, &values, format, NonSaturating)?,
            [largest, beyond, beyond, beyond],
            "{format}"
        );
    }
    Ok(())
}

fn zeros_and_non_finite_values_have_their_codes(device: &Device) -> Result<()> {
    let values = [
        f32::NAN,
        -f32::NAN,
        f32::INFINITY,
        f32::NEG_INFINITY,
        0.0,
        -0.0,
        -1e-30,
    ];
    for (format, expected) in [
        (Format::E4M3, [0x7F, 0x7F, 0x7E, 0xFE, 0, 0x80, 0x80]),
        (Format::E5M2, [0x7F, 0x7F, 0x7B, 0xFB, 0, 0x80, 0x80]),
        (Format::E4M3Fnuz, [0x80, 0x80, 0x7F, 0xFF, 0, 0, 0]),
        (Format::E5M2Fnuz, [0x80, 0x80, 0x7F, 0xFF, 0, 0, 0]),
    ] {
        assert_eq!(
            codes_of(device, &values, format, Overflow::default())?,
            expected,
            "{format}"
        );
    }
    Ok(())
}

fn check_round_trips(
    device: &Device,
    shape: &[usize],
    dtype: DType,
    formats: &[Format],
) -> Result<()> {
    let values = model::round_to(dtype, &Random::new(1).normal(shape.iter().product()));
    let x = upload(device, &values, dtype, shape);
    for &format in formats {
        let back = cast(&cast(&x, format.into(), Saturate)?, dtype, Saturate)?;
        assert_eq!((&*back.shape(), back.dtype()), (shape, dtype));
        let what = format!("{shape:?} of {dtype} through {format}");
        assert_same(
            &what,
            &download(&back),
            &model::round_to(format.into(), &values),
        );
    }
    Ok(())
}

fn small_shapes_cast_both_ways(device: &Device) -> Result<()> {
    for shape in [&[][..], &[1], &[15, 3, 13], &[0, 7], &[7, 0]] {
        HIGH_PRECISION
            .into_iter()
            .try_for_each(|dtype| check_round_trips(device, shape, dtype, &FORMATS))?;
    }
    Ok(())
}

fn large_shapes_cast_both_ways(device: &Device) -> Result<()> {
    let formats = [&FORMATS[..1], &FORMATS[1..2], &FORMATS[2..]];
    let mut pairs = HIGH_PRECISION.into_iter().zip(formats);
    pairs.try_for_each(|(dtype, formats)| {
        check_round_trips(device, &[4, 2048, 4096], dtype, formats)
    })
}

fn a_cast_between_two_fp8_formats_is_refused(device: &Device) -> Result<()> {
    let codes = Tensor::zeros(device, DType::E4M3Fnuz, [4])?;
    let words = ["cast", "E4M3FNUZ", "E5M2", "requantize"];
    assert_error(
        cast(&codes, DType::E5M2, Saturate),
        ErrorKind::InvalidArgument,
        &words,
    );
    Ok(())
}

fn large_sweep_of_every_f32_matches_the_cpu(gpu: &Device) -> Result<()> {
    const CHUNK: usize = 1 << 22;
    const THREADS: usize = 8;
    let sweep = |thread: usize| -> Result<()> {
        let stream = fp8_ops::Stream::new(gpu)?;
        let (mut x, mut codes) = (
            Tensor::zeros(gpu, DType::F32, [CHUNK])?,
            Tensor::zeros(gpu, DType::U8, [CHUNK])?,
        );
        let (mut values, mut expected) = (vec![0.0; CHUNK], vec![0; CHUNK]);
        for start in (thread * CHUNK..1 << 32).step_by(THREADS * CHUNK) {
            values
                .iter_mut()
                .zip(start..)
                .for_each(|(value, bits)| *value = f32::from_bits(bits as u32));
            x.copy_from_slice(&values)?;
            for (format, overflow) in FORMATS
                .into_iter()
                .flat_map(|format| OVERFLOWS.map(|mode| (format, mode)))
            {
                cast_into(
                    &stream,
                    &x,
                    overflow,
                    codes.view_mut().reinterpret(format.into())?,
                )?;
                format.encode_slice(&values, overflow, &mut expected);
                let got = codes.to_vec::<u8>()?;
                if got != expected {
                    let is_nan = oracle::values(format).map(f32::is_nan);
                    assert_each(
                        &format!("to {format}, {overflow:?}"),
                        CHUNK,
                        |i| {
                            got[i] == expected[i]
                                || (is_nan[usize::from(got[i])] && is_nan[usize::from(expected[i])])
                        },
                        |i| {
                            format!(
                                "{:#x} gave {:#x}, not {:#x}",
                                start + i,
                                got[i],
                                expected[i]
                            )
                        },
                    );
                }
            }
        }
        Ok(())
    };
    let threads = rayon::ThreadPoolBuilder::new()
        .num_threads(THREADS)
        .build()
        .expect("threads start");
    threads.install(|| (0..THREADS).into_par_iter().try_for_each(sweep))
}

#[test]
fn single_values_cast_as_the_oracle_says() {
    let values = Random::new(2).normal(4096);
    for (format, largest) in FORMATS.into_iter().zip([448.0, 57344.0, 240.0, 57344.0]) {
        assert_eq!(format.largest(), largest);
        let decoded = Vec::from_iter((0..=u8::MAX).map(|code| format.decode(code)));
        assert_same(&format!("{format}"), &decoded, &oracle::values(format));
        let encoded = Vec::from_iter(values.iter().map(|&value| format.encode(value, Saturate)));
        assert_eq!(encoded, oracle::encode(format, &values), "{format}");
    }
}
