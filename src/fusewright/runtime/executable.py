"""One program made callable."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from fusewright.devices.protocol import Device
from fusewright.errors import FusewrightWarning, Unsupported
from fusewright.ir.graph import leaves
from fusewright.ir.sizes import evaluator
from fusewright.lower.trace import TensorRef, Trace
from fusewright.options import Options
from fusewright.program.assemble import Devices
from fusewright.program.program import CallStep, Program, Window
from fusewright.runtime.caches import kernel_cache
from fusewright.runtime.entry_script import write_entry
from fusewright.runtime.graphs.piece_plan import plan_pieces
from fusewright.runtime.graphs.piecewise import Piecewise
from fusewright.runtime.graphs.replay import Extent, Replayer, is_launch_bound
from fusewright.runtime.inspect.tap import Tap
from fusewright.runtime.stage import StageRunner
from fusewright.runtime.stage_script import Bound


class Executable:
    """`run` trusts that its inputs have the program's dtypes, devices and layouts, and that no written one overlaps."""

    def __init__(
        self,
        program: Program,
        generators: Devices,
        options: Options,
        restrides: bool = False,
        trace: Trace | None = None,
    ) -> None:
        """With `restrides`, an input whose strides are not the program's is copied.

        The `trace` says which inputs stay at one address. Without it, only the program's constants do.
        """
        self.program = program
        places = {memory.device for memory in program.memories}
        devices = {where: generators(where) for where in places}
        self.runners = [StageRunner(stage, program.memories, devices, options) for stage in program.stages]
        self.alignment = max((runner.alignment for runner in self.runners), default=1)
        self.tap = tap = Tap(program, self.runners, options, restrides, trace)
        is_replayed = any(stage.replayable for stage in program.stages)
        pinned = _pinned_memories(trace, program) if is_replayed else None
        # The signature level: for each stage, from the values of its symbols to the bound stage.
        cached = lru_cache(0 if options.bypass_launch_cache else options.signature_cache_size)
        binders: Sequence[Callable[..., Bound]]
        self._binders = binders = [cached(stage_binder(r, None if options.split_at else pinned)) for r in self.runners]
        if options.split_at and pinned is not None:
            program, binders = _in_pieces(program, devices, binders, pinned, options)
        self.run, self._symbol_values = write_entry(program, binders, restrides, tap.first_lines, tap.last_lines)

    def prepare(self, *inputs: Any) -> None:
        """Compile, load and bind all that can be without running anything."""
        values = self._symbol_values(*inputs)
        windows = zip(self.program.inputs, inputs, strict=True)
        misaligned = frozenset(
            at.memory for at, x in windows if isinstance(at, Window) and x.data_ptr() % self.alignment
        )
        ready = [runner for runner in self.runners if len(runner.stage.symbols) == len(values)]
        patterns = {frozenset[int](), misaligned}
        schedules = [(runner, runner.schedules(values, pattern)) for runner in ready for pattern in patterns]
        kernel_cache.load(source for runner, found in schedules for source in runner.sources(found))
        for bind in self._binders[: len(ready)]:
            bind(*values)

    def sources(self, values: Sequence[int] = ()) -> list[kernel_cache.Source]:
        """What it runs on aligned inputs, for these values of its symbols. Sizes that depend on data are left out."""
        ready = [runner for runner in self.runners if len(runner.stage.symbols) == len(values)]
        return [source for runner in ready for source in runner.sources(runner.schedules(values, frozenset()))]


def _pinned_memories(trace: Trace | None, program: Program) -> set[int]:
    """Memories that replay must use where they are."""
    if trace is None:
        return set(program.constants)
    spans = {x.storage: x.layout.span * x.dtype.itemsize for x in trace.inputs if isinstance(x, TensorRef)}
    storages = set(trace.static)
    for ref in leaves([(call.args, call.kwargs) for call in trace.calls]):
        movable = type(ref) is TensorRef and ref.storage in spans and ref.storage not in storages
        if movable and not ref.layout.lies_within(spans[ref.storage] // ref.dtype.itemsize):
            storages.add(ref.storage)  # a copy of the input would lack what is read beside it
    inputs = zip(program.inputs, trace.inputs, strict=True)
    pinned = {
        at.memory for at, x in inputs if isinstance(at, Window) and isinstance(x, TensorRef) and x.storage in storages
    }
    return pinned | set(program.constants)


def _in_pieces(
    program: Program,
    devices: dict[torch.device, Device | None],
    binders: Sequence[Callable[..., Bound]],
    pinned: set[int],
    options: Options,
) -> tuple[Program, Sequence[Callable[..., Bound]]]:
    try:
        plan = plan_pieces(program, pinned, options.capture_sizes)
    except Unsupported as reason:
        warnings.warn(f"A graph runs without piecewise CUDA graphs, because {reason}.", FusewrightWarning, stacklevel=1)
        return program, binders
    runners = [StageRunner(stage, program.memories, devices, options) for stage in plan.in_block]
    block_binders = [lru_cache(options.signature_cache_size)(stage_binder(runner, None)) for runner in runners]
    return replace(program, stages=(plan.whole,)), [Piecewise(program, plan, binders, runners, block_binders).bind]


def stage_binder(runner: StageRunner, pinned: set[int] | None) -> Callable[..., Bound]:
    """A function from the values of the stage's symbols to the bound stage. With no `pinned` memories, no replay."""
    stage, memories = runner.stage, runner.memories
    if not stage.replayable or pinned is None:
        return lambda *values: runner.bind(values)[0]
    calls = sum(isinstance(step, CallStep) for step in stage.steps)
    free = {at: memory for at, memory in enumerate(stage.takes) if memory not in pinned and memory not in stage.changes}
    copied = [memories[memory] for memory in (*free.values(), *stage.gives)]
    measure = evaluator((stage.traffic, tuple((*x.layout[:2], x.nbytes) for x in copied)), stage.symbols)

    def bind(*values: int) -> Bound:
        run, launches = runner.bind(values)
        traffic, measured = measure(*values)
        extents = [Extent(own[0], own[1], x.dtype, own[2]) for x, own in zip(copied, measured, strict=True)]
        results = extents[len(free) :]
        if not is_launch_bound(launches, calls, traffic, results):
            return run
        copyable = dict(zip(free, extents, strict=False))
        return Replayer(run, runner.device(stage.steps[0].device), (launches, calls), copyable, results)

    return bind
