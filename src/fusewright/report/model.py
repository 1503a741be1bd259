"""What `explain`, `profile` and `last_run` find out."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fusewright.fusion.notes import Cut
from fusewright.runtime.inspect.logbook import GraphBreak, Recompile


@dataclass(eq=False, kw_only=True)
class Entry:
    """A kernel or a fallback. Equal work from the same source lines, as in each layer of a model, is one entry."""

    number: int
    name: str
    line: str  # the user's file and line that makes its result
    device: torch.device
    dtype: torch.dtype  # of its arithmetic
    fused: list[tuple[str, str]] = field(repr=False)  # (op, the user's file and line)
    bytes_moved: int  # by one launch, as are the flops and the seconds
    flops: int
    launches: int = 0
    # From `profile`. The shares are of what the device was measured to do at best.
    seconds: float | None = None
    bandwidth_share: float | None = None
    flop_share: float | None = None

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(op for op, _ in self.fused))

    @property
    def lines(self) -> list[str]:
        return list(dict.fromkeys(line for _, line in self.fused))

    @property
    def total_seconds(self) -> float:
        return (self.seconds or 0) * self.launches


@dataclass(eq=False, kw_only=True)
class KernelEntry(Entry):
    scheduler: str
    parameters: dict[str, object]
    cuts: list[Cut] = field(repr=False)  # each value that it stores, and why
    source: str = field(repr=False)  # generated
    refusals: list[str] = field(default_factory=list)  # why its product did not get a template


@dataclass(eq=False, kw_only=True)
class FallbackEntry(Entry):
    op: str
    reason: str


class Visit(NamedTuple):
    """One launch or call."""

    entry: Entry
    reads: frozenset[int]  # the positions of the visits whose results it reads
    begins_graph: bool


class Limit(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


@dataclass(eq=False, repr=False)
class Findings:
    name: str
    remark: str = ""  # how the function was compiled and run, where that was not the user's choice
    kernels: list[KernelEntry] = field(default_factory=list)
    fallbacks: list[FallbackEntry] = field(default_factory=list)
    copies: list[Cut] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    # How often the call ran each op outside any compiled program. `last_run` cannot know, and leaves this empty.
    eager_ops: dict[str, int] = field(default_factory=dict)
    timeline: list[Visit] = field(default_factory=list)
    # From `profile`: for an ordinary call, and for the part of it that the host needs.
    seconds: float | None = None
    host_seconds: float | None = None
    limits: dict[tuple[torch.device, torch.dtype], Limit] = field(default_factory=dict)

    @property
    def entries(self) -> list[Entry]:
        """Kernels and fallbacks, in the order in which they first ran."""
        return sorted([*self.kernels, *self.fallbacks], key=lambda entry: entry.number)

    @property
    def cuts(self) -> list[Cut]:
        return [cut for kernel in self.kernels for cut in kernel.cuts]
