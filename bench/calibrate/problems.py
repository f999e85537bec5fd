"""Prints random problems of every kind for `sweep`: python problems.py COUNT SEED."""

import math
import random
import sys
from typing import NamedTuple

BF16, E4M3, E5M2 = 3, 4, 5
Range = tuple[int, int]


class Kind(NamedTuple):
    share: int
    m: Range = (2, 4096)
    n: Range = (1500, 40000)
    k: Range = (1500, 20000)
    batches: Range | None = None
    a_dtype: int = E4M3
    sparse: int = 0
    scaling: int = 0
    # Of M × N × K × batches, since the time of a sweep goes to its largest problems.
    max_size: float = 2e11


LARGE = (2048, 16384)
KINDS = [
    Kind(60),
    Kind(3, LARGE, LARGE, LARGE, max_size=8e11),
    Kind(1, LARGE, LARGE, LARGE, a_dtype=E5M2, max_size=8e11),
    Kind(10, sparse=1),
    Kind(10, scaling=1),
    Kind(2, LARGE, LARGE, LARGE, scaling=1, max_size=5e11),
    Kind(6, (1, 256), a_dtype=BF16),
    Kind(8, (1, 1024), (64, 4096), (64, 4096), (2, 128)),
]


def draw(bounds: Range, multiple: int = 1) -> int:
    """Log-uniform."""
    value = math.exp(random.uniform(*map(math.log, bounds)))
    return max(1, round(value / multiple)) * multiple


def problem(kind: Kind) -> str:
    step = 64 if kind.batches else 256
    m, n, k = draw(kind.m), draw(kind.n, step), draw(kind.k, step)
    batches = draw(kind.batches) if kind.batches else 0
    weights = n * k * max(batches, 1)
    if m * weights > kind.max_size or weights > 4e8:
        return problem(kind)
    fast = random.randrange(2)
    fields = (m, n, k, kind.a_dtype, E4M3, fast, kind.sparse, kind.scaling, batches, 0)
    return "problem " + " ".join(map(str, fields))


if __name__ == "__main__":
    count, seed = map(int, sys.argv[1:])
    random.seed(seed)
    for drawn in random.choices(KINDS, [kind.share for kind in KINDS], k=count):
        print(problem(drawn))
