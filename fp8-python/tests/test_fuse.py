"""The decoder layers that `quantize_` fuses, against the plain ones."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_torch import FrozenExperts, convert_to_float8_training, quantize_

transformers = pytest.importorskip("transformers")

SCHEMES = ["row", "tensor", "block", "weight-only", "sparse"]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def build(family="llama", device="cpu", dtype=torch.float32, **changes):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **{**sizes, **heads, **tokens, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.to(device, dtype)


def pair(model, scheme="row"):
    plain, options = copy.deepcopy(model), {"prune": scheme == "sparse"}
    quantize_(plain, scheme, fuse=False, **options)
    assert len(quantize_(model, scheme, **options).fused) == 2
    return model, plain


def ids(model, length=7):
    return torch.arange(2 * length, device=model.device).view(2, length) % 98 + 1


def assert_near(actual, wanted, floor=30):
    """A value that rounds the other way moves by a whole step of FP8."""
    error = (actual.float() - wanted.float()).norm() / wanted.float().norm()
    assert error < 10 ** (-floor / 20)


def our_ops(model):
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            if op.namespace == "fp8":
                names.append(op._opname.removeprefix("frozen_"))
            return op(*args, **kwargs or {})

    with Recorder():
        model(ids(model))
    return names


def is_joined(model):
    attention = model.model.layers[0].self_attn
    q, k = attention.q_proj.weight, attention.k_proj.weight
    return q.data_ptr() + q.nbytes == k.data_ptr()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_logits_match_under_each_scheme(device, family, scheme):
    model, plain = pair(build(family, device), scheme)
    assert_near(model(ids(model)).logits, plain(ids(model)).logits)
    assert our_ops(model) == ["fused", "linear", "fused"] * 2


@pytest.mark.parametrize("family", ["mistral", "smollm3", "qwen3"])
def test_the_other_families(family):
    model, plain = pair(build(family))
    assert_near(model(ids(model)).logits, plain(ids(model)).logits)
    assert our_ops(model) == ["fused", "linear", "fused"] * 2


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_a_mixture_of_experts_is_converted_and_fuses_its_attention(family):
    experts = "num_local_experts" if family == "mixtral" else "num_experts"
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    model, plain = pair(build(family, **{experts: 2}, num_experts_per_tok=2, **sizes))
    assert type(model.model.layers[1].mlp.experts) is FrozenExperts
    assert_near(model(ids(model)).logits, plain(ids(model)).logits)
    assert our_ops(model).count("fused") == 2


@pytest.mark.parametrize("scheme", ["row", "block"])
def test_a_long_prompt_in_16_bits_is_as_close_to_the_model(device, scheme):
    original = build("llama", device, torch.bfloat16, num_key_value_heads=4, mlp_bias=True)
    wanted = copy.deepcopy(original).float()(ids(original, 515)).logits
    errors = [(it(ids(it, 515)).logits - wanted).norm() for it in pair(original, scheme)]
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize("scheme", ["row", "sparse"])
def test_names_copies_and_moves(device, scheme):
    model, plain = pair(build("qwen2"), scheme)
    state, wanted = model.state_dict(), plain.state_dict()
    assert list(state) == list(wanted)
    assert all(torch.equal(state[name].float(), wanted[name].float()) for name in wanted)
    logits = model.to(device)(ids(model)).logits
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    loaded = pair(build("qwen2"), scheme)[0]
    loaded.load_state_dict(wanted, assign=True)
    assert is_joined(loaded)
    for it in [
        model,
        copy.deepcopy(model),
        torch.load(file, weights_only=False),
        loaded.to(device),
    ]:
        assert is_joined(it)
        assert torch.equal(it(ids(it)).logits, logits)


def test_a_part_that_is_assigned_or_wrapped_is_the_one_that_runs():
    models = pair(build())
    for model in models:
        first, second = model.model.layers
        first.self_attn.k_proj.weight = second.self_attn.k_proj.weight
        second.self_attn.v_proj = nn.Sequential(second.self_attn.v_proj, nn.Tanh(), nn.ReLU())
        first.mlp.act_fn = nn.Sigmoid()
    assert_near(*(model(ids(model)).logits for model in models))


@pytest.mark.parametrize(
    "name",
    ["input_layernorm", "self_attn.k_proj", "post_attention_layernorm", "mlp", "mlp.up_proj"],
)
def test_a_hook_sees_and_changes_what_it_would(name):
    models, seen = pair(build()), []
    for model in models:
        part = model.model.layers[0].get_submodule(name)
        part.register_forward_hook(lambda _, args, out: seen.append(args[0]) or out * 3)
    assert_near(*(model(ids(model)).logits for model in models))
    assert_near(*seen)


def test_hidden_states_attentions_and_generate(device):
    models = pair(build("llama", device))
    for model in models:
        model.set_attn_implementation("eager")
    asked = {"output_hidden_states": True, "output_attentions": True}
    fused, plain = (model(ids(model), **asked) for model in models)
    for name in ["hidden_states", "attentions"]:
        assert_near(torch.stack(fused[name]), torch.stack(plain[name]))
    model = models[0]
    assert our_ops(model) == ["fused", "linear", "fused"] * 2
    text = model.generate(
        ids(model), max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    assert_near(torch.stack(text.logits, 1), models[1](text.sequences).logits[:, -4:-1])


def test_gradients_reach_the_embeddings():
    models = pair(build())
    with torch.enable_grad():
        for model in models:
            model(ids(model), labels=ids(model)).loss.backward()
    assert torch.equal(*(model.get_input_embeddings().weight.grad for model in models))


def test_it_compiles_into_one_graph(device):
    model, graphs = pair(build("llama", device))[0], []
    # Under the compiler transformers would give `sdpa` a mask, and so get another kernel.
    model.set_attn_implementation("eager")

    def backend(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert torch.equal(compiled(ids(model)).logits, model(ids(model)).logits)
    assert graphs[0].count("fp8.frozen_fused.default") == 4


def test_another_family_is_not_fused():
    assert not quantize_(build("gemma")).fused


@pytest.mark.parametrize("name", ["", "self_attn", "input_layernorm", "mlp", "mlp.act_fn"])
def test_a_class_that_is_patched_before_or_after_runs_its_patch(name, monkeypatch):
    model, plain = pair(build())
    kind = type(plain.model.layers[0].get_submodule(name))
    real = kind.forward

    @functools.wraps(real)
    def patch(self, hidden_states, **kwargs):
        return real(self, hidden_states + 0.1, **kwargs)

    monkeypatch.setattr(kind, "forward", patch)
    assert torch.equal(model(ids(model)).logits, plain(ids(model)).logits)
    assert not quantize_(build()).fused


def test_a_class_that_is_replaced_is_not_fused(monkeypatch):
    norm = transformers.models.gemma.modeling_gemma.GemmaRMSNorm
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "LlamaRMSNorm", norm)
    assert not quantize_(build()).fused


def test_a_layer_can_be_called_by_itself():
    models, x = pair(build("qwen2")), torch.randn(1, 7, 128)
    positions = models[0].model.rotary_emb(x, torch.arange(7)[None])
    assert_near(*(it.model.layers[0](x, position_embeddings=positions) for it in models))


def test_other_savers_keep_every_tensor(device, tmp_path):
    """They look for tied weights by storage."""
    accelerate, files = map(pytest.importorskip, ("accelerate", "safetensors.torch"))
    model, plain = pair(build("qwen2", device))
    state = model.state_dict()
    files.save_model(model, tmp_path / "first")
    files.save_file(accelerate.utils.clean_state_dict_for_safetensors(state), tmp_path / "second")
    for path in tmp_path.iterdir():
        saved = files.load_file(path, str(device))
        torch.testing.assert_close(saved, plain.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_an_exported_model_is_saved_whole():
    model, file = pair(build("qwen2", "cuda"))[0], io.BytesIO()
    model.set_attn_implementation("eager")
    torch.export.save(torch.export.export(model, (ids(model),), {"use_cache": False}), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_near(loaded(ids(model), use_cache=False).logits, model(ids(model)).logits)


def test_a_model_that_trained_fused_is_served_fused():
    model = build()
    trained = convert_to_float8_training(copy.deepcopy(model), filter=is_in_a_block, fuse=True)
    assert quantize_(trained).fused == quantize_(model).fused
    assert our_ops(trained) == ["fused", "linear", "fused"] * 2
    assert torch.equal(trained(ids(model)).logits, model(ids(model)).logits)


def is_in_a_block(_, name):
    return "layers" in name
