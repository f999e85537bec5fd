import pytest
import torch

import fp8_torch
import outputs
from outputs import Product

SMALL = [Product(name, 32, 33 if name == "unaligned" else 48, 64) for name in outputs.DTYPES]


@pytest.fixture
def scaled_mm(fake_gpu, cublaslt, monkeypatch):
    """Ours takes 10 µs, and PyTorch's 9.2, which makes it the fastest peer where it runs."""
    real = fp8_torch.scaled_mm

    def ours(*args, out, add_to_output=False, **options):
        if add_to_output:
            return out.copy_(out + real(*args, out_dtype=torch.float32, **options))
        return real(*args, out=out, **options)

    def peer(a, b, *args, **options):
        assert b.shape[1] % 16 == 0
        return real(a, b, *args, **options)

    monkeypatch.setattr(fp8_torch, "scaled_mm", fake_gpu.taking(10, ours))
    monkeypatch.setattr(fp8_torch, "list_plans", lambda *_: ["planned"])
    monkeypatch.setattr(torch, "_scaled_mm", fake_gpu.taking(9.2, peer))
    return fp8_torch.scaled_mm


@pytest.mark.usefixtures("scaled_mm")
def test_each_output_has_a_goal_against_the_fastest_peer(checker, rows):
    assert [row[1:] for row in rows(outputs.run(checker, SMALL))[-5:]] == [
        ["0.920", "at least 0.95", "MISSED"],
        ["0.920", "at least 0.95", "MISSED"],
        ["1.150", "at least 0.95", "met"],
        ["1.150", "at least 0.95", "met"],
        ["0.920", "at least 0.8", "met"],
    ]
    checker.finish()


def test_overwriting_does_not_pass_for_adding(scaled_mm, checker, monkeypatch, capsys):
    monkeypatch.setattr(
        fp8_torch, "scaled_mm", lambda *args, add_to_output, **options: scaled_mm(*args, **options)
    )
    outputs.run(checker, [Product("add-f32", 32, 48, 64)])
    assert checker.faults == ["fp8_fast", "fp8_precise"]
    assert capsys.readouterr().err.count("its result is wrong") == 2
