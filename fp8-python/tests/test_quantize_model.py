"""`quantize_`: which layers it converts, and the state in which a failure leaves them."""

import weakref

import pytest
import torch
from torch import nn

import fp8_torch
from fp8_torch import FrozenLinear, quantize_


def sqnr(actual, wanted):
    return 20 * torch.log10(wanted.norm() / (actual - wanted).norm()).item()


def stack(count=3):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(count)))


def frozen_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, FrozenLinear)]


@pytest.mark.parametrize("scheme", ["row", "tensor", "block", "weight-only", "sparse"])
@torch.no_grad()
def test_each_scheme_stays_close_to_the_model(device, scheme):
    model = nn.Sequential(nn.Linear(52, 200), fp8_torch.Float8Linear(200, 24)).to(device)
    x = torch.randn(16, 52, device=device)
    wanted = x
    for layer in model:
        if scheme == "sparse":
            layer.weight.copy_(fp8_torch.sparse_prune(layer.weight.detach()))
        wanted = nn.functional.linear(wanted, layer.weight, layer.bias)
    assert quantize_(model, scheme).converted == frozen_names(model) == ["0", "1"]
    assert 24 < sqnr(model(x), wanted) < 40


def test_a_layer_stays_the_same_object_and_frees_its_weight():
    layer, calls = nn.Linear(32, 8).eval(), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    weight = weakref.ref(layer.weight)
    assert quantize_(layer).converted == [""]
    layer(torch.ones(32))
    assert (type(layer), layer.training, calls, weight()) == (FrozenLinear, False, [1], None)


def test_heads_and_routers_are_spared_unless_the_filter_asks():
    moe = nn.ModuleDict({"gate": nn.Linear(32, 4), "experts": stack(1)})
    mlp = nn.ModuleDict({"gate": nn.Linear(32, 64)})
    model = nn.ModuleDict({"moe": moe, "mlp": mlp, "lm_head": nn.Linear(32, 100)})
    report = quantize_(model)
    assert report.converted == ["moe.experts.0", "mlp.gate"]
    assert str(report).splitlines() == [
        "Converted 2 layers.",
        "Left 'moe.gate': it is a router.",
        "Left 'lm_head': it is an output head.",
    ]
    assert quantize_(model, filter=lambda _, name: name == "lm_head").converted == ["lm_head"]


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(32, 32), *stack())
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    with pytest.warns(UserWarning, match=r"Left '1': its weight is tied to that of '0'"):
        assert quantize_(model).converted == ["2", "3"]
    assert model[1].weight is model[0].weight
    assert model[3].weight is model[2].weight


def test_layers_that_would_be_wrong_are_left_with_a_warning():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Reader(nn.ModuleDict):
        def forward(self, x):
            return self.project(self.called(x.to(self.called.weight.device)))

        def project(self, x):
            return x @ self.read.weight.float().T @ self.inner.read.weight.float().T

    layers = {
        "called": nn.Linear(32, 32),
        "read": nn.Linear(32, 32),
        "doubled": Doubled(32, 32),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
        "f64": nn.Linear(32, 32).double(),
        "patched": nn.Linear(32, 32),
    }
    layers["patched"].forward = lambda x: x
    model = Reader({**layers, "inner": nn.ModuleDict({"read": nn.Linear(32, 32)})})
    with pytest.warns(
        UserWarning, match=r"'read', 'inner.read': Reader reads its `weight`.*Doubled"
    ):
        report = quantize_(model)
    assert (report.converted, list(report.left)) == (["called"], [*list(layers)[1:], "inner.read"])
    with pytest.warns(UserWarning, match="Nothing is converted"):
        quantize_(nn.Conv1d(4, 4, 1))


@torch.no_grad()
def test_pytorchs_encoder_runs_in_fp8(device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).to(device).eval(), torch.randn(2, 5, 32).to(device)
    padding = torch.zeros(2, 5, dtype=torch.bool, device=device)
    wanted = model(x)
    with pytest.warns(UserWarning, match=r"out_proj': MultiheadAttention reads its `weight`"):
        assert quantize_(model).converted == ["layers.0.linear1", "layers.0.linear2"]
    assert 25 < sqnr(model(x, src_key_padding_mask=padding), wanted) < 60


@pytest.mark.parametrize("family", ["gpt2", "falcon"])
@torch.no_grad()
def test_transformers_own_linear_layers(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 99}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.arange(9)[None]
    wanted = model(ids).logits
    report = quantize_(model)
    assert (len(report.converted), list(report.left)) == (4, ["lm_head"])
    assert 24 < sqnr(model(ids).logits, wanted) < 60


@pytest.mark.parametrize(
    ("scheme", "spoil", "message"),
    [
        ("int8", lambda _: None, r"`scheme` must be one of \['row'.*'int8'"),
        ("row", lambda it: it.weight.data[3].fill_(torch.nan), r"layer '2' holds NaN"),
        ("row", lambda it: it.to("meta"), r"layer '2' must be on the CPU or a GPU.*meta"),
        ("sparse", lambda it: it.weight.data[5, 8:11].fill_(1), r"'2' is not 2:4.*row 5.*from 8"),
    ],
)
def test_every_layer_is_checked_before_any_is_changed(scheme, spoil, message):
    model = stack()
    for layer in model:
        layer.weight.data = fp8_torch.sparse_prune(layer.weight.data)
    spoil(model[2])
    with pytest.raises(ValueError, match=message):
        quantize_(model, scheme)
    assert frozen_names(model) == []


def test_a_second_call_finishes_after_memory_ran_out(monkeypatch):
    model, x, repack = stack(), torch.randn(2, 32), FrozenLinear._repack

    def run_out(layer):
        if frozen_names(model):
            raise torch.OutOfMemoryError
        repack(layer)

    monkeypatch.setattr(FrozenLinear, "_repack", run_out)
    with pytest.raises(torch.OutOfMemoryError):
        quantize_(model)
    monkeypatch.undo()
    wanted = model(x)
    assert frozen_names(model) == ["0"]
    assert quantize_(model).converted == ["1", "2"]
    assert sqnr(model(x), wanted) > 24
