"""Races the library against its peers. `RACE --help` lists a race's options.

  dense        The dense GEMM against torch._scaled_mm: alone, after a quantize, batch-invariant,
               by plan and through cuBLASLt. This is the default.
  batched      The batched GEMM against cuBLASLt and cuDNN.
  blockwise    The block-scaled GEMM against cuBLASLt's.
  grouped      The grouped GEMM against torch._scaled_grouped_mm.
  weight-only  The weight-only GEMM against bf16.
  linear       A layer's forward and backward passes against bf16 and torchao.
  host         What an eager call costs the host, against torch._scaled_mm.
  vendor-bits  Checks the fast mode's bits and error against cuBLASLt's.
  quantize     The quantize ops against torch.compile and a copy.
  sparse       The 2:4 sparse GEMM against torchao and cuSPARSELt.
  chart        Draws speed against M from a CSV of the dense race. Needs no GPU.

Join races with `+` to start PyTorch only once: `batched + grouped --rounds 5`.
CSV files go to the folder FP8_RESULTS, by default ./results.
"""

import itertools
import sys

import sequence

# Each is a module with a `main(argv)`, imported on demand since each needs its own peers.
RACES = (
    "dense",
    "batched",
    "blockwise",
    "grouped",
    "weight-only",
    "linear",
    "host",
    "vendor-bits",
    "quantize",
    "sparse",
    "chart",
)


def parse(words: list[str]) -> sequence.Command:
    race, *options = words if words and not words[0].startswith("-") else ["dense", *words]
    if race not in RACES:
        sys.exit(f"error: no race `{race}`; choose from {', '.join(RACES)}")
    return sequence.Command(race, options)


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
