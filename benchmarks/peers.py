"""The ways to run a function, by name."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.spec import OURS, Settings

COUNTERS = ("kernels_compiled", "disk_hits", "kernel_launches", "fallback_calls", "graph_captures")

# Inductor cannot replay a graph of its own inside another capture. These modes give the same kernels without one.
WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def compile_arguments(peer: str, settings: Settings, *, captured: bool = False) -> dict[str, Any]:
    """The arguments of `torch.compile` for a peer that goes through it."""
    if peer == "dynamo":
        return {"backend": "eager", "mode": None}
    if peer == "fusewright":
        return {"backend": "fusewright", "mode": settings.mode, "options": settings.options}
    mode = "default" if peer == "inductor" else peer
    return {"backend": "inductor", "mode": WITHOUT_CUDA_GRAPHS.get(mode, mode) if captured else mode}


def wrap(
    fn: Callable[..., Any], peer: str, settings: Settings, *, dynamic: bool | None = None, captured: bool = False
) -> Callable[..., Any]:
    if peer == "eager":
        return fn
    if peer == "jit":
        import fusewright

        return fusewright.jit(fn, mode=settings.mode, options=settings.options, dynamic=dynamic)
    return torch.compile(fn, dynamic=dynamic, **compile_arguments(peer, settings, captured=captured))


def calls_until_compiled(peer: str) -> int:
    return 3 if peer == "jit" else 1


def counters(peer: str, since: dict[str, int] | None = None) -> dict[str, int]:
    """`fusewright.stats()`, less an earlier reading. Empty for the other peers."""
    if peer not in OURS:
        return {}
    import fusewright

    stats = fusewright.stats()
    return {name: getattr(stats, name) - (since[name] if since else 0) for name in COUNTERS}
