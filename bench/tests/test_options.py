"""The command line, with the spellings of the first release."""

import argparse
import math

import pytest

import dense
import precompile
import shapes
import sparse
from command import Parser


@pytest.fixture
def started(checker, monkeypatch):
    monkeypatch.setattr(Parser, "start", lambda *_: checker)


@pytest.mark.usefixtures("started")
@pytest.mark.parametrize(
    ("line", "sets", "suites"),
    [
        ("", {"main": shapes.MAIN, "random": shapes.random_layers(0)}, ["gemm"]),
        ("--sets random --seed 7 --suites all", {"random": shapes.random_layers(7)}, dense.SUITES),
        (
            "--sets held-out --races gemm no-overlap",
            {"held-out": shapes.HELD_OUT},
            ["gemm", "no-pdl"],
        ),
    ],
)
def test_dense_runs_the_sets_and_suites_that_are_named(monkeypatch, line, sets, suites):
    runs = []
    monkeypatch.setattr(dense, "run", lambda _, *args: runs.append(args))
    dense.main(line.split())
    assert runs == [(sets, [dense.SUITES[name] for name in suites])]


@pytest.mark.usefixtures("started")
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", [(False, False)]),
        ("--races gemm compress --no-tune", [(True, False), "compress"]),
        ("--suites gemm", [(True, True)]),
    ],
)
def test_sparse_runs_the_suites_that_are_named(monkeypatch, line, expected):
    runs = []
    monkeypatch.setattr(sparse, "run_gemms", lambda _, __, *flags: runs.append(flags))
    monkeypatch.setattr(sparse, "run_compressors", lambda *_: runs.append("compress"))
    sparse.main(line.split())
    assert runs == expected


def compile_options(line):
    parser = argparse.ArgumentParser()
    precompile.add_options(parser, max_workers=1)
    return parser.parse_args(line.split())


def test_only_race_means_only_time():
    assert compile_options("--only race") == compile_options("--only time")


def test_a_job_that_fails_to_compile_is_named_and_the_others_run(capsys):
    with pytest.raises(SystemExit, match="1 of 3 jobs failed"):
        precompile.run(
            compile_options("--only compile"), precompile.Peer("math", math.sqrt), [1, -1, 4]
        )
    assert "error: compiling -1: ValueError" in capsys.readouterr().err


def test_nothing_is_compiled_for_a_peer_that_is_not_installed():
    with pytest.raises(SystemExit, match=r"^0$"):
        precompile.run(
            compile_options("--only compile"), precompile.Peer("absent", math.sqrt), [-1]
        )
