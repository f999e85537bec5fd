"""Stands in for the GPU, so that a mistake in a benchmark shows without one."""

import contextlib
from types import SimpleNamespace

import fake_peers
import pytest
import torch

import peers.cublaslt
import timing
from checker import Checker


class FakeGpu:
    """A clock that only graph replays advance, each by the time that its capture spent."""

    def __init__(self):
        self.now_us = 0.0
        self.capturing = None
        self.replayed = []

    def spend(self, us):
        if self.capturing:
            self.capturing.us += us

    def taking(self, us, compute):
        """`compute`, made to take a fixed time."""

        def call(*args, **options):
            self.spend(us)
            return compute(*args, **options)

        return call

    def graph(self):
        def begin(pool):
            self.capturing = graph

        def end():
            self.capturing = None

        def replay():
            self.now_us += graph.us
            self.replayed.append(graph.us)

        graph = SimpleNamespace(us=0.0, capture_begin=begin, capture_end=end, replay=replay)
        return graph

    def event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: (end.us - event.us) / 1e3)
        event.record = lambda: setattr(event, "us", self.now_us)
        return event


@pytest.fixture
def fake_gpu(monkeypatch):
    fake = FakeGpu()
    cuda = SimpleNamespace(
        CUDAGraph=fake.graph,
        Event=fake.event,
        stream=contextlib.nullcontext,
        graph_pool_handle=object,
        synchronize=lambda: None,
        memory_reserved=lambda: 0,
        memory_allocated=lambda: 0,
    )
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(timing, "_capture_stream", object)
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return fake


@pytest.fixture
def cublaslt(fake_gpu, monkeypatch):
    library = fake_peers.Cublaslt(fake_gpu)
    monkeypatch.setattr(peers.cublaslt, "_library", lambda: library)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    peers.cublaslt._session.cache_clear()
    return library


@pytest.fixture
def checker(fake_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("FP8_RESULTS", str(tmp_path))
    torch.manual_seed(0)
    return Checker(torch.device("cpu"), "Fake GPU", rounds=3, round_us=100)


@pytest.fixture
def rows():
    """Splits a report into the cells of its tables' rows."""

    def split(report):
        cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines())
        return [row for row in cells if row]

    return split
