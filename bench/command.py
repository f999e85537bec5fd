"""The options, the start and the end that the GEMM benchmarks have in common."""

import argparse
from collections.abc import Callable, Sequence

import torch

import precompile
import shapes
from checker import Checker
from options import positive, renamed
from shapes import AnyShape


class Parser(argparse.ArgumentParser):
    def __init__(self, benchmark: str, description: str | None) -> None:
        super().__init__(prog=f"bench {benchmark}", description=description)
        self.add_argument("--shapes", default="*", help=shapes.FILTER_HELP)
        self.add_argument("--rounds", type=positive, default=9, help="default: %(default)s")
        self.add_argument(
            "--round-us",
            type=positive,
            default=3000,
            help="a candidate's time in a round (%(default)s)",
        )
        self.add_argument(
            "--without",
            nargs="+",
            default=[],
            metavar="CANDIDATE",
            help="patterns of candidates to leave out, such as 'deepgemm*' '*_no_pdl'",
        )

    def add_suites(self, names: list[str], old_names: dict[str, str] | None = None) -> None:
        """Adds `--suites`, which the first release called `--races`. The first is the default."""
        self._suites = names
        self.add_argument(
            "--suites",
            "--races",
            nargs="+",
            type=renamed(old_names or {}),
            choices=[*names, "all"],
            default=names[:1],
            help=f"default: {names[0]}",
        )

    def suites(self, args: argparse.Namespace) -> list[str]:
        return [name for name in self._suites if {name, "all"} & set(args.suites)]

    def select(self, args: argparse.Namespace, every_shape: Sequence[AnyShape]) -> list[AnyShape]:
        selected = shapes.select(every_shape, args.shapes)
        if not selected:
            self.error(f"no shape matches {args.shapes!r}; give {shapes.FILTER_HELP}")
        return selected

    def start(self, args: argparse.Namespace) -> Checker:
        if not torch.cuda.is_available():
            self.error("this PyTorch finds no GPU")
        gpu = torch.cuda.get_device_name()
        print(f"{gpu}, torch {torch.__version__}. Times are in µs. Above 1, ours is faster.")
        torch.manual_seed(0)
        return Checker(torch.device("cuda"), gpu, args.rounds, args.round_us, args.without)

    def run(
        self,
        argv: list[str],
        every_shape: Sequence[AnyShape],
        benchmark: Callable[[Checker, list[AnyShape]], str],
        peer: precompile.Peer[AnyShape] | None = None,
    ) -> None:
        """The whole of a benchmark that has no options of its own. `benchmark` returns its report,
        and `peer` is one that must be compiled for each shape."""
        if peer:
            precompile.add_options(self)
        args = self.parse_args(argv)
        selected = self.select(args, every_shape)
        checker = self.start(args)
        if peer:
            precompile.run(args, peer, selected)
        print(benchmark(checker, selected))
        checker.finish()
