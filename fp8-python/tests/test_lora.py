import pytest
import torch
from pretrained import TOKENS, decibels, logits, tiny

import fp8_torch

peft = pytest.importorskip("peft")


def adapted(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **settings))


def loss(model):
    tokens = TOKENS.to(model.device)
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize(("kind", "scheme"), [("llama", "row"), ("gpt2", "block")])
@pytest.mark.filterwarnings("ignore:.*Conv1D")
def test_an_adapter_trains_and_merges(device, kind, scheme, tmp_path):
    base = tiny(kind)
    fp8_torch.quantize_(base, scheme)
    base.save_pretrained(tmp_path / "base")
    # A layer runs unfused while it has an adapter.
    original = logits(fp8_torch.from_pretrained(tmp_path / "base", fuse=False, device_map=device))
    model = adapted(fp8_torch.from_pretrained(tmp_path / "base", device_map=device))
    optimizer = torch.optim.Adam([it for it in model.parameters() if it.requires_grad], 3e-3)
    first = loss(model).item()
    for _ in range(12):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    last, trained = loss(model).item(), logits(model)
    assert last < first - 0.5

    model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(logits(model), trained)
    with model.disable_adapter():
        assert torch.equal(logits(model), original)

    model.save_pretrained(tmp_path / "adapter")
    base = fp8_torch.from_pretrained(tmp_path / "base", device_map=device)
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    assert decibels(logits(merged) - original, trained - original) > 15
    merged.save_pretrained(tmp_path / "merged")
    loaded = fp8_torch.from_pretrained(tmp_path / "merged", device_map=device)
    assert any(it.dtype == torch.float8_e4m3fn for it in loaded.parameters())
    assert torch.equal(logits(loaded), logits(merged))


def test_a_change_below_half_a_step_survives_the_merge():
    base = torch.nn.Sequential(torch.nn.Linear(512, 512, bias=False))
    fp8_torch.quantize_(base)
    before = base[0].dequantize()
    model = adapted(base, init_lora_weights=False)
    delta = base[0].get_delta_weight("default").detach()
    base[0].scaling["default"] *= (share := 0.003 * float(before.std() / delta.std()))
    change = model.merge_and_unload()[0].dequantize() - before
    assert float((change * delta).sum() / (share * delta.square().sum())) == pytest.approx(1, 0.1)


def test_what_would_be_wrong_is_refused():
    model = tiny()
    fp8_torch.quantize_(model, "sparse", prune=True)
    for settings in ({"use_dora": True}, {"init_lora_weights": "pissa"}):
        with pytest.raises(ValueError, match="an FP8 base needs"):
            adapted(model, **settings)
    with pytest.raises(ValueError, match="fill the zeros of a 2:4 sparse layer"):
        adapted(model).merge_and_unload()
