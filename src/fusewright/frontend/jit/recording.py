"""One eager run of a function: its trace, where the inputs came from, and whether a program can stand in for it."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import Unsupported
from fusewright.frontend.jit.call_log import CallLog
from fusewright.frontend.jit.modes import ALL_FLAGS, current_modes, flags_for, mode_difference
from fusewright.frontend.jit.naming import Namer, Recording
from fusewright.frontend.jit.observer import Observer
from fusewright.frontend.jit.obstacle import Obstacle, Refused, Remedy
from fusewright.frontend.jit.sentry import Sentry
from fusewright.frontend.jit.situation import Situation, Watched
from fusewright.frontend.jit.state_walk import OwnHook
from fusewright.frontend.jit.streams import Streams, torch_generators
from fusewright.frontend.jit.structure import difference, path_to
from fusewright.frontend.jit.surroundings import Usage, check_sealed, find_places
from fusewright.frontend.jit.watch import Watch
from fusewright.frontend.jit.writes import ArgumentState, WatchedState, changed
from fusewright.lower.trace import Trace, tensor_refs
from fusewright.runtime.compiled import collector_paused

# Each is tested before every recording. A program keeps its own, so losing one only costs a further recording.
MAX_PLACE_WATCHES = 8
_SEEDERS = ("manual_seed", "seed", "set_state", "set_offset", "graphsafe_set_state")
_thread = threading.local()


def is_recording() -> bool:
    return getattr(_thread, "recording", False)


@dataclass
class Lessons:
    """What the earlier recordings of a function have shown."""

    carried: set[Any] = field(default_factory=set)  # the places that it writes to, as `StateWalk` takes them
    modules: list[Watch] = field(default_factory=list)  # those that turned up only while it ran
    places: list[Watch] = field(default_factory=list)  # on what else it has read that no walk from it meets
    grown: set[tuple[int, int]] = field(default_factory=set)  # the ids and lengths of containers that it made longer


@dataclass
class Outcome:
    result: Any
    observer: Observer
    before: ArgumentState
    watched_before: list[WatchedState]
    call_log: CallLog | None
    recording: Recording | None = None
    obstacle: Obstacle | None = None
    may_pass: bool = False  # the obstacle may be due to a first call's set-up


class _ModuleFinder(OwnHook):
    """Takes a snapshot of each module that no walk has found, just before it runs."""

    def __init__(self, situation: Situation) -> None:
        self._known, self._thread = situation.watched, threading.get_ident()
        self._called: list[weakref.ref[torch.nn.Module]] = []
        self._found: list[Watched] = []

    def __call__(self, module: torch.nn.Module, args: Any) -> None:
        if threading.get_ident() == self._thread and not _covers(self._known, module):
            self._called.append(weakref.ref(module))
            self._add(module)

    def survivors(self) -> list[Watched]:
        """A module that the call has made for itself is gone by now, but those that it contained may not be."""
        self._found = [each for each in self._found if each.watch.root.get() is not None]
        for ref in self._called:
            if (module := ref()) is not None:
                self._add(module)
        return self._found

    def _add(self, module: torch.nn.Module) -> None:
        if not _covers(self._found, module):
            with compat.without_torch_function(), compat.without_modes():
                self._found.append(Watched.now(Watch(module)))


compat.hide_from_dynamo(_ModuleFinder.__call__)


def _covers(watched: list[Watched], module: torch.nn.Module) -> bool:
    return any(id(module) in each.snapshot.positions for each in watched)


@contextmanager
def recording_thread() -> Iterator[None]:
    """Meanwhile, a jitted function that this thread calls is the plain function."""
    # A cast that autocast has cached would look like a tensor from outside, and go stale with its weight.
    torch.clear_autocast_cache()
    try:
        _thread.recording = True
        with collector_paused():  # its callbacks and finalizers would be taken for the function's own doing
            yield
    finally:
        _thread.recording = False


def record(
    function: Callable[..., Any], situation: Situation, lessons: Lessons, has_doubts: bool, logs_calls: bool
) -> Outcome:
    """Run the call. Modules that turn up only now are added to `situation.watched`."""
    with compat.without_torch_function():
        places = [Watched.now(watch) for watch in lessons.places]
        watched = [*situation.watched, *places]
        opaque = [*situation.arguments.opaque, *(x.get() for each in watched for x in each.snapshot.opaque)]
        before, watched_before = ArgumentState(situation), [WatchedState(each.snapshot) for each in watched]
        call_log = CallLog(situation) if logs_calls else None
    encounters = [situation.arguments.encounters, *(each.snapshot.encounters for each in watched)]
    sealed_names = {name for each in encounters for name, _, _ in each.sealed if name}
    observer, finder = Observer(torch_generators(opaque), sealed_names), _ModuleFinder(situation)
    streams, had_numpy_random = Streams(opaque, closely=has_doubts), "numpy.random" in sys.modules
    hook, sentry = torch.nn.modules.module.register_module_forward_pre_hook, Sentry(observer, call_log)
    with streams, recording_thread(), hook(finder), sentry, observer, observer.follower:
        result = function(*situation.args, **situation.kwargs)
    situation.watched += (found := finder.survivors())

    outcome = Outcome(result, observer, before, watched_before[: len(watched) - len(places)], call_log)
    try:
        with compat.without_torch_function():
            if observer.obstacle and observer.obstacle.remedy in (Remedy.GRADIENTS, Remedy.MEMORY):
                raise Refused(*observer.obstacle)
            before.check_leaves()
            usage = Usage(observer.follower)
            beyond = _look_beyond(usage, situation, lessons)
            outcome.may_pass = True
            _check_unchanged([*watched, *found], watched_before)
            if not had_numpy_random and "numpy.random" in sys.modules:  # as the first `torch.cond` does
                raise changed("it imports numpy.random")
        if current_modes() != situation.modes:
            raise Refused(f"it changes a setting of PyTorch ({mode_difference(situation.modes)})", Remedy.STATE)
        outcome.may_pass = False
        if observer.problem:
            raise Refused(*observer.obstacle or (observer.problem, Remedy.UNSUPPORTED))
        with compat.without_torch_function():
            _check_growth(before, after := ArgumentState(situation), situation, lessons)
            recording = Namer(observer, situation, beyond).name_all(result, before, after)
            if call_log:
                call_log.close(result, situation)
        recording.is_provisional = beyond is not None and all(beyond.watch is not each.watch for each in places)
        recording.looks_up_attributes = usage.looks_up
        recording.flags = ALL_FLAGS if usage.reads_flags else _flags(recording.trace, observer.functions)
        recording.doubt = streams.moved
        if observer.reseeded and not usage.names.isdisjoint(_SEEDERS):  # else another thread has drawn
            recording.doubt = Obstacle("it sets the state of a random generator", Remedy.SEED, observer.reseeded)
        outcome.recording = recording
    except Refused as error:
        outcome.obstacle = error.obstacle
    except Unsupported as error:
        outcome.obstacle = Obstacle(str(error), Remedy.UNSUPPORTED)
    return outcome


def _look_beyond(usage: Usage, situation: Situation, lessons: Lessons) -> Watched | None:
    encounters = [situation.arguments.encounters, *(each.snapshot.encounters for each in situation.watched)]
    beyond = None
    if watch := find_places(usage, encounters, lessons.places):
        lessons.places = [watch, *(other for other in lessons.places if other is not watch)][:MAX_PLACE_WATCHES]
        beyond = Watched.now(watch)
        encounters.append(beyond.snapshot.encounters)
    check_sealed(encounters, usage)
    return None if beyond and beyond.snapshot.is_constant and not beyond.snapshot.fixed else beyond


def _check_unchanged(watched: Sequence[Watched], before: Sequence[WatchedState]) -> None:
    for each in watched:
        snapshot, tensors = each.watch.refresh()
        old, new = each.snapshot.state, snapshot.state
        if old is not new:
            raise changed(difference(old.tokens, new.tokens, new.roots) or new.roots[0])
        for was, now in zip(each.tensors, tensors, strict=True):
            if was is not now:
                raise changed(path_to(new.tokens, snapshot.positions[id(now)], new.roots))
    for state in before:
        if variable := state.changed_constant():
            raise changed(variable.label)


def _check_growth(before: ArgumentState, after: ArgumentState, situation: Situation, lessons: Lessons) -> None:
    """A container that grows with each call would give each call a signature of its own."""
    items, grown = situation.arguments.items, lessons.grown
    growth = list(before.growth(after))
    lessons.grown = {(id(items[at]), new) for at, _, new in growth}
    for at, old, _ in growth:
        if (id(items[at]), old) in grown:
            raise changed(f"{before.path(at)}, which grows with each call", Remedy.GROWTH)


def _flags(trace: Trace, functions: list[str]) -> tuple[Callable[[], Any], ...]:
    """No flag bears on elementwise ops and reductions, and a function of nothing else is too short to afford a test."""
    plain = (torch.Tag.pointwise, torch.Tag.reduction)
    ops = {op for op in {id(call.op): call.op for call in trace.calls}.values() if not any(t in op.tags for t in plain)}
    devices = {ref.device.type for ref in tensor_refs([trace.inputs, trace.outputs])} if ops else set()
    return flags_for({*functions, *(op.name() for op in ops)}, devices)
