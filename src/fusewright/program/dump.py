"""`FUSEWRIGHT_DUMP=folder`: each program gets a folder there, with what each part of the compiler made of it."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable
from itertools import count
from pathlib import Path

from fusewright.errors import FusewrightWarning
from fusewright.fusion.scheduler import Launch
from fusewright.ir.graph import Graph, map_leaves
from fusewright.ir.printer import print_graph
from fusewright.lower.trace import TensorRef, Trace
from fusewright.options import Options
from fusewright.program.program import CallStep, Program

_programs = count()


def folder() -> Path | None:
    chosen = os.environ.get("FUSEWRIGHT_DUMP")
    return Path(chosen).expanduser() if chosen else None


class Dump:
    """The files of one program, numbered in the order in which they are made. Without the variable it does nothing."""

    def __init__(self, options: Options) -> None:
        self._files = count()
        name = re.sub(r"\W+", "_", options.logbook.name if options.logbook else "program")[-60:]
        self._folder = f"{os.getpid()}-{next(_programs)}-{name}"

    def trace(self, trace: Trace) -> None:
        self._write("trace", lambda: _print_trace(trace))

    def graph(self, name: str, graph: Graph) -> None:
        self._write(name, lambda: print_graph(graph, sources=True))

    def program(self, program: Program) -> None:
        self._write("program", lambda: _print_program(program))

    def _write(self, name: str, text: Callable[[], str]) -> None:
        if folder():
            _write(Path(self._folder, f"{next(self._files)}-{name}.txt"), text() + "\n")


def kernel(launch: Launch) -> None:
    """Programs share kernels, so these have one folder."""
    digest = hashlib.sha256(launch.source.encode()).hexdigest()
    suffix = "cu" if "__global__" in launch.source else "cpp"
    _write(Path("kernels", f"{launch.name}-{digest[:8]}.{suffix}"), launch.source)


def _write(name: Path, text: str) -> None:
    if root := folder():
        try:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            message = f"FUSEWRIGHT_DUMP names {root}, where nothing can be written: {error.strerror}."
            warnings.warn(message, FusewrightWarning, stacklevel=1)


class _Text(str):
    __repr__ = str.__str__


def _print_trace(trace: Trace) -> str:
    def short(leaf: object) -> object:
        if type(leaf) is not TensorRef:
            return leaf
        return _Text(f"t{leaf.storage}:{str(leaf.dtype).removeprefix('torch.')}{leaf.layout}")

    lines = [f"inputs {map_leaves(short, trace.inputs)}"]
    for call in trace.calls:
        results, args, kwargs = map_leaves(short, (list(call.results), call.args, call.kwargs))
        lines.append(f"{results} = {call.op}{args}{kwargs or ''}  # {call.source}")
    return "\n".join([*lines, f"return {map_leaves(short, trace.outputs)}"])


def _print_program(program: Program) -> str:
    lines = [f"m{at}: {memory.dtype}{memory.layout} on {memory.device}" for at, memory in enumerate(program.memories)]
    for stage in program.stages:
        lines.append(f"\nstage: replayable {stage.replayable}, arenas {stage.arenas}, offsets {stage.offsets}")
        for step in stage.steps:
            if isinstance(step, CallStep):
                lines.append(f"  call {step.fallback.op} on memories {step.memories}  # {step.source}")
                continue
            for kernel, memories in zip(step.kernels, step.buffers, strict=True):
                lines.append(f"  kernel over {kernel.outer}, folding {kernel.inner}, on memories {list(memories)}")
                for at, op in enumerate(kernel.ops):
                    lines.append(f"    {at}: {op.dtype} = {op.kind}{list(op.args)} {op.attr or ''}".rstrip())
    return "\n".join(lines)
