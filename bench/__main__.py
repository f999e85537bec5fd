"""Races the library against its peers. `RACE --help` lists a race's options.

  dense        The dense GEMM against torch._scaled_mm: alone, after a quantize, batch-invariant
               and by plan. This is the default.
  vendor-bits  Checks the fast mode's bits and error against cuBLASLt's.
  quantize     The quantize ops against torch.compile and a copy.
  sparse       The 2:4 sparse GEMM against torchao and cuSPARSELt.
  chart        Draws speed against M from a CSV of the dense race. Needs no GPU.

CSV files go to the folder FP8_RESULTS, by default ./results.
"""

import importlib
import sys

# Each is a module with a `main(argv)`, imported on demand since each needs its own peers.
RACES = ("dense", "vendor-bits", "quantize", "sparse", "chart")


def main(argv: list[str]) -> None:
    if argv[:1] in (["--help"], ["-h"]):
        print(__doc__)
        return
    race, *options = argv if argv and not argv[0].startswith("-") else ["dense", *argv]
    if race not in RACES:
        sys.exit(f"error: no race `{race}`; choose from {', '.join(RACES)}")
    importlib.import_module(race.replace("-", "_")).main(options)


if __name__ == "__main__":
    main(sys.argv[1:])
