"""The chart of a whole model. That of the dense GEMM is tested with its benchmark."""

import pytest

chart = pytest.importorskip("chart")


def draw(folder, *rows):
    header = "device,batch,tokens,context,candidate,us,plan"
    (folder / "model.csv").write_text("\n".join([header, *(f"Fake GPU,{row}," for row in rows)]))
    chart.main([str(folder / "model.csv")])
    return (folder / "model.svg").read_text()


def test_each_bar_is_held_against_bf16_in_its_own_phase(tmp_path):
    decode = "32,1,256,bf16,9000", "32,1,256,fp8,6000", "32,1,256,torchao,10000"
    prefill = "1,2048,2048,fp8,20000", "1,2048,2048,bf16,40000"
    svg = draw(tmp_path, *decode, *prefill)
    for text in "Fake GPU", "Decode, batch 32", "Prefill of 2048 tokens":
        assert text in svg
    for figure in "1.50×, 6.0 ms", "0.90×, 10.0 ms", "2.00×, 20.0 ms":
        assert figure in svg


def test_a_phase_without_bf16_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        draw(tmp_path, "1,1,256,fp8,6000")
    assert "lacks 'bf16'" in capsys.readouterr().err
