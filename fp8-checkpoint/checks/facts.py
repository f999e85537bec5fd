"""Derives src/architectures.json, which says how transformers loads each architecture.

    python facts.py

Run it after each upgrade of transformers. src/architecture.rs describes the fields.
"""

import ast
import functools
import inspect
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tiny
import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizers_utils import should_convert_module

DATA = Path(__file__).parent.parent / "src" / "architectures.json"
# Embeddings, norms, routers and heads, and the layers that vLLM and SGLang never quantize.
PLAIN_NAMES = (
    r"(^|\.)(\w*embed\w*|\w*_emb|emb|wte|wpe|shared|relative_attention_bias|\w*[nN]orm\w*"
    r"|gate|gate\.wg|shared_expert_gate|classifier|score|qa_outputs|predictions\.decoder"
    r"|eh_proj|shared_head\.head|indexer\.weights_proj)$"
    r"|(^|\.)(lm_head|router)(\.|$)|^(output|head|proj_out)$"
)
# Of the linear layers that are named like embeddings, those that project an input such as a patch.
PROJECTIONS = r"(patch_embed(ding)?|patch_projection|embed_tokens|(?<!pos)_embeddings)$"
Rule = tuple[str, str, list[str]]


def operation(transform: Any) -> str:
    """What a rule does to a tensor beside renaming it."""
    steps = getattr(transform, "operations", [])
    names = {type(step).__name__ for step in steps}
    if not steps:
        return "rename"
    if all(getattr(step, "check_dims", False) for step in steps):
        return "orient"
    if names & {"MergeModulelist", "ErnieFuseAndSplitTextVisionExperts"}:
        return "stack"
    moves_rows = names <= {"Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope"}
    return "rows" if moves_rows and all(getattr(s, "dim", 0) == 0 for s in steps) else "other"


def rules(transform: Any) -> list[Rule]:
    """One rule for each branch of the transform's pattern."""
    branches = re.split(r"\|?\(\?P<g(\d+)>", transform.compiled_sources.pattern)[1:]
    sources = {int(i): text[:-1] for i, text in zip(branches[::2], branches[1::2], strict=True)}
    targets, kind = transform.target_patterns, operation(transform)
    if isinstance(transform, loading.GroupWeightRename):
        # These shift names along, as in fc0 to fc1 and fc1 to fc2, so the last must go first.
        return [(kind, sources[i], [targets[i]]) for i in sorted(sources, reverse=True)]
    return [(kind, source, targets) for source in sources.values()]


@dataclass
class Source:
    """What a module's source shows, also of the branches that a tiny model does not take."""

    # For each class, the descendants whose `weight` it reads without calling them.
    read_directly: dict[str, set[str]]
    # The attributes that are linear layers, and those that are embeddings or `Conv1D`.
    linear: set[str]
    not_linear: set[str]


@functools.cache
def read_source(module: str) -> Source:
    source = inspect.getsource(sys.modules[module])
    direct = {}
    for kind in (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)):
        methods = (node for node in kind.body if isinstance(node, ast.FunctionDef))
        kept = (method for method in methods if not re.search("init|tie|resize", method.name))
        text = re.sub(r"\[(\d+)\]", r".\1", "\n".join(map(ast.unparse, kept)))
        uses = re.findall(r"(\w+)([\w.]*)\.weight\b(?!\.(?:device|shape|size))", text)
        # A variable may stand for any descendant, so a path from one starts with `...`.
        paths = {path if start == "self" else f"..{path}" for start, path in uses if path}
        if any(start != "self" and not path for start, path in uses):
            paths |= {c for c in re.findall(r"self(\.\w+)", text) if f"{c}(" not in text}
        direct[kind.name] = paths

    def attributes(classes: str) -> set[str]:
        return set(re.findall(rf"self\.(\w+) = (?:torch\.)?(?:{classes})\(", source))

    return Source(direct, attributes(r"nn\.Linear"), attributes(r"nn\.Embedding|Conv1D"))


def fp8_experts_fit(model: Any, module: Any) -> bool:
    """Whether the module that replaces this one in the `fp8` layout has the same weights."""
    try:
        with torch.device("meta"):
            replacement = FP8Experts(
                getattr(module, "config", model.config.get_text_config()),
                has_bias=getattr(module, "has_bias", False),
                has_gate=getattr(module, "has_gate", True),
            )
    except Exception:
        return False
    shapes = {k: v.shape for k, v in replacement.named_parameters() if "scale" not in k}
    return not is_transposed(module) and shapes == {
        k: v.shape for k, v in module.named_parameters()
    }


def is_transposed(experts: Any) -> bool:
    """Whether stacked weights are [E, K, N]. A tiny model's experts are wider than its input."""
    weights = dict(experts.named_parameters())
    down = weights.get("down_proj", weights.get("fc2.weight"))
    return bool(
        getattr(experts, "is_transposed", down is not None and down.shape[-2] > down.shape[-1])
    )


def shortest_patterns(names: Iterable[str], others: set[str], prefix: str) -> set[str]:
    """For each name, its shortest ending that is no ending of one of `others`."""
    endings = {name.split(".", i)[-1] for name in others for i in range(name.count(".") + 1)}
    patterns = set()
    for name in names:
        own = [name.split(".", i)[-1] for i in range(name.count("."), -1, -1)]
        found = [ending for ending in own if ending not in endings and ending != "*"]
        patterns |= set(found[:1] or [f"^{name}", f"^{prefix}.{name}"])
    return patterns


def skeletons(model_type: str) -> Iterator[Any]:
    try:
        settings = tiny.config(model_type)
        tiny.skeleton(tiny.classes(model_type)[0], settings)
    except Exception:
        settings = transformers.AutoConfig.for_model(model_type)
    for part in tiny.parts(settings):
        part.tie_word_embeddings = True
    for kind in tiny.classes(model_type):
        try:
            yield tiny.skeleton(kind, settings)
        except Exception:
            continue  # This class needs settings of its own.


class Architecture:
    """Gathers the facts of all the classes of one model type."""

    def __init__(self, groups: list[list[Rule]]) -> None:
        self.groups = groups
        self.facts: dict[str, Any] = {"prefix": "", "renames": []}
        self.linear: set[str] = set()
        self.plain: set[str] = set()
        self.plain_in_fp8: set[str] = set()
        self.read_directly: set[str] = set()
        self.not_linear: set[str] = set()
        self.conv1d: set[str] = set()

    def name(self, module: str) -> str:
        name = module.removeprefix(self.facts["prefix"] + ".")
        return ".".join("*" if part.isdigit() else part for part in name.split("."))

    def add(self, model: Any) -> None:
        self.facts["prefix"] = self.facts["prefix"] or model.base_model_prefix
        self.facts["parts"] = sorted({part.model_type for part in tiny.parts(model.config)[1:]})
        self.add_renames(model)
        owners: dict[int, list[str]] = {}
        for name, weight in model.named_parameters(remove_duplicate=False):
            owners.setdefault(id(weight), []).append(name)
        tied = {name for names in owners.values() if len(names) > 1 for name in names}
        tied |= set(itertools.chain(*model.get_expanded_tied_weights_keys(True).items()))
        for path, module in model.named_modules(remove_duplicate=False):
            self.add_module(model, path, module, f"{path}.weight" in tied)

    def add_renames(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        if any(isinstance(transform, loading.LayerPairCollapse) for transform in transforms):
            self.facts["unverified"] = True  # It computes names, which no pattern can express.
        renames = []
        for scope, run in itertools.groupby(transforms, lambda transform: transform.scope_prefix):
            group = [rule for transform in run for rule in rules(transform)]
            if group not in self.groups:
                self.groups.append(group)
            renames.append([scope, self.groups.index(group)])
        if renames and renames not in self.facts["renames"]:
            self.facts["renames"].append(renames)

    def add_module(self, model: Any, path: str, module: Any, is_tied: bool) -> None:
        name, kind = self.name(path), type(module)
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if isinstance(module, torch.nn.Linear):
            is_head = module is model.get_output_embeddings()
            # PyTorch's attention reads the weight of this class without calling it.
            if is_tied or is_head or kind.__name__ == "NonDynamicallyQuantizableLinear":
                self.plain.add(name)
            elif kind is not torch.nn.Linear or not should_convert_module(
                path, list(model._keep_in_fp32_modules or [])
            ):
                self.plain_in_fp8.add(name)
            self.linear.add(name)
        elif weight is not None and weight.ndim == 2 and not re.search(PLAIN_NAMES, name):
            self.plain.add(name)
            if kind.__name__ == "Conv1D":
                self.conv1d.add(name.rpartition(".")[2])
        if path.endswith(".experts"):
            if not fp8_experts_fit(model, module):
                self.plain_in_fp8.add(name)
            if is_transposed(module):
                self.facts["transposed"] = True
            patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(kind.__name__, {})
            if "compressed-tensors" in patch.get("quantization_methods", []):
                self.facts["unstacks"] = True
        for base in kind.__mro__:
            if base.__module__.startswith("transformers.models."):
                self.add_source(path, module, read_source(base.__module__), base.__name__)

    def add_source(self, path: str, module: Any, source: Source, class_name: str) -> None:
        self.not_linear |= source.not_linear
        for use in source.read_directly.get(class_name, ()):
            children = [use]
            if use.startswith("..."):
                children = [f".{c}" for c, _ in module.named_modules() if c.endswith(use[2:])]
            for child in children:
                name = self.name(f"{path}{child}".lstrip("."))
                self.read_directly.add(name)
                if name.rpartition(".")[2] in source.linear:
                    self.plain_in_fp8.add(name)

    def finish(self) -> dict[str, Any]:
        prefix = self.facts["prefix"]
        in_fp8 = self.plain_in_fp8 | (self.read_directly & self.linear)
        leaves = {name.rpartition(".")[2] for name in self.linear}
        optional = {name for name in self.not_linear - leaves if not re.search(PLAIN_NAMES, name)}
        # A module outside the numbered blocks is declared plain unless the files hold it as FP8.
        plain = {n for n in self.plain if "*" in n or not re.search(PLAIN_NAMES, n)}
        in_fp8 = {n for n in in_fp8 - self.plain if not re.search(PLAIN_NAMES, n)}
        quantized = self.linear - self.plain
        self.facts["plain"] = sorted(shortest_patterns(plain, quantized, prefix) | optional)
        self.facts["plain_in_fp8"] = sorted(shortest_patterns(in_fp8, quantized - in_fp8, prefix))
        self.facts["conv1d"] = sorted(self.conv1d)
        self.facts["projections"] = sorted(
            name
            for name in quantized
            if re.search(PROJECTIONS, name) and name.rpartition(".")[2] not in self.not_linear
        )
        return {key: value for key, value in self.facts.items() if value}


def derive() -> str:
    groups: list[list[Rule]] = []
    types = {}
    for model_type in tiny.model_types():
        architecture = Architecture(groups)
        try:
            models = list(skeletons(model_type))
        except Exception:
            models = []
        for model in models:
            architecture.add(model)
        if models:
            types[model_type] = architecture.finish()
        else:
            print(f"{model_type} cannot be built, so it stays unverified")
    compact = functools.partial(json.dumps, separators=(",", ":"))
    return (
        f'{{"transformers":"{transformers.__version__}",\n"plain_names":{compact(PLAIN_NAMES)},\n'
        + '"rules":[\n'
        + ",\n".join(map(compact, groups))
        + '],\n"types":{\n'
        + ",\n".join(f'"{name}":{compact(facts)}' for name, facts in types.items())
        + "}}\n"
    )


if __name__ == "__main__":
    tiny.quiet_and_offline()
    DATA.write_text(derive())
