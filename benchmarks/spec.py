"""What a suite declares, and what a run was asked to do."""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

INDUCTOR = ("inductor", "reduce-overhead", "max-autotune")
RIVALS = ("eager", *INDUCTOR)
OURS = ("fusewright", "jit")
PEERS = ("eager", "dynamo", *INDUCTOR, "aot-inductor", *OURS, "export")
LARGE_GIGABYTES = 25

# What is known of one peer on one workload, by metric key.
Cell = dict[str, Any]
Row = dict[str, Cell]


@dataclass(frozen=True)
class Settings:
    """The command line. `python -m benchmarks --help` describes each field."""

    module: str
    device: str = "cpu"
    peers: Sequence[str] = ()
    only: Sequence[str] = ()
    json: str | None = None
    jobs: int = 1
    timeout: float = 300
    isolate: bool = False
    cache_dir: str | None = None
    threads: int | None = None
    quantize: str | None = None
    inductor_threads: int = 1
    mode: str | None = None
    options: dict[str, Any] | None = None
    warm: bool = False
    profile: bool = False
    shrink: int | None = None
    layers: int | None = None
    pairs: int = 200
    random_pairs: int = 5000
    ops: int = 2000
    new_tokens: int = 128

    @property
    def cuda(self) -> bool:
        return self.device == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.cuda else torch.float32

    def load_suite(self) -> Suite:
        return importlib.import_module(self.module).suite(self)


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[str, Settings], Any]  # gives the `Trial` of a peer
    # The GPU memory that one peer needs at its peak, which decides how many workers can live at once.
    gigabytes: float = 1.0
    default: bool = True

    @property
    def is_large(self) -> bool:
        """Whether its peers must take turns with the card, and give back their cached memory after each."""
        return self.gigabytes > LARGE_GIGABYTES


@dataclass(frozen=True)
class Metric:
    """One table of the report. Our cells also show the least value among `rivals` over their own."""

    key: str
    title: str
    rivals: Sequence[str] = ()


@dataclass(frozen=True)
class Suite:
    workloads: Sequence[Workload]
    peers: Sequence[str]
    metrics: Sequence[Metric]
    rounds: int = 0
    # Rounds that repeat the same work give a median. Rounds that each do a part of the work are added up.
    combine: Callable[[list[float]], float] = statistics.median
    # A peer that has been timed for this long sits out the rounds after the third.
    enough_seconds: float = float("inf")
    # Peers that are there for their first call alone.
    untimed: Sequence[str] = ()
    # Small workloads share a process, because starting one costs more than compiling them.
    share_workers: bool = False
    # Modules that every worker needs, which are imported once for all of them.
    preload: Sequence[str] = ()
    # Fills in the metrics that need more than one cell.
    derive: Callable[[dict[str, Row]], None] = field(default=lambda rows: None)


FIRST_CALL = Metric("first_call_s", "first call, s", INDUCTOR)
WARM_FIRST_CALL = Metric("warm_first_call_s", "first call in a new process with a warm disk cache, s", INDUCTOR)
COMPILE_TIME = Metric("compile_s", "compile time: first call less Dynamo's own, s", INDUCTOR)
ERROR_RATIO = Metric("error_ratio", "error against fp32, over eager's")
