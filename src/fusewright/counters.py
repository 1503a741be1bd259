"""Counts of what this process has compiled and run."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Stats:
    kernels_compiled: int
    disk_hits: int
    kernel_launches: int
    fallback_calls: int
    graph_captures: int


class Counters:
    """The live counts. The hot path adds to them bare: the GIL is not handed over inside `x.n += constant`."""

    kernels_compiled = disk_hits = kernel_launches = fallback_calls = graph_captures = 0


counters = Counters()


def stats() -> Stats:
    """A snapshot of the counts for this process."""
    return Stats(*(getattr(counters, field.name) for field in fields(Stats)))
