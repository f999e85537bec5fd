"""Prints random problems of every kind for `sweep`: python problems.py COUNT SEED."""

import math
import random
import sys
from typing import NamedTuple

F32, BF16, E4M3, E5M2 = 1, 3, 4, 5
ADD_TO_OUTPUT, GATED = 2, 16
OTHER_OUTPUTS = ((E4M3, 0), (F32, 0), (BF16, ADD_TO_OUTPUT), (F32, ADD_TO_OUTPUT))
Range = tuple[int, int]


class Kind(NamedTuple):
    share: int
    m: Range = (2, 4096)
    n: Range = (1500, 40000)
    k: Range = (1500, 20000)
    batches: Range | None = None
    a_dtype: int = E4M3
    grouped: int = 0
    sparse: int = 0
    scaling: int = 0
    # Pairs of a dtype and flags.
    outputs: tuple[tuple[int, int], ...] = ((BF16, 0),)
    # Of M × N × K × batches, since the time of a sweep goes to its largest problems.
    max_size: float = 2e11


LARGE = (2048, 16384)
# The shards of tensor parallelism.
NARROW = (256, 4096)
EXPERT = (512, 8192)
KINDS = [
    Kind(28),
    Kind(16, (32, 4096), NARROW),
    Kind(8, (16, 8192), k=(256, 2048)),
    Kind(4, LARGE, LARGE, LARGE, max_size=6e11),
    Kind(1, LARGE, LARGE, LARGE, a_dtype=E5M2, max_size=6e11),
    Kind(8, (128, 8192), k=(256, 8192), outputs=OTHER_OUTPUTS),
    Kind(7, sparse=1),
    Kind(2, LARGE, LARGE, LARGE, sparse=1, max_size=5e11),
    Kind(9, k=(512, 20000), scaling=1),
    Kind(3, (512, 8192), k=(512, 16384), scaling=1, max_size=4e11),
    Kind(3, (16, 8192), scaling=2),
    Kind(7, (1, 2048), a_dtype=BF16, max_size=1e11),
    Kind(2, (1, 1024), a_dtype=BF16, scaling=1, max_size=5e10),
    Kind(4, (1, 1024), (64, 4096), (64, 4096), (2, 128)),
    Kind(6, (2, 2048), EXPERT, EXPERT, (4, 128), grouped=1, scaling=1, max_size=3e11),
    Kind(4, (2, 2048), EXPERT, EXPERT, (4, 128), grouped=1, max_size=3e11),
    Kind(1, (256, 8192), outputs=((BF16, GATED),)),
    Kind(1, (8, 2048), EXPERT, EXPERT, (4, 128), grouped=1, scaling=1, outputs=((BF16, GATED),)),
]


def draw(bounds: Range, multiple: int = 1) -> int:
    """Log-uniform."""
    value = math.exp(random.uniform(*map(math.log, bounds)))
    return max(1, round(value / multiple)) * multiple


def problem(kind: Kind) -> str:
    step = 256 if kind.scaling else random.choice((64, 256))
    m, n, k = draw(kind.m), draw(kind.n, step), draw(kind.k, step)
    if kind.scaling and random.random() < 0.8:
        k = -(-k // 512) * 512  # as in most models, and then the scales come through TMA
    batches = draw(kind.batches) if kind.batches else 0
    weights = n * k * max(batches, 1)
    if m * weights > kind.max_size or weights > 1e9:
        return problem(kind)
    fast = random.randrange(2)
    out = random.choice(kind.outputs)
    fields = (m, n, k, kind.a_dtype, E4M3, *out, fast, kind.sparse, kind.scaling)
    return "problem " + " ".join(map(str, (*fields, batches, kind.grouped)))


if __name__ == "__main__":
    count, seed = map(int, sys.argv[1:])
    random.seed(seed)
    for drawn in random.choices(KINDS, [kind.share for kind in KINDS], k=count):
        print(problem(drawn))
