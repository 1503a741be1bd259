"""Builds a report from what a call did."""

import re
from collections.abc import Iterable
from typing import Any

from fusewright.devices.render import banner
from fusewright.fusion.geometry import Grid, Tasks
from fusewright.fusion.groups import ROW_SORT
from fusewright.ir.sizes import Expr, evaluate
from fusewright.program.program import CallStep, KernelStep
from fusewright.report import work
from fusewright.report.model import Entry, FallbackEntry, KernelEntry, Visit
from fusewright.report.shown import Report
from fusewright.runtime.inspect.logbook import copies_of
from fusewright.runtime.inspect.tap import Action

_BANNER = re.compile(r"\A// ops:.*\n(//.*\n)*")


def collect(name: str, actions: Iterable[Action]) -> Report:
    report, entries = Report(name), dict[Any, Entry]()
    writers: dict[tuple[int, int], int] = {}  # by program and memory
    programs, logbooks = {}, {}
    for action in actions:
        number, step, program = len(entries) + 1, action.step, id(action.program)
        made = _fallback(number, action, step) if isinstance(step, CallStep) else _kernel(number, action, step)
        rest = (made.source, repr(made.parameters)) if isinstance(made, KernelEntry) else made.reason
        entry = entries.setdefault((made.name, made.device, tuple(made.fused), made.bytes_moved, rest), made)
        entry.launches += 1
        read, written = _memories(action)
        reads = frozenset(writers[program, memory] for memory in read if (program, memory) in writers)
        writers |= {(program, memory): len(report.timeline) for memory in written}
        report.timeline.append(Visit(entry, reads, action.is_first))
        programs[program] = action.program
        if logbook := action.options.logbook:
            logbooks[id(logbook.recompiles)] = logbook
            if logbook.graph_break and logbook.graph_break not in report.graph_breaks:
                report.graph_breaks.append(logbook.graph_break)
    report.kernels = [entry for entry in entries.values() if isinstance(entry, KernelEntry)]
    report.fallbacks = [entry for entry in entries.values() if isinstance(entry, FallbackEntry)]
    report.copies = list(dict.fromkeys(copy for program in programs.values() for copy in copies_of(program)))
    report.recompiles = [recompile for logbook in logbooks.values() for recompile in logbook.recompiles]
    return report


def _parts(action: Action) -> list[int]:
    """Which kernels of its step a launch works on."""
    assert action.launch
    return sorted({which for which, _ in action.launch.pointers if which >= 0})


def _memories(action: Action) -> tuple[list[int], list[int]]:
    """Those that it reads, and those that it writes."""
    step = action.step
    if isinstance(step, CallStep):
        return [window.memory for window in step.operands], [*step.results.values(), *step.written]
    pairs = [pair for at in _parts(action) for pair in zip(step.buffers[at], step.kernels[at].buffers, strict=True)]
    return [m for m, buffer in pairs if not buffer.written], [m for m, buffer in pairs if buffer.written]


def _kernel(number: int, action: Action, step: KernelStep) -> KernelEntry:
    launch, memories, parts = action.launch, action.program.memories, _parts(action)
    assert launch

    def known(value: Any) -> Any:
        return evaluate(value, action.sizes) if isinstance(value, Expr) else value

    def work_of(at: int) -> work.Work:
        distinct = {index: count for (which, index), count in action.distinct.items() if which == at}
        return work.of_kernel(step.kernels[at], [memories[m] for m in step.buffers[at]], action.sizes, distinct)

    kernels, notes = [step.kernels[at] for at in parts], [step.notes[at] for at in parts if step.notes]
    works = [work_of(at) for at in parts] if launch.scheduler != ROW_SORT else [work.Work(0, 0)]
    shapes = (" × ".join(str(known(extent)) for extent in kernel.extents) for kernel in kernels)
    geometry = launch.geometry._asdict().items() if isinstance(launch.geometry, Grid | Tasks) else ()
    listed = launch.parameters or geometry or [("grid", tuple(map(known, launch.geometry)))]
    named = {name: known(value) for name, value in listed}
    return KernelEntry(
        number=number,
        name=launch.name,
        line=notes[-1].cuts[-1].line if notes else "",
        device=step.device,
        dtype=max(works, key=lambda part: part.flops).dtype,
        fused=list(dict.fromkeys(pair for note in notes for pair in note.ops)) or [(launch.name, "")],
        bytes_moved=sum(part.bytes_moved for part in works),
        flops=sum(part.flops for part in works),
        scheduler=launch.scheduler,
        parameters={"sizes": ", ".join(shapes), **named},
        cuts=list(dict.fromkeys(cut for note in notes for cut in note.cuts)),
        # Equal kernels share one source, whose banner names the lines of whichever came first.
        source=_BANNER.sub(lambda _: banner(kernels), launch.source) if kernels[0].outer else "",
        refusals=list(launch.refusals),
    )


def _fallback(number: int, action: Action, step: CallStep) -> FallbackEntry:
    op, line = step.fallback.op, str(step.source)
    moved, flops, dtype = work.of_call(step, action.program.memories, action.sizes)
    name = str(getattr(op, "overloadpacket", op))
    return FallbackEntry(
        number=number,
        name=name,
        device=step.device,
        dtype=dtype,
        fused=[(getattr(step.source, "op", name), line)],
        bytes_moved=moved,
        flops=flops,
        op=str(op),
        reason=step.fallback.reason,
        line=line,
    )
