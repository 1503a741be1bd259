"""Runs one stage. Its script is written once; binding it to sizes only evaluates numbers and packs launches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from fusewright.counters import counters
from fusewright.devices.protocol import BoundLaunch, Device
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

# Inputs can be misaligned in very many ways. Bindings are kept for this many.
MAX_ALIGNMENT_PATTERNS = 8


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
        # Equal steps are scheduled once. For each run, each step's place among the distinct ones:
        distinct: dict[tuple[torch.device, tuple[Kernel, ...]], int] = {}
        self._kinds = [
            [distinct.setdefault((x.device, x.kernels), len(distinct)) for x in run] for run, _ in self._runs
        ]
        self._distinct = list(distinct)
        placed = tuple(stage.offsets.values()), tuple(stage.arenas.values())
        nbytes = tuple(memories[memory].nbytes for memory in writer.allocated)
        self._numbers = evaluator((tuple(writer.numbers), *placed, nbytes), stage.symbols)

    def device(self, where: torch.device) -> Device:
        device = self.devices[where]
        assert device is not None
        return device

    def schedules(self, values: Sequence[int], misaligned: frozenset[int]) -> list[list[Schedule]]:
        """For each run of kernel steps, each step's schedule."""

        def find(where: torch.device, kernels: tuple[Kernel, ...]) -> Schedule:
            return kernel_cache.schedule(self.device(where), kernels, self.stage.symbols, values)

        if misaligned:
            return [[find(x.device, _with_alignment(x, misaligned)) for x in steps] for steps, _ in self._runs]
        found = [find(*step) for step in self._distinct]
        return [[found[kind] for kind in kinds] for kinds in self._kinds]

    def sources(self, schedules: list[list[Schedule]]) -> list[Source]:
        devices = {self.device(steps[0].device) for steps, _ in self._runs}
        distinct = {id(schedule): schedule for run in schedules for schedule in run}.values()
        support = [Source(device, *function) for device in devices for function in device.support]
        return support + [source for schedule in distinct for source in schedule.sources]

    def bind(self, values: Sequence[int], misaligned: frozenset[int] | None = None) -> tuple[Bound, int]:
        """The function, and how many launches it makes. Without `misaligned` it looks at its inputs' addresses."""
        schedules = self.schedules(values, misaligned or frozenset())
        functions = self._load(schedules, values, misaligned)
        numbers, offsets, arena_bytes, nbytes = self._numbers(*values)
        offset_of = dict(zip(self.stage.offsets, offsets, strict=True))
        scratch_start = dict(zip(self.stage.arenas, arena_bytes, strict=True))
        arenas = dict(scratch_start)
        launchers, count, evaluated = list[Callable[..., None]](), 0, dict[int, Any]()
        for (steps, bases), run in zip(self._runs, schedules, strict=True):
            where, launches = steps[0].device, list[BoundLaunch]()
            for step, schedule in zip(steps, run, strict=True):
                if id(schedule) not in evaluated:
                    loaded = map(functions.__getitem__, schedule.sources)
                    evaluated[id(schedule)] = [*zip(schedule.launches, loaded, schedule.numbers(*values), strict=True)]
                for launch, function, (arguments, geometry, scratch) in evaluated[id(schedule)]:
                    if scratch:
                        arenas[where] = max(arenas[where], scratch_start[where] + (scratch + 15) // 16 * 16)
                    # The arena is the launcher's argument 0.
                    pointers = tuple(
                        (0, scratch_start[where])
                        if pointer == SCRATCH
                        else (bases.get(memory := step.buffers[pointer[0]][pointer[1]], 0), offset_of.get(memory, 0))
                        for pointer in launch.pointers
                    )
                    launches.append(BoundLaunch(function, pointers, arguments, geometry, not launches))
            launchers.append(self.launcher(len(launchers), values, [x for s in run for x in s.launches], launches))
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

    def _load(
        self, schedules: list[list[Schedule]], values: Sequence[int], misaligned: frozenset[int] | None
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
        bind = lru_cache(MAX_ALIGNMENT_PATTERNS)(partial(self.bind, values))
        return lambda *tensors: bind(self.misaligned(tensors))[0](*tensors)

    def misaligned(self, tensors: Sequence[torch.Tensor]) -> frozenset[int]:
        return frozenset(m for m, x in zip(self.stage.takes, tensors, strict=True) if x.data_ptr() % self.alignment)


def _with_alignment(step: KernelStep, misaligned: frozenset[int]) -> tuple[Kernel, ...]:
    return tuple(
        replace(
            kernel,
            buffers=tuple(
                b._replace(aligned=m not in misaligned) for b, m in zip(kernel.buffers, memories, strict=True)
            ),
        )
        for kernel, memories in zip(step.kernels, step.buffers, strict=True)
    )
