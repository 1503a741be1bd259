"""Compile time and memory for a graph, and for one with ten times the ops."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks import measure
from benchmarks.spec import COMPILE_TIME, FIRST_CALL, OURS, Cell, Metric, Row, Settings, Suite, Workload
from benchmarks.trial import Trial

OPS_A_BLOCK = 10


# Both blocks shrink a difference in their input, so that rounding errors do not grow along the graph.
def layer(x: Tensor, y: Tensor) -> Tensor:
    """Reductions over both axes, which cut the graph into many segments."""
    normed = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1)
    return torch.tanh(normed - normed.mean(0)) * 0.5 + y


def chain(x: Tensor, y: Tensor) -> Tensor:
    """Elementwise ops alone, so that only a limit of the compiler's can end a segment."""
    gated = torch.tanh(x * 0.5 + y) * torch.sigmoid(y - x)
    return (gated.abs() + x) * 0.25


class ScalingTrial(Trial):
    def __init__(self, block: Callable[[Tensor, Tensor], Tensor], ops: int, peer: str, settings: Settings) -> None:
        def forward(x: Tensor, y: Tensor) -> Tensor:
            for _ in range(ops // OPS_A_BLOCK):
                x = block(x, y)
            return x

        super().__init__(peer, settings, forward, [torch.randn(32, 64, device=settings.device) for _ in range(2)])

    def first_call(self) -> Cell:
        measure.reset_host_peak()
        before = measure.host_megabytes("VmRSS")
        return super().first_call() | {"compile_mb": measure.host_megabytes("VmHWM") - before}


def compare_sizes(small_ops: int, rows: dict[str, Row]) -> None:
    for block in (layer, chain):
        small, large = (rows.get(f"{block.__name__}-{ops}", {}) for ops in (small_ops, 10 * small_ops))
        for peer in small.keys() & large.keys():
            for key in ("first_call_s", "compile_s", "compile_mb"):
                if small[peer].get(key, 0) > 0 and key in large[peer]:
                    large[peer][f"{key}_growth"] = large[peer][key] / small[peer][key]


def suite(settings: Settings) -> Suite:
    workloads = [
        Workload(f"{block.__name__}-{ops}", partial(ScalingTrial, block, ops), gigabytes=0.1)
        for block in (layer, chain)
        for ops in (settings.ops, 10 * settings.ops)
    ]
    metrics = [
        FIRST_CALL,
        Metric("first_call_s_growth", "first call, over that of a tenth of the ops"),
        COMPILE_TIME,
        Metric("compile_s_growth", "compile time, over that of a tenth of the ops"),
        Metric("compile_mb", "host memory that the first call adds at its peak, MB"),
        Metric("compile_mb_growth", "memory, over that of a tenth of the ops"),
    ]
    return Suite(workloads, ("dynamo", *OURS), metrics, derive=partial(compare_sizes, settings.ops))
