"""Runs one stage. Its script is written once; binding it to sizes only evaluates numbers and packs launches."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from fusewright.counters import counters
from fusewright.devices.bound import BoundLaunch, BoundLaunches, Outline, Slot, picker
from fusewright.devices.protocol import Device
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import SCRATCH, Launch
from fusewright.ir.sizes import evaluator
from fusewright.options import Options
from fusewright.program import dump
from fusewright.program.program import KernelStep, Memory, Stage
from fusewright.runtime.caches import kernel_cache
from fusewright.runtime.caches.kernel_cache import Schedule, Source
from fusewright.runtime.inspect.logbook import logger
from fusewright.runtime.stage_script import Bound, StageWriter

# Inputs can be misaligned in very many ways. The distinct steps are kept for this many.
MAX_ALIGNMENT_PATTERNS = 8
# Outlines are kept for this many combinations of schedules.
MAX_OUTLINES = 64


class _KernelRun(NamedTuple):
    """A run of kernel steps, for as long as their schedules stay the same."""

    device: torch.device
    launches: list[Launch]
    outline: Outline
    pick_numbers: Callable[[Sequence[Any]], tuple[Any, ...]]  # from those of all the stage's distinct launches


class StageRunner:
    def __init__(
        self,
        stage: Stage,
        memories: Sequence[Memory],
        devices: dict[torch.device, Device | None],
        options: Options,
        writer: StageWriter | None = None,
    ) -> None:
        self.stage, self.memories, self.devices, self.options = stage, memories, devices, options
        writer = writer or StageWriter(stage, memories, options)
        self._make = writer.write()
        self._runs, self._allocated, self.alignment = writer.runs, writer.allocated, writer.alignment
        # Layers repeat their steps and their places in the arena, so a binding works on the distinct ones.
        self._distinct = lru_cache(MAX_ALIGNMENT_PATTERNS)(partial(_distinct_steps, [steps for steps, _ in self._runs]))
        runner = weakref.proxy(self)  # a cycle would delay freeing what the bindings hold
        self._bind_misaligned = lru_cache(options.signature_cache_size)(lambda *key: runner.bind(*key)[0])
        self._places = list(dict.fromkeys(stage.offsets.values()))
        self._outlines: dict[tuple[frozenset[int], tuple[Schedule, ...]], list[_KernelRun]] = {}
        nbytes = tuple(memories[memory].nbytes for memory in writer.allocated)
        numbers = tuple(writer.numbers), tuple(self._places), tuple(stage.arenas.values()), nbytes
        self._numbers = evaluator(numbers, stage.symbols)

    def device(self, where: torch.device) -> Device:
        device = self.devices[where]
        assert device is not None
        return device

    def schedules(self, values: Sequence[int], misaligned: frozenset[int]) -> list[list[Schedule]]:
        """For each run of kernel steps, each step's schedule."""
        found = self._distinct_schedules(values, misaligned)
        return [[found[kind] for kind in kinds] for kinds in self._distinct(misaligned)[1]]

    def _distinct_schedules(self, values: Sequence[int], misaligned: frozenset[int]) -> tuple[Schedule, ...]:
        steps, symbols = self._distinct(misaligned)[0], self.stage.symbols
        return tuple([kernel_cache.schedule(self.device(where), kernels, symbols, values) for where, kernels in steps])

    def sources(self, schedules: list[list[Schedule]]) -> list[Source]:
        devices = {self.device(steps[0].device) for steps, _ in self._runs}
        distinct = {id(schedule): schedule for run in schedules for schedule in run}.values()
        support = [Source(device, *function) for device in devices for function in device.support]
        return support + [source for schedule in distinct for source in schedule.sources]

    def bind(self, values: Sequence[int], misaligned: frozenset[int] | None = None) -> tuple[Bound, int]:
        """The function, and how many launches it makes. Without `misaligned` it looks at its inputs' addresses."""
        pattern = misaligned or frozenset()
        schedules = self._distinct_schedules(values, pattern)
        if (outlines := self._outlines.get((pattern, schedules))) is None:
            outlines = self._outline(values, pattern)
            recent = list(self._outlines.items())[1 - MAX_OUTLINES :]
            self._outlines = dict([*recent, ((pattern, schedules), outlines)])
        numbers, offsets, arena_bytes, nbytes = self._numbers(*values)
        evaluated = [each for schedule in schedules for each in schedule.numbers(*values)]
        arenas = dict(zip(self.stage.arenas, arena_bytes, strict=True))
        scratch_starts, launchers, count = dict(arenas), list[Callable[..., None]](), 0
        for where, launches, outline, pick_numbers in outlines:
            own = pick_numbers(evaluated)
            if scratch := max([each[2] for each in own], default=0):
                arenas[where] = max(arenas[where], scratch_starts[where] + (scratch + 15) // 16 * 16)
            bound = BoundLaunches(outline, own, (0, scratch_starts[where], *offsets))
            launchers.append(self.launcher(len(launchers), values, launches, bound))
            count += 0 if self.options.skip_launches else len(launches)
        allocators = [self._allocator(self.memories[m], size) for m, size in zip(self._allocated, nbytes, strict=True)]
        arena_makers = [
            size and partial(self.device(where).allocator(size), (size,), (1,), torch.uint8)
            for where, size in arenas.items()
        ]
        realign = self._realigner(values) if misaligned is None else None
        return self._make(values, numbers, launchers, allocators, arena_makers, count, realign), count

    def launcher(
        self, run: int, values: Sequence[int], launches: Sequence[Launch], bound: Sequence[BoundLaunch]
    ) -> Callable[..., None]:
        """For one run of kernel steps."""
        if self.options.skip_launches:
            return lambda *addresses: None
        device = self.device(self._runs[run][0][0].device)
        support = [Source(device, *function) for function in device.support]
        return device.launcher(bound, [*map(kernel_cache.load(support).__getitem__, support)])

    def _outline(self, values: Sequence[int], misaligned: frozenset[int]) -> list[_KernelRun]:
        schedules = self.schedules(values, misaligned)
        functions = self._load(schedules, values, misaligned)
        firsts = [0, *accumulate(len(each.launches) for each in self._distinct_schedules(values, misaligned))]
        # The arena is the launcher's argument 0. The offsets are 0, the start of the scratch, and then the places.
        place_of = {offset: 2 + place for place, offset in enumerate(self._places)}
        in_arena = {memory: (0, place_of[offset]) for memory, offset in self.stage.offsets.items()}
        outlines = []
        for (steps, bases), run, kinds in zip(self._runs, schedules, self._distinct(misaligned)[1], strict=True):
            entries = in_arena | {memory: (argument, 0) for memory, argument in bases.items()}
            slots, launches, used = list[Slot](), list[Launch](), dict[int, int]()
            for step, schedule, kind in zip(steps, run, kinds, strict=True):
                for at, (launch, source) in enumerate(zip(schedule.launches, schedule.sources, strict=True)):
                    own = tuple((0, 1) if x == SCRATCH else entries[step.buffers[x[0]][x[1]]] for x in launch.pointers)
                    slots.append(Slot(functions[source], own, used.setdefault(firsts[kind] + at, len(used)), not slots))
                    launches.append(launch)
            outlines.append(_KernelRun(steps[0].device, launches, Outline(slots), picker(list(used))))
        return outlines

    def _load(
        self, schedules: list[list[Schedule]], values: Sequence[int], misaligned: frozenset[int]
    ) -> dict[Source, Any]:
        if dump.folder():
            for launch in {launch for run in schedules for schedule in run for launch in schedule.launches}:
                dump.kernel(launch)
        before = counters.kernels_compiled
        functions = kernel_cache.load(self.sources(schedules))
        if (new := counters.kernels_compiled - before) and (values or misaligned) and self.options.logbook:
            sizes = ", ".join(f"{symbol} = {value}" for symbol, value in zip(self.stage.symbols, values, strict=True))
            cause = "inputs that are not aligned" if misaligned else f"the sizes {sizes}"
            logger.info("%s compiles %d kernels for %s", self.options.logbook.name, new, cause)
        return functions

    def _allocator(self, memory: Memory, nbytes: int) -> Callable[..., torch.Tensor]:
        if device := self.devices[memory.device]:
            return device.allocator(nbytes)
        return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=memory.device)

    def _realigner(self, values: Sequence[int]) -> Bound:
        return lambda *tensors: self._bind_misaligned(tuple(values), self.misaligned(tensors))(*tensors)

    def misaligned(self, tensors: Sequence[torch.Tensor]) -> frozenset[int]:
        return frozenset(m for m, x in zip(self.stage.takes, tensors, strict=True) if x.data_ptr() % self.alignment)


def _distinct_steps(
    runs: Sequence[Sequence[KernelStep]], misaligned: frozenset[int]
) -> tuple[list[tuple[torch.device, tuple[Kernel, ...]]], list[list[int]]]:
    """The distinct steps, and for each step of each run its place among them."""
    distinct: dict[tuple[torch.device, tuple[Kernel, ...]], int] = {}
    kinds = [
        [distinct.setdefault((x.device, _with_alignment(x, misaligned)), len(distinct)) for x in run] for run in runs
    ]
    return list(distinct), kinds


def _with_alignment(step: KernelStep, misaligned: frozenset[int]) -> tuple[Kernel, ...]:
    if misaligned.isdisjoint(step.memories):
        return step.kernels
    return tuple(
        replace(
            kernel,
            buffers=tuple(
                b._replace(aligned=m not in misaligned) for b, m in zip(kernel.buffers, memories, strict=True)
            ),
        )
        for kernel, memories in zip(step.kernels, step.buffers, strict=True)
    )
