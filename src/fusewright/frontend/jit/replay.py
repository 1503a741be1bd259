"""Generates the hot path of one recording: a function that checks all it depended on, runs it and builds the result."""

import builtins
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress, count
from operator import ne
from types import CodeType, FunctionType
from typing import Any

import torch

from fusewright import compat
from fusewright.frontend.jit.modes import backend_flags
from fusewright.frontend.jit.recording import Recording, Situation
from fusewright.frontend.jit.structure import (
    Category,
    Identity,
    Node,
    Same,
    TensorKind,
    Value,
    buffer_token,
    category,
    child_names,
    guard_for,
    split,
    value_token,
)
from fusewright.frontend.overlap import writes_overlap
from fusewright.lower.trace import Trace, tensor_refs

MISS: Any = object()
# Up to this many pairs of a written input and another one are tested for overlap in line.
MAX_INLINE_PAIRS = 8
_data_ptr = torch.Tensor.data_ptr


def miss(args: Any, kwargs: Any) -> Any:
    return MISS


def distance(first: torch.Tensor, other: torch.Tensor) -> Any:
    """In bytes, between two tensors on one storage."""
    if first.untyped_storage() is not other.untyped_storage():
        return None
    return other.storage_offset() * other.element_size() - first.storage_offset() * first.element_size()


class OverlapTest:
    """Whether no written input shares memory with another input. It remembers the last addresses that passed."""

    def __init__(self, recording: Recording) -> None:
        used = {storage: extent for storage, extent in recording.extents.items() if extent[0] < extent[1]}
        self.names = [recording.names[storage] for storage in used]
        self.spans = [(low, high, storage in recording.written) for storage, (low, high) in used.items()]
        self._written = {at for at, span in enumerate(self.spans) if span[2]}
        self._passed: list[int] = []

    def __call__(self, tensors: Sequence[torch.Tensor]) -> bool:
        addresses = list(map(_data_ptr, tensors))
        if addresses == self._passed:
            return True
        placed: Iterable[tuple[int, tuple[int, int, bool]]] = zip(addresses, self.spans, strict=True)
        if passed := self._passed:
            moved = list(compress(count(), map(ne, addresses, passed)))
            if self._written.isdisjoint(moved):  # the rest, such as weights, are still clear of what is written
                placed = [(addresses[at], self.spans[at]) for at in (*moved, *self._written)]
        if writes_overlap((at + low, at + high, flag) for at, (low, high, flag) in placed):
            return False
        self._passed = addresses
        return True


@lru_cache(maxsize=64)
def _compile(source: str) -> CodeType:
    """Signatures that differ only in shapes and values share their source."""
    return next(c for c in compile(source, "<fusewright.jit>", "exec").co_consts if isinstance(c, CodeType))


class Replay:
    """`function(args, kwargs, dry=False)` returns the result, or MISS before it has had any effect.

    Its variables are named in the recording: `v3` for a part of the arguments, `s0[5]` for a watched tensor,
    `h[0]` for a hidden one and `e0[0]` for one that a probe made.
    """

    def __init__(self, recording: Recording, situation: Situation) -> None:
        self._lines: list[str] = []
        self._gathered: list[str] | None = None  # the names in the tuple `inputs`
        self._scope: dict[str, Any] = {"__builtins__": builtins, "MISS": MISS, "distance": distance}
        self._scope.update((f"r{number}", value) for number, value in enumerate(recording.result.constants))
        self._check_modes(recording, situation)
        after_modes = len(self._lines)
        self._check_arguments(situation)
        self._check_surroundings(recording, situation)
        self._check_memory(recording)
        self._run(recording)
        if situation.modes.default_devices:  # the programs name their devices, and run faster without that mode
            block = f"with {self._bind(compat.without_torch_function)}():"
            self._lines[after_modes:] = [block, *(f"    {line}" for line in self._lines[after_modes:])]
        self.source = "\n    ".join(["def replay(args, kwargs, dry):", *self._lines])
        self.function = FunctionType(_compile(self.source), self._scope, "replay", (False,))

    def connect(self, runs: Sequence[Callable[..., Any]]) -> None:
        """Supply the programs: those of the probes, and then the main one."""
        self._scope.update((f"run{number}", run) for number, run in enumerate(runs))

    def _bind(self, value: Any) -> str:
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name

    def _miss_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return MISS")

    def _check_modes(self, recording: Recording, situation: Situation) -> None:
        modes = situation.modes
        self._miss_if(f"not {self._bind(modes.guard.check)}() or {self._bind(compat.dispatch_mode_count)}()")
        if modes.default_devices:
            self._miss_if(f"{self._bind(compat.default_device_modes)}() != {self._bind(modes.default_devices)}")
        else:
            self._miss_if(f"{self._bind(compat.function_mode_count)}()")
        self._miss_if(f"{self._bind(compat.forward_ad_level)}() >= 0")
        if not situation.arguments.tensors:  # else their guard sees these
            inference, transforming = self._bind(torch.is_inference_mode_enabled), self._bind(compat.is_transforming)
            self._miss_if(f"{inference}() is not {modes.inference} or {transforming}()")
        if not all(map(_ignores_backend_flags, recording.trace.calls)):
            self._miss_if(f"{self._bind(backend_flags)}() != {self._bind(backend_flags())}")

    def _check_arguments(self, situation: Situation) -> None:
        tokens = enumerate(situation.arguments.tokens)
        self._match("args", tokens, is_root=True)
        self._match("kwargs", tokens, is_root=True)
        if tensors := situation.arguments.tensors:
            names = ", ".join(f"v{situation.arguments.positions[id(tensor)]}" for tensor in tensors)
            self._miss_if(f"not {self._bind(guard_for(tensors))}({names})")

    def _match(self, expression: str, tokens: Iterator[tuple[int, Any]], is_root: bool = False) -> None:
        """Test that the expression has the next tokens. The guard over all tensors follows."""
        position, token = next(tokens)
        name = expression if is_root else f"v{position}"
        if not is_root:
            self._lines.append(f"{name} = {expression}")
        children: list[str] = []
        if type(token) is Same:
            self._miss_if(f"{name} is not v{token.position}")
        elif type(token) is Identity:
            self._miss_if(f"{name} is not {self._bind(token.get)}() or {name} is None")
        elif type(token) is Value:
            self._miss_if(self._differs(name, token))
        elif type(token) is TensorKind:
            children = [f"getattr({name}, {attribute!r}, MISS)" for attribute in token.attributes]
        else:
            children = self._open(name, token, is_root)
        for child in children:
            self._match(child, tokens)

    def _differs(self, name: str, token: Value) -> str:
        if token.kind in (bool, type(None)):
            return f"{name} is not {token.value}"
        other_type = f"type({name}) is not {self._bind(token.kind)}"
        if token.kind in (int, str, torch.dtype, torch.device):
            return f"{other_type} or {name} != {self._bind(token.value)}"
        if token.kind is float and abs(float(token.value)) > 0:
            return f"{other_type} or {name} != {self._bind(float(token.value))}"
        tokenize = buffer_token if category(token.kind) is Category.BUFFER else value_token
        return f"{other_type} or {self._bind(tokenize)}({name}) != {self._bind(token)}"

    def _open(self, name: str, node: Node, is_root: bool) -> list[str]:
        """Test a container or an object itself, and return the expressions for its children."""
        if not is_root:
            self._miss_if(f"type({name}) is not {self._bind(node.kind)}")
        if node.kind in (list, tuple):
            self._miss_if(f"len({name}) != {node.length}")
        elif node.kind is dict and node.keys is not None:
            self._miss_if(f"tuple({name}) != {node.keys!r}" if node.keys else name)
        elif category(node.kind) is Category.OBJECT:
            self._lines.append(f"{name}_ = {name}.__dict__")
            self._miss_if(f"len({name}_) != {len(node.attributes)}")
            return [f"{name}_.get({attribute!r}, MISS)" for attribute in node.attributes]
        else:
            self._lines.append(f"node, {name}_ = {self._bind(split)}({name})")
            self._miss_if(f"node != {self._bind(node)}")
            return [f"{name}_[{index}]" for index in range(node.length + len(node.attributes))]
        return [name + step for step in child_names(node)]

    def _check_surroundings(self, recording: Recording, situation: Situation) -> None:
        for number, each in enumerate(situation.watched):
            self._lines.append(f"n{number} = {self._bind(each.watch)}.snapshot")
            if not each.snapshot.is_constant:
                self._lines.append(f"s{number} = n{number}.tensors()")
                self._miss_if(f"s{number} is None or n{number}.state is not {self._bind(each.snapshot.state)}")
        if recording.hidden:
            refs = [source.tensor for source in recording.hidden]
            self._lines.append(f"h = [ref() for ref in {self._bind(refs)}]")
            self._miss_if(f"not {self._bind(guard_for([ref() for ref in refs]))}(*h)")

    def _check_memory(self, recording: Recording) -> None:
        for condition in recording.conditions:
            self._miss_if(f"not ({condition})")
        test = OverlapTest(recording)
        inputs = list(zip(test.names, test.spans, strict=True))
        if len(recording.written) * (len(inputs) - 1) > MAX_INLINE_PAIRS:
            self._gathered = test.names
            self._lines.append(f"inputs = ({', '.join(test.names)},)")
            return self._miss_if(f"not {self._bind(test)}(inputs)")
        for index, (a, (a_low, a_high, a_written)) in enumerate(inputs):
            for b, (b_low, b_high, b_written) in inputs[:index]:
                if a_written or b_written:
                    low, high = self._bind(b_low - a_high), self._bind(b_high - a_low)
                    self._miss_if(f"{low} < {a}.data_ptr() - {b}.data_ptr() < {high}")
        return None

    def _run(self, recording: Recording) -> None:
        def call(number: int, trace: Trace) -> str:
            names = [recording.names[ref.storage] for ref in tensor_refs(trace.inputs)]
            return f"run{number}({'*inputs' if names == self._gathered else ', '.join(names)})"

        for number, probe in enumerate(recording.probes):
            self._lines.append(f"e{number} = {self._bind(probe.check)}({call(number, probe.trace)})")
            self._miss_if(f"e{number} is None")
        self._lines += ["if dry: return True", f"out = {call(len(recording.probes), recording.trace)}"]
        self._lines += [*recording.result.lines, f"return {recording.result.expression}"]


def _ignores_backend_flags(call: Any) -> bool:
    """No flag chooses these ops, and a function of nothing else is too short to afford the test."""
    return torch.Tag.pointwise in call.op.tags or torch.Tag.reduction in call.op.tags
