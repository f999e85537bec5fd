"""The options, the start and the end that the GEMM races have in common."""

import argparse
from collections.abc import Callable, Sequence

import torch

import shapes
from referee import Referee
from shapes import AnyCase


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but it is {text}")
    return int(text)


class Parser(argparse.ArgumentParser):
    def __init__(self, race: str, description: str | None) -> None:
        super().__init__(prog=f"bench {race}", description=description)
        self.add_argument("--shapes", default="*", help=shapes.FILTER_HELP)
        self.add_argument("--rounds", type=positive, default=9, help="default: %(default)s")
        self.add_argument(
            "--round-us",
            type=positive,
            default=3000,
            help="a contender's time in a round (%(default)s)",
        )

    def select(self, args: argparse.Namespace, cases: Sequence[AnyCase]) -> list[AnyCase]:
        selected = shapes.select(cases, args.shapes)
        if not selected:
            self.error(f"no shape matches {args.shapes!r}; give {shapes.FILTER_HELP}")
        return selected

    def start(self, args: argparse.Namespace) -> Referee:
        if not torch.cuda.is_available():
            self.error("this PyTorch finds no GPU")
        gpu = torch.cuda.get_device_name()
        print(f"{gpu}, torch {torch.__version__}. Times are in µs. Above 1, ours is faster.")
        torch.manual_seed(0)
        return Referee(torch.device("cuda"), gpu, args.rounds, args.round_us)

    def run(
        self,
        argv: list[str],
        cases: Sequence[AnyCase],
        race: Callable[[Referee, list[AnyCase]], str],
    ) -> None:
        """The whole of a race that has no options of its own. `race` returns its report."""
        args = self.parse_args(argv)
        selected = self.select(args, cases)
        referee = self.start(args)
        print(race(referee, selected))
        referee.finish()
