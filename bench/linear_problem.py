"""One training step of a linear layer without a bias, in each candidate's form."""

import functools
from collections.abc import Callable

import torch

import fp8_torch
from checker import Tolerance, check
from operands import BF16, normal
from shapes import Shape

# Against the unquantized products. Two E4M3 operands cost 3.8% of the norm, and 5.9% with E5M2.
QUANTIZED = Tolerance(relative=0.08, element=0.8)
# Dynamo counts every shape and recipe as a recompilation of one `forward`.
MAX_COMPILATIONS = 256

Layer = Callable[[torch.Tensor], torch.Tensor]


class LinearProblem:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.bf16 = torch.nn.Linear(shape.k, shape.n, bias=False, device=device, dtype=BF16)
        torch.nn.init.normal_(self.bf16.weight, std=shape.k**-0.5)
        self.x = normal(device, shape.m, shape.k).requires_grad_()
        self.gradient = normal(device, shape.m, shape.n)

    def ours(self, recipe: fp8_torch.Recipe) -> Layer:
        return fp8_torch.Float8Linear.from_linear(self.bf16, recipe)

    def torchao(self, recipe: str) -> Layer:
        """Compiled for this shape alone."""
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(recipe)
        layer: Layer = convert_to_float8_training(self.bf16, config=config)
        torch._dynamo.config.recompile_limit = MAX_COMPILATIONS
        return torch.compile(layer, fullgraph=True, dynamic=False)

    def step(self, layer: Layer, _index: int = 0) -> tuple[torch.Tensor, ...]:
        """The output, and the gradients of the input and of the weight, which all layers share."""
        y = layer(self.x)
        return y.detach(), *torch.autograd.grad(y, (self.x, self.bf16.weight), self.gradient)

    def check(self, layer: Layer) -> None:
        names = ("output", "input gradient", "weight gradient")
        for name, result, expected in zip(names, self.step(layer), self._expected, strict=True):
            try:
                check(result, expected, QUANTIZED)
            except ValueError as error:
                raise ValueError(f"for the {name}, {error}") from None

    def peak_bytes(self, layer: Layer) -> int:
        """The most that a step of a warm layer holds at once: its results, but not its inputs."""
        torch.cuda.reset_peak_memory_stats()
        before: int = torch.cuda.memory_stats()["requested_bytes.all.current"]
        self.step(layer)
        peak: int = torch.cuda.memory_stats()["requested_bytes.all.peak"]
        return peak - before

    @functools.cached_property
    def _expected(self) -> tuple[torch.Tensor, ...]:
        x, w, g = (t.detach().float() for t in (self.x, self.bf16.weight, self.gradient))
        return x @ w.T, g @ w, g.T @ x
