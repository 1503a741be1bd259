"""One eager run of a function: its trace, where the inputs came from, and whether a replay would be faithful."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import Unsupported
from fusewright.frontend.jit.aliasing import extent, separate_inputs
from fusewright.frontend.jit.modes import Modes, current_modes, mode_difference
from fusewright.frontend.jit.observer import Observer, Source
from fusewright.frontend.jit.probes import Probe, plan_probes
from fusewright.frontend.jit.refusal import Refusal, Refused, Remedy
from fusewright.frontend.jit.results import ResultBuilder
from fusewright.frontend.jit.sentry import Sentry
from fusewright.frontend.jit.streams import Streams, torch_generators
from fusewright.frontend.jit.structure import Walk, difference, path_to, tensor_kind, walk_arguments
from fusewright.frontend.jit.watch import OwnHook, Snapshot, Watch, read_fixed
from fusewright.lower.trace import TensorRef, Trace, tensor_refs

ARGUMENT_ROOTS = ("args", "kwargs")
_thread = threading.local()


def is_recording() -> bool:
    return getattr(_thread, "recording", False)


@dataclass
class Watched:
    """A watch as a call found it."""

    watch: Watch
    snapshot: Snapshot
    tensors: list[Any]


@dataclass
class Situation:
    """All that is known of a call before it runs."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: Modes
    arguments: Walk
    watched: list[Watched]

    @property
    def key(self) -> tuple[Any, ...]:
        return self.modes, tuple(self.arguments.tokens), tuple(each.snapshot.state for each in self.watched)

    def named_tensors(self) -> dict[str, torch.Tensor]:
        """By their names in the source of a replay."""
        named = {f"v{self.arguments.positions[id(tensor)]}": tensor for tensor in self.arguments.tensors}
        for number, each in enumerate(self.watched):
            named.update((f"s{number}[{index}]", tensor) for index, tensor in enumerate(each.tensors))
        return named


@dataclass
class Recording:
    trace: Trace
    names: dict[int, str] = field(default_factory=dict)  # of the inputs, by storage
    hidden: list[Source] = field(default_factory=list)  # tensors that no walk found, named `h[0]`, ...
    conditions: list[str] = field(default_factory=list)  # on aliasing and offsets, as Python expressions
    extents: dict[int, tuple[int, int]] = field(default_factory=dict)  # in bytes from each input's address
    written: set[int] = field(default_factory=set)
    probes: list[Probe] = field(default_factory=list)
    doubt: Refusal | None = None  # a generator has moved, which another thread may have done
    result: ResultBuilder = field(init=False)


@dataclass
class Outcome:
    result: Any
    recording: Recording | None = None
    refusal: Refusal | None = None
    may_pass: bool = False  # the refusal may be due to a first call's set-up
    depends_on_data: bool = False
    trace: Trace | None = None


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
                watch = Watch(module)
                self._found.append(Watched(watch, *watch.refresh()))


compat.hide_from_dynamo(_ModuleFinder.__call__)


def _covers(watched: list[Watched], module: torch.nn.Module) -> bool:
    return any(id(module) in each.snapshot.positions for each in watched)


@contextmanager
def _observing(observer: Observer, finder: _ModuleFinder) -> Iterator[None]:
    # A cast that autocast has cached would look like a tensor from outside, and go stale with its weight.
    torch.clear_autocast_cache()
    try:
        _thread.recording = True
        with torch.nn.modules.module.register_module_forward_pre_hook(finder), Sentry(observer), observer:
            yield
    finally:
        _thread.recording = False


def record(function: Callable[..., Any], situation: Situation, has_doubts: bool) -> Outcome:
    """Run the call. Modules that turn up only now are added to `situation.watched`."""
    opaque = [*situation.arguments.opaque, *(x.get() for each in situation.watched for x in each.snapshot.opaque)]
    observer, finder = Observer(torch_generators(opaque)), _ModuleFinder(situation)
    fixed = [read_fixed(each.snapshot) for each in situation.watched]
    streams, had_numpy_random = Streams(opaque, closely=has_doubts), "numpy.random" in sys.modules
    with streams, _observing(observer, finder):
        result = function(*situation.args, **situation.kwargs)
    situation.watched += finder.survivors()

    outcome = Outcome(result, depends_on_data=bool(observer.reads), trace=observer.trace)
    try:
        with compat.without_torch_function():
            if observer.refusal and observer.refusal.remedy is Remedy.GRADIENTS:
                raise Refused(*observer.refusal)
            _check_arguments(situation)
            outcome.may_pass = True
            _check_surroundings(situation, fixed)
            if not had_numpy_random and "numpy.random" in sys.modules:  # as the first `torch.cond` does
                raise _changed("it imports numpy.random")
            outcome.may_pass = False
            if observer.problem:
                raise Refused(*observer.refusal or (observer.problem, Remedy.UNSUPPORTED))
            recording = _Assembler(observer, situation).assemble(result)
        if current_modes() != situation.modes:
            raise Refused(f"it changes a setting of PyTorch ({mode_difference(situation.modes)})", Remedy.STATE)
        recording.doubt = streams.moved
        if observer.reseeded:
            recording.doubt = Refusal("it sets the state of a random generator", Remedy.STATE, observer.reseeded)
        outcome.recording = recording
    except Refused as error:
        outcome.refusal = error.refusal
    except Unsupported as error:
        outcome.refusal = Refusal(str(error), Remedy.UNSUPPORTED)
    return outcome


def _changed(what: str) -> Refused:
    return Refused(f"it changes Python state: {what}", Remedy.STATE)


def _check_arguments(situation: Situation) -> None:
    before, after = situation.arguments, walk_arguments(situation.args, situation.kwargs)
    if before.tokens != after.tokens:
        raise _changed(str(difference(before.tokens, after.tokens, ARGUMENT_ROOTS)))
    for position in before.positions.values():
        if before.items[position] is not after.items[position]:
            raise _changed(path_to(before.tokens, position, ARGUMENT_ROOTS))


def _check_surroundings(situation: Situation, fixed: list[dict[str, Any]]) -> None:
    for each in situation.watched:
        snapshot, tensors = each.watch.refresh()
        old, new = each.snapshot.state, snapshot.state
        if old is not new:
            raise _changed(difference(old.tokens, new.tokens, new.roots) or new.roots[0])
        for before, after in zip(each.tensors, tensors, strict=True):
            if before is not after:
                raise _changed(path_to(new.tokens, snapshot.positions[id(after)], new.roots))
    for each, values in zip(situation.watched, fixed, strict=False):
        now = read_fixed(each.watch.snapshot)
        for name, value in values.items():
            if now.get(name) != value:
                raise _changed(name)


class _Assembler:
    """Names everything that a replay has to fetch."""

    def __init__(self, observer: Observer, situation: Situation) -> None:
        self._observer, self._situation = observer, situation
        self._recording = Recording(observer.trace)
        self._names: dict[int, list[str]] = {}
        for name, tensor in situation.named_tensors().items():
            self._names.setdefault(id(tensor), []).append(name)

    def assemble(self, result: Any) -> Recording:
        observer, recording = self._observer, self._recording
        recording.result = ResultBuilder(result, self._existing, self._output)
        if observer.refusal:
            raise Refused(*observer.refusal)
        separate_inputs(observer)
        for identity, source in observer.sources.items():
            self._bind(identity, source)
        recording.written = observer.written & recording.names.keys()
        direct = {id(value) for value in (*self._situation.args, *self._situation.kwargs.values())}
        moving = {source.ref.storage for identity, source in observer.sources.items() if identity in direct}
        recording.trace.static = recording.names.keys() - moving
        recording.probes = plan_probes(observer.reads, recording.trace)
        for number, probe in enumerate(recording.probes):
            recording.names.update((ref.storage, f"e{number}[{index}]") for index, ref in enumerate(probe.made))
        return recording

    def _name(self, identity: int) -> str:
        """The name of a tensor. If it has several, the recording cannot tell which one the function went by."""
        first, *others = self._names[identity]
        self._recording.conditions += [f"{first} is {other}" for other in others]
        self._names[identity] = [first]
        return first

    def _named(self, identity: int, source: Source) -> int:
        if identity not in self._names:
            self._names[identity] = [f"h[{len(self._recording.hidden)}]"]
            self._recording.hidden.append(source)
        return identity

    def _bind(self, identity: int, source: Source) -> None:
        recording, tensor, ref = self._recording, source.tensor(), source.ref
        if tensor is None:
            raise Refused("it uses a tensor that no op made and that does not outlive it", Remedy.MEMORY, source.line)
        if tensor_kind(tensor) != source.kind or tensor.storage_offset() != source.storage_offset:
            raise Refused("it changes the layout of a tensor from outside", Remedy.STATE, source.line)
        name = self._name(self._named(identity, source))
        first = recording.names.setdefault(ref.storage, name)
        start, end = extent(ref)
        low, high = recording.extents.get(ref.storage, (start, end))
        recording.extents[ref.storage] = (min(low, start), max(high, end))
        if first != name:
            recording.conditions.append(f"distance({first}, {name}) == {start}")
        elif ref.storage in self._observer.absolute:
            recording.conditions.append(f"{name}.storage_offset() == {source.storage_offset}")
        if self._observer.reads_strides and None in source.kind.strides:
            recording.conditions.append(f"{name}.stride() == {ref.layout.strides}")

    def _existing(self, value: Any) -> str | None:
        if id(value) in self._names:
            return self._name(id(value))
        if id(value) in self._situation.arguments.positions:
            return f"v{self._situation.arguments.positions[id(value)]}"
        for number, each in enumerate(self._situation.watched):
            snapshot = each.watch.snapshot
            position = snapshot.positions.get(id(value))
            if position in snapshot.objects:
                return f"n{number}.objects[{position}]()"
            if position is not None and isinstance(value, list | dict | set):
                where = path_to(snapshot.state.tokens, position, snapshot.state.roots)
                raise Refused(f"it returns {where}, a {type(value).__name__} that it did not make", Remedy.UNSUPPORTED)
        return None

    def _output(self, tensor: torch.Tensor) -> str:
        observer, trace = self._observer, self._recording.trace
        ref: TensorRef = observer.use(tensor)
        source = observer.sources.get(id(tensor))
        if source and source.tensor() is tensor:
            return self._name(self._named(id(tensor), source))
        if tensor.requires_grad and (tensor.grad_fn or not compat.is_view(tensor)):
            raise Refused("it needs gradients", Remedy.GRADIENTS)
        if type(tensor) is not torch.Tensor or tensor_kind(tensor).attributes:
            raise Refused("it returns a tensor subclass, or a tensor with attributes", Remedy.UNSUPPORTED)
        observer.check_written([ref])
        # A program gives one object for equal descriptions, where eager gave an alias.
        is_alias = ref in trace.outputs or ref in tensor_refs(trace.inputs)
        trace.outputs.append(ref)
        return f"out[{len(trace.outputs) - 1}]" + (".detach()" if is_alias else "")
