"""What has happened to a compiled function: its recompilations, and the programs that it has."""

import logging
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from fusewright.fusion.notes import Cut
from fusewright.program.program import CallStep, KernelStep, Program

logger = logging.getLogger("fusewright")
MAX_RECOMPILES = 32


class Recompile(NamedTuple):
    function: str
    cause: str
    line: str  # that made the call


class GraphBreak(NamedTuple):
    cause: str
    line: str


class Logbook:
    """A jitted function has one, and so has each graph from Dynamo. It reaches their programs in the options."""

    def __init__(self, name: str, recompiles: "deque[Recompile] | None" = None, notes_runs: bool = False) -> None:
        self.name, self.notes_runs = name, notes_runs
        self.recompiles = deque[Recompile](maxlen=MAX_RECOMPILES) if recompiles is None else recompiles
        self.graph_break: GraphBreak | None = None  # if Dynamo had to end this graph before the end of its function
        self.taps: weakref.WeakSet[Any] = weakref.WeakSet()


def copies_of(program: Program) -> Iterator[Cut]:
    """The copies that a program makes. One that protects an old value gives that as its reason."""
    for kept in program.copies:
        reason = f"{kept.source} writes to it, and {kept.reason}"
        yield Cut(getattr(kept.made_at, "op", "clone"), str(kept.made_at), reason, is_copy=True)
    explained = {kept.made_at for kept in program.copies}
    steps = (step for stage in program.stages for step in stage.steps if isinstance(step, KernelStep))
    cuts = (cut for step in steps for note in step.notes for cut in note.cuts)
    yield from (cut for cut in cuts if cut.is_copy and cut.line not in explained)


def log_program(name: str, program: Program) -> None:
    if logger.isEnabledFor(logging.INFO):
        calls = [step for stage in program.stages for step in stage.steps if isinstance(step, CallStep)]
        for op, source, reason in dict.fromkeys((c.fallback.op, c.source, c.fallback.reason) for c in calls):
            logger.info("%s leaves %s to PyTorch (%s): %s", name, op, source, reason)
        for copy in dict.fromkeys(copies_of(program)):
            logger.info("%s makes a copy for %s (%s): %s", name, copy.op, copy.line, copy.reason)
