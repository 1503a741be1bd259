"""Finds the ops that a call runs outside any compiled program.

A dispatch mode would see them too, but under one both doors run eagerly. The profiler changes nothing.
"""

import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.autograd import profiler_legacy

from fusewright.compat import profiling
from fusewright.runtime.inspect.tap import observing

_UNCOUNTED = "fusewright"
uncounted = partial(torch.profiler.record_function, _UNCOUNTED)


def eager_ops(call: Callable[[], None]) -> dict[str, int]:
    """By name, the most frequent first. Views and allocations are no work."""
    if getattr(torch.autograd.profiler, profiling.PROFILER_FLAG):  # only one profiler can run
        return {}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        profiler = profiler_legacy.profile()  # its successor writes to the terminal as it starts
    with profiler, observing(lambda _: uncounted()):
        call()
    counts = Counter[str]()
    pending = [event for event in profiler.function_events or () if event.cpu_parent is None]
    while pending:
        if (event := pending.pop()).name.startswith("aten::") and _is_work(name := event.name.removeprefix("aten::")):
            counts[name] += 1
        elif event.name != _UNCOUNTED:
            pending += event.cpu_children
    return dict(counts.most_common())


@cache
def _is_work(name: str) -> bool:
    """An op that may return a view, such as `to`, shows any work that it does through the ops that it calls."""
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    is_bookkeeping = "empty" in name or name in ("set_", "detach_", "resize_", "_unsafe_view", "result_type")
    return not is_bookkeeping and not any(op.is_view for op in overloads)
