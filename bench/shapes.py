"""The shapes of the GEMM benchmarks: the linear layers of real models, at several batch sizes."""

import random
from collections.abc import Iterable
from fnmatch import fnmatch
from typing import Any, NamedTuple, Protocol, TypeVar


class ShapeLike(Protocol):
    """A named tuple of sizes. It prints as the name that a filter matches."""

    @property
    def kind(self) -> str:
        """Its class: a column of a table of ratios."""

    def _asdict(self) -> dict[str, Any]: ...


AnyShape = TypeVar("AnyShape", bound=ShapeLike)


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def kind(self) -> str:
        return "decode" if self.m <= 64 else "mid" if self.m < 2048 else "large"

    def tflops(self, us: float) -> float:
        return 2 * self.m * self.n * self.k / us / 1e6


# (N, K) of the fused QKV, the attention output, the fused gate and up, and the down projection.
LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LLAMA_70B = [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]
QWEN_2_5_7B = [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)]
GEMMA_2_9B = [(8192, 3584), (3584, 4096), (28672, 3584), (3584, 14336)]
PHI_3_MINI = [(9216, 3072), (3072, 3072), (16384, 3072), (3072, 8192)]
# (N, K) of the attention output, a routed expert's gate and up, and the query's up projection.
DEEPSEEK_V3 = [(7168, 16384), (4096, 7168), (24576, 1536)]


def grid(layers: Iterable[tuple[int, int]], batches: tuple[int, ...]) -> list[Shape]:
    """One layer's shapes stay together, so that they can share its weights."""
    return [Shape(m, n, k) for n, k in layers for m in batches]


MAIN = [
    *grid(LLAMA_8B, (1, 16, 64, 128, 512, 4096)),
    *grid(LLAMA_70B, (12, 228, 2048)),
    Shape(8192, 8192, 8192),
]
# These show whether the planner generalizes, so never tune on them.
HELD_OUT = grid(QWEN_2_5_7B + GEMMA_2_9B + PHI_3_MINI, (4, 48, 200, 768, 3000))

HIDDEN_SIZES = (2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
HEAD_SIZE = 128
TENSOR_PARALLEL_RANKS = (1, 2, 4, 8)
# The least and the greatest M of decode, mid and large.
BATCH_RANGES = ((1, 64), (65, 2047), (2048, 8192))


def random_layers(seed: int, count: int = 60) -> list[Shape]:
    """Layers of made-up transformers, with as many shapes in each class. None is a main layer."""
    generator = random.Random(seed)
    taken = {(shape.n, shape.k) for shape in MAIN}
    layers: list[Shape] = []
    while len(layers) < count:
        if (layer := _random_layer(generator)) not in taken:
            taken.add(layer)
            least, greatest = BATCH_RANGES[len(layers) % len(BATCH_RANGES)]
            layers.append(Shape(round(least * (greatest / least) ** generator.random()), *layer))
    return layers


def _random_layer(generator: random.Random) -> tuple[int, int]:
    """(N, K) of one rank's shard of a projection. Tensor parallelism divides the heads and the
    MLP's width among the ranks, and each rank keeps at least one head of keys and of values."""
    hidden, ranks = generator.choice(HIDDEN_SIZES), generator.choice(TENSOR_PARALLEL_RANKS)
    queries = -(-hidden // HEAD_SIZE // ranks) * HEAD_SIZE
    keys = max(1, generator.choice((4, 8)) // ranks) * HEAD_SIZE
    mlp = round(hidden * generator.uniform(2.5, 4) / 256) * 256 // ranks
    projections = (queries + 2 * keys, hidden), (hidden, queries), (2 * mlp, hidden), (hidden, mlp)
    return generator.choice(projections)


FILTER_HELP = "comma-separated classes or patterns of shapes, such as 'decode,512x*x4096'"


def select(shapes: Iterable[AnyShape], patterns: str) -> list[AnyShape]:
    """The shapes that match a filter (see FILTER_HELP)."""
    return [
        shape
        for shape in shapes
        if any(p == shape.kind or fnmatch(str(shape), p) for p in patterns.split(","))
    ]
