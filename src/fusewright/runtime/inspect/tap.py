"""A second way to run a program: one launch at a time and with no replay, so that each can be watched or checked."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

import torch

from fusewright.compat import profiling
from fusewright.devices.bound import BoundLaunch
from fusewright.devices.protocol import Device
from fusewright.errors import FusewrightWarning
from fusewright.fusion.scheduler import Launch
from fusewright.ir.sizes import Expr
from fusewright.lower.trace import Trace
from fusewright.options import Options
from fusewright.program.program import CallStep, KernelStep, Program, Stage, Step
from fusewright.runtime.entry_script import write_entry
from fusewright.runtime.inspect.check import Bytes, Checker, memories_of
from fusewright.runtime.inspect.logbook import log_program
from fusewright.runtime.script import Script, listed
from fusewright.runtime.stage import StageRunner
from fusewright.runtime.stage_script import Bound, StageWriter


class Action(NamedTuple):
    """One launch, or one fallback call."""

    program: Program
    options: Options
    sizes: dict[Expr, int]
    step: Step
    launch: Launch | None
    position: int = 0  # of the launch in its step
    memories: Callable[[], dict[int, Bytes]] | None = None  # as the launch finds them, until the observer returns
    distinct: Mapping[tuple[int, int], int] = {}  # by kernel and op: how many values an index had, where that is known

    @property
    def is_first(self) -> bool:
        return self.step is self.program.stages[0].steps[0] and not self.position


Observer = Callable[[Action], AbstractContextManager[Any]]
_observers: dict[int, Observer] = {}  # by thread
_clock = count(1).__next__


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Meanwhile each action of this thread runs in the context that `observer` gives for it."""
    thread = threading.get_ident()
    outer, _observers[thread] = _observers.get(thread), observer
    try:
        with torch.autograd.set_multithreading_enabled(False):  # so that a backward pass is this thread's too
            yield
    finally:
        del _observers[thread]
        if outer:
            _observers[thread] = outer


def is_observing() -> bool:
    return threading.get_ident() in _observers


def _around(action: Action) -> AbstractContextManager[Any]:
    if observer := _observers.get(threading.get_ident()):
        return observer(action)
    return profiling.profiler_range(action.launch.name) if action.launch else nullcontext()


class Tap:
    """A program's entry script turns to `run` while it is watched, checked or profiled."""

    def __init__(
        self, program: Program, runners: Sequence[StageRunner], options: Options, restrides: bool, trace: Trace | None
    ) -> None:
        self.program, self.options = program, options
        self.trace = weakref.ref(trace) if trace else lambda: None
        self._runners, self._restrides = runners, restrides
        self.latest: list[tuple[int, ...]] = [()]  # when it last ran, and then the values of its symbols
        self.is_forward = True
        if options.skip_launches:
            warnings.warn("The option skip_launches is set, so results are garbage.", FusewrightWarning, stacklevel=1)
        if logbook := options.logbook:
            # Of a graph's programs the first is its forward pass, and so is any other from the same trace.
            self.is_forward = all(other.trace() is trace for other in logbook.taps if other.is_forward)
            logbook.taps.add(self)
            log_program(logbook.name, program)

    def first_lines(self, script: Script, parameters: str) -> list[str]:
        """For the entry script. Only a GPU's profiler sees kernels by itself."""
        stages = self.program.stages
        tests = [script.constant(self.options.check or _observers)]
        if not any(stage.replayable or step.device.type == "cuda" for stage in stages for step in stage.steps):
            tests.append(f"{script.constant(torch.autograd.profiler)}.{profiling.PROFILER_FLAG}")
        return [f"if {' or '.join(tests)}: return {script.constant(self)}.run({parameters})"]

    def last_lines(self, script: Script) -> list[str]:
        if not (self.options.logbook and self.options.logbook.notes_runs and self.program.stages):
            return []
        values = listed([f"{script.constant(_clock)}()", *self.program.stages[-1].symbols])
        return [f"{script.constant(self.latest)}[0] = {values}"]

    @cached_property
    def run(self) -> Callable[..., tuple[Any, ...]]:
        cached = lru_cache(self.options.signature_cache_size)
        runners = [StepRunner(self.program, runner.stage, runner.devices, self.options) for runner in self._runners]
        binders = [cached(partial(_bind, runner)) for runner in runners]
        return write_entry(self.program, binders, self._restrides, last_lines=self.last_lines)[0]

    def latest_actions(self) -> Iterator[Action]:
        """What the latest run did, if its inputs were aligned."""
        for runner in self._runners:
            values = self.latest[0][1:][: len(runner.stage.symbols)]
            sizes = dict(zip(runner.stage.symbols, values, strict=True))
            schedules = (schedule for run in runner.schedules(values, frozenset()) for schedule in run)
            for step in runner.stage.steps:
                launches = [None] if isinstance(step, CallStep) else next(schedules).launches
                yield from (Action(self.program, self.options, sizes, step, x, at) for at, x in enumerate(launches))


def _bind(runner: StageRunner, *values: int) -> Bound:
    return runner.bind(values)[0]


class _StepWriter(StageWriter):
    """Gives each step a group of its own, and a launcher tensors rather than addresses."""

    def __init__(self, program: Program, stage: Stage, options: Options) -> None:
        super().__init__(stage, program.memories, options)
        self.program = program

    def groups(self) -> list[list[Step]]:
        return [[step] for step in self.stage.steps]

    def launch(self, steps: list[KernelStep], used: list[int]) -> None:
        super().launch(steps, used)
        tensors = listed(f"t{memory}" for memory in self.runs[-1][1])
        self.body[-1] = f"launch[{len(self.runs) - 1}]({self.arena(steps[0].device)}, {tensors})"

    def call(self, step: CallStep) -> None:
        start, script = len(self.body), self.script
        super().call(step)
        around = script.constant(partial(_around_call, self.program, self.options, self.stage.symbols, step))
        self.body[start:] = [f"with {around}(values):", *("  " + line for line in self.body[start:])]


def _around_call(
    program: Program, options: Options, symbols: Sequence[Expr], step: CallStep, values: Sequence[int]
) -> AbstractContextManager[Any]:
    return _around(Action(program, options, dict(zip(symbols, values, strict=True)), step, None))


class StepRunner(StageRunner):
    def __init__(
        self,
        program: Program,
        stage: Stage,
        devices: dict[torch.device, Device | None],
        options: Options,
        saves_failures: bool = True,
    ) -> None:
        super().__init__(stage, program.memories, devices, options, _StepWriter(program, stage, options))
        self._program, self._saves_failures = program, saves_failures

    def launcher(
        self, run: int, values: Sequence[int], launches: Sequence[Launch], bound: Sequence[BoundLaunch]
    ) -> Callable[..., None]:
        (step,), places = self._runs[run]
        sizes = dict(zip(self.stage.symbols, values, strict=True))
        actions = [Action(self._program, self.options, sizes, step, x, at) for at, x in enumerate(launches)]
        make = super().launcher
        starts = [make(run, values, [x], [b._replace(first=True)]) for x, b in zip(launches, bound, strict=True)]

        def launch_each(*tensors: torch.Tensor | None) -> None:
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            memories = partial(memories_of, self._program, self.stage, step, sizes, list(places), tensors)
            for action, start in zip(actions, starts, strict=True):
                with _around(action._replace(memories=memories)):
                    start(*addresses)

        if not self.options.check or self.options.skip_launches:
            return launch_each
        checker = Checker(self._program, self.stage, step, sizes, launches)
        return partial(checker.run, launch_each, list(places), self._saves_failures)
