"""Benchmarks transformers' Llama at the whole 8B shape against bf16 and compiled torchao: compiled
steps in CUDA graphs, eager `generate`, and the peak memory of loading."""

import functools
import gc
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fp8_torch
import model_problem
import precompile
from checker import Candidate, Case, Checker, Tolerance
from command import Parser
from model_problem import Phase, Step, convert, llama
from report import Comparison, Floor, Goal, floor_goals, goal_table, table

PHASES = [Phase(1, 1, 256), Phase(32, 1, 256), Phase(1, 2048, 2048)]
OURS = ("fp8", "fp8_unfused")
CANDIDATES = ("bf16", *OURS, "torchao")
FLOORS = {
    "bf16": (Floor(1.45, "decode-1"), Floor(1.3, "decode-32"), Floor(1.5, "prefill-*")),
    "torchao": (Floor(1.15, "decode-*", each=True), Floor(1.0, "prefill-*")),
}
EAGER_FLOOR = 0.95
LOADING_CEILING = 1.15
# Against bf16's logits. On such a model, PyTorch's own rounding of 32 layers to FP8 gives an error
# of 0.10, and leaving out one MLP as well gives 0.17 for the last and 0.48 for the first.
ROUNDED = Tolerance(relative=0.14, element=0.7)
PROMPT_TOKENS, NEW_TOKENS = 256, 16
GIB = 1 << 30

Models = Callable[[str], Any]


def graphs(checker: Checker, models: Models, phases: list[Phase]) -> str:
    def prepare(phase: Phase, device: torch.device) -> Case:
        step = Step(models("bf16").config, phase, device)
        expected = step(models("bf16"), compiled=False).float()

        def build(name: str) -> Candidate:
            return Candidate(lambda _: step(models(name)), expected, tolerance=ROUNDED)

        # One copy will do, since a step reads many times the size of L2.
        return Case({name: functools.partial(build, name) for name in CANDIDATES}, 1)

    results = checker.series("model", phases, prepare)
    comparisons = [
        Comparison(name, peer, name, (peer,), floors if name == "fp8" else ())
        for name in OURS
        for peer, floors in FLOORS.items()
    ]
    return results.report(comparisons, floor_goals(results.times, comparisons))


def eager(checker: Checker, models: Models) -> str:
    """torchao is left out, since it is meant to be compiled."""
    prompt = torch.randint(models("bf16").config.vocab_size, (1, PROMPT_TOKENS)).to(checker.device)
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    samples: dict[str, list[float]] = {name: [] for name in ("bf16", *OURS) if checker.wants(name)}
    for _ in range(1 + checker.rounds):
        for name, seconds in samples.items():
            with checker.attempt(name, "generate"):
                model, start = models(name), time.perf_counter()
                # Reading the tokens waits for the GPU.
                model.generate(prompt, do_sample=False, **settings).tolist()
                seconds.append(time.perf_counter() - start)
    # The first round warms up.
    ms = {
        name: 1e3 * statistics.median(seconds[1:] or [math.nan]) / NEW_TOKENS
        for name, seconds in samples.items()
    }
    speed = ms.get("bf16", math.nan) / ms.get("fp8", math.nan)
    goals = [Goal("fp8 against bf16, eager", speed, EAGER_FLOOR)]
    times = table(["eager generate", *ms], [["ms a token", *(f"{it:.2f}" for it in ms.values())]])
    return f"\n{times}\n\n{goal_table(goals)}"


def loading(checker: Checker) -> str:
    """The peak is that of this process, so others may use the GPU meanwhile."""
    rows, goals = [], []
    for name in filter(checker.wants, ("from_fp8", "from_bf16")):
        share = math.nan
        with checker.attempt(name, "loading"), tempfile.TemporaryDirectory() as folder:
            model_problem.write_checkpoint(Path(folder), checker.device, name == "from_fp8")
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before, start = torch.cuda.memory_allocated(), time.perf_counter()
            model = fp8_torch.from_pretrained(folder, device_map=checker.device)
            seconds = time.perf_counter() - start
            size = sum(tensor.nbytes for tensor in model.parameters())
            peak = torch.cuda.max_memory_allocated() - before
            figures = (size / GIB, peak / GIB, torch.cuda.max_memory_reserved() / GIB, seconds)
            rows.append([name, *(f"{figure:.2f}" for figure in figures)])
            share = peak / size
            del model
        goals.append(Goal(f"{name}, peak as a share of the model", share, LOADING_CEILING, True))
    header = ["loading", "model, GiB", "peak allocated", "peak reserved", "seconds"]
    return f"\n{table(header, rows)}\n\n{goal_table(goals)}"


def configure_compiler() -> None:
    precompile.configure_inductor()
    torch._dynamo.config.recompile_limit = len(CANDIDATES) * len(PHASES)


def compile_layer(job: tuple[Phase, str]) -> None:
    configure_compiler()
    (phase, name), device = job, torch.device("cuda")
    model = convert(llama(device, num_hidden_layers=1, vocab_size=128), name)
    Step(model.config, phase, device)(model)


def main(argv: list[str]) -> None:
    parser = Parser("model", __doc__)
    parser.add_suites(["graphs", "eager", "loading"])
    parser.set_defaults(suites=["all"], rounds=5, round_us=20_000)
    precompile.add_options(parser)
    args = parser.parse_args(argv)
    phases, suites = parser.select(args, PHASES), parser.suites(args)
    checker = parser.start(args)
    if "loading" in suites and args.only != "compile":
        print(loading(checker), flush=True)
    names = filter(checker.wants, CANDIDATES if "graphs" in suites else ())
    jobs = [(phase, name) for name in names for phase in phases]
    precompile.run(args, precompile.Peer("transformers", compile_layer), jobs)
    configure_compiler()

    @functools.cache
    def models(name: str) -> Any:
        return llama(checker.device) if name == "bf16" else convert(models("bf16"), name)

    if "eager" in suites:
        print(eager(checker, models), flush=True)
    if "graphs" in suites:
        print(graphs(checker, models, phases))
    checker.finish()
