"""Checks our bits and our error against those of `torch._scaled_mm`, which runs cuBLASLt.

With fast accumulation, our kernels give the same bits as cuBLASLt, and no larger an error.
Splitting K changes the order of the additions, so both claims hold only where neither side splits
it. Our cuBLASLt back end gives the same bits as `torch._scaled_mm` everywhere, in both modes, if
PyTorch also gives cuBLASLt 1 MiB of workspace, as 2.11 does.
"""

import argparse
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

import fp8_torch
import shapes
from operands import E4M3
from report import table
from shapes import Shape

BIT_SHAPES = shapes.grid(shapes.LLAMA_70B, (12, 228, 2048))
ERROR_SHAPES = [Shape(2048, 2048, k) for k in (1024, 8192, 28672)]
OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Not powers of two, so that the order in which they are applied shows in the bits.
SCALES = (0.37, 1.3)
TRACED = ProfilerActivity.CUDA


class Operands(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    scale_a: torch.Tensor
    scale_b: torch.Tensor


class Row(NamedTuple):
    cells: list[str]
    holds: bool | None
    """None where cuBLASLt splits K, so that nothing is claimed."""


def uniform_operands(shape: Shape, device: torch.device) -> Operands:
    """Values of one sign, which is the worst case for a narrow accumulator."""
    a, b = (torch.rand(rows, shape.k, device=device).to(E4M3) for rows in (shape.m, shape.n))
    return Operands(a, b.T, *(torch.tensor(scale, device=device) for scale in SCALES))


def ours_unsplit(operands: Operands, dtype: torch.dtype) -> torch.Tensor:
    plans = fp8_torch.list_plans(operands.a, operands.b, dtype, use_fast_accum=True)
    plan = next(plan for plan in plans if "split" not in plan)
    return fp8_torch.scaled_mm(*operands, out_dtype=dtype, use_fast_accum=True, plan=plan)


def vendor(operands: Operands, dtype: torch.dtype) -> tuple[torch.Tensor, bool]:
    """cuBLASLt's result, and whether it split K, which only its kernels' names reveal."""
    with profile(activities=[TRACED]) as trace:
        result = torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=True)
        torch.cuda.synchronize()
    return result, any("splitk" in event.name.lower() for event in trace.events())


def compare_bits(shape: Shape, device: torch.device) -> list[Row]:
    operands, rows = uniform_operands(shape, device), []
    for dtype in OUT_DTYPES:
        theirs, split = vendor(operands, dtype)
        # Every value is finite and positive, so equal values have equal bits.
        differing = int((ours_unsplit(operands, dtype) != theirs).sum())
        rows.append(
            Row([str(shape), str(dtype), str(differing)], None if split else differing == 0)
        )
    return rows


def compare_back_end(shape: Shape, device: torch.device) -> list[Row]:
    operands, rows = uniform_operands(shape, device), []
    for dtype in OUT_DTYPES:
        differing = []
        for fast in (True, False):
            theirs = torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=fast)
            ours = fp8_torch.scaled_mm(
                *operands, out_dtype=dtype, use_fast_accum=fast, backend="cublaslt"
            )
            differing.append(int((ours != theirs).sum()))
        rows.append(Row([str(shape), str(dtype), *map(str, differing)], not any(differing)))
    return rows


def compare_errors(shape: Shape, device: torch.device) -> Row:
    operands = uniform_operands(shape, device)
    a, b, scale_a, scale_b = (operand.double() for operand in operands)
    exact = a @ b * (scale_a * scale_b)
    theirs, split = vendor(operands, torch.float32)
    precise = fp8_torch.scaled_mm(*operands, out_dtype=torch.float32)
    results = (ours_unsplit(operands, torch.float32), theirs, precise)
    errors = [float((result - exact).norm() / exact.norm()) for result in results]
    return Row(
        [str(shape), *(f"{e:.3e}" for e in errors)], None if split else errors[0] <= errors[1]
    )


def report(header: list[str], rows: list[Row]) -> bool:
    """Prints the rows. The claim stands if it was put to the test and never failed."""
    verdicts = {True: "holds", False: "FAILS", None: "cuBLASLt splits K"}
    print(
        table([*header, "claim"], ([*row.cells, verdicts[row.holds]] for row in rows)), end="\n\n"
    )
    return {row.holds for row in rows} - {None} == {True}


def run(bit_shapes: list[Shape], error_shapes: list[Shape], device: torch.device) -> None:
    torch.manual_seed(0)
    bits = [row for shape in bit_shapes for row in compare_bits(shape, device)]
    same_bits = report(["shape", "output", "elements that differ"], bits)
    bits = [row for shape in bit_shapes for row in compare_back_end(shape, device)]
    same_back_end = report(["cuBLASLt back end", "output", "differ, fast", "differ, precise"], bits)
    errors = [compare_errors(shape, device) for shape in error_shapes]
    no_worse = report(
        ["relative error at", "ours, fast", "cuBLASLt, fast", "ours, precise"], errors
    )
    if not (same_bits and same_back_end and no_worse):
        raise SystemExit("error: our results were not shown to match cuBLASLt's")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench vendor-bits", description=__doc__)
    parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this PyTorch finds no GPU")
    run(BIT_SHAPES, ERROR_SHAPES, torch.device("cuda"))
