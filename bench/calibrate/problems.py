"""Prints random problems of every kind for `sweep`: python problems.py COUNT SEED."""

import math
import random
import sys
from typing import NamedTuple

F32, BF16, E4M3, E5M2 = 1, 3, 4, 5
ADD_TO_OUTPUT, GATED, ALONG_K = 2, 16, 32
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
    odd_n: bool = False


LARGE = (2048, 16384)
# The shards of tensor parallelism.
NARROW = (256, 4096)
EXPERT = (512, 8192)
KINDS = [
    Kind(22, (1, 4096)),
    Kind(24, (64, 2048), (2048, 32768), (2048, 28672)),
    Kind(18, (8, 8192), NARROW, (1024, 10000)),
    Kind(14, (8, 8192), (2048, 10000), (256, 4096)),
    Kind(2, (1, 8192), (16, 1024), (64, 2048)),
    Kind(7, LARGE, LARGE, LARGE, max_size=5e11),
    Kind(2, (512, 8192), (2048, 8192), (2048, 16384), outputs=((BF16, ADD_TO_OUTPUT),)),
    Kind(1, (128, 4096), k=(256, 4096), odd_n=True),
    Kind(1, LARGE, LARGE, LARGE, a_dtype=E5M2, max_size=6e11),
    Kind(8, (128, 8192), k=(256, 8192), outputs=OTHER_OUTPUTS),
    Kind(6, (1, 128), outputs=OTHER_OUTPUTS[1:]),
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
    Kind(3, EXPERT, EXPERT, (128, 4096), (4, 128), grouped=1, outputs=((BF16, ALONG_K),)),
    Kind(
        1, EXPERT, EXPERT, (128, 4096), (4, 128), grouped=1, scaling=2, outputs=((BF16, ALONG_K),)
    ),
    Kind(1, (256, 8192), outputs=((BF16, GATED),)),
    Kind(1, (8, 2048), EXPERT, EXPERT, (4, 128), grouped=1, scaling=1, outputs=((BF16, GATED),)),
]


def draw(bounds: Range, multiple: int = 1) -> int:
    """Log-uniform."""
    value = math.exp(random.uniform(*map(math.log, bounds)))
    return max(1, round(value / multiple)) * multiple


def problem(kind: Kind) -> str:
    step = 256 if kind.scaling else random.choice((32, 64, 128, 256, 512, 1024))
    step = min(step, kind.n[0], kind.k[0])
    m = draw(kind.m, random.choice((1, 1, 128)) if kind.m[0] >= 64 else 1)
    n, k = draw(kind.n, step) + kind.odd_n, draw(kind.k, step)
    if kind.scaling and random.random() < 0.8:
        k = -(-k // 512) * 512  # as in most models, and then the scales come through TMA
    batches = draw(kind.batches) if kind.batches else 0
    weights = n * k * max(batches, 1)
    out = random.choice(kind.outputs)
    if out[1] & ALONG_K:
        m = draw(kind.m, step)
    if m * weights > kind.max_size or max(weights, m * n * max(batches, 1)) > 1e9:
        return problem(kind)
    fast = random.randrange(2)
    fields = (m, n, k, kind.a_dtype, E4M3, *out, fast, kind.sparse, kind.scaling)
    return "problem " + " ".join(map(str, (*fields, batches, kind.grouped)))


if __name__ == "__main__":
    count, seed = map(int, sys.argv[1:])
    random.seed(seed)
    for drawn in random.choices(KINDS, [kind.share for kind in KINDS], k=count):
        print(problem(drawn))
