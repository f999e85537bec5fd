"""Benchmarks the library against its peers. `BENCHMARK --help` lists a benchmark's options.

  dense        The dense GEMM against tuned cuBLASLt. This is the default.
  outputs      FP8, f32, added and unaligned output against tuned cuBLASLt.
  batched      The batched GEMM against cuBLASLt and cuDNN.
  blockwise    The block-scaled GEMM against DeepGEMM and cuBLASLt.
  grouped      The grouped GEMM against DeepGEMM and torch._scaled_grouped_mm.
  weight-only  The weight-only GEMM against bf16 and Humming.
  bandwidth    Decode GEMMs against a copy, on any GPU, and the weight-only GEMM's TFLOP/s.
  sparse       The 2:4 sparse GEMM against dense cuBLASLt, torchao and cuSPARSELt.
  linear       A layer's forward and backward passes against bf16 and torchao.
  model        transformers' Llama-8B in decode and prefill, against bf16 and torchao.
  mlp          Llama-8B's MLP with the gated GEMM, against the same without it.
  experts      An expert layer, serving and training, against DeepGEMM and bf16.
  step         A training step of four Llama-8B blocks against bf16 and torchao.
  calibration  The time and the memory that calibrating takes.
  quantize     The quantize ops against torch.compile and a copy.
  host         What an eager call costs the host, against torch._scaled_mm.
  vendor-bits  Checks the fast mode's bits and error against cuBLASLt's.
  chart        Draws speed against M from a CSV of the dense benchmark. Needs no GPU.

Join benchmarks with `+` to start PyTorch only once: `batched + grouped --rounds 5`.
CSV files go to the folder FP8_RESULTS, by default ./results.
"""

import itertools
import sys

import sequence

# Each is a module with a `main(argv)`, imported on demand since each needs its own peers.
BENCHMARKS = (
    "dense",
    "outputs",
    "batched",
    "blockwise",
    "grouped",
    "weight-only",
    "bandwidth",
    "linear",
    "model",
    "mlp",
    "experts",
    "step",
    "calibration",
    "host",
    "vendor-bits",
    "quantize",
    "sparse",
    "chart",
)


def parse(words: list[str]) -> sequence.Command:
    name, *options = words if words and not words[0].startswith("-") else ["dense", *words]
    if name not in BENCHMARKS:
        sys.exit(f"error: no benchmark `{name}`; choose from {', '.join(BENCHMARKS)}")
    return sequence.Command(name, options)


def main(argv: list[str]) -> None:
    if argv[:1] in (["--help"], ["-h"]):
        print(__doc__)
    elif "+" in argv:
        parts = itertools.groupby(argv, lambda word: word == "+")
        sequence.run([parse(list(words)) for is_plus, words in parts if not is_plus])
    else:
        parse(argv).run()


if __name__ == "__main__":
    main(sys.argv[1:])
