"""A frozen layer of experts with block scales, from the router's choices to their weighted sum.

A peer's two GEMMs run between our routing, quantizing and combining. It is charged nothing for the
padded rows or the order of scales that it needs: those are laid out before the timing.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fp8_torch
from checker import Builders, Candidate, Case, Checker, Tolerance
from fp8_torch._experts._routing import quantize_scatter
from operands import BF16, E4M3, decode, normal
from peers import deepgemm, humming
from report import Comparison, Floor, Goal, floor_goals

# Against activations that are not quantized. A token's output varies in size with its weights and
# with how many of its experts a shard holds, so an element may be far off the RMS of all.
QUANTIZED = Tolerance(relative=0.08, element=2.0)
CHOICES = 8


class Model(NamedTuple):
    experts: int
    total_experts: int
    hidden: int
    intermediate: int


MODELS = {
    "qwen3": Model(128, 128, 2048, 768),  # Qwen3-30B-A3B
    "deepseek": Model(32, 256, 7168, 2048),  # DeepSeek-V3, on one of eight ranks
}


class Batch(NamedTuple):
    model: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.model}:{self.tokens}"

    @property
    def kind(self) -> str:
        return self.model

    def router(self) -> tuple[Tensor, Tensor]:
        """Each token's choices and weights, from the same random logits in every run."""
        seed = torch.Generator().manual_seed(0)
        logits = torch.randn(self.tokens, MODELS[self.model].total_experts, generator=seed)
        largest, choices = logits.topk(CHOICES)
        return choices, largest.softmax(-1)

    def counts(self) -> list[int]:
        """The rows of each expert that the layer holds."""
        experts = MODELS[self.model].experts
        return self.router()[0].flatten().bincount(minlength=experts)[:experts].tolist()


SHAPES = [Batch(model, tokens) for model in MODELS for tokens in (16, 128, 1024, 8192)]
LAYOUTS = {"deepgemm_contiguous": deepgemm.contiguous, "deepgemm_masked": deepgemm.masked}
PEERS = (*LAYOUTS, "humming")
FLOORS = Floor(1.0, "*:16,*:128,*:1024", each=True), Floor(1.1, "*:8192", each=True)
COMPARISONS = [
    Comparison("block scales", "DeepGEMM", "fp8_blocks", tuple(LAYOUTS), FLOORS),
    Comparison("block scales", "Humming", "fp8_blocks", ("humming",)),
    Comparison("block scales", "our separate ops", "fp8_blocks", ("fp8_separate",)),
    Comparison("row scales", "our block scales", "fp8_rows", ("fp8_blocks",)),
]
# In µs, on an H100.
CEILINGS = {Batch("qwen3", 1024): 280, Batch("qwen3", 8192): 1000}
MEMORY_BOUND, BANDWIDTH_FLOOR = Batch("qwen3", 128), 0.9

Quantized = tuple[Tensor, Tensor]


class Weights:
    def __init__(self, model: Model, device: torch.device) -> None:
        experts, total, hidden, intermediate = model
        source = fp8_torch.Float8Experts(experts, hidden, intermediate, device, BF16)
        for weight in source.parameters():
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        self.layers = {s: fp8_torch.FrozenExperts.from_float(source, s) for s in ("block", "row")}
        for layer in self.layers.values():
            layer.total_experts = total
        self.blocks = projections(self.layers["block"])

    @functools.cached_property
    def humming(self) -> list[humming.Experts]:
        return [humming.Experts(*projection) for projection in self.blocks]


model_weights = functools.lru_cache(maxsize=1)(Weights)


def projections(layer: fp8_torch.FrozenExperts) -> list[Quantized]:
    return [
        (layer.gate_up_proj, layer.gate_up_proj_scale),
        (layer.down_proj, layer.down_proj_scale),
    ]


def activate(gate_up: Tensor) -> Quantized:
    return fp8_torch.quantize(fp8_torch.SiluMul(*gate_up.chunk(2, -1)), E4M3, "1x128")


class Problem:
    def __init__(self, shape: Batch, device: torch.device) -> None:
        self.model = MODELS[shape.model]
        self.weights = model_weights(self.model, device)
        self.x = normal(device, shape.tokens, self.model.hidden)
        self.choices, self.shares = (it.to(device) for it in shape.router())
        self.routing = fp8_torch.route(self.choices, self.model.experts)
        self.counts = shape.counts()
        self.used = sum(self.counts)
        self.sorted = self.x[self.routing.tokens[: self.used]]
        self.expected = {scheme: self._reference(scheme) for scheme in self.weights.layers}

    def ours(self, scheme: str) -> Candidate:
        layer = self.weights.layers[scheme]
        return self._candidate(lambda: layer(self.x, self.choices, self.shares), scheme)

    def separate(self) -> Candidate:
        """Our grouped GEMM in a peer's place, which shows what the gated one gains."""

        def bind(codes: Tensor, scales: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
            return lambda a, a_scales: fp8_torch.scaled_grouped_mm(
                a, codes.mT, a_scales, scales.mT, self.routing.offs
            )

        return self._unpadded(*(bind(*projection) for projection in self.weights.blocks))

    def humming(self) -> Candidate:
        return self._unpadded(*(gemm.bind(self.routing.offs) for gemm in self.weights.humming))

    def deepgemm(self, name: str) -> Candidate:
        def bind(rows: Quantized, weight: Quantized) -> deepgemm.Grouped:
            return LAYOUTS[name](deepgemm.Operands(*rows, [weight[0]], weight[1]), self.counts)

        first = bind(fp8_torch.quantize(self.sorted, E4M3, "1x128"), self.weights.blocks[0])
        second = bind(activate(first.result()), self.weights.blocks[1])
        codes = first.codes.flatten(0, -2)
        scales = self.shares.new_empty(len(codes), self.model.hidden // deepgemm.BLOCK)
        rows, used = self.routing.rows, self.used
        rows = torch.where(rows < 0, rows, first.rows.to(rows)[rows])

        def call() -> Tensor:
            fp8_torch.route(self.choices, self.model.experts)
            quantize_scatter(self.x, rows, codes, scales)
            # As many rows as are in use. The second GEMM has its own copy, in its own layout.
            activate(first.call(0).flatten(0, -2)[:used])
            return fp8_torch.combine_rows(second.call(0), rows, self.shares)

        return self._candidate(call)

    def copy(self) -> Candidate:
        """Moves as many bytes, read and written, as the chosen experts' weights hold."""
        chosen = sum(map(bool, self.counts))
        size = chosen * sum(codes[0].numel() for codes, _ in self.weights.blocks)
        source = self.x.new_ones(size // 2 // self.x.itemsize)
        target = torch.empty_like(source)
        return Candidate(lambda _: target.copy_(source), source)

    def _unpadded(self, *gemms: Callable[[Tensor, Tensor], Tensor]) -> Candidate:
        tokens = fp8_torch.quantize(self.sorted, E4M3, "1x128")

        def call() -> Tensor:
            rows = fp8_torch.route(self.choices, self.model.experts).rows
            quantize_scatter(self.x, rows, *tokens)
            results = gemms[1](*activate(gemms[0](*tokens)))
            return fp8_torch.combine_rows(results, rows, self.shares)

        return self._candidate(call)

    def _candidate(self, call: Callable[[], Tensor], scheme: str = "block") -> Candidate:
        return Candidate(lambda _: call(), self.expected[scheme], tolerance=QUANTIZED)

    def _reference(self, scheme: str) -> Tensor:
        """By PyTorch alone, with no use of our routing."""
        chosen = self.choices[..., None] == torch.arange(self.model.experts, device=self.x.device)
        shares = (chosen * self.shares[..., None]).sum(1).T
        tokens = shares.nonzero()[:, 1].split(shares.count_nonzero(1).tolist())
        out = torch.zeros_like(self.x, dtype=torch.float32)
        for expert, its_tokens in enumerate(tokens):
            gate_up, down = (
                decode(codes[expert], scales[expert]).to(BF16)
                for codes, scales in projections(self.weights.layers[scheme])
            )
            gate, up = (self.x[its_tokens] @ gate_up.T).chunk(2, -1)
            results = (functional.silu(gate) * up) @ down.T
            out[its_tokens] += results * shares[expert, its_tokens, None]
        return out


def prepare(shape: Batch, device: torch.device) -> Case:
    problem = Problem(shape, device)
    builders: Builders = {
        "fp8_blocks": lambda: problem.ours("block"),
        "fp8_rows": lambda: problem.ours("row"),
        "fp8_separate": problem.separate,
        **{name: functools.partial(problem.deepgemm, name) for name in LAYOUTS},
        "humming": problem.humming,
    }
    if shape == MEMORY_BOUND:
        builders["copy"] = problem.copy
    # The weights that one call reads are many times the size of L2, so it needs no cold copies.
    return Case(builders, 2)


def jobs(checker: Checker, selected: list[Batch]) -> list[tuple[Batch, str]]:
    return [(shape, name) for shape in selected for name in filter(checker.wants, PEERS)]


def compile_peer(job: tuple[Batch, str]) -> None:
    shape, name = job
    (experts, _, hidden, intermediate), counts = MODELS[shape.model], shape.counts()
    for n, k in (2 * intermediate, hidden), (hidden, intermediate):
        operands = deepgemm.Operands.zeros(sum(counts), n, k, experts)
        if name in LAYOUTS:
            LAYOUTS[name](operands, counts).call(0)
        else:
            gemm = humming.Experts(operands.b[0], operands.b_scales)
            gemm.bind(torch.tensor(counts, device="cuda").cumsum(0))(operands.a, operands.a_scales)


def run(checker: Checker, selected: list[Batch]) -> str:
    results = checker.series("experts_serving", selected, prepare)
    model_weights.cache_clear()
    times = results.times
    goals = [
        Goal(f"{shape}, µs", times[shape].get("fp8_blocks", math.nan), ceiling, True)
        for shape, ceiling in CEILINGS.items()
        if shape in times
    ]
    if MEMORY_BOUND in times:
        share = Comparison("", "", "fp8_blocks", ("copy",)).ratio(times[MEMORY_BOUND])
        goals.append(Goal(f"{MEMORY_BOUND}, share of a copy's bandwidth", share, BANDWIDTH_FLOOR))
    return results.report(COMPARISONS, [*goals, *floor_goals(times, COMPARISONS)])
