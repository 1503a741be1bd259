"""Turns what an observer has seen into a `Recording`, in which each tensor and object has a name in the hot path."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright import compat
from fusewright.frontend.jit.aliasing import extent, separate_inputs
from fusewright.frontend.jit.conditions import Generality
from fusewright.frontend.jit.observer import Observer, Outsider
from fusewright.frontend.jit.obstacle import Obstacle, Refused, Remedy
from fusewright.frontend.jit.probes import Probe, plan_probes
from fusewright.frontend.jit.results import ResultBuilder
from fusewright.frontend.jit.situation import Situation, Watched
from fusewright.frontend.jit.structure import Symbolic, path_to, tensor_kind
from fusewright.frontend.jit.watch import State, Watch
from fusewright.frontend.jit.writes import ArgumentState
from fusewright.ir.sizes import symbols_of
from fusewright.lower.trace import TensorRef, Trace, tensor_refs


@dataclass
class Recording:
    trace: Trace
    names: dict[int, str] = field(default_factory=dict)  # of the inputs, by storage
    hidden: list[Outsider] = field(default_factory=list)  # tensors that no walk found, named `h[0]`, ...
    conditions: list[str] = field(default_factory=list)  # on aliasing and offsets, as Python expressions
    extents: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # in bytes from each input's address
    written: set[int] = field(default_factory=set)
    probes: list[Probe] = field(default_factory=list)
    beyond: tuple[Watch, State] | None = None  # what the run read that no walk from the function meets
    is_provisional: bool = False  # that watch began after the run, so the function may change what it covers
    looks_up_attributes: bool = False  # an attribute that a tensor lacks may have mattered
    flags: tuple[Callable[[], Any], ...] = ()  # the getters of the `torch.backends` flags that bear on it
    doubt: Obstacle | None = None  # a generator has moved, which another thread may have done
    generality: Generality | None = None  # if it holds for many sizes
    result: ResultBuilder = field(init=False)


class Namer:
    """Names everything that a hot path has to fetch."""

    def __init__(
        self, observer: Observer, situation: Situation, beyond: Watched | None, define: Callable[[str], str] = str
    ) -> None:
        """`define` gives the source of a symbolic number a name."""
        self._observer, self._situation, self._define = observer, situation, define
        self._watched = [*situation.watched, *filter(None, [beyond])]
        self._recording = Recording(observer.trace, beyond=(beyond.watch, beyond.snapshot.state) if beyond else None)
        self._names: dict[int, list[str]] = {}
        for name, tensor in situation.named_tensors(beyond).items():
            self._names.setdefault(id(tensor), []).append(name)

    def name_all(self, result: Any, before: ArgumentState, after: ArgumentState) -> Recording:
        observer, recording = self._observer, self._recording
        recording.result = ResultBuilder(self._existing, self._output)
        recording.result.expression = recording.result.build(result)
        before.write(after, recording.result)
        recording.result.finish()
        if observer.obstacle:
            raise Refused(*observer.obstacle)
        separate_inputs(observer)
        for identity, source in observer.sources.items():
            self._bind(identity, source)
        recording.written = observer.written & recording.names.keys()
        direct = {id(value) for value in (*self._situation.args, *self._situation.kwargs.values())}
        direct |= before.dropped(after)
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

    def _named(self, identity: int, source: Outsider) -> int:
        if identity not in self._names:
            self._names[identity] = [f"h[{len(self._recording.hidden)}]"]
            self._recording.hidden.append(source)
        return identity

    def _bind(self, identity: int, source: Outsider) -> None:
        recording, tensor, ref = self._recording, source.tensor(), source.ref
        if tensor is None:
            raise Refused("it uses a tensor that no op made and that does not outlive it", Remedy.MEMORY, source.line)
        if tensor_kind(tensor) != source.kind or tensor.storage_offset() != source.storage_offset:
            raise Refused("it changes the layout of a tensor from outside", Remedy.LAYOUT, source.line)
        name = self._name(self._named(identity, source))
        first = recording.names.setdefault(ref.storage, name)
        start, end = extent(ref)
        known = recording.extents.get(ref.storage)
        recording.extents[ref.storage] = (min(known[0], start), max(known[1], end)) if known else (start, end)
        if first != name:
            recording.conditions.append(f"distance({first}, {name}) == {start}")
        elif ref.storage in self._observer.absolute:
            if source.storage_offset and self._observer.is_rehearsal:
                raise Refused("it addresses a view by its offset in the storage", Remedy.UNSUPPORTED, source.line)
            recording.conditions.append(f"{name}.storage_offset() == {source.storage_offset}")
        if self._observer.reads_strides and None in source.kind.strides and not symbols_of(ref.layout.strides):
            recording.conditions.append(f"{name}.stride() == {ref.layout.strides}")

    def _existing(self, value: Any) -> str | None:
        if isinstance(value, Symbolic):
            return f"sized.names[{self._define(value.source)!r}]"
        if id(value) in self._names:
            return self._name(id(value))
        if id(value) in self._situation.arguments.positions:
            return f"v{self._situation.arguments.positions[id(value)]}"
        for number, each in enumerate(self._watched):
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
