import csv

import pytest
import torch

import quantize
from quantize import Case, Result
from quantize_ops import LAYER_NORM, OPS, Operands

CPU = torch.device("cpu")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(16, 256), (256, 384)])
def test_each_formula_is_one_graph_and_agrees_with_our_op(op, shape):
    torch.manual_seed(0)
    torch.compiler.reset()
    operands = Operands.random(shape, torch.bfloat16, CPU)
    traced = torch.compile(OPS[op].formula, fullgraph=True, backend="eager")
    quantize.check(Case(op, shape, "bf16"), OPS[op].ours(operands), traced(operands))


@pytest.mark.parametrize("spoiled", [0, 1])
def test_a_wrong_result_stops_the_benchmark(spoiled):
    expected = OPS["row"].formula(Operands.random((16, 256), torch.float16, CPU))
    results = list(expected)
    results[spoiled] = (expected[spoiled].float() / 2).to(expected[spoiled].dtype)
    with pytest.raises(AssertionError, match=f"row 16x256 f16: our result {spoiled} differs"):
        quantize.check(Case("row", (16, 256), "f16"), results, expected)


def test_a_run_times_every_candidate(fake_gpu, monkeypatch, tmp_path):
    def measure(candidates, calls, rounds):
        return {name: 10.0 * len(call(calls - 1)) for name, call in candidates.items()}

    monkeypatch.setenv("FP8_RESULTS", str(tmp_path))
    monkeypatch.setattr(quantize, "LAYER_NORM_SHAPE", (2, 4, 128))
    monkeypatch.setattr(quantize, "compile_peer", lambda op: OPS[op].formula)
    monkeypatch.setattr(quantize.timing, "measure", measure)
    results = quantize.run([Case(LAYER_NORM, (2, 4, 128), "f16")], CPU, "none", 1)
    with (tmp_path / "quantize.csv").open() as file:
        times = {row["candidate"]: float(row["us"]) for row in csv.DictReader(file)}
    assert times == {"ours": 20, "compiled": 20, "copy": 10, "eager": 20, "norm alone": 10}
    assert "eager 20.0, norm alone 10.0" in quantize.summary_table(results)


def test_the_summary_holds_the_worst_case_against_each_target():
    large, small = quantize.LARGE_SHAPES[0], quantize.SMALL_SHAPE
    results = [
        Result(Case("row", large, "f16"), {"ours": 40, "compiled": 80, "copy": 48}),
        Result(Case("tensor", large, "f16"), {"ours": 100, "compiled": 50, "copy": 48}),
        Result(Case("row", small, "f16"), {"ours": 2, "compiled": 3, "copy": 1}),
    ]
    rows = [line.split("|")[2:5] for line in quantize.summary_table(results).splitlines()[2:]]
    assert [" ".join(cell.strip() for cell in row) for row in rows] == [
        "0.900 0.850 yes",
        "0.500 0.971 NO",
        "1.500 0.971 yes",
        "1.000 1.250 NO",
    ]
    assert "90%" in quantize.times_table(results)
