"""The host's time for a call whose kernel is too small to matter."""

import time

import torch
from torch import Tensor

from benchmarks.spec import INDUCTOR, OURS, Metric, Row, Settings, Suite, Workload
from benchmarks.trial import Trial

# Few enough to fit CUDA's launch queue, so that the host never waits for the GPU.
CALLS = 500


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


class OverheadTrial(Trial):
    def __init__(self, peer: str, settings: Settings) -> None:
        inputs = [torch.randn(64, device=settings.device, dtype=settings.dtype) for _ in range(2)]
        super().__init__(peer, settings, add, inputs)

    def sample(self, round_index: int) -> float:
        # The loop is written out, because a helper's frames would be a good part of what is measured.
        compiled, (x, y) = self.compiled, self.inputs
        self.warm_up()
        start = time.perf_counter()
        for _ in range(CALLS):
            compiled(x, y)
        return (time.perf_counter() - start) / CALLS * 1e6


def subtract_eager(rows: dict[str, Row]) -> None:
    for row in rows.values():
        for peer, cell in row.items():
            if peer != "eager" and "time" in cell and "time" in row.get("eager", {}):
                cell["over_eager"] = cell["time"] - row["eager"]["time"]


def suite(settings: Settings) -> Suite:
    return Suite(
        [Workload("add", OverheadTrial, gigabytes=0.1)],
        ("eager", "dynamo", "inductor", *(["reduce-overhead"] if settings.cuda else []), *OURS),
        [Metric("time", "host µs a call, against Inductor", INDUCTOR), Metric("over_eager", "µs more than eager")],
        rounds=31,
        derive=subtract_eager,
    )
